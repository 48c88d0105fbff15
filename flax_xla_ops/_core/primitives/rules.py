"""Primitives with backward rules of their own that keep forward mode.

``jax.custom_vjp`` loses ``jvp`` and ``hessian``. A linear primitive whose
transpose is another such primitive loses nothing: JAX derives reverse mode, and
every higher derivative, from the pair.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from flax_xla_ops._core.manual_axes import match_vma
from flax_xla_ops._core.pytrees import replace_where


def make_primitive(name: str, result_type: Callable[..., Any]) -> Primitive:
    """A primitive whose eager calls compile its lowering, which is yet to be registered."""
    primitive = Primitive(name)

    @lru_cache(maxsize=4096)
    def compiled(**params: Any) -> Callable[..., jax.Array]:
        return jax.jit(partial(primitive.bind, **params))

    def run_eagerly(*operands: jax.Array, **params: Any) -> jax.Array:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(result_type)
    return primitive


def bind_matching_vma(primitive: Primitive, *operands: jax.Array, **params: Any) -> jax.Array:
    """Applies ``primitive``, making its operands vary alike under ``shard_map``."""
    return primitive.bind(*match_vma(operands), **params)


def def_transposes(forward: Primitive, backward: Primitive) -> None:
    """Declares two primitives linear in their first operand, and mutual transposes.

    They take the same parameters. Further operands are integers, such as indices.
    """
    for primitive, other in (forward, backward), (backward, forward):
        ad.primitive_jvps[primitive] = partial(_linear_jvp, primitive)
        ad.primitive_transposes[primitive] = partial(_linear_transpose, other)


def _linear_jvp(
    primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[jax.Array, jax.Array]:
    tangent = ad.instantiate_zeros(tangents[0])
    return (
        primitive.bind(*primals, **params),
        bind_matching_vma(primitive, tangent, *primals[1:], **params),
    )


def _linear_transpose(
    transposed: Primitive, cotangent: Any, operand: Any, *indices: Any, **params: Any
) -> list[jax.Array | None]:
    result = None
    if not isinstance(cotangent, ad.Zero):
        result = bind_matching_vma(transposed, cotangent, *indices, **params)
        if jax.typeof(result).sharding.spec != operand.aval.sharding.spec:
            result = jax.reshard(result, operand.aval.sharding)
    return [result, *[None] * len(indices)]


def move_batch_first(x: jax.Array, dim: int | None, axis: Any) -> jax.Array:
    """In a batching rule, moves ``vmap``'s dimension to the front, or adds it there."""
    if dim is None:
        x, dim = batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis), 0
    x = jnp.moveaxis(x, dim, 0)
    first, *rest = jax.typeof(x).sharding.spec
    if axis.explicit_mesh_axis and first is None:
        return jax.reshard(x, jax.P(axis.explicit_mesh_axis, *rest))
    return x


def def_leading_batching(primitive: Primitive) -> None:
    """Gives ``vmap`` to a primitive that takes any number of leading dimensions."""

    def rule(
        axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any
    ) -> tuple[jax.Array, int | None]:
        if all(dim is None for dim in dims):
            return primitive.bind(*operands, **params), None
        leading = [move_batch_first(x, dim, axis) for x, dim in zip(operands, dims, strict=True)]
        return bind_matching_vma(primitive, *leading, **params), 0

    batching.fancy_primitive_batchers[primitive] = rule


def jvp_wrt(
    f: Callable[..., Any], primals: Sequence[Any], flags: Sequence[bool], tangents: Sequence[Any]
) -> Any:
    """``jax.jvp`` by the flagged arguments alone. ``tangents`` are theirs."""
    varied = list(compress(primals, flags))
    return jax.jvp(lambda *some: f(*replace_where(primals, flags, some)), varied, list(tangents))

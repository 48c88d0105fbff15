"""Builds a new primitive, and the derivative and batching rules that several share."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive

from flax_xla_ops._core import compat
from flax_xla_ops._core.manual_axes import match_vma
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops._core.types import Aval, PyTree

Tangent: TypeAlias = jax.Array | compat.Zero
"""A tangent or cotangent as a primitive's rules get it: an array, or a symbolic zero."""


def make_primitive(name: str, abstract_eval: Callable[..., Aval | Sequence[Aval]]) -> Primitive:
    """Returns a primitive that needs only a lowering to run, because eager calls compile it."""
    primitive = Primitive(name)

    @lru_cache(maxsize=4096)
    def jit_with_params(**params: Any) -> Callable[..., jax.Array]:
        return jax.jit(partial(primitive.bind, **params))

    def run_eagerly(*operands: jax.Array, **params: Any) -> jax.Array:
        with jax.disable_jit(False):  # with jit disabled, this would recurse forever
            return jit_with_params(**params)(*operands)

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(abstract_eval)
    return primitive


def bind_matching_vma(primitive: Primitive, *operands: jax.Array, **params: Any) -> jax.Array:
    """Applies ``primitive``, first casting its operands to vary over the same manual axes."""
    return primitive.bind(*match_vma(operands), **params)


def jvp_wrt(
    f: Callable[..., PyTree],
    primals: Sequence[PyTree],
    flags: Sequence[bool],
    tangents: Iterable[PyTree],
) -> tuple[PyTree, PyTree]:
    """Computes ``jax.jvp`` with respect to the flagged primals, given only their tangents."""
    return jax.jvp(
        lambda *flagged: f(*replace_where(primals, flags, flagged)),
        list(compress(primals, flags)),
        list(tangents),
    )


def is_nonzero_tangent(tangent: jax.Array | SymbolicZero) -> bool:
    """Returns whether a ``custom_jvp`` rule's tangent is neither a symbolic zero nor ``float0``."""
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def def_transposes(forward: Primitive, backward: Primitive) -> None:
    """Declares two primitives to be linear in their first operand, and each other's transpose.

    JAX derives forward mode, reverse mode and every higher derivative from the pair. Both take
    the same parameters, and any further operands are integers, such as indices.
    """
    for primitive, other in (forward, backward), (backward, forward):
        compat.primitive_jvps[primitive] = partial(_linear_jvp, primitive)
        compat.primitive_transposes[primitive] = partial(_linear_transpose, other)


def _linear_jvp(
    primitive: Primitive, primals: Sequence[jax.Array], tangents: Sequence[Tangent], **params: Any
) -> tuple[jax.Array, jax.Array]:
    tangent = compat.instantiate_zeros(tangents[0])
    return (
        primitive.bind(*primals, **params),
        bind_matching_vma(primitive, tangent, *primals[1:], **params),
    )


def _linear_transpose(
    transpose: Primitive,
    cotangent: Tangent,
    operand: compat.UndefinedPrimal,
    *indices: jax.Array,
    **params: Any,
) -> list[jax.Array | None]:
    result = None
    if not isinstance(cotangent, compat.Zero):
        result = bind_matching_vma(transpose, cotangent, *indices, **params)
        if jax.typeof(result).sharding.spec != operand.aval.sharding.spec:
            result = jax.reshard(result, operand.aval.sharding)
    return [result, *[None] * len(indices)]


def def_leading_batching(primitive: Primitive) -> None:
    """Defines ``vmap`` for a primitive that accepts any number of leading batch dimensions."""

    def rule(
        axis: compat.BatchAxis,
        operands: Sequence[jax.Array],
        dims: Sequence[int | None],
        **params: Any,
    ) -> tuple[jax.Array, int | None]:
        if all(dim is None for dim in dims):
            return primitive.bind(*operands, **params), None
        batched = [move_batch_first(x, dim, axis) for x, dim in zip(operands, dims, strict=True)]
        return bind_matching_vma(primitive, *batched, **params), 0

    compat.fancy_primitive_batchers[primitive] = rule


def move_batch_first(x: jax.Array, dim: int | None, axis: compat.BatchAxis) -> jax.Array:
    """Moves ``vmap``'s dimension ``dim`` to the front, or broadcasts one there if it is ``None``.

    That dimension is then sharded over the same Explicit axes as ``vmap``'s inputs.
    """
    if dim is None:
        x, dim = compat.broadcast(x, axis.size, 0, axis.explicit_mesh_axis), 0
    x = jnp.moveaxis(x, dim, 0)
    batch_entry, *other_entries = jax.typeof(x).sharding.spec
    if axis.explicit_mesh_axis and batch_entry is None:
        return jax.reshard(x, jax.P(axis.explicit_mesh_axis, *other_entries))
    return x

"""A linear map with a hand-written transpose.

A ``custom_jvp`` rule that pushes its tangents through ``linear_map`` has a backward pass
of its own, as with ``custom_vjp``, and still has forward mode and higher derivatives.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeAlias

import jax
from jax.extend.core import Primitive

from flax_xla_ops._core import compat
from flax_xla_ops._core.primitives.rules import Tangent, jvp_wrt, move_batch_first
from flax_xla_ops._core.types import Aval

LinearFunction: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]
"""``(residuals, arrays) -> arrays``, linear in ``arrays``. It must close over no traced value."""


def linear_map(
    forward: LinearFunction,
    backward: LinearFunction,
    residuals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
) -> list[jax.Array]:
    """Returns ``forward(residuals, tangents)``, and makes ``backward`` its transpose.

    Args:
        forward: Maps ``(residuals, tangents)`` to the output tangents.
        backward: Maps ``(residuals, cotangents)`` to one array for each tangent. An unused
            output's cotangent is ``None``, which tells it from one that happens to be zero.
        residuals: The arrays that the map depends on, but need not be linear in.
        tangents: The arrays that the map is linear in.
    """
    return _linear_map_p.bind(
        *residuals, *tangents, forward=forward, backward=backward, num_residuals=len(residuals)
    )


def _apply(
    *operands: jax.Array, forward: LinearFunction, backward: LinearFunction, num_residuals: int
) -> list[jax.Array]:
    return list(forward(operands[:num_residuals], operands[num_residuals:]))


def _abstract_eval(
    *avals: Aval, forward: LinearFunction, backward: LinearFunction, num_residuals: int
) -> tuple[Sequence[Aval], Any]:
    traced = jax.make_jaxpr(forward)(avals[:num_residuals], avals[num_residuals:])
    return traced.out_avals, traced.effects


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Tangent], **params: Any
) -> tuple[list[jax.Array], list[jax.Array]]:
    nonzero = [not isinstance(tangent, compat.Zero) for tangent in tangents]
    return jvp_wrt(partial(_apply, **params), primals, nonzero, compress(tangents, nonzero))


def _transpose(
    cotangents: Sequence[Tangent],
    *operands: jax.Array | compat.UndefinedPrimal,
    forward: LinearFunction,
    backward: LinearFunction,
    num_residuals: int,
) -> list[jax.Array | None]:
    used = [None if isinstance(cotangent, compat.Zero) else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in used):
        return [None] * len(operands)
    results = [*[None] * num_residuals, *backward(operands[:num_residuals], used)]
    pairs = zip(operands, results, strict=True)
    return [result if compat.is_undefined_primal(x) else None for x, result in pairs]


def _batch(
    axis: compat.BatchAxis,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    forward: LinearFunction,
    backward: LinearFunction,
    num_residuals: int,
) -> tuple[list[jax.Array], list[int | None]]:
    if all(dim is None for dim in dims):
        results = linear_map(forward, backward, operands[:num_residuals], operands[num_residuals:])
        return results, [None] * len(results)
    pairs = list(zip(operands, dims, strict=True))
    residuals = [
        x if dim is None else move_batch_first(x, dim, axis) for x, dim in pairs[:num_residuals]
    ]
    # Every tangent is batched, because backward returns a batched array for each.
    tangents = [move_batch_first(x, dim, axis) for x, dim in pairs[num_residuals:]]
    vmap = partial(
        jax.vmap,
        in_axes=(tuple(None if dim is None else 0 for dim in dims[:num_residuals]), 0),
        axis_name=axis.name,
        spmd_axis_name=axis.spmd_name,
    )
    results = linear_map(vmap(forward), vmap(backward), residuals, tangents)
    return results, [0] * len(results)


# Its operands are the residuals, then the tangents.
_linear_map_p = Primitive("linear_map")
_linear_map_p.multiple_results = True
_linear_map_p.def_impl(_apply)
_linear_map_p.def_effectful_abstract_eval(_abstract_eval)
compat.register_lowering(_linear_map_p, compat.lower_fun(_apply))
compat.primitive_jvps[_linear_map_p] = _jvp
compat.primitive_transposes[_linear_map_p] = _transpose
compat.fancy_primitive_batchers[_linear_map_p] = _batch

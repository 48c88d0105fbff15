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
from jax.interpreters import ad, batching, mlir

from flax_xla_ops._core.primitives.rules import jvp_wrt, move_batch_first

Map: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]
"""``(known, arrays) -> arrays``. It closes over no traced value."""


def linear_map(
    forward: Map, backward: Map, known: Sequence[Any], tangents: Sequence[jax.Array]
) -> list[jax.Array]:
    """``forward(known, tangents)``, whose transpose is ``backward(known, cotangents)``.

    The cotangent of an output that nothing uses is ``None``, which tells it from one that
    happens to be zero. ``backward`` returns one array for each tangent.
    """
    return _linear_p.bind(*known, *tangents, forward=forward, backward=backward, split=len(known))


def _apply(*operands: Any, forward: Map, backward: Map, split: int) -> list[Any]:
    return list(forward(operands[:split], operands[split:]))


def _result_types(*types: Any, forward: Map, backward: Map, split: int) -> Any:
    traced = jax.make_jaxpr(forward)(types[:split], types[split:])
    return traced.out_avals, traced.effects


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    return jvp_wrt(partial(_apply, **params), primals, moving, list(compress(tangents, moving)))


def _transpose(
    cotangents: Sequence[Any], *operands: Any, forward: Map, backward: Map, split: int
) -> list[Any]:
    used = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in used):
        return [None] * len(operands)
    results = [*[None] * split, *backward(operands[:split], used)]
    pairs = zip(operands, results, strict=True)
    return [result if ad.is_undefined_primal(x) else None for x, result in pairs]


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, split: int, **maps: Map
) -> Any:
    pairs = list(zip(operands, dims, strict=True))
    known = [x if dim is None else move_batch_first(x, dim, axis) for x, dim in pairs[:split]]
    tangents = [move_batch_first(x, dim, axis) for x, dim in pairs[split:]]
    over_axis = partial(
        jax.vmap,
        in_axes=(tuple(None if dim is None else 0 for dim in dims[:split]), 0),
        axis_name=axis.name,
        spmd_axis_name=axis.spmd_name,
    )
    forward, backward = over_axis(maps["forward"]), over_axis(maps["backward"])
    results = linear_map(forward, backward, known, tangents)
    return results, [0] * len(results)


_linear_p = Primitive("linear_map")
_linear_p.multiple_results = True
_linear_p.def_impl(_apply)
_linear_p.def_effectful_abstract_eval(_result_types)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch

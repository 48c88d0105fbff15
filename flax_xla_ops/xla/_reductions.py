"""Reductions over dimensions and over windows. Reducers get scalars."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops import ops
from flax_xla_ops._core.arguments import parse_dims
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.functions import adapted, as_list
from flax_xla_ops.xla._bounded import BoundedArray, packed, unpacked
from flax_xla_ops.xla._decorators import blaming, xla_op

Data = ArrayLike | BoundedArray


@xla_op
def xla_reduce(
    input: Data,
    init_value: ArrayLike,
    dimensions_to_reduce: Any,
    reducer: Callable[[Any, Any], Any],
    name: str | None = None,
) -> Any:
    """``ops.reduce`` of one array. With no dimensions, the input comes back.

    Examples:
        >>> print(xla_reduce(jnp.array([[1, 5], [3, 2]]), 0, [1], jnp.maximum))
        [5 3]
    """
    return _reduce({"input": input}, {"init_value": init_value}, dimensions_to_reduce, reducer)[0]


@xla_op
def xla_variadic_reduce(
    input: Sequence[Data],
    init_value: Sequence[ArrayLike],
    dimensions_to_reduce: Any,
    reducer: Callable[..., Any],
    name: str | None = None,
) -> list[Any]:
    """``xla_variadic_reduce_v2`` for arrays of one dtype."""
    inputs, starts = check.numbered("input", input), check.numbered("init_value", init_value)
    check.alike({label: unpacked(x)[0] for label, x in inputs.items()})
    return _reduce(inputs, starts, dimensions_to_reduce, reducer)


@xla_op
def xla_variadic_reduce_v2(
    inputs: Sequence[Data],
    init_values: Sequence[ArrayLike],
    dimensions_to_reduce: Any,
    reducer: Callable[..., Any],
    name: str | None = None,
) -> list[Any]:
    """Reduces arrays of one shape together. The reducer takes ``(a0, a1, ..., b0, b1, ...)``."""
    named = check.numbered("inputs", inputs), check.numbered("init_values", init_values)
    return _reduce(*named, dimensions_to_reduce, reducer)


@xla_op
def xla_reduce_window(
    input: ArrayLike,
    init_value: ArrayLike,
    window_dimensions: Any,
    window_strides: Any,
    base_dilations: Any,
    window_dilations: Any,
    padding: Any,
    computation: Callable[[Any, Any], Any],
    name: str | None = None,
) -> jax.Array:
    """``ops.reduce_window``. A window longer than the input gives an empty result."""
    x, start = check.alike({"input": input, "init_value": init_value})
    return ops.reduce_window(
        x,
        check.scalar("init_value", start),
        adapted("computation", computation),
        *_windows(x, window_dimensions, window_strides, padding),
        check.ones_if_empty("base_dilations", base_dilations, x.ndim),
        check.ones_if_empty("window_dilations", window_dilations, x.ndim),
    )


@xla_op
def xla_select_and_scatter(
    operand: ArrayLike,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    source: ArrayLike,
    init_value: ArrayLike,
    select: Callable[[Any, Any], Any],
    scatter: Callable[[Any, Any], Any],
    name: str | None = None,
) -> jax.Array:
    """``ops.select_and_scatter``. With ``>=`` and a sum it is a max pool's gradient."""
    x, source, start = check.alike({"operand": operand, "source": source, "init_value": init_value})
    return ops.select_and_scatter(
        x,
        adapted("select", select),
        *_windows(x, window_dimensions, window_strides, padding),
        source,
        check.scalar("init_value", start),
        adapted("scatter", scatter),
    )


def _windows(x: jax.Array, window: Any, strides: Any, padding: Any) -> tuple[Any, Any, Any]:
    return (
        check.constant("window_dimensions", window, [x.ndim], least=1),
        check.constant("window_strides", strides, [x.ndim], least=1),
        check.constant("padding", padding, [x.ndim, 2]),
    )


def _reduce(inputs: dict[str, Any], starts: dict[str, Any], dims: Any, reducer: Any) -> list[Any]:
    if len(inputs) != len(starts):
        raise ValueError(f"There are {[*inputs]} but {[*starts]}. Pass one start for each array.")
    arrays, scalars = {}, []
    sizes: dict[int, jax.Array] = {}
    for (label, value), (start_label, start) in zip(inputs.items(), starts.items(), strict=True):
        value, own_sizes = unpacked(value)
        arrays[label], start = check.alike({label: value, start_label: start})
        scalars.append(check.scalar(start_label, start))
        sizes |= own_sizes
    shape = check.one_shape(arrays)
    dims = check.constant("dimensions_to_reduce", dims, [None])
    dims = parse_dims("dimensions_to_reduce", dims, len(shape))
    combine = adapted("reducer", reducer, _flat)

    counts = None
    for dim in sizes.keys() & dims:
        leading = lax.broadcasted_iota("int32", shape, dim) < sizes[dim]
        counts = leading if counts is None else counts & leading
    results = list(arrays.values())
    if dims:
        with blaming("with this reducer"):
            results = ops.reduce(results, scalars, combine, dims, where=counts)
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    left = {new: sizes[old] for new, old in enumerate(kept) if old in sizes}
    return [packed(x, left) for x in results]


def _flat(reducer: Callable[..., Any], a: list[Any], b: list[Any]) -> list[Any]:
    return as_list(reducer(*a, *b))

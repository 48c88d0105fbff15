"""Ops that move data: slices, padding, gather, scatter, split and concat."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops import ops
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops.ops._gather import clamped_gather
from flax_xla_ops.ops._pad import pad, padded_shape
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.dimension_numbers import indexing_numbers
from flax_xla_ops.xla._arguments.functions import adapted
from flax_xla_ops.xla._decorators import xla_op


@xla_op
def xla_dynamic_slice(
    input: ArrayLike, start_indices: Any, size_indices: Any, name: str | None = None
) -> jax.Array:
    """A slice at traced starts, which are clamped so that it fits. A negative one becomes 0.

    Examples:
        >>> print(xla_dynamic_slice(jnp.arange(5), [-2], [2]))
        [0 1]
    """
    x = check.array("input", input)
    sizes = check.constant("size_indices", size_indices, [x.ndim], least=0)
    _check_within(f"size_indices is {list(sizes)}", sizes, x.shape)
    starts = _starts("start_indices", start_indices, x)
    return ops.dynamic_slice(x, starts, sizes, allow_negative_indices=False)


@xla_op
def xla_dynamic_update_slice(
    input: ArrayLike, update: ArrayLike, indices: Any, name: str | None = None
) -> jax.Array:
    """``input`` with ``update`` written at ``indices``, clamped as in ``xla_dynamic_slice``."""
    x, update = check.alike({"input": input, "update": update})
    _check_within(f"update has shape {update.shape}", update.shape, x.shape)
    starts = _starts("indices", indices, x)
    return ops.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


@xla_op
def xla_pad(
    input: ArrayLike,
    padding_value: ArrayLike,
    padding_low: Any,
    padding_high: Any,
    padding_interior: Any,
    name: str | None = None,
) -> jax.Array:
    """Pads between the elements, and then at the edges. Negative edges crop."""
    x, value = check.alike({"input": input, "padding_value": padding_value})
    low = check.constant("padding_low", padding_low, [x.ndim])
    high = check.constant("padding_high", padding_high, [x.ndim])
    interior = check.constant("padding_interior", padding_interior, [x.ndim], least=0)
    edges = tuple(zip(low, high, interior, strict=True))
    shape = padded_shape(x.shape, edges)
    if any(is_static(size) and size < 0 for size in shape):
        raise ValueError(
            f"padding_low is {list(low)} and padding_high {list(high)}, which leave an input "
            f"of shape {x.shape} with shape {shape}. Crop less."
        )
    return pad(x, check.scalar("padding_value", value), edges)


@xla_op
def xla_gather(
    operand: ArrayLike,
    start_indices: Any,
    slice_sizes: Any,
    dimension_numbers: Any,
    indices_are_sorted: bool,
    name: str | None = None,
) -> jax.Array:
    """``lax.gather`` with clamped starts, and index vectors along any dimension."""
    x, given = check.array("operand", operand), check.indices("start_indices", start_indices)
    sizes = check.constant("slice_sizes", slice_sizes, [x.ndim], least=0)
    numbers, starts = indexing_numbers(
        dimension_numbers, "start_indices", given, lax.GatherDimensionNumbers
    )
    is_sorted = check.flag("indices_are_sorted", indices_are_sorted)
    with check.fitting(
        operand=x, start_indices=given, slice_sizes=sizes, dimension_numbers=numbers
    ):
        return clamped_gather(x, starts, numbers, sizes, is_sorted)


@xla_op
def xla_scatter(
    operand: ArrayLike,
    scatter_indices: Any,
    updates: ArrayLike,
    update_computation: Callable[[Any, Any], Any],
    dimension_numbers: Any,
    indices_are_sorted: bool,
    name: str | None = None,
) -> jax.Array:
    """``ops.scatter``. A window that is not wholly inside is dropped."""
    x, updates = check.alike({"operand": operand, "updates": updates})
    given = check.indices("scatter_indices", scatter_indices)
    numbers, starts = indexing_numbers(
        dimension_numbers, "scatter_indices", given, lax.ScatterDimensionNumbers
    )
    combine = adapted("update_computation", update_computation)
    is_sorted = check.flag("indices_are_sorted", indices_are_sorted)
    with check.fitting(
        operand=x, scatter_indices=given, updates=updates, dimension_numbers=numbers
    ):
        return ops.scatter(x, starts, updates, combine, numbers, indices_are_sorted=is_sorted)


@xla_op
def xla_split_nd(
    input: ArrayLike, N: int, num_splits: Any, paddings: Any = (), name: str | None = None
) -> list[jax.Array]:
    """Adds ``paddings`` zeros to the end of each dimension, and cuts it into equal pieces.

    Returns the ``N = prod(num_splits)`` pieces in row-major order.
    """
    x = check.array("input", input)
    counts, extra = _grid("num_splits", num_splits, paddings, x.ndim)
    if check.constant("N", N, []) != math.prod(counts):
        raise ValueError(
            f"N is {N}, but num_splits {list(counts)} makes {math.prod(counts)} pieces."
        )
    if any((size + more) % n for size, more, n in zip(x.shape, extra, counts, strict=True)):
        raise ValueError(
            f"num_splits is {list(counts)}, which does not divide an input of shape {x.shape} "
            f"with paddings {list(extra)}. Pad each dimension to a multiple."
        )

    def run(x: jax.Array) -> list[jax.Array]:
        pieces = [lax.pad(x, x.dtype.type(0), [(0, more, 0) for more in extra])]
        for dim, count in enumerate(counts):
            pieces = [part for piece in pieces for part in jnp.split(piece, count, dim)]
        return pieces

    shape = [(size + more) // n for size, more, n in zip(x.shape, extra, counts, strict=True)]
    return auto_partition(run, [x], inherit_spec(jax.typeof(x), shape))


@xla_op
def xla_concat_nd(
    inputs: Sequence[ArrayLike], num_concats: Any, paddings: Any = (), name: str | None = None
) -> jax.Array:
    """The inverse of ``xla_split_nd``."""
    named = check.numbered("inputs", inputs)
    pieces = check.alike(named)
    shape = check.one_shape(dict(zip(named, pieces, strict=True)))
    counts, extra = _grid("num_concats", num_concats, paddings, len(shape))
    if len(pieces) != math.prod(counts):
        raise ValueError(
            f"inputs has {len(pieces)} pieces, but num_concats {list(counts)} "
            f"needs {math.prod(counts)}."
        )
    joined = tuple(size * count for size, count in zip(shape, counts, strict=True))
    _check_within(f"paddings is {list(extra)}", extra, joined)
    trimmed = [size - more for size, more in zip(joined, extra, strict=True)]

    def run(pieces: list[jax.Array]) -> jax.Array:
        for dim, n in reversed(list(enumerate(counts))):
            pieces = [lax.concatenate(pieces[i : i + n], dim) for i in range(0, len(pieces), n)]
        return lax.slice(pieces[0], [0] * len(trimmed), trimmed)

    return auto_partition(run, [pieces], inherit_spec(jax.typeof(pieces[0]), trimmed))


def _starts(name: str, value: Any, x: jax.Array) -> jax.Array:
    starts = check.indices(name, value)
    if starts.shape != (x.ndim,):
        raise ValueError(
            f"{name} has shape {starts.shape}, but input has shape {x.shape}. "
            f"Pass a vector of {x.ndim} integers."
        )
    return starts


def _check_within(subject: str, sizes: Sequence[int], shape: tuple[int, ...]) -> None:
    pairs = zip(sizes, shape, strict=False)
    if len(sizes) != len(shape) or any(is_static(a, b) and a > b for a, b in pairs):
        raise ValueError(f"{subject}, which does not fit in an array of shape {shape}.")


def _grid(name: str, counts: Any, paddings: Any, rank: int) -> tuple[Any, Any]:
    extra = check.constant("paddings", () if paddings is None else paddings, [None]) or (0,) * rank
    return (
        check.constant(name, counts, [rank], least=1),
        check.constant("paddings", extra, [rank], least=0),
    )

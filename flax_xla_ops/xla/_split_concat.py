"""Splitting an array into a grid of equal blocks, and concatenating them again."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.types import StaticInts
from flax_xla_ops.xla._decorators import xla_op


@xla_op
def xla_split_nd(
    input: ArrayLike,
    N: int,
    num_splits: StaticInts,
    paddings: StaticInts | None = (),
    name: str | None = None,
) -> list[jax.Array]:
    """Pads an array with zeros, and splits it into equal blocks along every dimension.

    Args:
        input: An array.
        N: The number of blocks, which must be ``prod(num_splits)``.
        num_splits: The number of blocks along each dimension. It must divide the padded size.
        paddings: The number of zeros to add at the end of each dimension. Empty means none.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        A list of the blocks, in row-major order.

    Examples:
        >>> print(*xla_split_nd(jnp.array([1, 2, 3, 4, 5]), 2, [2], paddings=[1]))
        [1 2 3] [4 5 0]
    """
    x = check.array("input", input)
    counts, pads = _check_grid("num_splits", num_splits, paddings, x.ndim)
    if check.constant("N", N, []) != math.prod(counts):
        raise ValueError(
            f"N is {N}, but num_splits {list(counts)} makes {math.prod(counts)} blocks."
        )
    padded_shape = [size + pad for size, pad in zip(x.shape, pads, strict=True)]
    if any(size % count for size, count in zip(padded_shape, counts, strict=True)):
        raise ValueError(
            f"num_splits is {list(counts)}, which does not divide an input of shape {x.shape} "
            f"with paddings {list(pads)}. Pad each dimension to a multiple."
        )

    def split(x: jax.Array) -> list[jax.Array]:
        blocks = [lax.pad(x, x.dtype.type(0), [(0, pad, 0) for pad in pads])]
        for dim, count in enumerate(counts):
            blocks = [part for block in blocks for part in jnp.split(block, count, dim)]
        return blocks

    block_shape = [size // count for size, count in zip(padded_shape, counts, strict=True)]
    return auto_partition(split, [x], inherit_spec(jax.typeof(x), block_shape))


@xla_op
def xla_concat_nd(
    inputs: Sequence[ArrayLike],
    num_concats: StaticInts,
    paddings: StaticInts | None = (),
    name: str | None = None,
) -> jax.Array:
    """Concatenates a grid of blocks and drops the padding, as the inverse of ``xla_split_nd``.

    Args:
        inputs: A list of blocks of one shape and dtype, in row-major order.
        num_concats: The number of blocks along each dimension.
        paddings: The number of elements to drop from the end of each dimension. Empty means none.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The concatenated array.

    Examples:
        >>> print(xla_concat_nd([jnp.array([1, 2, 3]), jnp.array([4, 5, 0])], [2], paddings=[1]))
        [1 2 3 4 5]
    """
    named = check.named_items("inputs", inputs)
    blocks = check.same_dtype(named)
    block_shape = check.same_shape(dict(zip(named, blocks, strict=True)))
    counts, pads = _check_grid("num_concats", num_concats, paddings, len(block_shape))
    if len(blocks) != math.prod(counts):
        raise ValueError(
            f"inputs has {len(blocks)} blocks, but num_concats {list(counts)} "
            f"needs {math.prod(counts)}."
        )
    padded_shape = tuple(size * count for size, count in zip(block_shape, counts, strict=True))
    check.fits_within(f"paddings is {list(pads)}", pads, padded_shape)
    shape = [size - pad for size, pad in zip(padded_shape, pads, strict=True)]

    def concat(blocks: list[jax.Array]) -> jax.Array:
        for dim, n in reversed(list(enumerate(counts))):
            blocks = [lax.concatenate(blocks[i : i + n], dim) for i in range(0, len(blocks), n)]
        return lax.slice(blocks[0], [0] * len(shape), shape)

    return auto_partition(concat, [blocks], inherit_spec(jax.typeof(blocks[0]), shape))


def _check_grid(
    name: str, counts: StaticInts, paddings: StaticInts | None, rank: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the number of blocks, and the padding, along each dimension."""
    pads = check.optional_ints("paddings", paddings) or (0,) * rank
    return (
        check.constant(name, counts, [rank], minimum=1),
        check.constant("paddings", pads, [rank], minimum=0),
    )

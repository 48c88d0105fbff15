"""Splits attention into tiles: some heads, a block of queries, and the keys that they see."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.shapes import ceil_div, is_static, largest_divisor
from flax_xla_ops._core.types import PyTree
from flax_xla_ops._lowering.portable.dynamic_slice import read_slice

_BLOCK_QUERIES = 128
_TILE_SCORES = 1 << 22
"""Smaller tiles keep too few threads busy."""
_MAX_BANDS = 4
"""A band is a run of blocks that see the same number of keys. Each is compiled separately."""


class Operands(NamedTuple):
    """Attention's operands, each ``[batch, groups, heads in a group, ...]``.

    A dimension that broadcasts has size 1. ``key`` and ``value`` are ``None`` while a loop over
    blocks of queries carries the rest.
    """

    query: jax.Array
    key: PyTree
    value: PyTree
    bias: jax.Array | None
    mask: jax.Array | None = None
    key_lengths: jax.Array | None = None


class Positions(NamedTuple):
    """The sequence positions of a tile's queries, as a column, and of its keys."""

    queries: jax.Array
    keys: jax.Array

    @classmethod
    def of(cls, x: Operands) -> "Positions":
        """Returns the positions of all the queries and keys in ``x``."""
        return cls(jnp.arange(x.query.shape[3])[:, None], jnp.arange(x.key.shape[3]))


Tile = Callable[[Positions, list[Operands], PyTree], PyTree]
"""``(positions, operands, rows) -> rows``, where rows are arrays with a row for each query."""


@dataclass(frozen=True)
class Tiling:
    """Splits attention into tiles, and skips the keys that none of a tile's queries can see.

    Attributes:
        before: How many keys a query sees before its own position, or ``None`` for all.
        after: How many it sees after its own position, or ``None`` for all.
        dtype: The dtype of the matmuls' operands.
        is_partitioned: Whether XLA may shard the batch and the heads. A loop over them would then
            all-gather them.
    """

    before: int | None
    after: int | None
    dtype: np.dtype
    is_partitioned: bool

    def map(self, tile: Tile, operands: list[Operands], rows: PyTree) -> PyTree:
        """Runs ``tile`` on every tile. All of ``operands`` are sliced alike."""
        (batch, groups, heads, queries, _), keys = operands[0].query.shape, operands[0].key.shape[3]
        run: Callable[[PyTree], PyTree] = partial(self._map_bands, tile, queries, keys)
        if not self.is_partitioned and is_static(batch, queries, keys):
            block_scores = min(queries, _BLOCK_QUERIES) * self._count_visible_keys(queries, keys)
            groups_per_tile = _TILE_SCORES // max(1, heads * block_scores)
            run = partial(_map_chunks, run, 1, largest_divisor(groups, groups_per_tile))
            run = partial(_map_chunks, run, 0, largest_divisor(batch, groups_per_tile // groups))
        return run((operands, rows))

    def saves_weights(self, x: Operands) -> bool:
        """Returns whether the backward pass should save the weights, not recompute them.

        It should if no block can be skipped, and they take at most twice the memory of the
        operands and the output.
        """
        (queries, depth), keys = x.query.shape[3:], x.key.shape[3]
        if not is_static(queries, keys, depth) or keys > 8 * depth:
            return False
        return queries <= _BLOCK_QUERIES or (self.before, self.after) == (None, None)

    def _count_visible_keys(self, queries: int, keys: int) -> int:
        """Returns the most keys that one block of queries sees."""
        if self.before is None or self.after is None:
            return keys
        return min(keys, min(queries, _BLOCK_QUERIES) + self.before + self.after)

    def _map_bands(self, tile: Tile, queries: int, keys: int, arrays: PyTree) -> PyTree:
        """Runs ``tile`` on each block of queries, in one loop for each band."""
        operands, rows = arrays
        if not is_static(queries, keys) or queries <= _BLOCK_QUERIES:
            return tile(Positions.of(operands[0]), operands, rows)

        full_blocks = queries // _BLOCK_QUERIES
        blocked_queries = full_blocks * _BLOCK_QUERIES
        block_keys = self._count_visible_keys(queries, keys)
        # Under a causal mask, later blocks see more keys.
        is_growing = self.after is not None and block_keys == keys
        step = _BLOCK_QUERIES * ceil_div(full_blocks, _MAX_BANDS if is_growing else 1)
        edges = sorted({*range(0, blocked_queries, step), blocked_queries, queries})
        bands = []
        for start, stop in pairwise(edges):
            band_keys = keys if self.after is None else min(keys, stop + self.after)
            shared = [_slice_keys(x, partial(_slice, 0, band_keys)) for x in operands]
            own = [x._replace(key=None, value=None) for x in shared]
            positions = jnp.arange(queries).reshape(1, 1, 1, -1, 1)
            band = jax.tree.map(partial(_slice, start, stop, dim=3), (positions, own, rows))
            block = partial(self._run_block, tile, shared, band_keys, min(band_keys, block_keys))
            bands.append(_map_chunks(block, 3, min(_BLOCK_QUERIES, stop - start), band))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, 3), *bands)

    def _run_block(
        self, tile: Tile, shared: list[Operands], band_keys: int, block_keys: int, arrays: PyTree
    ) -> PyTree:
        """Runs ``tile`` on one block of queries, and the keys that are visible to it."""
        positions, own, rows = arrays
        positions, first = positions[0, 0, 0], jnp.int32(0)
        operands = [x._replace(key=s.key, value=s.value) for x, s in zip(own, shared, strict=True)]
        if block_keys < band_keys:
            first = jnp.clip(positions[0, 0] - self.before, 0, band_keys - block_keys)
            operands = [_slice_keys(x, partial(_slice_window, first, block_keys)) for x in operands]
        return tile(Positions(positions, first + jnp.arange(block_keys)), operands, rows)


def _slice_keys(x: Operands, slicer: Callable[..., jax.Array]) -> Operands:
    key, value = jax.tree.map(partial(slicer, dim=3), (x.key, x.value))
    bias, mask = jax.tree.map(partial(slicer, dim=4), (x.bias, x.mask))
    return x._replace(key=key, value=value, bias=bias, mask=mask)


def _slice(start: int, stop: int, x: jax.Array, dim: int) -> jax.Array:
    return x if x.shape[dim] == 1 else lax.slice_in_dim(x, start, stop, axis=dim)


def _slice_window(first: jax.Array, size: int, x: jax.Array, dim: int) -> jax.Array:
    if x.shape[dim] == 1:
        return x
    starts = [first if d == dim else jnp.zeros_like(first) for d in range(x.ndim)]
    sizes = tuple(size if d == dim else n for d, n in enumerate(x.shape))
    return read_slice(x, starts, sizes, True)


def _map_chunks(f: Callable[[PyTree], PyTree], dim: int, size: int, arrays: PyTree) -> PyTree:
    """Applies ``f`` to ``size`` entries of ``dim`` at a time. Arrays that broadcast are shared."""
    leaves, structure = jax.tree.flatten(arrays)
    if all(x.shape[dim] <= size for x in leaves):
        return f(arrays)

    def split_chunks(x: jax.Array) -> jax.Array | None:
        if x.shape[dim] == 1:
            return None
        return jnp.moveaxis(x.reshape(*x.shape[:dim], -1, size, *x.shape[dim + 1 :]), dim, 0)

    def step(own: list[PyTree]) -> PyTree:
        pairs = zip(leaves, own, strict=True)
        return f(jax.tree.unflatten(structure, [x if part is None else part for x, part in pairs]))

    results = lax.map(step, list(map(split_chunks, leaves)))
    return jax.tree.map(lambda y: lax.collapse(jnp.moveaxis(y, 0, dim), dim, dim + 2), results)

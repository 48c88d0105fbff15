"""Cutting attention into tiles: some heads, a block of queries, and the keys that those can see."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.shapes import ceil_div, is_static, largest_divisor
from flax_xla_ops._lowering.portable.dynamic_slice import read_slice

_QUERIES = 128
_SCORES = 1 << 22
"""In a tile. Smaller ones keep too few threads busy."""
_MOST_BANDS = 4
"""Runs of blocks that see the same number of keys. Each is compiled apart."""


class Operands(NamedTuple):
    """Each is ``[batch, groups, heads in a group, ...]``, or has size 1 where it broadcasts."""

    query: Any
    key: Any
    value: Any
    bias: Any
    mask: Any = None
    key_lengths: Any = None


class Places(NamedTuple):
    """Of a tile's queries, as a column, and of its keys."""

    queries: jax.Array
    keys: jax.Array

    @classmethod
    def of(cls, whole: Operands) -> "Places":
        return cls(jnp.arange(whole.query.shape[3])[:, None], jnp.arange(whole.key.shape[3]))


Tile = Callable[[Places, list[Operands], Any], Any]
"""``(places, operands, rows) -> rows``, where rows are arrays with a row for each query."""


@dataclass(frozen=True)
class Tiling:
    """A query sees ``before`` and ``after`` keys around its own place. ``None`` is all."""

    before: int | None
    after: int | None
    dtype: np.dtype
    """Of the products' operands."""
    on_a_mesh: bool
    """Then XLA may split the batch and the heads, and a loop over them would gather them."""

    def map(self, tile: Tile, operands: list[Operands], rows: Any) -> Any:
        """Runs ``tile`` everywhere. Lists of ``operands`` are cut alike."""
        (batch, groups, heads, queries, _), keys = operands[0].query.shape, operands[0].key.shape[3]
        run: Any = partial(self._by_band, tile, queries, keys)
        if not self.on_a_mesh and is_static(batch, queries, keys):
            room = _SCORES // max(1, heads * min(queries, _QUERIES) * self._reach(queries, keys))
            run = partial(_in_chunks, run, 1, largest_divisor(groups, room))
            run = partial(_in_chunks, run, 0, largest_divisor(batch, room // groups))
        return run((operands, rows))

    def keeps_weights(self, x: Operands) -> bool:
        """Whether there is nothing to skip, and the weights take at most twice the room of the
        operands and the output. Then computing them again would only be slower.
        """
        (queries, depth), keys = x.query.shape[3:], x.key.shape[3]
        if not is_static(queries, keys, depth) or keys > 8 * depth:
            return False
        return queries <= _QUERIES or (self.before, self.after) == (None, None)

    def _reach(self, queries: int, keys: int) -> int:
        """The most keys that a block sees."""
        if self.before is None or self.after is None:
            return keys
        return min(keys, min(queries, _QUERIES) + self.before + self.after)

    def _by_band(self, tile: Tile, queries: int, keys: int, arrays: Any) -> Any:
        operands, rows = arrays
        if not is_static(queries, keys) or queries <= _QUERIES:
            return tile(Places.of(operands[0]), operands, rows)

        whole, reach = queries // _QUERIES, self._reach(queries, keys)
        growing = self.after is not None and reach == keys
        step = _QUERIES * ceil_div(whole, _MOST_BANDS if growing else 1)
        edges = sorted({*range(0, whole * _QUERIES, step), whole * _QUERIES, queries})
        bands = []
        for start, stop in pairwise(edges):
            seen = keys if self.after is None else min(keys, stop + self.after)
            shared = [_keys_of(x, partial(_slice, 0, seen)) for x in operands]
            own = [x._replace(key=None, value=None) for x in shared]
            places = jnp.arange(queries).reshape(1, 1, 1, -1, 1)
            band = jax.tree.map(partial(_slice, start, stop, dim=3), (places, own, rows))
            block = partial(self._block, tile, shared, seen, min(seen, reach))
            bands.append(_in_chunks(block, 3, min(_QUERIES, stop - start), band))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, 3), *bands)

    def _block(self, tile: Tile, shared: list[Operands], seen: int, reach: int, arrays: Any) -> Any:
        places, own, rows = arrays
        places, first = places[0, 0, 0], jnp.int32(0)
        operands = [x._replace(key=s.key, value=s.value) for x, s in zip(own, shared, strict=True)]
        if reach < seen:
            first = jnp.clip(places[0, 0] - self.before, 0, seen - reach)
            operands = [_keys_of(x, partial(_window, first, reach)) for x in operands]
        return tile(Places(places, first + jnp.arange(reach)), operands, rows)


def _keys_of(x: Operands, cut: Callable[..., jax.Array]) -> Operands:
    key, value = jax.tree.map(partial(cut, dim=3), (x.key, x.value))
    bias, mask = jax.tree.map(partial(cut, dim=4), (x.bias, x.mask))
    return x._replace(key=key, value=value, bias=bias, mask=mask)


def _slice(start: int, stop: int, x: jax.Array, dim: int) -> jax.Array:
    return x if x.shape[dim] == 1 else lax.slice_in_dim(x, start, stop, axis=dim)


def _window(first: Any, size: int, x: jax.Array, dim: int) -> jax.Array:
    if x.shape[dim] == 1:
        return x
    starts = [first if d == dim else jnp.zeros_like(first) for d in range(x.ndim)]
    sizes = tuple(size if d == dim else n for d, n in enumerate(x.shape))
    return read_slice(x, starts, sizes, True)


def _in_chunks(f: Callable[[Any], Any], dim: int, size: int, arrays: Any) -> Any:
    """A loop over ``size`` entries of ``dim`` at a time. Arrays that broadcast are shared."""
    leaves, structure = jax.tree.flatten(arrays)
    if all(x.shape[dim] <= size for x in leaves):
        return f(arrays)

    def chunks(x: jax.Array) -> jax.Array | None:
        if x.shape[dim] == 1:
            return None
        return jnp.moveaxis(x.reshape(*x.shape[:dim], -1, size, *x.shape[dim + 1 :]), dim, 0)

    def step(own: list[Any]) -> Any:
        pairs = zip(leaves, own, strict=True)
        return f(jax.tree.unflatten(structure, [x if part is None else part for x, part in pairs]))

    results = lax.map(step, list(map(chunks, leaves)))
    return jax.tree.map(lambda y: lax.collapse(jnp.moveaxis(y, 0, dim), dim, dim + 2), results)

"""A sort by any comparator, as a bitonic network: O(n log² n), all of it vectorised."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops._lowering.portable.sort import permute_along


def sort_with(
    operands: Sequence[ArrayLike], comparator: Callable[..., Any], dimension: int = -1
) -> list[jax.Array]:
    """Sorts arrays of one shape together, stably, by any comparator.

    Args:
        operands: The arrays.
        comparator: Takes scalars ``(a0, b0, a1, b1, ...)``, a pair from each array, and
            says whether ``a`` comes before ``b``. Whatever it says, the result is a
            permutation.
        dimension: What to sort along.

    Examples:
        >>> print(*ops.sort_with([jnp.array([-3, 1, 2])], lambda a, b: abs(a) < abs(b)))
        [ 1  2 -3]
    """
    arrays = [jnp.asarray(x) for x in operands]
    shapes = [x.shape for x in arrays]
    if len(set(shapes)) != 1 or not -len(shapes[0]) <= dimension < len(shapes[0]):
        raise ValueError(
            f"dimension is {dimension}, and the operands have shapes {shapes}. "
            "Pass arrays of one shape, and one of its dimensions."
        )

    def run(*arrays: jax.Array) -> list[jax.Array]:
        pairs = [x for x in arrays for _ in "ab"]
        precedes = ScalarFunction.trace_predicate("comparator", comparator, *pairs)
        return _sort_with(precedes, arrays, dimension)

    return auto_partition(run, arrays, jax.typeof(arrays[0]).sharding.spec)


@partial(jax.jit, static_argnums=2)
def _sort_with(precedes: ScalarFunction, arrays: Sequence[jax.Array], dim: int) -> list[jax.Array]:
    return permute_along(arrays, dim, lambda rows: _order(*lax.stop_gradient((precedes, rows))))


def _order(precedes: ScalarFunction, rows: list[jax.Array]) -> jax.Array:
    rows = [jnp.moveaxis(x, -1, 0) for x in rows]  # so that exchanges move whole vectors
    size, reads = len(rows[0]), precedes.reads
    compared = [a or b for a, b in zip(reads[::2], reads[1::2], strict=True)]
    places = lax.iota("int32", size)

    def asks(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> jax.Array:
        pairs = zip(replace_where(rows, compared, a), replace_where(rows, compared, b), strict=True)
        return precedes(*(x for pair in pairs for x in pair))[0]

    def exchange(own: list[jax.Array], mask: jax.Array) -> tuple[list[jax.Array], None]:
        # A partner past the end would be the largest of all, and so never moves.
        partners = jnp.where(places ^ mask < size, places ^ mask, places)
        other = [x.at[partners].get(mode="promise_in_bounds") for x in own]
        before, after = asks(own[1:], other[1:]), asks(other[1:], own[1:])
        comes_first = jnp.where(before == after, own[0] < other[0], before)
        stays = comes_first == jnp.expand_dims(places < partners, range(1, own[0].ndim))
        return [jnp.where(stays, a, b) for a, b in zip(own, other, strict=True)], None

    order = lax.broadcasted_iota("int32", rows[0].shape, 0)
    if size > 1:
        unsorted = precedes.typed([order, *list(compress(rows, compared))])
        order = lax.scan(exchange, unsorted, _masks(size))[0][0]
    return jnp.moveaxis(order, 0, -1)


def _masks(size: int) -> jax.Array:
    """At each stage, place ``i`` meets ``i ^ mask`` and the smaller value goes first."""
    masks = []
    for level in range((size - 1).bit_length()):
        masks += [(2 << level) - 1, *(1 << lower for lower in reversed(range(level)))]
    return jnp.array(masks, "int32")

"""A sort by any comparator, as a bitonic network: O(n log² n), all of it vectorised."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops._lowering.portable.sort import permute_along


def sort_with(
    operands: Sequence[ArrayLike], comparator: Callable[..., ArrayLike], dimension: int = -1
) -> list[jax.Array]:
    """Sorts arrays of one shape together, stably, by any comparator.

    Args:
        operands: The arrays to sort.
        comparator: Takes scalars ``(a0, b0, a1, b1, ...)``, a pair from each array, and
            returns whether ``a`` comes before ``b``. Even if it is inconsistent, the result
            is a permutation of the input.
        dimension: The dimension to sort along.

    Returns:
        The sorted arrays.

    Raises:
        ValueError: If the shapes differ, or ``dimension`` is out of range.
        TypeError: If ``comparator`` does not return one boolean scalar.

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
        pairs = [x for x in arrays for _ in range(2)]
        precedes = ScalarFunction.trace_predicate("comparator", comparator, *pairs)
        return _sort_with(precedes, arrays, dimension)

    return auto_partition(run, arrays, jax.typeof(arrays[0]).sharding.spec)


@partial(jax.jit, static_argnums=2)
def _sort_with(precedes: ScalarFunction, arrays: Sequence[jax.Array], dim: int) -> list[jax.Array]:
    def argsort(rows: list[jax.Array]) -> jax.Array:
        return _bitonic_argsort(*lax.stop_gradient((precedes, rows)))

    return permute_along(arrays, dim, argsort)


def _bitonic_argsort(precedes: ScalarFunction, rows: list[jax.Array]) -> jax.Array:
    """Returns the indices that stably sort the last dimension of ``rows``."""
    rows = [jnp.moveaxis(x, -1, 0) for x in rows]  # Each exchange then moves contiguous vectors.
    size, reads = len(rows[0]), precedes.used_arguments
    is_key = [a or b for a, b in zip(reads[::2], reads[1::2], strict=True)]
    positions = lax.iota("int32", size)

    def compare(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> jax.Array:
        pairs = zip(replace_where(rows, is_key, a), replace_where(rows, is_key, b), strict=True)
        return precedes(*(x for pair in pairs for x in pair))[0]

    def compare_exchange(own: list[jax.Array], mask: jax.Array) -> tuple[list[jax.Array], None]:
        """Runs one stage on ``[original indices, *keys]``. The indices break ties."""
        # A partner past the end would be the largest of all, and so never moves.
        partners = jnp.where(positions ^ mask < size, positions ^ mask, positions)
        other = [x.at[partners].get(mode="promise_in_bounds") for x in own]
        before, after = compare(own[1:], other[1:]), compare(other[1:], own[1:])
        comes_first = jnp.where(before == after, own[0] < other[0], before)
        stays = comes_first == jnp.expand_dims(positions < partners, range(1, own[0].ndim))
        return [jnp.where(stays, a, b) for a, b in zip(own, other, strict=True)], None

    indices = lax.broadcasted_iota("int32", rows[0].shape, 0)
    if size > 1:
        unsorted = precedes.match_vma([indices, *compress(rows, is_key)])
        in_order, _ = lax.scan(compare_exchange, unsorted, _stage_masks(size))
        indices = in_order[0]
    return jnp.moveaxis(indices, 0, -1)


def _stage_masks(size: int) -> jax.Array:
    """Returns a mask for each stage, at which position ``i`` is compared with ``i ^ mask``."""
    masks = []
    for level in range((size - 1).bit_length()):
        masks += [(2 << level) - 1, *(1 << lower for lower in reversed(range(level)))]
    return jnp.array(masks, "int32")

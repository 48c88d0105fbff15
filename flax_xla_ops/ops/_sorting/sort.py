"""``sort``, ``sort_key_val`` and ``top_k``."""

from collections.abc import Sequence
from functools import partial
from typing import overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import to_hashable
from flax_xla_ops._core.dtypes import total_order_key
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.ops._sorting.primitives import SORT, TOP_K


@overload
def sort(
    operand: ArrayLike,
    dimension: int = ...,
    is_stable: bool = ...,
    num_keys: int = ...,
    *,
    total_order: bool = ...,
) -> jax.Array: ...


@overload
def sort(
    operand: Sequence[ArrayLike],
    dimension: int = ...,
    is_stable: bool = ...,
    num_keys: int = ...,
    *,
    total_order: bool = ...,
) -> tuple[jax.Array, ...]: ...


def sort(
    operand: ArrayLike | Sequence[ArrayLike],
    dimension: int = -1,
    is_stable: bool = True,
    num_keys: int = 1,
    *,
    total_order: bool = False,
) -> jax.Array | tuple[jax.Array, ...]:
    """Computes ``lax.sort``, with the same results, several times faster on the CPU.

    Args:
        operand: An array, or a sequence of arrays of one shape that are sorted together.
        dimension: The dimension to sort along.
        is_stable: Whether equal keys must keep their order. On the CPU they always do.
        num_keys: How many of the arrays are keys. They are compared lexicographically.
        total_order: Whether to order floats as IEEE 754 does: -NaN, -inf, -0, 0, inf, NaN. By
            default the zeros tie, and every NaN comes last.

    Returns:
        The sorted array, or a tuple of them if ``operand`` is a sequence.

    Raises:
        TypeError: If ``total_order`` is set for complex keys.

    Examples:
        >>> print(ops.sort(jnp.array([1.0, 0.0, -0.0]), total_order=True))
        [-0.  0.  1.]
    """
    return _sort(operand, *to_hashable((dimension, is_stable, num_keys, total_order)))


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _sort(
    operand: PyTree, dimension: int, is_stable: bool, num_keys: int, total_order: bool
) -> PyTree:
    is_sequence = isinstance(operand, Sequence)
    arrays = list(operand) if is_sequence else [operand]
    stock = partial(lax.sort, dimension=dimension, is_stable=is_stable, num_keys=num_keys)
    if total_order and any(map(jnp.iscomplexobj, arrays[:num_keys])):
        raise TypeError("total_order is set, but complex keys have none. Sort by their parts.")

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        if not total_order:
            return SORT.call(stock, arrays)
        keys = [total_order_key(x) for x in arrays[:num_keys]]
        return SORT.call(stock, (*keys, *arrays))[len(keys) :]

    results = auto_partition(run, arrays, jax.typeof(arrays[0]).sharding.spec)
    return tuple(results) if is_sequence else results[0]


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[jax.Array, jax.Array]:
    """Sorts ``keys`` as ``sort`` does, and applies the same permutation to ``values``.

    Args:
        keys: The array to sort.
        values: An array of the same shape.
        dimension: The dimension to sort along.
        is_stable: Whether equal keys must keep their order. On the CPU they always do.

    Returns:
        The sorted keys and the permuted values.

    Examples:
        >>> print(*ops.sort_key_val(jnp.array([3, 1, 2]), jnp.array([30, 10, 20])))
        [1 2 3] [10 20 30]
    """
    keys, values = sort((keys, values), dimension, is_stable)
    return keys, values


def top_k(
    operand: ArrayLike, k: int, *, axis: int = -1, is_stable: bool = True
) -> tuple[jax.Array, jax.Array]:
    """Returns the ``k`` largest values along ``axis`` and their indices, as ``lax.top_k`` does.

    Args:
        operand: The array to search.
        k: How many values to return. It must be static.
        axis: The dimension to search along.
        is_stable: Ignored. Equal values always keep their order.

    Returns:
        The values, in descending order, and their int32 indices.

    Examples:
        >>> print(*ops.top_k(jnp.array([1, 5, 3]), 2))
        [5 3] [1 2]
    """
    return _top_k(operand, *to_hashable((k, axis)))


@partial(jax.jit, static_argnums=(1, 2))
def _top_k(x: jax.Array, k: int, axis: int) -> tuple[jax.Array, jax.Array]:
    stock = partial(lax.top_k, k=k, axis=axis)
    # This also lets lax check the arguments.
    result, _ = jax.eval_shape(stock, jax.ShapeDtypeStruct(x.shape, x.dtype))
    spec = inherit_spec(jax.typeof(x), result.shape)
    return auto_partition(partial(TOP_K.call, stock), [x], spec)

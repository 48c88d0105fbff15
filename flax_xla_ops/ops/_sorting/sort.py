"""``sort``, ``sort_key_val`` and ``top_k``."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import to_hashable
from flax_xla_ops._core.dtypes import total_order_key
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops.ops._sorting.primitives import SORT, TOP_K


def sort(
    operand: Any,
    dimension: int = -1,
    is_stable: bool = True,
    num_keys: int = 1,
    *,
    total_order: bool = False,
) -> Any:
    """``lax.sort``, with the same results, and several times faster on the CPU.

    Args:
        operand: An array, or a sequence of arrays of one shape.
        dimension: What to sort along.
        is_stable: Keep equal keys in order. On the CPU they always are.
        num_keys: How many of the arrays are compared, the first foremost.
        total_order: Order floats as IEEE 754 does: -NaN, -inf, -0, 0, inf, NaN. By default
            the zeros tie, and every NaN comes last.

    Examples:
        >>> print(ops.sort(jnp.array([1.0, 0.0, -0.0]), total_order=True))
        [-0.  0.  1.]
    """
    return _sort(operand, *to_hashable((dimension, is_stable, num_keys, total_order)))


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _sort(operand: Any, dimension: int, is_stable: bool, num_keys: int, total_order: bool) -> Any:
    several = isinstance(operand, Sequence)
    arrays = list(operand) if several else [operand]
    stock = partial(lax.sort, dimension=dimension, is_stable=is_stable, num_keys=num_keys)
    if total_order and any(map(jnp.iscomplexobj, arrays[:num_keys])):
        raise TypeError("total_order is set, but complex keys have none. Sort by their parts.")

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        if not total_order:
            return SORT.call(stock, arrays)
        keys = [total_order_key(x) for x in arrays[:num_keys]]
        return SORT.call(stock, (*keys, *arrays))[len(keys) :]

    results = auto_partition(run, arrays, jax.typeof(arrays[0]).sharding.spec)
    return tuple(results) if several else results[0]


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[jax.Array, jax.Array]:
    """Sorts ``keys``, and moves ``values`` with them. See ``sort``."""
    return sort((keys, values), dimension, is_stable)


def top_k(operand: ArrayLike, k: int, *, axis: int = -1, is_stable: bool = True) -> Any:
    """``lax.top_k``: the ``k`` largest values along ``axis``, and their indices.

    Of equal values the first comes first, whatever ``is_stable`` says.

    Examples:
        >>> print(*ops.top_k(jnp.array([1, 5, 3]), 2))
        [5 3] [1 2]
    """
    return _top_k(operand, *to_hashable((k, axis)))


@partial(jax.jit, static_argnums=(1, 2))
def _top_k(x: jax.Array, k: int, axis: int) -> Any:
    stock = partial(lax.top_k, k=k, axis=axis)
    result, _ = jax.eval_shape(stock, jax.ShapeDtypeStruct(x.shape, x.dtype))  # lax's checks
    spec = inherit_spec(jax.typeof(x), result.shape)
    return auto_partition(partial(TOP_K.call, stock), [x], spec)

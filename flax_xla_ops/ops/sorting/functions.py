"""``sort``, ``sort_key_val`` and ``top_k``."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.dtypes import widened
from flax_xla_ops._core.mesh import inherited_spec, left_to_xla
from flax_xla_ops.ops.sorting.order import in_order, lax_order_key, stable_order, total_order_key
from flax_xla_ops.ops.windows.axis import is_static

# XLA's partial sort of float32 beats a whole sort while it keeps at most one in this many.
_FEW = 16


@partial(jax.jit, static_argnames=("dimension", "is_stable", "num_keys", "total_order"))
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

    Example:
        >>> print(ops.sort(jnp.array([1.0, 0.0, -0.0]), total_order=True))
        [-0.  0.  1.]
    """
    several = isinstance(operand, Sequence)
    arrays = list(operand) if several else [operand]
    stock = partial(lax.sort, dimension=dimension, is_stable=is_stable, num_keys=num_keys)
    jax.eval_shape(stock, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays])  # lax's checks
    if total_order and any(map(jnp.iscomplexobj, arrays[:num_keys])):
        raise TypeError("total_order is set, but complex keys have none. Sort by their parts.")

    def by_integers(*arrays: jax.Array) -> list[jax.Array]:
        key = total_order_key if total_order else lax_order_key

        def order(rows: list[jax.Array]) -> jax.Array:
            return stable_order([key(x) for x in rows[:num_keys]])

        return reordered(arrays, dimension, order)

    def by_lax(*arrays: jax.Array) -> list[jax.Array]:
        return list(stock(arrays))

    def run(*arrays: jax.Array) -> list[jax.Array]:
        lone_integers = len(arrays) == 1 and not jnp.issubdtype(arrays[0].dtype, jnp.floating)
        if lone_integers or any(map(jnp.iscomplexobj, arrays[:num_keys])):
            return by_lax(*arrays)
        if total_order:
            return by_integers(*arrays)
        return lax.platform_dependent(*arrays, cpu=by_integers, default=by_lax)

    results = left_to_xla(run, arrays, jax.typeof(arrays[0]).sharding.spec)
    return tuple(results) if several else results[0]


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[jax.Array, jax.Array]:
    """Sorts ``keys``, and moves ``values`` with them. See ``sort``."""
    return sort((keys, values), dimension, is_stable)


@partial(jax.jit, static_argnames=("k", "axis", "is_stable"))
def top_k(operand: ArrayLike, k: int, *, axis: int = -1, is_stable: bool = True) -> Any:
    """``lax.top_k``: the ``k`` largest values along ``axis``, and their indices.

    Of equal values the first comes first, whatever ``is_stable`` says.

    Example:
        >>> print(*ops.top_k(jnp.array([1, 5, 3]), 2))
        [5 3] [1 2]
    """
    x = jnp.asarray(operand)
    stock = partial(lax.top_k, k=k, axis=axis)
    result, _ = jax.eval_shape(stock, jax.ShapeDtypeStruct(x.shape, x.dtype))  # lax's checks

    def on_cpu(x: jax.Array) -> list[jax.Array]:
        rows = jnp.moveaxis(x, axis, -1)
        few = not is_static(k, rows.shape[-1]) or k * _FEW <= rows.shape[-1]
        if few and widened(rows).dtype == jnp.float32:
            indices = lax.top_k(widened(lax.stop_gradient(rows)), k)[1]
        else:
            indices = stable_order([~total_order_key(rows)])[..., :k]
        return [jnp.moveaxis(y, -1, axis) for y in (in_order(rows, indices), indices)]

    run = partial(lax.platform_dependent, cpu=on_cpu, default=lambda x: list(stock(x)))
    return left_to_xla(run, [x], inherited_spec(jax.typeof(x), result.shape))


def reordered(
    arrays: Sequence[jax.Array], dimension: int, order: Callable[[list[jax.Array]], jax.Array]
) -> list[jax.Array]:
    """Permutes ``dimension`` by ``order(arrays)``, which sees that dimension last."""
    rows = [jnp.moveaxis(x, dimension, -1) for x in arrays]
    indices = order(rows)
    return [jnp.moveaxis(in_order(x, indices), -1, dimension) for x in rows]

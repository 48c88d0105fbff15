"""Sorts, all of which are stable."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from flax_xla_ops import ops
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.functions import wrap_function
from flax_xla_ops.xla._arguments.types import StaticInt, VariadicFunction
from flax_xla_ops.xla._decorators import xla_op


class XlaKeyValueSortOutput(NamedTuple):
    """The sorted keys, and the values in the same order."""

    sorted_keys: jax.Array
    sorted_values: jax.Array


@xla_op
def xla_sort(input: ArrayLike, name: str | None = None) -> jax.Array:
    """Sorts the last dimension in IEEE total order: -NaN, -inf, -0, 0, inf, NaN.

    Args:
        input: Real numbers or booleans, of rank 1 or more.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The sorted array.

    Examples:
        >>> print(xla_sort(jnp.array([1.0, 0.0, -0.0])))
        [-0.  0.  1.]
    """
    return ops.sort(_check_keys("input", input), total_order=True)


@xla_op
def xla_key_value_sort(
    keys: ArrayLike, values: ArrayLike, name: str | None = None
) -> XlaKeyValueSortOutput:
    """Sorts ``keys`` as ``xla_sort`` does, and permutes ``values`` in the same way.

    Args:
        keys: Real numbers or booleans, of rank 1 or more. Equal keys keep their order.
        values: An array with the shape of ``keys``, of any dtype.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The named tuple ``(sorted_keys, sorted_values)``.

    Examples:
        >>> print(*xla_key_value_sort(jnp.array([3, 1, 2]), jnp.array([30, 10, 20])))
        [1 2 3] [10 20 30]
    """
    arrays = {"keys": _check_keys("keys", keys), "values": check.array("values", values)}
    check.same_shape(arrays)
    return XlaKeyValueSortOutput(*ops.sort(list(arrays.values()), total_order=True))


@xla_op
def xla_variadic_sort(
    inputs: Sequence[ArrayLike],
    dimension: StaticInt,
    comparator: VariadicFunction,
    is_stable: bool,
    name: str | None = None,
) -> list[jax.Array]:
    """Sorts several arrays together by any comparator, as ``ops.sort_with`` does.

    Args:
        inputs: A list of arrays of one shape.
        dimension: The dimension to sort along. It may be negative.
        comparator: Takes the scalars ``(a0, b0, a1, b1, ...)``, a pair from each array, and returns
            whether ``a`` comes before ``b``.
        is_stable: Has no effect, since the sort is always stable.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The sorted arrays, as a list.

    Examples:
        >>> print(*xla_variadic_sort([jnp.array([-3, 1, 2])], 0, lambda a, b: a * a < b * b, True))
        [ 1  2 -3]
    """
    named = check.named_items("inputs", inputs)
    arrays = {label: check.array(label, x) for label, x in named.items()}
    rank = len(check.same_shape(arrays))
    dim = check.dimension("dimension", dimension, rank, allow_negative=True)
    check.flag("is_stable", is_stable)
    return ops.sort_with(list(arrays.values()), wrap_function("comparator", comparator), dim)


def _check_keys(name: str, value: ArrayLike) -> jax.Array:
    return check.non_scalar(name, check.array(name, value, "real numbers or booleans"))

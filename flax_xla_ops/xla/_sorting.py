"""Sorts. All are stable."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from flax_xla_ops import ops
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.functions import adapted
from flax_xla_ops.xla._decorators import xla_op


class XlaKeyValueSortOutput(NamedTuple):
    sorted_keys: jax.Array
    sorted_values: jax.Array


@xla_op
def xla_sort(input: ArrayLike, name: str | None = None) -> jax.Array:
    """Sorts the last dimension in IEEE total order: -NaN, -inf, -0, 0, inf, NaN."""
    return ops.sort(_keys("input", input), total_order=True)


@xla_op
def xla_key_value_sort(
    keys: ArrayLike, values: ArrayLike, name: str | None = None
) -> XlaKeyValueSortOutput:
    """Sorts ``keys`` as ``xla_sort`` does, and moves ``values`` with them."""
    arrays = {"keys": _keys("keys", keys), "values": check.array("values", values)}
    check.one_shape(arrays)
    return XlaKeyValueSortOutput(*ops.sort(list(arrays.values()), total_order=True))


@xla_op
def xla_variadic_sort(
    inputs: Sequence[ArrayLike],
    dimension: Any,
    comparator: Callable[..., Any],
    is_stable: bool,
    name: str | None = None,
) -> list[jax.Array]:
    """``ops.sort_with``. The comparator takes ``(a0, b0, a1, b1, ...)``."""
    arrays = {label: check.array(label, x) for label, x in check.numbered("inputs", inputs).items()}
    dim = check.dimension("dimension", dimension, len(check.one_shape(arrays)), from_end=True)
    check.flag("is_stable", is_stable)
    return ops.sort_with(list(arrays.values()), adapted("comparator", comparator), dim)


def _keys(name: str, value: Any) -> jax.Array:
    keys = check.array(name, value, "real numbers or booleans")
    if not keys.ndim:
        raise ValueError(f"{name} is a scalar. Pass an array of rank 1 or more.")
    return keys

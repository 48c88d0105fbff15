"""Bounded dynamic dimensions: a padded array that knows how much of it counts."""

from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._decorators import xla_op


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BoundedArray:
    """An array of which only the leading part counts. It is a pytree.

    The reductions skip the rest, and ``np.asarray`` leaves it out. For any other op, call
    ``xla_remove_dynamic_dimension_size`` first.
    """

    padded: jax.Array
    sizes: dict[int, jax.Array]
    """How many entries count, for each dynamic dimension."""

    @property
    def dtype(self) -> np.dtype:
        return self.padded.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        ends = [self.sizes.get(dim) for dim in range(self.padded.ndim)]
        leading = np.asarray(self.padded)[tuple(map(slice, ends))]
        return np.asarray(leading, dtype, copy=copy)

    def __jax_array__(self, *_: Any) -> NoReturn:
        raise TypeError(
            f"Dimensions {sorted(self.sizes)} of this array have a dynamic size, which only the "
            "reductions honour. Call xla_remove_dynamic_dimension_size first."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __jax_array__
    __truediv__ = __rtruediv__ = __matmul__ = __neg__ = __pow__ = __jax_array__


def unpacked(value: Any) -> tuple[Any, dict[int, jax.Array]]:
    """A value's array and its dynamic sizes. A plain array has none."""
    return (value.padded, value.sizes) if isinstance(value, BoundedArray) else (value, {})


def packed(x: jax.Array, sizes: dict[int, jax.Array]) -> Any:
    return BoundedArray(x, sizes) if sizes else x


@xla_op
def xla_set_dynamic_dimension_size(
    input: ArrayLike | BoundedArray, dim_index: Any, size: ArrayLike, name: str | None = None
) -> BoundedArray:
    """Makes only the first ``size`` entries along a dimension count.

    ``size`` may be traced, and is then clamped to the dimension.

    Examples:
        >>> two = xla_set_dynamic_dimension_size(jnp.array([1, 2, 4]), 0, 2)
        >>> print(xla_reduce(two, 0, [0], jnp.add))
        3
    """
    value, sizes = unpacked(input)
    x, count = check.array("input", value), check.scalar("size", check.indices("size", size))
    dim = check.dimension("dim_index", dim_index, x.ndim)
    if not isinstance(size, jax.core.Tracer) and not 0 <= np.asarray(size) <= x.shape[dim]:
        raise ValueError(
            f"size is {size}, but input has shape {x.shape}. Pass a size from 0 to {x.shape[dim]}."
        )
    return BoundedArray(x, sizes | {dim: jnp.clip(count, 0, x.shape[dim]).astype("int32")})


@xla_op
def xla_remove_dynamic_dimension_size(
    input: ArrayLike | BoundedArray, dim_index: Any, name: str | None = None
) -> Any:
    """Makes the whole of a dimension count again. A plain array is unchanged."""
    value, sizes = unpacked(input)
    x = check.array("input", value)
    dim = check.dimension("dim_index", dim_index, x.ndim)
    return packed(x, {other: size for other, size in sizes.items() if other != dim})


@xla_op
def xla_set_bound(input: ArrayLike, bound: Any, name: str | None = None) -> jax.Array:
    """An int32 scalar, unchanged. ``bound`` is a promise, and does not clamp."""
    check.constant("bound", bound, [])
    return check.scalar("input", check.of_dtype("input", input, np.dtype("int32"), "as sizes do"))

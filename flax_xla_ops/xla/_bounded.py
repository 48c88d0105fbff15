"""Bounded dynamic dimensions: padded arrays whose valid size is known only at run time."""

from dataclasses import dataclass
from typing import NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._core.types import PyTree
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.types import StaticInt
from flax_xla_ops.xla._decorators import xla_op


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BoundedArray:
    """A padded array, of which only the leading entries of each dynamic dimension are valid.

    It is a pytree, and ``xla_set_dynamic_dimension_size`` makes one. ``xla_reduce`` and the
    variadic reductions skip the padding, and ``np.asarray`` drops it. Before any other op, call
    ``xla_remove_dynamic_dimension_size``.

    Attributes:
        padded: The array at its static size.
        sizes: The number of valid entries, for each dynamic dimension.

    Examples:
        >>> import numpy as np
        >>> x = xla_set_dynamic_dimension_size(jnp.array([1, 2, 4]), 0, 2)
        >>> print(x.padded, x.sizes[0], np.asarray(x))
        [1 2 4] 2 [1 2]
    """

    padded: jax.Array
    sizes: dict[int, jax.Array]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the entries."""
        return self.padded.dtype

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        stops = [self.sizes.get(dim) for dim in range(self.padded.ndim)]
        valid = np.asarray(self.padded)[tuple(map(slice, stops))]
        return np.asarray(valid, dtype, copy=copy)

    def __jax_array__(self, *_: object) -> NoReturn:
        raise TypeError(
            f"Dimensions {sorted(self.sizes)} of this array have a dynamic size, which only the "
            "reductions honour. Call xla_remove_dynamic_dimension_size first."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __jax_array__
    __truediv__ = __rtruediv__ = __matmul__ = __neg__ = __pow__ = __jax_array__


MaybeBounded: TypeAlias = ArrayLike | BoundedArray


@xla_op
def xla_set_dynamic_dimension_size(
    input: MaybeBounded, dim_index: StaticInt, size: ArrayLike, name: str | None = None
) -> BoundedArray:
    """Marks only the first ``size`` entries along a dimension as valid.

    Args:
        input: An array, or a ``BoundedArray``.
        dim_index: The dimension to make dynamic.
        size: An integer from 0 to the dimension's static size. A traced one is clamped to that
            range.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        A ``BoundedArray`` that holds all of ``input``.

    Examples:
        >>> first_two = xla_set_dynamic_dimension_size(jnp.array([1, 2, 4]), 0, 2)
        >>> print(xla_reduce(first_two, 0, [0], jnp.add))
        3
    """
    padded, sizes = detach_sizes(input)
    x = check.array("input", padded)
    count = check.scalar("size", check.indices("size", size))
    dim = check.dimension("dim_index", dim_index, x.ndim)
    if not isinstance(size, jax.core.Tracer) and not 0 <= np.asarray(size) <= x.shape[dim]:
        raise ValueError(
            f"size is {size}, but input has shape {x.shape}. Pass a size from 0 to {x.shape[dim]}."
        )
    return BoundedArray(x, sizes | {dim: jnp.clip(count, 0, x.shape[dim]).astype("int32")})


@xla_op
def xla_remove_dynamic_dimension_size(
    input: MaybeBounded, dim_index: StaticInt, name: str | None = None
) -> PyTree:
    """Makes a dimension static again, so that its padding counts as data.

    Args:
        input: A ``BoundedArray``. A plain array is returned unchanged.
        dim_index: The dimension to make static.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The padded array, or a ``BoundedArray`` if other dimensions are still dynamic.

    Examples:
        >>> first_two = xla_set_dynamic_dimension_size(jnp.array([1, 2, 4]), 0, 2)
        >>> print(xla_remove_dynamic_dimension_size(first_two, 0))
        [1 2 4]
    """
    padded, sizes = detach_sizes(input)
    x = check.array("input", padded)
    dim = check.dimension("dim_index", dim_index, x.ndim)
    return attach_sizes(x, {other: size for other, size in sizes.items() if other != dim})


@xla_op
def xla_set_bound(input: ArrayLike, bound: StaticInt, name: str | None = None) -> jax.Array:
    """Declares an upper bound for a dynamic size, and returns the size unchanged.

    Args:
        input: An int32 scalar.
        bound: A promise that ``input`` is no larger. It is not enforced, and does not clamp.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        ``input``, as an int32 scalar.

    Examples:
        >>> print(xla_set_bound(3, 8))
        3
    """
    check.constant("bound", bound, [])
    size = check.array_of_dtype("input", input, np.dtype("int32"), "as sizes do")
    return check.scalar("input", size)


def detach_sizes(value: MaybeBounded) -> tuple[ArrayLike, dict[int, jax.Array]]:
    """Returns the padded array and the dynamic sizes of ``value``. A plain array has no sizes."""
    return (value.padded, value.sizes) if isinstance(value, BoundedArray) else (value, {})


def attach_sizes(x: jax.Array, sizes: dict[int, jax.Array]) -> jax.Array | BoundedArray:
    """Returns ``x`` as a ``BoundedArray``, or unchanged if no size is dynamic."""
    return BoundedArray(x, sizes) if sizes else x

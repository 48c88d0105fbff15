"""Reductions and selections over sliding windows."""

import jax
from jax.typing import ArrayLike

from flax_xla_ops import ops
from flax_xla_ops._core.arguments import IntPairs
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.functions import wrap_function
from flax_xla_ops.xla._arguments.types import BinaryFunction, StaticIntMatrix, StaticInts
from flax_xla_ops.xla._decorators import xla_op


@xla_op
def xla_reduce_window(
    input: ArrayLike,
    init_value: ArrayLike,
    window_dimensions: StaticInts,
    window_strides: StaticInts,
    base_dilations: StaticInts | None,
    window_dilations: StaticInts | None,
    padding: StaticIntMatrix,
    computation: BinaryFunction,
    name: str | None = None,
) -> jax.Array:
    """Reduces each sliding window of an array, as ``ops.reduce_window`` does.

    Args:
        input: An array.
        init_value: The scalar that each window's reduction starts from.
        window_dimensions: The window's size along every dimension.
        window_strides: The stride along every dimension.
        base_dilations: The input's dilation along every dimension. Empty means ones.
        window_dilations: The window's dilation along every dimension. Empty means ones.
        padding: ``(low, high)`` for every dimension. Negative padding crops.
        computation: The reducer, a function of two scalars.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        One value for each window. It is empty if the window is longer than the padded input.

    Examples:
        >>> x = jnp.array([1, 3, 4, 2])
        >>> print(xla_reduce_window(x, 0, [2], [1], [], [], [[0, 0]], jnp.maximum))
        [3 4 4]
    """
    x, init = check.same_dtype({"input": input, "init_value": init_value})
    return ops.reduce_window(
        x,
        check.scalar("init_value", init),
        wrap_function("computation", computation),
        *_check_window(x.ndim, window_dimensions, window_strides, padding),
        check.dilations("base_dilations", base_dilations, x.ndim),
        check.dilations("window_dilations", window_dilations, x.ndim),
    )


@xla_op
def xla_select_and_scatter(
    operand: ArrayLike,
    window_dimensions: StaticInts,
    window_strides: StaticInts,
    padding: StaticIntMatrix,
    source: ArrayLike,
    init_value: ArrayLike,
    select: BinaryFunction,
    scatter: BinaryFunction,
    name: str | None = None,
) -> jax.Array:
    """Selects one element of each window, and scatters a value of ``source`` to its position.

    It runs as ``ops.select_and_scatter``. With ``>=`` and a sum, it is a max pool's gradient.

    Args:
        operand: The array whose elements are compared.
        window_dimensions: As in ``xla_reduce_window``.
        window_strides: As in ``xla_reduce_window``.
        padding: As in ``xla_reduce_window``.
        source: One value for each window.
        init_value: The scalar that every element of the result starts as.
        select: Each window is scanned in row-major order, skipping padding. The element selected
            so far stays while ``select(selected, next)`` is true.
        scatter: A selected position becomes ``scatter(current, source[window])``.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        An array with the shape and dtype of ``operand``.

    Examples:
        >>> x, source = jnp.array([1, 3, 4, 2]), jnp.array([10, 20])
        >>> print(xla_select_and_scatter(x, [2], [2], [[0, 0]], source, 0, jax.lax.ge, jnp.add))
        [ 0 10 20  0]
    """
    x, source, init = check.same_dtype(
        {"operand": operand, "source": source, "init_value": init_value}
    )
    return ops.select_and_scatter(
        x,
        wrap_function("select", select),
        *_check_window(x.ndim, window_dimensions, window_strides, padding),
        source,
        check.scalar("init_value", init),
        wrap_function("scatter", scatter),
    )


def _check_window(
    rank: int, window_dimensions: StaticInts, window_strides: StaticInts, padding: StaticIntMatrix
) -> tuple[tuple[int, ...], tuple[int, ...], IntPairs]:
    return (
        check.constant("window_dimensions", window_dimensions, [rank], minimum=1),
        check.constant("window_strides", window_strides, [rank], minimum=1),
        check.constant("padding", padding, [rank, 2]),
    )

"""Reduces any of lax's convolutions to a ``Problem``.

JAX expresses both gradients of a convolution as further convolutions, so they
arrive here like any other and are recognised by their geometry alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from flax_xla_ops._core.arguments import IntPairs
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.types import OutSharding
from flax_xla_ops._core.windows import WindowDim
from flax_xla_ops._lowering.conv.problem import Problem
from flax_xla_ops._lowering.partitioning import AutoPartitioning

# Stands for a symbolic batch size. Portable methods read the real one from their operands.
_TYPICAL_BATCH = 16


@dataclass(frozen=True)
class LaxConv:
    """The parameters of ``lax.conv_general_dilated_p``."""

    window_strides: tuple[int, ...]
    padding: IntPairs
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int
    precision: Any
    preferred_element_type: DTypeLike | None
    out_sharding: OutSharding

    def result_dtype(self, operand: np.dtype) -> np.dtype:
        preferred = self.preferred_element_type
        return np.dtype(operand if preferred is None else preferred)

    def as_problem(
        self, lhs: jax.Array, rhs: jax.Array, partitioning: AutoPartitioning, mapped: bool
    ) -> Problem | None:
        """Returns the canonical form, or ``None`` if it is empty or only lax can compute it."""
        lhs_spec, rhs_spec, _ = self.dimension_numbers
        batch, _, *sizes = (lhs.shape[d] for d in lhs_spec)
        features, inputs, *window = (rhs.shape[d] for d in rhs_spec)
        dtype = _choose_accumulator(lhs.dtype, self.result_dtype(lhs.dtype))
        if dtype is None or not is_static(features, *sizes, *window):
            return None
        window_dims = tuple(
            self._make_window_dim(d, *pair)
            for d, pair in enumerate(zip(sizes, window, strict=True))
        )
        if any(size == 0 for size in (*lhs.shape, *rhs.shape, *(a.out for a in window_dims))):
            return None
        examples = batch // self.batch_group_count
        kernel_gradient = self._is_kernel_gradient(window_dims)
        if kernel_gradient:
            examples, inputs = inputs, examples
            window_dims = tuple(window_dim.swap_outputs_and_taps() for window_dim in window_dims)
        if not is_static(inputs):
            return None
        groups = self.feature_group_count * self.batch_group_count
        return Problem(
            kernel_gradient,
            int(examples) if is_static(examples) else _TYPICAL_BATCH,
            window_dims,
            int(groups),
            int(inputs),
            int(features // groups),
            dtype,
            partitioning,
            direct_only=lax.Precision.HIGHEST in np.ravel(self.precision),
            groups_are_examples=mapped,
        )

    def convert_operands(
        self, lhs: jax.Array, rhs: jax.Array, problem: Problem
    ) -> tuple[jax.Array, jax.Array]:
        """Converts the operands to the layout and dtype of ``problem``."""
        (batch, feature, *spatial), (out, contracted, *window), _ = self.dimension_numbers
        if problem.kernel_gradient:
            x, other = (
                lhs.transpose(feature, *spatial, batch),
                rhs.transpose(contracted, *window, out),
            )
            groups_in_examples = self.feature_group_count
        else:
            x, other = (
                lhs.transpose(batch, *spatial, feature),
                rhs.transpose(*window, contracted, out),
            )
            groups_in_examples = self.batch_group_count
        if groups_in_examples > 1:
            x = x.reshape(groups_in_examples, -1, *x.shape[1:])
            x = lax.collapse(jnp.moveaxis(x, 0, -2), x.ndim - 2)
        if jnp.issubdtype(problem.dtype, jnp.inexact):
            return x.astype(problem.dtype), other.astype(problem.dtype)
        return x, other

    def convert_result(self, solved: jax.Array, problem: Problem, operand: np.dtype) -> jax.Array:
        """Converts the solution of ``problem`` to the layout and dtype that lax returns."""
        last = solved.ndim - 1
        batch = last - 1 if problem.kernel_gradient else 0
        order = [batch, last, *(d for d in range(last) if d != batch)]
        permutation = [order[d] for d in np.argsort(self.dimension_numbers.out_spec)]
        return solved.transpose(permutation).astype(self.result_dtype(operand))

    def _make_window_dim(self, d: int, size: int, window: int) -> WindowDim:
        steps = (self.window_strides[d], self.rhs_dilation[d], self.lhs_dilation[d])
        low, high = map(int, self.padding[d])
        return WindowDim.from_padding(size, window, (low, high), *map(int, steps))

    def _is_kernel_gradient(self, window_dims: Sequence[WindowDim]) -> bool:
        """Guesses from the geometry. A wrong guess gives the same values, only more slowly."""
        batch, feature = self.dimension_numbers.lhs_spec[:2]
        swapped = batch > feature
        taps = math.prod(window_dim.window for window_dim in window_dims)
        positions = math.prod(window_dim.out for window_dim in window_dims)
        if self.batch_group_count > 1:
            return swapped or taps > positions
        # Examples may also come after channels because the user stores them that way.
        largest_kernel = taps if self.feature_group_count > 1 else max(taps, 256)
        return swapped and positions <= largest_kernel


def _choose_accumulator(operand: np.dtype, result: np.dtype) -> np.dtype | None:
    if jnp.issubdtype(result, jnp.integer):  # wrapping sums agree in any order
        exotic = not jnp.issubdtype(operand, jnp.integer) or jnp.iinfo(operand).bits < 8
        return None if exotic else result
    if not jnp.issubdtype(result, jnp.inexact):
        return None
    full_precision = [
        t for t in (operand, result) if jnp.issubdtype(t, jnp.inexact) and t.itemsize > 2
    ]
    return np.result_type(np.float32, *full_precision)

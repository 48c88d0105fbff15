"""The override of lax's convolution primitive, which the planner lowers on the CPU."""

from collections.abc import Iterator
from typing import Any

from jax import lax

from flax_xla_ops._core.primitives.override import BilinearOverride
from flax_xla_ops._core.types import Aval
from flax_xla_ops._lowering.conv.canonical import LaxConv
from flax_xla_ops._lowering.dispatch import register_override
from flax_xla_ops._lowering.kernels.conv.convolve import convolve_with_kernel
from flax_xla_ops._lowering.partitioning import ParallelDim
from flax_xla_ops._lowering.portable.conv.convolve import convolve


def conv_parallel_dims(*_avals: Aval, mapped: bool, **params: Any) -> Iterator[ParallelDim]:
    """Yields the batch, the input features and the output features, unless groups span them."""
    conv = LaxConv(**params)
    lhs, rhs, out = conv.dimension_numbers
    if conv.batch_group_count == 1:
        yield lhs[0], None, out[0]
    if conv.feature_group_count == 1:
        yield lhs[1], rhs[1], None
    if conv.feature_group_count == conv.batch_group_count == 1:
        yield None, rhs[0], out[1]


CONV = BilinearOverride(lax.conv_general_dilated_p)
register_override(CONV, convolve, conv_parallel_dims, kernel=convolve_with_kernel)

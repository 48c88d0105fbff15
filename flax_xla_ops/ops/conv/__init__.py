"""Convolution: lax's interface and rules, on algorithms that a planner picks."""

from flax_xla_ops.ops.conv.explain import ConvExplanation, explain_conv
from flax_xla_ops.ops.conv.general import conv_general_dilated
from flax_xla_ops.ops.conv.transpose import conv_transpose

__all__ = ["ConvExplanation", "conv_general_dilated", "conv_transpose", "explain_conv"]

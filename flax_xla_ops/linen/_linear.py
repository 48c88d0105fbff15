"""The layers that are one contraction or lookup, and ``Dense``'s two tensor-parallel forms."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import jax
from flax import linen

from flax_xla_ops import ops
from flax_xla_ops._core.dtypes import add_bias
from flax_xla_ops._core.manual_axes import axis_size, to_axis_tuple
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops._layers.linear import UpcastingMatmul, lookup, select_matmul
from flax_xla_ops._layers.random_keys import find_mask_axes
from flax_xla_ops._layers.tensor_parallel import Matmul, column_parallel_matmul, row_parallel_matmul
from flax_xla_ops.linen._lifting import SplitParameters, takes_shards


def default_hooks(layer: linen.Module, **hooks: Any) -> None:
    """Fills the hooks that the caller left at ``None``."""
    for name, ours in hooks.items():
        product = select_matmul(getattr(layer, name), ours, getattr(layer, "quantize", None))
        object.__setattr__(layer, name, product)


def call_summing_wide(layer: Any, hook: str, call: Callable[..., Any], *args: Any) -> Any:
    """Stock's ``call``, whose product is the layer's attribute ``hook``."""
    if not layer.use_bias:
        return call(*args)
    own = getattr(layer, hook)
    object.__setattr__(layer, hook, product := UpcastingMatmul(own))
    try:
        return product.narrowed(call(*args))
    finally:
        object.__setattr__(layer, hook, own)


class Dense(SplitParameters, linen.Dense):
    """``flax.linen.Dense`` on ``ops.dot_general``. On shards it never communicates.

    Like the next two, it also takes ``quantize="int8"``, as ``ops.einsum`` does.
    """

    _: KW_ONLY
    quantize: str | None = None

    def __post_init__(self) -> None:
        default_hooks(self, dot_general=ops.dot_general)
        super().__post_init__()

    @linen.nowrap  # stock's method is the one that interceptors see
    @takes_shards
    def __call__(self, inputs: Any) -> Any:
        return call_summing_wide(self, "dot_general", super().__call__, inputs)


class DenseGeneral(linen.DenseGeneral):
    """``flax.linen.DenseGeneral`` on ``ops.dot_general``."""

    _: KW_ONLY
    quantize: str | None = None

    def __post_init__(self) -> None:
        default_hooks(self, dot_general=ops.dot_general)
        super().__post_init__()

    @linen.nowrap  # stock's method is the one that interceptors see
    @takes_shards
    def __call__(self, inputs: Any) -> Any:
        return call_summing_wide(self, "dot_general", super().__call__, inputs)


class Einsum(linen.Einsum):
    """``flax.linen.Einsum`` on ``ops.einsum``."""

    _: KW_ONLY
    quantize: str | None = None

    @linen.compact
    @takes_shards
    def __call__(self, inputs: Any, einsum_str: str | None = None) -> Any:
        """Contracts ``inputs`` with the kernel."""
        equation = linen.merge_param("einsum_str", self.einsum_str, einsum_str).replace(" ", "")
        if "->" not in equation or equation.count(",") != 1:
            raise ValueError(f"einsum_str is {equation!r}. Give it two operands and '->'.")
        kernel, bias = self.param("kernel", self.kernel_init, self.shape, self.param_dtype), None
        if self.use_bias:
            stored, spread = self._get_bias_shape(equation, inputs, kernel)
            bias = self.param("bias", self.bias_init, stored, self.param_dtype).reshape(spread)
        operands: list[Any] = self.promote_dtype(inputs, kernel, bias, dtype=self.dtype)
        options: dict[str, Any] = {
            "quantize": self.quantize,
            "precision": self.precision,
            "preferred_element_type": self.preferred_element_type,
        }
        y = ops.einsum(equation, *operands[:2], **options)
        return add_bias(y, operands[2])


class Embed(linen.Embed):
    """``flax.linen.Embed`` on ``ops.embed``: the table's gradient is summed in float32 or wider."""

    attend = takes_shards(linen.Embed.attend)

    @takes_shards
    def __call__(self, inputs: Any) -> Any:
        """The rows for integer ``inputs``."""
        rows = lookup(self.embedding, inputs)
        return self.promote_dtype(rows, dtype=self.dtype, inexact=False)[0]


class _ParallelDense(SplitParameters, linen.Dense):
    _: KW_ONLY
    axis_name: AxisNames = "model"
    quantize: str | None = None

    @linen.nowrap
    def _operands(self, inputs: jax.Array, in_features: int) -> Any:
        kernel = self.param(
            "kernel", self.kernel_init, (in_features, self.features), self.param_dtype
        )
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        hook = self.dot_general_cls() if self.dot_general_cls else self.dot_general
        product = Matmul(select_matmul(hook, ops.dot_general, self.quantize), self.precision)
        arrays = self.promote_dtype(inputs, kernel, bias, dtype=self.dtype)
        return product, *arrays, to_axis_tuple(self.axis_name)


class ColumnParallelLinear(_ParallelDense):
    """``Dense``, with its output features split over the mesh axis ``axis_name``.

    It has ``Dense``'s other arguments and parameters. Its forward pass sends nothing. Given whole
    arrays it returns a whole array; on shards, each device's features.
    """

    @linen.compact
    @takes_shards
    def __call__(self, inputs: Any) -> Any:
        """Transforms ``[..., in_features]``."""
        return column_parallel_matmul(*self._operands(inputs, inputs.shape[-1]))

    @linen.nowrap
    def variable_specs(self) -> dict[str, jax.P]:
        """How the parameters lie on the mesh."""
        axes = to_axis_tuple(self.axis_name)
        return {"kernel": jax.P(None, axes), "bias": jax.P(axes)}


class RowParallelLinear(_ParallelDense):
    """``Dense``, with its input features split over the mesh axis ``axis_name``.

    It has ``Dense``'s other arguments and parameters. One all-reduce sums the devices' products,
    in float32 or wider, and then the bias is added.
    """

    @linen.compact
    @takes_shards
    def __call__(self, inputs: Any) -> Any:
        """Transforms ``[..., in_features]``, or on shards each device's part of that."""
        split = tuple(
            axis for axis in to_axis_tuple(self.axis_name) if axis in find_mask_axes(inputs)
        )
        return row_parallel_matmul(*self._operands(inputs, inputs.shape[-1] * axis_size(split)))

    @linen.nowrap
    def variable_specs(self) -> dict[str, jax.P]:
        """How the parameters lie on the mesh."""
        return {"kernel": jax.P(to_axis_tuple(self.axis_name))}

"""Dense and embedding layers, including ``Dense``'s two tensor-parallel forms."""

from dataclasses import KW_ONLY
from typing import Any

import jax
from flax import linen

from flax_xla_ops import ops
from flax_xla_ops._core import compat
from flax_xla_ops._core.manual_axes import to_axis_tuple
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops._layers.linear import lookup, parse_einsum_str, select_matmul
from flax_xla_ops._layers.tensor_parallel import (
    COLUMNS,
    ROWS,
    Matmul,
    column_parallel_matmul,
    infer_full_in_features,
    make_param_specs,
    row_parallel_matmul,
)
from flax_xla_ops.linen._lifting import ShardedParamsMixin, takes_shards
from flax_xla_ops.linen._stock import call_with_upcast_bias, set_default_hooks
from flax_xla_ops.ops._sums import add_bias


class Dense(ShardedParamsMixin, linen.Dense):
    """Applies a linear transformation to the last dimension, using ``ops.dot_general``.

    In per-shard code it never communicates. Its other attributes are as in ``flax.linen.Dense``.

    Attributes:
        quantize: ``"int8"`` runs the matmul and its gradients in 8 bits, as in ``ops.einsum``.

    Examples:
        >>> from flax_xla_ops import linen
        >>> layer = linen.Dense(4, quantize="int8")
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((2, 8)))
        >>> y.shape
        (2, 4)
    """

    _: KW_ONLY
    quantize: str | None = None

    def __post_init__(self) -> None:
        set_default_hooks(self, dot_general=ops.dot_general)
        super().__post_init__()

    @linen.nowrap  # stock's method is the one that interceptors see
    @takes_shards
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Maps ``[..., in_features]`` to ``[..., features]``."""
        return call_with_upcast_bias(self, "dot_general", super().__call__, inputs)


class DenseGeneral(linen.DenseGeneral):
    """Applies a linear transformation over any dimensions, using ``ops.dot_general``.

    Its other attributes are as in ``flax.linen.DenseGeneral``.

    Attributes:
        quantize: ``"int8"`` runs the matmul and its gradients in 8 bits, as in ``ops.einsum``.

    Examples:
        >>> from flax_xla_ops import linen
        >>> layer = linen.DenseGeneral((3, 4))
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((2, 8)))
        >>> y.shape
        (2, 3, 4)
    """

    _: KW_ONLY
    quantize: str | None = None

    def __post_init__(self) -> None:
        set_default_hooks(self, dot_general=ops.dot_general)
        super().__post_init__()

    @linen.nowrap  # stock's method is the one that interceptors see
    @takes_shards
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Maps the input's ``axis`` dimensions to ``features``."""
        return call_with_upcast_bias(self, "dot_general", super().__call__, inputs)


class Einsum(linen.Einsum):
    """Contracts its input with a learnable kernel, using ``ops.einsum``.

    Its other attributes are as in ``flax.linen.Einsum``.

    Attributes:
        quantize: ``"int8"`` runs the matmul and its gradients in 8 bits, as in ``ops.einsum``.

    Examples:
        >>> from flax_xla_ops import linen
        >>> layer = linen.Einsum((8, 3, 4), "bd,dhk->bhk")
        >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((2, 8)))
        >>> y.shape
        (2, 3, 4)
    """

    _: KW_ONLY
    quantize: str | None = None

    @linen.compact
    @takes_shards
    def __call__(self, inputs: jax.Array, einsum_str: str | None = None) -> jax.Array:
        """Returns the einsum of ``inputs`` and the kernel, plus any bias."""
        equation = parse_einsum_str(linen.merge_param("einsum_str", self.einsum_str, einsum_str))
        kernel = self.param("kernel", self.kernel_init, self.shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias_shape, broadcast_shape = compat.get_einsum_bias_shapes(
                self, equation, inputs, kernel
            )
            bias = self.param("bias", self.bias_init, bias_shape, self.param_dtype)
            bias = bias.reshape(broadcast_shape)
        operands: list[Any] = self.promote_dtype(inputs, kernel, bias, dtype=self.dtype)
        inputs, kernel, bias = operands
        options: dict[str, Any] = {
            "quantize": self.quantize,
            "precision": self.precision,
            "preferred_element_type": self.preferred_element_type,
        }
        return add_bias(ops.einsum(equation, inputs, kernel, **options), bias)


class Embed(linen.Embed):
    """Looks up embeddings, using ``ops.embed``.

    It has the arguments of ``flax.linen.Embed``. The table's gradient is summed in at least
    float32.

    Attributes:
        embedding: The ``[num_embeddings, features]`` table.
        dtype: The output's dtype. Only the rows that are looked up are cast to it.

    Examples:
        >>> from flax_xla_ops import linen
        >>> embed = linen.Embed(10, 4)
        >>> y, variables = embed.init_with_output(jax.random.key(0), jnp.array([[1, 2, 3]]))
        >>> y.shape
        (1, 3, 4)
    """

    attend = takes_shards(linen.Embed.attend)

    @takes_shards
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Returns the ``[*inputs.shape, features]`` embeddings of integer ``inputs``."""
        rows = lookup(self.embedding, inputs)
        promoted: list[Any] = self.promote_dtype(rows, dtype=self.dtype, inexact=False)
        return promoted[0]


class _ParallelDense(ShardedParamsMixin, linen.Dense):
    """The fields and parameters that the two tensor-parallel layers share."""

    _: KW_ONLY
    axis_name: AxisNames = "model"
    quantize: str | None = None

    @linen.nowrap
    def _make_matmul_args(self, inputs: jax.Array, in_features: int) -> tuple[Any, ...]:
        """Declares the parameters, and returns ``(matmul, x, kernel, bias, axes)``."""
        kernel = self.param(
            "kernel", self.kernel_init, (in_features, self.features), self.param_dtype
        )
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        hook = self.dot_general_cls() if self.dot_general_cls else self.dot_general
        matmul = Matmul(select_matmul(hook, ops.dot_general, self.quantize), self.precision)
        arrays = self.promote_dtype(inputs, kernel, bias, dtype=self.dtype)
        return matmul, *arrays, to_axis_tuple(self.axis_name)


class ColumnParallelLinear(_ParallelDense):
    """Applies a linear transformation whose output features are split over a mesh axis.

    It has ``Dense``'s other arguments, parameters and initial values. Its forward pass does not
    communicate. Given a full array it returns a full array, and given shards it returns each
    device's features.

    Attributes:
        features: The number of output features, on all devices together.
        axis_name: The mesh axis or axes that split the output features.
        quantize: ``"int8"`` runs the matmul and its gradients in 8 bits, as in ``ops.einsum``.

    Examples:
        >>> from flax_xla_ops import linen
        >>> layer, x = linen.ColumnParallelLinear(32, axis_name="model"), jnp.ones((2, 8))
        >>> with jax.set_mesh(spmd.make_mesh(model=4)):
        ...     y, variables = jax.jit(layer.init_with_output)(jax.random.key(0), x)
        >>> y.shape, y.addressable_shards[0].data.shape
        ((2, 32), (2, 8))
    """

    @linen.compact
    @takes_shards
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Maps ``[..., in_features]`` to ``[..., features]``, or to each device's shard of it."""
        return column_parallel_matmul(*self._make_matmul_args(inputs, inputs.shape[-1]))

    @linen.nowrap
    def variable_specs(self) -> dict[str, jax.P]:
        """Returns the spec of each sharded parameter by name."""
        return make_param_specs(COLUMNS, to_axis_tuple(self.axis_name))


class RowParallelLinear(_ParallelDense):
    """Applies a linear transformation whose input features are split over a mesh axis.

    It has ``Dense``'s other arguments, parameters and initial values. One all-reduce sums the
    devices' partial results in at least float32, and then the bias is added.

    Attributes:
        features: The number of output features, on all devices together.
        axis_name: The mesh axis or axes that split the input features.
        quantize: ``"int8"`` runs the matmul and its gradients in 8 bits, as in ``ops.einsum``.

    Examples:
        >>> from flax_xla_ops import linen
        >>> layer, x = linen.RowParallelLinear(8, axis_name="model"), jnp.ones((2, 32))
        >>> variables = layer.init(jax.random.key(0), x)
        >>> with jax.set_mesh(spmd.make_mesh(model=4)):
        ...     [sent.op for sent in spmd.report(layer.apply, variables, x).collectives]
        ['all-reduce']
    """

    @linen.compact
    @takes_shards
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Maps ``[..., in_features]``, or each device's shard of it, to ``[..., features]``."""
        in_features = infer_full_in_features(inputs, to_axis_tuple(self.axis_name))
        return row_parallel_matmul(*self._make_matmul_args(inputs, in_features))

    @linen.nowrap
    def variable_specs(self) -> dict[str, jax.P]:
        """Returns the spec of each sharded parameter by name."""
        return make_param_specs(ROWS, to_axis_tuple(self.axis_name))

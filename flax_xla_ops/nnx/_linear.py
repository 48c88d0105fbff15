"""Linear layers, including ``Linear``'s two tensor-parallel forms."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx

from flax_xla_ops import ops, spmd
from flax_xla_ops._core.manual_axes import to_axis_tuple
from flax_xla_ops._core.signatures import extend_signature
from flax_xla_ops._core.types import AxisNames, OutSharding
from flax_xla_ops._layers.linear import select_matmul
from flax_xla_ops._layers.tensor_parallel import (
    COLUMNS,
    ROWS,
    Matmul,
    check_even_split,
    column_parallel_matmul,
    make_param_specs,
    row_parallel_matmul,
)
from flax_xla_ops.nnx._stock import call_with_upcast_bias
from flax_xla_ops.spmd._shards.per_shard import takes_shards


class Linear(nnx.Linear):
    """Applies a linear transformation to the last dimension, using ``ops.dot_general``.

    In per-shard code it never communicates.

    Args:
        *args: As in ``flax.nnx.Linear``.
        quantize: ``"int8"`` runs the matmul and its gradients in 8 bits, as in ``ops.einsum``.
        **kwargs: As in ``flax.nnx.Linear``.

    Examples:
        >>> layer = nnx.Linear(8, 4, quantize="int8", rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 8))).shape
        (2, 4)
    """

    if not TYPE_CHECKING:  # editors show stock's signature

        @extend_signature(nnx.Linear.__init__)
        def __init__(self, *args: Any, quantize: str | None = None, **kwargs: Any) -> None:
            hook = kwargs.get("dot_general")
            kwargs["dot_general"] = select_matmul(hook, ops.dot_general, quantize)
            super().__init__(*args, **kwargs)

    @takes_shards
    @extend_signature(nnx.Linear.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        """Maps ``[..., in_features]`` to ``[..., out_features]``, with stock's arguments."""
        return call_with_upcast_bias(self, nnx.Linear, "dot_general", *args, **kwargs)


class LinearGeneral(nnx.LinearGeneral):
    """Applies a linear transformation over any dimensions, using ``ops.dot_general``.

    Args:
        *args: As in ``flax.nnx.LinearGeneral``.
        quantize: ``"int8"`` runs the matmul and its gradients in 8 bits, as in ``ops.einsum``.
        **kwargs: As in ``flax.nnx.LinearGeneral``.

    Examples:
        >>> layer = nnx.LinearGeneral(8, (3, 4), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 8))).shape
        (2, 3, 4)
    """

    if not TYPE_CHECKING:

        @extend_signature(nnx.LinearGeneral.__init__)
        def __init__(self, *args: Any, quantize: str | None = None, **kwargs: Any) -> None:
            hook = kwargs.get("dot_general")
            kwargs["dot_general"] = select_matmul(hook, ops.dot_general, quantize)
            super().__init__(*args, **kwargs)

    @takes_shards
    @extend_signature(nnx.LinearGeneral.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        """Maps the input's ``axis`` dimensions to ``out_features``, with stock's arguments."""
        return call_with_upcast_bias(self, nnx.LinearGeneral, "dot_general", *args, **kwargs)


class Einsum(nnx.Einsum):
    """Contracts its input with a learnable kernel, using ``ops.einsum``.

    Args:
        *args: As in ``flax.nnx.Einsum``.
        quantize: ``"int8"`` runs the matmul and its gradients in 8 bits, as in ``ops.einsum``.
        **kwargs: As in ``flax.nnx.Einsum``.

    Examples:
        >>> layer = nnx.Einsum("bd,dhk->bhk", (8, 3, 4), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 8))).shape
        (2, 3, 4)
    """

    if not TYPE_CHECKING:

        @extend_signature(nnx.Einsum.__init__)
        def __init__(self, *args: Any, quantize: str | None = None, **kwargs: Any) -> None:
            kwargs["einsum_op"] = select_matmul(kwargs.get("einsum_op"), ops.einsum, quantize)
            super().__init__(*args, **kwargs)

    @takes_shards
    @extend_signature(nnx.Einsum.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        """Returns the einsum of the input and the kernel, plus any bias, with stock's arguments."""
        return call_with_upcast_bias(self, nnx.Einsum, "einsum_op", *args, **kwargs)


class _ParallelLinear(Linear):
    """A ``Linear`` whose kernel is sharded along ``_sharded_dim``."""

    _sharded_dim: int

    def __init__(
        self, in_features: int, out_features: int, axis_name: AxisNames = "model", **options: Any
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.axis_name = to_axis_tuple(axis_name)
        if not (mesh := jax.sharding.get_abstract_mesh()).empty:
            check_even_split(self.kernel.shape[self._sharded_dim], self.axis_name, mesh)
            for variable, spec in self.variable_specs():
                variable.set_value(spmd.shard(variable[...], spec))

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """Yields each sharded parameter with its spec."""
        specs = make_param_specs(self._sharded_dim, self.axis_name, self.kernel.ndim - 2)
        for name, spec in specs.items():
            if (param := getattr(self, name)) is not None:
                yield param, spec

    def _promote_operands(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        bias = None if self.bias is None else self.bias[...]
        return self.promote_dtype((inputs, self.kernel[...], bias), dtype=self.dtype)

    def _make_matmul(self) -> Matmul:
        return Matmul(self.dot_general, self.precision, self.preferred_element_type)


class ColumnParallelLinear(_ParallelLinear):
    """Applies a linear transformation whose output features are split over a mesh axis.

    It has ``Linear``'s other arguments, parameters and initial values. Its forward pass does not
    communicate. Given a full array it returns a full array, and given shards it returns each
    device's features.

    Args:
        in_features: The number of input features, on all devices together.
        out_features: The number of output features, on all devices together.
        axis_name: The mesh axis or axes that split the output features.
        **options: As in ``Linear``.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(model=4)):
        ...     mlp = nnx.Sequential(
        ...         nnx.ColumnParallelLinear(8, 32, "model", rngs=nnx.Rngs(0)),
        ...         nnx.gelu,
        ...         nnx.RowParallelLinear(32, 8, "model", rngs=nnx.Rngs(1)),
        ...     )
        ...     [sent.op for sent in spmd.report(mlp, jnp.ones((2, 8))).collectives]
        ['all-reduce']
    """

    _sharded_dim = COLUMNS

    @takes_shards
    def __call__(self, inputs: jax.Array, out_sharding: OutSharding = None) -> jax.Array:
        """Maps ``[..., in_features]`` to ``[..., out_features]``, or each device's shard of it."""
        x, kernel, bias = self._promote_operands(inputs)
        y = column_parallel_matmul(self._make_matmul(), x, kernel, bias, self.axis_name)
        return y if out_sharding is None else jax.reshard(y, out_sharding)


class RowParallelLinear(_ParallelLinear):
    """Applies a linear transformation whose input features are split over a mesh axis.

    It has ``Linear``'s other arguments, parameters and initial values. One all-reduce sums the
    devices' partial results in at least float32, and then the bias is added.

    Args:
        in_features: The number of input features, on all devices together.
        out_features: The number of output features, on all devices together.
        axis_name: The mesh axis or axes that split the input features.
        **options: As in ``Linear``.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(model=4)):
        ...     layer = nnx.RowParallelLinear(32, 8, "model", rngs=nnx.Rngs(0))
        >>> layer.kernel.shape, layer.kernel[...].addressable_shards[0].data.shape
        ((32, 8), (8, 8))
    """

    _sharded_dim = ROWS

    @takes_shards
    def __call__(self, inputs: jax.Array, out_sharding: OutSharding = None) -> jax.Array:
        """Maps ``[..., in_features]``, or each device's shard of it, to ``[..., out_features]``."""
        x, kernel, bias = self._promote_operands(inputs)
        y = row_parallel_matmul(self._make_matmul(), x, kernel, bias, self.axis_name)
        return y if out_sharding is None else jax.reshard(y, out_sharding)

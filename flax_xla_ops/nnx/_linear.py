"""The layers that are one contraction, and ``Linear``'s two tensor-parallel forms."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx

from flax_xla_ops import ops, spmd
from flax_xla_ops._core.manual_axes import to_axis_tuple
from flax_xla_ops._core.signatures import extend_signature
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops._layers.linear import select_matmul
from flax_xla_ops._layers.tensor_parallel import (
    Matmul,
    check_splits,
    column_parallel_matmul,
    row_parallel_matmul,
)
from flax_xla_ops.nnx._stock import call_summing_wide
from flax_xla_ops.spmd._shards.per_shard import takes_shards


class Linear(nnx.Linear):
    """``flax.nnx.Linear`` on ``ops.dot_general``. On shards it never communicates.

    Like the next two, it also takes ``quantize="int8"``, as ``ops.einsum`` does.
    """

    if not TYPE_CHECKING:  # editors show stock's signature

        @extend_signature(nnx.Linear.__init__)
        def __init__(self, *args: Any, quantize: str | None = None, **kwargs: Any) -> None:
            kwargs["dot_general"] = select_matmul(
                kwargs.get("dot_general"), ops.dot_general, quantize
            )
            super().__init__(*args, **kwargs)

    @takes_shards
    @extend_signature(nnx.Linear.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_summing_wide(self, nnx.Linear, "dot_general", *args, **kwargs)


class LinearGeneral(nnx.LinearGeneral):
    """``flax.nnx.LinearGeneral`` on ``ops.dot_general``."""

    if not TYPE_CHECKING:

        @extend_signature(nnx.LinearGeneral.__init__)
        def __init__(self, *args: Any, quantize: str | None = None, **kwargs: Any) -> None:
            kwargs["dot_general"] = select_matmul(
                kwargs.get("dot_general"), ops.dot_general, quantize
            )
            super().__init__(*args, **kwargs)

    @takes_shards
    @extend_signature(nnx.LinearGeneral.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_summing_wide(self, nnx.LinearGeneral, "dot_general", *args, **kwargs)


class Einsum(nnx.Einsum):
    """``flax.nnx.Einsum`` on ``ops.einsum``."""

    if not TYPE_CHECKING:

        @extend_signature(nnx.Einsum.__init__)
        def __init__(self, *args: Any, quantize: str | None = None, **kwargs: Any) -> None:
            kwargs["einsum_op"] = select_matmul(kwargs.get("einsum_op"), ops.einsum, quantize)
            super().__init__(*args, **kwargs)

    @takes_shards
    @extend_signature(nnx.Einsum.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_summing_wide(self, nnx.Einsum, "einsum_op", *args, **kwargs)


class _ParallelLinear(Linear):
    _split_dim: int

    def __init__(
        self, in_features: int, out_features: int, axis_name: AxisNames = "model", **options: Any
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.axis_name = to_axis_tuple(axis_name)
        if not (mesh := jax.sharding.get_abstract_mesh()).empty:
            check_splits(self.kernel.shape[self._split_dim], self.axis_name, mesh)
            for variable, spec in self.variable_specs():
                variable.set_value(spmd.shard(variable[...], spec))

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """How the parameters lie on the mesh."""
        stacked = [None] * (self.kernel.ndim - 2)  # by nnx.vmap or nnx.scan
        yield self.kernel, jax.P(*stacked, *[None] * self._split_dim, self.axis_name)
        if self.bias is not None and self._split_dim == 1:
            yield self.bias, jax.P(*stacked, self.axis_name)

    def _operands(self, inputs: jax.Array) -> Any:
        bias = None if self.bias is None else self.bias[...]
        return self.promote_dtype((inputs, self.kernel[...], bias), dtype=self.dtype)

    def _product(self) -> Matmul:
        return Matmul(self.dot_general, self.precision, self.preferred_element_type)


class ColumnParallelLinear(_ParallelLinear):
    """``Linear``, with its output features split over the mesh axis ``axis_name``.

    It has ``Linear``'s other arguments, parameters and initial values. Its forward pass sends
    nothing. Given whole arrays it returns a whole array; on shards, each device's features.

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

    _split_dim = 1

    @takes_shards
    def __call__(self, inputs: Any, out_sharding: Any = None) -> Any:
        """Transforms ``[..., in_features]``."""
        x, kernel, bias = self._operands(inputs)
        y = column_parallel_matmul(self._product(), x, kernel, bias, self.axis_name)
        return y if out_sharding is None else jax.reshard(y, out_sharding)


class RowParallelLinear(_ParallelLinear):
    """``Linear``, with its input features split over the mesh axis ``axis_name``.

    It has ``Linear``'s other arguments, parameters and initial values. One all-reduce sums the
    devices' products, in float32 or wider, and then the bias is added.
    """

    _split_dim = 0

    @takes_shards
    def __call__(self, inputs: Any, out_sharding: Any = None) -> Any:
        """Transforms ``[..., in_features]``, or on shards each device's part of that."""
        x, kernel, bias = self._operands(inputs)
        y = row_parallel_matmul(self._product(), x, kernel, bias, self.axis_name)
        return y if out_sharding is None else jax.reshard(y, out_sharding)

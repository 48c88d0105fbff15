"""The replica id, and reductions over groups of replicas."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops import spmd
from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.manual_axes import axis_index, resolve_bound_axes
from flax_xla_ops.spmd._collectives.collectives import LOCAL_REDUCERS, all_gather_padded
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.op_sharding import changing_axes, numbering_axes, places
from flax_xla_ops.xla._decorators import xla_op

_REDUCTIONS = ["Min", "Max", "Mul", "Add", "Mean"]


@xla_op
def xla_replica_id(name: str | None = None) -> Any:
    """``spmd.replica_id()``: this device's place in the mesh, counted in row-major order."""
    return spmd.replica_id()


@xla_op
def xla_all_reduce(
    input: Any, group_assignment: Any, reduce_op: str, mode: str, name: str | None = None
) -> Any:
    """Reduces over the replicas in each row of ``group_assignment``.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(d=4)):
        ...     parts = spmd.full_to_shard(jnp.array([1, 2, 4, 8]), jax.P("d"))
        ...     sums = xla_all_reduce(parts, [[0, 3], [1, 2]], "Add", "CrossReplica")
        ...     print(spmd.shard_to_full(sums, jax.P("d")))
        [9 6 6 9]
    """
    check.one_of("mode", mode, ["CrossReplica", "CrossReplicaAndPartition"])
    return _Groups(group_assignment, reduce_op).all_reduce(check.array("input", input, "numbers"))


@xla_op
def xla_reduce_scatter(
    input: Any,
    group_assignment: Any,
    scatter_dimension: Any,
    reduce_op: str,
    name: str | None = None,
) -> Any:
    """``xla_all_reduce``, of which each member of a group keeps its part of one dimension."""
    x = check.array("input", input, "numbers")
    dim = check.dimension("scatter_dimension", scatter_dimension, x.ndim)
    return _Groups(group_assignment, reduce_op).reduce_scatter(x, dim)


class _Groups:
    """Groups that follow the mesh's axes use their collectives. Others gather from all."""

    def __init__(self, assignment: Any, reduce_op: str) -> None:
        self._op: Any = check.one_of("reduce_op", reduce_op, _REDUCTIONS).lower()
        self._mesh = jax.sharding.get_abstract_mesh()
        rows = check.constant("group_assignment", assignment, [None, None], least=0)
        if self._mesh.size <= 1 or not np.size(rows):
            rows = [range(max(self._mesh.size, 1))]
        self._members = np.array(rows)
        self._axes: tuple[str, ...] | None = self._mesh.manual_axes
        self._rank = np.zeros(1, int)
        if self._mesh.size > 1:
            self._group, self._rank = places("group_assignment", self._members, self._mesh)
            across = changing_axes(self._group, self._mesh)
            self._axes = tuple(
                axis
                for axis, size in self._mesh.shape.items()
                if axis not in across and (size > 1 or axis in self._mesh.manual_axes)
            )
            if np.prod([self._mesh.shape[axis] for axis in self._axes]) != len(rows[0]):
                self._axes = None

    def all_reduce(self, x: jax.Array) -> jax.Array:
        op = self._summing(x)
        if self._axes is not None:
            return self._finished(spmd.all_reduce(x, self._axes, op))
        members = self._own(self._members[self._group])
        parts = all_gather_padded(x[None], resolve_bound_axes(self._mesh.axis_names), 0)[members]
        return self._finished(LOCAL_REDUCERS[op](upcast(parts), 0).astype(x.dtype))

    def reduce_scatter(self, x: jax.Array, dim: int) -> jax.Array:
        size = self._members.shape[1]
        if x.shape[dim] % size:
            raise ValueError(
                f"scatter_dimension is {dim}, which in shape {x.shape} splits unevenly over "
                f"groups of {size}. Pad it to a multiple of {size}."
            )
        order = numbering_axes(self._rank, self._mesh)
        if self._axes is not None and order is not None:
            axes = tuple(dict.fromkeys((*order, *self._axes)))
            return self._finished(spmd.reduce_scatter(x, axes, dim, self._summing(x)))
        share = x.shape[dim] // size
        return lax.dynamic_slice_in_dim(
            self.all_reduce(x), self._own(self._rank) * share, share, dim
        )

    def _own(self, table: np.ndarray) -> jax.Array:
        return jnp.asarray(table)[axis_index(resolve_bound_axes(self._mesh.axis_names))]

    def _summing(self, x: jax.Array) -> Any:
        """A mean of integers stays one, as their sum divided toward zero."""
        return "add" if self._op == "mean" and jnp.issubdtype(x.dtype, jnp.integer) else self._op

    def _finished(self, y: jax.Array) -> jax.Array:
        if self._summing(y) == self._op:
            return y
        return lax.div(y, np.array(self._members.shape[1], y.dtype))

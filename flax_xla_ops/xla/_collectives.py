"""The replica id, and reductions over groups of replicas."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops import spmd
from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.manual_axes import axis_index, resolve_bound_axes
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.spmd._collectives.collectives import LOCAL_REDUCERS, all_gather_padded
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.op_sharding import (
    MeshAxes,
    find_indexing_axes,
    find_varying_axes,
    locate_devices,
)
from flax_xla_ops.xla._arguments.types import StaticInt, StaticIntMatrix
from flax_xla_ops.xla._decorators import xla_op

_REDUCE_OPS = ["Min", "Max", "Mul", "Add", "Mean"]


@xla_op
def xla_replica_id(name: str | None = None) -> PyTree:
    """Returns each device's position in the mesh, in row-major order, as ``spmd.replica_id`` does.

    Args:
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        An int32 scalar, which is 0 with no mesh. Under a mesh but outside per-shard code, it
        comes as ``Shards``.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(d=4)):
        ...     print(spmd.shard_to_full(xla_replica_id()[None], jax.P("d")))
        [0 1 2 3]
    """
    return spmd.replica_id()


@xla_op
def xla_all_reduce(
    input: ArrayLike | spmd.Shards,
    group_assignment: StaticIntMatrix,
    reduce_op: str,
    mode: str,
    name: str | None = None,
) -> PyTree:
    """Reduces ``input`` over each group of replicas, and gives every member the result.

    Args:
        input: ``Shards``, or a local array in per-shard code.
        group_assignment: Replica ids, of shape ``[groups, group_size]``, with each device listed
            once. An empty list makes one group of all devices.
        reduce_op: ``"Min"``, ``"Max"``, ``"Mul"``, ``"Add"`` or ``"Mean"``. A mean of integers
            rounds toward zero.
        mode: ``"CrossReplica"`` or ``"CrossReplicaAndPartition"``, which do the same here.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The reduction, with the shape and dtype of ``input``. With no mesh, ``input`` itself.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(d=4)):
        ...     shards = spmd.full_to_shard(jnp.array([1, 2, 4, 8]), jax.P("d"))
        ...     sums = xla_all_reduce(shards, [[0, 3], [1, 2]], "Add", "CrossReplica")
        ...     print(spmd.shard_to_full(sums, jax.P("d")))
        [9 6 6 9]
    """
    check.one_of("mode", mode, ["CrossReplica", "CrossReplicaAndPartition"])
    reduction = _GroupReduction(group_assignment, reduce_op)
    return reduction.all_reduce(check.array("input", input, "numbers"))


@xla_op
def xla_reduce_scatter(
    input: ArrayLike | spmd.Shards,
    group_assignment: StaticIntMatrix,
    scatter_dimension: StaticInt,
    reduce_op: str,
    name: str | None = None,
) -> PyTree:
    """Reduces ``input`` over each group of replicas, and gives every member one slice.

    Args:
        input: ``Shards``, or a local array in per-shard code.
        group_assignment: As in ``xla_all_reduce``. A group's member ``i`` gets slice ``i``.
        scatter_dimension: The dimension to slice. The group size must divide it.
        reduce_op: As in ``xla_all_reduce``.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        Each member's slice of the reduction. With no mesh, ``input`` itself.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(d=2)):
        ...     shards = spmd.full_to_shard(jnp.array([1, 2, 10, 20]), jax.P("d"))
        ...     sums = xla_reduce_scatter(shards, [[0, 1]], 0, "Add")
        ...     print(sums.shape, spmd.shard_to_full(sums, jax.P("d")))
        (1,) [11 22]
    """
    x = check.array("input", input, "numbers")
    dim = check.dimension("scatter_dimension", scatter_dimension, x.ndim)
    return _GroupReduction(group_assignment, reduce_op).reduce_scatter(x, dim)


class _GroupReduction:
    """A reduction over groups of the current mesh's devices.

    Groups that span whole mesh axes use a collective over those axes. For any others, each device
    gathers from all devices and reduces its own group's arrays.
    """

    def __init__(self, group_assignment: StaticIntMatrix, reduce_op: str) -> None:
        self._op = check.one_of("reduce_op", reduce_op, _REDUCE_OPS).lower()
        self._mesh = mesh = jax.sharding.get_abstract_mesh()
        groups = check.constant("group_assignment", group_assignment, [None, None], minimum=0)
        if mesh.size <= 1 or not np.size(groups):
            groups = [range(max(mesh.size, 1))]
        self._groups = np.array(groups)
        self._group_size = self._groups.shape[1]
        self._axes: MeshAxes | None = mesh.manual_axes
        self._ranks = np.zeros(1, int)
        if mesh.size > 1:
            # For each device, its group and its position in that group.
            self._group_ids, self._ranks = locate_devices("group_assignment", self._groups, mesh)
            self._axes = self._find_group_axes()

    def all_reduce(self, x: jax.Array) -> jax.Array:
        op = self._collective_op(x)
        if self._axes is not None:
            return self._finish_integer_mean(spmd.all_reduce(x, self._axes, op))
        members = self._take_own_row(self._groups[self._group_ids])
        gathered = all_gather_padded(x[None], resolve_bound_axes(self._mesh.axis_names), 0)
        reduced = LOCAL_REDUCERS[op](upcast(gathered[members]), 0).astype(x.dtype)
        return self._finish_integer_mean(reduced)

    def reduce_scatter(self, x: jax.Array, dim: int) -> jax.Array:
        if x.shape[dim] % self._group_size:
            raise ValueError(
                f"scatter_dimension is {dim}, which in shape {x.shape} splits unevenly over "
                f"groups of {self._group_size}. Pad it to a multiple of {self._group_size}."
            )
        rank_axes = find_indexing_axes(self._ranks, self._mesh)
        if self._axes is not None and rank_axes is not None:
            axes = tuple(dict.fromkeys((*rank_axes, *self._axes)))
            scattered = spmd.reduce_scatter(x, axes, dim, self._collective_op(x))
            return self._finish_integer_mean(scattered)
        size = x.shape[dim] // self._group_size
        reduced = self.all_reduce(x)
        return lax.dynamic_slice_in_dim(reduced, self._take_own_row(self._ranks) * size, size, dim)

    def _find_group_axes(self) -> MeshAxes | None:
        """Returns the mesh axes that each group spans, or ``None`` if it spans no whole axes."""
        across_groups = find_varying_axes(self._group_ids, self._mesh)
        axes = tuple(
            axis
            for axis, size in self._mesh.shape.items()
            if axis not in across_groups and (size > 1 or axis in self._mesh.manual_axes)
        )
        num_devices = np.prod([self._mesh.shape[axis] for axis in axes])
        return axes if num_devices == self._group_size else None

    def _take_own_row(self, per_device: np.ndarray) -> jax.Array:
        return jnp.asarray(per_device)[axis_index(resolve_bound_axes(self._mesh.axis_names))]

    def _is_integer_mean(self, x: jax.Array) -> bool:
        return self._op == "mean" and jnp.issubdtype(x.dtype, jnp.integer)

    def _collective_op(self, x: jax.Array) -> Any:
        """Returns the op for ``spmd``. An integer mean starts as a sum, to keep its dtype."""
        return "add" if self._is_integer_mean(x) else self._op

    def _finish_integer_mean(self, y: jax.Array) -> jax.Array:
        return lax.div(y, np.array(self._group_size, y.dtype)) if self._is_integer_mean(y) else y

"""The ops for several devices, on one device: with no mesh, each returns its input."""

from typing import Any

import jax
from jax.typing import ArrayLike

from flax_xla_ops._core.mesh import mesh_in_force
from flax_xla_ops.xla import _arguments as check
from flax_xla_ops.xla._export import xla_op
from flax_xla_ops.xla._protos import parse


@xla_op
def xla_sharding(
    input: ArrayLike, sharding: Any = "", unspecified_dims: Any = (), name: str | None = None
) -> jax.Array:
    """The same values, laid out as an ``OpSharding`` says."""
    parse("sharding", sharding, "OpSharding")
    return _alone(input)


@xla_op
def xla_spmd_full_to_shard_shape(
    input: ArrayLike,
    manual_sharding: Any,
    dim: int = -1,
    unspecified_dims: Any = (),
    name: str | None = None,
) -> jax.Array:
    """From a whole array to each device's part of it."""
    parse("manual_sharding", manual_sharding, "OpSharding")
    return _alone(input)


@xla_op
def xla_spmd_shard_to_full_shape(
    input: ArrayLike,
    manual_sharding: Any,
    full_shape: Any,
    dim: int = -1,
    unspecified_dims: Any = (),
    name: str | None = None,
) -> jax.Array:
    """From each device's part to the whole array."""
    parse("manual_sharding", manual_sharding, "OpSharding")
    x = _alone(input)
    if check.constant("full_shape", full_shape, [x.ndim]) != x.shape:
        raise ValueError(f"full_shape is {full_shape}, but the one shard has shape {x.shape}.")
    return x


@xla_op
def xla_all_reduce(
    input: ArrayLike, group_assignment: Any, reduce_op: str, mode: str, name: str | None = None
) -> jax.Array:
    """Reduces over the replicas in each group."""
    check.constant("group_assignment", group_assignment, [None, None], least=0)
    check.one_of("reduce_op", reduce_op, ["Min", "Max", "Mul", "Add", "Mean"])
    check.one_of("mode", mode, ["CrossReplica", "CrossReplicaAndPartition"])
    return _alone(input)


def _alone(value: Any) -> jax.Array:
    x = check.array("input", value)
    if not mesh_in_force(x).empty:
        raise NotImplementedError("this op runs only without a mesh. Use spmd.shard or shard_map.")
    return x

"""The cases that ``jax.shard_map`` itself fails on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from flax_xla_ops import spmd
from flax_xla_ops.spmd import all_reduce, full_to_shard, per_shard, shard_to_full, valid_mask
from tests.helpers import assert_close, mesh_of, normal
from tests.meshes import assert_same_as_plain, each_kind


@pytest.mark.slow(except_for=["float32-1-explicit"])
@each_kind
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sums_when_only_some_axes_are_manual(kind, devices, dtype):
    """With a plain ``jax.shard_map``, XLA fails on an axis of size 1, and aborts on bfloat16."""

    @jax.jit
    def local(x, w):
        real = valid_mask("d")[:, None]
        return lax.psum((x * w.astype(dtype)).sum(0, where=real), "d") + 0 * all_reduce(x[0], "d")

    def sharded(x, w):
        xs = 1 * full_to_shard(spmd.shard(x, P(None, "e")), P("d"), pad="edge", axis_names="d")
        return shard_to_full(per_shard(local)(xs, w), P())

    x, w = jnp.arange(12, dtype=dtype).reshape(3, 4), np.float32([1, 2, 4, 8])
    want = jax.value_and_grad(lambda w: (x * w.astype(dtype)).sum(0)[1])(w)
    with mesh_of(kind, d=devices, e=2):
        got = jax.jit(jax.value_and_grad(lambda w: spmd.shard(sharded(x, w), P())[1]))(w)
    assert_close(got, want)


@each_kind
@pytest.mark.parametrize("outer", ["ours", "shard_map"])
def test_per_shard_code_nests(kind, outer):
    def inner(x, w):
        xs, ws = full_to_shard((x, w), (P(None, "e"), P("e")))
        return shard_to_full(all_reduce(xs @ ws, "e"), P())

    def sharded(x, w):
        if outer == "ours":
            xs = full_to_shard(x, P("d"), axis_names=["d"])
            return shard_to_full(per_shard(inner)(xs, w), P("d"))
        mapped = jax.shard_map(inner, in_specs=(P("d"), P()), out_specs=P("d"), axis_names={"d"})
        return mapped(spmd.shard(x, P("d")), w)

    assert_same_as_plain((kind, 2, 2), sharded, jnp.matmul, normal(4, 4), normal(4, 3))

"""``replica_id`` and ``valid_mask``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import spmd
from flax_xla_ops.spmd import all_reduce, full_to_shard, per_shard, shard_to_full, valid_mask
from tests.helpers import mesh_of, normal
from tests.meshes import assert_same_as_plain, each_kind, each_mesh, on
from tests.spmd.helpers import padded_ones


@pytest.mark.slow
@each_kind
def test_replica_id(kind):
    with mesh_of(kind, d=4, e=2):
        for axes, want in [
            (None, np.arange(8).reshape(4, 2)),
            (("e", "d"), np.arange(8).reshape(2, 4).T),
            ("e", np.tile([0, 1], (4, 1))),
        ]:
            for ids in spmd.replica_id(axes), per_shard(spmd.replica_id)(axes):
                grid = shard_to_full(ids[None, None], P("d", "e"))
                np.testing.assert_array_equal(grid, want.astype("int32"), strict=True)


@pytest.mark.slow(except_for=["17-zeros-('mixed', 2, 2)"])
@each_mesh
@pytest.mark.parametrize(("rows", "pad"), [(17, "zeros"), (5, "edge")])
def test_padding_reaches_no_result(mesh, rows, pad):
    def centred(x, gain):
        real = valid_mask("d")[:, None]
        mean = all_reduce(jnp.exp(x).sum(0, where=real), "d") / all_reduce(real.sum(), "d")
        return (x - mean) * gain

    def sharded(x, gain):
        return shard_to_full(per_shard(centred)(full_to_shard(x, P("d"), pad=pad), gain), P("d"))

    def plain(x, gain):
        return (x - jnp.exp(x).mean(0)) * gain

    assert_same_as_plain(mesh, sharded, plain, normal(rows, 2), normal(2))


def test_a_jitted_function_is_traced_again_for_other_padding():
    count = per_shard(jax.jit(lambda x: all_reduce(valid_mask("d").sum(), "d")))
    with mesh_of():
        for rows in 17, 18, 20:
            assert np.asarray(count(full_to_shard(np.ones(rows), P("d"), pad="zeros"))) == rows


MISTAKES = {
    "axis_name is 'w', but the mesh has no": lambda x: spmd.replica_id("w"),
    "takes only one": lambda x: per_shard(lambda a, b: valid_mask("d"))(
        padded_ones(17), padded_ones(18)
    ),
    "no input here": lambda x: per_shard(lambda a: valid_mask("e"))(padded_ones(4)),
}


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_error_messages_under_grad(kind, message):
    with on((kind, 4, 2)), pytest.raises((ValueError, TypeError), match=message):
        jax.jit(jax.grad(lambda x: MISTAKES[message](x).sum()))(jnp.ones((4, 4)))

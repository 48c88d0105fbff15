"""``per_shard``, against plain JAX on full arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from flax_xla_ops import spmd
from flax_xla_ops.spmd import all_reduce, full_to_shard, per_shard, shard_to_full
from tests.helpers import assert_close, mesh_of, normal, traffic, with_gradients
from tests.meshes import assert_same_as_plain, each_kind, each_mesh, on
from tests.spmd.helpers import padded_ones, sharded_matmul


@each_mesh
def test_a_matmul_split_over_two_axes(mesh):
    assert_same_as_plain(mesh, sharded_matmul, jnp.matmul, normal(8, 4), normal(4, 3))


@pytest.mark.slow
@each_kind
def test_a_matmul_without_jit(kind):
    args = normal(4, 4), normal(4, 3)
    with mesh_of(kind, d=2, e=2):
        got = with_gradients(sharded_matmul)(*jax.device_put(args, P()))
    assert_close(got, with_gradients(jnp.matmul)(*args))


@each_kind
def test_no_more_traffic_or_work_than_shard_map(kind):
    def by_hand(x, w):
        specs = {"in_specs": (P("d", "e"), P("e")), "out_specs": P("d")}
        return jax.shard_map(lambda x, w: lax.psum(x @ w, "e"), **specs)(x, w)

    with mesh_of(kind, d=2, e=2):
        args = jax.device_put((normal(16, 8), normal(8, 8)), (P("d", "e"), P("e")))
        ours, theirs = (with_gradients(f) for f in (sharded_matmul, by_hand))
        assert traffic(ours, *args) == traffic(theirs, *args)
        a, b = (jax.jit(f).lower(*args).compile().cost_analysis() for f in (ours, theirs))
        assert (a["flops"], a["bytes accessed"]) == (b["flops"], b["bytes accessed"])


def test_an_array_committed_to_one_device():
    args = jax.device_put((normal(4, 4), normal(4, 3)), jax.devices()[5])
    with mesh_of(d=2, e=2):
        ys = per_shard(jnp.matmul)(full_to_shard(args[0], P("d")), args[1])
        assert_close(shard_to_full(ys, P("d")), normal(4, 4) @ normal(4, 3))


def test_export():
    with mesh_of(d=2, e=2):
        args = jax.device_put((normal(4, 4), normal(4, 3)), P())
        assert_close(
            jax.export.export(jax.jit(sharded_matmul))(*args).call(*args), args[0] @ args[1]
        )


def test_pytrees_keywords_and_static_arguments():
    def local(batch, how, *, key, skip):
        assert (how, skip) == ("double", None)
        return {"y": 2 * batch["x"], "drawn": jax.random.normal(key), "note": "kept"}

    with mesh_of():
        batch = full_to_shard(
            {"x": np.arange(8), "rest": [np.ones(3)]}, {"x": P("d"), "rest": None}
        )
        result = per_shard(local)(batch, "double", key=jax.random.key(0), skip=None)
        assert result.pop("note") == "kept"
        full = shard_to_full(result, {"y": P("d"), "drawn": P()}, {"y": (8,), "drawn": ()})
    assert_close(full, {"y": 2 * jnp.arange(8), "drawn": jax.random.normal(jax.random.key(0))})


MISTAKES = {
    "made outside it": lambda x: (lambda ws: per_shard(lambda a: a * ws)(padded_ones(4)))(
        padded_ones(4)
    ),
    "axis_name is 'x', but the mesh has no": lambda x: all_reduce(full_to_shard(x, P("d")), "x"),
    "was padded to": lambda x: per_shard(lambda a: spmd.reduce_scatter(x, "d"))(padded_ones(3)),
    "not per-shard code": lambda x: all_reduce(x, "d"),
}


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_error_messages_under_grad(kind, message):
    with on((kind, 4, 2)), pytest.raises((ValueError, TypeError), match=message):
        jax.jit(jax.grad(lambda x: MISTAKES[message](x).sum()))(jnp.ones((4, 4)))

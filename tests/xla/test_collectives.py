"""Reductions over groups of replicas."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import spmd, xla
from flax_xla_ops.spmd import full_to_shard, shard_to_full
from tests.helpers import assert_close, mesh_of, normal, traffic
from tests.meshes import assert_same_as_plain
from tests.xla.devices import ALL, GRID, assert_raises_under_grad, stack_shards, to_shard

REDUCTIONS = {"Add": jnp.sum, "Mean": jnp.mean, "Max": jnp.max, "Min": jnp.min, "Mul": jnp.prod}
GROUPS = {
    "all": GRID.reshape(1, 8),
    "an axis": GRID.T,
    "an axis, reordered": GRID[:, ::-1],
    "two axes, transposed": GRID.T.reshape(1, 8),
    "off the axes": np.array([[0, 7, 2, 3], [4, 1, 6, 5]]),
    "each alone": GRID.reshape(8, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GROUPS)
def test_reductions_over_groups(name):
    groups = GROUPS[name]
    group, rank = np.unravel_index(np.argsort(groups, axis=None), groups.shape)

    def sharded(x):
        xs, results = full_to_shard(x, P(ALL))[0], []
        for op in REDUCTIONS:
            results.append(xla.xla_all_reduce(xs, groups, op, "CrossReplicaAndPartition"))
            results.append(xla.xla_reduce_scatter(xs, groups, 0, op))
        return jnp.concatenate(list(map(stack_shards, results)), 1)

    def plain(x):
        reduced = [reduce(x[groups], 1)[group] for reduce in REDUCTIONS.values()]
        parts = [y.reshape(8, groups.shape[1], -1)[np.arange(8), rank] for y in reduced]
        return jnp.concatenate([y for pair in zip(reduced, parts, strict=True) for y in pair], 1)

    assert_same_as_plain(("explicit", 4, 2), sharded, plain, normal(8, 8))


def test_groups_along_an_axis_use_one_collective():
    def run(reduce, x):
        return stack_shards(reduce(full_to_shard(x, P(ALL))))

    with mesh_of(d=4, e=2):
        x = jax.device_put(normal(8, 16), P(ALL))
        summed = partial(run, lambda xs: xla.xla_all_reduce(xs, GRID.T, "Max", "CrossReplica"))
        scattered = partial(run, lambda xs: xla.xla_reduce_scatter(xs, GRID.T, 1, "Add"))
        assert traffic(summed, x) == {"all-reduce": 64}
        assert traffic(scattered, x) == {"reduce-scatter": 16}


@pytest.mark.slow
def test_a_mean_of_integers_rounds_toward_zero():
    with mesh_of():
        xs = full_to_shard(jnp.array([1, 2, -1, -2]), P("d"))
        means = xla.xla_all_reduce(xs, [[0, 1], [2, 3]], "Mean", "CrossReplica")
        assert_close(shard_to_full(means, P("d")), jnp.array([1, 1, -1, -1]))


def test_with_no_mesh():
    x = jnp.arange(4)
    assert_close(xla.xla_reduce_scatter(x, [[0, 1]], 0, "Mean"), x)
    assert_close(xla.XlaReplicaId(), jnp.int32(0))
    with spmd.route("x", "d", [(0, 1)]):
        xla.xla_send(x, "x")
        assert_close(xla.xla_recv("int32", "x", [4]), x)


MISTAKES = {
    "List each of 0 to 7": lambda x: xla.xla_all_reduce(
        to_shard(x), [[0, 1]], "Add", "CrossReplica"
    ),
    "not per-shard code": lambda x: xla.xla_all_reduce(x, GRID, "Add", "CrossReplica"),
    "groups of 4": lambda x: xla.xla_reduce_scatter(to_shard(x), GRID.T, 1, "Add"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_under_grad(message):
    assert_raises_under_grad(MISTAKES[message], message)

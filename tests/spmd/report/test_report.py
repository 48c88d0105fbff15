"""``report``, against figures derived from the shapes."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from flax_xla_ops import nnx, spmd
from flax_xla_ops.spmd import Report, report
from flax_xla_ops.spmd._report.report import Memory
from tests.helpers import mesh_of, normal, traffic
from tests.spmd.helpers import (
    list_collectives,
    shard_map_rows,
    sharded_normal,
)


def rotate(x):
    return lax.ppermute(x, "d", [(i, (i + 1) % 4) for i in range(4)])


@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed"])
def test_each_collective_on_shuffled_devices(kind):
    def local(x):  # 8 x 4 float32: 128 bytes
        return (
            lax.psum(x, "a"),
            lax.all_gather(x, ("a", "b"), tiled=True),
            lax.psum_scatter(x, "b", tiled=True),
            lax.all_to_all(x, "b", 0, 0, tiled=True),
            lax.ppermute(x, "a", [(0, 1)]),
        )

    with mesh_of(kind, a=2, b=4):
        types = jax.sharding.get_mesh().axis_types
    devices = np.array(jax.devices())[[3, 1, 0, 2, 7, 5, 6, 4]].reshape(2, 4)
    mesh, spec = jax.sharding.Mesh(devices, ("a", "b"), axis_types=types), P("a", "b")
    x = jax.ShapeDtypeStruct((16, 16), "float32", sharding=jax.NamedSharding(mesh, spec))
    result = report(shard_map_rows(local, spec, spec, mesh=mesh), x)
    assert list_collectives(result) == [
        ("all-gather", ("a", "b"), 1024, 1),
        ("all-reduce", ("a",), 128, 1),
        ("all-to-all", ("b",), 128, 1),
        ("collective-permute", ("a",), 128, 1),
        ("reduce-scatter", ("b",), 32, 1),
    ]
    assert (result.total_bytes, result.exact, result.collectives[0].op) == (
        1440,
        True,
        "all-gather",
    )


@pytest.mark.parametrize("axes", [("a",), ("b",), ("a", "c")], ids="".join)
def test_axes_of_collectives_that_xla_inserts(axes):
    with mesh_of(a=2, b=2, c=2):
        x = jax.device_put(normal(8, 3), P(axes))
        assert list_collectives(report(lambda x: x.sum(0), x)) == [("all-reduce", axes, 12, 1)]
        assert list_collectives(report(lambda x: spmd.shard(x, P()), x)) == [
            ("all-gather", axes, 96, 1)
        ]


def test_nested_loops_multiply():
    def local(x):
        return lax.fori_loop(
            0, 3, lambda _, x: lax.fori_loop(0, 5, lambda _, x: rotate(x), x) * 2, x
        )

    with mesh_of():
        result = report(shard_map_rows(local), sharded_normal(8))
        assert traffic(shard_map_rows(local), sharded_normal(8)) == {"collective-permute": 8 * 15}
    assert (list_collectives(result), result.exact) == (
        [("collective-permute", ("d",), 8, 15)],
        True,
    )


@pytest.mark.parametrize(
    ("local", "mark"),
    [
        (lambda x, n: lax.fori_loop(0, n, lambda _, x: rotate(x), x), "Traffic per device: 8 B?"),
        (lambda x, n: lax.cond(n > 0, rotate, jnp.sin, x), "Traffic per device: <=8 B"),
    ],
    ids=["loop", "branch"],
)
def test_data_dependent_counts_are_marked(local, mark):
    with mesh_of():
        result = report(shard_map_rows(local, (P("d"), P())), sharded_normal(8), np.int32(3))
    assert (result.exact, result.collectives[0].count) == (False, 1)
    assert mark in str(result)


def test_source_is_the_users_line_in_both_passes():
    def loss(layer, x):
        return jnp.sum(layer(x) ** 3, axis=1)

    line = f"{__file__}:{inspect.getsourcelines(loss)[1] + 1}"
    with mesh_of():
        layer = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        result = report(
            nnx.grad(lambda layer, x: loss(layer, x).sum()), layer, sharded_normal(8, 3)
        )
    assert {c.source for c in result.collectives} == {line, f"{line} (backward)"}


@pytest.mark.parametrize(
    "wrap", [lambda f: f, partial(nnx.jit, static_argnames="mode")], ids=["plain", "jit"]
)
def test_updates_to_a_module_count_but_do_not_happen(wrap):
    def step(layers, x, mode):
        assert mode == "train"
        assert layers[0].kernel is layers[1].kernel
        layers[0].kernel[...] += x.sum(0)

    with mesh_of():
        layers = nnx.List(nnx.Linear(3, 3, rngs=nnx.Rngs(0)) for _ in range(2))
        layers[1].kernel = layers[0].kernel
        before = layers[0].kernel.get_value()
        result = report(wrap(step), layers, sharded_normal(8, 3), mode="train")
    assert list_collectives(result) == [("all-reduce", ("d",), 12, 1)]
    assert layers[0].kernel.get_value() is before


def test_memory():
    assert report(jnp.negative, normal(8, 32)) == Report([], Memory(1024, 1024, 0))
    assert str(report(lambda x: -x, normal(8, 32))) == (
        "No collectives.\n"
        "Memory per device: 2.0 KiB (arguments 1.0 KiB, outputs 1.0 KiB, temporaries 0 B)"
    )
    with mesh_of():
        x = sharded_normal(8, 32)
        memory = report(jax.jit(lambda x: -x, donate_argnums=0), x).memory
    assert (memory.arguments, memory.outputs, memory.total) == (256, 256, 256)
    assert not x.is_deleted()

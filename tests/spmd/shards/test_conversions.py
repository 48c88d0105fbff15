"""``full_to_shard`` and ``shard_to_full``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P

from flax_xla_ops import spmd
from flax_xla_ops.spmd import full_to_shard, per_shard, shard_to_full
from tests.helpers import assert_close, mesh_of, normal, traffic
from tests.meshes import each_kind, on
from tests.spmd.helpers import padded_ones, sharded_matmul


@pytest.mark.slow
@given(
    shape=st.tuples(st.integers(0, 9), st.integers(1, 9)),
    spec=st.sampled_from([P("d", "e"), P("e"), P(("d", "e")), P(None, ("e", "d")), P()]),
    pad=st.sampled_from(["zeros", "edge"]),
    kind=st.sampled_from(["auto", "explicit", "mixed"]),
)
def test_each_device_holds_its_shard(shape, spec, pad, kind):
    x, sizes = normal(*shape), {"d": 4, "e": 2}

    def convert(x):
        xs = full_to_shard(x, spec, pad=pad)
        return shard_to_full(xs[None, None], P("d", "e"), (4, 2, *xs.shape)), shard_to_full(
            xs, spec
        )

    with mesh_of(kind, **sizes):
        blocks, back = jax.device_get(jax.jit(convert)(x))
    np.testing.assert_array_equal(back, x, strict=True)
    for d, e in np.ndindex(4, 2):
        block = x
        for dim, entry in enumerate(spec):
            axes = [] if entry is None else np.ravel(entry).tolist()
            counts = [sizes[axis] for axis in axes]
            num_shards = int(np.prod(counts))
            index = np.ravel_multi_index([{"d": d, "e": e}[a] for a in axes], counts) if axes else 0
            widths = [(0, -shape[dim] % num_shards * (other == dim)) for other in range(2)]
            padded = np.pad(block, widths, "edge" if pad == "edge" else "constant")
            block = np.split(padded, num_shards, dim)[index]
        np.testing.assert_array_equal(blocks[d, e], block)


@each_kind
@pytest.mark.parametrize("spec", [P("d"), P("e", "d"), P(("e", "d")), P()], ids=str)
def test_a_round_trip_sends_nothing(kind, spec):
    def round_trip(x, cotangent):
        y, back = jax.vjp(lambda x: shard_to_full(2 * full_to_shard(x, spec), spec), x)
        return y, back(cotangent)

    with mesh_of(kind, d=4, e=2):
        x = jax.device_put(normal(8, 8), spec)
        assert traffic(round_trip, x, x) == {}
        assert jax.jit(round_trip)(x, x)[0].sharding.is_equivalent_to(x.sharding, 2)


@each_kind
@pytest.mark.parametrize(
    "split",
    [
        lambda x: full_to_shard(x, P("d"), axis_names={"d"}),
        lambda x: full_to_shard(x, P("d", P.UNCONSTRAINED)),
    ],
    ids=["axis_names", "unconstrained"],
)
def test_xla_still_partitions_the_other_axes(kind, split):
    def sharded(x):
        xs = split(x)
        assert xs.shape == (2, 4)
        return shard_to_full(jnp.ones(()) + xs * xs, P("d"))

    with mesh_of(kind, d=2, e=2):
        x = jax.device_put(normal(4, 4), P("d", "e"))
        by_hand = jax.shard_map(jnp.square, in_specs=P("d"), out_specs=P("d"), axis_names={"d"})
        # Under JAX 0.10, shard_map itself gathers along an Explicit axis that it leaves alone.
        assert traffic(sharded, x).keys() == traffic(by_hand, x).keys()
        assert kind == "explicit" or traffic(sharded, x) == {}
        y = jax.jit(sharded)(x)
        assert y.sharding.is_equivalent_to(x.sharding, 2)
        assert_close(y, 1 + normal(4, 4) ** 2)


@each_kind
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_mesh_may_be_the_operands(kind, wrap):
    with mesh_of(kind, d=2, e=2):
        args = jax.device_put((normal(4, 4), normal(4, 3)), (P("d"), P()))
    assert wrap(lambda x: full_to_shard(x, P("d", "e")))(args[0]).shape == (2, 2)
    assert_close(wrap(sharded_matmul)(*args), normal(4, 4) @ normal(4, 3))


def test_with_no_mesh_nothing_happens():
    x = jnp.arange(3.0)
    assert full_to_shard(x, P("d")) is x
    assert shard_to_full(x, P("d")) is x
    assert per_shard(lambda a: a)(x) is x
    assert spmd.replica_id() == spmd.replica_id("d") == 0
    np.testing.assert_array_equal(full_to_shard(x, P("d"), pad="zeros"), x)


def test_full_shape_resolves_ambiguous_padding():
    with mesh_of():
        assert shard_to_full(padded_ones(17)[:3], P("d"), (9, 2)).shape == (9, 2)
        assert shard_to_full(padded_ones(17).T, P(None, "d")).shape == (2, 17)


def test_an_input_that_was_never_split_is_not_repeated():
    """With no current mesh, only the weights here are on one."""
    with mesh_of(d=2, e=2):
        w = jax.device_put(normal(4, 3), P())
    with pytest.raises(ValueError, match="never split"):
        shard_to_full(full_to_shard(normal(4, 4), P("d")) @ full_to_shard(w, P()), P("d"))
    with pytest.raises(ValueError, match="when there was no mesh"):
        full_to_shard(normal(4, 4), P("d"), pad="edge") @ full_to_shard(w, P())


MISTAKES = {
    "still varies over mesh axis 'e'": lambda x: shard_to_full(
        full_to_shard(x, P("d", "e")) @ full_to_shard(x, P("e")), P("d")
    ),
    "mesh has no axis 'z'": lambda x: full_to_shard(x, P("z")),
    "no axis 'y'": lambda x: shard_to_full(padded_ones(4) * x[0, 0], P("y")),
    "axis_names is": lambda x: full_to_shard(x, P("d"), axis_names={"z"}),
    "longer than the rank": lambda x: full_to_shard(x, P("d", None, "e")),
    "at most 2 entries": lambda x: shard_to_full(full_to_shard(x, P("d")), P("d", None, None)),
    "unevenly over 4 devices": lambda x: full_to_shard(x[:3], P("d")),
    "pad is 'wrap'": lambda x: padded_ones(3, "wrap"),
    "Pass full_shape": lambda x: shard_to_full(padded_ones(17)[:1], P("d")),
    "ambiguous how much": lambda x: shard_to_full(padded_ones(17) + padded_ones(20), P("d")),
    r"full_shape is \(16, 2\)": lambda x: shard_to_full(padded_ones(17), P("d"), (16, 2)),
    "x is already Shards": lambda x: full_to_shard(padded_ones(16), P("d")),
    "already runs per shard": lambda x: per_shard(lambda w: full_to_shard(w, P("d")))(x),
    "prefix of theirs": lambda x: full_to_shard((x, x), (P(), P(), P())),
    "spec is 'd'": lambda x: full_to_shard(x, "d"),
}


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_error_messages_under_grad(kind, message):
    with on((kind, 4, 2)), pytest.raises((ValueError, TypeError), match=message):
        jax.jit(jax.grad(lambda x: MISTAKES[message](x).sum()))(jnp.ones((4, 4)))

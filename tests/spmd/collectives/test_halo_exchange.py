"""``halo_exchange``, against padding the full array."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P

from flax_xla_ops import spmd
from flax_xla_ops.spmd import full_to_shard, shard_to_full
from tests.helpers import mesh_of, normal, traffic
from tests.meshes import assert_same_as_plain, each_mesh
from tests.spmd.helpers import BOTH_AXES, five_padded_rows


def weighted_window_sum(x, width, **options):
    """Sums the window around each row, with a different weight for each tap."""
    extended = spmd.halo_exchange(x, BOTH_AXES, width, 1, **options)
    return sum((i + 1) * extended[:, i : i + x.shape[1]] for i in range(sum(width) + 1))


def check_halo_exchange(mesh, rows, width, **options):
    def sharded(x):
        xs = full_to_shard(x, P(None, BOTH_AXES), pad="edge")
        return shard_to_full(weighted_window_sum(xs, width, **options), P(None, BOTH_AXES))

    def plain(x):
        how = {"mode": "wrap"} if options.get("wrap") else {"constant_values": options["fill"]}
        padded = jnp.pad(x, [(0, 0), width], **how)
        return sum((i + 1) * padded[:, i : i + rows] for i in range(sum(width) + 1))

    assert_same_as_plain(mesh, sharded, plain, normal(2, rows))


@pytest.mark.slow(except_for=["('mixed', 2, 2)"])
@each_mesh
def test_halos(mesh):
    check_halo_exchange(mesh, 17, (1, 2), fill=0)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(1, 9), st.tuples(st.integers(0, 5), st.integers(0, 3)), st.booleans())
def test_halos_of_any_width(rows, width, wrap):
    options = {"wrap": True} if wrap else {"fill": -2.0}
    check_halo_exchange(("auto", 2, 2), rows + -rows % 4 * wrap, width, **options)


def test_only_the_halos_move():
    def extend(x):
        return shard_to_full(spmd.halo_exchange(full_to_shard(x, P("d")), "d", (1, 2)), P("d"))

    with mesh_of():
        x = jax.device_put(normal(32, 5), P("d"))
        assert traffic(extend, x) == {"collective-permute": 3 * 5 * 4}


MISTAKES = {
    "width is -1": lambda: spmd.halo_exchange(five_padded_rows(), "d", -1),
    "padding lies between the ends": lambda: spmd.halo_exchange(
        five_padded_rows(), "d", 1, wrap=True
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_error_messages(message):
    with mesh_of(), pytest.raises((ValueError, TypeError), match=message):
        jax.jit(MISTAKES[message])()

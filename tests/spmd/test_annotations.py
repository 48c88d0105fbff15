"""``shard``, on Auto, Explicit and mixed meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import spmd
from tests.helpers import assert_close, mesh_of, normal

KINDS = ["auto", "explicit", "mixed"]


def shard_shape(x):
    return x.addressable_shards[0].data.shape


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_shard_applies_to_every_leaf(kind, wrap):
    tree = {"a": normal(4, 6), "b": normal(2, 2, 3)}
    with mesh_of(kind, d=2, e=2):
        placed = wrap(lambda tree: spmd.shard(tree, P("d", "e")))(tree)
        assert jax.tree.map(shard_shape, placed) == {"a": (2, 3), "b": (1, 1, 3)}
        assert_close(placed, tree, tolerance=0)


def test_shard_without_a_mesh_does_nothing():
    x = jnp.ones(3)
    assert spmd.shard(x, P("anything")) is x


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_shard_uses_the_operands_mesh(kind, wrap):
    with mesh_of(kind):
        x = jax.device_put(normal(4, 8), P("d"))
    assert shard_shape(wrap(lambda x: spmd.shard(x, P(None, "d")))(x)) == (4, 2)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_shard_moves_an_array_off_its_one_device(kind):
    x = jax.device_put(normal(4, 8), jax.devices()[1])
    with mesh_of(kind):
        assert shard_shape(spmd.shard(x, P("d"))) == (1, 8)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_an_unconstrained_dimension_stays_as_it_is(kind):
    with mesh_of(kind, d=2, e=2):
        x = jax.device_put(normal(4, 8), P("d"))
        assert shard_shape(spmd.shard(x, P(P.UNCONSTRAINED, "e"))) == (2, 4)


@pytest.mark.parametrize("grad_spec", [None, P()], ids=str)
def test_vmap_splits_its_axis_over_spmd_axis_name(grad_spec):
    mapped = jax.vmap(lambda x: spmd.shard(x, P("e"), grad_spec), spmd_axis_name="d")
    with mesh_of(d=2, e=2):
        assert shard_shape(jax.jit(mapped)(normal(4, 8))) == (2, 4)


def test_grad_spec_shards_the_gradient():
    def loss(x):
        return (spmd.shard(x, P("d"), grad_spec=P(None, "d")) ** 2).sum()

    with mesh_of():
        for gradient in jax.grad(loss)(normal(4, 8)), jax.jit(jax.grad(loss))(normal(4, 8)):
            assert shard_shape(gradient) == (4, 2)
            np.testing.assert_array_equal(gradient, 2 * normal(4, 8))


@pytest.mark.parametrize("kind", KINDS)
def test_shard_under_grad_jvp_and_vmap(kind):
    def derivatives(annotate, xs):
        gradient = jax.grad(lambda x: (annotate(x) ** 3).sum())
        return jax.vmap(lambda x: jax.jvp(gradient, (x,), (x,)))(xs)

    want = derivatives(lambda x: x, normal(3, 4, 4))
    with mesh_of(kind, d=2, e=2):
        xs = jax.device_put(normal(3, 4, 4), P())
        got = jax.jit(lambda xs: derivatives(lambda x: spmd.shard(x, P("d"), P("e", "d")), xs))(xs)
        assert_close(got, want)


def test_shard_ignores_axes_that_are_already_manual():
    def on_shard(x):
        return spmd.shard(x, P("d", "e")) * 2

    with mesh_of(d=2, e=2):
        mapped = jax.shard_map(on_shard, in_specs=P("d"), out_specs=P("d"), axis_names={"d"})
        assert_close(jax.jit(mapped)(normal(2, 4)), 2 * normal(2, 4))


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ((P("x"),), r"no axis 'x'. Use one of \('d',\)"),
        ((P(), P("x")), "grad_spec is"),
        ((P(None, None, "d"),), "at most 2 entries"),
        ((P("d"),), r"dimension 0 of shape \(17, 4\) over 4 devices"),
        ((P("d", "d"),), "axis 'd' twice"),
        (("d",), "spec is 'd'. Pass a PartitionSpec"),
    ],
    ids=["unknown axis", "grad_spec", "too long", "uneven", "repeated axis", "not a spec"],
)
def test_bad_spec(specs, message):
    with mesh_of(), pytest.raises((ValueError, TypeError), match=message):
        spmd.shard(np.ones((17, 4)), *specs)

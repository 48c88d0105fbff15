"""NNX's ``PerShard``, against stock Flax on one device."""

from functools import partial

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import nnx, spmd
from tests.helpers import assert_close, mesh_of, normal, traffic
from tests.layers.helpers import ROWS
from tests.meshes import each_kind, each_mesh
from tests.nnx.helpers import (
    NORMAL_AFFINE,
    X,
    assert_sharded_matches_stock,
    find_first_equal_rows,
    make_layer,
    run_per_shard,
)


def unit_norm_model(nn):
    """Returns a model that would have NaN gradients if it were padded with zeros."""
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
        flax.nnx.Linear(3, 4, use_bias=False, rngs=rngs),
        nn.BatchNorm(4, momentum=0.5, **NORMAL_AFFINE, rngs=rngs),
    )


@pytest.mark.slow(except_for=["17-P(('e', 'd'),)-('mixed', 2, 2)"])
@each_mesh
@pytest.mark.parametrize(("rows", "spec"), [(17, P(("e", "d"))), (5, P("d", "e"))], ids=str)
def test_per_shard_with_an_uneven_batch(mesh, rows, spec):
    def ours():
        return nnx.PerShard(unit_norm_model(nnx), spec, spec)

    assert_sharded_matches_stock(mesh, ours, partial(unit_norm_model, flax.nnx), normal(rows, 2, 3))


@pytest.mark.parametrize(
    "call",
    [
        lambda norm, xs: spmd.per_shard(norm)(xs),
        lambda norm, xs: spmd.per_shard(norm.__call__)(xs),
        lambda norm, xs: spmd.per_shard(lambda x, by: by["norm"](x))(xs, by={"norm": norm}),
        lambda norm, xs: spmd.per_shard(lambda a, b, x: (a(x), b(x)))(norm, norm, xs),
    ],
    ids=["as the function", "as a method", "as an argument", "shared"],
)
def test_state_reaches_the_caller(call):
    ours, stock = (nn.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)) for nn in (nnx, flax.nnx))
    call(stock, normal(8, 2))
    with mesh_of():
        nnx.jit(lambda norm, x: call(norm, spmd.full_to_shard(x, ROWS)))(ours, normal(8, 2))
    assert_close(nnx.state(ours), nnx.state(stock))
    assert (ours.mean[...] != 0).all()


def test_batch_axes_keep_ensemble_members_apart():
    class Normalise(nnx.Module):
        def __call__(self, x):
            return nnx.BatchNorm(1, rngs=nnx.Rngs(0))(x)

    x = normal(4, 2, 1)
    with mesh_of(d=2, e=2):
        y = jax.jit(nnx.PerShard(Normalise(), P("d", "e"), P("d", "e"), batch_axes="d").__call__)(x)
    assert_close(y, jax.nn.standardize(x, 0))


class Noise(nnx.Module):
    def __init__(self, rngs=None):
        self.rngs = rngs

    def __call__(self, x, rngs=None):
        return x + (self.rngs if rngs is None else rngs).normal(x.shape)


@pytest.mark.parametrize("own", [True, False], ids=["own stream", "given stream"])
def test_each_shard_draws_its_own_numbers(own):
    rngs, reference = nnx.Rngs(0), nnx.Rngs(0)
    layer = nnx.PerShard(Noise(rngs if own else None), ROWS, ROWS)
    with mesh_of():
        y = nnx.jit(lambda f, rngs: f(jnp.zeros((4, 2)), rngs=rngs))(layer, None if own else rngs)
    assert find_first_equal_rows(y) == [0, 1, 2, 3]
    reference()
    assert rngs() == reference()


@pytest.mark.slow
@each_kind
def test_param_specs_shard_a_plain_linear_without_communication(kind):
    def linear(nn):
        return nn.Linear(3, 8, bias_init=nnx.initializers.normal(1.0), rngs=nnx.Rngs(0))

    def ours():
        specs = jax.tree.map(lambda x: P(*[None] * (x.ndim - 1), "d"), nnx.state(linear(nnx)))
        return nnx.PerShard(linear(nnx), P(), P(None, "d"), param_specs=specs)

    assert_sharded_matches_stock((kind, 4, 1), ours, partial(linear, flax.nnx), normal(2, 3))
    with mesh_of(kind):
        assert traffic(lambda layer, x: layer(x), ours(), normal(2, 3)) == {}


class GatheringLinear(nnx.Module):
    def __init__(self):
        self.kernel = nnx.Param(jnp.asarray(normal(8, 3)))

    def __call__(self, x):
        y = x @ spmd.all_gather(self.kernel[...], "d")
        real = spmd.valid_mask("d")[:, None, None]
        return y - spmd.all_reduce(y.sum(0, where=real), "d")


def test_split_parameters_beside_an_uneven_batch():
    """Both have two rows on each shard, and only the batch's hold padding."""
    x = normal(7, 1, 8)
    with mesh_of():
        y = nnx.jit(nnx.PerShard.__call__)(
            nnx.PerShard(GatheringLinear(), ROWS, ROWS, param_specs=ROWS), x
        )
    assert_close(y, (x - x.sum(0)) @ normal(8, 3))


def test_embed_replica_id_and_several_arguments():
    class Lookup(nnx.Module):
        def __init__(self):
            self.embed, self.replica = nnx.Embed(5, 2, rngs=nnx.Rngs(0)), nnx.ReplicaId("d")

        def __call__(self, batch, gain, *, shift):
            return {"rows": self.embed(batch["ids"]) * gain + shift, "by": self.replica()[None]}

    ids = np.array([4, 0, 2, 2])
    layer = nnx.PerShard(Lookup(), ({"ids": ROWS}, None), {"rows": ROWS, "by": ROWS})
    rows = layer.module.embed(ids)
    assert_close(layer({"ids": ids}, 2, shift=1), {"rows": 2 * rows + 1, "by": jnp.zeros(1, int)})
    with mesh_of():
        assert_close(layer({"ids": ids}, 2, shift=1), {"rows": 2 * rows + 1, "by": jnp.arange(4)})
        direct = layer.module.embed(spmd.full_to_shard(ids, ROWS))
        assert_close(spmd.shard_to_full(direct, ROWS), rows)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: flax.nnx.BatchNorm(2, axis_name="d", rngs=nnx.Rngs(0)),
        lambda: flax.nnx.BatchNorm(2, axis=(-1,), axis_name="d", rngs=nnx.Rngs(0)),
        lambda: flax.nnx.BatchNorm(2, use_running_average=True, rngs=nnx.Rngs(0)),
        lambda: flax.nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0)),
    ],
    ids=[
        "BatchNorm with axis_name",
        "BatchNorm with a tuple of axes",
        "BatchNorm in inference",
        "deterministic Dropout",
    ],
)
def test_safe_stock_layers_are_accepted(layer):
    plain = layer()
    plain.axis_name = None
    assert_sharded_matches_stock(
        ("auto", 4, 1), lambda: nnx.PerShard(layer(), ROWS, ROWS), lambda: plain, X
    )


class Sowing(nnx.Module):
    def __call__(self, x):
        self.seen = nnx.Intermediate(x)
        return x


class Counting(nnx.Module):
    def __init__(self):
        self.total = nnx.data(jnp.zeros(()))

    def __call__(self, x):
        self.total += 1
        return x


ERRORS = {
    "which positions of shape": lambda: run_per_shard(
        [lambda x: x.reshape(-1, 1), make_layer(nnx.BatchNorm, 1)], X[:7]
    ),
    "module.layers.0 is stock Flax's BatchNorm": lambda: run_per_shard(
        make_layer(flax.nnx.BatchNorm, 2)
    ),
    "Use flax_xla_ops.nnx.BatchNorm": lambda: run_per_shard(
        make_layer(flax.nnx.BatchNorm, 2, axis_name="d"), X[:7]
    ),
    "stock Flax's Dropout": lambda: run_per_shard(make_layer(flax.nnx.Dropout, 0.5)),
    "a value that varies over": lambda: spmd.per_shard(make_layer(flax.nnx.BatchNorm, 2))(
        spmd.full_to_shard(X, ROWS)
    ),
    "seen', which would be lost": lambda: run_per_shard(Sowing()),
    "total', which would be lost": lambda: run_per_shard(Counting()),
    "padding could reach this reduction": lambda: run_per_shard(
        lambda x: x - spmd.all_reduce(x.mean(0), "d", "mean"), X[:7]
    ),
    "does not keep it": lambda: run_per_shard(
        lambda x: jax.lax.psum(x.sum(), "d"), X[:7], ROWS, P()
    ),
    "Only a batch that comes first": lambda: run_per_shard(jnp.sin, X, P(None, "d"), P(None, "d")),
    "still varies over mesh axis 'd'": lambda: run_per_shard(jnp.sum, X, ROWS, P()),
    "where the module has no variable": lambda: run_per_shard(
        jnp.sin, param_specs={"kernel": ROWS}
    ),
    "kernel' has shape": lambda: run_per_shard(
        make_layer(nnx.Linear, 2, 2, use_bias=False), X, P(), P(), param_specs=ROWS
    ),
    "batch_axes is": lambda: run_per_shard(jnp.sin, batch_axes="z"),
    "in_specs is 'd'": lambda: run_per_shard(jnp.sin, X, "d"),
}


@pytest.mark.parametrize("message", ERRORS)
def test_error_messages(message):
    with mesh_of(), pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(ERRORS[message])

"""``pipeline``, against applying the layers in sequence."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from flax_xla_ops import nnx, spmd
from tests.helpers import mesh_of, normal, traffic
from tests.meshes import assert_same_as_plain, each_kind, each_mesh
from tests.spmd.helpers import BOTH_AXES


def normalise_and_project(layer, h):
    """A layer that gives NaN if an idle stage is fed zeros."""
    return h / jnp.linalg.norm(h, axis=-1, keepdims=True) @ layer["w"] + layer["b"]


def apply_in_sequence(layer_fn, params, h):
    for i in range(len(jax.tree.leaves(params)[0])):
        h = layer_fn(jax.tree.map(lambda p, i=i: p[i], params), h)
    return h


@pytest.mark.slow(except_for=["4-1-('mixed', 2, 2)"])
@each_mesh
@pytest.mark.parametrize(("layers", "microbatches"), [(4, 1), (8, 6)])
def test_pipeline(mesh, layers, microbatches):
    def sharded(params, x):
        x = spmd.shard(x, P("e"))
        return spmd.pipeline(
            normalise_and_project, params, x, axis_name="d", microbatches=microbatches
        )

    params = {"w": normal(layers, 3, 3), "b": normal(layers, 3)}
    assert_same_as_plain(
        mesh, sharded, partial(apply_in_sequence, normalise_and_project), params, normal(6, 3)
    )


@pytest.mark.parametrize("closes_over", [False, True])
def test_idle_stages_give_no_nan_whatever_they_are_fed(closes_over):
    """Each layer is finite only on the output of the one before it."""

    def run(apply, floors, gain, x):
        def layer(floor, h):
            return jnp.sqrt((h - floor) * (gain if closes_over else 1.0)) + floor + 10

        return apply(layer, floors, x)

    pipelined = partial(spmd.pipeline, axis_name=BOTH_AXES, microbatches=2)
    args = 10 * np.arange(4, dtype="float32"), np.float32(2), 1 + abs(normal(4, 2))
    assert np.isfinite(run(apply_in_sequence, *args)).all()
    assert_same_as_plain(
        ("auto", 2, 2), partial(run, pipelined), partial(run, apply_in_sequence), *args
    )


@pytest.mark.slow
@each_kind
def test_pipeline_of_tensor_parallel_modules_on_a_pytree(kind):
    @nnx.vmap
    def blocks(key):
        rngs = nnx.Rngs(key)
        up = nnx.ColumnParallelLinear(3, 4, "e", rngs=rngs)
        return nnx.Sequential(up, nnx.tanh, nnx.RowParallelLinear(4, 3, "e", rngs=rngs))

    def layer(block, h):
        return {"x": block(h["x"]) * h["keep"], "keep": h["keep"]}

    def run(apply, model, x):
        return apply(layer, model, {"x": x, "keep": x > -1})["x"]

    pipelined = partial(spmd.pipeline, axis_name="d", microbatches=2)
    args = blocks(jax.random.split(jax.random.key(0), 2)), normal(4, 3)
    assert_same_as_plain(
        (kind, 2, 2), partial(run, pipelined), partial(run, apply_in_sequence), *args
    )


def test_a_pipeline_moves_no_parameters():
    def loss(params, x):
        return spmd.pipeline(normalise_and_project, params, x, axis_name="d", microbatches=4).sum()

    with mesh_of():
        params = jax.device_put({"w": normal(4, 64, 64), "b": normal(4, 64)}, P("d"))
        sent = traffic(jax.value_and_grad(loss), params, normal(8, 64))
    assert sent == {"collective-permute": 2 * 7 * 2 * 64 * 4, "all-reduce": 8 * 64 * 4}


def run_pipeline(layers=4, batch=4, axis_name="d", microbatches=2, layer=lax.add):
    arrays = jnp.ones(layers), jnp.ones(batch)
    return spmd.pipeline(layer, *arrays, axis_name=axis_name, microbatches=microbatches)


MISTAKES = {
    "6 layers, which 4 stages": lambda: run_pipeline(layers=6),
    "does not divide the batch of 5": lambda: run_pipeline(batch=5),
    "microbatches is 0": lambda: run_pipeline(microbatches=0),
    "no axis 'z'": lambda: run_pipeline(axis_name="z"),
    "state of its layer": lambda: spmd.pipeline(
        lambda layer, h: layer(h),
        jax.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0), 4)
        ),
        jnp.ones(4),
        axis_name="d",
        microbatches=2,
    ),
    "Keep shapes and dtypes": lambda: run_pipeline(layer=lambda p, h: h[:1]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_error_messages(message):
    with mesh_of(), pytest.raises((ValueError, TypeError), match=message):
        jax.jit(MISTAKES[message])()

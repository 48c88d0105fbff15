"""Tiny versions of the sample models, and what their tests share."""

from contextlib import nullcontext
from functools import cache, partial

import jax
import numpy as np
from jax import P

from flax_xla_ops import nnx, spmd
from flax_xla_ops.models import MODELS, batch_spec, param_specs, shard_params
from tests.helpers import mesh_of, normal

BATCH, CLASSES = 8, 6
IMAGES = {"channels": 2, "classes": CLASSES}
TINY = {
    "mobilenet": IMAGES | {"stem": 4, "blocks": [[8, 2]]},
    "resnet": IMAGES | {"stem": 4, "widths": [4], "depths": [1], "imagenet_stem": True},
    "resnext": IMAGES | {"stem": 4, "widths": [8], "depths": [1], "bottlenecks": [8], "groups": 2},
    "convnext": IMAGES | {"widths": [8], "depths": [1]},
    "unet": IMAGES | {"widths": [4, 8]},
    "gpt": {"vocabulary": CLASSES, "context": 12, "width": 16, "depth": 2, "heads": 2},
}


def use_mesh(mesh):
    """Enters a mesh given in the command line's format, such as "data=2,model=2"."""
    sizes = {axis: int(size) for axis, size in (e.split("=") for e in mesh.split(",") if e)}
    return mesh_of(**sizes) if sizes else nullcontext()


def build(name, **options):
    model = MODELS[name].build(**TINY[name] | {"dropout": 0.0} | options, rngs=nnx.Rngs(0))
    shard_params(model)
    return model


def build_abstract(name, **options):
    return jax.eval_shape(partial(build, name, **options))


@cache
def initial_state(name):
    return jax.jit(lambda: nnx.state(build(name)))()


def build_from_state(name, state, **options):
    """Returns the tiny model on the current mesh, without compiling its initialisers again."""
    model = build_abstract(name, **options)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    params, rest = nnx.split_state(state, nnx.Param, ...)
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        params, rest = jax.device_put((params, rest), (param_specs(model, mesh), P()))
    return nnx.merge(graph, params, rest, copy=True)


def make_batch(name, batch=BATCH):
    if name == "gpt":
        tokens = np.random.default_rng(0).integers(CLASSES, size=(batch, 12), dtype="int32")
        return tokens, (tokens + np.roll(tokens, 1, axis=1) % 2) % CLASSES
    images = np.tanh(normal(batch, 8, 7, 2))
    labels = np.arange(batch) % CLASSES
    return images, (images[..., 0] > 0).astype("int32") if name == "unet" else labels


def trace_collectives(name, mesh, function=lambda model, inputs: model(inputs)):
    """Returns the collectives of a forward pass."""
    state = initial_state(name)
    with use_mesh(mesh):
        inputs = jax.device_put(make_batch(name)[0], batch_spec(jax.sharding.get_abstract_mesh()))
        return spmd.report(function, build_from_state(name, state), inputs).collectives


def ops_and_axes(collectives):
    return {(collective.op, *collective.axes) for collective in collectives}

"""Whole networks: a training step with Adam, or a forward pass in evaluation mode."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import jax
import optax
from flax import nnx

from benchmarks.cases import Case, PeerWorkload, Setting
from benchmarks.flax_networks import build_network
from benchmarks.networks import CLASSES, FAMILIES, Network
from flax_xla_ops import spmd


def make_cases(setting: Setting, *, training: bool) -> Iterator[Case]:
    drawn = [Network.draw(family, setting.seed) for family in FAMILIES]
    wide = replace(Network.draw("mobilenet", setting.seed), batch=4, image=(32, 1024))
    single = [] if training else [replace(each, batch=1, image=(224, 224)) for each in drawn]
    # --batch-size and --image-size can make rows equal.
    for network in dict.fromkeys(_resize(each, setting) for each in (*drawn, wide, *single)):
        shape, mode = (network.batch, *network.image, 3), "training" if training else "inference"
        yield Case(
            str(network),
            partial(_make_jax_workload, network, setting.dtype, training),
            PeerWorkload(network.build, shape, setting.dtype, mode),
        )


def _resize(network: Network, setting: Setting) -> Network:
    image = (setting.image_size,) * 2 if setting.image_size else network.image
    return replace(network, batch=setting.choose_batch(network.batch), image=image)


def training_step(model: nnx.Module, loss_of: Callable[..., Any], *batch: Any) -> tuple[Any, Any]:
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    optimizer = optax.adam(1e-3)

    def loss(params: Any, rest: Any, batch: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, params, rest, copy=True)
        return loss_of(model, *batch), nnx.state(model, nnx.Not(nnx.Param))

    def step(params: Any, rest: Any, moments: Any, batch: Any) -> Any:
        grads, rest = jax.grad(loss, has_aux=True)(params, rest, batch)
        updates, moments = optimizer.update(grads, moments)
        return spmd.shard((optax.apply_updates(params, updates), rest, moments), jax.P())

    step.carries = 3
    return step, (*spmd.shard((params, rest, optimizer.init(params)), jax.P()), batch)


def _make_jax_workload(
    network: Network, dtype: str, training: bool, library: ModuleType
) -> tuple[Any, Any]:
    model, shape = build_network(network, library, dtype), (network.batch, *network.image, 3)
    images = spmd.shard(jax.random.normal(jax.random.key(0), shape), jax.P("data"))
    if not training:
        model.eval()
        return lambda model, images: model(images), (model, images)

    def loss(model: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model(images).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    positions = nnx.eval_shape(lambda model: model(images), model).shape[:-1]
    labels = spmd.shard(jax.random.randint(jax.random.key(1), positions, 0, CLASSES), jax.P("data"))
    return training_step(model, loss, images, labels)

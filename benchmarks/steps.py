"""Whole training steps: forward, backward and an Adam update."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import jax
import optax
from flax import nnx

from benchmarks.networks import CLASSES, FAMILIES, Network
from benchmarks.timing import Workload
from flax_xla_ops import spmd


def workloads(seed: int) -> Iterator[tuple[str, Workload]]:
    networks = [Network.draw(family, seed) for family in FAMILIES]
    wide = replace(Network.draw("mobilenet", seed), batch=4, image=(32, 1024))
    for network in (*networks, wide):
        yield str(network), partial(training_step, network)


def training_step(network: Network, library: ModuleType) -> tuple[Any, tuple[Any, ...]]:
    graph, params, statistics = nnx.split(network.build(library), nnx.Param, ...)
    optimizer = optax.adam(1e-3)

    def loss(params: Any, statistics: Any, images: jax.Array) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, params, statistics, copy=True)
        logits = model(images)
        labels = jax.random.randint(jax.random.key(1), logits.shape[:-1], 0, CLASSES)
        value = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return value, nnx.state(model, nnx.BatchStat)

    def step(params: Any, statistics: Any, moments: Any, images: jax.Array) -> Any:
        grads, statistics = jax.grad(loss, has_aux=True)(params, statistics, images)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), statistics, moments

    shape = (network.batch, *network.image, 3)
    images = spmd.shard(jax.random.normal(jax.random.key(0), shape), jax.P("data"))
    return step, (params, statistics, optimizer.init(params), images)

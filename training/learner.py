"""A classifier's compiled training and evaluation steps, on the mesh in force."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from flax_xla_ops import spmd
from flax_xla_ops.training.data.examples import Examples

DATA, MODEL = "data", "model"
"""The mesh axes that split the batch, and each parameter's features."""


class _State(NamedTuple):
    params: Any
    rest: Any
    """Batch statistics and random streams."""
    optimizer: Any


class Learner:
    """Holds a model's state on the devices while it trains."""

    def __init__(self, model: nnx.Module, optimizer: optax.GradientTransformation) -> None:
        self._optimizer = optimizer
        self._training = nnx.graphdef(_in_mode(model, training=True))
        self._evaluating = nnx.graphdef(_in_mode(model, training=False))
        start = jax.jit(lambda params, rest: _placed(_State(params, rest, optimizer.init(params))))
        self._state = start(*nnx.state(model, nnx.Param, ...))
        self._step = jax.jit(self._updated, donate_argnums=0)
        self._count = jax.jit(self._count_correct)

    def step(self, images: Any, labels: Any) -> dict[str, jax.Array]:
        """Starts one update, and returns the batch's loss and accuracy without waiting."""
        self._state, metrics = self._step(self._state, *_split_batch(images, labels))
        return metrics

    def accuracy(self, examples: Examples, batch_size: int) -> float:
        """The share of ``examples`` that the model gets right."""
        batches = examples.each_once(batch_size)
        return sum(int(self._count(self._state, *_split_batch(*b))) for b in batches) / len(
            examples
        )

    def copy_into(self, model: nnx.Module) -> None:
        nnx.update(model, self._state.params, self._state.rest)

    def _updated(self, state: _State, images: jax.Array, labels: jax.Array) -> tuple[_State, Any]:
        def loss_of(params: Any) -> tuple[jax.Array, Any]:
            model = nnx.merge(self._training, params, state.rest, copy=True)
            logits = model(_scaled(images))
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
            metrics = {"loss": loss, "accuracy": jnp.mean(logits.argmax(-1) == labels)}
            return loss, (nnx.state(model, nnx.Not(nnx.Param)), metrics)

        grads, (rest, metrics) = jax.grad(loss_of, has_aux=True)(state.params)
        updates, optimizer = self._optimizer.update(grads, state.optimizer, state.params)
        return _placed(_State(optax.apply_updates(state.params, updates), rest, optimizer)), metrics

    def _count_correct(self, state: _State, images: jax.Array, labels: jax.Array) -> jax.Array:
        model = nnx.merge(self._evaluating, state.params, state.rest, copy=True)
        return jnp.sum(model(_scaled(images)).argmax(-1) == labels)


def _in_mode(model: nnx.Module, *, training: bool) -> nnx.Module:
    copy = nnx.clone(model)
    (copy.train if training else copy.eval)()
    return copy


def _scaled(images: jax.Array) -> jax.Array:
    return images.astype("float32") / 127.5 - 1


def _split_batch(*arrays: Any) -> tuple[jax.Array, ...]:
    return jax.device_put(arrays, jax.P(DATA))


def _placed(state: _State) -> _State:
    """Splits each array's last dimension over ``MODEL``, where that is even."""
    ways = jax.sharding.get_abstract_mesh().shape.get(MODEL, 1)

    def place(x: jax.Array) -> jax.Array:
        splits = ways > 1 and x.ndim > 0 and x.shape[-1] % ways == 0
        return spmd.shard(x, jax.P(*[None] * (x.ndim - 1), MODEL) if splits else jax.P())

    return jax.tree.map(place, state)

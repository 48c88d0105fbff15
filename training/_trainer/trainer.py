"""A model's state on the mesh in force, and the compiled step that updates it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from flax_xla_ops._core.microbatches import split_microbatches
from flax_xla_ops.training._trainer.placement import shardings_for
from flax_xla_ops.training.scoring import in_mode, totals


class State(NamedTuple):
    """All that a step changes."""

    params: Any
    rest: Any
    """Batch statistics and random streams."""
    optimizer: Any


class Trainer:
    """Trains a copy of a model's state, which ``model`` puts together again."""

    def __init__(
        self, model: nnx.Module, optimizer: optax.GradientTransformation, accumulate: int
    ) -> None:
        self._optimizer, self._accumulate = optimizer, accumulate
        self._graph, *own = nnx.split(in_mode(model, training=True), nnx.Param, ...)

        def started(params: Any, rest: Any) -> State:
            # Strong types, or the step would compile again once it has written each array.
            params, rest = jax.tree.map(lambda x: x.astype(x.dtype), (params, rest))
            return State(params, rest, optimizer.init(params))

        shardings = shardings_for(model, jax.eval_shape(started, *own))
        placed = jax.device_put(tuple(own), shardings[:2])
        self.state = jax.jit(started, out_shardings=shardings)(*placed)
        self._step = jax.jit(self._updated, donate_argnums=0, out_shardings=(shardings, jax.P()))

    @property
    def model(self) -> nnx.Module:
        """Valid until the next step."""
        return nnx.merge(self._graph, self.state.params, self.state.rest)

    def step(self, inputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        """Starts one update, and returns the batch's loss and accuracy without waiting."""
        self.state, metrics = self._step(self.state, inputs, targets)
        return metrics

    def is_finite(self) -> bool:
        """Whether the parameters are."""
        return bool(_all_finite(self.state.params))

    def _updated(self, state: State, inputs: jax.Array, targets: jax.Array) -> tuple[State, Any]:
        def loss_of(params: Any, rest: Any, batch: Any) -> tuple[jax.Array, Any]:
            model = nnx.merge(self._graph, params, rest, copy=True)
            sums = totals(model, *batch)
            return sums["loss"] / count, (nnx.state(model, nnx.Not(nnx.Param)), sums)

        def add_part(carry: Any, batch: Any) -> tuple[Any, Any]:
            grads, (rest, sums) = gradient(state.params, carry[1], batch)
            return (jax.tree.map(jnp.add, carry[0], grads), rest), sums

        count, gradient = jnp.maximum((targets >= 0).sum(), 1), jax.grad(loss_of, has_aux=True)
        if self._accumulate == 1:
            grads, (rest, sums) = gradient(state.params, state.rest, (inputs, targets))
        else:
            start = jax.tree.map(jnp.zeros_like, state.params), state.rest
            parts = (
                split_microbatches(inputs, self._accumulate),
                split_microbatches(targets, self._accumulate),
            )
            (grads, rest), sums = jax.lax.scan(add_part, start, parts)
        updates, optimizer = self._optimizer.update(grads, state.optimizer, state.params)
        metrics = {name: total.sum() / count for name, total in sums.items() if name != "count"}
        return State(optax.apply_updates(state.params, updates), rest, optimizer), metrics


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()

"""The training state, and the compiled step that updates it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from flax_xla_ops._core.microbatches import split_microbatches
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.training._trainer.loss import clone_in_mode, sum_metrics
from flax_xla_ops.training._trainer.sharding import infer_state_shardings


class TrainState(NamedTuple):
    """Everything that a step changes. The fields' names are part of the checkpoint format.

    Attributes:
        params: The model's parameters.
        rest: Its other variables, such as batch statistics and random streams.
        optimizer: The optimiser's state.
    """

    params: PyTree
    rest: PyTree
    optimizer: optax.OptState


class Trainer:
    """Trains a copy of a model's state on the current mesh."""

    def __init__(
        self, model: nnx.Module, optimizer: optax.GradientTransformation, num_microbatches: int
    ) -> None:
        self._optimizer, self._num_microbatches = optimizer, num_microbatches
        self._graphdef, *variables = nnx.split(clone_in_mode(model, training=True), nnx.Param, ...)

        def init_state(params: PyTree, rest: PyTree) -> TrainState:
            # Drops weak types, which would make the second step compile again.
            params, rest = jax.tree.map(lambda x: x.astype(x.dtype), (params, rest))
            return TrainState(params, rest, optimizer.init(params))

        shardings = infer_state_shardings(model, jax.eval_shape(init_state, *variables))
        placed = jax.device_put(tuple(variables), (shardings.params, shardings.rest))
        self.state = jax.jit(init_state, out_shardings=shardings)(*placed)
        self._step = jax.jit(self._train_step, donate_argnums=0, out_shardings=(shardings, jax.P()))

    @property
    def model(self) -> nnx.Module:
        """The model with the current state. It is valid until the next step donates its arrays."""
        return nnx.merge(self._graphdef, self.state.params, self.state.rest)

    def step(self, inputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        """Starts one update, and returns the batch's loss and accuracy without waiting."""
        self.state, metrics = self._step(self.state, inputs, targets)
        return metrics

    def has_finite_params(self) -> bool:
        return bool(_all_finite(self.state.params))

    def _train_step(
        self, state: TrainState, inputs: jax.Array, targets: jax.Array
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        # Each microbatch's loss is divided by the full batch's count, so the gradients add up.
        count = jnp.maximum((targets >= 0).sum(), 1)

        def compute_loss(params: PyTree, rest: PyTree, batch: PyTree) -> tuple[jax.Array, PyTree]:
            model = nnx.merge(self._graphdef, params, rest, copy=True)
            sums = sum_metrics(model, *batch)
            return sums["loss"] / count, (nnx.state(model, nnx.Not(nnx.Param)), sums)

        compute_grads = jax.grad(compute_loss, has_aux=True)

        def accumulate(carry: PyTree, microbatch: PyTree) -> tuple[PyTree, PyTree]:
            total_grads, rest = carry
            grads, (rest, sums) = compute_grads(state.params, rest, microbatch)
            return (jax.tree.map(jnp.add, total_grads, grads), rest), sums

        batch = inputs, targets
        if self._num_microbatches == 1:
            grads, (rest, sums) = compute_grads(state.params, state.rest, batch)
        else:
            carry = jax.tree.map(jnp.zeros_like, state.params), state.rest
            microbatches = [split_microbatches(x, self._num_microbatches) for x in batch]
            (grads, rest), sums = jax.lax.scan(accumulate, carry, microbatches)
        updates, opt_state = self._optimizer.update(grads, state.optimizer, state.params)
        metrics = {name: total.sum() / count for name, total in sums.items() if name != "count"}
        return TrainState(optax.apply_updates(state.params, updates), rest, opt_state), metrics


@jax.jit
def _all_finite(tree: PyTree) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()

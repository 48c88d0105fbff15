"""One call of a Keras layer on each shard, with its variables, masks and losses."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import keras

from flax_xla_ops import spmd
from flax_xla_ops._core.manual_axes import axis_size, varying_axes
from flax_xla_ops._layers.per_shard import get_sharded_axes, stock_statistics_are_wrong
from flax_xla_ops._layers.random_keys import fold_in_axes
from flax_xla_ops.keras._layers.dropout import Dropout
from flax_xla_ops.keras._layers.normalization import BatchNormalization
from flax_xla_ops.keras._sharding.masks import Mask, with_mask
from flax_xla_ops.keras._sharding.specs import as_lists
from flax_xla_ops.keras._sharding.state import Cell, holding
from flax_xla_ops.keras._traversal import children, family, is_from_keras
from flax_xla_ops.spmd._shards.context import ShardContext, get_shard_context


@dataclass(eq=False)
class Plan:
    """What is not an array in a call, and what the call finds out."""

    layer: Any
    variables: dict[str, Any]
    specs: dict[str, jax.P]
    inputs: Any
    options: dict[str, Any]
    outputs: Any = None
    losses: list[jax.Array] = field(default_factory=list)


@jax.tree_util.register_dataclass
@dataclass
class ShardCall:
    """The function that ``round_trip`` runs. ``spmd`` finds the cells in it, as in a module."""

    state: dict[str, Cell]
    loss: Cell
    plan: Plan = field(metadata={"static": True})

    def variable_specs(self) -> Iterator[tuple[Cell, jax.P]]:
        return ((self.state[name], spec) for name, spec in self.plan.specs.items())

    def __call__(self, arrays: list[jax.Array], masks: list[Any]) -> Any:
        """Returns each output as a pair with its mask, so that one spec joins both."""
        plan, context = self.plan, get_shard_context()
        split = get_sharded_axes()
        seeds = _borrowed_seeds(plan.layer) if split else set()
        variables, cells = list(plan.variables.values()), [self.state[n] for n in plan.variables]
        values = [
            fold_in_axes(cell.value, split) if id(variable) in seeds else cell.value
            for variable, cell in zip(variables, cells, strict=True)
        ]
        inputs = jax.tree.unflatten(plan.inputs, map(with_mask, arrays, masks))
        with holding(variables, values) as scope, _taking_parts(plan.layer, context):
            outputs = plan.layer(inputs, **plan.options)

        written = set()
        for variable, cell, before in zip(variables, cells, values, strict=True):
            if (now := scope.get_current_value(variable)) is not before:
                written.add(id(variable))
                # A shard's own seed is a hash of the shared one, so one step renews them all.
                cell.value = cell.value.at[1].add(1) if id(variable) in seeds else now
        if split:
            _check_stock(plan.layer, written, split)
        if scope.losses:
            plan.losses = scope.losses
            self.loss.value = _whole_loss(sum(map(jnp.sum, scope.losses)), context)
        plan.outputs = jax.tree.structure(outputs)
        return jax.tree.map(lambda y: (y, Mask.of(y)), as_lists(outputs))


def _borrowed_seeds(root: Any) -> set[int]:
    """The seeds that must differ by shard. Our ``Dropout`` sees to its own, by its input."""
    ours = [v for layer in family(root) if isinstance(layer, Dropout) for v in layer.variables]
    return set(map(id, root.variables)).difference(map(id, (*root.weights, *ours)))


@contextmanager
def _taking_parts(root: Any, context: ShardContext | None) -> Iterator[None]:
    """Layers are built for whole arrays, and would refuse a shard's sizes."""
    layers = [] if context is None else [x for x in family(root) if x.input_spec is not None]
    specs = [layer.input_spec for layer in layers]
    for layer in layers:
        layer.input_spec = None
    try:
        yield
    finally:
        for layer, spec in zip(layers, specs, strict=True):
            layer.input_spec = spec


def _check_stock(root: Any, written: set[int], split: tuple[str, ...]) -> None:
    layers = family(root)
    # Nobody can swap the Dropout in Keras's attention. It runs on its shard's own seed.
    built_in = (x for x in layers if is_from_keras(x) and not isinstance(x, keras.Model))
    sealed = {id(held) for layer in built_in for held in children(layer)}
    for layer in layers:
        if written.isdisjoint(map(id, layer.variables)):
            continue
        if type(layer) is keras.layers.Dropout and id(layer) not in sealed:
            name = "Dropout"
        elif _misses_statistics(layer):
            name = "BatchNormalization"
        else:
            continue
        raise ValueError(
            f"{layer.name!r} is stock Keras's {name}, which does not know that its input is one "
            f"shard of a split over {split}. Use flax_xla_ops.keras.layers.{name}."
        )


def _misses_statistics(layer: Any) -> bool:
    stock = isinstance(layer, keras.layers.BatchNormalization)
    ours = isinstance(layer, BatchNormalization)
    return stock and not ours and stock_statistics_are_wrong(layer.axis, None)


def _whole_loss(loss: Any, context: ShardContext | None) -> jax.Array:
    """Keras's losses are means over the batch."""
    if context is None or not (axes := context.ordered(context.manual & varying_axes(loss))):
        return loss
    of_batch = {
        axis
        for sharded_dim in context.sharded_dims
        if sharded_dim.dim == 0
        for axis in sharded_dim.axes
    }
    if any(sharded_dim.padding for sharded_dim in context.sharded_dims) or any(
        axis_size((a,)) > 1 for a in {*axes} - of_batch
    ):
        raise ValueError(
            f"The layer adds a loss that differs along mesh axes {axes}, and only a mean over an "
            "even batch can be joined. Split only the batch, evenly, or move the "
            "activity_regularizer or add_loss out of PerShard."
        )
    return spmd.all_reduce(loss, axes, "mean")

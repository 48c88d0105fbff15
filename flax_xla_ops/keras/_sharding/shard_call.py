"""The per-shard code of ``PerShard``: one call of a layer, with its variables, masks and losses."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.tree_util import PyTreeDef

from flax_xla_ops import spmd
from flax_xla_ops._core import compat
from flax_xla_ops._core.compat import Cell
from flax_xla_ops._core.manual_axes import axis_size, varying_axes
from flax_xla_ops._core.types import PyTree
from flax_xla_ops._layers.per_shard import get_sharded_axes, is_stock_batch_norm_wrong
from flax_xla_ops._layers.random_keys import fold_in_axes
from flax_xla_ops.keras._introspection import flatten_layers, is_builtin
from flax_xla_ops.keras._layers.dropout import Dropout
from flax_xla_ops.keras._layers.normalization import BatchNormalization
from flax_xla_ops.keras._sharding.masks import attach_mask, get_expanded_mask
from flax_xla_ops.keras._sharding.specs import tuples_to_lists
from flax_xla_ops.keras._variables import bind_variables
from flax_xla_ops.spmd._shards.context import ShardContext, get_shard_context


@dataclass(eq=False)
class CallInfo:
    """The static part of a ``ShardCall``. The call fills in the last two attributes.

    Attributes:
        layer: The layer to call.
        variables: Its variables, by unique name.
        specs: The specs of the variables that are sharded, by the same names.
        input_treedef: The structure of the layer's inputs.
        kwargs: The layer's keyword arguments.
        output_treedef: The structure of the layer's outputs.
        losses: The losses that the layer added on a shard.
    """

    layer: keras.Layer
    variables: dict[str, keras.Variable]
    specs: dict[str, jax.P]
    input_treedef: PyTreeDef
    kwargs: dict[str, Any]
    output_treedef: PyTreeDef = field(init=False, repr=False)
    losses: list[jax.Array] = field(default_factory=list)


@jax.tree_util.register_dataclass
@dataclass
class ShardCall:
    """The function for ``map_over_shards``, which handles its cells like a module's variables."""

    state: dict[str, Cell]
    loss: Cell
    info: CallInfo = field(metadata={"static": True})

    def variable_specs(self) -> Iterator[tuple[Cell, jax.P]]:
        return ((self.state[name], spec) for name, spec in self.info.specs.items())

    def __call__(self, arrays: list[jax.Array], masks: list[jax.Array | None]) -> PyTree:
        """Returns each of the layer's outputs paired with its mask, so that one spec joins both."""
        info, context = self.info, get_shard_context()
        sharded_axes = get_sharded_axes()
        seed_ids = _find_seeds_to_vary(info.layer) if sharded_axes else set()
        variables = list(info.variables.values())
        cells = [self.state[name] for name in info.variables]
        values = [
            fold_in_axes(cell.value, sharded_axes) if id(variable) in seed_ids else cell.value
            for variable, cell in zip(variables, cells, strict=True)
        ]
        inputs = jax.tree.unflatten(info.input_treedef, map(attach_mask, arrays, masks))
        with (
            bind_variables(variables, values) as (scope, losses),
            _skip_input_checks(info.layer, context),
        ):
            outputs = info.layer(inputs, **info.kwargs)

        updated_ids = set()
        for variable, cell, old in zip(variables, cells, values, strict=True):
            if (new := scope.get_current_value(variable)) is not old:
                updated_ids.add(id(variable))
                # Each shard's seed is a hash of the shared one, so advancing that renews them all.
                cell.value = compat.advance_seed(cell.value) if id(variable) in seed_ids else new
        if sharded_axes:
            _check_stock_layers(info.layer, updated_ids, sharded_axes)
        if losses:
            info.losses = losses
            total = jnp.asarray(sum(map(jnp.sum, losses)))
            self.loss.value = _average_over_shards(total, context)
        info.output_treedef = jax.tree.structure(outputs)
        return jax.tree.map(lambda y: (y, get_expanded_mask(y)), tuples_to_lists(outputs))


def _find_seeds_to_vary(root: keras.Layer) -> set[int]:
    """Returns the ids of the random seeds that each shard needs its own version of.

    Seeds are the variables that are not weights. Our ``Dropout`` varies its own, like its input.
    """
    dropouts = (layer for layer in flatten_layers(root) if isinstance(layer, Dropout))
    dropout_seeds = [variable for layer in dropouts for variable in layer.variables]
    return set(map(id, root.variables)).difference(map(id, (*root.weights, *dropout_seeds)))


@contextmanager
def _skip_input_checks(root: keras.Layer, context: ShardContext | None) -> Iterator[None]:
    """Clears each ``input_spec``, which describes full arrays and would reject a shard."""
    layers = [] if context is None else flatten_layers(root)
    input_specs = [(layer, layer.input_spec) for layer in layers if layer.input_spec is not None]
    for layer, _ in input_specs:
        layer.input_spec = None
    try:
        yield
    finally:
        for layer, input_spec in input_specs:
            layer.input_spec = input_spec


def _check_stock_layers(
    root: keras.Layer, updated_ids: set[int], sharded_axes: tuple[str, ...]
) -> None:
    """Raises if a stock layer that is wrong on shards has updated its variables."""
    layers = flatten_layers(root)
    # Users cannot replace the Dropout inside Keras's attention, so it runs on its shard's seed.
    builtins = (x for x in layers if is_builtin(x) and not isinstance(x, keras.Model))
    exempt_ids = {id(sublayer) for layer in builtins for sublayer in compat.get_sublayers(layer)}
    for layer in layers:
        if updated_ids.isdisjoint(map(id, layer.variables)):
            continue
        if type(layer) is keras.layers.Dropout and id(layer) not in exempt_ids:
            name = "Dropout"
        elif _has_wrong_statistics(layer):
            name = "BatchNormalization"
        else:
            continue
        raise ValueError(
            f"{layer.name!r} is stock Keras's {name}, which does not know that its input is one "
            f"shard of a split over {sharded_axes}. Use flax_xla_ops.keras.layers.{name}."
        )


def _has_wrong_statistics(layer: keras.Layer) -> bool:
    return (
        isinstance(layer, keras.layers.BatchNormalization)
        and not isinstance(layer, BatchNormalization)
        and is_stock_batch_norm_wrong(layer.axis, None)
    )


def _average_over_shards(loss: jax.Array, context: ShardContext | None) -> jax.Array:
    """Returns the full batch's loss, given that Keras's losses are means over the batch."""
    if context is None or not (axes := context.sort_axes(context.manual & varying_axes(loss))):
        return loss
    batch_axes = {axis for dim in context.sharded_dims if dim.dim == 0 for axis in dim.axes}
    is_padded = any(dim.padding for dim in context.sharded_dims)
    if is_padded or any(axis_size((axis,)) > 1 for axis in set(axes) - batch_axes):
        raise ValueError(
            f"The layer adds a loss that varies over mesh axes {axes}, and only a mean over an "
            "even batch can be joined. Split only the batch, evenly, or move the "
            "activity_regularizer or add_loss out of PerShard."
        )
    return spmd.all_reduce(loss, axes, "mean")

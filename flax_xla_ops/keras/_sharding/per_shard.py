"""``PerShard``."""

import json
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import keras

from flax_xla_ops._core.manual_axes import to_axis_tuple
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.specs import broadcast_specs, is_spec
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops.keras._layers.base import array, serializable
from flax_xla_ops.keras._sharding.annotations import has_unknown_size, keras_mesh, on_mesh
from flax_xla_ops.keras._sharding.masks import with_mask
from flax_xla_ops.keras._sharding.shard_call import Plan, ShardCall
from flax_xla_ops.keras._sharding.specs import as_lists, decoded, encoded
from flax_xla_ops.keras._sharding.state import Cell, assign
from flax_xla_ops.keras._traversal import family
from flax_xla_ops.spmd._shards.map_over_shards import map_over_shards

_NO_MESH = jax.sharding.AbstractMesh((), ())
_SPECS = ("in_specs", "out_specs", "param_specs")


@serializable
class PerShard(keras.Layer):
    """Splits its input, runs any layer or model on each shard, and joins the outputs.

    Weights keep their full shapes. Moving statistics, seeds, masks and added losses reach the
    caller, and each shard draws its own random numbers. The mesh is found as in ``Sharding``.

    If every output keeps the batch as its first dimension, the batch may split unevenly. The
    padding reaches no statistic, result or gradient.

    Args:
        layer: What to run on the local arrays. It takes one array, or a list or dict of them.
        in_specs: One spec for all inputs, or a list or dict like theirs.
        out_specs: The same for the outputs.
        param_specs: Splits the weights, which are otherwise replicated: one spec for all, or a
            dict whose keys are regular expressions for a weight's ``path``, as in ``LayoutMap``.
        batch_axes: The mesh axes that ``BatchNormalization`` takes statistics over. The default is
            all that split its input, but for its features.

    Raises:
        ValueError: When called, if a stock ``BatchNormalization`` or ``Dropout`` would be wrong.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> norm = layers.BatchNormalization(momentum=0.0)
        >>> layer = layers.PerShard(norm, jax.P("data"), jax.P("data"))
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     y = layer(jnp.arange(5.0)[:, None], training=True)
        >>> print(y.shape, norm.moving_mean.numpy())
        (5, 1) [2.]
    """

    def __init__(
        self,
        layer: Any,
        in_specs: Any,
        out_specs: Any,
        *,
        param_specs: jax.P | Mapping[str, jax.P] | None = None,
        batch_axes: AxisNames | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(layer, keras.Layer):
            raise TypeError(f"layer is {layer!r}. Pass a Keras layer, such as Lambda(function).")
        # The inner layers cast for themselves, so inputs and weights must reach them as they are.
        super().__init__(**{"autocast": False, "dtype": layer.variable_dtype, **kwargs})
        self.layer = layer
        self.batch_axes = None if batch_axes is None else to_axis_tuple(batch_axes)
        self.supports_masking = True
        # As text, because Keras turns the lists and dicts of a layer into types of its own.
        given = zip(_SPECS, (in_specs, out_specs, param_specs), strict=True)
        self._specs = json.dumps({name: encoded(name, specs) for name, specs in given})

    def build(self, input_shape: Any) -> None:
        if not self.layer.built:
            with jax.sharding.use_abstract_mesh(_NO_MESH):  # so that collectives do nothing
                self.layer(keras.tree.map_shape_structure(keras.KerasTensor, input_shape))

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if has_unknown_size(inputs):
            with jax.sharding.use_abstract_mesh(_NO_MESH):
                return self.layer(inputs)
        in_specs, out_specs, param_specs = decoded(list(json.loads(self._specs).values()))
        arrays, structure = jax.tree.flatten(inputs)
        masks = [None] * len(arrays) if mask is None else keras.tree.flatten(mask)
        specs = _input_specs(in_specs, inputs)
        mask_specs = [
            None if m is None else jax.P(*tuple(spec)[: m.ndim])
            for m, spec in zip(masks, specs, strict=True)
        ]

        variables = _by_name(self.layer.variables)
        state = {name: Cell(array(v).astype(v.dtype)) for name, v in variables.items()}
        before = {name: cell.value for name, cell in state.items()}
        weight_specs = _own_specs(self.layer, variables)
        weight_specs |= _given_specs(param_specs, variables, self.layer.weights)
        options = {} if training is None else {"training": training}
        plan = Plan(self.layer, variables, weight_specs, structure, options)
        run = ShardCall(state, Cell(jnp.zeros(())), plan)
        operands = jax.tree.map(on_mesh, (arrays, masks))
        pairs = map_over_shards(
            run, operands, (specs, mask_specs), out_specs, batch_axes=self.batch_axes
        )

        for name, variable in variables.items():
            if state[name].value is not before[name]:
                assign(variable, state[name].value)
        if plan.losses:
            # Keras knows a layer's losses by their ids, which must not pass to new objects.
            self._inner_losses = plan.losses
            self.add_loss(run.loss.value)
        found = jax.tree.leaves(pairs, lambda node: isinstance(node, tuple))
        return jax.tree.unflatten(plan.outputs, [with_mask(y, m and m.value) for y, m in found])

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """``call`` has put the inner layer's masks on the outputs."""

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        """An unknown size cannot be split, so this tries two that every mesh axis divides."""
        mesh = resolve_mesh()
        devices = max(1, (keras_mesh() or mesh if mesh.empty else mesh).size)

        def outputs_for(unknown: int) -> Any:
            def known(x: Any) -> Any:
                return keras.KerasTensor([unknown if n is None else n for n in x.shape], x.dtype)

            return keras.Operation.compute_output_spec(
                self, keras.tree.map_structure(known, inputs)
            )

        def merged(a: Any, b: Any) -> Any:
            sizes = zip(a.shape, b.shape, strict=True)
            return keras.KerasTensor([n if n == m else None for n, m in sizes], a.dtype)

        try:
            return keras.tree.map_structure(merged, *(outputs_for(n * devices) for n in (32, 64)))
        except ValueError:  # the layer may take only one size, as a buffer does
            return keras.Operation.compute_output_spec(self, inputs)

    def get_config(self) -> dict[str, Any]:
        layer = keras.saving.serialize_keras_object(self.layer)
        own = {"layer": layer, "batch_axes": self.batch_axes, **json.loads(self._specs)}
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PerShard":
        layer = config["layer"]
        if isinstance(layer, dict):
            layer = keras.saving.deserialize_keras_object(layer)
        specs = {name: decoded(config[name]) for name in _SPECS}
        return super().from_config(config | specs | {"layer": layer})


def _input_specs(in_specs: Any, inputs: Any) -> list[jax.P]:
    if isinstance(in_specs, list) and len(in_specs) == 1:
        in_specs = in_specs[0]
    return broadcast_specs("in_specs", in_specs, as_lists(inputs), lambda _: False)


def _by_name(variables: list[Any]) -> dict[str, Any]:
    """Keyed by path, for error messages. Paths need not be unique."""
    named: dict[str, Any] = {}
    for variable in variables:
        taken = variable.path in named
        named[f"{variable.path} ({len(named)})" if taken else variable.path] = variable
    return named


def _own_specs(root: Any, variables: dict[str, Any]) -> dict[str, jax.P]:
    """The layouts that layers ask for themselves."""
    asking = (layer for layer in family(root) if hasattr(layer, "variable_specs"))
    specs = {id(variable): spec for layer in asking for variable, spec in layer.variable_specs()}
    return {name: specs[id(v)] for name, v in variables.items() if id(v) in specs}


def _given_specs(given: Any, variables: dict[str, Any], weights: list[Any]) -> dict[str, jax.P]:
    known = set(map(id, weights))
    paths = {name: v.path for name, v in variables.items() if id(v) in known}
    if is_spec(given):
        return {} if given is None else dict.fromkeys(paths, given)
    specs: dict[str, jax.P] = {}
    for pattern, spec in given.items():
        names = [name for name, path in paths.items() if re.search(pattern, path)]
        if not names:
            raise ValueError(
                f"param_specs names {pattern!r}, which matches no weight. "
                f"The layer has {list(paths.values())}."
            )
        if twice := [name for name in names if specs.get(name, spec) != spec]:
            raise ValueError(f"param_specs gives {twice} two specs. Let one key match each weight.")
        specs |= dict.fromkeys(names, spec)
    return specs

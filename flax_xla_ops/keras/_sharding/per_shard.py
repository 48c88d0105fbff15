"""``PerShard``, which runs a layer on each shard of its input."""

import json
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import keras

from flax_xla_ops._core import compat
from flax_xla_ops._core.compat import Cell
from flax_xla_ops._core.manual_axes import to_axis_tuple
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.specs import broadcast_specs
from flax_xla_ops._core.types import AxisNames, PyTree
from flax_xla_ops.keras._introspection import flatten_layers
from flax_xla_ops.keras._registry import register_serializable
from flax_xla_ops.keras._sharding.masks import attach_mask
from flax_xla_ops.keras._sharding.mesh import get_keras_mesh, put_on_keras_mesh
from flax_xla_ops.keras._sharding.shard_call import CallInfo, ShardCall
from flax_xla_ops.keras._sharding.specs import deserialize_specs, serialize_specs, tuples_to_lists
from flax_xla_ops.keras._variables import assign_variable, read_variable
from flax_xla_ops.spmd._shards.map_over_shards import map_over_shards

_EMPTY_MESH = jax.sharding.AbstractMesh((), ())
_SPEC_NAMES = ("in_specs", "out_specs", "param_specs")


@register_serializable
class PerShard(keras.Layer):
    """Splits its input, runs any layer or model on each shard, and joins the outputs.

    Weights keep their full shapes. Moving statistics, seeds, masks and added losses reach the
    caller, and each shard draws its own random numbers. The mesh is found as in ``Sharding``.

    If every output keeps the batch as its first dimension, the batch may split unevenly. The
    padding affects no statistic, result or gradient.

    Args:
        layer: The layer to run on the local arrays. It takes one array, or a list or dict of them.
        in_specs: One spec for all inputs, or a list or dict of specs with their structure.
        out_specs: The same for the outputs.
        param_specs: How to shard the weights, which are otherwise replicated: one spec for all, or
            a dict whose keys are regular expressions for a weight's ``path``, as in ``LayoutMap``.
        batch_axes: The mesh axes that ``BatchNormalization`` takes statistics over. The default is
            all that split its input, except along the features.
        **kwargs: As in ``keras.Layer``.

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
        layer: keras.Layer,
        in_specs: PyTree,
        out_specs: PyTree,
        *,
        param_specs: jax.P | Mapping[str, jax.P] | None = None,
        batch_axes: AxisNames | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(layer, keras.Layer):
            raise TypeError(f"layer is {layer!r}. Pass a Keras layer, such as Lambda(function).")
        # The inner layers do their own casting, so inputs and weights must reach them uncast.
        super().__init__(**{"autocast": False, "dtype": layer.variable_dtype, **kwargs})
        self.layer = layer
        self.batch_axes = None if batch_axes is None else to_axis_tuple(batch_axes)
        self.supports_masking = True
        # Kept as a string, because Keras wraps a layer's lists and dicts in its own tracking types.
        specs = zip(_SPEC_NAMES, (in_specs, out_specs, param_specs), strict=True)
        self._specs_json = json.dumps({name: serialize_specs(name, tree) for name, tree in specs})

    def build(self, input_shape: PyTree) -> None:
        """Builds the inner layer for the full, unsharded ``input_shape``."""
        if not self.layer.built:
            with jax.sharding.use_abstract_mesh(_EMPTY_MESH):  # so that collectives do nothing
                self.layer(keras.tree.map_shape_structure(keras.KerasTensor, input_shape))

    def call(self, inputs: PyTree, training: bool | None = None, mask: PyTree = None) -> PyTree:
        """Runs the inner layer on each shard.

        Args:
            inputs: A full array, or a list or dict of them.
            training: Passed to the inner layer.
            mask: The Keras mask of each input, which is split along with it.

        Returns:
            The inner layer's outputs as full arrays, with their masks attached.
        """
        if compat.is_inferring_shapes(inputs):
            with jax.sharding.use_abstract_mesh(_EMPTY_MESH):
                return self.layer(inputs)
        specs = deserialize_specs(json.loads(self._specs_json))
        arrays, input_treedef = jax.tree.flatten(inputs)
        masks = [None] * len(arrays) if mask is None else keras.tree.flatten(mask)
        array_specs = _flatten_in_specs(specs["in_specs"], inputs)
        mask_specs = [
            None if m is None else jax.P(*tuple(spec)[: m.ndim])
            for m, spec in zip(masks, array_specs, strict=True)
        ]

        variables = _name_variables(self.layer.variables)
        old_values = {name: read_variable(v).astype(v.dtype) for name, v in variables.items()}
        state = {name: Cell(value) for name, value in old_values.items()}
        variable_specs = _collect_variable_specs(self.layer, variables)
        variable_specs |= _match_param_specs(specs["param_specs"], variables, self.layer.weights)
        kwargs = {} if training is None else {"training": training}
        info = CallInfo(self.layer, variables, variable_specs, input_treedef, kwargs)
        shard_call = ShardCall(state, Cell(jnp.zeros(())), info)
        results = map_over_shards(
            shard_call,
            jax.tree.map(put_on_keras_mesh, (arrays, masks)),
            (array_specs, mask_specs),
            specs["out_specs"],
            batch_axes=self.batch_axes,
        )

        for name, variable in variables.items():
            if state[name].value is not old_values[name]:
                assign_variable(variable, state[name].value)
        if info.losses:
            # Keras identifies losses by id(), so they must stay alive or their ids could be reused
            # (test_keras_tracks_losses_by_id).
            self._inner_losses = info.losses
            self.add_loss(shard_call.loss.value)
        pairs = jax.tree.leaves(results, lambda node: isinstance(node, tuple))
        outputs = [y if m is None else attach_mask(y, m.squeeze()) for y, m in pairs]
        return jax.tree.unflatten(info.output_treedef, outputs)

    def compute_mask(self, inputs: PyTree, previous_mask: PyTree) -> None:
        """Returns None, because ``call`` attaches the inner layer's masks to the outputs."""

    def compute_output_spec(
        self, inputs: PyTree, training: bool | None = None, mask: PyTree = None
    ) -> PyTree:
        """Returns the symbolic outputs for symbolic ``inputs``.

        An unknown size cannot be split, so this traces with two sizes that every mesh axis divides.
        An output dimension is unknown if the two traces disagree on it.
        """
        jax_mesh, keras_mesh = resolve_mesh(), get_keras_mesh()
        mesh = keras_mesh if jax_mesh.empty and keras_mesh is not None else jax_mesh
        device_count = max(1, mesh.size)

        def trace_with_size(size: int) -> PyTree:
            def fill_shape(x: keras.KerasTensor) -> keras.KerasTensor:
                return keras.KerasTensor([size if n is None else n for n in x.shape], x.dtype)

            static_inputs = keras.tree.map_structure(fill_shape, inputs)
            return compat.trace_output_spec(self, static_inputs)

        def merge_shapes(a: keras.KerasTensor, b: keras.KerasTensor) -> keras.KerasTensor:
            sizes = zip(a.shape, b.shape, strict=True)
            return keras.KerasTensor([n if n == m else None for n, m in sizes], a.dtype)

        try:
            traces = [trace_with_size(rows * device_count) for rows in (32, 64)]
            return keras.tree.map_structure(merge_shapes, *traces)
        except ValueError:  # the layer may accept only one size, as DynamicUpdateSlice does
            return compat.trace_output_spec(self, inputs)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, with the inner layer and the specs as JSON."""
        layer = keras.saving.serialize_keras_object(self.layer)
        config = {"layer": layer, "batch_axes": self.batch_axes, **json.loads(self._specs_json)}
        return super().get_config() | config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PerShard":
        """Returns the layer that a ``config`` from ``get_config`` describes."""
        layer = config["layer"]
        if isinstance(layer, dict):
            layer = keras.saving.deserialize_keras_object(layer)
        specs = {name: deserialize_specs(config[name]) for name in _SPEC_NAMES}
        return super().from_config(config | specs | {"layer": layer})


def _flatten_in_specs(in_specs: PyTree, inputs: PyTree) -> list[jax.P]:
    """Returns one spec for each array in ``inputs``."""
    if isinstance(in_specs, list) and len(in_specs) == 1:
        in_specs = in_specs[0]
    return broadcast_specs("in_specs", in_specs, tuples_to_lists(inputs), lambda _: False)


def _name_variables(variables: list[keras.Variable]) -> dict[str, keras.Variable]:
    """Keys the variables by path, for error messages. A repeated path gets a number."""
    named: dict[str, keras.Variable] = {}
    for variable in variables:
        is_repeat = variable.path in named
        named[f"{variable.path} ({len(named)})" if is_repeat else variable.path] = variable
    return named


def _collect_variable_specs(
    root: keras.Layer, variables: dict[str, keras.Variable]
) -> dict[str, jax.P]:
    """Returns the specs that layers declare in their ``variable_specs``, by variable name."""
    layers = (layer for layer in flatten_layers(root) if hasattr(layer, "variable_specs"))
    specs = {id(variable): spec for layer in layers for variable, spec in layer.variable_specs()}
    return {name: specs[id(v)] for name, v in variables.items() if id(v) in specs}


def _match_param_specs(
    param_specs: PyTree, variables: dict[str, keras.Variable], weights: list[keras.Variable]
) -> dict[str, jax.P]:
    """Returns the specs that ``param_specs`` gives to ``weights``, by variable name."""
    weight_ids = set(map(id, weights))
    paths = {name: v.path for name, v in variables.items() if id(v) in weight_ids}
    if param_specs is None:
        return {}
    if isinstance(param_specs, jax.P):
        return dict.fromkeys(paths, param_specs)
    specs: dict[str, jax.P] = {}
    for pattern, spec in param_specs.items():
        names = [name for name, path in paths.items() if re.search(pattern, path)]
        if not names:
            raise ValueError(
                f"param_specs names {pattern!r}, which matches no weight. "
                f"The layer has {list(paths.values())}."
            )
        if conflicts := [name for name in names if specs.get(name, spec) != spec]:
            raise ValueError(
                f"param_specs gives {conflicts} two specs. Let one key match each weight."
            )
        specs |= dict.fromkeys(names, spec)
    return specs

"""``PerShard``, which runs any module on each shard of its inputs."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import UnionType
from typing import Any

import jax
from flax import nnx

from flax_xla_ops._core import compat
from flax_xla_ops._core.types import AxisNames, PyTree
from flax_xla_ops._layers.per_shard import (
    Path,
    expand_param_specs,
    get_sharded_axes,
    is_stock_batch_norm_wrong,
    make_stock_layer_error,
)
from flax_xla_ops._layers.random_keys import fold_in_axes
from flax_xla_ops.nnx._attention import MultiHeadAttention
from flax_xla_ops.nnx._dropout import Dropout
from flax_xla_ops.nnx._normalization import BatchNorm
from flax_xla_ops.nnx._sharding import Specs, to_name_tuple
from flax_xla_ops.spmd._shards.map_over_shards import map_over_shards


class PerShard(nnx.Module):
    """Shards its inputs, runs a module on each shard, and joins the outputs.

    Parameters keep their full shapes. Statistics and RNG streams are updated as on one device,
    and each shard draws its own random numbers.

    If every output keeps the batch as its first dimension, the batch may split unevenly. The
    padding affects no statistic, result or gradient.

    Args:
        module: The module or function to run on the local arrays.
        in_specs: One spec for all positional arguments, or one for each. Keywords are replicated.
        out_specs: One spec for all outputs, or a pytree prefix of them.
        param_specs: Shards the module's variables, which are otherwise replicated. It is one spec
            for all parameters, or specs by attribute name in dictionaries or an ``nnx.State``.
        batch_axes: The mesh axes that ``BatchNorm`` takes statistics over. The default is all that
            split its input, except those that split its features.
        axis_names: The mesh axes that become manual. The default is all.

    Examples:
        >>> norm = nnx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
        >>> layer = nnx.PerShard(norm, jax.P("data"), jax.P("data"))
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     y = nnx.jit(nnx.PerShard.__call__)(layer, jnp.arange(5.0)[:, None])
        >>> print(y.shape, norm.mean[...])
        (5, 1) [2.]
    """

    def __init__(
        self,
        module: Callable[..., Any],
        in_specs: PyTree,
        out_specs: PyTree,
        *,
        param_specs: PyTree = None,
        batch_axes: AxisNames | None = None,
        axis_names: Collection[str] | None = None,
    ) -> None:
        self.module = module
        self.in_specs = Specs.from_tree("in_specs", in_specs)
        self.out_specs = Specs.from_tree("out_specs", out_specs)
        self.param_specs = nnx.static(tuple(_resolve_param_specs(module, param_specs)))
        self.batch_axes = to_name_tuple(batch_axes)
        self.axis_names = to_name_tuple(axis_names)

    def __call__(self, *args: Any, **kwargs: Any) -> PyTree:
        """Returns ``module(*args, **kwargs)``, computed shard by shard, as full arrays.

        Raises:
            ValueError: If a stock ``BatchNorm`` or ``Dropout`` would be wrong on a shard.
        """
        return map_over_shards(
            jax.tree_util.Partial(PerShard._run_on_shard, self, kwargs),
            args,
            self.in_specs.tree,
            self.out_specs.tree,
            axis_names=self.axis_names,
            batch_axes=self.batch_axes,
        )

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """Yields each variable that ``param_specs`` shards, with its spec."""
        variables = dict(_find_nodes(self.module, nnx.Variable))
        return ((variables[path], spec) for path, spec in self.param_specs)

    def _run_on_shard(self, kwargs: dict[str, Any], *args: Any) -> PyTree:
        if not (axes := get_sharded_axes()):
            return self.module(*args, **kwargs)
        stock_layers = [
            (path, layer, _get_training_state(layer))
            for path, layer in _find_nodes(self.module, nnx.BatchNorm | nnx.Dropout)
            if not isinstance(layer, BatchNorm | Dropout)
        ]
        with _use_per_shard_keys([self.module, args, kwargs], axes):
            result = self.module(*args, **kwargs)
        for path, layer, old_state in stock_layers:
            if _is_wrong_on_shard(layer, has_trained=_get_training_state(layer) is not old_state):
                name = "BatchNorm" if isinstance(layer, nnx.BatchNorm) else "Dropout"
                raise make_stock_layer_error(("module", *path), name, "nnx")
        return result


def _find_nodes(root: object, cls: type | UnionType) -> list[tuple[Path, Any]]:
    """Returns each instance of ``cls`` under ``root``, which may be a function, with its path."""
    return [(path[1:], node) for path, node in nnx.iter_graph([root]) if isinstance(node, cls)]


def _resolve_param_specs(module: object, specs: PyTree) -> Iterator[tuple[Path, jax.P]]:
    """Yields the path and spec of each variable that ``specs`` covers, except for RNG state."""
    if isinstance(specs, nnx.State):
        specs = nnx.to_pure_dict(specs)
    variables = dict(_find_nodes(module, nnx.Variable))
    for path, spec in expand_param_specs(specs, variables):
        if not isinstance(variables[path], nnx.RngState):
            yield path, spec


@contextmanager
def _use_per_shard_keys(root: object, axes: tuple[str, ...]) -> Iterator[None]:
    """Makes the RNG streams under ``root`` vary over ``axes`` for the duration of the block.

    The streams of our dropout and attention layers are left alone, since those layers derive their
    keys from what their input varies over.
    """
    skipped = {id(layer.rngs) for _, layer in _find_nodes(root, Dropout | MultiHeadAttention)}
    streams = [stream for _, stream in _find_nodes(root, nnx.RngStream)]
    variables = [compat.get_stream_key(stream) for stream in streams if id(stream) not in skipped]
    shared_keys = [compat.get_raw_value(variable) for variable in variables]
    local_keys = [fold_in_axes(key, axes) for key in shared_keys]
    for variable, local_key in zip(variables, local_keys, strict=True):
        compat.set_raw_value(variable, local_key)
    yield
    for variable, shared_key, local_key in zip(variables, shared_keys, local_keys, strict=True):
        if compat.get_raw_value(variable) is local_key:  # otherwise the module has reseeded it
            compat.set_raw_value(variable, shared_key)


def _get_training_state(layer: nnx.BatchNorm | nnx.Dropout) -> jax.Array | None:
    """Returns an array that the layer replaces whenever it runs in training mode."""
    if isinstance(layer, nnx.BatchNorm):
        return compat.get_raw_value(layer.mean)
    return None if layer.rngs is None else compat.get_stream_count(layer.rngs)


def _is_wrong_on_shard(layer: nnx.BatchNorm | nnx.Dropout, *, has_trained: bool) -> bool:
    if isinstance(layer, nnx.BatchNorm):
        return has_trained and is_stock_batch_norm_wrong(layer.axis, layer.axis_name)
    # A Dropout with no stream of its own leaves no trace of running, so go by its settings.
    return has_trained or (layer.rngs is None and not layer.deterministic and 0 < layer.rate < 1)

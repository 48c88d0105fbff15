"""``PerShard``."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from flax import nnx

from flax_xla_ops._core.types import AxisNames
from flax_xla_ops._layers import per_shard as checks
from flax_xla_ops._layers.per_shard import Path
from flax_xla_ops._layers.random_keys import fold_in_axes
from flax_xla_ops.nnx._attention import MultiHeadAttention
from flax_xla_ops.nnx._dropout import Dropout
from flax_xla_ops.nnx._normalization import BatchNorm
from flax_xla_ops.nnx._sharding import Specs, hashable_names
from flax_xla_ops.spmd._shards.map_over_shards import map_over_shards


class PerShard(nnx.Module):
    """Splits its inputs, runs any module on each shard, and joins the outputs.

    Parameters keep their full shapes. Statistics and random streams are updated as on one device,
    and each shard draws its own random numbers.

    If every output keeps the batch as its first dimension, the batch may split unevenly. The
    padding reaches no statistic, result or gradient.

    Args:
        module: What to run on the local arrays.
        in_specs: One spec for all positional arguments, or one for each. Keywords are replicated.
        out_specs: One spec for all outputs, or a pytree prefix of them.
        param_specs: Splits the module's variables, which are otherwise replicated: one spec for
            all parameters, or specs in dictionaries or an ``nnx.State``, by attribute name.
        batch_axes: The mesh axes that ``BatchNorm`` takes statistics over. The default is all
            that split its input, but for its features.
        axis_names: The mesh axes that become manual. The default is all.

    Raises:
        ValueError: When called, if a stock ``BatchNorm`` or ``Dropout`` would be wrong.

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
        in_specs: Any,
        out_specs: Any,
        *,
        param_specs: Any = None,
        batch_axes: AxisNames | None = None,
        axis_names: Collection[str] | None = None,
    ) -> None:
        self.module = module
        self.in_specs = Specs.of("in_specs", in_specs)
        self.out_specs = Specs.of("out_specs", out_specs)
        self.param_specs = nnx.static(tuple(_by_path(module, param_specs)))
        self.batch_axes, self.axis_names = hashable_names(batch_axes), hashable_names(axis_names)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return map_over_shards(
            jax.tree_util.Partial(PerShard._on_one_shard, self, kwargs),
            args,
            self.in_specs.tree,
            self.out_specs.tree,
            axis_names=self.axis_names,
            batch_axes=self.batch_axes,
        )

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """How ``per_shard`` lays out the variables."""
        variables = dict(_found(self.module, nnx.Variable))
        return ((variables[path], spec) for path, spec in self.param_specs)

    def _on_one_shard(self, kwargs: dict[str, Any], *args: Any) -> Any:
        if not (split := checks.get_sharded_axes()):
            return self.module(*args, **kwargs)
        stock = [
            (path, layer, _written(layer))
            for path, layer in _found(self.module, nnx.BatchNorm | nnx.Dropout)
            if not isinstance(layer, BatchNorm | Dropout)
        ]
        with _streams_differing([self.module, args, kwargs], split):
            result = self.module(*args, **kwargs)
        for path, layer, before in stock:
            if _is_wrong(layer, _written(layer) is not before):
                name = "BatchNorm" if isinstance(layer, nnx.BatchNorm) else "Dropout"
                raise checks.stock_layer_error(("module", *path), name, "nnx")
        return result


def _found(root: Any, kind: Any) -> list[tuple[Path, Any]]:
    return [(path[1:], node) for path, node in nnx.iter_graph([root]) if isinstance(node, kind)]


def _by_path(module: Any, specs: Any) -> Iterator[tuple[Path, jax.P]]:
    if isinstance(specs, nnx.State):
        specs = nnx.to_pure_dict(specs)
    found = _found(module, nnx.Variable)
    streams = {path for path, variable in found if isinstance(variable, nnx.RngState)}
    spread = checks.expand_param_specs(specs, [path for path, _ in found])
    return ((path, spec) for path, spec in spread if path not in streams)


@contextmanager
def _streams_differing(root: Any, axes: tuple[str, ...]) -> Iterator[None]:
    """Gives each shard its own keys. Our layers see to their own, by their input."""
    ours = {id(layer.rngs) for _, layer in _found(root, Dropout | MultiHeadAttention)}
    keys = [stream.key for _, stream in _found(root, nnx.RngStream) if id(stream) not in ours]
    shared = [key.get_raw_value() for key in keys]
    own = [fold_in_axes(value, axes) for value in shared]
    for key, value in zip(keys, own, strict=True):
        key.set_raw_value(value)
    yield
    for key, before, during in zip(keys, shared, own, strict=True):
        if key.get_raw_value() is during:
            key.set_raw_value(before)


def _written(layer: nnx.BatchNorm | nnx.Dropout) -> Any:
    """What the layer replaces when it runs in training."""
    if isinstance(layer, nnx.BatchNorm):
        return layer.mean.get_raw_value()
    return None if layer.rngs is None else layer.rngs.count.get_raw_value()


def _is_wrong(layer: Any, trained: bool) -> bool:
    if isinstance(layer, nnx.Dropout):
        return trained or (layer.rngs is None and not layer.deterministic and 0 < layer.rate < 1)
    return trained and checks.stock_statistics_are_wrong(layer.axis, layer.axis_name)

"""``PerShard``."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
from flax import nnx

from flax_xla_ops._core.region import AxisNames, Region, as_names, current_region, ways
from flax_xla_ops.nnx._dropout import Dropout
from flax_xla_ops.nnx._normalization import BatchNorm
from flax_xla_ops.nnx._sharding import Specs, hashable_names
from flax_xla_ops.spmd.randomness import key_for
from flax_xla_ops.spmd.round_trips import round_trip
from flax_xla_ops.spmd.specs import check_is_spec

Path = tuple[Any, ...]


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

    Example:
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
        return round_trip(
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
        region, reachable = current_region(), [self.module, args, kwargs]
        split = () if region is None else _split_axes(region)
        if region is None or not split:
            return self.module(*args, **kwargs)
        stock = [
            (path, layer, _written(layer))
            for path, layer in _found(self.module, nnx.BatchNorm | nnx.Dropout)
            if not isinstance(layer, BatchNorm | Dropout)
        ]
        with _streams_differing(reachable, split):
            result = self.module(*args, **kwargs)
        for path, layer, before in stock:
            if _is_wrong(layer, _written(layer) is not before, region, split):
                name = "BatchNorm" if isinstance(layer, nnx.BatchNorm) else "Dropout"
                raise ValueError(
                    f"{'.'.join(map(str, ('module', *path)))} is stock Flax's {name}, which does "
                    f"not know that its input is one shard of a split over {split}. "
                    f"Use flax_xla_ops.nnx.{name}."
                )
        return result


def _found(root: Any, kind: Any) -> list[tuple[Path, Any]]:
    return [(path[1:], node) for path, node in nnx.iter_graph([root]) if isinstance(node, kind)]


def _by_path(module: Any, specs: Any) -> Iterator[tuple[Path, jax.P]]:
    variables = _found(module, nnx.Variable)
    for prefix, spec in _flattened(specs, ()):
        # A spec for a whole module is for its arrays, not its random streams.
        below = [
            path
            for path, variable in variables
            if path == prefix
            or (path[: len(prefix)] == prefix and not isinstance(variable, nnx.RngState))
        ]
        if prefix and not below:
            raise ValueError(
                f"param_specs names {prefix}, where the module has no variable. "
                f"It has {[path for path, _ in variables]}."
            )
        yield from ((path, spec) for path in below)


def _flattened(specs: Any, prefix: Path) -> Iterator[tuple[Path, jax.P]]:
    if isinstance(specs, nnx.Variable):
        specs = specs.get_raw_value()
    if isinstance(specs, Mapping):
        for key, inner in specs.items():
            yield from _flattened(inner, (*prefix, *as_names(key)))
    elif specs is not None:
        check_is_spec("param_specs", specs)
        yield prefix, specs


def _split_axes(region: Region) -> tuple[str, ...]:
    axes = region.ordered({axis for cut in region.cuts for axis in cut.axes})
    return tuple(axis for axis in axes if ways((axis,)) > 1)


@contextmanager
def _streams_differing(root: Any, axes: tuple[str, ...]) -> Iterator[None]:
    """Gives each shard its own keys. Our ``Dropout`` sees to its own, by its input."""
    ours = {id(layer.rngs) for _, layer in _found(root, Dropout)}
    keys = [stream.key for _, stream in _found(root, nnx.RngStream) if id(stream) not in ours]
    shared = [key.get_raw_value() for key in keys]
    own = [key_for(value, axes) for value in shared]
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


def _is_wrong(layer: Any, trained: bool, region: Region, split: tuple[str, ...]) -> bool:
    if isinstance(layer, nnx.Dropout):
        return trained or (layer.rngs is None and not layer.deterministic and 0 < layer.rate < 1)
    batch = region.batch_axes
    if batch is None:
        cuts = (cut for cut in region.cuts if cut.dim != layer.axis % cut.rank)
        batch = tuple(axis for cut in cuts for axis in cut.axes)
    missed = set(batch).intersection(split).difference(as_names(layer.axis_name))
    return trained and (bool(missed) or any(cut.padding for cut in region.cuts))

"""What ``PerShard`` checks: its parameters' specs, and that no stock layer is wrong in it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax

from flax_xla_ops._core.manual_axes import axis_size, to_axis_tuple
from flax_xla_ops._core.specs import check_is_spec
from flax_xla_ops.spmd._shards.context import get_shard_context

Path = tuple[Any, ...]


def expand_param_specs(specs: Any, paths: Collection[Path]) -> Iterator[tuple[Path, jax.P]]:
    """Spreads specs in nested mappings over the ``paths`` below them."""
    for prefix, spec in _flattened(specs, ()):
        below = [path for path in paths if path[: len(prefix)] == prefix]
        if prefix and not below:
            raise ValueError(
                f"param_specs names {prefix}, where the module has no variable. "
                f"It has {list(paths)}."
            )
        yield from ((path, spec) for path in below)


def _flattened(specs: Any, prefix: Path) -> Iterator[tuple[Path, jax.P]]:
    if isinstance(specs, Mapping):
        for key, inner in specs.items():
            yield from _flattened(inner, (*prefix, *to_axis_tuple(key)))
    elif specs is not None:
        check_is_spec("param_specs", specs)
        yield prefix, specs


def get_sharded_axes() -> tuple[str, ...]:
    """The axes of several devices that split the inputs of this per-shard code."""
    if (context := get_shard_context()) is None or context.mesh.empty:
        return ()
    axes = context.ordered(
        {axis for sharded_dim in context.sharded_dims for axis in sharded_dim.axes}
    )
    return tuple(axis for axis in axes if axis_size((axis,)) > 1)


def stock_statistics_are_wrong(axis: int, axis_name: Any) -> bool:
    """Whether a stock ``BatchNorm`` with these options would miss some rows, or count padding."""
    if (context := get_shard_context()) is None:
        return False
    batch = context.batch_axes
    if batch is None:
        sharded_dims = (
            sharded_dim
            for sharded_dim in context.sharded_dims
            if sharded_dim.dim != axis % sharded_dim.rank
        )
        batch = tuple(name for sharded_dim in sharded_dims for name in sharded_dim.axes)
    missed = set(batch).intersection(get_sharded_axes()).difference(to_axis_tuple(axis_name))
    return bool(missed) or any(sharded_dim.padding for sharded_dim in context.sharded_dims)


def stock_layer_error(path: Path, name: str, framework: str) -> ValueError:
    return ValueError(
        f"{'.'.join(map(str, path))} is stock Flax's {name}, which does not know that its input is "
        f"one shard of a split over {get_sharded_axes()}. Use flax_xla_ops.{framework}.{name}."
    )

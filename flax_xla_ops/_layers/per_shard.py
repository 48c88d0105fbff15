"""Logic of the ``PerShard`` layers: reading ``param_specs``, and rejecting unsafe stock layers."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from flax_xla_ops._core.manual_axes import axis_size, to_axis_tuple
from flax_xla_ops._core.specs import check_is_spec
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.spmd._shards.context import get_shard_context

Path: TypeAlias = tuple[Any, ...]
"""The attribute names and indices that lead from a module to a submodule or a variable."""


def expand_param_specs(specs: PyTree, paths: Collection[Path]) -> Iterator[tuple[Path, jax.P]]:
    """Yields each of ``paths`` that has a spec, given nested mappings that are a prefix of them."""
    for prefix, spec in _flatten_specs(specs, ()):
        matches = [path for path in paths if path[: len(prefix)] == prefix]
        if prefix and not matches:
            raise ValueError(
                f"param_specs names {prefix}, where the module has no variable. "
                f"It has {list(paths)}."
            )
        yield from ((path, spec) for path in matches)


def _flatten_specs(specs: PyTree, prefix: Path) -> Iterator[tuple[Path, jax.P]]:
    if isinstance(specs, Mapping):
        for key, child in specs.items():
            yield from _flatten_specs(child, (*prefix, *to_axis_tuple(key)))  # a key may be a path
    elif specs is not None:
        check_is_spec("param_specs", specs)
        yield prefix, specs


def get_sharded_axes() -> tuple[str, ...]:
    """Returns the mesh axes larger than 1 that split the inputs of the current per-shard code."""
    if (context := get_shard_context()) is None or context.mesh.empty:
        return ()
    axes = context.sort_axes({axis for d in context.sharded_dims for axis in d.axes})
    return tuple(axis for axis in axes if axis_size((axis,)) > 1)


def is_stock_batch_norm_wrong(axis: int | Sequence[int], axis_name: Hashable | None) -> bool:
    """Returns whether a stock ``BatchNorm`` with these options would miss rows or count padding."""
    if (context := get_shard_context()) is None:
        return False
    batch_axes = context.batch_axes
    if batch_axes is None:
        batch_dims = [d for d in context.sharded_dims if d.dim not in np.ravel(axis) % d.rank]
        batch_axes = tuple(name for d in batch_dims for name in d.axes)
    missed = set(batch_axes).intersection(get_sharded_axes()).difference(to_axis_tuple(axis_name))
    return bool(missed) or any(d.padding for d in context.sharded_dims)


def make_stock_layer_error(path: Path, class_name: str, framework: str) -> ValueError:
    """Returns the error for a stock layer at ``path`` that would be wrong on one shard."""
    return ValueError(
        f"{'.'.join(map(str, path))} is stock Flax's {class_name}, which does not know that its "
        f"input is one shard of a split over {get_sharded_axes()}. "
        f"Use flax_xla_ops.{framework}.{class_name}."
    )

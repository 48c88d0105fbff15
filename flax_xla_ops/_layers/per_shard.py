"""What ``PerShard`` checks: its parameters' specs, and that no stock layer is wrong in it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax

from flax_xla_ops._core.region import as_names, current_region, ways
from flax_xla_ops.spmd.specs import check_is_spec

Path = tuple[Any, ...]


def specs_by_path(specs: Any, paths: Collection[Path]) -> Iterator[tuple[Path, jax.P]]:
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
            yield from _flattened(inner, (*prefix, *as_names(key)))
    elif specs is not None:
        check_is_spec("param_specs", specs)
        yield prefix, specs


def split_axes() -> tuple[str, ...]:
    """The axes of several devices that split the inputs of this per-shard code."""
    if (region := current_region()) is None or region.mesh.empty:
        return ()
    axes = region.ordered({axis for cut in region.cuts for axis in cut.axes})
    return tuple(axis for axis in axes if ways((axis,)) > 1)


def stock_statistics_are_wrong(axis: int, axis_name: Any) -> bool:
    """Whether a stock ``BatchNorm`` with these options would miss some rows, or count padding."""
    if (region := current_region()) is None:
        return False
    batch = region.batch_axes
    if batch is None:
        cuts = (cut for cut in region.cuts if cut.dim != axis % cut.rank)
        batch = tuple(name for cut in cuts for name in cut.axes)
    missed = set(batch).intersection(split_axes()).difference(as_names(axis_name))
    return bool(missed) or any(cut.padding for cut in region.cuts)


def stock_layer_error(path: Path, name: str, framework: str) -> ValueError:
    return ValueError(
        f"{'.'.join(map(str, path))} is stock Flax's {name}, which does not know that its input is "
        f"one shard of a split over {split_axes()}. Use flax_xla_ops.{framework}.{name}."
    )

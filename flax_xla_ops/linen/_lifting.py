"""Running a Linen module on each device, with its variables and random streams."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, cast

import jax
from flax import linen
from flax.core import lift, meta
from flax.linen.transforms import lift_direct_transform
from flax.traverse_util import flatten_dict, unflatten_dict

from flax_xla_ops._core.manual_axes import varying_axes
from flax_xla_ops._core.pytrees import has_same_leaves
from flax_xla_ops._core.types import Function
from flax_xla_ops._layers.per_shard import Path, get_sharded_axes
from flax_xla_ops._layers.random_keys import fold_in_axes
from flax_xla_ops.spmd import per_shard
from flax_xla_ops.spmd._shards.context import ShardContext, get_shard_context
from flax_xla_ops.spmd._shards.shards import find_common_context, is_shards
from flax_xla_ops.spmd._shards.state import join_state, split_state

Specs = Mapping[Path, jax.P]
"""By a variable's path from the root module, without its collection."""


def takes_shards(method: Function) -> Function:
    """Lets a layer's method take ``Shards``. The layer may have ``variable_specs``, by name."""

    @wraps(method)
    def lifted(self: Any, *args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves((args, kwargs), is_shards)
        if not any(map(is_shards, leaves)):
            return method(self, *args, **kwargs)
        own = self.variable_specs() if hasattr(self, "variable_specs") else {}
        specs = {(*self.path, name): spec for name, spec in own.items()}
        return on_shards(method, self, args, kwargs, find_common_context(leaves), specs)

    return cast(Function, lifted)


def on_shards(
    method: Callable[..., Any],
    module: linen.Module,
    args: Any,
    kwargs: Any,
    context: ShardContext,
    specs: Specs,
    *,
    own_streams: bool = False,
) -> Any:
    """``method(module, *args, **kwargs)`` on each device. ``own_streams`` differ by shard."""

    def transform(run: Callable[..., Any], scopes: Any) -> Any:
        def mapped(rebuild: Any, repack: Any, groups: Any, streams: Any) -> Any:
            def local(variables: dict[Path, Any], streams: Any, *args: Any, **kwargs: Any) -> Any:
                if own_streams:
                    streams = jax.tree.map(partial(fold_in_axes, axes=get_sharded_axes()), streams)
                inner = rebuild(_nested(variables, len(groups[0])), streams)
                y, after = run(inner, args, kwargs), _flat(repack(inner))
                return y, {at: x for at, x in after.items() if not _same(x, variables.get(at))}

            def each(convert: Callable[..., Any], variables: dict[Path, Any]) -> dict[Path, Any]:
                converted = {}
                for at, x in variables.items():
                    path = (*roots[at[0]], *at[2:])
                    made_whole = at[1] == "params" and at not in before
                    spec = None if made_whole else specs.get(path)
                    converted[at] = convert(repr("/".join(path)), x, spec)
                return converted

            before = _flat(groups)
            given = each(partial(split_state, context=context), before)
            options: dict[str, Any] = {
                "axis_names": context.manual,
                "batch_axes": context.batch_axes,
            }
            y, written = per_shard(local, **options)(given, streams, *args, **kwargs)
            return y, _nested(before | each(join_state, written), len(groups[0]))

        roots = _root_paths(scopes)
        return lift.pack(mapped, [True], [True], [True])(scopes)

    def call(module: linen.Module, args: Any, kwargs: Any) -> Any:
        return method(module, *args, **kwargs)

    return lift_direct_transform(transform, (linen.nowrap(call),), module)


class SplitParameters(linen.Module):
    """Lets a layer use its device's part of a parameter, which Linen would refuse by its shape."""

    @linen.nowrap
    def param(self, name: str, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if get_shard_context() is not None and self.has_variable("params", name):
            value = meta.unbox(self.get_variable("params", name))
            if varying_axes(value):
                return value
        return super().param(name, *args, **kwargs)


def _root_paths(scopes: Any) -> list[Path]:
    """``lift.pack`` groups variables by the scopes that lie within no other."""
    paths = list(dict.fromkeys(scope.path for scope in scopes))
    return [p for p in paths if not any(p[: len(other)] == other != p for other in paths)]


def _flat(groups: Any) -> dict[Path, Any]:
    """By scope, collection and path."""
    pairs = ((i, flatten_dict(variables)) for i, variables in enumerate(groups[0]))
    return {(i, *path): x for i, variables in pairs for path, x in variables.items()}


def _nested(variables: dict[Path, Any], scopes: int) -> Any:
    nested = unflatten_dict(variables)
    return (tuple(nested.get(i, {}) for i in range(scopes)),)


def _same(a: Any, b: Any) -> bool:
    return b is not None and has_same_leaves(a, b)

"""A lifted transformation that runs a Linen module on each shard, with its variables and RNGs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, TypeAlias, cast

import jax
from flax import linen
from flax.core import meta
from flax.traverse_util import flatten_dict, unflatten_dict

from flax_xla_ops._core import compat
from flax_xla_ops._core.manual_axes import varying_axes
from flax_xla_ops._core.pytrees import has_same_leaves
from flax_xla_ops._core.types import Function, PyTree
from flax_xla_ops._layers.per_shard import Path, get_sharded_axes
from flax_xla_ops._layers.random_keys import fold_in_axes
from flax_xla_ops.spmd import per_shard
from flax_xla_ops.spmd._shards.context import ShardContext, get_shard_context
from flax_xla_ops.spmd._shards.shards import find_common_context, is_shards
from flax_xla_ops.spmd._shards.state import join_state, split_state

SpecsByPath: TypeAlias = Mapping[Path, jax.P]
"""Specs by each variable's path from the root module, without its collection."""

_FlatVariables: TypeAlias = dict[Path, PyTree]
"""Variables by ``(scope index, collection, *path within that scope)``."""


def takes_shards(method: Function) -> Function:
    """Lets a layer's method take ``Shards``.

    The layer's variables are replicated, except those that its ``variable_specs`` method names.
    """

    @wraps(method)
    def lifted(self: linen.Module, *args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves((args, kwargs), is_shards)
        if not any(map(is_shards, leaves)):
            return method(self, *args, **kwargs)
        by_name = self.variable_specs() if hasattr(self, "variable_specs") else {}
        specs = {(*self.path, name): spec for name, spec in by_name.items()}
        return call_per_shard(method, self, args, kwargs, find_common_context(leaves), specs)

    return cast(Function, lifted)


def call_per_shard(
    method: Callable[..., PyTree],
    module: linen.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    context: ShardContext,
    specs: SpecsByPath,
    *,
    per_shard_rngs: bool = False,
) -> PyTree:
    """Runs ``method(module, *args, **kwargs)`` on each shard, and returns ``Shards``.

    Args:
        method: A function of the module and local arrays.
        module: A bound module. The variables that ``method`` creates or updates are written back.
        args: Positional arguments, which may hold ``Shards``.
        kwargs: Keyword arguments, which may too.
        context: The shard context to run in.
        specs: The specs of the sharded variables. The rest are replicated.
        per_shard_rngs: Whether each shard gets its own key for every RNG stream.
    """

    def transform(
        run: Callable[..., tuple[PyTree, compat.ScopeVariables]],
        scope_paths: Sequence[Path],
        scope_variables: compat.ScopeVariables,
        rngs: PyTree,
    ) -> tuple[PyTree, compat.ScopeVariables]:
        num_scopes, original = len(scope_variables), _flatten_variables(scope_variables)

        def local(
            variables: _FlatVariables, rngs: PyTree, *args: Any, **kwargs: Any
        ) -> tuple[PyTree, _FlatVariables]:
            if per_shard_rngs:
                rngs = jax.tree.map(partial(fold_in_axes, axes=get_sharded_axes()), rngs)
            y, mutated = run(_unflatten_variables(variables, num_scopes), rngs, args, kwargs)
            return y, _find_updates(variables, _flatten_variables(mutated))

        def convert_all(
            convert: Callable[..., PyTree], variables: _FlatVariables
        ) -> _FlatVariables:
            converted = {}
            for key, x in variables.items():
                scope_index, collection, *names = key
                path = (*scope_paths[scope_index], *names)
                # A parameter that this call creates has its full shape on every device.
                is_new_param = collection == "params" and key not in original
                spec = None if is_new_param else specs.get(path)
                converted[key] = convert(repr("/".join(path)), x, spec)
            return converted

        shards = convert_all(partial(split_state, context=context), original)
        run_local = per_shard(local, axis_names=context.manual, batch_axes=context.batch_axes)
        y, updates = run_local(shards, rngs, *args, **kwargs)
        return y, _unflatten_variables(original | convert_all(join_state, updates), num_scopes)

    def call(module: linen.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PyTree:
        return method(module, *args, **kwargs)

    return compat.lift_linen_method(transform, call, module)


class ShardedParamsMixin(linen.Module):
    """Lets a layer read its device's shard of a parameter, which Linen's shape check rejects."""

    @linen.nowrap
    def param(self, name: str, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if get_shard_context() is not None and self.has_variable("params", name):
            value = meta.unbox(self.get_variable("params", name))
            if varying_axes(value):
                return value
        return super().param(name, *args, **kwargs)


def _flatten_variables(scope_variables: compat.ScopeVariables) -> _FlatVariables:
    return {
        (scope_index, *path): x
        for scope_index, variables in enumerate(scope_variables)
        for path, x in flatten_dict(variables).items()
    }


def _unflatten_variables(variables: _FlatVariables, num_scopes: int) -> compat.ScopeVariables:
    nested = unflatten_dict(variables)
    return tuple(nested.get(scope_index, {}) for scope_index in range(num_scopes))


def _find_updates(old: _FlatVariables, new: _FlatVariables) -> _FlatVariables:
    """Returns the variables of ``new`` that were created or replaced."""
    return {
        key: x for key, x in new.items() if old.get(key) is None or not has_same_leaves(x, old[key])
    }

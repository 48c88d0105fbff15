"""``per_shard``, and the decorator that lifts ops and layers to ``Shards``."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import wraps
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from flax_xla_ops._core.manual_axes import free_axes, to_axis_tuple
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.specs import check_mesh_axes
from flax_xla_ops._core.types import AxisNames, Function
from flax_xla_ops.spmd._shards.context import ShardContext
from flax_xla_ops.spmd._shards.module_call import ModuleCall
from flax_xla_ops.spmd._shards.shards import find_common_context, is_shards


def per_shard(
    f: Callable[..., Any],
    *,
    axis_names: Collection[str] | None = None,
    batch_axes: AxisNames | None = None,
) -> Callable[..., Any]:
    """Makes ``f`` run on each device's local arrays, and return ``Shards``.

    Arguments that are ``Shards`` arrive as the local array, other arrays arrive whole, and
    anything else stays static. NNX modules may be arguments, or ``f`` itself: the state that they
    update reaches the caller. With no mesh, it just calls ``f``.

    Args:
        f: A function of local arrays. It may use the collectives, ours or lax's.
        axis_names: The mesh axes that are manual in ``f``, beside those of the ``Shards``. With
            no ``Shards``, the default is all.
        batch_axes: The mesh axes that ``BatchNorm`` takes statistics over. The default is all
            that its input varies over, but those that split its features.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(model=2)):
        ...     xs = spmd.full_to_shard(jnp.ones((1, 4)), jax.P(None, "model"))
        ...     ws = spmd.full_to_shard(jnp.ones((4, 3)), jax.P("model"))
        ...     ys = spmd.per_shard(lambda x, w: spmd.all_reduce(x @ w, "model"))(xs, ws)
        ...     print(spmd.shard_to_full(ys, jax.P()))
        [[4. 4. 4.]]
    """
    if not callable(f):
        raise TypeError(f"f is {f!r}. Pass a function, as in per_shard(f)(shards).")

    def mapped(*args: Any, **kwargs: Any) -> Any:
        call = ModuleCall(f, args, kwargs)
        call.values = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in call.values]
        return call.run(make_shard_context([*call.values, *call.shards], axis_names, batch_axes))

    return mapped


def takes_shards(function: Function) -> Function:
    """Lets a function of arrays, or a layer's method, take ``Shards`` too."""

    @wraps(function)
    def lifted(*args: Any, **kwargs: Any) -> Any:
        # A layer is first, and holds no Shards. Walking it would slow every plain call.
        searched = args[1:] if args and callable(args[0]) else args
        if not any(map(is_shards, jax.tree.leaves((searched, kwargs), is_shards))):
            return function(*args, **kwargs)
        call = ModuleCall(function, args, kwargs)
        call.values = [np.asarray(x) if _may_be_geometry(x) else x for x in call.values]
        return call.run(find_common_context(call.shards))

    return cast(Function, lifted)


def _may_be_geometry(x: Any) -> bool:
    """Strides and the like must stay constants."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return False
    integers = jnp.issubdtype(x.dtype, jnp.integer) and not x.weak_type
    return integers and x.ndim <= 2 and x.is_fully_replicated


def make_shard_context(values: list[Any], axis_names: Any, batch_axes: Any) -> ShardContext:
    """Where ``per_shard`` runs a function of ``values``."""
    if any(map(is_shards, values)):
        context = find_common_context(values)
    else:
        mesh = resolve_mesh(*(x for x in values if isinstance(x, jax.Array)))
        context = ShardContext(mesh, free_axes(mesh) if axis_names is None else frozenset())
    if context.mesh.empty:
        return context
    if axis_names is not None:
        names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
        check_mesh_axes("axis_names", axis_names, names, context.mesh)
        context = replace(
            context, manual=context.manual | free_axes(context.mesh).intersection(names)
        )
    if batch_axes is not None:
        check_mesh_axes("batch_axes", batch_axes, to_axis_tuple(batch_axes), context.mesh)
        context = replace(context, batch_axes=to_axis_tuple(batch_axes))
    return context

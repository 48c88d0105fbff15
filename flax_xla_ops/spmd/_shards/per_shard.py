"""Lifts functions of local arrays to functions of ``Shards``."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from flax_xla_ops._core.manual_axes import to_axis_tuple, unbound_mesh_axes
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
    """Transforms ``f`` to run on each device's local arrays.

    Arguments that are ``Shards`` arrive as the local array, other arrays arrive replicated, and
    anything else is static. NNX modules may be arguments, or ``f`` itself: the state that they
    update reaches the caller. With no mesh, it just calls ``f``.

    Args:
        f: A function of local arrays. It may use this package's collectives or lax's.
        axis_names: The mesh axes that are manual in ``f``, in addition to those of the ``Shards``
            arguments. With no ``Shards``, the default is all axes.
        batch_axes: The mesh axes that ``BatchNorm`` takes statistics over. The default is all
            that its input varies over, except those that split its features.

    Returns:
        A function that takes the arguments of ``f``, and returns its results with ``Shards`` in
        place of the arrays.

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
    """Decorates a function of arrays, or a layer's method, so that it also takes ``Shards``."""

    @wraps(function)
    def lifted(*args: Any, **kwargs: Any) -> Any:
        # Skip a method's layer: it holds no Shards, and flattening it would slow every call.
        searched = args[1:] if args and callable(args[0]) else args
        if not any(map(is_shards, jax.tree.leaves((searched, kwargs), is_shards))):
            return function(*args, **kwargs)
        call = ModuleCall(function, args, kwargs)
        call.values = [np.asarray(x) if _is_static_candidate(x) else x for x in call.values]
        return call.run(find_common_context(call.shards))

    return cast(Function, lifted)


def make_shard_context(
    values: Sequence[Any], axis_names: Collection[str] | None, batch_axes: AxisNames | None
) -> ShardContext:
    """Returns the context in which ``per_shard`` runs a function of ``values``."""
    if any(map(is_shards, values)):
        context = find_common_context(values)
    else:
        mesh = resolve_mesh(*(x for x in values if isinstance(x, jax.Array)))
        context = ShardContext(mesh, unbound_mesh_axes(mesh) if axis_names is None else frozenset())
    if context.mesh.empty:
        return context
    if axis_names is not None:
        names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
        check_mesh_axes("axis_names", axis_names, names, context.mesh)
        manual = context.manual | unbound_mesh_axes(context.mesh).intersection(names)
        context = replace(context, manual=manual)
    if batch_axes is not None:
        check_mesh_axes("batch_axes", batch_axes, to_axis_tuple(batch_axes), context.mesh)
        context = replace(context, batch_axes=to_axis_tuple(batch_axes))
    return context


def _is_static_candidate(x: Any) -> bool:
    """Returns whether ``x`` could be strides, padding or the like, which must not be traced."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return False
    is_integer = jnp.issubdtype(x.dtype, jnp.integer) and not x.weak_type
    return is_integer and x.ndim <= 2 and x.is_fully_replicated

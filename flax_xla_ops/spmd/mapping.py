"""``per_shard``, and the decorator that lifts ops and layers to ``Shards``."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from flax_xla_ops._core.mesh import mesh_in_force
from flax_xla_ops._core.region import AxisNames, Region, as_names, check_known
from flax_xla_ops.spmd.calls import Call
from flax_xla_ops.spmd.manual import free_axes
from flax_xla_ops.spmd.shards import (
    common_region,
    is_shards,
)

Function = TypeVar("Function", bound=Callable[..., Any])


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
        call = Call(f, args, kwargs)
        call.values = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in call.values]
        return call.run(region_for([*call.values, *call.shards], axis_names, batch_axes))

    return mapped


def takes_shards(function: Function) -> Function:
    """Lets a function of arrays, or a layer's method, take ``Shards`` too."""

    @wraps(function)
    def lifted(*args: Any, **kwargs: Any) -> Any:
        # A layer is first, and holds no Shards. Walking it would slow every plain call.
        searched = args[1:] if args and callable(args[0]) else args
        if not any(map(is_shards, jax.tree.leaves((searched, kwargs), is_shards))):
            return function(*args, **kwargs)
        call = Call(function, args, kwargs)
        call.values = [np.asarray(x) if _may_be_geometry(x) else x for x in call.values]
        return call.run(common_region(call.shards))

    return cast(Function, lifted)


def _may_be_geometry(x: Any) -> bool:
    """Strides and the like must stay constants."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return False
    integers = jnp.issubdtype(x.dtype, jnp.integer) and not x.weak_type
    return integers and x.ndim <= 2 and x.is_fully_replicated


def region_for(values: list[Any], axis_names: Any, batch_axes: Any) -> Region:
    """Where ``per_shard`` runs a function of ``values``."""
    if any(map(is_shards, values)):
        region = common_region(values)
    else:
        mesh = mesh_in_force(*(x for x in values if isinstance(x, jax.Array)))
        region = Region(mesh, free_axes(mesh) if axis_names is None else frozenset())
    if region.mesh.empty:
        return region
    if axis_names is not None:
        names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
        check_known("axis_names", axis_names, names, region.mesh)
        region = replace(region, manual=region.manual | free_axes(region.mesh).intersection(names))
    if batch_axes is not None:
        check_known("batch_axes", batch_axes, as_names(batch_axes), region.mesh)
        region = replace(region, batch_axes=as_names(batch_axes))
    return region

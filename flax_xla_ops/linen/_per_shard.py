"""``PerShard``."""

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY
from typing import Any

import jax
from flax import linen
from flax.core import unfreeze
from flax.traverse_util import flatten_dict

from flax_xla_ops._core.types import AxisNames
from flax_xla_ops._layers import per_shard as checks
from flax_xla_ops.linen._dropout import Dropout
from flax_xla_ops.linen._lifting import Specs, on_shards
from flax_xla_ops.linen._normalization import BatchNorm
from flax_xla_ops.spmd import per_shard
from flax_xla_ops.spmd._shards.map_over_shards import call_with_shards
from flax_xla_ops.spmd._shards.per_shard import make_shard_context
from flax_xla_ops.spmd._shards.shards import is_shards


class PerShard(linen.Module):
    """``nnx.PerShard``: splits its inputs, runs any module on each shard, and joins the outputs.

    ``init`` runs the module on the whole inputs, as with no mesh, so variables have their full
    shapes. ``param_specs`` has the nesting of the module's own variables, without the collection.

    Examples:
        >>> from flax_xla_ops import linen
        >>> norm = linen.BatchNorm(use_running_average=False, momentum=0.0)
        >>> layer, x = linen.PerShard(norm, jax.P("data"), jax.P("data")), jnp.arange(5.0)[:, None]
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     train = jax.jit(lambda variables: layer.apply(variables, x, mutable="batch_stats"))
        ...     y, updates = train(layer.init(jax.random.key(0), x))
        >>> print(updates["batch_stats"]["module"]["mean"])
        [2.]
    """

    module: Callable[..., Any]
    in_specs: Any
    out_specs: Any
    _: KW_ONLY
    param_specs: Any = None
    batch_axes: AxisNames | None = None
    axis_names: Collection[str] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_initializing():
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return self._trip(lambda *parts: per_shard(self.module)(*parts, **kwargs), args)

        def run(*parts: Any) -> Any:
            context = make_shard_context(
                jax.tree.leaves(parts, is_shards), self.axis_names, self.batch_axes
            )
            specs = self._specs()
            return on_shards(_checked, self, parts, kwargs, context, specs, own_streams=True)

        return self._trip(run, args)

    @linen.nowrap
    def _trip(self, run: Callable[..., Any], args: Any) -> Any:
        return call_with_shards(
            run, args, unfreeze(self.in_specs), unfreeze(self.out_specs), self.axis_names
        )

    @linen.nowrap
    def _specs(self) -> Specs:
        if not isinstance(self.module, linen.Module):
            return {}
        paths = [path[1:] for path in flatten_dict(dict(self.module.variables))]
        found = checks.expand_param_specs(self.param_specs, paths)
        return {(*self.module.path, *path): spec for path, spec in found}


def _checked(layer: PerShard, *args: Any, **kwargs: Any) -> Any:
    with linen.intercept_methods(_refusing_stock):
        return layer.module(*args, **kwargs)


def _refusing_stock(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer, given = context.module, (*args[1:2], None)[0]
    if context.method_name == "__call__" and not isinstance(layer, BatchNorm | Dropout):
        if isinstance(layer, linen.BatchNorm):
            idle = layer.use_running_average or kwargs.get("use_running_average", given)
            if not idle and checks.stock_statistics_are_wrong(layer.axis, layer.axis_name):
                raise checks.stock_layer_error(layer.path, "BatchNorm", "linen")
        if isinstance(layer, linen.Dropout) and 0 < layer.rate < 1:
            idle = layer.deterministic or kwargs.get("deterministic", given)
            if not idle and checks.get_sharded_axes():
                raise checks.stock_layer_error(layer.path, "Dropout", "linen")
    return call(*args, **kwargs)

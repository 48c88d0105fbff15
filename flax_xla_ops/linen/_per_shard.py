"""``PerShard``, which runs any module on each shard of its inputs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
from flax import linen
from flax.core import unfreeze
from flax.traverse_util import flatten_dict

from flax_xla_ops._core.types import AxisNames, PyTree
from flax_xla_ops._layers.per_shard import (
    expand_param_specs,
    get_sharded_axes,
    is_stock_batch_norm_wrong,
    make_stock_layer_error,
)
from flax_xla_ops.linen._dropout import Dropout
from flax_xla_ops.linen._lifting import SpecsByPath, call_per_shard
from flax_xla_ops.linen._normalization import BatchNorm
from flax_xla_ops.spmd import per_shard
from flax_xla_ops.spmd._shards.map_over_shards import call_with_shards
from flax_xla_ops.spmd._shards.per_shard import make_shard_context
from flax_xla_ops.spmd._shards.shards import is_shards


class PerShard(linen.Module):
    """Shards its inputs, runs a module on each shard, and joins the outputs.

    ``init`` runs the module on the full inputs, as with no mesh, so variables have their full
    shapes. Statistics are updated as on one device, and each shard draws its own random numbers.

    If every output keeps the batch as its first dimension, the batch may split unevenly. The
    padding affects no statistic, result or gradient.

    Attributes:
        module: The module or function to run on the local arrays.
        in_specs: One spec for all positional arguments, or one for each. Keywords are replicated.
        out_specs: One spec for all outputs, or a pytree prefix of them.
        param_specs: Shards the module's variables, which are otherwise replicated. It is one spec
            for all, or specs nested like the module's own variables, without the collection.
        batch_axes: The mesh axes that ``BatchNorm`` takes statistics over. The default is all that
            split its input, except those that split its features.
        axis_names: The mesh axes that become manual. The default is all.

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
    in_specs: PyTree
    out_specs: PyTree
    _: KW_ONLY
    param_specs: PyTree = None
    batch_axes: AxisNames | None = None
    axis_names: Collection[str] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> PyTree:
        """Returns ``module(*args, **kwargs)``, computed shard by shard, as full arrays.

        Raises:
            ValueError: If a stock ``BatchNorm`` or ``Dropout`` would be wrong on a shard.
        """
        if self.is_initializing():
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return self._call_with_shards(
                    lambda *shards: per_shard(self.module)(*shards, **kwargs), args
                )

        def run(*shards: PyTree) -> PyTree:
            context = make_shard_context(
                jax.tree.leaves(shards, is_shards), self.axis_names, self.batch_axes
            )
            specs = self._resolve_param_specs()
            return call_per_shard(
                _call_module, self, shards, kwargs, context, specs, per_shard_rngs=True
            )

        return self._call_with_shards(run, args)

    @linen.nowrap
    def _call_with_shards(self, run: Callable[..., PyTree], args: Sequence[Any]) -> PyTree:
        """Shards ``args``, calls ``run`` on the ``Shards``, and joins its outputs."""
        return call_with_shards(
            run, args, unfreeze(self.in_specs), unfreeze(self.out_specs), self.axis_names
        )

    @linen.nowrap
    def _resolve_param_specs(self) -> SpecsByPath:
        if not isinstance(self.module, linen.Module):
            return {}
        paths = [path[1:] for path in flatten_dict(dict(self.module.variables))]
        specs = expand_param_specs(self.param_specs, paths)
        return {(*self.module.path, *path): spec for path, spec in specs}


def _call_module(layer: PerShard, *args: Any, **kwargs: Any) -> PyTree:
    with linen.intercept_methods(_reject_stock_layers):
        return layer.module(*args, **kwargs)


def _reject_stock_layers(
    call: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    context: linen.module.InterceptorContext,
) -> Any:
    """Raises before a stock ``BatchNorm`` or ``Dropout`` gives a wrong result on a shard."""
    layer = context.module
    if context.method_name == "__call__" and not isinstance(layer, BatchNorm | Dropout):
        flag = args[1] if len(args) > 1 else None  # both take their inference flag second
        if isinstance(layer, linen.BatchNorm):
            is_inference = layer.use_running_average or kwargs.get("use_running_average", flag)
            if not is_inference and is_stock_batch_norm_wrong(layer.axis, layer.axis_name):
                raise make_stock_layer_error(layer.path, "BatchNorm", "linen")
        if isinstance(layer, linen.Dropout) and 0 < layer.rate < 1:
            is_inference = layer.deterministic or kwargs.get("deterministic", flag)
            if not is_inference and get_sharded_axes():
                raise make_stock_layer_error(layer.path, "Dropout", "linen")
    return call(*args, **kwargs)

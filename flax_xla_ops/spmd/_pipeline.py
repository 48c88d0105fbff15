"""``pipeline``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.arguments import parse_int
from flax_xla_ops._core.manual_axes import axis_index, axis_size, match_vma, to_axis_tuple
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.microbatches import merge_microbatches, split_microbatches
from flax_xla_ops._core.pytrees import has_same_leaves
from flax_xla_ops._core.specs import check_mesh_axes, count_shards
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops.spmd._collectives.collectives import all_reduce, permute_devices
from flax_xla_ops.spmd._shards.conversions import full_to_shard, shard_to_full
from flax_xla_ops.spmd._shards.per_shard import per_shard

Layer = Callable[[Any, Any], Any]
Axes = tuple[str, ...]


def pipeline(
    layer_fn: Layer, stacked_params: Any, x: Any, *, axis_name: AxisNames, microbatches: int
) -> Any:
    """Applies ``layer_fn(params[i], h)`` for each ``i``, with the layers spread over devices.

    Each device along ``axis_name`` is a stage, and holds an equal run of the layers. Microbatches
    pass from stage to stage, so all stages work at once. XLA goes on partitioning over the other
    mesh axes. With no mesh it is a ``scan``.

    Args:
        layer_fn: Returns ``h`` with its shape and dtype. It must treat examples separately.
        stacked_params: A pytree whose leading dimension counts the layers.
        x: An array or a pytree, whose leading dimension is the batch.
        axis_name: The mesh axes of the stages.
        microbatches: How many parts the batch is cut into. Each stage idles for
            ``stages - 1`` of ``microbatches + stages - 1`` turns.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(stage=2)):
        ...     gains, x = jnp.array([2, 3, 5, 7]), jnp.arange(4)
        ...     print(spmd.pipeline(jnp.multiply, gains, x, axis_name="stage", microbatches=2))
        [  0 210 420 630]
    """
    stacked_params, x = jax.tree.map(jnp.asarray, (stacked_params, x))
    layers, batch = _leading("stacked_params", stacked_params), _leading("x", x)
    if batch % parse_int("microbatches", microbatches):
        raise ValueError(
            f"microbatches is {microbatches}, which does not divide the batch of {batch}. "
            "Pass a divisor of it."
        )
    mesh, axes = resolve_mesh(*jax.tree.leaves((stacked_params, x))), to_axis_tuple(axis_name)
    if not mesh.empty:
        check_mesh_axes("axis_name", axis_name, axes, mesh)
    if mesh.empty or (stages := count_shards(mesh, axes)) == 1:
        return _in_turn(partial(_checked, layer_fn), stacked_params, x)
    if layers % stages:
        raise ValueError(
            f"stacked_params holds {layers} layers, which {stages} stages cannot share evenly. "
            f"Pass a multiple of {stages}."
        )
    with jax.sharding.use_abstract_mesh(mesh):
        params = full_to_shard(stacked_params, jax.P(axes), axis_names=axes)
        run = per_shard(partial(_stage, layer_fn, axes, microbatches), axis_names=axes)
        return shard_to_full(run(params, x), jax.P())


def _leading(name: str, tree: Any) -> int:
    shapes = [leaf.shape for leaf in jax.tree.leaves(tree)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"{name} has shapes {shapes}. Give its arrays one leading dimension.")
    return shapes[0][0]


def _in_turn(layer_fn: Layer, params: Any, h: Any) -> Any:
    return lax.scan(lambda h, layer: (layer_fn(layer, h), None), h, params)[0]


def _checked(layer_fn: Layer, layer: Any, h: Any) -> Any:
    given = jax.tree.leaves(layer)
    y = layer_fn(layer, h)
    if not has_same_leaves(layer, given):
        raise ValueError(
            "layer_fn updated the state of its layer, which would be lost. Keep it pure: use "
            "running statistics, and pass random keys in stacked_params or x."
        )
    before, after = (jax.tree.map(lambda a: (a.shape, a.dtype.name), t) for t in (h, y))
    if before != after:
        raise ValueError(f"layer_fn turned {before} into {after}. Keep shapes and dtypes.")
    return y


def _stage(layer_fn: Layer, axes: Axes, microbatches: int, params: Any, x: Any) -> Any:
    stages, stage = axis_size(axes), axis_index(axes)
    turns = microbatches + stages - 1
    feed = jax.tree.map(lambda a: match_vma([split_microbatches(a, microbatches), stage])[0], x)

    def taken(turn: Any, handed: Any) -> Any:
        fed = jax.tree.map(lambda a: a[jnp.minimum(turn, microbatches - 1)], feed)
        return _where(stage == 0, fed, handed)

    def hand_on(y: Any) -> Any:
        return jax.tree.map(
            lambda a: permute_devices(a, axes, [(i - 1, i) for i in range(1, stages)]), y
        )

    spare = lax.stop_gradient(jax.tree.map(lambda a: a[0], feed))
    traced = jax.make_jaxpr(partial(_checked, layer_fn))(
        jax.tree.map(lambda a: a[0], params), spare
    )
    # JAX 0.10 cannot transpose a loop over a value that still has its type from outside.
    closed = [c * jnp.ones((), c.dtype) if _is_traced_float(c) else c for c in traced.consts]

    def apply(layer: Any, h: Any) -> Any:
        y = jax.core.eval_jaxpr(traced.jaxpr, closed, *jax.tree.leaves((layer, h)))
        return jax.tree.unflatten(jax.tree.structure(h), y)

    run = partial(_in_turn, apply)
    if any(map(_is_traced_float, closed)):
        # Their gradients cannot be masked, so an idle stage reruns its real first input.
        def prime(_: Any, h: Any) -> Any:
            return lax.stop_gradient(taken(0, hand_on(run(params, h))))

        spare = lax.fori_loop(0, stages - 1, prime, spare)

    def take_turn(handed: Any, turn: jax.Array) -> tuple[Any, Any]:
        busy = (turn >= stage) & (turn < stage + microbatches)
        h = _where(busy, taken(turn, handed), spare)
        y = run(jax.tree.map(partial(_moving_only_if, busy), params), h)
        return hand_on(y), y

    _, made = lax.scan(take_turn, spare, jnp.arange(turns))

    def from_last_stage(ys: jax.Array) -> jax.Array:
        kept = _where(stage == stages - 1, ys[stages - 1 :], jnp.zeros_like(ys[stages - 1 :]))
        return merge_microbatches(all_reduce(kept, axes).astype(ys.dtype))

    return jax.tree.map(from_last_stage, made)


def _where(condition: jax.Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(partial(jnp.where, condition), chosen, other)


def _is_traced_float(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)


def _moving_only_if(busy: jax.Array, x: jax.Array) -> jax.Array:
    return _masking_tangent(busy, x) if jnp.issubdtype(x.dtype, jnp.inexact) else x


@jax.custom_jvp
def _masking_tangent(busy: jax.Array, x: jax.Array) -> jax.Array:
    """An idle stage's zero cotangent times its NaN is NaN, but a selection drops that."""
    return x


@_masking_tangent.defjvp
def _masking_tangent_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[1], jnp.where(primals[0], tangents[1], 0)

"""Pipeline parallelism over a stack of identical layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core import compat
from flax_xla_ops._core.arguments import parse_int
from flax_xla_ops._core.manual_axes import axis_index, axis_size, match_vma, to_axis_tuple
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.microbatches import merge_microbatches, split_microbatches
from flax_xla_ops._core.pytrees import has_same_leaves
from flax_xla_ops._core.specs import check_mesh_axes, count_shards
from flax_xla_ops._core.types import AxisNames, PyTree
from flax_xla_ops.spmd._collectives.collectives import all_reduce, permute_devices
from flax_xla_ops.spmd._shards.conversions import full_to_shard, shard_to_full
from flax_xla_ops.spmd._shards.per_shard import per_shard

LayerFn = Callable[[PyTree, PyTree], PyTree]


def pipeline(
    layer_fn: LayerFn,
    stacked_params: PyTree,
    x: PyTree,
    *,
    axis_name: AxisNames,
    microbatches: int,
) -> PyTree:
    """Applies ``h = layer_fn(params[i], h)`` for each ``i``, with the layers spread over devices.

    Each device along ``axis_name`` is a stage, and holds an equal number of consecutive layers.
    Microbatches pass from stage to stage, so all stages work at once. XLA still partitions over
    the other mesh axes. With no mesh it is a ``scan``.

    Args:
        layer_fn: Takes one layer's parameters and ``h``, and returns the next ``h``, with the same
            shape and dtype. It must be pure, and treat examples independently.
        stacked_params: A pytree whose leading dimension indexes the layers.
        x: The first ``h``: an array or a pytree, whose leading dimension is the batch.
        axis_name: The mesh axes of the stages.
        microbatches: How many microbatches the batch is divided into. Each stage is idle for
            ``stages - 1`` of ``microbatches + stages - 1`` steps.

    Returns:
        The last layer's output, with the structure, shapes and dtypes of ``x``.

    Raises:
        ValueError: If ``microbatches`` does not divide the batch, the number of stages does not
            divide the number of layers, or ``layer_fn`` updates state or changes the type of ``h``.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(stage=2)):
        ...     gains, x = jnp.array([2, 3, 5, 7]), jnp.arange(4)
        ...     print(spmd.pipeline(jnp.multiply, gains, x, axis_name="stage", microbatches=2))
        [  0 210 420 630]
    """
    stacked_params, x = jax.tree.map(jnp.asarray, (stacked_params, x))
    layers, batch = _get_leading_size("stacked_params", stacked_params), _get_leading_size("x", x)
    if batch % parse_int("microbatches", microbatches):
        raise ValueError(
            f"microbatches is {microbatches}, which does not divide the batch of {batch}. "
            "Pass a divisor of it."
        )
    mesh, axes = resolve_mesh(*jax.tree.leaves((stacked_params, x))), to_axis_tuple(axis_name)
    if not mesh.empty:
        check_mesh_axes("axis_name", axis_name, axes, mesh)
    if mesh.empty or (stages := count_shards(mesh, axes)) == 1:
        return _scan_layers(partial(_apply_and_check, layer_fn), stacked_params, x)
    if layers % stages:
        raise ValueError(
            f"stacked_params holds {layers} layers, which {stages} stages cannot share evenly. "
            f"Pass a multiple of {stages}."
        )
    with jax.sharding.use_abstract_mesh(mesh):
        params = full_to_shard(stacked_params, jax.P(axes), axis_names=axes)
        run = per_shard(partial(_run_stage, layer_fn, axes, microbatches), axis_names=axes)
        return shard_to_full(run(params, x), jax.P())


def _run_stage(
    layer_fn: LayerFn, axes: tuple[str, ...], microbatches: int, params: PyTree, x: PyTree
) -> PyTree:
    """Runs one device's part of the schedule, and returns the last stage's output on all."""
    stages, stage = axis_size(axes), axis_index(axes)
    steps = microbatches + stages - 1
    inputs = jax.tree.map(lambda a: match_vma([split_microbatches(a, microbatches), stage])[0], x)

    def select_input(step: int | jax.Array, received: PyTree) -> PyTree:
        microbatch = jax.tree.map(lambda a: a[jnp.minimum(step, microbatches - 1)], inputs)
        return _tree_where(stage == 0, microbatch, received)

    def send_to_next_stage(y: PyTree) -> PyTree:
        pairs = [(i - 1, i) for i in range(1, stages)]
        return jax.tree.map(lambda a: permute_devices(a, axes, pairs), y)

    idle_input = lax.stop_gradient(jax.tree.map(lambda a: a[0], inputs))
    first_layer = jax.tree.map(lambda a: a[0], params)
    traced = jax.make_jaxpr(partial(_apply_and_check, layer_fn))(first_layer, idle_input)
    # JAX 0.10 cannot transpose a loop over a value that still has its type from outside the
    # shard_map. Multiplying by one gives it the type that it has inside.
    consts = [c * jnp.ones((), c.dtype) if _is_inexact_tracer(c) else c for c in traced.consts]

    def apply_layer(layer: PyTree, h: PyTree) -> PyTree:
        y = compat.eval_jaxpr(traced.jaxpr, consts, *jax.tree.leaves((layer, h)))
        return jax.tree.unflatten(jax.tree.structure(h), y)

    apply_stage = partial(_scan_layers, apply_layer)
    if any(map(_is_inexact_tracer, consts)):
        # The gradients of closed-over values cannot be masked. To keep them finite, an idle
        # stage reruns its real first input, which this loop carries to it.
        def warm_up(_: jax.Array, h: PyTree) -> PyTree:
            return lax.stop_gradient(select_input(0, send_to_next_stage(apply_stage(params, h))))

        idle_input = lax.fori_loop(0, stages - 1, warm_up, idle_input)

    def run_step(received: PyTree, step: jax.Array) -> tuple[PyTree, PyTree]:
        active = (step >= stage) & (step < stage + microbatches)
        h = _tree_where(active, select_input(step, received), idle_input)
        y = apply_stage(jax.tree.map(partial(_stop_gradient_unless, active), params), h)
        return send_to_next_stage(y), y

    _, outputs = lax.scan(run_step, idle_input, jnp.arange(steps))

    def broadcast_from_last_stage(ys: jax.Array) -> jax.Array:
        kept = _tree_where(stage == stages - 1, ys[stages - 1 :], jnp.zeros_like(ys[stages - 1 :]))
        return merge_microbatches(all_reduce(kept, axes).astype(ys.dtype))

    return jax.tree.map(broadcast_from_last_stage, outputs)


def _scan_layers(layer_fn: LayerFn, params: PyTree, h: PyTree) -> PyTree:
    return lax.scan(lambda h, layer: (layer_fn(layer, h), None), h, params)[0]


def _apply_and_check(layer_fn: LayerFn, layer: PyTree, h: PyTree) -> PyTree:
    """Returns ``layer_fn(layer, h)``, or raises if it updates ``layer`` or changes ``h``'s type."""
    leaves = jax.tree.leaves(layer)
    y = layer_fn(layer, h)
    if not has_same_leaves(layer, leaves):
        raise ValueError(
            "layer_fn updated the state of its layer, which would be lost. Keep it pure: use "
            "running statistics, and pass random keys in stacked_params or x."
        )
    before, after = (jax.tree.map(lambda a: (a.shape, a.dtype.name), t) for t in (h, y))
    if before != after:
        raise ValueError(f"layer_fn turned {before} into {after}. Keep shapes and dtypes.")
    return y


def _get_leading_size(name: str, tree: PyTree) -> int:
    shapes = [leaf.shape for leaf in jax.tree.leaves(tree)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"{name} has shapes {shapes}. Give its arrays one leading dimension.")
    return shapes[0][0]


def _tree_where(condition: jax.Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    return jax.tree.map(partial(jnp.where, condition), on_true, on_false)


def _is_inexact_tracer(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)


def _stop_gradient_unless(active: jax.Array, x: jax.Array) -> jax.Array:
    return _mask_tangent(active, x) if jnp.issubdtype(x.dtype, jnp.inexact) else x


@jax.custom_jvp
def _mask_tangent(active: jax.Array, x: jax.Array) -> jax.Array:
    """Returns ``x``, with a zero tangent unless ``active``.

    An idle stage may compute NaN, and its zero cotangent times NaN is NaN. A select drops that.
    """
    return x


@_mask_tangent.defjvp
def _mask_tangent_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (active, x), (_, tangent) = primals, tangents
    return x, jnp.where(active, tangent, 0)

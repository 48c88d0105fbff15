"""Per-shard code on our functions, beside the same thing hand-written with ``shard_map``."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax

from benchmarks.cases import Workload
from benchmarks.functions import compare_functions, normal
from flax_xla_ops import nnx, ops, spmd

AXIS = "data"
ROWS, COLUMNS = P(AXIS), P(None, AXIS)


def mlp_by_hand(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    def local(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        return lax.psum(jnp.tanh(x @ up) @ down, AXIS)

    return jax.shard_map(local, in_specs=(P(), COLUMNS, ROWS), out_specs=P())(x, up, down)


def mlp_on_shards(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    ups, downs = spmd.full_to_shard((up, down), (COLUMNS, ROWS))
    hidden = spmd.per_shard(jnp.tanh)(x @ ups)
    return spmd.shard_to_full(spmd.all_reduce(hidden @ downs, AXIS), P())


def mlp_of_layers(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    def layer(kind: Any, kernel: jax.Array) -> Any:
        options = {"use_bias": False, "kernel_init": lambda *_: kernel, "rngs": nnx.Rngs(0)}
        return kind(*kernel.shape, AXIS, **options)

    return layer(nnx.RowParallelLinear, down)(jnp.tanh(layer(nnx.ColumnParallelLinear, up)(x)))


def linear_norm_relu(x: jax.Array, kernel: jax.Array, norm: Callable[..., Any]) -> jax.Array:
    return jax.nn.relu(norm(x @ kernel))


def norm_by_hand(x: jax.Array, kernel: jax.Array) -> jax.Array:
    local = partial(linear_norm_relu, norm=lambda y: ops.batch_norm(y, axis_name=AXIS)[0])
    return jax.shard_map(local, in_specs=(ROWS, P()), out_specs=ROWS)(x, kernel)


def norm_per_shard(x: jax.Array, kernel: jax.Array) -> jax.Array:
    norm = nnx.BatchNorm(kernel.shape[1], use_scale=False, use_bias=False, rngs=nnx.Rngs(0))
    return nnx.PerShard(linear_norm_relu, (ROWS, P()), ROWS)(x, kernel, norm=norm)


def stencil(extended: jax.Array) -> jax.Array:
    return jnp.tanh(extended[:-2] + extended[2:] - 2 * extended[1:-1])


def halos_by_hand(x: jax.Array) -> jax.Array:
    def local(x: jax.Array) -> jax.Array:
        down = [(i - 1, i) for i in range(1, lax.axis_size(AXIS))]
        before = lax.ppermute(x[-1:], AXIS, down)
        after = lax.ppermute(x[:1], AXIS, [pair[::-1] for pair in down])
        return stencil(jnp.concatenate([before, x, after]))

    return jax.shard_map(local, in_specs=ROWS, out_specs=ROWS)(x)


def halos_on_shards(x: jax.Array) -> jax.Array:
    extended = spmd.halo_exchange(spmd.full_to_shard(x, ROWS), AXIS, 1)
    return spmd.shard_to_full(spmd.per_shard(stencil)(extended), ROWS)


def sharded_weights_by_hand(x: jax.Array, kernel: jax.Array) -> jax.Array:
    def local(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return x @ lax.all_gather(kernel, AXIS, tiled=True)

    return jax.shard_map(local, in_specs=ROWS, out_specs=ROWS)(x, kernel)


def sharded_weights_on_shards(x: jax.Array, kernel: jax.Array) -> jax.Array:
    xs, kernels = spmd.full_to_shard((x, kernel), ROWS)
    return spmd.shard_to_full(xs @ spmd.all_gather(kernels, AXIS, varying=True), ROWS)


MICROBATCHES = 8


def dense(kernel: jax.Array, h: jax.Array) -> jax.Array:
    return jnp.tanh(h @ kernel)


def pipeline_by_hand(kernels: jax.Array, x: jax.Array) -> jax.Array:
    def local(kernels: jax.Array, feed: jax.Array) -> jax.Array:
        stages, stage = lax.axis_size(AXIS), lax.axis_index(AXIS)
        feed = lax.pcast(feed, AXIS, to="varying")

        def turn(handed: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
            h = jnp.where(stage == 0, feed[index % MICROBATCHES], handed)
            h, _ = lax.scan(lambda h, kernel: (dense(kernel, h), None), h, kernels)
            return lax.ppermute(h, AXIS, [(i - 1, i) for i in range(1, stages)]), h

        _, made = lax.scan(turn, jnp.zeros_like(feed[0]), jnp.arange(MICROBATCHES + stages - 1))
        return lax.psum(jnp.where(stage == stages - 1, made[stages - 1 :], 0), AXIS)

    mapped = jax.shard_map(local, in_specs=(ROWS, P()), out_specs=P())
    return mapped(kernels, x.reshape(MICROBATCHES, -1, x.shape[1])).reshape(x.shape)


def pair(by_hand: Any, ours: Any, *arrays: tuple[tuple[int, ...], P]) -> Workload:
    """Runs the forward pass, and the gradient with respect to every argument."""

    def step(f: Any) -> Any:
        return jax.value_and_grad(lambda *args: (f(*args) ** 2).sum(), range(len(arrays)))

    def arguments() -> tuple[jax.Array, ...]:
        return tuple(spmd.shard(normal(*shape) / 16, spec) for shape, spec in arrays)

    return compare_functions(step(by_hand), step(ours), arguments)


def make_workloads(seed: int) -> Iterator[tuple[str, Workload]]:
    if jax.sharding.get_abstract_mesh().empty:
        print("| needs --devices 2 or 4 |")
        return
    draw = random.Random(seed).choice
    for rows, width in (draw((32, 64)), draw((64, 96))), (draw((512, 768)), draw((384, 512))):
        size, x, square = f"({rows}, {width})", (rows, width), (width, width)
        mlp = (x, P()), ((width, 4 * width), COLUMNS), ((4 * width, width), ROWS)
        yield f"tensor-parallel MLP on Shards {size}", pair(mlp_by_hand, mlp_on_shards, *mlp)
        yield f"tensor-parallel layers {size}", pair(mlp_by_hand, mlp_of_layers, *mlp)
        tall = ((8 * rows, width), ROWS)
        yield f"PerShard batch norm {size}", pair(norm_by_hand, norm_per_shard, tall, (square, P()))
        yield f"halos {size}", pair(halos_by_hand, halos_on_shards, tall)
        both = (sharded_weights_by_hand, sharded_weights_on_shards)
        yield f"gathered weights {size}", pair(*both, (x, ROWS), (square, ROWS))
        staged = partial(spmd.pipeline, dense, axis_name=AXIS, microbatches=MICROBATCHES)
        yield f"pipeline {size}", pair(pipeline_by_hand, staged, ((8, *square), ROWS), (x, P()))

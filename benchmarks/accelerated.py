"""Times stock training steps, the same under ``accelerate``, and the same on our layers."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState

import flax_xla_ops.nnx
from benchmarks.flax_networks import build_network
from benchmarks.networks import CLASSES, Network
from benchmarks.timing import measure_medians
from flax_xla_ops import accelerate, ops

Step = Callable[[], Any]
"""Trains for one step, and returns what to wait for."""

_FAMILIES = ("mobilenet", "resnet", "resnext", "convnext", "encoder-decoder")
_OUR_LAYERS = {
    name: getattr(flax_xla_ops.nnx, name) for name in ("Conv", "ConvTranspose", "max_pool")
}


def cross_entropy(logits: jax.Array) -> jax.Array:
    labels = jax.random.randint(jax.random.key(1), logits.shape[:-1], 0, CLASSES)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def make_images(network: Network) -> jax.Array:
    return jax.random.normal(jax.random.key(0), (network.batch, *network.image, 3))


def nnx_step(network: Network, ours: bool, wrap: Callable[..., Any]) -> Step:
    layers: Any = SimpleNamespace(**vars(nnx) | _OUR_LAYERS) if ours else nnx
    model = build_network(network, layers)
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    @nnx.jit
    def step(model: Any, optimizer: nnx.Optimizer, images: jax.Array) -> jax.Array:
        loss, grads = nnx.value_and_grad(lambda model: cross_entropy(model(images)))(model)
        optimizer.update(model, grads)
        return loss

    return partial(wrap(step), model, optimizer, make_images(network))


class Separable(linen.Module):
    """Depthwise-separable stages, with BatchNorm, dropout and both kinds of pool."""

    width: int
    ours: bool

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        pools: Any = ops if self.ours else linen
        hook = ops.conv_general_dilated if self.ours else None

        def conv_norm(x: jax.Array, features: int, size: int, groups: int = 1) -> jax.Array:
            conv = linen.Conv(
                features, (size, size), feature_group_count=groups, conv_general_dilated=hook
            )
            return linen.relu(linen.BatchNorm(use_running_average=False)(conv(x)))

        x = pools.max_pool(conv_norm(x, self.width, 3), (3, 3), (2, 2), "SAME")
        for stage, pool in enumerate((pools.avg_pool, pools.max_pool, pools.avg_pool), 1):
            x = conv_norm(conv_norm(x, x.shape[-1], 3, x.shape[-1]), self.width << stage, 1)
            x = linen.Dropout(0.1, deterministic=False)(pool(x, (2, 2), (2, 2)))
        return linen.Dense(CLASSES)(x.mean((1, 2)))


def linen_step(network: Network, ours: bool, wrap: Callable[..., Any]) -> Step:
    model, images = Separable(network.width, ours), make_images(network)
    variables = jax.jit(model.init)(jax.random.key(0), images[:1])
    state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=optax.adam(1e-3))
    carried = [state, variables["batch_stats"]]

    @wrap
    @jax.jit
    def step(state: TrainState, batch_stats: Any, images: jax.Array) -> Any:
        def loss(params: Any) -> Any:
            variables = {"params": params, "batch_stats": batch_stats}
            rngs = {"dropout": jax.random.fold_in(jax.random.key(2), state.step)}
            logits, changed = state.apply_fn(variables, images, rngs=rngs, mutable="batch_stats")
            return cross_entropy(logits), changed["batch_stats"]

        grads, new_stats = jax.grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads), new_stats

    def run() -> Any:
        carried[:] = step(*carried, images)
        return carried

    return run


def make_cases(seed: int) -> Iterator[tuple[str, Callable[..., Step]]]:
    for family in _FAMILIES:
        network = Network.draw(family, seed)
        yield f"NNX {network}", partial(nnx_step, network)
    network = Network.draw("mobilenet", seed)
    name = f"Linen separable w{network.width}, {(network.batch, *network.image)}"
    yield name, partial(linen_step, network)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerated", description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--seed", type=int, default=0, help="draws every size")
    parser.add_argument("--seconds", type=float, default=5.0, help="timing for each case")
    options = parser.parse_args()

    print(f"JAX {jax.__version__}, seed {options.seed}. Stock BatchNorm throughout.\n")
    print("| step | stock, ms | accelerated, ms | our layers, ms | speed-up | against our layers |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, build in make_cases(options.seed):
        if options.only not in name:
            continue
        steps = [build(False, lambda f: f), build(False, accelerate), build(True, lambda f: f)]
        runs = [lambda step=step: jax.block_until_ready(step()) for step in steps]
        stock, fast, ours = (1e3 * seconds for seconds in measure_medians(runs, options.seconds))
        print(
            f"| {name} | {stock:.1f} | {fast:.1f} | {ours:.1f} "
            f"| {stock / fast:.2f}x | {fast / ours - 1:+.0%} |",
            flush=True,
        )
        jax.clear_caches()


if __name__ == "__main__":
    main()

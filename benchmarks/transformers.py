"""A GPT's training step, and its parts."""

import random
from collections.abc import Iterator
from functools import partial
from operator import methodcaller
from types import ModuleType
from typing import Any

import flax.nnx
import jax
import jax.numpy as jnp
import optax

from benchmarks.cases import Case, PeerWorkload, Setting
from benchmarks.functions import compare_functions, compare_libraries, normal
from benchmarks.steps import training_step
from flax_xla_ops import nnx, ops, spmd
from flax_xla_ops.models import GPT

VOCABULARY, CONTEXT = 50_000, 1024


def make_cases(setting: Setting) -> Iterator[Case]:
    pick, dtype = random.Random(setting.seed).choice, setting.dtype
    width, batch = pick((192, 256, 384)), (setting.batch or pick((2, 4))) * setting.scale
    sizes = {"width": width, "depth": pick((2, 4)), "heads": width // pick((32, 64))}
    name = "GPT w{width} d{depth} h{heads}".format(**sizes) + f", {(batch, CONTEXT)}"
    build = methodcaller("GPT", VOCABULARY, CONTEXT, **sizes)
    yield Case(
        name,
        partial(_gpt, sizes, batch, dtype),
        PeerWorkload(build, (batch, CONTEXT), dtype, "training", vocabulary=VOCABULARY),
    )

    heads = pick((4, 8))
    for tokens, options in [
        (pick((64, 100)), {"is_causal": True}),
        (pick((384, 512)), {}),
        (1024, {"is_causal": True}),
        (pick((2048, 3000)), {"is_causal": True, "local_window_size": 128}),
    ]:
        shape = (max(1, 4096 // tokens) * setting.scale, tokens, heads, pick((32, 64)))
        run = partial(_forward_and_backward, "dot_product_attention", options)
        workload = compare_libraries(run, *[shape] * 3, stock=jax.nn, dtype=dtype)
        yield Case(f"attention {shape}, {', '.join(options) or 'full'}", workload)

    for rows, classes in (64, 1000), (2048, VOCABULARY):
        for reduction in "mean", "none":
            yield Case(
                f"loss {(rows, width, classes)}, {reduction}",
                _loss(rows, width, classes, reduction),
            )

    shapes = (pick((1024, 2048)), side := pick((1024, 1536))), (side, pick((1024, 2048)))
    products = (partial(_product, quantize) for quantize in (None, "int8"))
    yield Case(
        f"int8 einsum {shapes}", compare_functions(*products, lambda: [normal(*s) for s in shapes])
    )
    for length in 256, 4096, 65_536:
        yield Case(f"cache write at length {length}", partial(_cache_write, length, dtype))


def _gpt(sizes: dict[str, int], batch: int, dtype: str, library: ModuleType) -> Any:
    model = GPT(VOCABULARY, CONTEXT, **sizes, dtype=dtype, layers=library, rngs=nnx.Rngs(0))
    tokens = jax.random.randint(jax.random.key(0), (2, batch, CONTEXT), 0, VOCABULARY)
    return training_step(model, GPT.total_loss, *spmd.shard(list(tokens), jax.P("data")))


def _forward_and_backward(
    name: str, options: dict[str, Any], library: ModuleType, *arrays: Any
) -> Any:
    y, pull_back = jax.vjp(partial(getattr(library, name), **options), *arrays)
    return y, pull_back(y)


def _product(quantize: str | None, *arrays: jax.Array) -> Any:
    y, pull_back = jax.vjp(partial(ops.einsum, "ij,jk->ik", quantize=quantize), *arrays)
    return y, pull_back(y)


def _loss(rows: int, width: int, classes: int, reduction: str) -> Any:
    def stock(x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(x @ kernel, labels).mean()

    def ours(*arrays: jax.Array) -> jax.Array:
        return ops.linear_cross_entropy(*arrays, reduction=reduction).mean()

    def arrays() -> Any:
        return normal(rows, width), normal(width, classes) / width, jnp.arange(rows) % classes

    return compare_functions(*(jax.value_and_grad(f, (0, 1)) for f in (stock, ours)), arrays)


def _cache_write(length: int, dtype: str, library: ModuleType) -> Any:
    """Stock has one position for all rows, and ours one for each."""
    cache = nnx.DynamicUpdateSlice((4, length, 256), 1, dtype=dtype, ring=True)

    def write(cache: Any, x: jax.Array) -> Any:
        if library is flax.nnx:
            start = (0, cache.position[0] % length, 0)
            cache.buffer[...] = jax.lax.dynamic_update_slice(cache.buffer[...], x, start)
            cache.position[...] += 1
        else:
            cache(x)
        return [cache]

    write.carries = 1
    return write, (cache, normal(4, 1, 256, dtype=dtype))

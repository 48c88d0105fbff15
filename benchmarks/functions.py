"""The other ops, each beside the nearest thing that stock JAX offers."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import flax.nnx
import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.cases import Workload
from flax_xla_ops import ops, xla

Function = Callable[..., Any]
ELEMENTS = lax.ScatterDimensionNumbers((), (0,), (0,))


def normal(*shape: int, dtype: Any = "float32") -> jax.Array:
    return jax.random.normal(jax.random.key(len(shape)), shape, dtype)


def gradient(f: Function) -> Function:
    """Returns a function that gives a loss on ``f``, and its first argument's gradient."""
    return jax.value_and_grad(lambda *args: (f(*args) ** 2).sum())


def compare_functions(
    stock: Function, ours: Function, make: Callable[[], tuple[Any, ...]]
) -> Workload:
    return lambda library: (stock if library is flax.nnx else ours, make())


def compare_libraries(
    f: Function, *shapes: tuple[int, ...], stock: ModuleType = lax, **dtype: Any
) -> Workload:
    """Compares ``f(library, *arrays)`` with stock's functions and with ours."""
    return compare_functions(
        partial(f, stock), partial(f, ops), lambda: tuple(normal(*s, **dtype) for s in shapes)
    )


def row_updates(library: ModuleType, rows: jax.Array) -> Any:
    def fill(rows: jax.Array) -> jax.Array:
        def write(index: jax.Array, buffer: jax.Array) -> jax.Array:
            return library.dynamic_update_slice(buffer, rows[index][None] ** 2, (index, 0))

        return lax.fori_loop(0, len(rows), write, jnp.zeros_like(rows))

    return gradient(fill)(rows)


def dense_loop(library: ModuleType, w: jax.Array, x: jax.Array, steps: int = 1000) -> Any:
    """lax cannot differentiate its while loop, so it gets the same steps as a scan."""

    def run(w: jax.Array) -> jax.Array:
        def layer(x: jax.Array) -> jax.Array:
            return jnp.tanh(x @ w / 12)

        if library is lax:
            return lax.scan(lambda x, _: (layer(x), None), x, length=steps)[0]
        return ops.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, layer(s[1])), (0, x))[1]

    return gradient(run)(w)


def make_pool(reducer: Function, start: float, window: tuple[int, ...]) -> Function:
    return lambda m, x: m.reduce_window(x, start, reducer, window, [1] * x.ndim, "SAME")


def with_gradient(f: Function) -> Function:
    return lambda library, *arrays: gradient(partial(f, library))(*arrays)


def argmax(library: ModuleType, x: jax.Array) -> Any:
    def larger(a: Any, b: Any) -> Any:
        return jax.tree.map(partial(jnp.where, a[0] >= b[0]), a, b)

    return library.reduce((x, lax.broadcasted_iota(int, x.shape, 1)), (-jnp.inf, 0), larger, (1,))


def scatter_mul(library: ModuleType, x: jax.Array) -> jax.Array:
    places = jax.random.randint(jax.random.key(0), (len(x), 1), 0, len(x))
    return library.scatter_mul(x, places, x, ELEMENTS)


def make_workloads(seed: int) -> Iterator[tuple[str, Workload]]:
    pick = random.Random(seed).choice
    for rows in 250, 1024, 4000:
        yield f"gradient of {rows} row updates", compare_libraries(row_updates, (rows, 2048))
    for batch in 1, 32:
        yield (
            f"gradient of 1000 steps, batch {batch}",
            compare_libraries(dense_loop, (256, 256), (batch, 256)),
        )

    long, rows = (pick((100_000, 300_000)),), (pick((64, 256)), pick((1000, 4096)))
    for shape in (1_000_000,), long, rows, (pick((10_000, 30_000)), 8):
        yield f"sort {shape}", compare_libraries(lambda m, x: m.sort(x), shape)
    yield f"sort_key_val {rows}", compare_libraries(lambda m, x: m.sort_key_val(x, -x), rows)
    yield f"gradient of sort {rows}", compare_libraries(with_gradient(lambda m, x: m.sort(x)), rows)
    for k, dtype in (8, "float32"), (8, "bfloat16"), (500, "float32"):
        yield (
            f"top {k} of {dtype} {rows}",
            compare_libraries(lambda m, x, k=k: m.top_k(x, k), rows, dtype=dtype),
        )
    yield f"xla_sort {long}", compare_functions(lax.sort, xla.xla_sort, lambda: (normal(*long),))
    by_comparator = partial(ops.sort_with, comparator=lambda a, b: abs(a) < abs(b))
    for shape in long, rows:
        by_key = compare_functions(
            lambda xs: lax.sort((abs(*xs), *xs))[1], by_comparator, lambda s=shape: ([normal(*s)],)
        )
        yield f"sort by a comparator {shape}", by_key

    yield f"argmax by reduce {rows}", compare_libraries(argmax, rows)
    log_sum = with_gradient(lambda m, x: m.reduce(x, -jnp.inf, jnp.logaddexp, (1,)))
    yield f"gradient of a logaddexp reduce {rows}", compare_libraries(log_sum, rows)
    image = (8, pick((48, 56)), pick((48, 56)), pick((32, 64)))
    maximum = with_gradient(make_pool(lax.max, -jnp.inf, (1, 3, 3, 1)))
    yield f"gradient of a max window {image}", compare_libraries(maximum, image)
    yield (
        f"gradient of a sum window {rows}",
        compare_libraries(with_gradient(make_pool(lax.add, 0.0, (1, 9))), rows),
    )
    yield f"product window {image}", compare_libraries(make_pool(lax.mul, 1.0, (1, 3, 3, 1)), image)
    yield f"scatter_mul {long}", compare_libraries(scatter_mul, long)

    for side in 4, pick((6, 8, 12)):
        stack = (pick((5000, 20_000)), side, side)
        product = with_gradient(lambda m, a: m.einsum("bij,bjk->bik", a, a))
        yield f"gradient of a batched einsum {stack}", compare_libraries(product, stack, stock=jnp)

    matrices = (pick((4, 16)), *[pick((64, 128))] * 2)
    for name, f in (
        ("eigh", lambda m, a: m.eigh(a)[1][:, 0]),
        ("svd", lambda m, a: m.svd(a)[0][:, 0]),
    ):
        yield (
            f"gradient of {name} {matrices}",
            compare_libraries(with_gradient(f), matrices, stock=jnp.linalg),
        )

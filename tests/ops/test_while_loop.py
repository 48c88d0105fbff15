"""``while_loop``'s derivatives and checkpointing, against ``lax.scan``."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flax_xla_ops import ops, xla_if, xla_while
from tests.helpers import (
    assert_close,
    assert_matches_finite_differences,
    compiled,
    mesh_of,
    normal,
    with_gradients,
)


def repeat(step, count, x, **options):
    def body(state):
        return state[0] + 1, step(state[1])

    return ops.while_loop(lambda state: state[0] < count, body, (0, x), **options)[1]


def repeat_with_scan(step, count, x):
    return lax.scan(lambda x, _: (step(x), None), x, length=count)[0]


def drift(w, x):
    return x + jnp.sin(w @ x) / 50


def test_squaring():
    assert jax.grad(lambda x: ops.while_loop(lambda x: x < 10, lambda x: x * x, x))(2.0) == 32


@pytest.mark.parametrize("checkpoints", [4, 32])
def test_every_trip_count_matches_scan(checkpoints):
    w, x = normal(3, 3), normal(3)

    @jax.jit
    def gradients(count):
        loop = partial(repeat, checkpoints=checkpoints)
        return with_gradients(lambda w, x: loop(partial(drift, w), count, x))(w, x)

    @jax.jit
    def masked_scan_gradients(count):
        def loop(w, x):
            return lax.scan(lambda x, on: (jnp.where(on, drift(w, x), x), None), x, live)[0]

        live = jnp.arange(600) < count
        return with_gradients(loop)(w, x)

    for count in *range(72), 561, 562, 600:
        assert_close(gradients(count), masked_scan_gradients(count), 1e-4)


@pytest.mark.usefixtures("float64")
def test_a_long_loop_needs_no_more_memory_than_its_checkpoints():
    def total(rate, x, count):
        return repeat(lambda x: x * rate, count, x).sum()

    x, rate, count = np.ones(64), 1 + 1e-5, 100_000
    gradient = compiled(jax.grad(total), rate, x, count)
    np.testing.assert_allclose(gradient(rate, x, count), 64 * count * rate ** (count - 1), 1e-9)
    assert gradient.memory_analysis().temp_size_in_bytes < 2 * 65 * x.nbytes


@pytest.mark.parametrize(("count", "checkpoints"), [(30, 32), (100, 4), (1000, 32)])
def test_recomputes_no_more_than_the_binomial_optimum(count, checkpoints):
    runs = []

    def step(x):
        jax.debug.callback(lambda: runs.append(None))
        return jnp.sin(x)

    jax.grad(lambda x: repeat(step, count, x, checkpoints=checkpoints))(1.0)
    jax.effects_barrier()
    repeats = next(r for r in range(count) if math.comb(checkpoints + r, r) >= count)
    optimum = repeats * count - math.comb(checkpoints + repeats, checkpoints + 1)
    assert len(runs) == count + optimum + count  # forward, recomputed, differentiated


@pytest.mark.slow
@pytest.mark.parametrize("gradient_inside", [False, True])
def test_vmap_with_different_trip_counts(gradient_inside):
    w, xs, counts = normal(3, 3), normal(4, 3), [0, 50, 1, 7]

    def loss(w, x, count, loop=repeat):
        return loop(partial(drift, w), count, x).sum()

    each = [
        jax.grad(loss, (0, 1))(w, *pair, repeat_with_scan) for pair in zip(xs, counts, strict=True)
    ]
    w_grads, x_grads = (np.stack(parts) for parts in zip(*each, strict=True))
    over_batch = partial(jax.vmap, in_axes=(None, 0, 0))
    if gradient_inside:
        assert_close(
            over_batch(jax.grad(loss, (0, 1)))(w, xs, np.array(counts)), (w_grads, x_grads)
        )
    else:
        got = jax.grad(lambda *a: over_batch(loss)(*a, np.array(counts)).sum(), (0, 1))(w, xs)
        assert_close(got, (w_grads.sum(0), x_grads))


def test_an_example_that_has_finished_adds_no_nan():
    def count_down(scale, x):
        return ops.while_loop(lambda x: x > 0, lambda x: scale * jnp.sqrt(x) - 1, x)

    xs = jnp.array([1.0, 90.0, -1.0, 0.0])
    each = [jax.grad(count_down, (0, 1))(1.0, x) for x in xs]
    got = jax.vmap(jax.grad(count_down, (0, 1)), (None, 0))(1.0, xs)
    assert np.isfinite(got).all()
    np.testing.assert_allclose(np.transpose(got), each, 1e-6)


def test_shards_may_take_different_numbers_of_steps():
    def loop(w, x):
        return ops.while_loop(lambda x: x.sum() < 9, lambda x: x + 1 + jnp.sin(x @ w) / 2, x)

    w, x = normal(2, 2), np.array([[0, 0], [9, 9], [-40, 1], [3, 4]], "float32")
    with mesh_of():
        mapped = jax.shard_map(loop, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
        got = jax.jit(with_gradients(mapped))(w, x)
    assert_close(got, with_gradients(jax.vmap(loop, (None, 0)))(w, x))


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_state_off_the_derivatives_path_adds_no_nan(differentiate):
    """The error ends at 0 and the clock starts there, where each has an infinite slope."""

    def root(a):
        def step(state):
            x, _, clock = state
            better = (x + a / x) / 2 + 0 * jnp.sqrt(clock)
            return better, jnp.sqrt((better - x) ** 2), clock + 1

        return ops.while_loop(lambda state: state[1] > 0, step, (a, 1.0, 0.0))[0]

    np.testing.assert_allclose(differentiate(root)(4.0), 0.25, 1e-6)


@pytest.mark.slow
def test_pytrees_keys_and_custom_rules():
    @jax.custom_vjp
    def doubled(x):
        return x

    doubled.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    def run(loop, w, x):
        def step(state):
            key, noise = jax.random.split(state["key"])
            x = doubled(state["x"]) * w + jax.random.normal(noise, state["x"].shape)
            return state | {"key": key, "x": jnp.sin(x), "flag": ~state["flag"]}

        state = {"key": jax.random.key(0), "x": x, "flag": jnp.array(True), "same": w}
        last = loop(step, 5, state)
        return last["x"] * last["same"]

    ours, stock = (with_gradients(partial(run, loop)) for loop in (repeat, repeat_with_scan))
    assert_close(ours(normal(3), normal(3, seed=1)), stock(normal(3), normal(3, seed=1)))


def test_nested_complex_loops():
    def run(w, x):
        return repeat(lambda x: repeat(lambda y: jnp.sin(y * w) + x, 3, x), 2, x)

    assert_matches_finite_differences(run, 0.3 + 0.1j, normal(2) * 0.5j)


def test_a_bound_that_only_the_condition_reads_has_no_gradient():
    def run(bound):
        return ops.while_loop(lambda x: x < bound, lambda x: 2 * x, 1.0)

    assert jax.value_and_grad(run)(5.0) == (8, 0)


def test_the_gradient_of_a_low_precision_closure_is_summed_in_float32():
    one = jnp.ones((), "bfloat16")
    assert jax.grad(lambda w: repeat(lambda x: x + w, 1000, one))(one) == 1000


def test_gradients_through_if_inside_while():
    def run(x, w):
        def body(i, x):
            return i + 1, xla_if(i % 2 == 0, [x], lambda x: x * w, jnp.sin, [x.dtype])[0]

        return xla_while([0, x], lambda i, _: 5 - i, body)[1]

    assert_matches_finite_differences(run, normal(3), 0.7)
    x = normal(3)
    assert_close(run(x, 2.0), 2 * np.sin(2 * np.sin(2 * x)))


def test_undifferentiated_it_compiles_to_the_same_loop_as_lax():
    def instructions(loop):
        text = compiled(lambda x: loop(lambda x: x[0] < 9, lambda x: x * x, x), normal(4)).as_text()
        return text.count(" = ")

    assert instructions(ops.while_loop) == instructions(lax.while_loop)


def test_too_few_checkpoints():
    with pytest.raises(ValueError, match=r"checkpoints is 1\. Pass an integer of at least 4"):
        repeat(jnp.sin, 3, 1.0, checkpoints=1)


def test_refs():
    total = jax.new_ref(0.0)

    def step(x):
        total[...] += x
        return x + 1

    assert ops.while_loop(lambda x: x < 4, step, 0.0) == 4
    assert total[...] == 6


def test_a_python_number_in_the_state_takes_the_bodys_dtype():
    one = jnp.ones((), "bfloat16")
    (total,) = xla_while([0.0], lambda total: total < 3, lambda total: total + one)
    assert (total, total.dtype) == (3, one.dtype)

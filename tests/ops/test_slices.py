"""``dynamic_slice`` and ``dynamic_update_slice``: overlap, clamping and in-place gradients."""

import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from flax_xla_ops import ops, xla
from tests.helpers import assert_close, compiled, mesh_of, normal, with_gradients

pytestmark = pytest.mark.optimised


@pytest.mark.slow
@given(st.data())
def test_matches_lax(data):
    shape = data.draw(st.lists(st.integers(1, 4), max_size=3))
    sizes = [data.draw(st.integers(0, size)) for size in shape]
    starts = jnp.array([data.draw(st.integers(-6, 6)) for _ in shape], "int32")
    options = {"allow_negative_indices": data.draw(st.booleans())}

    def run(library, x, update):
        part = library.dynamic_slice(x, starts, sizes, **options)
        return library.dynamic_update_slice(x, part * update, starts, **options)

    arrays = normal(*shape), normal(*sizes, seed=1)
    assert_close(*(jax.jit(with_gradients(partial(run, m)))(*arrays) for m in (ops, lax)))


WRITES = {
    "update": lambda y, part: ops.dynamic_update_slice(y, part, (1,)),
    "traced": lambda y, part: xla.xla_dynamic_update_slice(y, part, y[:1].astype(int)),
    "scatter": lambda y, part: xla.xla_scatter(
        y, [1], part, lambda _, b: b, lax.ScatterDimensionNumbers((0,), (), (0,)), False
    ),
}


@pytest.mark.slow(except_for=["4-float32-shift-update"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize(
    "read", [lambda y: y[:-1], lambda y: 2 * y[:0:-1]], ids=["shift", "reverse"]
)
@pytest.mark.parametrize(("size", "dtype"), [(4, "float32"), (5000, "float32"), (64, "int32")])
def test_an_update_may_overlap_its_own_buffer(write, read, size, dtype):
    def run(x):
        y = x + 1
        return write(y, read(y))[None]

    x = np.arange(size, dtype=dtype)
    want = np.concatenate([[1], read(x + 1)])
    np.testing.assert_array_equal(jax.jit(run)(x)[0], want)
    if dtype == "float32":
        tangent = jax.jit(lambda x, t: jax.jvp(run, (x,), (t + 1,))[1])(x, x)
        np.testing.assert_array_equal(tangent[0], want)


def fill_rows(rows):
    def step(buffer, item):
        index, row = item
        return ops.dynamic_update_slice(buffer, row[None] ** 2, (index, 0)), None

    return lax.scan(step, jnp.ones_like(rows), (jnp.arange(len(rows)), rows))[0]


def run_recurrence(rows):
    def step(index, buffer):
        row = ops.dynamic_slice(buffer, (index - 1, 0), (1, rows.shape[1]))
        return ops.dynamic_update_slice(buffer, jnp.sin(row), (index, 0))

    return lax.fori_loop(1, len(rows), step, rows)


IN_PLACE = list(itertools.product([fill_rows, run_recurrence], ["float32", "float16"]))
if jax.__version_info__ >= (0, 12):  # Older XLA converts the full array for a bfloat16 write.
    IN_PLACE.append((fill_rows, "bfloat16"))


@pytest.mark.parametrize(("loop", "dtype"), IN_PLACE)
def test_gradients_in_a_loop_touch_the_buffer_only_in_place(loop, dtype):
    gradient = jax.grad(lambda rows: (loop(rows) ** 2).sum())
    text = compiled(gradient, normal(37, 24, dtype=dtype)).as_text()
    for body in set(re.findall(r"body=(%[\w.-]+)", text)):
        instructions = re.search(rf"^{re.escape(body)} .*?^\}}", text, re.M | re.S)[0]
        full_size_ops = re.findall(
            r"%(\S+) = \w+\[37,24\]\S* (?:fusion|copy|convert|add)\(", instructions
        )
        assert all("dynamic-update-slice_fusion" in name for name in full_size_ops), full_size_ops


def test_a_clamped_slice_keeps_its_gradient_under_vmap():
    def total(x):
        starts = jnp.array([9, -9])
        read = jax.vmap(lambda at: ops.dynamic_slice(x, (at,), (1,)))(starts)
        written = jax.vmap(lambda at: ops.dynamic_update_slice(0 * x, x[1:2], (at,)))(starts)
        return read.sum() + written.sum()

    assert jax.grad(total)(jnp.ones(4)).tolist() == [1, 2, 0, 1]


@pytest.mark.slow(except_for=["8-explicit"])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("start", [8, -9, 3])
def test_starts_are_clamped_on_a_sharded_dimension(kind, start):
    def run(library, x, update, start):
        written = library.dynamic_update_slice(x, update, (start,))
        return written * library.dynamic_slice(x, (start,), (1,))

    x, update = normal(8), normal(1)
    want = with_gradients(partial(run, lax, start=start))(x, update)
    with mesh_of(kind):
        step = jax.jit(lambda x, u, at: with_gradients(partial(run, ops, start=at))(x, u))
        assert_close(step(jax.device_put(x, jax.P("d")), update, start), want)


def test_a_start_beyond_int32_is_clamped():
    starts = np.array([2**40 + 1, -(2**40) + 1])
    assert xla.xla_dynamic_slice(np.arange(9).reshape(3, 3), starts, [1, 1]).item() == 6

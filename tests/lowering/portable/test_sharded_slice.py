"""Dynamic slices of sharded arrays: lax's one-device results, and the bytes that are sent."""

import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from flax_xla_ops import ops
from tests.helpers import assert_close, compiled, mesh_of, normal, traffic, with_gradients
from tests.ops.sharding import checked_traffic, each_on_one_mesh, eight_devices


def read_and_write(library, x, update, starts):
    part = library.dynamic_slice(x, starts, update.shape)
    return library.dynamic_update_slice(x, part * update, starts + 1)


@cache
def slice_step(library, mapped=False):
    f = partial(read_and_write, library)
    f = jax.vmap(f) if mapped else f
    return lambda x, update, at: with_gradients(lambda *two: f(*two, at))(x, update)


SLICES = {
    "rows": ((16, 4), (2, 4), P("e"), P(), [3, 0]),
    "columns, clamped": ((4, 128), (4, 3), P(None, "e"), P(), [7, 999]),
    "both dimensions": ((16, 16), (3, 3), P("d", "e"), P(), [6, -99]),
    "two axes on one dimension": ((64, 16), (3, 16), P(("e", "d")), P(), [-10, 0]),
    "a sharded update": ((64, 16), (4, 16), P("e"), P("e"), [14, 0]),
    "the other dimension": ((8, 16), (8, 5), P("e"), P("e"), [0, 2]),
}


@pytest.mark.slow(except_for=["both dimensions-mixed"])
@each_on_one_mesh(SLICES)
def test_only_the_slice_is_sent(name, kind):
    shape, sizes, spec, update_spec, starts = SLICES[name]
    arrays = normal(*shape), normal(*sizes, seed=2), np.int32(starts)
    steps = slice_step(ops), slice_step(lax)
    sent = checked_traffic(*steps, arrays, (spec, update_spec, P()), kind)
    # Two reads, and more slices to share wherever the update or its gradient is sharded.
    slices = {"the other dimension": 0, "both dimensions": 4, "a sharded update": 5}.get(name, 2)
    assert set(sent) <= {"all-reduce"}
    assert sum(sent.values()) <= slices * arrays[1].nbytes


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("traced", [True, False])
def test_two_rows_with_the_mesh_known_only_from_the_operand(kind, traced):
    def run(x, rows, start):
        at = (start if traced else 3, 0)
        return ops.dynamic_slice(x, at, (2, 4)), ops.dynamic_update_slice(x, rows, at)

    x, rows = normal(16, 4), normal(2, 4)
    with mesh_of(kind):
        placed = jax.device_put(x, P("d"))
    assert_close(run(placed, rows, 3), (x[3:5], np.vstack([x[:3], rows, x[5:]])))
    assert traffic(run, placed, rows, 3) == {"all-reduce": rows.nbytes}


def test_a_mesh_that_only_the_compiler_sees():
    with mesh_of():
        sharding = jax.NamedSharding(jax.sharding.get_mesh(), P("d"))
    write = jax.jit(
        lambda x, at: ops.dynamic_update_slice(x, jnp.ones((2, 4)), (at, 0)),
        in_shardings=(sharding, None),
    )
    assert traffic(write, normal(16, 4), 3) == {}


@pytest.mark.slow(except_for=["mixed-P('e', 'd')-1"])
@pytest.mark.parametrize(
    ("kind", "spec", "slices"),
    [
        ("explicit", P("d", None, "e"), 0),
        ("auto", P("d", "e"), 1),
        ("mixed", P("e", "d"), 1),
    ],
    ids=str,
)
def test_a_cache_with_a_position_for_each_row(kind, spec, slices):
    starts = np.int32([[at, 0, 0] for at in (0, 6, 7, 12)])
    arrays = normal(4, 16, 4, 4), normal(4, 3, 4, 4), starts
    steps = slice_step(ops, mapped=True), slice_step(lax, mapped=True)
    sent = checked_traffic(*steps, arrays, (spec, P(spec[0], None, *spec[2:]), P(spec[0])), kind)
    assert set(sent) <= {"all-reduce"}
    assert sum(sent.values()) <= slices * arrays[1].nbytes


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "bfloat16", "float8_e4m3fn", "float32", "complex64"]
)
def test_rows_keep_their_bits_and_may_overlap(dtype):
    def shift(x, at):
        return ops.dynamic_update_slice(x, ops.dynamic_slice(x, (at,), (5,)), (at + 1,))

    x = np.array([1, -0.0, 3, 1e-40, 5, 0, 7, 8]).astype(jnp.dtype(dtype))
    if dtype == "complex64":
        x = np.arange(8, dtype=dtype) + 1j
    with mesh_of():
        got = jax.jit(shift)(jax.device_put(x, P("d")), np.int8(1))
    assert np.asarray(got).tobytes() == x[[0, 1, 1, 2, 3, 4, 5, 7]].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_loop_over_sharded_rows_stays_in_place(kind):
    def total(library, rows):
        def step(index, buffer):
            row = library.dynamic_slice(buffer, (index - 1, 0), (1, 24))
            return library.dynamic_update_slice(buffer, jnp.sin(row), (index, 0))

        return (lax.fori_loop(1, len(rows), step, rows) ** 2).sum()

    ours, stock = (jax.grad(partial(total, library)) for library in (ops, lax))
    rows = normal(28, 24)
    assert checked_traffic(ours, stock, [rows], [P("e")], kind) == {
        "all-reduce": 2 * rows[1:].nbytes
    }
    with eight_devices(kind):
        text = compiled(ours, jax.device_put(rows, P("e"))).as_text()
    for body in set(re.findall(r"body=(%[\w.-]+)", text)):
        instructions = re.search(rf"^{re.escape(body)} .*?^\}}", text, re.M | re.S)[0]
        full_size_ops = re.findall(r"%(\S+) = \w+\[7,24\]\S* (?:fusion|copy|add)\(", instructions)
        assert all(re.search("dynamic-update-slice|scatter", name) for name in full_size_ops), (
            full_size_ops
        )


def test_second_derivatives_of_sharded_slices():
    def penalty(library, x, update):
        def loss(x):
            return jnp.sin(read_and_write(library, x, update, jnp.array([3, 0]))).sum()

        return (jax.grad(loss)(x) ** 2).sum()

    steps = (jax.grad(partial(penalty, library), (0, 1)) for library in (ops, lax))
    sent = checked_traffic(*steps, [normal(16, 16), normal(2, 16)], [P("e"), P()], "auto")
    assert set(sent) == {"all-reduce"}

"""Ops on split operands: lax's one-device results, and the bytes that move."""

import inspect
import re
from functools import cache, partial
from itertools import cycle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from flax_xla_ops import ops, xla
from tests import helpers
from tests.helpers import assert_close, compiled, mesh_of, normal, traffic

KINDS = ["explicit", "auto", "mixed"]
with_gradients = cache(helpers.with_gradients)  # so that each reference compiles once


def in_turn(names):
    """Each name on one kind of mesh, which keeps the file quick."""
    return pytest.mark.parametrize(("name", "kind"), list(zip(names, cycle(KINDS))))


def eight_devices(kind):
    return mesh_of(kind, d=2, e=4)


def checked_traffic(ours, reference, arrays, specs, kind):
    """Compares ``ours`` on split arrays with ``reference`` on one device."""
    want = jax.jit(reference)(*arrays)
    with eight_devices(kind):
        placed = jax.device_put(tuple(arrays), tuple(specs))
        assert_close(jax.jit(ours)(*placed), want)
        return traffic(ours, *placed)


def read_and_write(library, x, update, starts):
    part = library.dynamic_slice(x, starts, update.shape)
    return library.dynamic_update_slice(x, part * update, starts + 1)


@cache
def block_step(library, mapped=False):
    f = partial(read_and_write, library)
    f = jax.vmap(f) if mapped else f
    return lambda x, update, at: helpers.with_gradients(lambda *two: f(*two, at))(x, update)


BLOCKS = {
    "rows": ((16, 4), (2, 4), P("e"), P(), [3, 0]),
    "columns, clamped": ((4, 128), (4, 3), P(None, "e"), P(), [7, 999]),
    "both dimensions": ((16, 16), (3, 3), P("d", "e"), P(), [6, -99]),
    "two axes on one dimension": ((64, 16), (3, 16), P(("e", "d")), P(), [-10, 0]),
    "a split update": ((64, 16), (4, 16), P("e"), P("e"), [14, 0]),
    "the other dimension": ((8, 16), (8, 5), P("e"), P("e"), [0, 2]),
}


@in_turn(BLOCKS)
def test_only_the_block_moves(name, kind):
    shape, sizes, spec, update_spec, starts = BLOCKS[name]
    arrays = normal(*shape), normal(*sizes, seed=2), np.int32(starts)
    steps = block_step(ops), block_step(lax)
    moved = checked_traffic(*steps, arrays, (spec, update_spec, P()), kind)
    # Two reads, and more blocks to share wherever the update or its gradient is split.
    blocks = {"the other dimension": 0, "both dimensions": 4, "a split update": 5}.get(name, 2)
    assert set(moved) <= {"all-reduce"}
    assert sum(moved.values()) <= blocks * arrays[1].nbytes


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


@pytest.mark.parametrize(
    ("kind", "spec", "blocks"),
    [
        ("explicit", P("d", None, "e"), 0),
        ("auto", P("d", "e"), 1),
        ("mixed", P("e", "d"), 1),
    ],
    ids=str,
)
def test_a_cache_with_a_position_for_each_row(kind, spec, blocks):
    starts = np.int32([[at, 0, 0] for at in (0, 6, 7, 12)])
    arrays = normal(4, 16, 4, 4), normal(4, 3, 4, 4), starts
    steps = block_step(ops, mapped=True), block_step(lax, mapped=True)
    moved = checked_traffic(*steps, arrays, (spec, P(spec[0], None, *spec[2:]), P(spec[0])), kind)
    assert set(moved) <= {"all-reduce"}
    assert sum(moved.values()) <= blocks * arrays[1].nbytes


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


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_loop_over_split_rows_stays_in_place(kind):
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
        whole = re.findall(r"%(\S+) = \w+\[7,24\]\S* (?:fusion|copy|add)\(", instructions)
        assert all(re.search("dynamic-update-slice|scatter", name) for name in whole), whole


def test_second_derivatives_of_split_slices():
    def penalty(library, x, update):
        def loss(x):
            return jnp.sin(read_and_write(library, x, update, jnp.array([3, 0]))).sum()

        return (jax.grad(loss)(x) ** 2).sum()

    steps = (jax.grad(partial(penalty, library), (0, 1)) for library in (ops, lax))
    moved = checked_traffic(*steps, [normal(16, 16), normal(2, 16)], [P("e"), P()], "auto")
    assert set(moved) == {"all-reduce"}


MATRIX_PRODUCT = (((1,), (0,)), ((), ()))
matmul = partial(ops.dot_general, dimension_numbers=MATRIX_PRODUCT)
CONTRACTIONS = {
    "data parallel": (matmul, "ab,bc", [P("d"), P()], P("d", None)),
    "one axis on both results": (matmul, "ab,bc", [P("d"), P(None, "d")], P("d", None)),
    "tensor parallel": (None, "ab,bc->ac", [P("d", "e"), P("e")], P("d", None)),
    "summed dimensions differ": (None, "ab,bc->ca", [P(None, "d"), P("e", "d")], P("d", None)),
    "batches differ": (None, "...b,...b", [P("d"), P("e")], P("d")),
    "three operands": (None, "ab,bc,cd->ad", [P("d"), P(None, "e"), P("e")], P("d", None)),
    "a diagonal": (None, "aa,ab->b", [P("d"), P(None, "e")], P("e")),
    "made outside the mesh": (matmul, "ab,bc", [P("d", "e"), None], P("d", None)),
    "lists of labels": (
        lambda a, b: ops.einsum(a, [0, 1], b, [1, 2], [2, 0]),
        "ab,bc->ca",
        [P("d", "e"), P("e")],
        P(None, "d"),
    ),
    "xla_dot": (
        lambda a, b: xla.xla_dot(a, b, MATRIX_PRODUCT, b""),
        "ab,bc",
        [P(None, "e"), P("e", "d")],
        P(None, "d"),
    ),
    "xla_dot_v2": (
        lambda a, b: xla.xla_dot_v2(a, b, MATRIX_PRODUCT, b"", "float32"),
        "ab,bc",
        [P("e"), P(None, "e")],
        P("e", None),
    ),
    "xla_einsum": (partial(xla.xla_einsum, equation="ab,ab->b"), "ab,ab->b", [P("d")] * 2, P(None)),
}


@pytest.mark.parametrize("name", CONTRACTIONS)
def test_gradients_arrive_in_their_operands_sharding(name):
    def derivatives(f, *arrays):
        every = range(len(arrays))
        first = jax.grad(lambda *xs: (f(*xs) ** 2).sum(), every)
        second = jax.grad(lambda *xs: sum((g**2).sum() for g in first(*xs)), every)
        return f(*arrays), first(*arrays), second(*arrays)

    ours, equation, specs, result = CONTRACTIONS[name]
    arrays = [normal(8, 8, seed=seed) for seed in range(len(specs))]
    want = jax.jit(partial(derivatives, partial(jnp.einsum, equation)))(*arrays)
    with eight_devices("explicit"):
        placed = [
            x if s is None else jax.device_put(x, s) for x, s in zip(arrays, specs, strict=True)
        ]
        got = jax.jit(partial(derivatives, ours or partial(ops.einsum, equation)))(*placed)
    assert_close(got, want)
    assert got[0].sharding.spec == result
    for gradients in got[1:]:
        for gradient, x in zip(gradients, placed, strict=True):
            assert jax.typeof(gradient).sharding.spec == jax.typeof(x).sharding.spec


@pytest.mark.parametrize("kind", ["explicit", "mixed"])
def test_a_row_parallel_product_only_sums_its_result(kind):
    a, b = normal(8, 16), normal(16, 4)
    with eight_devices(kind):
        placed = jax.device_put((a, b), (P(None, "e"), P("e")))
    assert_close(matmul(*placed), a @ b)
    assert traffic(with_gradients(matmul), *placed) == {"all-reduce": (a @ b).nbytes}


def test_out_sharding_is_obeyed():
    with eight_devices("explicit"):
        a, b = jax.device_put((normal(8, 8), normal(8, 8)), (P(None, "e"), P("e")))
        for spec in P(None, "e"), P(None, None, unreduced={"e"}):
            assert jax.typeof(ops.einsum("ab,bc", a, b, out_sharding=spec)).sharding.spec == spec


def test_contractions_have_the_signatures_of_stock():
    for ours, stock in (ops.dot_general, lax.dot_general), (ops.einsum, jnp.einsum):
        *shared, added = inspect.signature(ours).parameters.values()
        assert (shared, added.name) == ([*inspect.signature(stock).parameters.values()], "quantize")


WINDOW = (1, 3, 3, 1), (1, 2, 2, 1), "SAME"
KERNEL = normal(3, 3, 2, 4)


def conv(library, padding, x):
    numbers = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 2}
    return library.conv_general_dilated(x, KERNEL, (1, 1), padding, **numbers)


def maxima(x):
    return lax.reduce_window(x, -np.inf, lax.max, *WINDOW)


def sums(x):
    return lax.reduce_window(x, 0.0, lax.add, *WINDOW)


def to_the_maxima_by_lax(x):
    _, pull_back = jax.vjp(maxima, lax.stop_gradient(x))
    return pull_back(2 * x[:, ::2, ::2])[0]


def scattered(combine, x):
    source = 2 * lax.slice(x, [0] * 4, x.shape, WINDOW[1])
    return ops.select_and_scatter(x, lax.ge, *WINDOW, source, 0.0, combine)


SORTS = {
    "top_k": (lambda x: ops.top_k(x, 3, axis=1)[0], lambda x: lax.top_k(x, 3, axis=1)[0]),
    "sort": (partial(ops.sort, dimension=1), partial(lax.sort, dimension=1)),
    "sort_key_val": (lambda x: ops.sort_key_val(-x, x, 1)[1], lambda x: -lax.sort(-x, 1)),
    "sort_with": (lambda x: ops.sort_with([x], lax.gt, 1)[0], lambda x: -lax.sort(-x, 1)),
}
WINDOWS = {
    "max_pool": (lambda x: ops.max_pool(x, (3, 3), (2, 2), "SAME"), maxima),
    "min_pool": (lambda x: ops.min_pool(x, (3, 3), (2, 2), "SAME"), lambda x: -maxima(-x)),
    "avg_pool": (lambda x: ops.avg_pool(x, (3, 3), (2, 2), "SAME"), lambda x: sums(x) / 9),
    "reduce_window": (lambda x: ops.reduce_window(x, 0.0, lax.add, *WINDOW), sums),
    "grouped convolution": (partial(conv, ops, "SAME"), partial(conv, lax, "SAME")),
}
FOLDS = {
    "any reducer": (lambda x: ops.reduce_window(x, 0.0, lambda a, b: b + a, *WINDOW), sums),
    "select_and_scatter": (partial(scattered, lax.add), to_the_maxima_by_lax),
    "any combiner": (partial(scattered, lambda a, b: b + a), to_the_maxima_by_lax),
}
BY_EXAMPLE = SORTS | WINDOWS | FOLDS
IMAGES = normal(8, 8, 4, 4)


@in_turn(BY_EXAMPLE)
def test_examples_stay_on_their_devices(kind, name):
    steps = map(with_gradients, BY_EXAMPLE[name])
    moved = checked_traffic(*steps, [IMAGES], [P(("e", "d"))], kind)
    # A reducer of one's own pads with an element of the array.
    assert moved == ({"all-reduce": 4} if name == "any reducer" else {})


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_along_an_explicit_height_exchange_only_halos(name):
    steps = map(with_gradients, WINDOWS[name])
    moved = checked_traffic(*steps, [IMAGES], [P("d", "e")], "explicit")
    assert set(moved) == {"collective-permute"}


def test_a_convolution_may_leave_a_height_that_no_longer_divides():
    steps = (with_gradients(partial(conv, library, "VALID")) for library in (ops, lax))
    checked_traffic(*steps, [IMAGES], [P("d", "e")], "explicit")


@in_turn(SORTS)
def test_sorting_along_a_split_axis(name, kind):
    checked_traffic(*map(with_gradients, SORTS[name]), [IMAGES], [P("d", "e")], kind)


PARTLY_MANUAL = {
    "sort": SORTS["sort"],
    "select_and_scatter": FOLDS["select_and_scatter"],
    "slice": (lambda x: ops.dynamic_slice(x, (0, 3, 0, 0), (len(x), 2, 4, 4)), lambda x: x[:, 3:5]),
    "einsum": [lambda x, m=m: m.einsum("nhwc,nhwd->ncd", x, x) for m in (ops, jnp)],
}


@pytest.mark.parametrize("name", PARTLY_MANUAL)
def test_gradients_where_shard_map_leaves_an_axis_explicit(name):
    ours, reference = PARTLY_MANUAL[name]

    def mapped(x):
        return jax.shard_map(ours, in_specs=P("d"), out_specs=P("d"), axis_names={"d"})(x)

    checked_traffic(*map(with_gradients, (mapped, reference)), [IMAGES], [P("d", "e")], "explicit")

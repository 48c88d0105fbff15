"""``report`` against figures worked out by hand; ``assert_matches_one_device`` against faults."""

import inspect
from functools import partial

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from flax_xla_ops import nnx, spmd
from flax_xla_ops.spmd._report import hlo
from flax_xla_ops.spmd._report.report import Collective, Memory, Report, report
from flax_xla_ops.spmd._shards.conversions import full_to_shard
from flax_xla_ops.spmd._testing.assert_matches_one_device import assert_matches_one_device
from tests.helpers import mesh_of, normal, traffic


def per_device(f, in_specs=None, out_specs=None, **options):
    in_specs, out_specs = (P("d") if s is None else s for s in (in_specs, out_specs))
    return jax.shard_map(f, in_specs=in_specs, out_specs=out_specs, **options)


def rows(*shape, **options):
    return jax.device_put(normal(*shape, **options), P("d"))


def figures(found):
    return sorted((c.op, c.axes, c.bytes, c.count) for c in found.collectives)


def turn(x):
    return lax.ppermute(x, "d", [(i, (i + 1) % 4) for i in range(4)])


@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed"])
def test_each_collective_on_shuffled_devices(kind):
    def local(x):  # 8 x 4 float32: 128 bytes
        return (
            lax.psum(x, "a"),
            lax.all_gather(x, ("a", "b"), tiled=True),
            lax.psum_scatter(x, "b", tiled=True),
            lax.all_to_all(x, "b", 0, 0, tiled=True),
            lax.ppermute(x, "a", [(0, 1)]),
        )

    with mesh_of(kind, a=2, b=4):
        types = jax.sharding.get_mesh().axis_types
    devices = np.array(jax.devices())[[3, 1, 0, 2, 7, 5, 6, 4]].reshape(2, 4)
    mesh, spec = jax.sharding.Mesh(devices, ("a", "b"), axis_types=types), P("a", "b")
    x = jax.ShapeDtypeStruct((16, 16), "float32", sharding=jax.NamedSharding(mesh, spec))
    found = report(per_device(local, spec, spec, mesh=mesh), x)
    assert figures(found) == [
        ("all-gather", ("a", "b"), 1024, 1),
        ("all-reduce", ("a",), 128, 1),
        ("all-to-all", ("b",), 128, 1),
        ("collective-permute", ("a",), 128, 1),
        ("reduce-scatter", ("b",), 32, 1),
    ]
    assert (found.total_bytes, found.exact, found.collectives[0].op) == (1440, True, "all-gather")


@pytest.mark.parametrize("axes", [("a",), ("b",), ("a", "c")])
def test_axes_of_collectives_that_xla_inserts(axes):
    with mesh_of(a=2, b=2, c=2):
        x = jax.device_put(normal(8, 3), P(axes))
        assert figures(report(lambda x: x.sum(0), x)) == [("all-reduce", axes, 12, 1)]
        assert figures(report(lambda x: spmd.shard(x, P()), x)) == [("all-gather", axes, 96, 1)]


def test_nested_loops_multiply():
    def local(x):
        return lax.fori_loop(0, 3, lambda _, x: lax.fori_loop(0, 5, lambda _, x: turn(x), x) * 2, x)

    with mesh_of():
        found = report(per_device(local), rows(8))
        assert traffic(per_device(local), rows(8)) == {"collective-permute": 8 * 15}
    assert (figures(found), found.exact) == ([("collective-permute", ("d",), 8, 15)], True)


@pytest.mark.parametrize(
    ("local", "mark"),
    [
        (lambda x, n: lax.fori_loop(0, n, lambda _, x: turn(x), x), "Traffic per device: 8 B?"),
        (lambda x, n: lax.cond(n > 0, turn, jnp.sin, x), "Traffic per device: <=8 B"),
    ],
)
def test_counts_that_depend_on_values_say_so(local, mark):
    with mesh_of():
        found = report(per_device(local, (P("d"), P())), rows(8), np.int32(3))
    assert (found.exact, found.collectives[0].count) == (False, 1)
    assert mark in str(found)


def test_source_is_the_users_line_in_both_passes():
    def loss(layer, x):
        return jnp.sum(layer(x) ** 3, axis=1)

    line = f"{__file__}:{inspect.getsourcelines(loss)[1] + 1}"
    with mesh_of():
        layer = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        found = report(nnx.grad(lambda layer, x: loss(layer, x).sum()), layer, rows(8, 3))
    assert {c.source for c in found.collectives} == {line, f"{line} (backward)"}


@pytest.mark.parametrize("wrap", [lambda f: f, partial(nnx.jit, static_argnames="mode")])
def test_updates_to_a_module_count_but_do_not_happen(wrap):
    def step(layers, x, mode):
        assert mode == "train"
        assert layers[0].kernel is layers[1].kernel
        layers[0].kernel[...] += x.sum(0)

    with mesh_of():
        layers = nnx.List(nnx.Linear(3, 3, rngs=nnx.Rngs(0)) for _ in range(2))
        layers[1].kernel = layers[0].kernel
        before = layers[0].kernel.get_value()
        found = report(wrap(step), layers, rows(8, 3), mode="train")
    assert figures(found) == [("all-reduce", ("d",), 12, 1)]
    assert layers[0].kernel.get_value() is before


def test_memory():
    assert report(jnp.negative, normal(8, 32)) == Report([], Memory(1024, 1024, 0))
    assert str(report(lambda x: -x, normal(8, 32))) == (
        "No collectives.\n"
        "Memory per device: 2.0 KiB (arguments 1.0 KiB, outputs 1.0 KiB, temporaries 0 B)"
    )
    with mesh_of():
        x = rows(8, 32)
        memory = report(jax.jit(lambda x: -x, donate_argnums=0), x).memory
    assert (memory.arguments, memory.outputs, memory.total) == (256, 256, 256)
    assert not x.is_deleted()


def test_table_and_drawing():
    big = Collective("all-gather", ("<a>", "b"), 1024, 3, "/x/<f>.py:7 (backward)", '"><s>')
    found = Report([big, Collective("all-reduce", ("b",), 4, 1, "/x/g.py:9")], Memory(1, 2, 3))
    assert repr(found).splitlines()[:4] == [
        "collective  axes      each  count    total  source",
        "all-gather  <a>,b  1.0 KiB      3  3.0 KiB  <f>.py:7 (backward)",
        "all-reduce  b          4 B      1      4 B  g.py:9",
        "Traffic per device: 3.0 KiB",
    ]
    page = found._repr_html_()
    assert all(f"<{name}>" not in page and f"&lt;{name}&gt;" in page for name in "afs")
    assert "width:120px" in page


def read(*instructions, before=""):
    body = "".join(f"  %i.{i} = {text}\n" for i, text in enumerate(instructions))
    text = f"HloModule m\n\n{before}ENTRY %main () -> f32[] {{\n{body}}}\n"
    return hlo.transfers(text, {"a": 2, "b": 2, "c": 2}, ())


@pytest.mark.parametrize(
    ("groups", "axes"),
    [
        ("{}", "abc"),
        ("{{0,2},{1,3},{4,6},{5,7}}", "b"),
        ("{{0},{1},{2},{3},{4},{5},{6},{7}}", ""),
        ("[2,4]<=[8]", "bc"),
        ("[4,2]<=[2,4]T(1,0)", "a"),
        ("mesh['x'=2,'y'=4] {'x'}", "a"),
        ("mesh['x'=2,'y'=4] {'x','y':(2)2}", "ac"),
        ("mesh['x'=2,'y'=4] {'y':(1)2}", "b"),
        ("mesh['x'=2,'y'=4], device_ids=([2,2,2]T(1,0,2)) {'x'}", "b"),
        ("mesh['x'=4,'y'=2], device_ids=(0,4,1,5,2,6,3,7) {'y'}", "a"),
    ],
)
def test_spellings_of_groups(groups, axes):
    (found,) = read(f"f32[] all-reduce(%x), replica_groups={groups}, to_apply=%add")
    assert found.axes == tuple(axes)


@pytest.mark.parametrize(
    ("shape", "op", "size"),
    [
        ("(pred[3]{0}, /*index=1*/c128[2]{0}, token[])", "all-reduce", 35),
        ("(s4[5]{0:E(4)}, f8e4m3fn[2,3]{1,0}, f4e2m1fn[4]{0})", "all-to-all", 11),
        ("bf16[8,128]{1,0:T(8,128)(2,1)S(1)}", "all-gather", 2048),
        ("(f32[2]{0}, f32[3]{0})", "all-reduce-start", 20),
        ("((f32[2]{0}), f32[2]{0})", "all-reduce-start", 8),
        ("(f32[2,1]{1,0:T(2,1)}, f32[16,1]{1,0})", "all-gather-start", 64),
        ("((f32[1]{0}, s8[1]{0}), (f32[8]{0}, s8[8]{0}))", "all-gather-start", 40),
        ("(f32[2]{0}, f32[2]{0}, u32[]{:S(2)}, u32[]{:S(2)})", "collective-permute-start", 8),
        ("((f32[16]{0}), f32[2]{0})", "reduce-scatter-start", 8),
    ],
)
def test_types_and_asynchronous_pairs(shape, op, size):
    plain = op.removesuffix("-start")
    (found,) = read(f"{shape} {op}(%x)", f"f32[99]{{0}} {plain}-done(%i.0)")
    assert (found.op, found.bytes) == (plain, size)


def test_calls_are_counted_without_being_unrolled():
    def computation(name, *instructions):
        return f"%{name} () -> f32[] {{\n" + "".join(f"  %x = {i}\n" for i in instructions) + "}\n"

    calls = [[f"f32[] call(), to_apply=%c{i}"] * 2 for i in range(1500)]
    before = computation("c0", "f32[] all-reduce(%x)") + computation("test", "s8[] all-gather(%x)")
    before += "".join(computation(f"c{i + 1}", *twice) for i, twice in enumerate(calls))
    trips = 'backend_config={"known_trip_count":{"n":"3"}}'
    found = read(
        f"f32[] while(%x), condition=%test, body=%c1500, {trips}",
        "((), f32[]) async-start(), calls=%c0",
        "f32[] async-done(%i.1), calls=%c0",
        'f32[] add(%x, %x), metadata={op_name="a all-reduce(, calls=%c0, \\""}',
        before=before,
    )
    assert {t.op: t.runs.times for t in found} == {"all-reduce": 3 * 2**1500 + 1, "all-gather": 4}


@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed"])
def test_right_code_matches(kind):
    def product(x, w, *, key, name):
        y = per_device(lambda x, w: lax.psum(x @ w, "e"), (P("d", "e"), P("e")))(x, w)
        return {name: y, "z": y * 1j, "best": y.argmax(1), "key": jax.random.fold_in(key, 1)}, name

    with mesh_of(kind, d=2, e=2):
        x, w = jax.device_put(normal(4, 6), P("d", "e")), jax.device_put(normal(6, 3), P("e"))
        assert_matches_one_device(product, x, w, key=jax.random.key(0), name="y")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gradient_that_cancels_to_zero_matches(dtype):
    options = {"dtype": jnp.dtype(dtype), "rngs": nnx.Rngs(0)}
    with mesh_of():
        model = nnx.Sequential(flax.nnx.Linear(5, 3, **options), flax.nnx.BatchNorm(3, **options))
        step = nnx.jit(lambda model, x: model(x), donate_argnums=1)
        assert_matches_one_device(step, model, x := rows(64, 5))
    assert not x.is_deleted()
    assert not np.any(model.layers[1].mean.get_value())


def test_catches_the_gradient_of_stock_max_pool():
    def pool(library):
        return lambda x: library.max_pool(x, (3,), (1,), "SAME")

    with mesh_of():
        x = jax.device_put(np.arange(8, dtype="float32").reshape(1, 8, 1), P(None, "d"))
    assert_matches_one_device(pool(nnx), x)  # on the argument's mesh
    with pytest.raises(AssertionError, match=r"disagree.\n  gradient by args\[0\] differs"):
        assert_matches_one_device(pool(flax.nnx), x)


def test_catches_statistics_per_shard():
    def update(layer, x):
        def local(layer, x):
            layer = flax.nnx.clone(layer)
            layer(x)
            return lax.pmean(layer.var[...], "d")

        layer.var[...] = per_device(local, (P(), P("d")), P())(layer, x)

    with mesh_of(), pytest.raises(AssertionError, match=r"state args\[0\].var.* 3 of 3 values"):
        assert_matches_one_device(update, flax.nnx.BatchNorm(3, rngs=nnx.Rngs(0)), rows(8, 3))


def test_catches_a_bias_before_the_sum_even_at_zero():
    layer = per_device(lambda x, b: lax.psum(x.sum(0) + b, "d"), (P("d"), P()), P())
    with mesh_of(), pytest.raises(AssertionError, match=r"disagree.\n  gradient by kwargs\['b'\]"):
        assert_matches_one_device(lambda x, b: layer(x, b), rows(8, 3), b=np.zeros(3, "float32"))


def extra():
    """3 on the mesh and 0 on one device."""
    return jax.sharding.get_abstract_mesh().size - 1


def drifting(x):
    return per_device(lambda x: x + lax.axis_index("d"), P(), P(), check_vma=False)(x)


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (lambda x: x * (1 + 3e-5 * extra()), "float32", "output differs"),
        (lambda x: x * (1 + 0.03 * extra()), "bfloat16", "output differs"),
        (lambda x: (x.astype("bfloat16"), x + 1e-4 * extra()), "float32", r"output\[1\] differs"),
        (lambda x: x + jnp.where(x == 5, extra(), 0), "int32", r"1 of 8 .* by 3 at \(5,\): 8 on"),
        (lambda x: x * (np.nan if extra() else 1), "float32", "nan on the mesh"),
        (lambda x: x * (1 if extra() else np.inf), "float32", "differs in 8 of 8"),
        (lambda x: jax.random.key(extra()), "int32", "output differs in 1 of 2"),
        (lambda x: x[extra() :], "int32", r"shape \(5,\) on the mesh, but int32 of shape \(8,\)"),
        (lambda x: x * 1.0 if extra() else x, "int32", "output is float32"),
        (lambda x: [x] if extra() else (x,), "int32", "structure of the output"),
        (drifting, "int32", "replicas differ"),
    ],
)
def test_catches_and_names_small_faults(function, dtype, message):
    with mesh_of(), pytest.raises(AssertionError, match=message):
        assert_matches_one_device(function, np.arange(8).astype(jnp.dtype(dtype)))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_function_may_hold_the_mesh_and_arrays_on_it(kind):
    with mesh_of(kind):
        mesh, w = jax.sharding.get_mesh(), rows(8, seed=1)
        total = per_device(lambda x: lax.psum(x.sum(), "d"), out_specs=P())
        placed = jax.jit(lambda x: total(x * w), in_shardings=jax.NamedSharding(mesh, P("d")))
        assert_matches_one_device(placed, rows(8))
        with pytest.raises(AssertionError, match="output differs"):
            assert_matches_one_device(lambda x: per_device(jnp.cumsum, mesh=mesh)(x), rows(8))
        assert figures(report(total, w)) == [("all-reduce", ("d",), 4, 1)]  # still on the mesh


def test_tolerances_can_be_set():
    with mesh_of():
        assert_matches_one_device(lambda x: x * (1 + 1e-3 * extra()), rows(8), rtol=1e-2)
        assert_matches_one_device(lambda x: x + 1e-3 * extra(), rows(8), rtol=0, atol=1e-2)


def test_warns_of_what_it_cannot_compare():
    with pytest.warns(UserWarning, match="Nothing was compared"):
        assert_matches_one_device(jnp.sin, normal(8))
    with mesh_of(), pytest.warns(UserWarning, match="Gradients were not compared"):
        assert_matches_one_device(per_device(lambda x: x - lax.pmax(x.max(), "d")), rows(8))


def test_refuses_what_cannot_run_on_one_device():
    with mesh_of():
        with pytest.raises(ValueError, match="runs on the mesh, but not on one device"):
            assert_matches_one_device(per_device(lambda x: x.reshape(2)), rows(8))
        with pytest.raises(TypeError, match="Pass and return whole arrays"):
            assert_matches_one_device(jnp.negative, full_to_shard(rows(8), P("d")))
        with pytest.raises(TypeError, match="Pass and return whole arrays"):
            assert_matches_one_device(lambda x: [full_to_shard(x, P("d"))], rows(8))
        with pytest.raises(TypeError, match="Pass real arrays"):
            assert_matches_one_device(jnp.sin, jax.ShapeDtypeStruct((8,), "float32"))

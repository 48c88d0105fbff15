"""The two conversions, ``Shards`` and ``per_shard``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P, lax

from flax_xla_ops import spmd
from flax_xla_ops.spmd import all_reduce, full_to_shard, per_shard, shard_to_full, valid_mask
from tests.helpers import assert_close, mesh_of, normal, traffic, with_gradients
from tests.meshes import assert_same_as_plain, each_kind, each_mesh, on


def product(x, w):
    xs, ws = full_to_shard((x, w), (P("d", "e"), P("e")))
    return shard_to_full(per_shard(lambda x, w: all_reduce(x @ w, "e"))(xs, ws), P("d"))


@each_mesh
def test_a_product_split_two_ways(mesh):
    assert_same_as_plain(mesh, product, jnp.matmul, normal(8, 4), normal(4, 3))


@each_kind
def test_eagerly(kind):
    args = normal(4, 4), normal(4, 3)
    with mesh_of(kind, d=2, e=2):
        got = with_gradients(product)(*jax.device_put(args, P()))
    assert_close(got, with_gradients(jnp.matmul)(*args))


@each_mesh
@pytest.mark.parametrize(("rows", "pad"), [(17, "zeros"), (5, "edge")])
def test_padding_reaches_no_result(mesh, rows, pad):
    def centred(x, gain):
        real = valid_mask("d")[:, None]
        mean = all_reduce(jnp.exp(x).sum(0, where=real), "d") / all_reduce(real.sum(), "d")
        return (x - mean) * gain

    def sharded(x, gain):
        return shard_to_full(per_shard(centred)(full_to_shard(x, P("d"), pad=pad), gain), P("d"))

    def plain(x, gain):
        return (x - jnp.exp(x).mean(0)) * gain

    assert_same_as_plain(mesh, sharded, plain, normal(rows, 2), normal(2))


@given(
    shape=st.tuples(st.integers(0, 9), st.integers(1, 9)),
    spec=st.sampled_from([P("d", "e"), P("e"), P(("d", "e")), P(None, ("e", "d")), P()]),
    pad=st.sampled_from(["zeros", "edge"]),
    kind=st.sampled_from(["auto", "explicit", "mixed"]),
)
def test_each_device_holds_its_block(shape, spec, pad, kind):
    x, sizes = normal(*shape), {"d": 4, "e": 2}

    def convert(x):
        xs = full_to_shard(x, spec, pad=pad)
        return shard_to_full(xs[None, None], P("d", "e"), (4, 2, *xs.shape)), shard_to_full(
            xs, spec
        )

    with mesh_of(kind, **sizes):
        blocks, back = jax.device_get(jax.jit(convert)(x))
    np.testing.assert_array_equal(back, x, strict=True)
    for d, e in np.ndindex(4, 2):
        block = x
        for dim, entry in enumerate(spec):
            axes = [] if entry is None else np.ravel(entry).tolist()
            counts = [sizes[axis] for axis in axes]
            ways = int(np.prod(counts))
            index = np.ravel_multi_index([{"d": d, "e": e}[a] for a in axes], counts) if axes else 0
            widths = [(0, -shape[dim] % ways * (other == dim)) for other in range(2)]
            padded = np.pad(block, widths, "edge" if pad == "edge" else "constant")
            block = np.split(padded, ways, dim)[index]
        np.testing.assert_array_equal(blocks[d, e], block)


@each_kind
@pytest.mark.parametrize("spec", [P("d"), P("e", "d"), P(("e", "d")), P()], ids=str)
def test_a_round_trip_sends_nothing(kind, spec):
    def round_trip(x, cotangent):
        y, back = jax.vjp(lambda x: shard_to_full(2 * full_to_shard(x, spec), spec), x)
        return y, back(cotangent)

    with mesh_of(kind, d=4, e=2):
        x = jax.device_put(normal(8, 8), spec)
        assert traffic(round_trip, x, x) == {}
        assert jax.jit(round_trip)(x, x)[0].sharding.is_equivalent_to(x.sharding, 2)


@each_kind
def test_no_more_traffic_or_work_than_shard_map(kind):
    def by_hand(x, w):
        specs = {"in_specs": (P("d", "e"), P("e")), "out_specs": P("d")}
        return jax.shard_map(lambda x, w: lax.psum(x @ w, "e"), **specs)(x, w)

    with mesh_of(kind, d=2, e=2):
        args = jax.device_put((normal(16, 8), normal(8, 8)), (P("d", "e"), P("e")))
        ours, theirs = (with_gradients(f) for f in (product, by_hand))
        assert traffic(ours, *args) == traffic(theirs, *args)
        a, b = (jax.jit(f).lower(*args).compile().cost_analysis() for f in (ours, theirs))
        assert (a["flops"], a["bytes accessed"]) == (b["flops"], b["bytes accessed"])


@each_kind
@pytest.mark.parametrize(
    "split",
    [
        lambda x: full_to_shard(x, P("d"), axis_names={"d"}),
        lambda x: full_to_shard(x, P("d", P.UNCONSTRAINED)),
    ],
)
def test_other_axes_stay_with_the_compiler(kind, split):
    def sharded(x):
        xs = split(x)
        assert xs.shape == (2, 4)
        return shard_to_full(jnp.ones(()) + xs * xs, P("d"))

    with mesh_of(kind, d=2, e=2):
        x = jax.device_put(normal(4, 4), P("d", "e"))
        by_hand = jax.shard_map(jnp.square, in_specs=P("d"), out_specs=P("d"), axis_names={"d"})
        # Under JAX 0.10, shard_map itself gathers along an Explicit axis that it leaves alone.
        assert traffic(sharded, x).keys() == traffic(by_hand, x).keys()
        assert kind == "explicit" or traffic(sharded, x) == {}
        y = jax.jit(sharded)(x)
        assert y.sharding.is_equivalent_to(x.sharding, 2)
        assert_close(y, 1 + normal(4, 4) ** 2)


@each_kind
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sums_in_a_partly_manual_region(kind, devices, dtype):
    """In JAX's own, XLA fails on an axis of one device, and aborts on bfloat16."""

    @jax.jit
    def local(x, w):
        real = valid_mask("d")[:, None]
        return lax.psum((x * w.astype(dtype)).sum(0, where=real), "d") + 0 * all_reduce(x[0], "d")

    def sharded(x, w):
        xs = 1 * full_to_shard(spmd.shard(x, P(None, "e")), P("d"), pad="edge", axis_names="d")
        return shard_to_full(per_shard(local)(xs, w), P())

    x, w = jnp.arange(12, dtype=dtype).reshape(3, 4), np.float32([1, 2, 4, 8])
    want = jax.value_and_grad(lambda w: (x * w.astype(dtype)).sum(0)[1])(w)
    with mesh_of(kind, d=devices, e=2):
        got = jax.jit(jax.value_and_grad(lambda w: spmd.shard(sharded(x, w), P())[1]))(w)
    assert_close(got, want)


@each_kind
@pytest.mark.parametrize("outer", ["ours", "shard_map"])
def test_regions_nest(kind, outer):
    def inner(x, w):
        xs, ws = full_to_shard((x, w), (P(None, "e"), P("e")))
        return shard_to_full(all_reduce(xs @ ws, "e"), P())

    def sharded(x, w):
        if outer == "ours":
            xs = full_to_shard(x, P("d"), axis_names=["d"])
            return shard_to_full(per_shard(inner)(xs, w), P("d"))
        mapped = jax.shard_map(inner, in_specs=(P("d"), P()), out_specs=P("d"), axis_names={"d"})
        return mapped(spmd.shard(x, P("d")), w)

    assert_same_as_plain((kind, 2, 2), sharded, jnp.matmul, normal(4, 4), normal(4, 3))


@each_kind
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_mesh_may_be_the_operands(kind, wrap):
    with mesh_of(kind, d=2, e=2):
        args = jax.device_put((normal(4, 4), normal(4, 3)), (P("d"), P()))
    assert wrap(lambda x: full_to_shard(x, P("d", "e")))(args[0]).shape == (2, 2)
    assert_close(wrap(product)(*args), normal(4, 4) @ normal(4, 3))


def test_an_array_committed_to_one_device():
    args = jax.device_put((normal(4, 4), normal(4, 3)), jax.devices()[5])
    with mesh_of(d=2, e=2):
        ys = per_shard(jnp.matmul)(full_to_shard(args[0], P("d")), args[1])
        assert_close(shard_to_full(ys, P("d")), normal(4, 4) @ normal(4, 3))


def test_with_no_mesh_nothing_happens():
    x = jnp.arange(3.0)
    assert full_to_shard(x, P("d")) is x
    assert shard_to_full(x, P("d")) is x
    assert per_shard(lambda a: a)(x) is x
    assert spmd.replica_id() == spmd.replica_id("d") == 0
    np.testing.assert_array_equal(full_to_shard(x, P("d"), pad="zeros"), x)


@each_kind
def test_operators_act_on_each_device(kind):
    def arithmetic(x, n, w):
        y = (1 - x) * w[0] + np.ones(2, "float32") / (2 + abs(x)) ** 2 - w[1] * -x
        y = (w @ y.T).T + (x @ w).astype("bfloat16") + (n // 2 % 3 | 1 << n)[:, None] * (x > 0)
        return y.reshape(-1, 2) - x.max(axis=1, keepdims=True) * ~(x == x[:, :1])

    x, n, w = normal(8, 2), np.arange(8, dtype="int32"), normal(2, 2)
    with mesh_of(kind):
        run = jax.jit(
            lambda w: shard_to_full(arithmetic(*full_to_shard((x, n), P("d")), w), P("d"))
        )
        got = run(w)
    assert_close(got, jax.jit(arithmetic)(x, n, w))


@pytest.mark.parametrize(
    "use", [jnp.sin, jnp.sum, jax.nn.relu, lax.exp, np.asarray, jnp.asarray, bool]
)
def test_other_functions_point_to_per_shard(use):
    with mesh_of(), pytest.raises(TypeError, match="per_shard"):
        use(full_to_shard(jnp.ones(4), P("d")))


@each_kind
def test_shards_pass_through_transformations(kind):
    def sharded(xs, ws):
        parts = jax.vmap(lambda x: full_to_shard(x, P("d"), pad="zeros"))(xs)
        layers = full_to_shard(ws, P(None, None, "d"))

        @jax.checkpoint
        def layer(h, w):
            return per_shard(lambda h, w: jnp.tanh(h @ spmd.all_gather(w, "d", 1)))(h, w), None

        first = jax.vmap(lambda h: lax.scan(layer, h, layers)[0])(parts)
        return jax.vmap(lambda h: shard_to_full(h, P("d")))(first)

    def plain(xs, ws):
        return jnp.tanh(jnp.tanh(xs @ ws[0]) @ ws[1])

    def second_order(f):
        return lambda xs, ws: jax.jvp(jax.grad(lambda xs: (f(xs, ws) ** 2).sum()), [xs], [xs])[1]

    args = normal(2, 7, 4), normal(2, 4, 4) / 2
    assert_same_as_plain((kind, 4, 1), second_order(sharded), second_order(plain), *args)


def test_export():
    with mesh_of(d=2, e=2):
        args = jax.device_put((normal(4, 4), normal(4, 3)), P())
        assert_close(jax.export.export(jax.jit(product))(*args).call(*args), args[0] @ args[1])


def test_pytrees_keywords_and_static_arguments():
    def local(batch, how, *, key, skip):
        assert (how, skip) == ("double", None)
        return {"y": 2 * batch["x"], "drawn": jax.random.normal(key), "note": "kept"}

    with mesh_of():
        batch = full_to_shard(
            {"x": np.arange(8), "rest": [np.ones(3)]}, {"x": P("d"), "rest": None}
        )
        result = per_shard(local)(batch, "double", key=jax.random.key(0), skip=None)
        assert result.pop("note") == "kept"
        whole = shard_to_full(result, {"y": P("d"), "drawn": P()}, {"y": (8,), "drawn": ()})
    assert_close(whole, {"y": 2 * jnp.arange(8), "drawn": jax.random.normal(jax.random.key(0))})


@each_kind
def test_replica_id(kind):
    with mesh_of(kind, d=4, e=2):
        for axes, want in [
            (None, np.arange(8).reshape(4, 2)),
            (("e", "d"), np.arange(8).reshape(2, 4).T),
            ("e", np.tile([0, 1], (4, 1))),
        ]:
            for ids in spmd.replica_id(axes), per_shard(spmd.replica_id)(axes):
                grid = shard_to_full(ids[None, None], P("d", "e"))
                np.testing.assert_array_equal(grid, want.astype("int32"), strict=True)


def test_a_jitted_function_is_traced_again_for_other_padding():
    count = per_shard(jax.jit(lambda x: all_reduce(valid_mask("d").sum(), "d")))
    with mesh_of():
        for rows in 17, 18, 20:
            assert np.asarray(count(full_to_shard(np.ones(rows), P("d"), pad="zeros"))) == rows


def rows(count, pad="zeros"):
    return full_to_shard(jnp.ones((count, 2)), P("d"), pad=pad)


def test_full_shape_settles_what_is_padding():
    with mesh_of():
        assert shard_to_full(rows(17)[:3], P("d"), (9, 2)).shape == (9, 2)
        assert shard_to_full(rows(17).T, P(None, "d")).shape == (2, 17)


MISTAKES = {
    "still differs along mesh axis 'e'": lambda x: shard_to_full(
        full_to_shard(x, P("d", "e")) @ full_to_shard(x, P("e")), P("d")
    ),
    "mesh has no axis 'z'": lambda x: full_to_shard(x, P("z")),
    "no axis 'y'": lambda x: shard_to_full(rows(4) * x[0, 0], P("y")),
    "axis_name is 'x', but the mesh has no": lambda x: all_reduce(full_to_shard(x, P("d")), "x"),
    "axis_name is 'w', but the mesh has no": lambda x: spmd.replica_id("w"),
    "axis_names is": lambda x: full_to_shard(x, P("d"), axis_names={"z"}),
    "longer than the rank": lambda x: full_to_shard(x, P("d", None, "e")),
    "at most 2 entries": lambda x: shard_to_full(full_to_shard(x, P("d")), P("d", None, None)),
    "unevenly over 4 devices": lambda x: full_to_shard(x[:3], P("d")),
    "pad is 'wrap'": lambda x: rows(3, "wrap"),
    "Pass full_shape": lambda x: shard_to_full(rows(17)[:1], P("d")),
    "cannot be told how much": lambda x: shard_to_full(rows(17) + rows(20), P("d")),
    r"full_shape is \(16, 2\)": lambda x: shard_to_full(rows(17), P("d"), (16, 2)),
    "takes only one": lambda x: per_shard(lambda a, b: valid_mask("d"))(rows(17), rows(18)),
    "was padded to": lambda x: per_shard(lambda a: spmd.reduce_scatter(x, "d"))(rows(3)),
    "no input here": lambda x: per_shard(lambda a: valid_mask("e"))(rows(4)),
    "not per-shard code": lambda x: all_reduce(x, "d"),
    "x is already Shards": lambda x: full_to_shard(rows(16), P("d")),
    "already runs per shard": lambda x: per_shard(lambda w: full_to_shard(w, P("d")))(x),
    "made outside it": lambda x: (lambda ws: per_shard(lambda a: a * ws)(rows(4)))(rows(4)),
    "prefix of theirs": lambda x: full_to_shard((x, x), (P(), P(), P())),
    "spec is 'd'": lambda x: full_to_shard(x, "d"),
}


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_mistakes_are_named_under_grad(kind, message):
    with on((kind, 4, 2)), pytest.raises((ValueError, TypeError), match=message):
        jax.jit(jax.grad(lambda x: MISTAKES[message](x).sum()))(jnp.ones((4, 4)))


def test_an_input_that_was_never_split_is_not_repeated():
    """With no current mesh, only the weights here lie on one."""
    with mesh_of(d=2, e=2):
        w = jax.device_put(normal(4, 3), P())
    with pytest.raises(ValueError, match="never split"):
        shard_to_full(full_to_shard(normal(4, 4), P("d")) @ full_to_shard(w, P()), P("d"))
    with pytest.raises(ValueError, match="when there was no mesh"):
        full_to_shard(normal(4, 4), P("d"), pad="edge") @ full_to_shard(w, P())


def test_shards_belong_to_their_mesh():
    with mesh_of(d=4):
        xs = rows(8)
    with mesh_of(d=2), pytest.raises(ValueError, match="do not agree"):
        shard_to_full(xs, P("d"))

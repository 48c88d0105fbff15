"""The collectives, halos and the pipeline, against plain JAX on whole arrays."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P, lax

from flax_xla_ops import nnx, spmd
from flax_xla_ops.spmd import all_reduce, full_to_shard, per_shard, shard_to_full
from tests.helpers import assert_close, mesh_of, normal, traffic, with_gradients
from tests.meshes import assert_same_as_plain, each_kind, each_mesh

REDUCTIONS = {"add": jnp.sum, "mean": jnp.mean, "max": jnp.max, "min": jnp.min, "mul": jnp.prod}
BOTH = ("e", "d")


def reduced(x, op, axes=BOTH):
    local = per_shard(lambda x: all_reduce(REDUCTIONS[op](x, 0), axes, op))
    return shard_to_full(local(full_to_shard(x, P(axes))), P())


def scattered(x, op):
    local = per_shard(lambda x: spmd.reduce_scatter(REDUCTIONS[op](x, 0), BOTH, 0, op))
    return shard_to_full(local(full_to_shard(x, P(BOTH))), P(BOTH))


@each_mesh
def test_every_reduction(mesh):
    def sharded(x):
        return jnp.stack(
            [spmd.shard(f(x, op), P()) for op in REDUCTIONS for f in (reduced, scattered)]
        )

    def plain(x):
        return jnp.stack([f(x, 0) for f in REDUCTIONS.values() for _ in range(2)])

    x = normal(8, 8)
    x[3, :2] = 0  # no product's gradient may divide by it
    assert_same_as_plain(mesh, sharded, plain, x)


@pytest.mark.parametrize("op", REDUCTIONS)
def test_second_derivatives_under_vmap(op):
    def curvature(f):
        return jax.vmap(jax.hessian(lambda x: jnp.sin(f(x)).sum()))

    x = normal(2, 4, 1)
    with mesh_of():
        got = jax.jit(curvature(partial(reduced, op=op, axes="d")))(x)
    assert_close(got, jax.jit(curvature(partial(REDUCTIONS[op], axis=0)))(x))


@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_extremes_keep_nan_and_share_ties(op, dtype):
    """lax.pmax drops a NaN, and has no gradient."""
    columns = [[0, 1, 2, 3], [5, 5, -5, -5], [-np.inf, -1, -2, np.inf]]
    columns += [np.where(np.eye(4)[i], np.copysign(np.nan, i - 2), 1) for i in range(4)]
    x = jnp.array(np.transpose(columns), dtype)
    with mesh_of():
        y, (dx,) = jax.jit(with_gradients(partial(reduced, op=op, axes="d")))(x)
    want, (wanted,) = with_gradients(partial(REDUCTIONS[op], axis=0))(x)
    assert_close((y, dx[:, :3]), (want, wanted[:, :3]), 0)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "bool"])
def test_integers_and_booleans(dtype):
    x = np.array([[1, 0, 3], [2, 0, 1], [1, 0, 0], [3, 0, 2]]).astype(dtype)
    with mesh_of():
        each = jax.jit(
            lambda xs: [shard_to_full(all_reduce(xs, "d", op), P()) for op in REDUCTIONS]
        )
        got = each(full_to_shard(x, P("d")))
    for y, reduce in zip(got, REDUCTIONS.values(), strict=True):
        np.testing.assert_array_equal(y[0], reduce(x, 0))


def test_narrow_floats_are_summed_in_float32():
    x = jnp.array([256] + [1] * 6 + [0], "bfloat16")
    with mesh_of(d=8):
        assert np.asarray(all_reduce(full_to_shard(x, P("d")), "d")).item() == 262


@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize("within", ["vmap", "shard_map", "unchecked"])
def test_in_jaxs_own_maps(op, within):
    def local(x):
        whole = spmd.all_gather(x, "d")
        return all_reduce(x, "d", op) * x + spmd.reduce_scatter(whole * x, "d")

    def plain(x):
        return REDUCTIONS[op](x) * x + x * x.sum()

    def mapped(x):
        if within == "vmap":
            return jax.vmap(local, axis_name="d")(x[:, None])[:, 0]
        specs = {"in_specs": P("d"), "out_specs": P("d")}
        return jax.shard_map(local, **specs, check_vma=within == "shard_map")(x)

    assert_same_as_plain(None if within == "vmap" else ("auto", 4, 1), mapped, plain, normal(4))


@each_mesh
def test_gather_and_scatter_of_padded_rows(mesh):
    def attend(x):
        scores = jnp.where(spmd.valid_mask("d")[:, None], x @ spmd.all_gather(x, "d").T, 0)
        return spmd.reduce_scatter(scores.T @ x, "d")

    def sharded(x):
        return shard_to_full(per_shard(attend)(full_to_shard(x, P("d"), pad="edge")), P("d"))

    assert_same_as_plain(mesh, sharded, lambda x: (x @ x.T).T @ x, normal(17, 2))


def test_a_gathered_array_counts_as_replicated():
    with mesh_of(d=2, e=2):
        whole = spmd.all_gather(full_to_shard(normal(2, 8), P(None, BOTH)), BOTH, -1)
        np.testing.assert_array_equal(shard_to_full(whole, P()), normal(2, 8))


def test_the_gradient_of_varying_gathered_weights_is_scattered():
    def loss(w, x):
        ws, xs = full_to_shard((w, x), P("d"))
        return shard_to_full(
            all_reduce((xs @ spmd.all_gather(ws, "d", varying=True)).sum(), "d"), P()
        )

    w, x = normal(8, 8), normal(4, 8)
    with mesh_of():
        placed = jax.device_put((w, x), P("d"))
        assert traffic(jax.grad(loss), *placed) == {"reduce-scatter": w.nbytes // 4}
        assert_close(jax.jit(jax.grad(loss))(*placed), np.tile(x.sum(0)[:, None], 8))


def smoothed(x, width, **options):
    """Each row's window, weighted by position."""
    extended = spmd.halo_exchange(x, BOTH, width, 1, **options)
    return sum((i + 1) * extended[:, i : i + x.shape[1]] for i in range(sum(width) + 1))


def halo_case(mesh, rows, width, **options):
    def sharded(x):
        xs = full_to_shard(x, P(None, BOTH), pad="edge")
        return shard_to_full(smoothed(xs, width, **options), P(None, BOTH))

    def plain(x):
        how = {"mode": "wrap"} if options.get("wrap") else {"constant_values": options["fill"]}
        padded = jnp.pad(x, [(0, 0), width], **how)
        return sum((i + 1) * padded[:, i : i + rows] for i in range(sum(width) + 1))

    assert_same_as_plain(mesh, sharded, plain, normal(2, rows))


@each_mesh
def test_halos(mesh):
    halo_case(mesh, 17, (1, 2), fill=0)


@settings(max_examples=12)
@given(st.integers(1, 9), st.tuples(st.integers(0, 5), st.integers(0, 3)), st.booleans())
def test_halos_of_any_width(rows, width, wrap):
    options = {"wrap": True} if wrap else {"fill": -2.0}
    halo_case(("auto", 2, 2), rows + -rows % 4 * wrap, width, **options)


def test_only_the_halos_move():
    def extend(x):
        return shard_to_full(spmd.halo_exchange(full_to_shard(x, P("d")), "d", (1, 2)), P("d"))

    with mesh_of():
        x = jax.device_put(normal(32, 5), P("d"))
        assert traffic(extend, x) == {"collective-permute": 3 * 5 * 4}


def unit_length(layer, h):
    """Zeros would give it NaN."""
    return h / jnp.linalg.norm(h, axis=-1, keepdims=True) @ layer["w"] + layer["b"]


def in_turn(layer_fn, params, h):
    for i in range(len(jax.tree.leaves(params)[0])):
        h = layer_fn(jax.tree.map(lambda p, i=i: p[i], params), h)
    return h


@each_mesh
@pytest.mark.parametrize(("layers", "microbatches"), [(4, 1), (8, 6)])
def test_pipeline(mesh, layers, microbatches):
    def sharded(params, x):
        x = spmd.shard(x, P("e"))
        return spmd.pipeline(unit_length, params, x, axis_name="d", microbatches=microbatches)

    params = {"w": normal(layers, 3, 3), "b": normal(layers, 3)}
    assert_same_as_plain(mesh, sharded, partial(in_turn, unit_length), params, normal(6, 3))


@pytest.mark.parametrize("closes_over", [False, True])
def test_idle_stages_give_no_nan_whatever_they_are_fed(closes_over):
    """Each layer is finite only on the output of the one before it."""

    def run(apply, floors, gain, x):
        def layer(floor, h):
            return jnp.sqrt((h - floor) * (gain if closes_over else 1.0)) + floor + 10

        return apply(layer, floors, x)

    staged = partial(spmd.pipeline, axis_name=BOTH, microbatches=2)
    args = 10 * np.arange(4, dtype="float32"), np.float32(2), 1 + abs(normal(4, 2))
    assert np.isfinite(run(in_turn, *args)).all()
    assert_same_as_plain(("auto", 2, 2), partial(run, staged), partial(run, in_turn), *args)


@each_kind
def test_pipeline_of_tensor_parallel_modules_on_a_pytree(kind):
    @nnx.vmap
    def blocks(key):
        rngs = nnx.Rngs(key)
        up = nnx.ColumnParallelLinear(3, 4, "e", rngs=rngs)
        return nnx.Sequential(up, nnx.tanh, nnx.RowParallelLinear(4, 3, "e", rngs=rngs))

    def layer(block, h):
        return {"x": block(h["x"]) * h["keep"], "keep": h["keep"]}

    def run(apply, model, x):
        return apply(layer, model, {"x": x, "keep": x > -1})["x"]

    staged = partial(spmd.pipeline, axis_name="d", microbatches=2)
    args = blocks(jax.random.split(jax.random.key(0), 2)), normal(4, 3)
    assert_same_as_plain((kind, 2, 2), partial(run, staged), partial(run, in_turn), *args)


def test_a_pipeline_moves_no_parameters():
    def loss(params, x):
        return spmd.pipeline(unit_length, params, x, axis_name="d", microbatches=4).sum()

    with mesh_of():
        params = jax.device_put({"w": normal(4, 64, 64), "b": normal(4, 64)}, P("d"))
        sent = traffic(jax.value_and_grad(loss), params, normal(8, 64))
    assert sent == {"collective-permute": 2 * 7 * 2 * 64 * 4, "all-reduce": 8 * 64 * 4}


def staged(layers=4, batch=4, axis_name="d", microbatches=2, layer=lax.add):
    arrays = jnp.ones(layers), jnp.ones(batch)
    return spmd.pipeline(layer, *arrays, axis_name=axis_name, microbatches=microbatches)


def five():
    return full_to_shard(jnp.ones(5), P("d"), pad="zeros")


MISTAKES = {
    "op is 'sum'": lambda: all_reduce(five(), "d", "sum"),
    "has no order": lambda: all_reduce(five() * 1j, "d", "max"),
    "splits unevenly over 4": lambda: spmd.reduce_scatter(five(), "d"),
    "axis is 1": lambda: spmd.all_gather(five(), "d", 1),
    "width is -1": lambda: spmd.halo_exchange(five(), "d", -1),
    "padding lies between the ends": lambda: spmd.halo_exchange(five(), "d", 1, wrap=True),
    "6 layers, which 4 stages": lambda: staged(layers=6),
    "does not divide the batch of 5": lambda: staged(batch=5),
    "microbatches is 0": lambda: staged(microbatches=0),
    "no axis 'z'": lambda: staged(axis_name="z"),
    "state of its layer": lambda: spmd.pipeline(
        lambda layer, h: layer(h),
        jax.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0), 4)
        ),
        jnp.ones(4),
        axis_name="d",
        microbatches=2,
    ),
    "Keep shapes and dtypes": lambda: staged(layer=lambda p, h: h[:1]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with mesh_of(), pytest.raises((ValueError, TypeError), match=message):
        jax.jit(MISTAKES[message])()

"""The collectives, against plain JAX on full arrays."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import spmd
from flax_xla_ops.spmd import all_reduce, full_to_shard, per_shard, shard_to_full
from tests.helpers import assert_close, mesh_of, normal, traffic, with_gradients
from tests.meshes import assert_same_as_plain, each_mesh
from tests.spmd.helpers import BOTH_AXES, five_padded_rows

REDUCTIONS = {"add": jnp.sum, "mean": jnp.mean, "max": jnp.max, "min": jnp.min, "mul": jnp.prod}


def sharded_reduce(x, op, axes=BOTH_AXES):
    local = per_shard(lambda x: all_reduce(REDUCTIONS[op](x, 0), axes, op))
    return shard_to_full(local(full_to_shard(x, P(axes))), P())


def sharded_reduce_scatter(x, op):
    local = per_shard(lambda x: spmd.reduce_scatter(REDUCTIONS[op](x, 0), BOTH_AXES, 0, op))
    return shard_to_full(local(full_to_shard(x, P(BOTH_AXES))), P(BOTH_AXES))


@pytest.mark.slow(except_for=["('mixed', 2, 2)"])
@each_mesh
def test_every_reduction(mesh):
    def sharded(x):
        return jnp.stack(
            [
                spmd.shard(f(x, op), P())
                for op in REDUCTIONS
                for f in (sharded_reduce, sharded_reduce_scatter)
            ]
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
        got = jax.jit(curvature(partial(sharded_reduce, op=op, axes="d")))(x)
    assert_close(got, jax.jit(curvature(partial(REDUCTIONS[op], axis=0)))(x))


@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_extremes_keep_nan_and_share_ties(op, dtype):
    """lax.pmax drops a NaN, and has no gradient."""
    columns = [[0, 1, 2, 3], [5, 5, -5, -5], [-np.inf, -1, -2, np.inf]]
    columns += [np.where(np.eye(4)[i], np.copysign(np.nan, i - 2), 1) for i in range(4)]
    x = jnp.array(np.transpose(columns), dtype)
    with mesh_of():
        y, (dx,) = jax.jit(with_gradients(partial(sharded_reduce, op=op, axes="d")))(x)
    want, (want_dx,) = with_gradients(partial(REDUCTIONS[op], axis=0))(x)
    assert_close((y, dx[:, :3]), (want, want_dx[:, :3]), 0)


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


def test_low_precision_floats_are_summed_in_float32():
    x = jnp.array([256] + [1] * 6 + [0], "bfloat16")
    with mesh_of(d=8):
        assert np.asarray(all_reduce(full_to_shard(x, P("d")), "d")).item() == 262


@pytest.mark.slow(except_for=["vmap-add"])
@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize("within", ["vmap", "shard_map", "unchecked"])
def test_inside_vmap_and_shard_map(op, within):
    def local(x):
        full = spmd.all_gather(x, "d")
        return all_reduce(x, "d", op) * x + spmd.reduce_scatter(full * x, "d")

    def plain(x):
        return REDUCTIONS[op](x) * x + x * x.sum()

    def mapped(x):
        if within == "vmap":
            return jax.vmap(local, axis_name="d")(x[:, None])[:, 0]
        specs = {"in_specs": P("d"), "out_specs": P("d")}
        return jax.shard_map(local, **specs, check_vma=within == "shard_map")(x)

    assert_same_as_plain(None if within == "vmap" else ("auto", 4, 1), mapped, plain, normal(4))


@pytest.mark.slow(except_for=["('mixed', 2, 2)"])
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
        full = spmd.all_gather(full_to_shard(normal(2, 8), P(None, BOTH_AXES)), BOTH_AXES, -1)
        np.testing.assert_array_equal(shard_to_full(full, P()), normal(2, 8))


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


MISTAKES = {
    "op is 'sum'": lambda: all_reduce(five_padded_rows(), "d", "sum"),
    "has no order": lambda: all_reduce(five_padded_rows() * 1j, "d", "max"),
    "splits unevenly over 4": lambda: spmd.reduce_scatter(five_padded_rows(), "d"),
    "axis is 1": lambda: spmd.all_gather(five_padded_rows(), "d", 1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_error_messages(message):
    with mesh_of(), pytest.raises((ValueError, TypeError), match=message):
        jax.jit(MISTAKES[message])()

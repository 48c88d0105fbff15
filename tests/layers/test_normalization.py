"""Normalisation statistics: their numerical stability, and their reduction over shards."""

from functools import partial

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import nnx, ops, spmd
from tests.helpers import assert_close, drawn, mesh_of, normal, with_gradients
from tests.layers.helpers import ROWS, case_id
from tests.meshes import each_kind
from tests.nnx.helpers import NORMAL_AFFINE, assert_sharded_matches_stock


@pytest.mark.parametrize(("mean", "count"), [(1e4, 2), (-3e6, 2), (1e4, 1 << 20)])
@pytest.mark.parametrize("masked", [False, True])
def test_batch_norm_is_stable_with_a_large_mean(mean, count, masked):
    signs = np.resize([-1, 1], (count, 1)).astype("float32")
    norm = nnx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
    y = norm(signs + np.float32(mean), mask=np.ones((count, 1), bool) if masked else None)
    np.testing.assert_allclose(y, signs, rtol=1e-5)
    np.testing.assert_allclose(norm.var[...], 1, rtol=1e-5)


def test_batch_norm_gradient_is_stable_with_a_large_mean():
    x = normal(64, 3).round()
    step = jax.jit(with_gradients(lambda x: ops.batch_norm(x)[0]))
    assert_close(step(x + 8192), step(x))


def test_layer_norm_is_stable_with_a_large_mean():
    x, layer = normal(3, 64).round(), nnx.LayerNorm(64, scale_init=drawn, rngs=nnx.Rngs(0))
    step = jax.jit(with_gradients(layer))
    assert_close(step(x + 8192), step(x))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_batch_norm_saves_only_its_input(dtype):
    x, scale = normal(32, 8, 8, 4, dtype=dtype), normal(4)
    _, pull_back = jax.vjp(lambda *a: ops.batch_norm(*a, dtype=dtype)[0], x, scale, scale)
    assert (
        x.nbytes <= sum(residual.nbytes for residual in jax.tree.leaves(pull_back)) < x.nbytes + 256
    )


def test_batch_norm_weights_shards_by_their_counts():
    x, mask = jnp.arange(8.0)[:, None], jnp.array([1, 1, 1, 0, 1, 0, 1, 0], bool)[:, None]
    want = with_gradients(lambda x: ops.batch_norm(x, mask=mask)[0])(x)

    def on_shard(x, mask):
        norm = nnx.BatchNorm(1, momentum=0.0, axis_name="d", rngs=nnx.Rngs(0))
        return norm(x, mask=mask), norm.mean[...]

    with mesh_of():
        mapped = jax.jit(
            jax.shard_map(on_shard, in_specs=jax.P("d"), out_specs=(jax.P("d"), jax.P()))
        )
        np.testing.assert_allclose(mapped(x, mask)[1], [2.6], rtol=1e-6)
        assert_close(with_gradients(lambda x: mapped(x, mask)[0])(x), want)


def test_batch_norm_on_shards_with_unequal_counts():
    norm = nnx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
    x, mask = np.arange(8.0)[:, None], np.array([1, 1, 1, 0, 1, 0, 1, 0], bool)[:, None]
    with mesh_of():
        xs, masks = spmd.full_to_shard((x, mask), ROWS)
        norm(xs, mask=masks)
    np.testing.assert_allclose(norm.mean[...], [2.6], rtol=1e-6)


@pytest.mark.slow(except_for=["None-BatchNorm-explicit"])
@each_kind
@pytest.mark.parametrize("layer", ["BatchNorm", "LayerNorm", "inference"])
@pytest.mark.parametrize("param_specs", [None, P("e"), {"scale": P("e")}], ids=str)
def test_norms_with_split_features(kind, layer, param_specs):
    def norm(nn):
        if layer == "inference":
            return nn.BatchNorm(4, use_running_average=True, **NORMAL_AFFINE, rngs=nnx.Rngs(0))
        return getattr(nn, layer)(4, **NORMAL_AFFINE, rngs=nnx.Rngs(0))

    def ours():
        return nnx.PerShard(norm(nnx), P("d", "e"), P("d", "e"), param_specs=param_specs)

    assert_sharded_matches_stock((kind, 2, 2), ours, partial(norm, flax.nnx), normal(5, 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "options"),
    [("BatchNorm", {"axis": 1}), ("LayerNorm", {"reduction_axes": (1, 2)})],
    ids=case_id,
)
def test_norms_over_an_uneven_spatial_split(layer, options):
    def norm(nn):
        return getattr(nn, layer)(5, **options, **NORMAL_AFFINE, rngs=nnx.Rngs(0))

    spec = P("e", None, "d") if layer == "BatchNorm" else P("e", "d")

    def ours():
        return nnx.Sequential(nnx.FullToShard(spec, pad="edge"), norm(nnx), nnx.ShardToFull(spec))

    assert_sharded_matches_stock(("auto", 4, 2), ours, partial(norm, flax.nnx), normal(2, 5, 5))

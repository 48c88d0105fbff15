"""Column-parallel and row-parallel layers in NNX and Linen, against stock's on one device."""

from functools import partial

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import pytest
from jax import P

from flax_xla_ops import linen, nnx, spmd
from tests.helpers import assert_close, drawn, mesh_of, normal, with_gradients
from tests.layers.helpers import KEY, ROWS, WEIGHTS
from tests.linen.helpers import TRAINING, Parent, assert_matches_stock, chain
from tests.meshes import each_kind, each_mesh
from tests.nnx.helpers import (
    assert_sharded_matches_stock,
    forward_and_backward,
    make_layer,
    run_per_shard,
)


def nnx_mlp(nn, column, row, middle=()):
    rngs, bias = nnx.Rngs(0), {"bias_init": nnx.initializers.normal(1.0)}
    up, down = column(3, 8, use_bias=not middle, **bias, rngs=rngs), row(8, 3, **bias, rngs=rngs)
    return nnx.Sequential(up, *(getattr(nn, name)(8, rngs=rngs) for name in middle), nn.gelu, down)


def nnx_parallel_mlp(axis_name="d", middle=()):
    layers = (nnx.ColumnParallelLinear, nnx.RowParallelLinear)
    return nnx_mlp(nnx, *(partial(layer, axis_name=axis_name) for layer in layers), middle)


def nnx_stock_mlp(middle=()):
    return nnx_mlp(flax.nnx, flax.nnx.Linear, flax.nnx.Linear, middle)


NNX_MODES = {
    "full arrays": lambda model: nnx.Sequential(nnx.Sharding(P("e")), model),
    "shards": lambda model: nnx.Sequential(nnx.FullToShard(P("e")), model, nnx.ShardToFull(P("e"))),
    "per shard": lambda model: nnx.PerShard(model, P("e"), P("e")),
    "nested": lambda model: nnx.PerShard(model, P("e"), P("e"), axis_names=["e"]),
}


def linen_mlp(parallel):
    nn, axis = (linen, {"axis_name": "d"}) if parallel else (flax.linen, {})
    up, down = (nn.ColumnParallelLinear, nn.RowParallelLinear) if parallel else [nn.Dense] * 2
    first = up(8, use_bias=False, kernel_init=drawn, **axis, name="up")
    return [first, nn.BatchNorm(**TRAINING), nn.gelu, down(3, **WEIGHTS, **axis, name="down")]


class LinenParallelMLP(linen.Module):
    @linen.compact
    def __call__(self, x):
        hidden = linen.ColumnParallelLinear(8, axis_name="d", name="up")(x)
        return linen.RowParallelLinear(3, axis_name="d", name="down")(linen.gelu(hidden))


LINEN_MODES = {
    "full arrays": chain,
    "shards": lambda layers: chain([linen.FullToShard(P("e")), *layers, linen.ShardToFull(P("e"))]),
    "per shard": lambda layers: linen.PerShard(linen.Sequential(layers), P("e"), P("e")),
}


@pytest.mark.slow(except_for=["shards-('mixed', 2, 2)"])
@each_mesh
@pytest.mark.parametrize("mode", NNX_MODES)
def test_nnx_mlp(mesh, mode):
    assert_sharded_matches_stock(
        mesh, lambda: NNX_MODES[mode](nnx_parallel_mlp()), nnx_stock_mlp, normal(4, 3)
    )


@pytest.mark.slow(except_for=["full arrays-('explicit', 4, 2)"])
@pytest.mark.parametrize("mesh", [None, ("auto", 2, 2), ("explicit", 4, 2)], ids=str)
@pytest.mark.parametrize("mode", LINEN_MODES)
def test_linen_mlp(mesh, mode):
    def ours():
        return LINEN_MODES[mode](linen_mlp(True))

    assert_matches_stock(ours, lambda: chain(linen_mlp(False)), normal(6, 3), mesh, 5e-5)


@pytest.mark.slow(except_for=["full arrays"])
@pytest.mark.parametrize("mode", NNX_MODES)
def test_nnx_mlp_in_bfloat16(mode):
    def to_bfloat16(model):
        model.set_attributes(dtype=jnp.bfloat16)
        return model

    want = forward_and_backward(to_bfloat16(nnx_stock_mlp()), normal(4, 3))
    with mesh_of(d=2, e=2):
        assert_close(
            forward_and_backward(NNX_MODES[mode](to_bfloat16(nnx_parallel_mlp())), normal(4, 3)),
            want,
            2**-6,
        )


@pytest.mark.slow(except_for=["shards-BatchNorm"])
@pytest.mark.parametrize("norm", ["BatchNorm", "LayerNorm"])
@pytest.mark.parametrize("mode", ["shards", "per shard"])
def test_a_norm_inside_a_tensor_parallel_mlp(mode, norm):
    def ours():
        return NNX_MODES[mode](nnx_parallel_mlp(middle=[norm]))

    assert_sharded_matches_stock(("auto", 2, 2), ours, partial(nnx_stock_mlp, [norm]), normal(6, 3))


@pytest.mark.slow(except_for=["full arrays-explicit"])
@each_kind
@pytest.mark.parametrize("mode", NNX_MODES)
def test_nnx_has_one_all_reduce_forward_and_one_backward(kind, mode):
    def count(f, *args):
        sent = spmd.report(f, *args).collectives
        return [(c.op, c.axes, c.bytes, c.count) for c in sent if "d" in c.axes]

    with mesh_of(kind, d=4, e=1):
        model, x = NNX_MODES[mode](nnx_parallel_mlp()), jax.device_put(normal(4, 3), P())
        one = ("all-reduce", ("d",), x.nbytes, 1)
        assert count(lambda model, x: model(x), model, x) == [one]
        step = jax.value_and_grad(lambda model, x: (model(x) ** 2).sum(), (0, 1))
        assert count(step, model, x) == [one, one]


@pytest.mark.parametrize("mode", LINEN_MODES)
def test_linen_has_one_all_reduce_forward_and_one_backward(mode):
    def make():
        if mode != "per shard":
            return LINEN_MODES[mode]([LinenParallelMLP()])
        specs = {"up": {"kernel": P(None, "d"), "bias": ROWS}, "down": {"kernel": ROWS}}
        return linen.PerShard(LinenParallelMLP(), P("e"), P("e"), param_specs=specs)

    model, x = Parent(make), normal(4, 3)
    with mesh_of(d=4, e=1):
        step = jax.value_and_grad(lambda v, x: (model.apply(v, x) ** 2).sum(), (0, 1))
        sent = spmd.report(step, jax.eval_shape(model.init, KEY, x), x).collectives
    assert [(c.op, c.bytes) for c in sent if "d" in c.axes] == [("all-reduce", x.nbytes)] * 2


@pytest.mark.slow
@each_kind
def test_parameters_equal_linears_and_are_sharded(kind):
    with mesh_of(kind):
        ours = nnx_parallel_mlp(("d",))
    assert_close(nnx.state(ours), nnx.state(nnx_stock_mlp()), 0)
    local = [x.addressable_shards[0].data.shape for x in jax.tree.leaves(nnx.state(ours))]
    assert local == [(2,), (3, 2), (3,), (2, 3)]


def test_parallel_layers_in_a_bare_shard_map():
    def ours():
        model = nnx_parallel_mlp(("e", "d"))
        run = jax.shard_map(lambda model, x: model(x), in_specs=P(), out_specs=P())
        return partial(run, model)

    with mesh_of(d=2, e=2):
        got = jax.jit(with_gradients(ours()))(normal(4, 3))
    assert_close(got, with_gradients(nnx_stock_mlp())(normal(4, 3)))


def test_row_parallel_sums_bfloat16_in_float32():
    ones = nnx.initializers.ones
    with mesh_of(d=2):
        row = nnx.RowParallelLinear(4, 1, "d", dtype="bfloat16", kernel_init=ones, rngs=nnx.Rngs(0))
        y = row(jnp.array([[256.0, 1, -256, 0]]))
    assert (y.item(), y.dtype) == (1, jnp.bfloat16)


def test_stacked_parallel_layers():
    def stack(make):
        layers = nnx.vmap(lambda key: make(4, 4, rngs=nnx.Rngs(key)))(keys)
        return nnx.Sequential(layers)

    def scanned(stacked, x):
        return nnx.scan(lambda h, layer: layer(h), out_axes=nnx.Carry)(x, stacked.layers[0])

    keys, x = jax.random.split(jax.random.key(0), 3), normal(2, 4)
    ours, stock = stack(partial(nnx.RowParallelLinear, axis_name="d")), stack(flax.nnx.Linear)
    with mesh_of():
        y = spmd.shard_to_full(spmd.per_shard(scanned)(ours, x), P())
    assert_close(y, scanned(stock, x))


@pytest.mark.slow
def test_eagerly_on_the_operands_mesh():
    with mesh_of(d=2, e=2):
        x = jax.device_put(normal(4, 3), P("e"))
    for mode in "shards", "per shard":
        assert_close(NNX_MODES[mode](nnx_parallel_mlp())(x), nnx_stock_mlp()(normal(4, 3)))


ERRORS = {
    "6 features split unevenly": lambda: make_layer(nnx.ColumnParallelLinear, 2, 6, "d"),
    "no axis 'model'": lambda: make_layer(nnx.RowParallelLinear, 4, 2),
    "splits its output features": lambda: run_per_shard(
        make_layer(nnx.ColumnParallelLinear, 2, 4, "d")
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_error_messages(message):
    with mesh_of(), pytest.raises(ValueError, match=message):
        jax.eval_shape(ERRORS[message])

"""Our NNX layers on shards, against stock Flax on one device."""

from functools import partial

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import nnx, spmd
from tests.helpers import assert_close, mesh_of, normal, traffic, with_gradients
from tests.meshes import each_kind, each_mesh, on

ROWS = P("d")
RANDOM = {"scale_init": nnx.initializers.normal(1.0), "bias_init": nnx.initializers.normal(1.0)}


def outcome(model, x, **options):
    """The output, the gradients and the updated statistics, without their paths."""
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def run(params, rest, x, options):
        def forward(params, x):
            copy = nnx.merge(graph, params, rest, copy=True)
            return copy(x, **options), nnx.state(copy, nnx.BatchStat)

        y, pull_back, statistics = jax.vjp(forward, params, x, has_aux=True)
        return y, pull_back(jnp.zeros_like(y) + normal(*y.shape, seed=1, dtype=y.dtype)), statistics

    return jax.tree.leaves(jax.jit(run)(params, rest, x, options))


def assert_like_stock(mesh, ours, stock, x, **options):
    want = outcome(stock(), x, **options)
    with on(mesh):
        assert_close(outcome(ours(), x, **options), want, 5e-5)


def block(nn):
    rngs = nnx.Rngs(0)
    return [
        nn.Conv(2, 4, (3,), use_bias=False, rngs=rngs),
        nn.BatchNorm(4, momentum=0.5, **RANDOM, rngs=rngs),
        nn.gelu,
        partial(nn.max_pool, window_shape=(2,), strides=(2,)),
        nn.ConvTranspose(4, 4, (2,), 2, rngs=rngs),
        nn.LayerNorm(4, **RANDOM, rngs=rngs),
        nn.Linear(4, 3, rngs=rngs),
    ]


@each_mesh
def test_layers_between_the_conversions(mesh):
    def ours():
        return nnx.Sequential(nnx.FullToShard(ROWS, pad="edge"), *block(nnx), nnx.ShardToFull(ROWS))

    assert_like_stock(mesh, ours, lambda: nnx.Sequential(*block(flax.nnx)), normal(17, 4, 2))


def normalising(nn):
    """A row of zeros would give it NaN gradients."""
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
        flax.nnx.Linear(3, 4, use_bias=False, rngs=rngs),
        nn.BatchNorm(4, momentum=0.5, **RANDOM, rngs=rngs),
    )


@each_mesh
@pytest.mark.parametrize(("rows", "spec"), [(17, P(("e", "d"))), (5, P("d", "e"))], ids=str)
def test_per_shard_with_an_uneven_batch(mesh, rows, spec):
    def ours():
        return nnx.PerShard(normalising(nnx), spec, spec)

    assert_like_stock(mesh, ours, partial(normalising, flax.nnx), normal(rows, 2, 3))


@each_kind
@pytest.mark.parametrize("layer", ["BatchNorm", "LayerNorm", "evaluating"])
@pytest.mark.parametrize("param_specs", [None, P("e"), {"scale": P("e")}], ids=str)
def test_norms_with_split_features(kind, layer, param_specs):
    def norm(nn):
        if layer == "evaluating":
            return nn.BatchNorm(4, use_running_average=True, **RANDOM, rngs=nnx.Rngs(0))
        return getattr(nn, layer)(4, **RANDOM, rngs=nnx.Rngs(0))

    def ours():
        return nnx.PerShard(norm(nnx), P("d", "e"), P("d", "e"), param_specs=param_specs)

    assert_like_stock((kind, 2, 2), ours, partial(norm, flax.nnx), normal(5, 4))


@pytest.mark.parametrize(
    ("layer", "options"), [("BatchNorm", {"axis": 1}), ("LayerNorm", {"reduction_axes": (1, 2)})]
)
def test_norms_over_an_uneven_spatial_split(layer, options):
    def norm(nn):
        return getattr(nn, layer)(5, **options, **RANDOM, rngs=nnx.Rngs(0))

    spec = P("e", None, "d") if layer == "BatchNorm" else P("e", "d")

    def ours():
        return nnx.Sequential(nnx.FullToShard(spec, pad="edge"), norm(nnx), nnx.ShardToFull(spec))

    assert_like_stock(("auto", 4, 2), ours, partial(norm, flax.nnx), normal(2, 5, 5))


def test_unequal_counts_across_shards():
    norm = nnx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
    x, mask = np.arange(8.0)[:, None], np.array([1, 1, 1, 0, 1, 0, 1, 0], bool)[:, None]
    with mesh_of():
        xs, masks = spmd.full_to_shard((x, mask), ROWS)
        norm(xs, mask=masks)
    np.testing.assert_allclose(norm.mean[...], [2.6], rtol=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda norm, xs: spmd.per_shard(norm)(xs),
        lambda norm, xs: spmd.per_shard(norm.__call__)(xs),
        lambda norm, xs: spmd.per_shard(lambda x, by: by["norm"](x))(xs, by={"norm": norm}),
        lambda norm, xs: spmd.per_shard(lambda a, b, x: (a(x), b(x)))(norm, norm, xs),
    ],
    ids=["as the function", "as a method", "as an argument", "shared"],
)
def test_state_reaches_the_caller(call):
    ours, stock = (nn.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)) for nn in (nnx, flax.nnx))
    call(stock, normal(8, 2))
    with mesh_of():
        nnx.jit(lambda norm, x: call(norm, spmd.full_to_shard(x, ROWS)))(ours, normal(8, 2))
    assert_close(nnx.state(ours), nnx.state(stock))
    assert (ours.mean[...] != 0).all()


def test_batch_axes_keep_ensemble_members_apart():
    class Normalise(nnx.Module):
        def __call__(self, x):
            return nnx.BatchNorm(1, rngs=nnx.Rngs(0))(x)

    x = normal(4, 2, 1)
    with mesh_of(d=2, e=2):
        y = jax.jit(nnx.PerShard(Normalise(), P("d", "e"), P("d", "e"), batch_axes="d").__call__)(x)
    assert_close(y, jax.nn.standardize(x, 0))


def groups(rows):
    """For each row, the first row that equals it."""
    rows = np.asarray(rows).tolist()
    return [rows.index(row) for row in rows]


@each_kind
@pytest.mark.parametrize(
    ("spec", "options", "equal_to"),
    [
        (P(("d", "e")), {}, [0, 1, 2, 3]),
        (P("d"), {}, [0, 0, 2, 2]),
        (P(None, "e"), {}, [0, 1, 0, 1]),
        (P(), {}, [0, 0, 0, 0]),
        (P("d", "e"), {"broadcast_dims": [0]}, [0, 1, 0, 1]),
    ],
    ids=str,
)
def test_dropout_masks_differ_where_the_input_does(kind, spec, options, equal_to):
    @nnx.jit
    def each_devices_first_row(dropout):
        rows = dropout(spmd.full_to_shard(jnp.ones((4, 128)), spec))[:1]
        return spmd.shard_to_full(rows, P(("d", "e")))

    dropout = nnx.Dropout(0.5, **options, rngs=nnx.Rngs(0))
    with mesh_of(kind, d=2, e=2):
        first, second = each_devices_first_row(dropout), each_devices_first_row(dropout)
    assert groups(first) == groups(second) == equal_to
    assert set(np.unique(first)) == {0, 2}
    assert not np.array_equal(first, second)
    assert dropout.rngs.count[...] == 2


@pytest.mark.parametrize("checked", [True, False])
def test_dropout_in_a_bare_shard_map(checked):
    def local(x):
        return nnx.Dropout(0.5)(x, rngs=jax.random.key(0))

    with mesh_of():
        mapped = jax.shard_map(local, in_specs=ROWS, out_specs=ROWS, check_vma=checked)
        assert groups(jax.jit(mapped)(jnp.ones((4, 64)))) == [0, 1, 2, 3]


@pytest.mark.parametrize("mesh", [None, ("auto", 1, 1)], ids=str)
def test_dropout_on_one_device_is_stocks(mesh):
    def ours():
        return nnx.PerShard(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), ROWS, ROWS)

    assert_like_stock(mesh, ours, lambda: flax.nnx.Dropout(0.5, rngs=nnx.Rngs(0)), normal(4, 9))


class Noise(nnx.Module):
    def __init__(self, rngs=None):
        self.rngs = rngs

    def __call__(self, x, rngs=None):
        return x + (self.rngs if rngs is None else rngs).normal(x.shape)


@pytest.mark.parametrize("own", [True, False], ids=["own stream", "given stream"])
def test_each_shard_draws_its_own_numbers(own):
    rngs, reference = nnx.Rngs(0), nnx.Rngs(0)
    layer = nnx.PerShard(Noise(rngs if own else None), ROWS, ROWS)
    with mesh_of():
        y = nnx.jit(lambda f, rngs: f(jnp.zeros((4, 2)), rngs=rngs))(layer, None if own else rngs)
    assert groups(y) == [0, 1, 2, 3]
    reference()
    assert rngs() == reference()


def mlp(nn, column, row, middle=()):
    rngs, bias = nnx.Rngs(0), {"bias_init": nnx.initializers.normal(1.0)}
    up, down = column(3, 8, use_bias=not middle, **bias, rngs=rngs), row(8, 3, **bias, rngs=rngs)
    return nnx.Sequential(up, *(getattr(nn, name)(8, rngs=rngs) for name in middle), nn.gelu, down)


def parallel_mlp(axis_name="d", middle=()):
    layers = (nnx.ColumnParallelLinear, nnx.RowParallelLinear)
    return mlp(nnx, *(partial(layer, axis_name=axis_name) for layer in layers), middle)


def stock_mlp(middle=()):
    return mlp(flax.nnx, flax.nnx.Linear, flax.nnx.Linear, middle)


WAYS_TO_RUN = {
    "whole": lambda model: nnx.Sequential(nnx.Sharding(P("e")), model),
    "shards": lambda model: nnx.Sequential(nnx.FullToShard(P("e")), model, nnx.ShardToFull(P("e"))),
    "per shard": lambda model: nnx.PerShard(model, P("e"), P("e")),
    "nested": lambda model: nnx.PerShard(model, P("e"), P("e"), axis_names=["e"]),
}


@each_mesh
@pytest.mark.parametrize("how", WAYS_TO_RUN)
def test_tensor_parallel_mlp(mesh, how):
    assert_like_stock(mesh, lambda: WAYS_TO_RUN[how](parallel_mlp()), stock_mlp, normal(4, 3))


@pytest.mark.parametrize("how", WAYS_TO_RUN)
def test_tensor_parallel_mlp_in_bfloat16(how):
    def narrow(model):
        model.set_attributes(dtype=jnp.bfloat16)
        return model

    want = outcome(narrow(stock_mlp()), normal(4, 3))
    with mesh_of(d=2, e=2):
        assert_close(outcome(WAYS_TO_RUN[how](narrow(parallel_mlp())), normal(4, 3)), want, 2**-6)


@pytest.mark.parametrize("norm", ["BatchNorm", "LayerNorm"])
@pytest.mark.parametrize("how", ["shards", "per shard"])
def test_a_norm_inside_a_tensor_parallel_mlp(how, norm):
    def ours():
        return WAYS_TO_RUN[how](parallel_mlp(middle=[norm]))

    assert_like_stock(("auto", 2, 2), ours, partial(stock_mlp, [norm]), normal(6, 3))


@each_kind
@pytest.mark.parametrize("how", WAYS_TO_RUN)
def test_one_all_reduce_forward_and_one_backward(kind, how):
    def count(f, *args):
        sent = spmd.report(f, *args).collectives
        return [(c.op, c.axes, c.bytes, c.count) for c in sent if "d" in c.axes]

    with mesh_of(kind, d=4, e=1):
        model, x = WAYS_TO_RUN[how](parallel_mlp()), jax.device_put(normal(4, 3), P())
        one = ("all-reduce", ("d",), x.nbytes, 1)
        assert count(lambda model, x: model(x), model, x) == [one]
        step = jax.value_and_grad(lambda model, x: (model(x) ** 2).sum(), (0, 1))
        assert count(step, model, x) == [one, one]


@each_kind
def test_parallel_parameters_are_linears_and_lie_split(kind):
    with mesh_of(kind):
        ours = parallel_mlp(("d",))
    assert_close(nnx.state(ours), nnx.state(stock_mlp()), 0)
    local = [x.addressable_shards[0].data.shape for x in jax.tree.leaves(nnx.state(ours))]
    assert local == [(2,), (3, 2), (3,), (2, 3)]


def test_parallel_layers_in_a_bare_shard_map():
    def ours():
        model = parallel_mlp(("e", "d"))
        run = jax.shard_map(lambda model, x: model(x), in_specs=P(), out_specs=P())
        return partial(run, model)

    with mesh_of(d=2, e=2):
        got = jax.jit(with_gradients(ours()))(normal(4, 3))
    assert_close(got, with_gradients(stock_mlp())(normal(4, 3)))


def test_row_parallel_sums_narrow_floats_in_float32():
    ones = nnx.initializers.ones
    with mesh_of(d=2):
        row = nnx.RowParallelLinear(4, 1, "d", dtype="bfloat16", kernel_init=ones, rngs=nnx.Rngs(0))
        y = row(jnp.array([[256.0, 1, -256, 0]]))
    assert (y.item(), y.dtype) == (1, jnp.bfloat16)


@each_kind
def test_param_specs_split_a_plain_linear_without_traffic(kind):
    def linear(nn):
        return nn.Linear(3, 8, bias_init=nnx.initializers.normal(1.0), rngs=nnx.Rngs(0))

    def ours():
        specs = jax.tree.map(lambda x: P(*[None] * (x.ndim - 1), "d"), nnx.state(linear(nnx)))
        return nnx.PerShard(linear(nnx), P(), P(None, "d"), param_specs=specs)

    assert_like_stock((kind, 4, 1), ours, partial(linear, flax.nnx), normal(2, 3))
    with mesh_of(kind):
        assert traffic(lambda layer, x: layer(x), ours(), normal(2, 3)) == {}


@each_mesh
def test_a_convolution_split_by_height_with_halos(mesh):
    spec = P("e", "d")

    def ours():
        halos = partial(spmd.halo_exchange, axis_name="d", width=1, axis=1)
        conv = nnx.Conv(2, 2, (3, 3), padding=((0, 0), (1, 1)), rngs=nnx.Rngs(0))
        return nnx.Sequential(nnx.FullToShard(spec, pad="edge"), halos, conv, nnx.ShardToFull(spec))

    stock = partial(flax.nnx.Conv, 2, 2, (3, 3))
    assert_like_stock(mesh, ours, lambda: stock(rngs=nnx.Rngs(0)), normal(2, 17, 3, 2))


@pytest.mark.parametrize("how", ["shards", "per shard"])
def test_a_split_is_followed_through_downsampling(how):
    """Pooled and extended, a shard has as many rows as it began with."""
    spec = P(None, "d")

    def layers(nn, *halos):
        rngs, padding = nnx.Rngs(0), "VALID" if halos else "SAME"
        return nnx.Sequential(
            partial(nn.avg_pool, window_shape=(2,), strides=(2,)),
            *halos,
            nn.Conv(3, 3, 3, padding=padding, rngs=rngs),
            nn.LayerNorm(3, reduction_axes=(1, 2), **RANDOM, rngs=rngs),
        )

    def ours():
        model = layers(nnx, partial(spmd.halo_exchange, axis_name="d", width=1, axis=1))
        if how == "per shard":
            return nnx.PerShard(model, spec, spec)
        return nnx.Sequential(nnx.FullToShard(spec), model, nnx.ShardToFull(spec))

    assert_like_stock(("auto", 4, 1), ours, partial(layers, flax.nnx), normal(2, 16, 3))


def test_dropout_shares_a_mask_along_a_downsampled_dimension():
    dropout = made(nnx.Dropout, 0.5, broadcast_dims=[0])
    with mesh_of():
        y = inside([lambda x: x[::2], dropout], jnp.ones((8, 64)))
    assert groups(y) == [0, 0, 0, 0]


class Gathering(nnx.Module):
    def __init__(self):
        self.kernel = nnx.Param(jnp.asarray(normal(8, 3)))

    def __call__(self, x):
        y = x @ spmd.all_gather(self.kernel[...], "d")
        real = spmd.valid_mask("d")[:, None, None]
        return y - spmd.all_reduce(y.sum(0, where=real), "d")


def test_split_parameters_beside_an_uneven_batch():
    """Both are cut to two rows, and only the batch's hold padding."""
    x = normal(7, 1, 8)
    with mesh_of():
        y = nnx.jit(nnx.PerShard.__call__)(
            nnx.PerShard(Gathering(), ROWS, ROWS, param_specs=ROWS), x
        )
    assert_close(y, (x - x.sum(0)) @ normal(8, 3))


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


def test_eagerly_on_the_operands_mesh():
    with mesh_of(d=2, e=2):
        x = jax.device_put(normal(4, 3), P("e"))
    for how in "shards", "per shard":
        assert_close(WAYS_TO_RUN[how](parallel_mlp())(x), stock_mlp()(normal(4, 3)))


def test_embed_replica_id_and_several_arguments():
    class Lookup(nnx.Module):
        def __init__(self):
            self.embed, self.replica = nnx.Embed(5, 2, rngs=nnx.Rngs(0)), nnx.ReplicaId("d")

        def __call__(self, batch, gain, *, shift):
            return {"rows": self.embed(batch["ids"]) * gain + shift, "by": self.replica()[None]}

    ids = np.array([4, 0, 2, 2])
    layer = nnx.PerShard(Lookup(), ({"ids": ROWS}, None), {"rows": ROWS, "by": ROWS})
    rows = layer.module.embed(ids)
    assert_close(layer({"ids": ids}, 2, shift=1), {"rows": 2 * rows + 1, "by": jnp.zeros(1, int)})
    with mesh_of():
        assert_close(layer({"ids": ids}, 2, shift=1), {"rows": 2 * rows + 1, "by": jnp.arange(4)})
        direct = layer.module.embed(spmd.full_to_shard(ids, ROWS))
        assert_close(spmd.shard_to_full(direct, ROWS), rows)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: flax.nnx.BatchNorm(2, axis_name="d", rngs=nnx.Rngs(0)),
        lambda: flax.nnx.BatchNorm(2, use_running_average=True, rngs=nnx.Rngs(0)),
        lambda: flax.nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0)),
    ],
)
def test_stock_layers_that_are_right_are_taken(layer):
    plain = layer()
    plain.axis_name = None
    assert_like_stock(("auto", 4, 1), lambda: nnx.PerShard(layer(), ROWS, ROWS), lambda: plain, X)


X = normal(8, 2)


class Sowing(nnx.Module):
    def __call__(self, x):
        self.seen = nnx.Intermediate(x)
        return x


class Counting(nnx.Module):
    def __init__(self):
        self.total = nnx.data(jnp.zeros(()))

    def __call__(self, x):
        self.total += 1
        return x


def inside(layer, x=X, in_specs=ROWS, out_specs=ROWS, **options):
    return nnx.PerShard(nnx.Sequential(*np.ravel([layer])), in_specs, out_specs, **options)(x)


def made(layer, *args, **options):
    return layer(*args, **options, rngs=nnx.Rngs(0))


MISTAKES = {
    "module.layers.0 is stock Flax's BatchNorm": lambda: inside(made(flax.nnx.BatchNorm, 2)),
    "Use flax_xla_ops.nnx.BatchNorm": lambda: inside(
        made(flax.nnx.BatchNorm, 2, axis_name="d"), X[:7]
    ),
    "stock Flax's Dropout": lambda: inside(made(flax.nnx.Dropout, 0.5)),
    "a value that differs along": lambda: spmd.per_shard(made(flax.nnx.BatchNorm, 2))(
        spmd.full_to_shard(X, ROWS)
    ),
    "seen', which would be lost": lambda: inside(Sowing()),
    "total', which would be lost": lambda: inside(Counting()),
    "padding could reach this reduction": lambda: inside(
        lambda x: x - spmd.all_reduce(x.mean(0), "d", "mean"), X[:7]
    ),
    "window of 3 at stride 1 crosses the": lambda: inside(
        [partial(nnx.max_pool, window_shape=(2,), strides=(2,)), made(nnx.Conv, 2, 2, 3)],
        normal(16, 2),
    ),
    "window of 3 at stride 1 crosses the shards": lambda: inside(
        [lambda x: x.reshape(1, -1, 2), made(nnx.Conv, 2, 2, 3)], normal(1, 8, 3, 2), P(None, "d")
    ),
    "window of 2 at stride 2 crosses the": lambda: inside(
        made(nnx.Conv, 2, 2, 2, 2, padding="CAUSAL")
    ),
    "window of 2 at stride 1 crosses": lambda: inside(made(nnx.Conv, 2, 2, 2, padding="VALID")),
    "does not keep it": lambda: inside(lambda x: jax.lax.psum(x.sum(), "d"), X[:7], ROWS, P()),
    "Only a batch that comes first": lambda: inside(jnp.sin, X, P(None, "d"), P(None, "d")),
    "which positions of shape": lambda: inside(
        [lambda x: x.reshape(-1, 1), made(nnx.BatchNorm, 1)], X[:7]
    ),
    "still differs along mesh axis 'd'": lambda: inside(jnp.sum, X, ROWS, P()),
    "where the module has no variable": lambda: inside(jnp.sin, param_specs={"kernel": ROWS}),
    "kernel' has shape": lambda: inside(
        made(nnx.Linear, 2, 2, use_bias=False), X, P(), P(), param_specs=ROWS
    ),
    "batch_axes is": lambda: inside(jnp.sin, batch_axes="z"),
    "in_specs is 'd'": lambda: inside(jnp.sin, X, "d"),
    "window of 3 at stride 1 crosses": lambda: inside(made(nnx.Conv, 2, 2, 3)),
    "window of 4 at stride 2 crosses": lambda: inside(made(nnx.ConvTranspose, 2, 2, 4, 2)),
    "window of 2 at stride 2 crosses": lambda: inside(
        partial(nnx.avg_pool, window_shape=(2,), strides=(2,)), normal(12, 2)
    ),
    "6 features split unevenly": lambda: made(nnx.ColumnParallelLinear, 2, 6, "d"),
    "no axis 'model'": lambda: made(nnx.RowParallelLinear, 4, 2),
    "splits its output features": lambda: inside(made(nnx.ColumnParallelLinear, 2, 4, "d")),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with mesh_of(), pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(MISTAKES[message])

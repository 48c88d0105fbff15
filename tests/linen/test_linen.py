"""Our Linen layers against stock's, on whole arrays and on shards."""

import inspect
from functools import partial

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from jax import P

from flax_xla_ops import linen, spmd
from tests.helpers import assert_close, drawn, mesh_of, normal
from tests.meshes import each_kind, on

KEY, ROWS = jax.random.key(0), P("d")
WEIGHTS = {"kernel_init": drawn, "bias_init": drawn}
AFFINE = {"scale_init": drawn, "bias_init": drawn}
TRAINING = {"use_running_average": False, "momentum": 0.5}


@partial(jax.jit, static_argnums=0)
def outcome(model, x, options):
    """Initial variables, then the output, the gradients and the updated statistics."""
    variables = model.init(KEY, x, **options)

    def forward(params, x):
        both = variables | {"params": params}
        return model.apply(both, x, **options, mutable="batch_stats", rngs={"dropout": KEY})

    y, pull_back, updates = jax.vjp(forward, variables.get("params", {}), x, has_aux=True)
    params, dx = pull_back(jnp.zeros_like(y) + normal(*y.shape, seed=1, dtype=y.dtype))
    return variables, (y, params, updates, dx if jnp.issubdtype(x.dtype, jnp.floating) else None)


class Around(flax.linen.Module):
    """Gives layers their automatic names, on which their initial values depend."""

    make: object

    @flax.linen.compact
    def __call__(self, x, **options):
        return self.make()(x, **options)


def assert_twins(ours, stock, x, mesh=None, tolerance=2e-5, **options):
    want = outcome(Around(stock), x, options)
    with on(mesh):
        got = outcome(Around(ours), x, options)
    assert_close(got[0], want[0], 0)
    assert_close(got[1], want[1], tolerance)


MASK = normal(3, 2, 4, 4) > 0
WINDOWS = [
    {"strides": (3, 2), "padding": [(1, 2), 0], "use_bias": False, "precision": "highest"},
    {"padding": "CIRCULAR", "strides": (2, 3), "kernel_dilation": (3, 1), "mask": MASK},
]
LAYERS = [
    *[("Conv", (4, (3, 2)), WEIGHTS | options) for options in WINDOWS],
    ("Conv", (4, 3), {"padding": "CAUSAL", "feature_group_count": 4, "kernel_init": drawn}),
    ("Conv", (4, (3, 2)), WEIGHTS | {"input_dilation": 2, "padding": 1, "dtype": "bfloat16"}),
    *[("ConvTranspose", (4, (3, 2)), WEIGHTS | options) for options in WINDOWS],
    ("ConvTranspose", (3, 3, 2), WEIGHTS | {"transpose_kernel": True, "param_dtype": "bfloat16"}),
    ("Dense", (3,), {}),
    ("Dense", (3,), WEIGHTS | {"dtype": "bfloat16", "dot_general": jax.lax.dot_general}),
    ("DenseGeneral", ((2, 3),), WEIGHTS | {"axis": (-1, 2)}),
    ("DenseGeneral", (3,), WEIGHTS | {"batch_dims": (0,)}),
    ("SelfAttention", (2,), WEIGHTS),
    ("Einsum", ((4, 2, 3), "...c,chd->...dh"), WEIGHTS),
    ("Einsum", ((4, 3), "abcd, de -> e"), {"use_bias": False, "kernel_init": drawn}),
    ("BatchNorm", (), AFFINE | TRAINING),
    ("BatchNorm", (), TRAINING | {"axis": (1, 3), "use_scale": False, "epsilon": 0.1}),
    ("BatchNorm", (), AFFINE | TRAINING | {"dtype": "bfloat16", "use_bias": False}),
    ("BatchNorm", (True,), AFFINE | {"axis": 1, "force_float32_reductions": False}),
    ("LayerNorm", (), AFFINE),
    ("LayerNorm", (0.1,), AFFINE | {"reduction_axes": (1, 2), "feature_axes": (2, 3)}),
    ("LayerNorm", (), {"use_scale": False, "use_bias": False, "use_fast_variance": False}),
    ("Dropout", (0.5,), {"broadcast_dims": (1,), "deterministic": False}),
    ("MultiHeadAttention", (2,), WEIGHTS | {"dropout_rate": 0.5, "deterministic": False}),
    ("MultiHeadDotProductAttention", (2,), {"kernel_init": drawn, "normalize_qk": True}),
]


@pytest.mark.parametrize(("name", "args", "options"), LAYERS, ids=[case[0] for case in LAYERS])
def test_layer(name, args, options):
    ours, stock = (partial(getattr(nn, name), *args, **options) for nn in (linen, flax.linen))
    narrow = any(value == "bfloat16" for value in options.values() if isinstance(value, str))
    assert_twins(ours, stock, normal(2, 5, 6, 4), tolerance=2**-5 if narrow else 2e-5)


@pytest.mark.parametrize("name", ["BatchNorm", "LayerNorm"])
def test_masked_statistics(name):
    options = AFFINE | (TRAINING if name == "BatchNorm" else {})
    ours, stock = (partial(getattr(nn, name), **options) for nn in (linen, flax.linen))
    assert_twins(ours, stock, normal(6, 8), mask=normal(6, 8, seed=2) > -0.8)


@pytest.mark.parametrize("rows", [1, 5])
def test_embed(rows):
    ours, stock = (partial(nn.Embed, rows, 3, embedding_init=drawn) for nn in (linen, flax.linen))
    assert_twins(ours, stock, np.array([[0, 4], [4, -1]]))


def test_where_stock_is_wrong():
    x = jnp.array([[9999.0], [10001.0]])
    y, _ = linen.BatchNorm(False).init_with_output(KEY, x)
    np.testing.assert_allclose(y.ravel(), [-1, 1], atol=1e-4)
    embed, ids = linen.Embed(2, 1, dtype="bfloat16"), jnp.zeros(1000, int)
    grads = jax.grad(lambda v: embed.apply(v, ids).astype("float32").sum())(embed.init(KEY, ids))
    assert grads["params"]["embedding"][0, 0] == 1000


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Dense", (1,)),
        ("DenseGeneral", (1,)),
        ("Einsum", ((1, 1), "abc,cd->abd")),
        ("Conv", (1, (1,))),
        ("ConvTranspose", (1, (1,))),
        ("MultiHeadAttention", (1,)),
        ("RowParallelLinear", (1,)),
    ],
)
def test_a_narrow_bias_gradient_is_summed_wide(name, args):
    layer, x = getattr(linen, name)(*args, dtype="bfloat16"), jnp.ones((1024, 1, 1))
    y, pull_back = jax.vjp(jax.jit(lambda v: layer.apply(v, x)), jax.jit(layer.init)(KEY, x))
    grads = pull_back(jnp.ones_like(y))[0]["params"]
    assert (y.dtype, grads.get("out", grads)["bias"].item()) == (jnp.bfloat16, 1024)


def network(nn):
    return [
        nn.Conv(4, (3,), use_bias=False, kernel_init=drawn),
        nn.BatchNorm(**AFFINE, **TRAINING),
        nn.gelu,
        partial(nn.max_pool, window_shape=(2,), strides=(2,)),
        nn.ConvTranspose(4, (2,), (2,), **WEIGHTS),
        nn.LayerNorm(**AFFINE),
        nn.Einsum((4, 4), "abc,cd->abd", **WEIGHTS),
        nn.Dense(3, **WEIGHTS),
    ]


def chain(layers):
    def run(x):
        for layer in layers:
            x = layer(x)
        return x

    return run


def test_checkpoints_and_intermediates_are_stocks():
    x = normal(2, 4, 2)
    ours, stock = (Around(lambda nn=nn: chain(network(nn))) for nn in (linen, flax.linen))
    variables = [jax.jit(model.init)(jax.random.key(i), x) for i, model in enumerate((ours, stock))]
    for target, saved in variables, variables[::-1]:
        loaded = serialization.from_bytes(target, serialization.to_bytes(saved))
        options = {"mutable": ["batch_stats"], "capture_intermediates": True}
        assert_close(*(jax.jit(partial(m.apply, **options))(loaded, x) for m in (ours, stock)))


def test_lifted_transformations():
    def stacked(nn):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        mapped = nn.vmap(nn.Conv, **axes)(4, (3,), **WEIGHTS, name="mapped")
        return chain([mapped, nn.remat(nn.Dense)(4, **WEIGHTS), nn.jit(nn.LayerNorm)()])

    assert_twins(partial(stacked, linen), partial(stacked, flax.linen), normal(2, 1, 5, 4))


OURS = {name for name in dir(flax.linen) if vars(linen).get(name) is not getattr(flax.linen, name)}
OURS = {name for name in OURS if not name.startswith("_")}
ADDED = {"ring", "cache_spec", "lengths", "quantize"}


def test_every_other_name_is_stock():
    layers = {case[0] for case in LAYERS} | {"Embed"}
    assert layers | {"gelu", "max_pool", "avg_pool"} == OURS


@pytest.mark.parametrize("name", sorted(name for name in OURS if name[0].isupper()))
@pytest.mark.parametrize("method", ["__init__", "__call__"])
def test_signatures_equal_stock(name, method):
    def parameters(library):
        found = inspect.signature(getattr(getattr(library, name), method)).parameters.values()
        # Linen puts these two last, so behind a keyword-only field they are keywords too.
        kinds = {p.name: None if p.name in ("parent", "name") else p.kind for p in found}
        return [(p.name, kinds[p.name], p.default) for p in found if p.name not in ADDED]

    assert parameters(linen) == parameters(flax.linen)


@pytest.mark.parametrize("mesh", [None, ("auto", 4, 2), ("explicit", 4, 1)], ids=str)
@pytest.mark.parametrize("how", ["between conversions", "per shard"])
def test_on_an_uneven_batch(mesh, how):
    def ours():
        if how == "per shard":
            return linen.PerShard(linen.Sequential(network(linen)), ROWS, ROWS)
        return chain(
            [linen.FullToShard(ROWS, pad="edge"), *network(linen), linen.ShardToFull(ROWS)]
        )

    assert_twins(ours, lambda: chain(network(flax.linen)), normal(5, 4, 2), mesh, 5e-5)


def mlp(parallel):
    nn, axis = (linen, {"axis_name": "d"}) if parallel else (flax.linen, {})
    up, down = (nn.ColumnParallelLinear, nn.RowParallelLinear) if parallel else [nn.Dense] * 2
    first = up(8, use_bias=False, kernel_init=drawn, **axis, name="up")
    return [first, nn.BatchNorm(**TRAINING), nn.gelu, down(3, **WEIGHTS, **axis, name="down")]


WAYS_TO_RUN = {
    "whole": chain,
    "shards": lambda layers: chain([linen.FullToShard(P("e")), *layers, linen.ShardToFull(P("e"))]),
    "per shard": lambda layers: linen.PerShard(linen.Sequential(layers), P("e"), P("e")),
}


@pytest.mark.parametrize("mesh", [None, ("auto", 2, 2), ("explicit", 4, 2)], ids=str)
@pytest.mark.parametrize("how", WAYS_TO_RUN)
def test_tensor_parallel_mlp(mesh, how):
    def ours():
        return WAYS_TO_RUN[how](mlp(True))

    assert_twins(ours, lambda: chain(mlp(False)), normal(6, 3), mesh, 5e-5)


class Parallel(linen.Module):
    @linen.compact
    def __call__(self, x):
        hidden = linen.ColumnParallelLinear(8, axis_name="d", name="up")(x)
        return linen.RowParallelLinear(3, axis_name="d", name="down")(linen.gelu(hidden))


@pytest.mark.parametrize("how", WAYS_TO_RUN)
def test_one_all_reduce_forward_and_one_backward(how):
    def make():
        if how != "per shard":
            return WAYS_TO_RUN[how]([Parallel()])
        specs = {"up": {"kernel": P(None, "d"), "bias": ROWS}, "down": {"kernel": ROWS}}
        return linen.PerShard(Parallel(), P("e"), P("e"), param_specs=specs)

    model, x = Around(make), normal(4, 3)
    with mesh_of(d=4, e=1):
        step = jax.value_and_grad(lambda v, x: (model.apply(v, x) ** 2).sum(), (0, 1))
        sent = spmd.report(step, jax.eval_shape(model.init, KEY, x), x).collectives
    assert [(c.op, c.bytes) for c in sent if "d" in c.axes] == [("all-reduce", x.nbytes)] * 2


@each_kind
def test_param_specs_split_a_plain_layer(kind):
    def ours():
        specs = {"kernel": P(None, "d"), "bias": ROWS}
        return linen.PerShard(linen.Dense(8, **WEIGHTS), P(), P(None, "d"), param_specs=specs)

    assert_twins(ours, partial(flax.linen.Dense, 8, **WEIGHTS), normal(2, 3), (kind, 4, 1))


class Random(linen.Module):
    @linen.compact
    def __call__(self, x):
        drop = linen.Dropout(0.5, deterministic=False)
        noise = jax.random.normal(self.make_rng("noise"), x.shape)
        return drop(x), drop(jnp.ones(x.shape)), noise, x * linen.ReplicaId("d")()


def test_random_numbers_on_shards():
    rngs = {"dropout": KEY, "noise": KEY}
    layer = linen.PerShard(Random(), ROWS, (ROWS, P(), ROWS, ROWS))
    with mesh_of():
        masked, shared, noise, ids = jax.jit(layer.apply)({}, jnp.ones((4, 64)), rngs=rngs)
    assert len(np.unique(masked, axis=0)) == len(np.unique(noise, axis=0)) == 4
    assert (shared.shape, set(np.unique(shared))) == ((1, 64), {0, 2})
    np.testing.assert_array_equal(np.asarray(ids)[:, 0], range(4))


def inside(layer, **options):
    model, x = linen.PerShard(layer, ROWS, ROWS, **options), normal(8, 2)
    return model.apply(model.init(KEY, x), x, mutable=True, rngs={"dropout": KEY})


MISTAKES = {
    "module is stock Flax's BatchNorm": lambda: inside(flax.linen.BatchNorm(False)),
    "Use flax_xla_ops.linen.Dropout": lambda: inside(flax.linen.Dropout(0.5, deterministic=False)),
    "has no variable": lambda: inside(linen.Dense(2), param_specs={"weight": ROWS}),
    "crosses the shards' edges": lambda: inside(linen.Conv(2, 3)),
    "is the sequence": lambda: inside(linen.MultiHeadAttention(1)),
    "padding is 'same-ish'": lambda: linen.Conv(2, 3, padding="same-ish"),
    "does not divide the 2 in_features": lambda: inside(linen.Conv(3, 1, feature_group_count=3)),
    "two operands": lambda: inside(linen.Einsum((2,), "ab,b")),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with mesh_of(), pytest.raises(ValueError, match=message):
        jax.eval_shape(MISTAKES[message])

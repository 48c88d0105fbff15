import inspect
from functools import partial

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from flax_xla_ops import nnx, ops
from tests.helpers import assert_close, drawn, mesh_of, normal, with_gradients


def plain_state(layer):
    keys, rest = nnx.state(layer, nnx.RngKey, ...)
    return jax.device_get((jax.tree.map(jax.random.key_data, keys), rest))


def assert_twins(name, arguments, options, x, tolerance=1e-5, **call):
    """The same initial state, outputs, gradients and state afterwards."""

    def observe(library):
        layer = getattr(library, name)(*arguments, **options, rngs=nnx.Rngs(3))
        graph, params, rest = nnx.split(layer, nnx.Param, ...)
        step = with_gradients(lambda p, x: nnx.merge(graph, p, rest, copy=True)(x, **call))
        before = plain_state(layer)
        derivatives = jax.jit(step)(params, x)
        return before, (derivatives, layer(x, **call), plain_state(layer))

    ours, stock = observe(nnx), observe(flax.nnx)
    assert_close(ours[0], stock[0], tolerance=0)
    assert_close(ours[1], stock[1], tolerance)


SHARED_OPTIONS = [
    {},
    {"strides": 2, "padding": "VALID"},
    {"strides": (3, 2), "padding": [(1, 2), 0], "use_bias": False},
    {"kernel_dilation": 2, "padding": 1},
    {"padding": "CIRCULAR"},
    {"padding": "CIRCULAR", "strides": (2, 3), "kernel_dilation": (3, 1)},
    {"mask": jnp.asarray(normal(3, 2, 4, 4) > 0), "precision": "highest"},
]
INITIALISERS = {"kernel_init": drawn, "bias_init": drawn}


@pytest.mark.parametrize(
    "options",
    [
        *SHARED_OPTIONS,
        {"padding": "REFLECT", "feature_group_count": 4},
        {"input_dilation": 2, "padding": 1, "feature_group_count": 2},
    ],
)
def test_conv(options):
    assert_twins("Conv", (4, 4, (3, 2)), INITIALISERS | options, normal(2, 7, 6, 4))


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize("options", SHARED_OPTIONS)
def test_conv_transpose(options, transpose_kernel):
    options = INITIALISERS | options | {"transpose_kernel": transpose_kernel}
    assert_twins("ConvTranspose", (4, 4, (3, 2)), options, normal(2, 5, 4, 4))


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_any_batch_shape(name, batch):
    assert_twins(name, (3, 5, 3, 2), INITIALISERS, normal(*batch, 7, 3))


def test_causal_conv():
    assert_twins(
        "Conv", (4, 4, 3), {"padding": "CAUSAL", "feature_group_count": 4}, normal(2, 9, 4)
    )


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("preferred", [None, jnp.float32])
def test_bfloat16_conv(name, preferred):
    options = INITIALISERS | {"dtype": jnp.bfloat16, "preferred_element_type": preferred}
    options["use_bias"] = preferred is not None  # stock sums a narrow bias's gradient wrongly
    assert_twins(name, (3, 5, 3), options, normal(2, 7, 3), tolerance=2**-7)


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {}),
        ({"axis": 1, "momentum": 0.5, "epsilon": 0.1}, {}),
        ({"use_bias": False, "use_scale": False, "use_fast_variance": False}, {}),
        ({"axis": (2, -1)}, {}),
        ({"use_running_average": True}, {}),
        ({"use_running_average": True}, {"use_running_average": False}),
        ({}, {"mask": normal(6, 4, 4) > -0.5}),
        ({}, {"mask": normal(6, 1, 1) > -0.5}),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_batch_norm(options, call, dtype):
    x = normal(6, 4, 4) + (1j * normal(6, 4, 4, seed=5) if dtype == "complex64" else 0)
    options = {"scale_init": drawn, "bias_init": drawn} | options
    tolerance = 2**-7 if dtype == "bfloat16" else 1e-5
    assert_twins("BatchNorm", (4,), options, x.astype(jnp.dtype(dtype)), tolerance, **call)


@pytest.mark.parametrize(("mean", "count"), [(1e4, 2), (-3e6, 2), (1e4, 1 << 20)])
@pytest.mark.parametrize("masked", [False, True])
def test_batch_norm_variance_does_not_cancel(mean, count, masked):
    signs = np.resize([-1, 1], (count, 1)).astype("float32")
    norm = nnx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
    y = norm(signs + np.float32(mean), mask=np.ones((count, 1), bool) if masked else None)
    np.testing.assert_allclose(y, signs, rtol=1e-5)
    np.testing.assert_allclose(norm.var[...], 1, rtol=1e-5)


def test_batch_norm_gradient_does_not_cancel():
    x = normal(64, 3).round()
    step = jax.jit(with_gradients(lambda x: ops.batch_norm(x)[0]))
    assert_close(step(x + 8192), step(x))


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_batch_norm_keeps_only_its_input(dtype):
    x, scale = normal(32, 8, 8, 4, dtype=dtype), normal(4)
    _, pull_back = jax.vjp(lambda *a: ops.batch_norm(*a, dtype=dtype)[0], x, scale, scale)
    assert x.nbytes <= sum(kept.nbytes for kept in jax.tree.leaves(pull_back)) < x.nbytes + 256


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {}),
        ({"reduction_axes": (1, 2), "epsilon": 0.1}, {}),
        ({"reduction_axes": 1, "use_bias": False}, {}),
        ({"reduction_axes": (1, -1), "feature_axes": 1, "use_fast_variance": False}, {}),
        ({"use_scale": False}, {}),
        ({}, {"mask": np.array([True, True, False, True])}),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_layer_norm(options, call, dtype):
    x = normal(6, 4, 4) + (1j * normal(6, 4, 4, seed=5) if dtype == "complex64" else 0)
    options = {"scale_init": drawn, "bias_init": drawn} | options
    tolerance = 2**-7 if dtype == "bfloat16" else 1e-5
    assert_twins("LayerNorm", (4,), options, x.astype(jnp.dtype(dtype)), tolerance, **call)


ATTENTION = INITIALISERS | {"decode": False}


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Linear", (4, 3), {}),
        ("Linear", (4, 3), {"use_bias": False, "precision": "highest", "kernel_init": drawn}),
        (
            "Linear",
            (4, 3),
            INITIALISERS | {"dtype": "bfloat16", "preferred_element_type": "float32"},
        ),
        ("Linear", (4, 3), INITIALISERS | {"dot_general": jax.lax.dot_general}),
        ("LinearGeneral", ((5, 4), (2, 3)), INITIALISERS | {"axis": (1, -1)}),
        ("LinearGeneral", (4, 3), INITIALISERS | {"batch_axis": {0: 2}, "param_dtype": "bfloat16"}),
        ("Einsum", ("...c,chd->...dh", (4, 2, 3), (3, 2)), INITIALISERS),
        ("Einsum", ("abc,cd->d", (4, 3)), {"kernel_init": drawn, "dtype": "bfloat16"}),
        ("Dropout", (0.5,), {"broadcast_dims": (1,)}),
        ("MultiHeadAttention", (2, 4), ATTENTION | {"dropout_rate": 0.5, "deterministic": False}),
        ("MultiHeadAttention", (4, 4, 8, 3), ATTENTION | {"num_kv_heads": 2, "use_bias": False}),
        ("MultiHeadAttention", (2, 4), ATTENTION | {"normalize_qk": True}),
    ],
)
def test_other_layers(name, arguments, options):
    narrow = "bfloat16" in [value for value in options.values() if isinstance(value, str)]
    assert_twins(name, arguments, options, normal(2, 5, 4), 2**-6 if narrow else 1e-5)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Linear", (1, 1), {}),
        ("LinearGeneral", (1, 1), {}),
        ("Einsum", ("abc,cd->abd", (1, 1), (1,)), {}),
        ("Conv", (1, 1, 1), {}),
        ("ConvTranspose", (1, 1, 1), {}),
        ("MultiHeadAttention", (1, 1), {"decode": False}),
        ("ColumnParallelLinear", (1, 1), {}),
        ("BatchNorm", (1,), {"use_running_average": True}),
    ],
)
def test_a_narrow_bias_gradient_is_summed_wide(name, arguments, options):
    layer = getattr(nnx, name)(*arguments, **options, dtype="bfloat16", rngs=nnx.Rngs(0))
    y, pull_back = jax.vjp(jax.jit(lambda layer: layer(jnp.ones((1024, 1, 1)))), layer)
    (grads,) = pull_back(jnp.ones_like(y))
    assert (y.dtype, getattr(grads, "out", grads).bias[...].item()) == (jnp.bfloat16, 1024)


def test_causal_attention_by_blocks():
    x = normal(2, 200, 4)
    options = ATTENTION | {"use_bias": False}  # the keys' bias has no gradient but rounding
    assert_twins("MultiHeadAttention", (2, 4), options, x, is_causal=True, mask=x[0, :, 0] > 0)


def test_checkpoints_load_both_ways(tmp_path):
    def build(nn, seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(
            nn.Conv(4, 4, 3, **INITIALISERS, rngs=rngs),
            nn.BatchNorm(4, use_running_average=True, scale_init=drawn, rngs=rngs),
            nn.MultiHeadAttention(2, 4, **ATTENTION, rngs=rngs),
            nn.ConvTranspose(4, 2, 2, **INITIALISERS, rngs=rngs),
        )

    run = jax.jit(lambda model: model(normal(2, 5, 4)))
    for writer, reader in (nnx, flax.nnx), (flax.nnx, nnx):
        saved, loading = build(writer, 0), build(reader, 1)
        with ocp.StandardCheckpointer() as store:
            store.save(tmp_path / writer.__name__, nnx.state(saved))
            store.wait_until_finished()
            nnx.update(loading, store.restore(tmp_path / writer.__name__, nnx.state(loading)))
        assert_close(run(loading), run(saved))


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("options", [{}, {"dtype": jnp.bfloat16}])
def test_embed(rows, options):
    ids = jnp.array([[3, 0], [-1, 7]])

    def observe(library):
        layer = library.Embed(rows, 3, **options, rngs=nnx.Rngs(0))
        return nnx.state(layer), layer(ids), layer(ids[0])

    assert_close(observe(nnx), observe(flax.nnx), tolerance=0)


@pytest.mark.parametrize("param_dtype", ["float32", "bfloat16", "float16"])
def test_embed_sums_its_gradient_wide(param_dtype):
    layer = nnx.Embed(2, 1, dtype=jnp.bfloat16, param_dtype=param_dtype, rngs=nnx.Rngs(0))
    gradient = nnx.grad(lambda layer: layer(jnp.zeros(4000, int)).sum())(layer)
    assert gradient["embedding"][...].ravel().tolist() == [4000, 0]


def test_layer_norm_does_not_cancel():
    x, layer = normal(3, 64).round(), nnx.LayerNorm(64, scale_init=drawn, rngs=nnx.Rngs(0))
    step = jax.jit(with_gradients(layer))
    assert_close(step(x + 8192), step(x))


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gelu_is_stock_and_keeps_only_its_input(approximate, dtype):
    x = np.concatenate([3 * normal(500), [0, 50, -50, np.inf, np.nan]]).astype(jnp.dtype(dtype))
    ours, stock = (partial(m.gelu, approximate=approximate) for m in (nnx, flax.nnx))
    assert_close(jax.jit(with_gradients(ours))(x), jax.jit(with_gradients(stock))(x), 1e-6)
    assert sum(kept.nbytes for kept in jax.tree.leaves(jax.vjp(ours, x)[1])) == x.nbytes


LAYERS = {"Conv", "ConvTranspose", "BatchNorm", "LayerNorm", "Embed", "Dropout", "Linear"}
LAYERS |= {"LinearGeneral", "Einsum", "MultiHeadAttention"}


@pytest.mark.parametrize("name", sorted(LAYERS))
@pytest.mark.parametrize("method", ["__init__", "__call__"])
def test_signatures_equal_stock(name, method):
    def parameters(library):
        signature = inspect.signature(getattr(getattr(library, name), method))
        return [
            (p.name, p.kind, p.default)
            for p in signature.parameters.values()
            if p.name not in ("lengths", "quantize")
        ]

    assert parameters(nnx) == parameters(flax.nnx)


def test_every_other_name_is_stock():
    public = [name for name in dir(flax.nnx) if not name.startswith("_")]
    replaced = {name for name in public if vars(nnx)[name] is not getattr(flax.nnx, name)}
    assert replaced == LAYERS | {"gelu", "max_pool", "min_pool", "avg_pool"}


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        (
            "Conv",
            (6, 8, 3),
            {"feature_group_count": 4},
            "is 4, which does not divide the 6 in_features",
        ),
        ("Conv", (8, 6, 3), {"feature_group_count": 4}, "the 6 out_features"),
        ("Conv", (4, 4, (3, 0)), {}, r"kernel_size is \(3, 0\)"),
        ("Conv", (4, 4, 3, (1, 1)), {}, r"strides is \(1, 1\). Pass 1 integers"),
        ("Conv", (4, 4, 3), {"padding": "same-ish"}, "padding is 'same-ish'"),
        ("Conv", (3, 4, 3), {}, r"inputs has shape \(2, 5, 4\), .* in_features=3"),
        ("Conv", (4, 4, (3, 3, 3)), {}, r"shape \[\*batch, size, size, size, 4\]"),
        ("ConvTranspose", (3, 4, 3), {}, "in_features=3"),
        ("ConvTranspose", (4, 4, 3), {"padding": "CAUSAL"}, "padding is 'CAUSAL'"),
        ("ConvTranspose", (4, 4, 3), {"mask": jnp.ones(3)}, r"mask has shape \(3,\)"),
        ("BatchNorm", (1,), {}, "with 4 features along axes .2,., but num_features is 1"),
        ("LayerNorm", (3,), {}, r"scale has shape \(3,\), .* has 4 features"),
        ("LayerNorm", (4,), {"reduction_axes": 3}, "reduction_axes is 3, .* from -3 to 2"),
        ("BatchNorm", (4,), {"axis": 3}, "axis is 3, .* from -3 to 2"),
    ],
)
def test_bad_arguments(name, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(nnx, name)(*arguments, **options, rngs=nnx.Rngs(0))(jnp.ones((2, 5, 4)))

"""GPUs and TPUs get stock's program. These tests lower for them, and need neither."""

from collections import Counter
from contextlib import nullcontext
from functools import partial

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from flax_xla_ops import accelerate, linen, nnx, ops
from flax_xla_ops.keras import layers
from tests.helpers import AXIS_TYPES, assert_close, mesh_of, normal, with_gradients
from tests.keras.helpers import cheap_normal
from tests.ops.test_pool import POOLS, windows

PLATFORMS = ["cuda", "tpu"]
HEAVY_OPS = {
    *("convolution", "dot", "dot_general", "reduce_window", "select_and_scatter"),
    *("while", "custom_call", "sort", "gather", "scatter"),
}
X = jax.ShapeDtypeStruct((4, 16, 16, 8), "float32")


def count_ops(f, *args, platform):
    """Counts the ops that XLA is left with, once it has removed dead code and folded constants."""
    module = jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).compiler_ir()
    functions = {op.name.value: op for op in module.body if op.operation.name == "func.func"}
    nodes = []

    def inline(name, arguments):
        """Maps each value to the set of nodes behind it, or to nothing if it is constant."""
        block = functions[name].entry_block
        sources = dict(zip(block.arguments, arguments, strict=True))
        for op in (view.operation for view in block):
            operands = [sources[value] for value in op.operands]
            if op.name == "func.return":
                return operands
            if op.name == "func.call":
                results = inline(op.attributes["callee"].value, operands)
            elif behind := frozenset().union(*operands):
                results = [behind | {len(nodes)}] * len(op.results)
                nodes.append(op.name.removeprefix("stablehlo."))
            else:
                results = [behind] * len(op.results)
            sources.update(zip(op.results, results, strict=True))

    argument = frozenset(["argument"])
    live = frozenset().union(*inline("main", [argument] * len(functions["main"].arguments)))
    return Counter(nodes[index] for index in live - argument)


def heavy(counts):
    return {name: count for name, count in counts.items() if name in HEAVY_OPS}


def value_and_gradients(f):
    def run(cotangent, *args):
        y, pull_back = jax.vjp(f, *args)
        return y, pull_back(cotangent)

    return run


def assert_lowers_as_stock(ours, stock, *args, platform, extra_ops=4):
    y = jax.eval_shape(stock, *args)
    for transform, operands in (lambda f: f, args), (value_and_gradients, (y, *args)):
        got, want = (count_ops(transform(f), *operands, platform=platform) for f in (ours, stock))
        assert heavy(got) == heavy(want)
        assert got.total() <= want.total() + extra_ops, (got - want, want - got)


def run_on_cpu(f, *args, platform):
    """Runs the very program that ``platform`` would get."""
    unchecked = [jax.export.DisabledSafetyCheck.platform()]
    exported = jax.export.export(jax.jit(f), platforms=[platform], disabled_checks=unchecked)(*args)
    return jax.jit(exported.call)(*args)


# Each interface returns our function, stock's, and their arguments.

GROUPS = {"dense": 1, "depthwise": 8, "grouped": 2}
LAYERS = [*GROUPS, "transposed", *POOLS, "batch_norm"]
WINDOW = ((3, 3), (2, 2), "SAME")
NHWC = ("NHWC", "HWIO", "NHWC")


def stock_batch_norm(x, scale, bias):
    variables = {"params": {"scale": scale, "bias": bias}}
    return flax.linen.BatchNorm(False).apply(variables, x, mutable=True)[0]


def pools(name, ours, stock):
    def call(library, x):
        return getattr(library, name)(x, *WINDOW)

    return partial(call, ours), partial(call, stock), X


def through_ops(name):
    if name in POOLS:
        return pools(name, ops, flax.nnx)
    if name == "batch_norm":
        return lambda *args: ops.batch_norm(*args)[0], stock_batch_norm, X, normal(8), normal(8)

    def convolve(library, x, w):
        if name == "transposed":
            return library.conv_transpose(x, w, (2, 2), "SAME")
        return library.conv_general_dilated(x, w, (2, 2), "SAME", None, None, NHWC, GROUPS[name])

    kernel = normal(3, 3, 8 // GROUPS.get(name, 1), 8)
    return partial(convolve, ops), partial(convolve, lax), X, kernel


def through_accelerate(name):
    _, stock, *args = through_ops(name)
    return accelerate(stock), stock, *args


def make_flax_layer(library, name, *features, **options):
    if name == "batch_norm":
        return library.BatchNorm(*features, use_running_average=False, **options)
    if name == "transposed":
        return library.ConvTranspose(*features, 8, (3, 3), (2, 2), **options)
    return library.Conv(*features, 8, (3, 3), feature_group_count=GROUPS[name], **options)


def through_nnx(name):
    if name in POOLS:
        return pools(name, nnx, flax.nnx)

    def build(library):
        return make_flax_layer(library, name, 8, rngs=nnx.Rngs(0))

    def call(library, params, x):
        layer = build(library)
        nnx.update(layer, params)
        return layer(x)

    params = jax.eval_shape(lambda: nnx.state(build(flax.nnx), nnx.Param))
    return partial(call, nnx), partial(call, flax.nnx), params, X


def through_linen(name):
    if name in POOLS:
        return pools(name, linen, flax.linen.pooling)

    def call(library, params, x):
        return make_flax_layer(library, name).apply({"params": params}, x, mutable=True)[0]

    variables = jax.eval_shape(make_flax_layer(flax.linen, name).init, jax.random.key(0), X)
    return partial(call, linen), partial(call, flax.linen), variables["params"], X


def through_keras(name):
    if name == "min_pool":
        pytest.skip("Keras has no min pool.")
    cheap = {"kernel_initializer": cheap_normal}
    class_name, args, options = {
        "dense": ("Conv2D", (8, 3), cheap),
        "depthwise": ("DepthwiseConv2D", (3,), {"depthwise_initializer": cheap_normal}),
        "grouped": ("Conv2D", (8, 3), cheap | {"groups": 2}),
        "transposed": ("Conv2DTranspose", (8, 3, 2), cheap),
        "max_pool": ("MaxPooling2D", (3, 2, "same"), {}),
        "avg_pool": ("AveragePooling2D", (3, 2, "same"), {}),
        "batch_norm": ("BatchNormalization", (), {}),
    }[name]
    ours, stock = (getattr(lib, class_name)(*args, **options) for lib in (layers, keras.layers))
    ours.build(X.shape)
    stock.build(X.shape)

    def call(layer, weights, x):
        with keras.StatelessScope(zip(layer.trainable_variables, weights, strict=True)):
            return layer(x, training=True)

    weights = [v.value for v in stock.trainable_variables]
    return partial(call, ours), partial(call, stock), weights, X


INTERFACES = {
    "ops": through_ops,
    "nnx": through_nnx,
    "linen": through_linen,
    "keras": through_keras,
    "accelerate": through_accelerate,
}


@pytest.mark.slow(
    except_for=[
        *(f"ops-{name}-cuda" for name in LAYERS),
        *("nnx-depthwise-tpu", "linen-transposed-tpu", "keras-avg_pool-tpu"),
        "accelerate-max_pool-tpu",
    ]
)
@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("interface", INTERFACES)
def test_layers_lower_to_stocks_program(interface, name, platform):
    # Keras's transposed layer has a few more transposes and reshapes.
    extra_ops = 6 if (interface, name) == ("keras", "transposed") else 4
    assert_lowers_as_stock(*INTERFACES[interface](name), platform=platform, extra_ops=extra_ops)


@pytest.mark.slow(except_for=["max_pool-large-cuda", "avg_pool-leftover-tpu"])
@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    "window",
    [((2, 2), (2, 2)), ((3, 3), (2, 2)), ((9, 9), (1, 1), "SAME"), ((12, 12), (8, 8))],
    ids=["tiling", "leftover", "large", "single"],
)
@pytest.mark.parametrize("name", POOLS)
def test_pools_and_their_accelerated_derivatives_lower_to_stocks(name, window, platform):
    ours, stock = (lambda x, lib=lib: getattr(lib, name)(x, *window) for lib in (ops, flax.nnx))
    assert_lowers_as_stock(ours, stock, X, platform=platform)
    for derivative in (
        lambda f: lambda x, tangent: jax.jvp(f, [x], [tangent])[1],
        lambda f: lambda x, _: jax.grad(lambda x: jnp.square(f(x)).sum())(x),
    ):
        want = heavy(count_ops(derivative(stock), X, X, platform=platform))
        assert heavy(count_ops(derivative(ours), X, X, platform=platform)) == want
        assert heavy(count_ops(accelerate(derivative(stock)), X, X, platform=platform)) == want


@pytest.mark.parametrize("kind", ["explicit", "manual"])
def test_a_batch_that_is_known_to_be_the_only_split_gets_select_and_scatter(kind):
    gradient = jax.grad(lambda x: ops.max_pool(x, *WINDOW).sum())
    with mesh_of("explicit"):
        x = jax.device_put(normal(*X.shape), jax.P("d"))
        if kind == "manual":
            gradient = jax.shard_map(gradient, out_specs=jax.P("d"))
        text = jax.jit(gradient).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.select_and_scatter" in text


@pytest.mark.slow(except_for=["8-1-auto", "3-2-None"])
@pytest.mark.parametrize("kind", [None, "auto"])
@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("side", [3, 7, 8])
def test_gradients_have_no_loop(side, dilation, kind):
    pool = partial(ops.max_pool, window_shape=(side, side), window_dilation=dilation)
    with mesh_of(kind) if kind else nullcontext():
        x = jax.device_put(normal(*X.shape), jax.P(None, "d") if kind else None)
        assert "while" not in count_ops(with_gradients(pool), x, platform="cuda")


# Values


def with_ties_and(special, shape):
    x = normal(*shape).round()
    x[normal(*shape, seed=2) > 1.2] = special
    return x


SPECIALS = st.sampled_from([0.0, np.nan, np.inf, -np.inf])


@pytest.mark.slow
@given(st.sampled_from(POOLS), windows(), SPECIALS, st.sampled_from(PLATFORMS))
def test_pools_match_flax_through_ties_and_non_finite_values(name, case, special, platform):
    shape, window = case
    x = with_ties_and(special, shape)
    ours, stock = (lambda x, lib=lib: getattr(lib, name)(x, *window) for lib in (ops, flax.nnx))
    # The CPU pads with infinity, as a GPU does. A TPU skips the padding, so they differ on ties.
    want = run_on_cpu(with_gradients(stock), x, platform=platform)
    assert_close(run_on_cpu(with_gradients(ours), x, platform=platform), want)


@pytest.mark.slow
@given(
    st.sampled_from(POOLS),
    windows(sizes=(8, 4, 12)),
    SPECIALS,
    st.sampled_from(list(AXIS_TYPES)),
    st.sampled_from([1, 0, -1, -2]),
)
def test_any_split_gives_the_one_device_result(name, case, special, kind, dim):
    shape, window = case

    def derivatives(library, x, untied):
        def pool(x):
            return getattr(library, name)(x, *window)

        return with_gradients(pool)(x), jax.jvp(pool, [untied], [jnp.cos(untied)])

    args = with_ties_and(special, shape), normal(*shape, seed=3)
    want = jax.jit(partial(derivatives, flax.nnx))(*args)
    with mesh_of(kind):
        args = jax.device_put(args, jax.P(*[None] * (dim % len(shape)), "d"))
        assert_close(run_on_cpu(partial(derivatives, ops), *args, platform="cuda"), want)


@pytest.mark.slow(except_for=["small-auto"])
@pytest.mark.parametrize("kind", AXIS_TYPES)
@pytest.mark.parametrize("window", [(3, 2), (11, 5)], ids=["small", "large"])
def test_derivatives_along_a_sharded_axis(window, kind):
    def derivatives(x):
        pool = partial(ops.max_pool, window_shape=window, strides=(1, 2), padding="SAME")
        return with_gradients(pool)(x), jax.jvp(pool, [x], [x[::-1]])

    x = with_ties_and(np.nan, (2, 16, 10, 2))
    want = jax.jit(derivatives)(x)
    with mesh_of(kind):
        got = run_on_cpu(derivatives, jax.device_put(x, jax.P(None, "d")), platform="cuda")
    assert_close(got, want)


@pytest.mark.slow(except_for=["max_pool-dilated-float32", "min_pool-cropped-float32"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize(
    "options",
    [
        {"strides": (2, 1), "padding": "SAME", "window_dilation": (2, 3)},
        {"strides": 2, "padding": ((-1, 1), (1, -2))},
        {"strides": 8},
    ],
    ids=["dilated", "cropped", "single"],
)
@pytest.mark.parametrize("name", POOLS)
def test_windows_that_flax_lacks_match_the_cpu(name, options, dtype):
    x = with_ties_and(np.nan if dtype == "float32" else 0, (2, 9, 8, 3)).astype(jnp.dtype(dtype))

    def derivatives(x):
        pool = partial(getattr(ops, name), window_shape=(3, 2), **options)
        # Forward mode may select any of equal values, so those get equal tangents.
        finite = jnp.nan_to_num(x)
        return with_gradients(pool)(x), jax.jvp(pool, [finite], [-finite])

    tolerance = max(1e-5, float(jnp.finfo(x.dtype).eps))
    assert_close(run_on_cpu(derivatives, x, platform="cuda"), jax.jit(derivatives)(x), tolerance)


def test_low_precision_gradients_are_summed_in_float32():
    def gradients(x):
        pools = ops.max_pool, ops.avg_pool
        return [jax.grad(lambda x, f=f: f(x, (32, 32)).sum())(x).max() for f in pools]

    x = jnp.zeros((1, 63, 63, 1), "bfloat16").at[0, 31, 31].set(1)
    assert run_on_cpu(gradients, x, platform="cuda") == [1024, 1]


def test_indices_vmap_and_second_derivatives():
    def derive(x):
        def loss(x):
            return (ops.max_pool(x, (3,), 2, "SAME") ** 3).sum()

        _, indices = ops.max_pool(x, (3,), 2, "SAME", return_indices=True)
        return indices, jax.hessian(loss)(x), jax.jacrev(jax.grad(loss))(x)

    x = normal(2, 1, 6, 2)
    assert_close(run_on_cpu(jax.vmap(derive), x, platform="cuda"), jax.jit(jax.vmap(derive))(x))

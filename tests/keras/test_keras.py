"""Our Keras layers against stock's."""

import inspect
import runpy
import sys
from functools import partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax.experimental import sparse

from flax_xla_ops.keras import layers
from tests.helpers import assert_close, normal

REPLACED = {
    *(f"Conv{rank}D{kind}" for rank in (1, 2, 3) for kind in ("", "Transpose")),
    *(f"{kind}Conv{rank}D" for rank in (1, 2) for kind in ("Depthwise", "Separable")),
    *(f"{kind}Pooling{rank}D" for rank in (1, 2, 3) for kind in ("Max", "Average")),
    *("Dense", "EinsumDense", "Embedding", "Activation", "Dropout"),
    *("BatchNormalization", "LayerNormalization"),
}
FIRST = {"data_format": "channels_first"}
SAME = {"padding": "same"}
LINE, IMAGE, VOLUME = (2, 7, 4), (2, 6, 5, 4), (2, 4, 3, 4, 2)
CASES = [
    ("Conv1D", LINE, (6, 3), {"padding": "causal", "dilation_rate": 2, "groups": 2}),
    ("Conv1D", LINE, (3, 2, 2), {"padding": "causal", "use_bias": False, **FIRST}),
    ("Conv2D", IMAGE, (4, (3, 2), (2, 1)), {"activation": "gelu", "lora_rank": 2, **SAME}),
    ("Conv2D", IMAGE, (6, 2), {"groups": 3, "dilation_rate": (2, 1), **FIRST}),
    ("Conv3D", VOLUME, (4, 2, 2), {**SAME, **FIRST}),
    ("DepthwiseConv1D", LINE, (3,), {"dilation_rate": 2, **SAME, **FIRST}),
    ("DepthwiseConv2D", IMAGE, (3, 2), {"depth_multiplier": 2, "activation": "relu", **SAME}),
    ("SeparableConv1D", LINE, (3, 2, 2), {"depth_multiplier": 2}),
    ("SeparableConv2D", IMAGE, (3, 2), {"dilation_rate": 2, **SAME, **FIRST}),
    ("Conv1DTranspose", LINE, (3, 2, 3), FIRST),
    ("Conv1DTranspose", LINE, (3, 3), {"dilation_rate": 2, **SAME}),
    ("Conv2DTranspose", IMAGE, (3, (4, 3), (2, 3)), {"output_padding": (1, 2), **SAME}),
    ("Conv2DTranspose", IMAGE, (3, (1, 2), 3), {"output_padding": (2, 0), **SAME, **FIRST}),
    ("Conv3DTranspose", VOLUME, (2, (1, 2, 3), 2), {"output_padding": (0, 1, 1)}),
    ("MaxPooling1D", LINE, (3, 2), {**SAME, **FIRST}),
    ("MaxPooling2D", IMAGE, (), {}),
    ("MaxPooling3D", VOLUME, (2, 1), SAME),
    ("AveragePooling1D", LINE, (3,), {}),
    ("AveragePooling2D", IMAGE, ((3, 1), 2), {**SAME, **FIRST}),
    ("AveragePooling3D", VOLUME, (2,), SAME),
    ("Dense", LINE, (3, "gelu"), {"lora_rank": 2, "lora_alpha": 3}),
    ("EinsumDense", LINE, ("abc,cde->abde", (None, 2, 3)), {"bias_axes": "d", "lora_rank": 2}),
    ("Embedding", LINE, (5, 3), {"lora_rank": 2, "mask_zero": True}),
    ("Activation", LINE, ("gelu",), {}),
    ("Dropout", LINE, (0.5,), {"noise_shape": (None, 1, 4)}),
    ("BatchNormalization", IMAGE, (1, 0.5), {"scale": False}),
    ("BatchNormalization", LINE, (), {"trainable": False, "center": False}),
    ("BatchNormalization", LINE, (), {"renorm": True, "renorm_clipping": {"rmax": 1.2}}),
    ("LayerNormalization", IMAGE, ([1, -1],), {}),
    ("LayerNormalization", LINE, (), {"scale": False, "center": False}),
]


def drawn(shape, dtype=None):
    """An initializer. Keras's own compile a random generator for each shape."""
    return normal(*shape, dtype=dtype or "float32")


def pair(name, shape, *args, **options):
    """Ours and stock, built from one seed."""
    names = inspect.signature(getattr(keras.layers, name).__init__).parameters
    cheap = {n: drawn for n in names if n.endswith("_initializer") and "variance" not in n}
    options, built = cheap | options, []
    for library in layers, keras.layers:
        keras.utils.set_random_seed(1)
        built.append(getattr(library, name)(*args, **options))
        built[-1].build(shape)
    return built


def training_step(layer, x, **kwargs):
    """The output, the new state and the gradients, at weights that hide nothing."""
    weights = [normal(*v.shape, seed=i) for i, v in enumerate(layer.trainable_variables)]
    state = [v.value for v in layer.non_trainable_variables]

    def forward(weights, x):
        pairs = zip(layer.trainable_variables, weights, strict=True)
        with keras.StatelessScope(pairs) as scope:
            y = layer(x, training=True, **kwargs)
        return y, [scope.get_current_value(v) for v in layer.non_trainable_variables]

    @jax.jit
    def step(weights, x):
        y, pull_back, written = jax.vjp(forward, weights, x, has_aux=True)
        written = [old if new is None else new for old, new in zip(state, written, strict=True)]
        return y, written, pull_back(normal(*y.shape, seed=9, dtype=y.dtype))

    return step(weights, x)


def test_offers_every_name_and_replaces_every_alias():
    for name, stock in vars(keras.layers).items():
        if getattr(stock, "__name__", None) in REPLACED:
            ours = getattr(layers, name)
            assert ours.__module__.startswith("flax_xla_ops.")
            assert issubclass(ours, stock)
            assert ours.__name__ == stock.__name__
        elif not name.startswith("_"):
            assert getattr(layers, name) is stock


def test_signatures_equal_the_installed_keras():
    for name in REPLACED:
        for method in "__init__", "call":
            ours, stock = (
                [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
                for f in (getattr(getattr(x, name), method) for x in (layers, keras.layers))
            )
            assert ours == stock, name


def test_keras_has_no_option_that_our_calls_do_not_know():
    """Constructors are inherited, so a new option would be accepted and then ignored."""
    known = """self kwargs name filters kernel_size strides padding output_padding data_format
        dilation_rate groups depth_multiplier activation use_bias pool_size units equation
        output_shape bias_axes input_dim output_dim mask_zero weights lora_rank lora_alpha
        quantization_config gptq_unpacked_column_size rate noise_shape seed axis momentum epsilon
        center scale renorm renorm_clipping renorm_momentum synchronized"""
    of_weights = ("_initializer", "_regularizer", "_constraint")
    for name in REPLACED:
        options = inspect.signature(getattr(keras.layers, name).__init__).parameters
        assert {o for o in options if not o.endswith(of_weights)} <= set(known.split()), name


@pytest.mark.parametrize(("name", "shape", "args", "options"), CASES, ids=[c[0] for c in CASES])
def test_matches_stock(name, shape, args, options):
    ours, stock = pair(name, shape, *args, **options)
    assert [(v.name, v.trainable) for v in ours.variables] == [
        (v.name, v.trainable) for v in stock.variables
    ]
    assert_close(*([v.value for v in layer.variables] for layer in (ours, stock)), 0)
    x = normal(*shape)
    x = np.abs(x) if name == "Embedding" else x  # Keras takes ids as floats too
    assert_close(training_step(ours, x), training_step(stock, x))


def test_mixed_precision_gives_stock_dtypes():
    for name, shape, args, options in {case[0]: case for case in CASES}.values():
        options = {k: v for k, v in options.items() if not k.startswith("lora")}
        built = pair(name, shape, *args, **options, dtype="mixed_bfloat16")
        ours, stock = (jax.eval_shape(partial(stateless, x), normal(*shape)) for x in built)
        assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype), name


def stateless(layer, x):
    with keras.StatelessScope():
        return layer(x, training=True)


@pytest.mark.parametrize(("axis", "hidden"), [(-1, 3), (1, 3), (-1, 0)])
def test_masked_batch_normalization(axis, hidden):
    """Along axis 1, and with everything hidden, some features have nothing to count."""
    mask = np.broadcast_to(np.arange(7) < hidden, (2, 7))
    built = pair("BatchNormalization", LINE, axis, 0.5)
    assert_close(*(training_step(layer, normal(*LINE), mask=mask) for layer in built))


def test_embedding_passes_its_mask_on():
    embedded = layers.Embedding(5, 3, mask_zero=True)(jnp.array([[2, 0]]))
    assert_close(layers.GlobalAveragePooling1D()(embedded), embedded[:, 0])


@pytest.mark.parametrize(
    ("name", "args", "mode"),
    [
        ("Dense", (4,), "int4"),
        ("EinsumDense", ("abc,cd->abd", (None, 4)), "int8"),
        ("Embedding", (5, 4), "int8"),
    ],
)
def test_quantizes_as_stock_does(name, args, mode):
    built = pair(name, LINE, *args)
    for layer in built:
        layer.quantize(mode)
    assert_close(*(jax.jit(layer)(np.abs(normal(*LINE))) for layer in built))


def test_dense_takes_sparse_input():
    ours, stock = pair("Dense", (2, 4), 3)
    x = sparse.BCOO((jnp.ones(1), jnp.array([[1, 2]])), shape=(2, 4))
    assert_close(jax.jit(ours)(x), jax.jit(stock)(x))


def test_narrow_floats_are_summed_in_float32():
    pool = layers.AveragePooling2D(32, dtype="mixed_bfloat16")
    assert jax.jit(pool)(np.ones((1, 32, 32, 1))).item() == 1

    def total(last_weight, layer, x, cotangent):
        with keras.StatelessScope([(layer.weights[-1], last_weight)]):
            return (layer(x).astype("float32") * cotangent).sum()

    narrow, x = {"dtype": "mixed_bfloat16"}, np.zeros((10, 10, 10, 1), "float32")
    for name, args in ("Embedding", (1, 8)), ("Conv2D", (8, 1)):
        layer, _ = pair(name, x.shape, *args, **narrow)
        gradient = jax.jit(jax.grad(total), static_argnums=1)
        assert (gradient(layer.weights[-1].value, layer, x, np.ones(8)) == 1000).all()


def test_a_large_mean_cancels_nothing():
    x = np.float32([[-3], [0], [3]])
    for layer, given in (layers.BatchNormalization(), x), (layers.LayerNormalization(), x.T):
        assert_close(layer(given + 1e6, training=True), layer(given, training=True))


def test_a_window_larger_than_the_input_raises():
    with pytest.raises(ValueError, match="larger"):
        layers.MaxPooling2D(3)(np.ones((1, 2, 2, 1)))


def network(library):
    return keras.Sequential(
        [
            keras.Input((4, 4, 2)),
            library.SeparableConv2D(2, 2),
            library.BatchNormalization(),
            library.MaxPool2D(),
            library.Dropout(0.25),
            library.Flatten(),
            library.Dense(2),
        ]
    )


def test_trains_as_stock_and_files_load_both_ways(tmp_path):
    x, y, models = normal(4, 4, 4, 2), normal(4, 2), []
    for library in layers, keras.layers:
        keras.utils.set_random_seed(0)
        models.append(network(library))
        models[-1].compile("sgd", "mse")
        models[-1].fit(x, y, batch_size=2, shuffle=False, verbose=0)
    ours, stock = models
    # The convolution's bias has no gradient but rounding, as a normalisation follows it.
    assert_close(*(np.concatenate([w.ravel() for w in m.get_weights()]) for m in models))

    for source, library in (ours, keras.layers), (stock, layers):
        for file in "m.weights.h5", "m.keras":
            (source.save if file == "m.keras" else source.save_weights)(tmp_path / file)
            target = network(library)
            target.load_weights(tmp_path / file)
            assert_close(target.get_weights(), source.get_weights(), 0)
    ours.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert list(map(type, loaded.layers)) == list(map(type, ours.layers))


@pytest.mark.parametrize(
    ("stand_in", "message"),
    [
        (None, r"flax-xla-ops\[keras\]"),
        ("import a_missing_backend", "KERAS_BACKEND=jax"),
        ("class backend:\n    backend = lambda: 'torch'", "is 'torch'.*KERAS_BACKEND=jax"),
    ],
)
def test_import_explains_what_is_wrong_with_keras(stand_in, message, tmp_path, monkeypatch):
    check = sys.modules["flax_xla_ops.keras._backend"].__file__
    if stand_in is None:
        monkeypatch.setitem(sys.modules, "keras", None)
    else:
        (tmp_path / "keras.py").write_text(stand_in)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "keras")
    with pytest.raises(ImportError, match=message):
        runpy.run_path(check)

"""Every replacement layer has stock's signature, weights and results."""

import inspect
from functools import partial

import jax
import keras
import numpy as np
import pytest

from flax_xla_ops.keras import layers
from tests.helpers import assert_close, normal
from tests.keras.helpers import (
    IMAGE,
    SEQUENCE,
    VOLUME,
    build_ours_and_stock,
    run_training_step,
)

REPLACED = {
    *(f"Conv{rank}D{kind}" for rank in (1, 2, 3) for kind in ("", "Transpose")),
    *(f"{kind}Conv{rank}D" for rank in (1, 2) for kind in ("Depthwise", "Separable")),
    *(f"{kind}Pooling{rank}D" for rank in (1, 2, 3) for kind in ("Max", "Average")),
    *("Dense", "EinsumDense", "Embedding", "Activation", "Dropout"),
    *("BatchNormalization", "LayerNormalization"),
}
CHANNELS_FIRST = {"data_format": "channels_first"}
SAME = {"padding": "same"}
CASES = [
    ("Conv1D", SEQUENCE, (6, 3), {"padding": "causal", "dilation_rate": 2, "groups": 2}),
    ("Conv1D", SEQUENCE, (3, 2, 2), {"padding": "causal", "use_bias": False, **CHANNELS_FIRST}),
    ("Conv2D", IMAGE, (4, (3, 2), (2, 1)), {"activation": "gelu", "lora_rank": 2, **SAME}),
    ("Conv2D", IMAGE, (6, 2), {"groups": 3, "dilation_rate": (2, 1), **CHANNELS_FIRST}),
    ("Conv3D", VOLUME, (4, 2, 2), {**SAME, **CHANNELS_FIRST}),
    ("DepthwiseConv1D", SEQUENCE, (3,), {"dilation_rate": 2, **SAME, **CHANNELS_FIRST}),
    ("DepthwiseConv2D", IMAGE, (3, 2), {"depth_multiplier": 2, "activation": "relu", **SAME}),
    ("SeparableConv1D", SEQUENCE, (3, 2, 2), {"depth_multiplier": 2}),
    ("SeparableConv2D", IMAGE, (3, 2), {"dilation_rate": 2, **SAME, **CHANNELS_FIRST}),
    ("Conv1DTranspose", SEQUENCE, (3, 2, 3), CHANNELS_FIRST),
    ("Conv1DTranspose", SEQUENCE, (3, 3), {"dilation_rate": 2, **SAME}),
    ("Conv2DTranspose", IMAGE, (3, (4, 3), (2, 3)), {"output_padding": (1, 2), **SAME}),
    (
        "Conv2DTranspose",
        IMAGE,
        (3, (1, 2), 3),
        {"output_padding": (2, 0), **SAME, **CHANNELS_FIRST},
    ),
    ("Conv3DTranspose", VOLUME, (2, (1, 2, 3), 2), {"output_padding": (0, 1, 1)}),
    ("MaxPooling1D", SEQUENCE, (3, 2), {**SAME, **CHANNELS_FIRST}),
    ("MaxPooling2D", IMAGE, (), {}),
    ("MaxPooling3D", VOLUME, (2, 1), SAME),
    ("AveragePooling1D", SEQUENCE, (3,), {}),
    ("AveragePooling2D", IMAGE, ((3, 1), 2), {**SAME, **CHANNELS_FIRST}),
    ("AveragePooling3D", VOLUME, (2,), SAME),
    ("Dense", SEQUENCE, (3, "gelu"), {"lora_rank": 2, "lora_alpha": 3}),
    ("EinsumDense", SEQUENCE, ("abc,cde->abde", (None, 2, 3)), {"bias_axes": "d", "lora_rank": 2}),
    ("Embedding", SEQUENCE, (5, 3), {"lora_rank": 2, "mask_zero": True}),
    ("Activation", SEQUENCE, ("gelu",), {}),
    ("Dropout", SEQUENCE, (0.5,), {"noise_shape": (None, 1, 4)}),
    ("BatchNormalization", IMAGE, (1, 0.5), {"scale": False}),
    ("BatchNormalization", SEQUENCE, (), {"trainable": False, "center": False}),
    ("BatchNormalization", SEQUENCE, (), {"renorm": True, "renorm_clipping": {"rmax": 1.2}}),
    ("LayerNormalization", IMAGE, ([1, -1],), {}),
    ("LayerNormalization", SEQUENCE, (), {"scale": False, "center": False}),
]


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


@pytest.mark.slow(except_for=["Conv1D0"])
@pytest.mark.parametrize(("name", "shape", "args", "options"), CASES, ids=[c[0] for c in CASES])
def test_matches_stock(name, shape, args, options):
    ours, stock = build_ours_and_stock(name, shape, *args, **options)
    assert [(v.name, v.trainable) for v in ours.variables] == [
        (v.name, v.trainable) for v in stock.variables
    ]
    assert_close(*([v.value for v in layer.variables] for layer in (ours, stock)), 0)
    x = normal(*shape)
    x = np.abs(x) if name == "Embedding" else x  # Keras takes ids as floats too
    assert_close(run_training_step(ours, x), run_training_step(stock, x))


def call_statelessly(layer, x):
    with keras.StatelessScope():
        return layer(x, training=True)


def test_mixed_precision_gives_stock_dtypes():
    for name, shape, args, options in {case[0]: case for case in CASES}.values():
        options = {k: v for k, v in options.items() if not k.startswith("lora")}
        both = build_ours_and_stock(name, shape, *args, **options, dtype="mixed_bfloat16")
        ours, stock = (jax.eval_shape(partial(call_statelessly, x), normal(*shape)) for x in both)
        assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype), name


def test_low_precision_floats_are_summed_in_float32():
    pool = layers.AveragePooling2D(32, dtype="mixed_bfloat16")
    assert jax.jit(pool)(np.ones((1, 32, 32, 1))).item() == 1

    def total(last_weight, layer, x, cotangent):
        with keras.StatelessScope([(layer.weights[-1], last_weight)]):
            return (layer(x).astype("float32") * cotangent).sum()

    x = np.zeros((10, 10, 10, 1), "float32")
    for name, args in ("Embedding", (1, 8)), ("Conv2D", (8, 1)):
        layer, _ = build_ours_and_stock(name, x.shape, *args, dtype="mixed_bfloat16")
        gradient = jax.jit(jax.grad(total), static_argnums=1)
        assert (gradient(layer.weights[-1].value, layer, x, np.ones(8)) == 1000).all()


def build_network(library):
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
        models.append(build_network(library))
        models[-1].compile("sgd", "mse")
        models[-1].fit(x, y, batch_size=2, shuffle=False, verbose=0)
    ours, stock = models
    # The convolution's bias has no gradient but rounding, as a normalisation follows it.
    assert_close(*(np.concatenate([w.ravel() for w in m.get_weights()]) for m in models))

    for source, library in (ours, keras.layers), (stock, layers):
        for file in "m.weights.h5", "m.keras":
            (source.save if file == "m.keras" else source.save_weights)(tmp_path / file)
            target = build_network(library)
            target.load_weights(tmp_path / file)
            assert_close(target.get_weights(), source.get_weights(), 0)
    ours.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert list(map(type, loaded.layers)) == list(map(type, ours.layers))

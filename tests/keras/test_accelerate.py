"""``accelerate`` copies a model onto our layers, and warns about what it cannot replace."""

import warnings

import jax
import keras
import numpy as np
import pytest

from flax_xla_ops.keras import accelerate, layers
from tests.helpers import assert_close, normal
from tests.keras.helpers import cheap_normal

stock = keras.layers


def make_dense(units=2, **options):
    return stock.Dense(units, kernel_initializer=cheap_normal, **options)


def accelerate_without_warning(model):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return accelerate(model)


def assert_same_outputs(ours, theirs, x):
    def output(model):
        state = [v.value for v in model.trainable_variables], model.non_trainable_variables
        return jax.jit(lambda x: model.stateless_call(*state, x, training=True)[0])(x)

    assert_close(output(ours), output(theirs))


class Scale(keras.Layer):
    def __init__(self, factor=2.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], cheap_normal)

    def call(self, x):
        return x * self.gain * self.factor


class Holder(keras.Layer):
    def __init__(self, inner=None, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner or make_dense()

    def call(self, x):
        return self.inner(x)


class CustomPool(keras.Layer):
    def call(self, x):
        return keras.ops.max_pool(x, (1,), (1,))


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = make_dense(name="inner")

    def call(self, x):
        return self.inner(x)


def test_rebuilds_nested_models_with_their_sharing_flags_and_policies():
    shared = make_dense(name="shared", activation=lambda x: x * 3)
    norm = stock.BatchNormalization(name="norm")
    nested = keras.Sequential([shared, norm, stock.Dropout(0.5)], name="nested")
    a, b = keras.Input((3, 2), name="a"), keras.Input((3, 2), name="b")
    y = stock.TimeDistributed(make_dense(), name="each")(nested(a) + shared(b))
    y = stock.Activation("relu", dtype="mixed_bfloat16", name="bfloat16")(Scale()(y))
    model = keras.Model({"a": a, "b": b}, {"y": y})
    nested.trainable, shared.trainable, shared.bias.trainable = False, True, False

    ours = accelerate_without_warning(model)
    assert type(ours.get_layer("shared")) is layers.Dense
    assert type(ours.get_layer("each").layer) is layers.Dense
    assert ours.get_layer("nested").layers[0] is ours.get_layer("shared")
    assert type(ours.get_layer("nested").get_layer("norm")) is layers.BatchNormalization
    assert [(x.name, x.trainable, x.dtype_policy.name) for x in ours.layers] == [
        (x.name, x.trainable, x.dtype_policy.name) for x in model.layers
    ]
    assert [v.trainable for v in ours.variables] == [v.trainable for v in model.variables]
    assert set(map(id, ours.variables)).isdisjoint(map(id, model.variables))
    keras.Model(ours.input, ours.get_layer("bfloat16").output)  # raises if they are not connected
    assert_same_outputs(ours, model, {"a": normal(2, 3, 2), "b": normal(2, 3, 2, seed=1)})


def test_training_resumes_and_leaves_the_original_unchanged():
    model = keras.Sequential([keras.Input((2,)), make_dense(), Scale()])
    model.compile(keras.optimizers.SGD(momentum=0.9), "mse")
    batch = normal(4, 2), normal(4, 2, seed=1)
    model.train_on_batch(*batch)
    before, ours = model.get_weights(), accelerate_without_warning(model)
    ours.train_on_batch(*batch)
    assert_close(model.get_weights(), before, 0)
    model.train_on_batch(*batch)
    assert_close(ours.get_weights(), model.get_weights())


def test_keeps_adapted_quantized_and_lora_weights():
    x, scaling = normal(4, 2), stock.Normalization()
    scaling.adapt(x + 3)
    model = keras.Sequential([keras.Input((2,)), scaling, make_dense(), make_dense()])
    model.layers[1].quantize("int8")
    model.layers[2].enable_lora(2, a_initializer=cheap_normal, b_initializer=cheap_normal)
    ours = accelerate_without_warning(model)
    assert len(ours.trainable_weights) == len(model.trainable_weights)
    assert_same_outputs(ours, model, x)


def test_warning_names_each_layer_that_was_not_replaced():
    tied, changed = make_dense(name="tied"), Scale(name="changed")
    changed.factor = 5.0
    x = y = keras.Input((2, 2))
    reasons = {
        Holder(name="holder"): "custom layer that holds stock Dense",
        Subclassed(name="sub"): "subclassed model that holds stock Dense",
        stock.Lambda(lambda x: x + 1, name="function"): "Lambda",
        CustomPool(name="pools"): "stock pooling",
        tied: "tied",
        Holder(tied, name="holds_tied"): "tied",
        changed: "config does not describe",
    }
    for layer in reasons:
        y = layer(y)
    model = keras.Model(x, keras.ops.average_pool(make_dense(name="fine")(y), (2,), (2,)))
    with pytest.warns(UserWarning, match="accelerate left") as caught:
        ours = accelerate(model)
    lines = {line.split()[0]: line for line in str(caught[-1].message).splitlines()[1:]}
    for layer, reason in reasons.items():
        assert reason in lines.pop(layer.name)
    (operation,) = lines.values()
    assert "(AveragePool): it runs stock pooling" in operation
    assert len(ours.weights) == len(model.weights)
    assert_same_outputs(ours, model, normal(1, 2, 2))


def test_subclassed_and_unbuilt_models():
    model = Subclassed()
    with pytest.warns(UserWarning, match=r"subclassed model.*inner \(Dense\)"):
        assert accelerate(model) is model
    assert (
        type(accelerate_without_warning(keras.Sequential([make_dense()])).layers[0]) is layers.Dense
    )
    with pytest.raises(TypeError, match=r"keras\.Model"):
        accelerate(np.ones(2))

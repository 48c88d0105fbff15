"""``DynamicUpdateSlice``."""

import jax
import keras
import numpy as np
import pytest

from flax_xla_ops.keras import layers
from tests.keras.helpers import ROWS, distribution_scope, local_shape


def test_buffer_overflows_or_wraps(tmp_path):
    x = np.float32([[1, 2], [3, 4]])
    ring = layers.DynamicUpdateSlice((2, 3), 1, ring=True)
    model = keras.Sequential([keras.Input((2,)), ring])
    model(x)
    model.save(tmp_path / "m.keras")
    assert keras.saving.load_model(tmp_path / "m.keras")(x).tolist() == [[2, 2, 1], [4, 4, 3]]

    layer = layers.DynamicUpdateSlice((2, 3), 1)
    layer(x, lengths=np.array([2, 1]))
    with pytest.raises(IndexError, match="overflow"):
        layer(x)
    y, (_, _, overflowed) = jax.jit(layer.stateless_call)([], layer.get_weights(), x)
    np.testing.assert_array_equal(y, [[np.nan] * 3, [3, 3, 4]])
    assert overflowed.tolist() == [True, False]
    layer.reset_state()
    assert not any(weight.any() for weight in layer.get_weights())


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: layers.PerShard(x, ROWS, ROWS)], ids=["alone", "in_per_shard"]
)
def test_buffer_stays_sharded(wrap):
    with distribution_scope():
        layer = layers.DynamicUpdateSlice((4, 3), 1, spec=ROWS)
        model = keras.Sequential([keras.Input((1,)), wrap(layer)])
        for value in 1, 2:
            y = model.predict_on_batch(np.full((4, 1), value, "float32"))
    assert y.tolist() == [[1, 2, 0]] * 4
    assert local_shape(layer.buffer.value) == (1, 3)

"""The pooling layers."""

import numpy as np
import pytest

from flax_xla_ops.keras import layers


def test_a_window_larger_than_the_input_raises():
    with pytest.raises(ValueError, match="larger"):
        layers.MaxPooling2D(3)(np.ones((1, 2, 2, 1)))

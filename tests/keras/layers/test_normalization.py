"""``BatchNormalization`` and ``LayerNormalization``."""

import numpy as np
import pytest

from flax_xla_ops.keras import layers
from tests.helpers import assert_close, normal
from tests.keras.helpers import SEQUENCE, build_ours_and_stock, run_training_step


@pytest.mark.parametrize(("axis", "length"), [(-1, 3), (1, 3), (-1, 0)])
def test_masked_batch_normalization(axis, length):
    """Along axis 1, and with everything masked, some features have no unmasked position."""
    mask = np.broadcast_to(np.arange(7) < length, (2, 7))
    both = build_ours_and_stock("BatchNormalization", SEQUENCE, axis, 0.5)
    assert_close(*(run_training_step(layer, normal(*SEQUENCE), mask=mask) for layer in both))


def test_a_large_mean_causes_no_cancellation():
    x = np.float32([[-3], [0], [3]])
    for layer, given in (layers.BatchNormalization(), x), (layers.LayerNormalization(), x.T):
        assert_close(layer(given + 1e6, training=True), layer(given, training=True))

"""The learning-rate schedules."""

import numpy as np
import pytest

from flax_xla_ops.training._trainer.optimizer import make_schedule
from flax_xla_ops.training.options import Options

pytestmark = pytest.mark.optimised


@pytest.mark.parametrize(
    ("name", "last"),
    [("cosine", (1 + np.cos(np.pi * 8 / 9)) / 2), ("linear", 1 / 9), ("constant", 1)],
    ids=["cosine", "linear", "constant"],
)
def test_schedules(name, last):
    rate = make_schedule(Options(steps=10, learning_rate=1.0, schedule=name))
    np.testing.assert_allclose([rate(0), rate(1), rate(9)], [0.5, 1, last], rtol=1e-5)

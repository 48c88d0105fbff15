"""Gradient accumulation in the compiled step."""

import numpy as np
import optax
import pytest

from tests.training.runs import Tiny, losses, run

pytestmark = pytest.mark.optimised


@pytest.mark.slow
def test_microbatches_match_the_full_batch(tmp_path):
    full = run(tmp_path / "full", Tiny(norm=False), optimizer=optax.sgd(0.1))
    options = {"mesh": {"data": 2}, "accumulate": 4, "optimizer": optax.sgd(0.1)}
    accumulated = run(tmp_path / "accumulated", Tiny(norm=False), **options)
    np.testing.assert_allclose(losses(accumulated), losses(full), rtol=1e-5)

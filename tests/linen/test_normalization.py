"""Our Linen normalisation layers against stock Flax."""

from functools import partial

import flax.linen
import jax.numpy as jnp
import numpy as np
import pytest

from flax_xla_ops import linen
from tests.helpers import normal
from tests.layers.helpers import AFFINE, KEY, case_id
from tests.linen.helpers import TRAINING, assert_layer_matches_stock, assert_matches_stock


@pytest.mark.slow(except_for=["BatchNorm-()-use_running_average=False,momentum=0.5"])
@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("BatchNorm", (), AFFINE | TRAINING),
        ("BatchNorm", (), TRAINING | {"axis": (1, 3), "use_scale": False, "epsilon": 0.1}),
        ("BatchNorm", (), AFFINE | TRAINING | {"dtype": "bfloat16", "use_bias": False}),
        ("BatchNorm", (True,), AFFINE | {"axis": 1, "force_float32_reductions": False}),
        ("LayerNorm", (), AFFINE),
        ("LayerNorm", (0.1,), AFFINE | {"reduction_axes": (1, 2), "feature_axes": (2, 3)}),
        ("LayerNorm", (), {"use_scale": False, "use_bias": False, "use_fast_variance": False}),
    ],
    ids=case_id,
)
def test_matches_stock(name, args, options):
    assert_layer_matches_stock(name, args, options)


@pytest.mark.parametrize("name", ["BatchNorm", "LayerNorm"])
def test_masked_statistics(name):
    options = AFFINE | (TRAINING if name == "BatchNorm" else {})
    ours, stock = (partial(getattr(nn, name), **options) for nn in (linen, flax.linen))
    assert_matches_stock(ours, stock, normal(6, 8), mask=normal(6, 8, seed=2) > -0.8)


def test_batch_norm_is_stable_with_a_large_mean():
    x = jnp.array([[9999.0], [10001.0]])
    y, _ = linen.BatchNorm(False).init_with_output(KEY, x)
    np.testing.assert_allclose(y.ravel(), [-1, 1], atol=1e-4)

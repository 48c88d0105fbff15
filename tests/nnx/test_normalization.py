"""Our NNX normalisation layers against stock Flax."""

import jax.numpy as jnp
import numpy as np
import pytest

from flax_xla_ops import nnx
from tests.helpers import normal
from tests.layers.helpers import AFFINE, case_id
from tests.nnx.helpers import assert_matches_stock


@pytest.mark.slow(except_for=["float32-axis=1,momentum=0.5,epsilon=0.1-default"])
@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {}),
        ({"axis": 1, "momentum": 0.5, "epsilon": 0.1}, {}),
        ({"use_bias": False, "use_scale": False, "use_fast_variance": False}, {}),
        ({"axis": (2, -1)}, {}),
        ({"use_running_average": True}, {}),
        ({"use_running_average": True}, {"use_running_average": False}),
        ({}, {"mask": normal(6, 4, 4) > -0.5}),
        ({}, {"mask": normal(6, 1, 1) > -0.5}),
    ],
    ids=case_id,
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_batch_norm(options, call, dtype):
    x = normal(6, 4, 4) + (1j * normal(6, 4, 4, seed=5) if dtype == "complex64" else 0)
    options = AFFINE | options
    tolerance = 2**-7 if dtype == "bfloat16" else 1e-5
    assert_matches_stock("BatchNorm", (4,), options, x.astype(jnp.dtype(dtype)), tolerance, **call)


@pytest.mark.slow(except_for=["float32-default-default"])
@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {}),
        ({"reduction_axes": (1, 2), "epsilon": 0.1}, {}),
        ({"reduction_axes": 1, "use_bias": False}, {}),
        ({"reduction_axes": (1, -1), "feature_axes": 1, "use_fast_variance": False}, {}),
        ({"use_scale": False}, {}),
        ({}, {"mask": np.array([True, True, False, True])}),
    ],
    ids=case_id,
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_layer_norm(options, call, dtype):
    x = normal(6, 4, 4) + (1j * normal(6, 4, 4, seed=5) if dtype == "complex64" else 0)
    options = AFFINE | options
    tolerance = 2**-7 if dtype == "bfloat16" else 1e-5
    assert_matches_stock("LayerNorm", (4,), options, x.astype(jnp.dtype(dtype)), tolerance, **call)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("BatchNorm", (1,), {}, "with 4 features along axes .2,., but num_features is 1"),
        ("LayerNorm", (3,), {}, r"scale has shape \(3,\), .* has 4 features"),
        ("LayerNorm", (4,), {"reduction_axes": 3}, "reduction_axes is 3, .* from -3 to 2"),
        ("BatchNorm", (4,), {"axis": 3}, "axis is 3, .* from -3 to 2"),
    ],
    ids=case_id,
)
def test_bad_arguments(name, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(nnx, name)(*arguments, **options, rngs=nnx.Rngs(0))(jnp.ones((2, 5, 4)))

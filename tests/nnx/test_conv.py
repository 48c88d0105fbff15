"""Our NNX convolutions against stock Flax."""

import jax.numpy as jnp
import pytest

from flax_xla_ops import nnx
from tests.helpers import normal
from tests.layers.helpers import WEIGHTS, case_id
from tests.nnx.helpers import assert_matches_stock

SHARED_OPTIONS = [
    {},
    {"strides": 2, "padding": "VALID"},
    {"strides": (3, 2), "padding": [(1, 2), 0], "use_bias": False},
    {"kernel_dilation": 2, "padding": 1},
    {"padding": "CIRCULAR"},
    {"padding": "CIRCULAR", "strides": (2, 3), "kernel_dilation": (3, 1)},
    {"mask": jnp.asarray(normal(3, 2, 4, 4) > 0), "precision": "highest"},
]


@pytest.mark.slow(except_for=["default"])
@pytest.mark.parametrize(
    "options",
    [
        *SHARED_OPTIONS,
        {"padding": "REFLECT", "feature_group_count": 4},
        {"input_dilation": 2, "padding": 1, "feature_group_count": 2},
    ],
    ids=case_id,
)
def test_conv(options):
    assert_matches_stock("Conv", (4, 4, (3, 2)), WEIGHTS | options, normal(2, 7, 6, 4))


@pytest.mark.slow(except_for=["default-False"])
@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize("options", SHARED_OPTIONS, ids=case_id)
def test_conv_transpose(options, transpose_kernel):
    options = WEIGHTS | options | {"transpose_kernel": transpose_kernel}
    assert_matches_stock("ConvTranspose", (4, 4, (3, 2)), options, normal(2, 5, 4, 4))


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("batch", [(), (2, 3)], ids=case_id)
def test_any_batch_shape(name, batch):
    assert_matches_stock(name, (3, 5, 3, 2), WEIGHTS, normal(*batch, 7, 3))


def test_causal_conv():
    assert_matches_stock(
        "Conv", (4, 4, 3), {"padding": "CAUSAL", "feature_group_count": 4}, normal(2, 9, 4)
    )


@pytest.mark.slow(except_for=["None-Conv"])
@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("preferred", [None, jnp.float32])
def test_bfloat16_conv(name, preferred):
    options = WEIGHTS | {"dtype": jnp.bfloat16, "preferred_element_type": preferred}
    options["use_bias"] = preferred is not None  # stock sums a bfloat16 bias's gradient wrongly
    assert_matches_stock(name, (3, 5, 3), options, normal(2, 7, 3), tolerance=2**-7)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        (
            "Conv",
            (6, 8, 3),
            {"feature_group_count": 4},
            "is 4, which does not divide the 6 in_features",
        ),
        ("Conv", (8, 6, 3), {"feature_group_count": 4}, "the 6 out_features"),
        ("Conv", (4, 4, (3, 0)), {}, r"kernel_size is \(3, 0\)"),
        ("Conv", (4, 4, 3, (1, 1)), {}, r"strides is \(1, 1\). Pass 1 integers"),
        ("Conv", (4, 4, 3), {"padding": "same-ish"}, "padding is 'same-ish'"),
        ("Conv", (3, 4, 3), {}, r"inputs has shape \(2, 5, 4\), .* in_features=3"),
        ("Conv", (4, 4, (3, 3, 3)), {}, r"shape \[\*batch, size, size, size, 4\]"),
        ("ConvTranspose", (3, 4, 3), {}, "in_features=3"),
        ("ConvTranspose", (4, 4, 3), {"padding": "CAUSAL"}, "padding is 'CAUSAL'"),
        ("ConvTranspose", (4, 4, 3), {"mask": jnp.ones(3)}, r"mask has shape \(3,\)"),
    ],
    ids=case_id,
)
def test_bad_arguments(name, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(nnx, name)(*arguments, **options, rngs=nnx.Rngs(0))(jnp.ones((2, 5, 4)))

"""Our Linen convolutions against stock Flax."""

import jax
import pytest

from flax_xla_ops import linen
from tests.helpers import drawn, mesh_of, normal
from tests.layers.helpers import WEIGHTS, case_id
from tests.linen.helpers import apply_per_shard, assert_layer_matches_stock

MASK = normal(3, 2, 4, 4) > 0
WINDOWS = [
    {"strides": (3, 2), "padding": [(1, 2), 0], "use_bias": False, "precision": "highest"},
    {"padding": "CIRCULAR", "strides": (2, 3), "kernel_dilation": (3, 1), "mask": MASK},
]


@pytest.mark.slow(
    except_for=["Conv-(4,(3,2))-strides=(3,2),padding=[(1,2),0],use_bias=False,precision=highest"]
)
@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        *[("Conv", (4, (3, 2)), WEIGHTS | options) for options in WINDOWS],
        ("Conv", (4, 3), {"padding": "CAUSAL", "feature_group_count": 4, "kernel_init": drawn}),
        ("Conv", (4, (3, 2)), WEIGHTS | {"input_dilation": 2, "padding": 1, "dtype": "bfloat16"}),
        *[("ConvTranspose", (4, (3, 2)), WEIGHTS | options) for options in WINDOWS],
        (
            "ConvTranspose",
            (3, 3, 2),
            WEIGHTS | {"transpose_kernel": True, "param_dtype": "bfloat16"},
        ),
    ],
    ids=case_id,
)
def test_matches_stock(name, args, options):
    assert_layer_matches_stock(name, args, options)


ERRORS = {
    "padding is 'same-ish'": lambda: linen.Conv(2, 3, padding="same-ish"),
    "does not divide the 2 in_features": lambda: apply_per_shard(
        linen.Conv(3, 1, feature_group_count=3)
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_error_messages(message):
    with mesh_of(), pytest.raises(ValueError, match=message):
        jax.eval_shape(ERRORS[message])

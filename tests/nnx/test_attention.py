"""Our NNX attention against stock Flax, without a cache."""

import pytest

from tests.helpers import normal
from tests.layers.helpers import case_id
from tests.nnx.helpers import ATTENTION, assert_matches_stock


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("MultiHeadAttention", (2, 4), ATTENTION | {"dropout_rate": 0.5, "deterministic": False}),
        ("MultiHeadAttention", (4, 4, 8, 3), ATTENTION | {"num_kv_heads": 2, "use_bias": False}),
        ("MultiHeadAttention", (2, 4), ATTENTION | {"normalize_qk": True}),
    ],
    ids=case_id,
)
def test_matches_stock(name, arguments, options):
    assert_matches_stock(name, arguments, options, normal(2, 5, 4))


def test_blockwise_causal_attention():
    x = normal(2, 200, 4)
    options = ATTENTION | {"use_bias": False}  # the keys' bias has no gradient but rounding
    assert_matches_stock(
        "MultiHeadAttention", (2, 4), options, x, is_causal=True, mask=x[0, :, 0] > 0
    )

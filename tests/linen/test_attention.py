"""Our Linen attention against stock Flax, without a cache."""

import jax
import pytest

from flax_xla_ops import linen
from tests.helpers import drawn, mesh_of
from tests.layers.helpers import WEIGHTS, case_id
from tests.linen.helpers import apply_per_shard, assert_layer_matches_stock


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("SelfAttention", (2,), WEIGHTS),
        ("MultiHeadAttention", (2,), WEIGHTS | {"dropout_rate": 0.5, "deterministic": False}),
        ("MultiHeadDotProductAttention", (2,), {"kernel_init": drawn, "normalize_qk": True}),
    ],
    ids=case_id,
)
def test_matches_stock(name, args, options):
    assert_layer_matches_stock(name, args, options)


def test_a_split_sequence_is_rejected():
    with mesh_of(), pytest.raises(ValueError, match="is the sequence"):
        jax.eval_shape(lambda: apply_per_shard(linen.MultiHeadAttention(1)))

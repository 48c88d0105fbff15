"""Our Linen dropout against stock Flax."""

from tests.linen.helpers import assert_layer_matches_stock


def test_matches_stock():
    assert_layer_matches_stock("Dropout", (0.5,), {"broadcast_dims": (1,), "deterministic": False})

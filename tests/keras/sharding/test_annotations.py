"""``Sharding``. ``ReplicaId`` is tested with ``PerShard``, which it needs."""

import jax
import pytest
from jax import P

from flax_xla_ops.keras import layers
from tests.helpers import normal
from tests.keras.helpers import distribution_scope, local_shape


def test_sharding_shards_under_a_distribution():
    layer, x = layers.Sharding(P("d", "e"), P(None, "d")), normal(4, 8)
    assert len(layer(x).addressable_shards) == 1
    with distribution_scope(d=2, e=2):
        assert local_shape(layer(x)) == (2, 4)
        y, gradient = jax.jit(lambda x: (layer(x), jax.grad(lambda x: (layer(x) ** 2).sum())(x)))(x)
        assert (local_shape(y), local_shape(gradient)) == ((2, 4), (4, 4))
        with pytest.raises(ValueError, match="uneven"):
            layer(normal(3, 8))

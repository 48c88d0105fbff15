"""Our NNX layers between ``FullToShard`` and ``ShardToFull``, against stock on one device."""

from functools import partial

import flax.nnx
import pytest

from flax_xla_ops import nnx
from tests.helpers import normal
from tests.layers.helpers import ROWS
from tests.meshes import each_mesh
from tests.nnx.helpers import NORMAL_AFFINE, assert_sharded_matches_stock


def block(nn):
    rngs = nnx.Rngs(0)
    return [
        nn.Conv(2, 4, (3,), use_bias=False, rngs=rngs),
        nn.BatchNorm(4, momentum=0.5, **NORMAL_AFFINE, rngs=rngs),
        nn.gelu,
        partial(nn.max_pool, window_shape=(2,), strides=(2,)),
        nn.ConvTranspose(4, 4, (2,), 2, rngs=rngs),
        nn.LayerNorm(4, **NORMAL_AFFINE, rngs=rngs),
        nn.Linear(4, 3, rngs=rngs),
    ]


@pytest.mark.slow
@each_mesh
def test_layers_between_the_conversions(mesh):
    def ours():
        return nnx.Sequential(nnx.FullToShard(ROWS, pad="edge"), *block(nnx), nnx.ShardToFull(ROWS))

    assert_sharded_matches_stock(
        mesh, ours, lambda: nnx.Sequential(*block(flax.nnx)), normal(17, 4, 2)
    )

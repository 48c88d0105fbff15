"""``explain_conv``."""

import jax
import numpy as np
import pytest

from flax_xla_ops import ops
from tests.helpers import mesh_of
from tests.ops.conv.cases import ALGORITHMS

pytestmark = pytest.mark.optimised


def test_explain_follows_the_mesh():
    operands, geometry = ALGORITHMS["winograd"].layer
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in operands]
    assert str(ops.explain_conv(*shapes, *geometry)).count("Winograd") == 3
    assert "Winograd" not in str(ops.explain_conv(*shapes, *geometry, precision="highest"))
    with mesh_of("auto"):
        assert "Winograd" not in str(ops.explain_conv(*shapes, *geometry))
    with mesh_of("explicit"):
        placed = jax.device_put(operands, (jax.P("d"), jax.P()))
        assert str(ops.explain_conv(*placed, *geometry)).count("Winograd") == 3


@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
@pytest.mark.parametrize("name", ["depthwise", "narrow groups", "dense"])
def test_it_agrees_with_a_real_lowering(name, dtype):
    operands, geometry = ALGORITHMS[name].layer
    operands = [np.zeros(array.shape, dtype) for array in operands]
    choice = ops.explain_conv(*operands, *geometry).output
    (row,) = ops.explain(ops.conv_general_dilated, *operands, *geometry).ops
    assert (choice.algorithm, choice.reason) == (row.algorithm, row.reason)


def test_it_can_be_called_inside_shard_map():
    operands, geometry = ALGORITHMS["winograd"].layer

    @jax.shard_map(in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))
    def per_shard(x, w):
        assert ops.explain_conv(x, w, *geometry).output.algorithm.startswith("Winograd")
        return x

    with mesh_of("auto"):
        jax.eval_shape(per_shard, *operands)

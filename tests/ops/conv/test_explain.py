"""``explain_conv``."""

import jax
import pytest

from flax_xla_ops import ops
from tests.helpers import mesh_of
from tests.ops.conv.cases import ALGORITHMS

pytestmark = pytest.mark.optimised


def test_explain_follows_the_mesh():
    operands, geometry = ALGORITHMS["winograd"][1]
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in operands]
    assert str(ops.explain_conv(*shapes, *geometry)).count("Winograd") == 3
    with mesh_of("auto"):
        assert "Winograd" not in str(ops.explain_conv(*shapes, *geometry))
    with mesh_of("explicit"):
        placed = jax.device_put(operands, (jax.P("d"), jax.P()))
        assert str(ops.explain_conv(*placed, *geometry)).count("Winograd") == 3

"""``make_mesh`` and its errors."""

import jax
import pytest
from jax.sharding import AxisType

from flax_xla_ops import spmd


def test_make_mesh():
    mesh = spmd.make_mesh(data=-1, model=2)
    assert dict(mesh.shape) == {"data": 4, "model": 2}
    assert mesh.axis_types == (AxisType.Auto,) * 2
    assert list(spmd.make_mesh(data=3, devices=jax.devices()[5:]).devices) == jax.devices()[5:]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({}, "no axes"),
        ({"data": 16}, "data=16 needs 16 devices, but JAX has 8"),
        ({"data": 3}, "data=3 does not divide the 8 devices"),
        ({"data": -1, "model": 3}, "does not divide"),
        ({"data": -1, "model": -1}, "2 sizes of -1"),
        ({"data": 0}, "axis data has size 0"),
        ({"data": 2.0}, "axis data has size 2.0"),
        ({"data": 2, "axis_types": "auto"}, "axis_types is 'auto'"),
    ],
    ids=str,
)
def test_bad_mesh(sizes, message):
    with pytest.raises(ValueError, match=message):
        spmd.make_mesh(**sizes)

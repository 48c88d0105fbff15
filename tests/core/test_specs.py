"""Reading, building and checking partition specs."""

import jax
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType

from flax_xla_ops._core.specs import (
    axes_per_dim,
    broadcast_specs,
    check_spec,
    count_shards,
    filter_spec,
    inherit_spec,
    spec_axes,
    spec_from_axes,
)

MESH = AbstractMesh((4, 2), ("d", "e"), axis_types=(AxisType.Explicit,) * 2)


@pytest.mark.parametrize("entry", [None, "d", ("e",), ("e", "d")], ids=repr)
def test_count_shards_matches_the_shard_shape(entry):
    (shard_size,) = jax.NamedSharding(MESH, P(entry)).shard_shape((16,))
    assert count_shards(MESH, entry) == 16 // shard_size


def test_spec_axes_lists_them_in_order():
    assert spec_axes(P(("e", "d"), None, P.UNCONSTRAINED, "f")) == ["e", "d", "f"]


def test_spec_from_axes_undoes_axes_per_dim():
    per_dim = axes_per_dim(P(("d", "e"), None, "f"), 4)
    assert per_dim == [("d", "e"), (), ("f",), ()]
    assert spec_from_axes(per_dim) == P(("d", "e"), None, "f", None)


def test_filter_spec_keeps_unconstrained_entries():
    spec = P(("d", "e"), "f", P.UNCONSTRAINED)
    assert filter_spec(spec, {"e"}) == P("e", None, P.UNCONSTRAINED)


def test_inherit_spec_drops_axes_that_do_not_divide():
    aval = jax.core.ShapedArray((8, 8), "float32", sharding=jax.NamedSharding(MESH, P("d", "e")))
    assert inherit_spec(aval, (4, 6)) == P("d", "e")
    assert inherit_spec(aval, (6, 6)) == P(None, "e")
    assert inherit_spec(aval, (6,), dims=[1]) == P("e")


def test_broadcast_specs_expands_a_prefix():
    tree = ({"a": 1, "b": 2}, [3, 4])
    specs = broadcast_specs("specs", (P("d"), None), tree, lambda x: isinstance(x, list))
    assert specs == [P("d"), P("d"), P()]


def test_broadcast_specs_refuses_other_structures_and_types():
    with pytest.raises(ValueError, match=r"in_specs is .* a prefix"):
        broadcast_specs("in_specs", (P(), P()), (1, 2, 3), lambda _: False)
    with pytest.raises(TypeError, match=r"in_specs is 'd'\. Pass a PartitionSpec"):
        broadcast_specs("in_specs", "d", (1, 2), lambda _: False)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        pytest.param(P("d", None, "e"), "at most 2 entries", id="too long"),
        pytest.param(P("f"), "no axis 'f'", id="unknown axis"),
        pytest.param(P("d", ("e", "d")), "axis 'd' twice", id="repeated axis"),
    ],
)
def test_check_spec_refuses(spec, message):
    with pytest.raises(ValueError, match=message):
        check_spec("spec", spec, (8, 8), MESH)


def test_check_spec_accepts_any_axis_without_a_mesh():
    check_spec("spec", P("f"), (8,), AbstractMesh((), ()))

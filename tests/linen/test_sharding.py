"""The Linen layers that wrap ``spmd``'s functions."""

from jax import P

from flax_xla_ops import linen
from tests.helpers import assert_close, mesh_of, normal


def test_the_conversions_take_a_dict_of_specs():
    x, specs = (
        {"rows": normal(8, 4), "columns": normal(2, 4)},
        {"rows": P("d"), "columns": P(None, "d")},
    )
    with mesh_of():
        shards = linen.FullToShard(specs).apply({}, x)
        assert (shards["rows"].shape, shards["columns"].shape) == ((2, 4), (2, 1))
        assert_close(linen.ShardToFull(specs).apply({}, shards), x)

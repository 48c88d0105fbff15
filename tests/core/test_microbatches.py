"""Microbatches, against NumPy's strided slices."""

import jax
import numpy as np
import pytest

from flax_xla_ops._core.microbatches import merge_microbatches, split_microbatches
from tests.helpers import mesh_of, normal

X = normal(8, 3)


@pytest.mark.parametrize("count", [1, 2, 8])
def test_each_microbatch_takes_every_nth_row(count):
    microbatches = split_microbatches(jax.device_put(X), count)
    np.testing.assert_array_equal(microbatches, [X[i::count] for i in range(count)])
    np.testing.assert_array_equal(merge_microbatches(microbatches), X)


@pytest.mark.parametrize(("count", "entry"), [(2, "d"), (4, None)])
def test_rows_stay_sharded_where_the_axis_divides_them(count, entry):
    with mesh_of("explicit", d=4):
        microbatches = split_microbatches(jax.device_put(X, jax.P("d")), count)
    assert jax.typeof(microbatches).sharding.spec == jax.P(None, entry, None)
    np.testing.assert_array_equal(microbatches, [X[i::count] for i in range(count)])

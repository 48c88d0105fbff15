"""Bounded dynamic dimensions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from flax_xla_ops import xla
from flax_xla_ops.spmd import full_to_shard
from tests.helpers import assert_close, mesh_of
from tests.xla.devices import stack_shards
from tests.xla.op_arguments import X


def test_reductions_honour_dynamic_sizes():
    @jax.jit
    def run(rows, columns):
        x = xla.xla_set_dynamic_dimension_size(X, 0, rows)
        x = xla.xla_set_dynamic_dimension_size(x, 1, columns)
        return [xla.xla_reduce(x, 1.0, dims, lax.add) for dims in ([0], [1], [0, 1], [])]

    for rows, columns in (2, 3), (0, 1), (9, 4):
        part = X[:rows, :columns]
        want = [1 + part.sum(0), 1 + part.sum(1), np.asarray(1 + part.sum()), part]
        assert_close(list(map(np.asarray, run(rows, columns))), want)


def test_other_ops_ask_for_a_dynamic_size_to_be_removed():
    x = xla.xla_set_dynamic_dimension_size(X, 1, 2)
    for use in xla.xla_sort, jnp.sin, lambda x: x + 1, lambda x: xla.xla_concat_nd([x], [1, 1]):
        with pytest.raises(TypeError, match="Call xla_remove_dynamic_dimension_size first"):
            use(x)
    assert_close(xla.xla_remove_dynamic_dimension_size(x, 1), X)


def test_bounded_shards():
    with mesh_of(d=4, e=1):
        xs = full_to_shard(jnp.ones(16), P("d"))
        leading = xla.xla_set_dynamic_dimension_size(xs, 0, xla.xla_replica_id())
        np.testing.assert_array_equal(
            stack_shards(xla.xla_reduce(leading, 0, [0], jnp.add)), range(4)
        )

"""``xla_if`` and ``xla_while``, on one device and on several."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import xla
from flax_xla_ops.spmd import full_to_shard, per_shard, shard_to_full
from tests.helpers import normal
from tests.meshes import assert_same_as_plain
from tests.xla.devices import ALL


@pytest.mark.parametrize(
    ("condition", "steps"),
    [(lambda n: 3 - n, 3), (lambda n: jnp.ones(0), 0)],
    ids=["number", "empty array"],
)
def test_numeric_and_array_conditions(condition, steps):
    assert xla.xla_while([0], condition, lambda n: n + 1) == [steps]


def test_control_flow_that_varies_over_devices():
    def sharded(x):
        xs, ids = full_to_shard(x, P(ALL)), xla.xla_replica_id()
        count, ys, total = xla.xla_while(
            [0, xs, jnp.zeros(1)], lambda n, y, t: y[0] < 10, lambda n, y, t: (n + 1, y * y, t + y)
        )
        (ys,) = xla.xla_if(ids < 2, [ys], jnp.negative, lambda y: jnp.ones(1), ["float32"])
        return shard_to_full(ys + total + count, P(ALL))

    def plain(x):
        a, b, c, _ = x
        return jnp.stack([-(a**4) + a + a**2 + 2, -(b**2) + b + 1, 2 + c, 1.0])

    assert_same_as_plain(("auto", 4, 1), sharded, plain, np.float32([2, 4, 5, 11]))


@pytest.mark.parametrize("varies", [True, False])
def test_a_replicated_value_in_one_devices_branch(varies):
    """Under lax.cond, the replicated value's gradient would hang."""

    def local(x, w):
        first = xla.xla_replica_id() == 0 if varies else True
        return xla.xla_if(first, [x], lambda x: x * w, lambda x: jnp.ones(1), ["float32"])[0]

    def sharded(x, w):
        return shard_to_full(per_shard(local)(full_to_shard(x, P(ALL)), w), P(ALL))

    def plain(x, w):
        return jnp.where((np.arange(4) == 0) | (not varies), x * w, 1)

    assert_same_as_plain(("auto", 4, 1), sharded, plain, normal(4), normal(1))

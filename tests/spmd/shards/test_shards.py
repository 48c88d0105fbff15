"""``Shards``: its operators, and its use as a pytree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from flax_xla_ops import spmd
from flax_xla_ops.spmd import full_to_shard, per_shard, shard_to_full
from tests.helpers import assert_close, mesh_of, normal
from tests.meshes import assert_same_as_plain, each_kind
from tests.spmd.helpers import padded_ones


@each_kind
def test_operators_act_on_each_device(kind):
    def arithmetic(x, n, w):
        y = (1 - x) * w[0] + np.ones(2, "float32") / (2 + abs(x)) ** 2 - w[1] * -x
        y = (w @ y.T).T + (x @ w).astype("bfloat16") + (n // 2 % 3 | 1 << n)[:, None] * (x > 0)
        return y.reshape(-1, 2) - x.max(axis=1, keepdims=True) * ~(x == x[:, :1])

    x, n, w = normal(8, 2), np.arange(8, dtype="int32"), normal(2, 2)
    with mesh_of(kind):
        run = jax.jit(
            lambda w: shard_to_full(arithmetic(*full_to_shard((x, n), P("d")), w), P("d"))
        )
        got = run(w)
    assert_close(got, jax.jit(arithmetic)(x, n, w))


@pytest.mark.parametrize(
    "use", [jnp.sin, jnp.sum, jax.nn.relu, lax.exp, np.asarray, jnp.asarray, bool]
)
def test_other_functions_point_to_per_shard(use):
    with mesh_of(), pytest.raises(TypeError, match="per_shard"):
        use(full_to_shard(jnp.ones(4), P("d")))


@pytest.mark.slow
@each_kind
def test_shards_pass_through_transformations(kind):
    def sharded(xs, ws):
        shards = jax.vmap(lambda x: full_to_shard(x, P("d"), pad="zeros"))(xs)
        layers = full_to_shard(ws, P(None, None, "d"))

        @jax.checkpoint
        def layer(h, w):
            return per_shard(lambda h, w: jnp.tanh(h @ spmd.all_gather(w, "d", 1)))(h, w), None

        first = jax.vmap(lambda h: lax.scan(layer, h, layers)[0])(shards)
        return jax.vmap(lambda h: shard_to_full(h, P("d")))(first)

    def plain(xs, ws):
        return jnp.tanh(jnp.tanh(xs @ ws[0]) @ ws[1])

    def second_order(f):
        return lambda xs, ws: jax.jvp(jax.grad(lambda xs: (f(xs, ws) ** 2).sum()), [xs], [xs])[1]

    args = normal(2, 7, 4), normal(2, 4, 4) / 2
    assert_same_as_plain((kind, 4, 1), second_order(sharded), second_order(plain), *args)


def test_shards_belong_to_their_mesh():
    with mesh_of(d=4):
        xs = padded_ones(8)
    with mesh_of(d=2), pytest.raises(ValueError, match="do not agree"):
        shard_to_full(xs, P("d"))

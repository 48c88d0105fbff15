"""``KVCache`` in NNX and Linen."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax import P

from flax_xla_ops import linen, nnx, spmd
from tests.helpers import mesh_of, normal, traffic
from tests.layers.decoding import LENGTHS, SPLITS, TOKENS, assert_decodes
from tests.layers.helpers import KEY
from tests.meshes import each_kind


@pytest.mark.slow(except_for=["__call__-linen"])
@pytest.mark.parametrize("library", ["nnx", "linen"])
@pytest.mark.parametrize("method", ["__call__", "attend"])
def test_kv_cache(library, method):
    def heads(x):
        return x.reshape(*x.shape[:2], 2, 2)

    def attend(cache, x, lengths):
        query, key, value = heads(x), heads(2 * x), heads(x + 1)
        if method == "attend":
            return cache.attend(query, key, value, lengths)
        keys, values, mask = cache(key, value, lengths)
        return nnx.dot_product_attention(query, keys, values, mask=mask)

    def step(x, lengths=None):
        if library == "nnx":
            return nnx.jit(attend)(cache, x, lengths)
        run = partial(linen.KVCache((4, 8, 2, 2)).apply, method=attend, mutable="cache")
        y, updates = jax.jit(run)(variables, x, lengths)
        variables.update(updates)
        return y

    cache, variables = nnx.KVCache((4, 8, 2, 2)), {}
    inputs = map(heads, (TOKENS, 2 * TOKENS, TOKENS + 1))
    assert_decodes(step, jax.nn.dot_product_attention(*inputs, is_causal=True))
    overflowed = np.isnan(step(TOKENS[:, :1])).all((1, 2, 3))
    np.testing.assert_array_equal(overflowed, LENGTHS == 5)


@pytest.mark.slow
def test_a_linen_cache_created_on_shards_has_its_full_shape():
    layer, x = linen.KVCache((4, 3, 1, 2), spec=P("d")), normal(4, 2, 1, 2)
    with mesh_of():
        xs = spmd.full_to_shard(x, P("d"))
        _, state = layer.apply(layer.init(KEY, xs, xs), xs, xs, mutable="cache")
    np.testing.assert_array_equal(np.asarray(state["cache"]["keys"])[:, :2], x)


def test_a_write_touches_the_cache_only_in_place():
    def write(cache, x):
        cache(x, x)
        return cache

    def compiled(length):
        cache = nnx.KVCache((2, length, 2, 4))
        return jax.jit(write, donate_argnums=0).lower(cache, normal(2, 1, 2, 4)).compile()

    short, long = compiled(16), compiled(4096)
    assert long.memory_analysis().temp_size_in_bytes == short.memory_analysis().temp_size_in_bytes
    opcodes = set(re.findall(r"= f32\[2,4096,2,4\]\S* ([\w-]+)\(", long.as_text()))
    assert opcodes <= {
        "parameter",
        "get-tuple-element",
        "fusion",
        "scatter",
        "dynamic-update-slice",
    }


@pytest.mark.slow(except_for=["batch-explicit"])
@each_kind
@pytest.mark.parametrize("split", SPLITS)
def test_communication_does_not_grow_with_the_cache(kind, split):
    def bytes_sent(length):
        cache, x = nnx.KVCache((4, length, 2, 4), spec=SPLITS[split]), normal(4, 1, 2, 4)
        return traffic(lambda cache, x: cache.attend(x, x, x), cache, x)

    with mesh_of(kind, d=2, e=2):
        assert bytes_sent(16) == bytes_sent(256)


def test_a_shape_of_too_low_a_rank_is_rejected():
    with pytest.raises(ValueError, match="shape is"):
        nnx.KVCache((2, 2))

"""Buffers and caches against Python lists, and decoding against stock's full forward pass."""

import re
from functools import partial

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P

from flax_xla_ops import linen, nnx, spmd
from tests.helpers import assert_close, drawn, mesh_of, normal, traffic, with_gradients
from tests.meshes import each_kind, on

KEY = jax.random.key(0)
call = nnx.jit(lambda layer, *args, **options: layer(*args, **options))


@given(
    ring=st.booleans(),
    writes=st.lists(
        st.tuples(st.sampled_from([1, 3, 6]), st.integers(0, 6)), min_size=1, max_size=4
    ),
)
def test_each_row_is_written_at_its_own_position(ring, writes):
    layer, rows = nnx.DynamicUpdateSlice((2, 3, 5), -1, ring=ring), [[], []]
    want = np.zeros((2, 3, 5), "float32")
    for seed, (count, length) in enumerate(writes):
        update, lengths = normal(2, 3, count, seed=seed), np.array([count, min(length, count)])
        y = call(layer, update, lengths)
        for row, entries in enumerate(rows):
            entries += list(update[row].T[: lengths[row]])
            if ring or len(entries) <= 5:
                for place, entry in enumerate(entries):
                    want[row, :, place % 5] = entry
        full = np.array([not ring and len(entries) > 5 for entries in rows])
        np.testing.assert_array_equal(layer.buffer[...], want)
        np.testing.assert_array_equal(layer.overflowed[...], full)
        np.testing.assert_array_equal(y, np.where(full[:, None, None], np.nan, want))


def test_writing_past_the_end_raises_and_loses_nothing():
    layer = nnx.DynamicUpdateSlice((3, 2), 0, dtype="int32")
    layer(jnp.ones((2, 2), int))
    with pytest.raises(IndexError, match="needs 4 entries, but the buffer holds 3"):
        layer(jnp.zeros((2, 2), int))
    np.testing.assert_array_equal(layer(jnp.full((1, 2), 7))[:, 0], [1, 1, 7])


def test_gradients_reach_the_entries_that_are_kept():
    def written(first, second):
        layer = nnx.DynamicUpdateSlice((1, 3), 1, ring=True)
        layer(first)
        return layer(second)

    def plain(first, second):
        return jnp.stack([second[:, 1], first[:, 1], second[:, 0]], 1)

    args = normal(1, 2), normal(1, 2, seed=1)
    assert_close(jax.jit(with_gradients(written))(*args), with_gradients(plain)(*args))


def test_linen_buffer():
    layer, update = linen.DynamicUpdateSlice((2, 3), 1), jnp.array([[1.0, 2], [3, 4]])
    variables = layer.init(KEY, update)
    assert not variables["cache"]["buffer"].any()
    step = jax.jit(partial(layer.apply, mutable="cache"))
    _, variables = step(variables, update, jnp.array([2, 1]))
    y, variables = step(variables, update)
    np.testing.assert_array_equal(y, [[np.nan] * 3, [3, 3, 4]])
    np.testing.assert_array_equal(variables["cache"]["overflowed"], [True, False])


def test_a_linen_cache_is_made_whole_from_shards():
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
    made = set(re.findall(r"= f32\[2,4096,2,4\]\S* ([\w-]+)\(", long.as_text()))
    assert made <= {"parameter", "get-tuple-element", "fusion", "scatter", "dynamic-update-slice"}


ATTENTION = {"num_heads": 2, "kernel_init": drawn, "bias_init": drawn}
TOKENS = normal(4, 8, 4)
LENGTHS = np.array([5, 2, 4, 1])


def full_pass(attend, window=None):
    behind = np.arange(8)[:, None] - np.arange(8)
    return attend(TOKENS, mask=((behind >= 0) & (behind < (window or 8)))[None, None])


def assert_decodes(step, want, tolerance=1e-5):
    """Ragged prompts, then one token, then two at once."""
    prompts = np.where((np.arange(5) < LENGTHS[:, None])[..., None], TOKENS[:, :5], 100)
    first = np.asarray(step(prompts, lengths=LENGTHS))
    following = np.stack([row[n : n + 3] for row, n in zip(TOKENS, LENGTHS, strict=True)])
    rest = np.concatenate([step(following[:, :1]), step(following[:, 1:])], 1)
    for row, n in enumerate(LENGTHS):
        got = np.concatenate([first[row, :n], rest[row]])
        assert_close(got, np.asarray(want)[row, : n + 3], tolerance)


def attention(library, **options):
    return library.MultiHeadAttention(in_features=4, **ATTENTION | options, rngs=nnx.Rngs(0))


def decoder(window=None, spec=None, dtype="float32", **options):
    layer = attention(nnx, decode=True, **options)
    layer.init_cache((4, window or 8, 4), dtype, ring=bool(window), spec=spec)
    return layer


def rope():
    """Stock rotates each decoded query as if it came first. Older Flax has no RoPE."""
    if not hasattr(nnx, "RoPE"):
        return []
    return [{"attention_fn": partial(nnx.dot_product_attention_with_rope, rope=nnx.RoPE(10.0))}]


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize(
    "options", [{}, {"num_kv_heads": 1, "normalize_qk": True, "qkv_features": 8}, *rope()]
)
def test_decoding_gives_the_full_pass(window, options):
    want = full_pass(partial(call, attention(flax.nnx, decode=False, **options)), window)
    assert_decodes(partial(call, decoder(window, **options)), want)


def test_decoding_eagerly_in_bfloat16():
    want = full_pass(attention(flax.nnx, decode=False, dtype="bfloat16"))
    layer = attention(nnx, decode=True, dtype="bfloat16")
    layer.init_cache(TOKENS.shape, "bfloat16")
    assert_decodes(layer, want, 2**-6)


@pytest.mark.parametrize("window", [None, 3])
def test_linen_decoding(window):
    stock = flax.linen.MultiHeadAttention(**ATTENTION)
    want = full_pass(partial(stock.apply, jax.jit(stock.init)(KEY, TOKENS)), window)
    ours = linen.MultiHeadAttention(**ATTENTION, decode=True, ring=bool(window))
    variables = jax.jit(ours.init)(KEY, TOKENS[:, : window or 8])

    def step(x, **options):
        y, updates = jax.jit(partial(ours.apply, mutable="cache"))(variables, x, **options)
        variables.update(updates)
        return y

    assert_decodes(step, want)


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


def test_one_token_at_a_time_is_stocks_until_the_cache_is_full():
    ours, stock = decoder(), attention(flax.nnx, decode=True)
    stock.init_cache(TOKENS.shape)
    hidden = (np.arange(8) != 2)[None, None, None]
    for token in np.split(TOKENS, 8, 1):
        assert_close(call(ours, token, mask=hidden), call(stock, token, mask=hidden))
    with pytest.raises(IndexError, match="overflow"):
        ours(TOKENS[:, :1])
    assert np.isnan(call(ours, TOKENS[:, :1])).all()
    assert ours.overflowed[...].all()
    assert_close(ours.cached_key[...], stock.cached_key[...])


@pytest.mark.parametrize("window", [None, 4])
def test_a_mask_over_the_new_tokens(window):
    mask = (normal(4, 1, 8, 8) > 0) | np.eye(8, dtype=bool)
    mask[..., 3:, :3] = True
    stock, ours = attention(flax.nnx, decode=False), decoder(window)
    want = full_pass(lambda x, **causal: call(stock, x, mask=mask & causal["mask"]), window)
    got = [call(ours, TOKENS[:, at], mask=mask[..., at, at]) for at in (slice(3), slice(3, 8))]
    assert_close(jnp.concatenate(got, 1), want)


SPLITS = {"batch": P("d"), "length": P(None, "d"), "batch and heads": P("d", None, "e")}


@each_kind
@pytest.mark.parametrize(("split", "window"), [*((split, None) for split in SPLITS), ("length", 4)])
def test_a_sharded_cache(kind, split, window):
    want = full_pass(partial(call, attention(flax.nnx, decode=False)), window)
    with mesh_of(kind, d=2, e=2):
        layer = decoder(window, SPLITS[split])
        assert_decodes(partial(call, layer), want)
        placed = jax.NamedSharding(jax.sharding.get_mesh(), SPLITS[split])
    assert layer.cached_key[...].sharding.is_equivalent_to(placed, 4)


@each_kind
@pytest.mark.parametrize("split", SPLITS)
def test_a_sharded_cache_stays_where_it_is(kind, split):
    def sent(length):
        cache, x = nnx.KVCache((4, length, 2, 4), spec=SPLITS[split]), normal(4, 1, 2, 4)
        return traffic(lambda cache, x: cache.attend(x, x, x), cache, x)

    with mesh_of(kind, d=2, e=2):
        assert sent(16) == sent(256)


@pytest.mark.parametrize("mesh", [None, ("auto", 4, 1), ("explicit", 2, 2)], ids=str)
def test_decoding_per_shard(mesh):
    @nnx.jit
    def step(layer, x, lengths=None):
        xs, lengths = spmd.full_to_shard((x, lengths), P("d"))
        return spmd.shard_to_full(layer(xs, lengths=lengths), P("d"))

    want = full_pass(partial(call, attention(flax.nnx, decode=False)))
    with on(mesh):
        assert_decodes(partial(step, decoder(spec=P("d"))), want)


@pytest.mark.parametrize("broadcast", [True, False])
def test_attention_dropout_on_shards(broadcast):
    options = {"dropout_rate": 0.5, "deterministic": False, "broadcast_dropout": broadcast}
    layer = nnx.PerShard(attention(nnx, decode=False, **options), P("d"), P("d"))
    with mesh_of():
        y = call(layer, np.broadcast_to(TOKENS[0], TOKENS.shape))
    assert len(np.unique(y, axis=0)) == (1 if broadcast else 4)


def on_shards(layer, spec):
    with mesh_of():
        return layer()(spmd.full_to_shard(TOKENS, spec))


MISTAKES = {
    "Call init_cache first": lambda: attention(nnx, decode=True)(TOKENS),
    "lengths is for decoding": lambda: attention(nnx, decode=False)(TOKENS, lengths=LENGTHS),
    "Pass 0 to 3": lambda: decoder()(TOKENS[:, :3], lengths=LENGTHS),
    r"integers of shape \(4,\)": lambda: decoder()(TOKENS, lengths=LENGTHS[:2]),
    "differ only along axis 1": lambda: decoder()(TOKENS[:2]),
    "must count the 3 new tokens": lambda: decoder()(TOKENS[:, :3], mask=np.ones((4, 1, 3, 5))),
    "axis is 2": lambda: nnx.DynamicUpdateSlice((2, 2), 2),
    "shape is": lambda: nnx.KVCache((2, 2)),
    "is the sequence": lambda: on_shards(partial(attention, nnx, decode=False), P(None, "d")),
    "each device would see only": lambda: on_shards(partial(decoder, spec=P(None, "d")), P()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()

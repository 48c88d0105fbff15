"""Decoding in NNX and Linen against stock's causal forward pass, and attention on shards."""

from functools import partial

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import linen, nnx, spmd
from tests.helpers import assert_close, mesh_of, normal
from tests.layers.decoding import LENGTHS, SPLITS, TOKENS, assert_decodes, jit_call
from tests.layers.helpers import KEY, WEIGHTS, case_id
from tests.meshes import each_kind, on

ATTENTION = WEIGHTS | {"num_heads": 2}


def causal_forward(attend, window=None):
    distance = np.arange(8)[:, None] - np.arange(8)
    return attend(TOKENS, mask=((distance >= 0) & (distance < (window or 8)))[None, None])


def make_attention(library, **options):
    return library.MultiHeadAttention(in_features=4, **ATTENTION | options, rngs=nnx.Rngs(0))


def make_decoder(window=None, spec=None, dtype="float32", **options):
    layer = make_attention(nnx, decode=True, **options)
    layer.init_cache((4, window or 8, 4), dtype, ring=bool(window), spec=spec)
    return layer


def rope_options():
    """Returns a case with RoPE, which stock decodes wrongly. Older Flax has no RoPE."""
    if not hasattr(nnx, "RoPE"):
        return []
    return [{"attention_fn": partial(nnx.dot_product_attention_with_rope, rope=nnx.RoPE(10.0))}]


@pytest.mark.slow(except_for=["default-None"])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_kv_heads": 1, "normalize_qk": True, "qkv_features": 8}, *rope_options()],
    ids=case_id,
)
def test_decoding_matches_the_causal_forward_pass(window, options):
    want = causal_forward(
        partial(jit_call, make_attention(flax.nnx, decode=False, **options)), window
    )
    assert_decodes(partial(jit_call, make_decoder(window, **options)), want)


@pytest.mark.slow
def test_decoding_eagerly_in_bfloat16():
    want = causal_forward(make_attention(flax.nnx, decode=False, dtype="bfloat16"))
    layer = make_attention(nnx, decode=True, dtype="bfloat16")
    layer.init_cache(TOKENS.shape, "bfloat16")
    assert_decodes(layer, want, 2**-6)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 3])
def test_linen_decoding(window):
    stock = flax.linen.MultiHeadAttention(**ATTENTION)
    want = causal_forward(partial(stock.apply, jax.jit(stock.init)(KEY, TOKENS)), window)
    ours = linen.MultiHeadAttention(**ATTENTION, decode=True, ring=bool(window))
    variables = jax.jit(ours.init)(KEY, TOKENS[:, : window or 8])

    def step(x, **options):
        y, updates = jax.jit(partial(ours.apply, mutable="cache"))(variables, x, **options)
        variables.update(updates)
        return y

    assert_decodes(step, want)


def test_one_token_at_a_time_matches_stock_until_the_cache_is_full():
    ours, stock = make_decoder(), make_attention(flax.nnx, decode=True)
    stock.init_cache(TOKENS.shape)
    hidden = (np.arange(8) != 2)[None, None, None]
    for token in np.split(TOKENS, 8, 1):
        assert_close(jit_call(ours, token, mask=hidden), jit_call(stock, token, mask=hidden))
    with pytest.raises(IndexError, match="overflow"):
        ours(TOKENS[:, :1])
    assert np.isnan(jit_call(ours, TOKENS[:, :1])).all()
    assert ours.overflowed[...].all()
    assert_close(ours.cached_key[...], stock.cached_key[...])


@pytest.mark.parametrize("window", [None, 4])
def test_a_mask_over_the_new_tokens(window):
    mask = (normal(4, 1, 8, 8) > 0) | np.eye(8, dtype=bool)
    mask[..., 3:, :3] = True
    stock, ours = make_attention(flax.nnx, decode=False), make_decoder(window)
    want = causal_forward(
        lambda x, **causal: jit_call(stock, x, mask=mask & causal["mask"]), window
    )
    got = [jit_call(ours, TOKENS[:, at], mask=mask[..., at, at]) for at in (slice(3), slice(3, 8))]
    assert_close(jnp.concatenate(got, 1), want)


@pytest.mark.slow(except_for=["batch-None-explicit"])
@each_kind
@pytest.mark.parametrize(("split", "window"), [*((split, None) for split in SPLITS), ("length", 4)])
def test_a_sharded_cache(kind, split, window):
    want = causal_forward(partial(jit_call, make_attention(flax.nnx, decode=False)), window)
    with mesh_of(kind, d=2, e=2):
        layer = make_decoder(window, SPLITS[split])
        assert_decodes(partial(jit_call, layer), want)
        sharding = jax.NamedSharding(jax.sharding.get_mesh(), SPLITS[split])
    assert layer.cached_key[...].sharding.is_equivalent_to(sharding, 4)


@pytest.mark.slow(except_for=["('explicit', 2, 2)"])
@pytest.mark.parametrize("mesh", [None, ("auto", 4, 1), ("explicit", 2, 2)], ids=str)
def test_decoding_per_shard(mesh):
    @nnx.jit
    def step(layer, x, lengths=None):
        xs, lengths = spmd.full_to_shard((x, lengths), P("d"))
        return spmd.shard_to_full(layer(xs, lengths=lengths), P("d"))

    want = causal_forward(partial(jit_call, make_attention(flax.nnx, decode=False)))
    with on(mesh):
        assert_decodes(partial(step, make_decoder(spec=P("d"))), want)


@pytest.mark.parametrize("broadcast", [True, False])
def test_attention_dropout_on_shards(broadcast):
    options = {"dropout_rate": 0.5, "deterministic": False, "broadcast_dropout": broadcast}
    layer = nnx.PerShard(make_attention(nnx, decode=False, **options), P("d"), P("d"))
    with mesh_of():
        y = jit_call(layer, np.broadcast_to(TOKENS[0], TOKENS.shape))
    assert len(np.unique(y, axis=0)) == (1 if broadcast else 4)


def call_on_shards(layer, spec):
    with mesh_of():
        return layer()(spmd.full_to_shard(TOKENS, spec))


ERRORS = {
    "Call init_cache first": lambda: make_attention(nnx, decode=True)(TOKENS),
    "lengths is for decoding": lambda: make_attention(nnx, decode=False)(TOKENS, lengths=LENGTHS),
    "Pass 0 to 3": lambda: make_decoder()(TOKENS[:, :3], lengths=LENGTHS),
    r"integers of shape \(4,\)": lambda: make_decoder()(TOKENS, lengths=LENGTHS[:2]),
    "differ only along axis 1": lambda: make_decoder()(TOKENS[:2]),
    "must count the 3 new tokens": lambda: make_decoder()(
        TOKENS[:, :3], mask=np.ones((4, 1, 3, 5))
    ),
    "is the sequence": lambda: call_on_shards(
        partial(make_attention, nnx, decode=False), P(None, "d")
    ),
    "each device would see only": lambda: call_on_shards(
        partial(make_decoder, spec=P(None, "d")), P()
    ),
}


@pytest.mark.slow(except_for=["Call init_cache first"])
@pytest.mark.parametrize("message", ERRORS)
def test_error_messages(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()

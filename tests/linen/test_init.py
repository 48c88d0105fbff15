"""``flax_xla_ops.linen`` as a drop-in: its names, signatures and checkpoints are stock's."""

import inspect
from functools import partial

import flax.linen
import jax
import pytest
from flax import serialization

from flax_xla_ops import linen
from tests.helpers import assert_close, normal
from tests.layers.helpers import WEIGHTS
from tests.linen.helpers import Parent, assert_matches_stock, chain, network

LAYERS = {"Conv", "ConvTranspose", "BatchNorm", "LayerNorm", "Embed", "Dropout", "Dense", "Einsum"}
LAYERS |= {"DenseGeneral", "MultiHeadAttention", "MultiHeadDotProductAttention", "SelfAttention"}
PUBLIC = [name for name in dir(flax.linen) if not name.startswith("_")]
REPLACED = {name for name in PUBLIC if vars(linen).get(name) is not getattr(flax.linen, name)}
ADDED = {"ring", "cache_spec", "lengths", "quantize"}


def test_every_other_name_is_stock():
    assert LAYERS | {"gelu", "max_pool", "avg_pool"} == REPLACED


@pytest.mark.parametrize("name", sorted(name for name in REPLACED if name[0].isupper()))
@pytest.mark.parametrize("method", ["__init__", "__call__"])
def test_signatures_equal_stock(name, method):
    def parameters(library):
        found = inspect.signature(getattr(getattr(library, name), method)).parameters.values()
        # Linen puts these two last, so behind a keyword-only field they are keywords too.
        kinds = {p.name: None if p.name in ("parent", "name") else p.kind for p in found}
        return [(p.name, kinds[p.name], p.default) for p in found if p.name not in ADDED]

    assert parameters(linen) == parameters(flax.linen)


@pytest.mark.slow
def test_checkpoints_and_intermediates_match_stock():
    x = normal(2, 4, 2)
    ours, stock = (Parent(lambda nn=nn: chain(network(nn))) for nn in (linen, flax.linen))
    variables = [jax.jit(model.init)(jax.random.key(i), x) for i, model in enumerate((ours, stock))]
    for target, saved in variables, variables[::-1]:
        loaded = serialization.from_bytes(target, serialization.to_bytes(saved))
        options = {"mutable": ["batch_stats"], "capture_intermediates": True}
        assert_close(*(jax.jit(partial(m.apply, **options))(loaded, x) for m in (ours, stock)))


def test_lifted_transformations():
    def stacked(nn):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        mapped = nn.vmap(nn.Conv, **axes)(4, (3,), **WEIGHTS, name="mapped")
        return chain([mapped, nn.remat(nn.Dense)(4, **WEIGHTS), nn.jit(nn.LayerNorm)()])

    assert_matches_stock(partial(stacked, linen), partial(stacked, flax.linen), normal(2, 1, 5, 4))

"""``flax_xla_ops.nnx`` as a drop-in: its names, signatures and checkpoints are stock's."""

import inspect

import flax.nnx
import jax
import orbax.checkpoint as ocp
import pytest

from flax_xla_ops import nnx
from tests.helpers import assert_close, drawn, normal
from tests.layers.helpers import WEIGHTS
from tests.nnx.helpers import ATTENTION

LAYERS = {"Conv", "ConvTranspose", "BatchNorm", "LayerNorm", "Embed", "Dropout", "Linear"}
LAYERS |= {"LinearGeneral", "Einsum", "MultiHeadAttention"}


def test_every_other_name_is_stock():
    public = [name for name in dir(flax.nnx) if not name.startswith("_")]
    replaced = {name for name in public if vars(nnx)[name] is not getattr(flax.nnx, name)}
    assert replaced == LAYERS | {"gelu", "max_pool", "min_pool", "avg_pool"}


@pytest.mark.parametrize("name", sorted(LAYERS))
@pytest.mark.parametrize("method", ["__init__", "__call__"])
def test_signatures_equal_stock(name, method):
    def parameters(library):
        signature = inspect.signature(getattr(getattr(library, name), method))
        return [
            (p.name, p.kind, p.default)
            for p in signature.parameters.values()
            if p.name not in ("lengths", "quantize")
        ]

    assert parameters(nnx) == parameters(flax.nnx)


def test_checkpoints_load_both_ways(tmp_path):
    def build(nn, seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(
            nn.Conv(4, 4, 3, **WEIGHTS, rngs=rngs),
            nn.BatchNorm(4, use_running_average=True, scale_init=drawn, rngs=rngs),
            nn.MultiHeadAttention(2, 4, **ATTENTION, rngs=rngs),
            nn.ConvTranspose(4, 2, 2, **WEIGHTS, rngs=rngs),
        )

    run = jax.jit(lambda model: model(normal(2, 5, 4)))
    for writer, reader in (nnx, flax.nnx), (flax.nnx, nnx):
        saved, loading = build(writer, 0), build(reader, 1)
        with ocp.StandardCheckpointer() as store:
            store.save(tmp_path / writer.__name__, nnx.state(saved))
            store.wait_until_finished()
            nnx.update(loading, store.restore(tmp_path / writer.__name__, nnx.state(loading)))
        assert_close(run(loading), run(saved))

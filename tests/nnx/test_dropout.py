"""Our NNX dropout, on full arrays and on shards."""

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import nnx, spmd
from tests.helpers import mesh_of, normal
from tests.layers.helpers import ROWS
from tests.meshes import each_kind
from tests.nnx.helpers import (
    assert_matches_stock,
    assert_sharded_matches_stock,
    find_first_equal_rows,
    make_layer,
    run_per_shard,
)


def test_matches_stock():
    assert_matches_stock("Dropout", (0.5,), {"broadcast_dims": (1,)}, normal(2, 5, 4))


@pytest.mark.parametrize("mesh", [None, ("auto", 1, 1)], ids=str)
def test_dropout_on_one_device_matches_stock(mesh):
    def ours():
        return nnx.PerShard(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), ROWS, ROWS)

    assert_sharded_matches_stock(
        mesh, ours, lambda: flax.nnx.Dropout(0.5, rngs=nnx.Rngs(0)), normal(4, 9)
    )


@pytest.mark.slow(except_for=["P('d',)-{}-[0, 0, 2, 2]-explicit"])
@each_kind
@pytest.mark.parametrize(
    ("spec", "options", "equal_to"),
    [
        (P(("d", "e")), {}, [0, 1, 2, 3]),
        (P("d"), {}, [0, 0, 2, 2]),
        (P(None, "e"), {}, [0, 1, 0, 1]),
        (P(), {}, [0, 0, 0, 0]),
        (P("d", "e"), {"broadcast_dims": [0]}, [0, 1, 0, 1]),
    ],
    ids=str,
)
def test_masks_vary_over_the_inputs_axes(kind, spec, options, equal_to):
    @nnx.jit
    def first_local_row(dropout):
        rows = dropout(spmd.full_to_shard(jnp.ones((4, 128)), spec))[:1]
        return spmd.shard_to_full(rows, P(("d", "e")))

    dropout = nnx.Dropout(0.5, **options, rngs=nnx.Rngs(0))
    with mesh_of(kind, d=2, e=2):
        first, second = first_local_row(dropout), first_local_row(dropout)
    assert find_first_equal_rows(first) == find_first_equal_rows(second) == equal_to
    assert set(np.unique(first)) == {0, 2}
    assert not np.array_equal(first, second)
    assert dropout.rngs.count[...] == 2


@pytest.mark.parametrize("checked", [True, False])
def test_dropout_in_a_bare_shard_map(checked):
    def local(x):
        return nnx.Dropout(0.5)(x, rngs=jax.random.key(0))

    with mesh_of():
        mapped = jax.shard_map(local, in_specs=ROWS, out_specs=ROWS, check_vma=checked)
        assert find_first_equal_rows(jax.jit(mapped)(jnp.ones((4, 64)))) == [0, 1, 2, 3]


@pytest.mark.slow
def test_dropout_shares_a_mask_along_a_downsampled_dimension():
    dropout = make_layer(nnx.Dropout, 0.5, broadcast_dims=[0])
    with mesh_of():
        y = run_per_shard([lambda x: x[::2], dropout], jnp.ones((8, 64)))
    assert find_first_equal_rows(y) == [0, 0, 0, 0]

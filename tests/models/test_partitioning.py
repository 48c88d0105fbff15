"""How batches and parameters are sharded, and which collectives follow from that."""

import jax
import jax.numpy as jnp
import pytest
from jax import P

from flax_xla_ops import nnx, spmd
from flax_xla_ops.models import param_specs
from tests.helpers import mesh_of
from tests.models.helpers import (
    build,
    initial_state,
    make_batch,
    ops_and_axes,
    trace_collectives,
    use_mesh,
)


class Mixed(nnx.Module):
    def __init__(self, rngs):
        self.plain = nnx.Linear(16, 4, rngs=rngs)
        self.odd = nnx.Linear(3, 5, rngs=rngs)
        self.rows = nnx.RowParallelLinear(4, 16, rngs=rngs)
        self.annotated = nnx.Param(jnp.ones((4, 2)), out_sharding=(None, "fsdp"))
        self.scalar = nnx.Param(jnp.ones(()))


def test_param_specs_of_any_model():
    with use_mesh("fsdp=2,model=2"):
        model = nnx.eval_shape(lambda: Mixed(nnx.Rngs(0)))
    specs = param_specs(model, spmd.make_mesh(fsdp=2, model=2))
    assert jax.tree.structure(specs) == jax.tree.structure(nnx.state(model, nnx.Param))
    assert nnx.to_pure_dict(specs) == {
        "plain": {"kernel": P("fsdp", "model"), "bias": P(("model", "fsdp"))},
        "odd": {"kernel": P(None, None), "bias": P(None)},
        "rows": {"kernel": P("model", "fsdp"), "bias": P(("model", "fsdp"))},
        "annotated": P(None, "fsdp"),
        "scalar": P(),
    }
    assert not any(map(any, jax.tree.leaves(param_specs(model, spmd.make_mesh(data=2)))))


def test_explicit_axes_raise():
    with mesh_of("explicit", data=2), pytest.raises(ValueError, match="needs Auto ones"):
        jax.eval_shape(lambda: build("convnext")(make_batch("convnext")[0]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet", "resnet"])
def test_data_parallel_sends_only_statistics(name):
    collectives = trace_collectives(name, "data=4")
    assert ops_and_axes(collectives) == {("all-reduce", "data")}
    assert max(collective.bytes for collective in collectives) <= 4 * (2 * 8 + 1)


@pytest.mark.slow
def test_a_fully_sharded_convnext_gathers_parameters_and_no_activations():
    collectives = trace_collectives("convnext", "fsdp=2")
    assert ops_and_axes(collectives) == {("all-gather", "fsdp")}
    params = jax.tree.leaves(nnx.filter_state(initial_state("convnext"), nnx.Param))
    assert sum(collective.total_bytes for collective in collectives) == sum(
        x.nbytes for x in params
    )

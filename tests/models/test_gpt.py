"""The collectives that the GPT runs under each kind of parallelism."""

from flax_xla_ops.models import GPT
from tests.models.helpers import TINY, ops_and_axes, trace_collectives


def test_tensor_parallel_sums_once_for_each_branch_and_the_embeddings():
    collectives = trace_collectives("gpt", "data=2,model=2")
    assert ops_and_axes(collectives) == {("all-reduce", "model")}
    assert sum(collective.count for collective in collectives) == 2 * TINY["gpt"]["depth"] + 1


def test_a_pipeline_moves_activations_and_no_parameters():
    collectives = trace_collectives("gpt", "data=2,stage=2")
    assert ops_and_axes(collectives) == {("collective-permute", "stage"), ("all-reduce", "stage")}


def test_a_fully_sharded_gpt_gathers_one_layer_at_a_time():
    gathers = [
        collective
        for collective in trace_collectives("gpt", "fsdp=4", GPT.features)
        if collective.op == "all-gather"
    ]
    assert max(collective.bytes for collective in gathers) == 4 * 16 * 64  # one kernel of an MLP

"""``evaluate``, on any batch size and mesh."""

import jax
import numpy as np
import optax
import pytest

from flax_xla_ops import spmd
from flax_xla_ops.training.scoring import evaluate
from tests.training.runs import DATA, Tiny

pytestmark = pytest.mark.optimised


@pytest.mark.slow(except_for=["data"])
@pytest.mark.parametrize(
    ("batch_size", "mesh"),
    [(5, None), (6, {"data": 4}), (64, {"fsdp": 2})],
    ids=["no mesh", "data", "fsdp"],
)
def test_evaluation_counts_every_example_once(batch_size, mesh):
    model, (images, labels) = Tiny(norm=False), DATA.test.take(np.arange(37))
    logits = model(images / np.float32(127.5) - 1)
    want = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    with jax.set_mesh(mesh and spmd.make_mesh(**mesh)):
        got = evaluate(model, DATA.test, batch_size)
    assert got == {
        "loss": pytest.approx(want),
        "accuracy": int((logits.argmax(-1) == labels).sum()) / 37,
    }

import json
from itertools import islice

import flax.nnx
import jax
import numpy as np
import pytest

from flax_xla_ops import nnx, spmd
from flax_xla_ops.models import MobileNet
from flax_xla_ops.training.data import Dataset, Examples, fashion_mnist_sample
from flax_xla_ops.training.loop import train
from flax_xla_ops.training.options import Options

SAMPLE = fashion_mnist_sample()
SMALL = Dataset(
    SAMPLE.train, Examples(SAMPLE.test.images[:37], SAMPLE.test.labels[:37]), SAMPLE.classes
)


def run(out, layers=nnx, options=Options(steps=8, batch_size=16), **mesh):  # noqa: B008
    model = MobileNet(1, 10, stem=4, blocks=[(8, 2)], layers=layers, rngs=nnx.Rngs(0))
    return model, train(model, SMALL, out, options, mesh=spmd.make_mesh(**(mesh or {"data": 1})))


@pytest.fixture(scope="module")
def stock_losses(tmp_path_factory):
    return [record["loss"] for record in run(tmp_path_factory.mktemp("stock"), flax.nnx)[1]]


@pytest.mark.parametrize(
    "mesh", [{"data": 1}, {"data": 4}, {"data": 2, "model": 2}, {"model": 2}], ids=str
)
def test_losses_match_stock_layers_on_one_device(tmp_path, stock_losses, mesh):
    model, history = run(tmp_path, **mesh)
    np.testing.assert_allclose([record["loss"] for record in history], stock_losses, rtol=1e-4)
    assert [json.loads(line) for line in (tmp_path / "metrics.jsonl").open()] == history

    model.eval()
    logits = jax.jit(lambda model, x: model(x))(model, SMALL.test.images / np.float32(127.5) - 1)
    assert history[-1]["test_accuracy"] == np.mean(
        np.argmax(np.asarray(logits), -1) == SMALL.test.labels
    )


def test_an_earlier_run_is_left_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("kept\n")
    with pytest.raises(FileExistsError, match="already holds a run"):
        run(tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "kept\n"


def test_divergence_stops_the_run_and_leaves_valid_metrics(tmp_path):
    with pytest.raises(FloatingPointError, match="Lower learning_rate"):
        run(tmp_path, options=Options(steps=8, batch_size=4, learning_rate=1e30))
    losses = [json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").open()]
    assert losses
    assert np.isfinite(losses).all()


def test_sample_is_balanced_and_its_splits_are_apart():
    np.testing.assert_array_equal(np.bincount(SAMPLE.train.labels), [400] * 10)
    np.testing.assert_array_equal(np.bincount(SAMPLE.test.labels), [100] * 10)
    assert not set(map(bytes, SAMPLE.train.images)) & set(map(bytes, SAMPLE.test.images))


def test_each_pass_draws_every_example_once():
    examples = Examples(np.zeros((10, 1, 1, 1), "uint8"), np.arange(10))
    drawn = np.concatenate([labels for _, labels in islice(examples.shuffled_batches(4, 0), 5)])
    first, second = drawn.reshape(2, 10)
    assert sorted(first) == sorted(second) == list(range(10))
    assert list(first) != list(second)


def test_bad_data():
    with pytest.raises(ValueError, match="images is float64"):
        Examples(np.zeros((2, 4, 4, 1)), np.arange(2))
    with pytest.raises(ValueError, match="Pass 37 integers"):
        Examples(SMALL.test.images, np.arange(2))
    with pytest.raises(ValueError, match="labels from 0 to 9, but there are 2 classes"):
        Dataset(SAMPLE.train, SAMPLE.test, ("a", "b"))

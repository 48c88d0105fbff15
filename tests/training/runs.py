"""A small run for the trainer's tests. Run as a module, it trains in its own process."""

import json
import resource
import sys

import jax
import numpy as np

from flax_xla_ops import nnx, spmd
from flax_xla_ops.models._blocks import ExampleDropout
from flax_xla_ops.training.data import Dataset, Examples, fashion_mnist_sample
from flax_xla_ops.training.loop import train
from flax_xla_ops.training.options import Options
from tests.helpers import normal

_SAMPLE = fashion_mnist_sample()
_IMAGES, _LABELS = _SAMPLE.train.take(np.arange(137))
_IMAGES = _IMAGES[:, 7:21:2, 7:21:2]  # Adam would amplify the rounding errors of a constant pixel.
DATA = Dataset(
    Examples(_IMAGES[:100], _LABELS[:100]), Examples(_IMAGES[100:], _LABELS[100:]), _SAMPLE.classes
)
SHORT = {"steps": 12, "batch_size": 16, "checkpoint_every": 5, "evaluations": 2, "augment": "flip"}
LONG = SHORT | {"steps": 40, "checkpoint_every": 2}


class Tiny(nnx.Module):
    """A model with parameters, batch statistics and a random stream."""

    def __init__(self, width=8, classes=10, norm=True):
        self.first = nnx.Param(jax.numpy.asarray(normal(49, width) / 7))
        self.last = nnx.Param(jax.numpy.asarray(normal(width, classes) / 3))
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=nnx.Rngs(0)) if norm else nnx.relu
        self.dropout = ExampleDropout(0.2 * norm, rngs=nnx.Rngs(0))

    def __call__(self, images):
        hidden = self.norm(images.reshape(len(images), -1) @ self.first[...])
        return self.dropout(nnx.relu(hidden)) @ self.last[...]


def run(out, model=None, data=DATA, mesh=None, optimizer=None, **options):
    mesh = spmd.make_mesh(**mesh or {"data": 1})
    return train(
        model or Tiny(), data, out, Options(**SHORT | options), mesh=mesh, optimizer=optimizer
    )


def losses(history):
    return np.array([record["loss"] for record in history])


def read_metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def read_files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


if __name__ == "__main__":
    if max_file_size := sys.argv[2:]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(*max_file_size),) * 2)
    run(sys.argv[1], **LONG)

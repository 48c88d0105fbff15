"""``train``: the loop behind the command line."""

import itertools
import math
import time
from os import PathLike
from pathlib import Path

import jax
import optax
from flax import nnx
from jax.sharding import Mesh
from tqdm.auto import tqdm

from flax_xla_ops import spmd
from flax_xla_ops.spmd.meshes import describe
from flax_xla_ops.training.data import Dataset
from flax_xla_ops.training.learner import DATA, MODEL, Learner
from flax_xla_ops.training.options import Options
from flax_xla_ops.training.records import Record, plot_curves, recording

_EVALUATIONS = 5
_BAR = "{percentage:3.0f}% |{bar}| step {n}/{total}{postfix}, {remaining} left"


def train(
    model: nnx.Module,
    dataset: Dataset,
    out: str | PathLike[str],
    options: Options | None = None,
    *,
    mesh: Mesh | None = None,
) -> list[Record]:
    """Trains a classifier in place with AdamW, and records the run in ``out``.

    Args:
        model: Maps images, scaled to [-1, 1], to logits.
        dataset: What to train and test on.
        out: The folder for ``metrics.jsonl`` and ``curves.png``. It must not hold a run.
        options: The schedule and the batch size.
        mesh: Auto axes: ``data`` splits the batch, ``model`` the features. The default
            splits the batch over every device.

    Returns:
        What ``metrics.jsonl`` holds: one record for each step.

    Raises:
        FloatingPointError: If the loss stops being finite.
    """
    options = options or Options()
    mesh = spmd.make_mesh(data=-1) if mesh is None else mesh
    _check_mesh(mesh, options.batch_size)
    if DATA not in mesh.axis_names:
        mesh = Mesh(mesh.devices[None], (DATA, *mesh.axis_names))
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, options.learning_rate, options.steps // 10, options.steps
    )
    batches = dataset.train.shuffled_batches(options.batch_size, options.seed)
    tested = {math.ceil(options.steps * (i + 1) / _EVALUATIONS) for i in range(_EVALUATIONS)}
    history = []

    with recording(Path(out)) as write, jax.set_mesh(mesh):
        tqdm.write(f"Compiling for the mesh {describe(mesh.shape)}.")
        learner = Learner(model, optax.adamw(schedule, weight_decay=0.05))
        # The first step compiles. Taking it early keeps that out of the bar's speed.
        pending = (learner.step(*next(batches)) for _ in range(options.steps))
        updates = itertools.chain([next(pending)], pending)
        started = time.perf_counter()
        with tqdm(updates, total=options.steps, bar_format=_BAR, mininterval=0.5) as bar:
            for step, metrics in enumerate(bar, 1):
                record = {"step": step} | {
                    name: float(metrics[name]) for name in ("loss", "accuracy")
                }
                if not math.isfinite(record["loss"]):
                    raise FloatingPointError(
                        f"The loss is {record['loss']} at step {step}. Lower learning_rate, "
                        f"which is {options.learning_rate}."
                    )
                if step in tested:
                    record["test_accuracy"] = learner.accuracy(dataset.test, options.batch_size)
                write(record)
                history.append(record)
                speed = step * options.batch_size / (time.perf_counter() - started)
                bar.set_postfix_str(f"loss {record['loss']:.3f}, {speed:,.0f} examples/s", False)
        learner.copy_into(model)
    plot_curves(history, Path(out))
    return history


def _check_mesh(mesh: Mesh, batch_size: int) -> None:
    described = describe(mesh.shape)
    if not set(mesh.axis_names) <= {DATA, MODEL} or set(mesh.auto_axes) != set(mesh.axis_names):
        raise ValueError(
            f"mesh is {described}. Use Auto axes named {DATA!r}, which splits the batch, "
            f"or {MODEL!r}, which splits the features."
        )
    if batch_size % (ways := mesh.shape.get(DATA, 1)):
        raise ValueError(
            f"batch_size is {batch_size}, which the mesh {described} cannot split evenly. "
            f"Pass a multiple of {ways}."
        )

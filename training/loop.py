"""``train``: the loop behind the command line."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx
from jax.sharding import Mesh

from flax_xla_ops import spmd
from flax_xla_ops.spmd._mesh import format_mesh
from flax_xla_ops.training._run_dir.checkpoints import Checkpoints
from flax_xla_ops.training._run_dir.metrics import Metrics, Record, plot_curves
from flax_xla_ops.training._run_dir.names import by_name
from flax_xla_ops.training._run_dir.run_dir import FORMAT, comparable, lock_run_dir
from flax_xla_ops.training._trainer import hosts
from flax_xla_ops.training._trainer.optimizer import adamw
from flax_xla_ops.training._trainer.placement import Feeder, batch_ways
from flax_xla_ops.training._trainer.progress import Progress, say
from flax_xla_ops.training._trainer.signals import deferred_signals, exit_for
from flax_xla_ops.training._trainer.trainer import Trainer
from flax_xla_ops.training.data import Dataset
from flax_xla_ops.training.data._split import fingerprint_of
from flax_xla_ops.training.options import Options
from flax_xla_ops.training.scoring import check_fits, evaluate


def train(
    model: nnx.Module,
    dataset: Dataset,
    out: str | PathLike[str],
    options: Options | None = None,
    *,
    mesh: Mesh | None = None,
    optimizer: optax.GradientTransformation | None = None,
    about: Mapping[str, Any] | None = None,
    files: Mapping[str, Path] | None = None,
) -> list[Record]:
    """Trains any NNX model in place, by cross-entropy. The same call again resumes.

    Ctrl-C and SIGTERM save first. With several processes, each makes this call, and ``out`` is a
    folder that they share.

    Args:
        model: Maps images scaled to [-1, 1], or tokens, to logits.
        dataset: What to train and test on.
        out: The run's folder.
        options: The schedule and the batch size.
        mesh: Auto axes. ``data`` and ``fsdp`` split the batch, and ``models.param_specs`` lays out
            the parameters. The default is the mesh in force, or else ``data`` over every device.
        optimizer: Takes the place of the AdamW that ``options`` describe.
        about: JSON that is kept in ``run.json``. A run resumes only if it is the same, so put the
            settings of your model and optimiser here.
        files: Copied into ``out``, by their new names.

    Returns:
        What ``metrics.jsonl`` holds: one record for each step.

    Raises:
        ValueError: If ``out`` holds a run with other settings or data.
        OSError: If another run is using ``out``, or the disk is full.
        FloatingPointError: If the loss stops being finite.
    """
    options, folder, first = options or Options(), Path(out), jax.process_index() == 0
    with jax.set_mesh(mesh := mesh or _default_mesh()), ExitStack() as stack:
        _check_mesh(mesh, options)
        shapes = [(name, jax.numpy.shape(x)) for name, x in by_name(nnx.state(model)).items()]
        settings = {
            "format": FORMAT,
            "options": asdict(options),
            "about": dict(about or {}),
            "data_fingerprint": dataset.fingerprint,
            "shapes_fingerprint": fingerprint_of(sorted(shapes)),
        }
        hosts.check_alike(
            fingerprint_of(comparable(settings), options.checkpoint_every, mesh.shape)
        )
        hosts.on_first(lambda: stack.enter_context(lock_run_dir(folder, settings, files or {})))
        saved = stack.enter_context(closing(Checkpoints(folder, writing=True)))
        check_fits(model, dataset, options.batch_size // options.accumulate)
        learner = Trainer(model, optimizer or adamw(options), options.accumulate)
        if saved.step:
            learner.state = saved.restore(learner.state)
        metrics = Metrics(folder, saved.step, writes=first)
        if saved.step < options.steps:
            verb = f"Resuming after step {saved.step}" if saved.step else "Compiling"
            say(f"{verb} on the mesh {format_mesh(mesh.shape)}.")
            _run(learner, dataset, options, saved, metrics, settings)
        else:
            say(f"The run in {folder} has already finished.")
        nnx.update(model, learner.state.params, learner.state.rest)
        if first and metrics.records:
            plot_curves(metrics.records, folder)
    return metrics.records


def _run(
    learner: Trainer,
    dataset: Dataset,
    options: Options,
    saved: Checkpoints,
    metrics: Metrics,
    settings: dict[str, Any],
) -> None:
    feed, start = Feeder(options.batch_size), saved.step
    order: dict[str, Any] = {"seed": options.seed, "start": start, "augment": options.augment}
    with (
        closing(dataset.train.batches(feed.size, rows=feed.rows, **order)) as batches,
        closing(Progress(options)) as progress,
        deferred_signals() as signalled,
    ):
        batch = feed(next(batches))
        for step in range(start + 1, options.steps + 1):
            pending = learner.step(*batch)
            if step < options.steps:  # while the devices work
                batch = feed(progress.next_of(batches))
            record = {"step": step} | {name: pending[name].item() for name in sorted(pending)[::-1]}
            if options.tests_at(step):
                tested = evaluate(learner.model, dataset.test, feed.size // options.accumulate)
                record |= {f"test_{name}": value for name, value in tested.items()}

            stop = signalled()
            saving = bool(stop) or step % options.checkpoint_every == 0 or step == options.steps
            if not all(map(math.isfinite, record.values())) or (saving and not learner.is_finite()):
                raise _diverged(record, saved.step)
            metrics.add(record, durably=saving)
            progress.show(record)
            if saving:
                saved.save(step, learner.state, settings)
            if stop:
                progress.close()
                say(f"Saved step {step}. Run the same again to resume.")
                raise exit_for(stop)


def _diverged(record: Record, kept: int) -> FloatingPointError:
    wrong = [f"The {name} is {value}" for name, value in record.items() if not math.isfinite(value)]
    left = f"The checkpoint of step {kept} is intact. " if kept else ""
    return FloatingPointError(
        f"{(wrong or ['A parameter is not finite'])[0]} at step {record['step']}. {left}"
        "Lower the learning rate, and train in a new folder."
    )


def _default_mesh() -> Mesh:
    current = jax.sharding.get_mesh()
    return spmd.make_mesh(data=-1) if current.empty else current


def _check_mesh(mesh: Mesh, options: Options) -> None:
    if mesh.explicit_axes:
        raise ValueError(
            f"The mesh axes {mesh.explicit_axes} are Explicit. Use spmd.make_mesh's Auto ones."
        )
    if options.batch_size % (parts := batch_ways() * options.accumulate):
        turns = f" in {options.accumulate} turns" if options.accumulate > 1 else ""
        raise ValueError(
            f"batch_size is {options.batch_size}, which the mesh {format_mesh(mesh.shape)} cannot "
            f"split evenly{turns}. Pass a multiple of {parts}."
        )

"""The training loop, which the command line also runs."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh

from flax_xla_ops.spmd._mesh import format_mesh
from flax_xla_ops.training._run_dir.checkpoints import Checkpoints
from flax_xla_ops.training._run_dir.leaf_names import flatten_with_names
from flax_xla_ops.training._run_dir.lock import lock_run_dir
from flax_xla_ops.training._run_dir.metrics import MetricsLog, Record, plot_curves
from flax_xla_ops.training._run_dir.settings import FORMAT, Settings, fixed_settings
from flax_xla_ops.training._trainer import multihost
from flax_xla_ops.training._trainer.loss import check_logits_shape
from flax_xla_ops.training._trainer.optimizer import make_adamw
from flax_xla_ops.training._trainer.progress import ProgressBar, print_status
from flax_xla_ops.training._trainer.sharding import BatchSharder, check_mesh, default_mesh
from flax_xla_ops.training._trainer.signals import defer_signals, exception_for_signal
from flax_xla_ops.training._trainer.trainer import Trainer
from flax_xla_ops.training.data import Dataset
from flax_xla_ops.training.data._fingerprint import fingerprint_of
from flax_xla_ops.training.options import Options
from flax_xla_ops.training.scoring import evaluate

__all__ = ["train"]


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
    """Trains any NNX model in place, with the cross-entropy loss.

    Repeating the call resumes from the latest checkpoint. Ctrl-C and SIGTERM save a checkpoint
    before they stop the run. With several processes, each makes this call, and ``out`` is a folder
    that they share.

    Args:
        model: Maps images scaled to [-1, 1], or tokens, to logits.
        dataset: The training and test examples.
        out: The run's folder.
        options: The number of steps, batch size and schedule. The default is ``Options()``.
        mesh: A mesh of Auto axes. ``data`` and ``fsdp`` split the batch, and ``models.param_specs``
            shards the parameters. The default is the current mesh, or else ``data`` over every
            device.
        optimizer: Replaces the AdamW that ``options`` describe.
        about: JSON that is stored in ``run.json``. A run resumes only if it is unchanged, so put
            the settings of your model and optimiser here.
        files: Files to copy into ``out``, keyed by their names there.

    Returns:
        The contents of ``metrics.jsonl``: a dictionary of metrics for each step.

    Raises:
        ValueError: If ``out`` holds a run with other settings or data.
        OSError: If another run is using ``out``, or the disk is full.
        FloatingPointError: If the loss or a parameter stops being finite.

    Examples:
        >>> import tempfile
        >>> from flax_xla_ops.training import Options, train
        >>> from flax_xla_ops.training.data import fashion_mnist_sample
        >>> linear = nnx.Linear(784, 10, rngs=nnx.Rngs(0))
        >>> model = nnx.Sequential(lambda x: x.reshape(len(x), -1), linear)
        >>> options = Options(steps=10, learning_rate=0.003, evaluations=1)
        >>> with tempfile.TemporaryDirectory() as out:
        ...     history = train(model, fashion_mnist_sample(), out, options)
        >>> list(history[-1])
        ['step', 'loss', 'accuracy', 'test_accuracy', 'test_loss']
        >>> history[-1]["loss"] < history[0]["loss"]
        True
    """
    options, mesh, folder = options or Options(), mesh or default_mesh(), Path(out)
    is_process_zero = jax.process_index() == 0
    with jax.set_mesh(mesh), ExitStack() as stack:
        check_mesh(mesh, options)
        settings = _make_settings(model, dataset, options, about or {})
        multihost.check_processes_agree(
            fingerprint_of(fixed_settings(settings), options.checkpoint_every, mesh.shape)
        )
        multihost.run_on_process_zero(
            lambda: stack.enter_context(lock_run_dir(folder, settings, files or {}))
        )
        checkpoints = stack.enter_context(closing(Checkpoints(folder, writable=True)))
        check_logits_shape(model, dataset, options.batch_size // options.accumulate)

        trainer = Trainer(model, optimizer or make_adamw(options), options.accumulate)
        if start := checkpoints.latest_step:
            trainer.state = checkpoints.restore(trainer.state)
        log = MetricsLog(folder, start, writable=is_process_zero)
        if start < options.steps:
            action = f"Resuming after step {start}" if start else "Compiling"
            print_status(f"{action} on the mesh {format_mesh(mesh.shape)}.")
            _run_steps(trainer, dataset, options, checkpoints, log, settings)
        else:
            print_status(f"The run in {folder} has already finished.")

        nnx.update(model, trainer.state.params, trainer.state.rest)
        if is_process_zero and log.records:
            plot_curves(log.records, folder)
    return log.records


def _make_settings(
    model: nnx.Module, dataset: Dataset, options: Options, about: Mapping[str, Any]
) -> Settings:
    shapes = [(name, jnp.shape(x)) for name, x in flatten_with_names(nnx.state(model)).items()]
    return {
        "format": FORMAT,
        "options": asdict(options),
        "about": dict(about),
        "data_fingerprint": dataset.fingerprint,
        "shapes_fingerprint": fingerprint_of(sorted(shapes)),
    }


def _run_steps(
    trainer: Trainer,
    dataset: Dataset,
    options: Options,
    checkpoints: Checkpoints,
    log: MetricsLog,
    settings: Settings,
) -> None:
    """Trains from the latest checkpoint until the last step, or until a signal arrives."""
    shard_batch, start = BatchSharder(options.batch_size), checkpoints.latest_step
    batches = dataset.train.batches(
        options.batch_size,
        seed=options.seed,
        start=start,
        rows=shard_batch.local_rows,
        augment=options.augment,
    )
    with (
        closing(batches),
        closing(ProgressBar(options)) as progress,
        defer_signals() as poll_signal,
    ):
        batch = shard_batch(next(batches))
        for step in range(start + 1, options.steps + 1):
            metrics = trainer.step(*batch)
            if step < options.steps:  # Loads the next batch while the devices work.
                batch = shard_batch(progress.timed_next(batches))
            names = sorted(metrics, reverse=True)  # The loss, then the accuracy.
            record = {"step": step} | {name: metrics[name].item() for name in names}
            if options.tests_at(step):
                microbatch_size = options.batch_size // options.accumulate
                scores = evaluate(trainer.model, dataset.test, microbatch_size)
                record |= {f"test_{name}": value for name, value in scores.items()}

            signum = poll_signal()
            is_saving = signum != 0 or step % options.checkpoint_every == 0 or step == options.steps
            is_finite = all(map(math.isfinite, record.values()))
            if not is_finite or (is_saving and not trainer.has_finite_params()):
                raise _divergence_error(record, checkpoints.latest_step)
            log.append(record, fsync=is_saving)
            progress.update(record)
            if is_saving:
                checkpoints.save(step, trainer.state, settings)
            if signum:
                progress.close()
                print_status(f"Saved step {step}. Run the same again to resume.")
                raise exception_for_signal(signum)


def _divergence_error(record: Record, saved_step: int) -> FloatingPointError:
    causes = (f"The {name} is {x}" for name, x in record.items() if not math.isfinite(x))
    cause = next(causes, "A parameter is not finite")
    intact = f"The checkpoint of step {saved_step} is intact. " if saved_step else ""
    return FloatingPointError(
        f"{cause} at step {record['step']}. {intact}"
        "Lower the learning rate, and train in a new folder."
    )

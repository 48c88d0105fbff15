"""``train`` from Python: its numbers, its checkpoints and its folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from flax_xla_ops import nnx, spmd
from flax_xla_ops.training._run_dir.run_dir import lock_run_dir
from flax_xla_ops.training._trainer import optimizer as optimizers
from flax_xla_ops.training.data import Dataset, Examples
from flax_xla_ops.training.options import Options
from flax_xla_ops.training.scoring import evaluate
from flax_xla_ops.training.trained import restore
from tests.helpers import assert_close
from tests.training.runs import DATA, LONG, SHORT, Tiny, contents, lines, run

pytestmark = pytest.mark.optimised

ROOT = Path(__file__).parents[2]


def losses(history):
    return np.array([record["loss"] for record in history])


def weights(model):
    return jax.device_get(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out, model = tmp_path_factory.mktemp("unbroken"), Tiny()
    return out, model, run(out, model)


class Interrupting(Examples):
    """Does something when a batch is drawn for the given step."""

    def __init__(self, step, action):
        super().__init__(DATA.train.images, DATA.train.labels)
        self.left, self.action = step, action

    def take(self, indices):
        self.left -= 1
        if self.left == 0:
            self.action()
        return super().take(indices)


def interrupted(step, action):
    return Dataset(Interrupting(step, action), DATA.test, DATA.classes)


def test_the_history_is_a_plain_optax_loops(unbroken):
    out, trained, history = unbroken
    model = Tiny()
    schedule = jax.numpy.array([0.01, *np.linspace(0.02, 0, 12)]).__getitem__
    matrices = jax.tree_util.Partial(jax.tree.map, lambda x: x.ndim > 1)
    adamw = optax.adamw(schedule, weight_decay=0.15, mask=matrices)
    optimizer = nnx.Optimizer(model, adamw, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, images, labels):
        def loss_of(model):
            logits = model(images / 127.5 - 1)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, grads = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, grads)
        return loss

    batches = DATA.train.batches(16, seed=0, augment=["flip"])
    want = [step(model, optimizer, *next(batches)) for _ in range(12)]
    np.testing.assert_allclose(losses(history), want, rtol=1e-5)
    assert_close(weights(trained), weights(model), 1e-4)
    assert lines(out) == history
    assert [record["step"] for record in history if "test_accuracy" in record] == [6, 12]
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "last"),
    [("cosine", (1 + np.cos(np.pi * 8 / 9)) / 2), ("linear", 1 / 9), ("constant", 1)],
)
def test_schedules(name, last):
    rate = optimizers.schedule(Options(steps=10, learning_rate=1.0, schedule=name))
    np.testing.assert_allclose([rate(0), rate(1), rate(9)], [0.5, 1, last], rtol=1e-5)


def test_accumulating_gives_the_whole_batchs_run(tmp_path):
    whole = run(tmp_path / "whole", Tiny(norm=False), optimizer=optax.sgd(0.1))
    how = {"mesh": {"data": 2}, "accumulate": 4, "optimizer": optax.sgd(0.1)}
    parts = run(tmp_path / "parts", Tiny(norm=False), **how)
    np.testing.assert_allclose(losses(parts), losses(whole), rtol=1e-5)


@pytest.mark.parametrize(("batch_size", "mesh"), [(5, None), (6, {"data": 4}), (64, {"fsdp": 2})])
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


@pytest.mark.parametrize(
    ("number", "raised", "mesh"),
    [
        (signal.SIGINT, KeyboardInterrupt, None),
        (signal.SIGTERM, SystemExit, {"fsdp": 2, "model": 2}),
    ],
)
def test_a_signal_saves_first_and_any_mesh_resumes(tmp_path, unbroken, number, raised, mesh):
    handler = signal.getsignal(number)
    with pytest.raises(raised):
        run(tmp_path, data=interrupted(8, lambda: os.kill(os.getpid(), number)), mesh=mesh)
    assert signal.getsignal(number) is handler
    assert restore(Tiny(), tmp_path) == len(lines(tmp_path)) == 7
    history = run(tmp_path, mesh=mesh and {"data": 4}, checkpoint_every=100)
    np.testing.assert_allclose(losses(history), losses(unbroken[2]), rtol=1e-4 if mesh else 0)


def test_a_finished_run_only_gives_its_weights(unbroken):
    out, trained, history = unbroken
    before, model = contents(out), Tiny()
    assert run(out, model) == history
    assert_close(weights(model), weights(trained), 0)
    assert contents(out) == before


def start(out, *arguments):
    command = [sys.executable, "-m", "tests.training.runs", out, *arguments]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)


def test_kills_and_a_full_disk_lose_nothing(tmp_path):
    out = tmp_path / "run"
    with start(out) as process:  # killed in the middle of a save
        while not any(out.glob("checkpoints/1?.*")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.001)
        process.kill()
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "lo')

    with start(out, "2500") as process:  # a limit on file sizes fails writes as a full disk does
        message = process.stderr.read()
    step = restore(Tiny(), out)
    assert f"File too large. The checkpoint of step {step} is intact" in message
    assert step >= 8

    assert (
        run(out, **LONG)
        == lines(out)
        == run(tmp_path / "unbroken", **LONG | {"checkpoint_every": 40})
    )
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["38", "40"]


@pytest.mark.parametrize(
    ("step", "cause"), [(7, "The loss is nan at step 8"), (10, "is not finite at step 10")]
)
def test_divergence_leaves_the_last_good_checkpoint(tmp_path, step, cause):
    rate = optax.join_schedules([lambda _: 0.1, lambda _: np.nan], [step - 1])
    with pytest.raises(FloatingPointError, match=f"{cause}. The checkpoint of step 5 is intact"):
        run(tmp_path, optimizer=optax.sgd(rate))
    assert restore(model := Tiny(), tmp_path) == 5
    assert np.isfinite(model.first[...]).all()
    assert np.isfinite(losses(lines(tmp_path))).all()


OTHER_DATA = Dataset(DATA.test, DATA.test, DATA.classes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"steps": 13, "seed": 1}, r"seed 0 \(now 1\), steps 12 \(now 13\)"),
        (lambda: {"data": OTHER_DATA}, "data_fingerprint"),
        (lambda: {"model": Tiny(width=4)}, "shapes_fingerprint"),
        (lambda: {"optimizer": optax.sgd(0.1, momentum=0.9)}, "optimizer.0.trace"),
    ],
)
def test_another_run_is_refused(unbroken, change, message):
    before = contents(unbroken[0])
    with pytest.raises(ValueError, match=message):
        run(unbroken[0], **change())
    assert contents(unbroken[0]) == before


def test_a_second_run_at_once_is_refused(tmp_path):
    with lock_run_dir(tmp_path, {}, {}), pytest.raises(OSError, match="Another run is training"):
        run(tmp_path)


def test_files_of_another_program_are_left_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("theirs")
    with pytest.raises(FileExistsError, match="not from a run of ours"):
        run(tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "theirs"


def test_a_damaged_line_is_named(tmp_path, unbroken):
    out = shutil.copytree(unbroken[0], tmp_path / "run")
    (out / "metrics.jsonl").write_text("step,loss\n")
    with pytest.raises(ValueError, match="jsonl has a damaged line, b'step,loss"):
        run(out)


def test_a_later_format_is_refused(tmp_path, unbroken):
    settings = json.loads((unbroken[0] / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(settings | {"format": 2}))
    with pytest.raises(ValueError, match="has format 2"):
        run(tmp_path)


def test_a_damaged_checkpoint_is_named(tmp_path, unbroken):
    out = shutil.copytree(unbroken[0], tmp_path / "run")
    shutil.rmtree(out / "checkpoints/12/state/ocdbt.process_0")
    with pytest.raises(ValueError, match="12 is damaged"):
        run(out)
    (out / "checkpoints/12").rename(tmp_path / "away")
    assert run(out) == unbroken[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 6, "mesh": {"data": 4}}, "mesh data=4 cannot split evenly"),
        ({"accumulate": 3}, "does not divide the batch_size"),
        ({"steps": 0}, "steps is 0"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"schedule": "step"}, "schedule is 'step'"),
        ({"augment": "rotate"}, "augment is"),
        ({"classes": 9}, r"returns \(16, 9\). This data needs \(16, 10\)"),
    ],
)
def test_a_mistake_leaves_no_folder(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        run(tmp_path / "run", Tiny(classes=options.pop("classes", 10)), **SHORT | options)
    assert not any(tmp_path.iterdir())

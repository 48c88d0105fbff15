"""Checkpoints survive kills, full disks and damage."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from flax_xla_ops.training.trained import restore
from tests.training.runs import LONG, Tiny, read_metrics, run

pytestmark = pytest.mark.optimised

ROOT = Path(__file__).parents[3]


def start_process(out, *arguments):
    command = [sys.executable, "-m", "tests.training.runs", out, *arguments]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_kills_and_a_full_disk_lose_nothing(tmp_path):
    out = tmp_path / "run"
    with start_process(out) as process:  # Killed in the middle of a save.
        while not any(out.glob("checkpoints/1?.*")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.001)
        process.kill()
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "lo')

    with start_process(out, "2500") as process:  # A file size limit acts as a full disk.
        message = process.stderr.read()
    step = restore(Tiny(), out)
    assert f"File too large. The checkpoint of step {step} is intact" in message
    assert step >= 8

    assert (
        run(out, **LONG)
        == read_metrics(out)
        == run(tmp_path / "baseline", **LONG | {"checkpoint_every": 40})
    )
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["38", "40"]


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named(tmp_path, baseline):
    out = shutil.copytree(baseline.out, tmp_path / "run")
    shutil.rmtree(out / "checkpoints/12/state/ocdbt.process_0")
    with pytest.raises(ValueError, match="12 is damaged"):
        run(out)
    (out / "checkpoints/12").rename(tmp_path / "away")
    assert run(out) == baseline.history

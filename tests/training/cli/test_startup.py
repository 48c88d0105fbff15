"""The command in two processes, joined on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training.cli.helpers import MOBILENET
from tests.training.runs import read_metrics


def start_two_processes(text, *extra_arguments):
    """Starts the command twice, and returns a function that waits for the statuses and stderr."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        text += f" --devices 2 --processes 2 --coordinator 127.0.0.1:{free.getsockname()[1]}"
    program = [sys.executable, "-c", "from flax_xla_ops.training._cli.main import main; main()"]
    variables = {
        "JAX_COMPILATION_CACHE_DIR": "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    popen_options = {"env": os.environ | variables, "stderr": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([*program, *f"{text} {extra} --process-id {i}".split()], **popen_options)
        for i, extra in enumerate(extra_arguments)
    ]

    def wait():
        try:
            messages = [worker.communicate(timeout=300)[1] for worker in workers]
            return [worker.returncode for worker in workers], messages
        finally:
            for worker in workers:
                worker.kill()

    return wait


@pytest.mark.slow
def test_two_processes_match_one(command):
    train = f"train {MOBILENET} --steps 6 --checkpoint-every 3 --augment shift --image-size 8"
    wait = start_two_processes(f"{train} --mesh fsdp=4 --out two", "", "")
    command(train, "--out", "one")
    statuses, messages = wait()
    assert statuses == [0, 0], messages
    want = read_metrics(Path("one"))
    assert read_metrics(Path("two")) == [pytest.approx(record, rel=1e-4) for record in want]
    scores = json.loads(command("evaluate two --batch-size 8"))
    assert scores["test_loss"] == pytest.approx(want[-1]["test_loss"], rel=1e-4)
    assert not any(Path("cache").glob("*"))  # The next run would hang on a cache hit.

    statuses, messages = start_two_processes(f"{train} --out other", "", "--learning-rate 0.3")()
    assert statuses == [1, 1]
    assert all("Process 1 has other options" in message for message in messages)

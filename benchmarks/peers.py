"""Starts PyTorch and ONNX Runtime in processes of their own, and asks them to take turns."""

import os
import pickle
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.cases import PeerWorkload

# Large buffers come from one heap that never shrinks, so a step pays for no page faults.
_KEEP_FREED_MEMORY = (
    f"glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 62}"
)


class Peer:
    """One library's process, which starts on first use and runs ``benchmarks.peer_server``."""

    def __init__(self, name: str, python: str) -> None:
        self.name, self._python = name, python
        self._process: subprocess.Popen[bytes] | None = None

    def supports(self, workload: PeerWorkload) -> bool:
        if self.name == "onnxruntime":  # it has no bfloat16 convolution for the CPU
            return workload.mode == "inference" and workload.dtype == "float32"
        return True

    def prepare(self, workload: PeerWorkload) -> None:
        """Replaces what ``time_calls`` runs."""
        self._request(workload)

    def time_calls(self, seconds: float) -> list[float]:
        """Takes a ``Turn``. The peer reads the clock itself, so the pipe's delay is left out."""
        return self._request(seconds)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()

    def _start(self) -> subprocess.Popen[bytes]:
        tunables = filter(None, [_KEEP_FREED_MEMORY, os.environ.get("GLIBC_TUNABLES")])
        return subprocess.Popen(
            [self._python, "-m", "benchmarks.peer_server", self.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parent.parent,
            env=os.environ | {"GLIBC_TUNABLES": ":".join(tunables)},
        )

    def _request(self, message: PeerWorkload | float) -> Any:
        process = self._process = self._process or self._start()
        with suppress(BrokenPipeError, EOFError):
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        raise SystemExit(
            f"The {self.name} process ended with status {process.wait()}. If {self._python} lacks "
            "the `benchmark` extra, pass a --peer-python that has it, or --against stock."
        )

"""A peer's process: prepares and times the workloads that ``benchmarks.peers`` sends it.

It may run on another Python, so nothing that it imports may need JAX, Flax or this library.
"""

import os
import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import pytorch_runner
from benchmarks.cases import PeerWorkload
from benchmarks.timing import time_calls


def load_runner(name: str) -> Callable[[PeerWorkload], Callable[[], Any]]:
    if name == "onnxruntime":
        from benchmarks import onnx_runner  # the other peers do without its packages

        return onnx_runner.prepare
    return partial(pytorch_runner.prepare, compiled=name == "compiled")


def main() -> None:
    # Whatever a library prints must stay out of the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    prepare = load_runner(sys.argv[1])
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        if isinstance(request, PeerWorkload):
            run, request = prepare(request), 0
        pickle.dump(time_calls(run, request), replies)
        replies.flush()


if __name__ == "__main__":
    main()

"""Times ``flax-xla-ops train`` from start to exit, on stock layers and ours, with cold caches."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from flax_xla_ops.models import MODELS


def train(model: str, layers: str, steps: int) -> tuple[float, int]:
    """The seconds that it takes, and the examples a second that it reports."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(sys.executable).with_name("flax-xla-ops")
        options = f"--model {model} --layers {layers} --steps {steps} --evaluations 1".split()
        start = time.perf_counter()
        done = subprocess.run(
            [program, "train", *options, "--out", Path(folder, "run")],
            env=os.environ | {"XDG_CACHE_HOME": folder},
            capture_output=True,
            text=True,
            check=True,
        )
        seconds = time.perf_counter() - start
    return seconds, int(re.findall(r"([\d,]+) examples/s", done.stderr)[-1].replace(",", ""))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.command_line", description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    print("| model | whole command, s | examples a second | speed-up once compiled |")
    print("| --- | ---: | ---: | ---: |")
    for model in options.models:
        stock, ours = (train(model, layers, options.steps) for layers in ("stock", "xla"))
        pairs = f"{stock[0]:.0f} / {ours[0]:.0f} | {stock[1]} / {ours[1]}"
        print(f"| {model} | {pairs} | {ours[1] / stock[1]:.2f}x |", flush=True)


if __name__ == "__main__":
    main()

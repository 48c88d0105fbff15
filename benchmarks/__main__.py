"""Prints how much faster than stock each training step, layer and op runs."""

import argparse
import os
import platform
from functools import partial

import flax
import jax

from benchmarks import functions, layers, sharding, steps
from benchmarks.timing import compare
from flax_xla_ops import spmd

SUITES = {
    "steps": steps.workloads,
    "layers": partial(layers.workloads, backward=True),
    "forward": partial(layers.workloads, backward=False),
    "ops": functions.workloads,
    "sharding": sharding.workloads,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--seed", type=int, default=0, help="draws every size")
    parser.add_argument("--seconds", type=float, default=2.0, help="timing for each case")
    parser.add_argument(
        "--devices", type=int, choices=(1, 2, 4), default=1, help="CPU devices that share the batch"
    )
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.devices)
    if options.devices > 1:
        jax.set_mesh(spmd.make_mesh(data=options.devices))

    print(
        f"JAX {jax.__version__}, Flax {flax.__version__}, {options.devices} x "
        f"{jax.default_backend()} on {os.cpu_count()} {platform.machine()} cores, "
        f"seed {options.seed}. Pairs are stock / ours."
    )
    for suite in options.suite:
        print(f"\n| {suite} | ms | speed-up | compile, s | temporaries, MB |")
        print("| --- | ---: | ---: | ---: | ---: |")
        for name, workload in SUITES[suite](options.seed):
            if options.only not in name:
                continue
            stock, ours = compare(workload, options.seconds)
            print(
                f"| {name} | {stock.seconds * 1e3:.2f} / {ours.seconds * 1e3:.2f} "
                f"| {stock.seconds / ours.seconds:.2f}x "
                f"| {stock.compile_seconds:.2f} / {ours.compile_seconds:.2f} "
                f"| {stock.temporary_bytes >> 20} / {ours.temporary_bytes >> 20} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

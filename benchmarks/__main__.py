"""Prints how much faster than stock and PyTorch each step, layer and op runs, the worst first."""

import argparse
import sys
from functools import partial
from importlib import import_module

import flax.nnx
import jax

import flax_xla_ops.nnx
from benchmarks import functions, interfaces, layers, machine, sharding, steps, transformers
from benchmarks.timing import Case, Setting, medians, prepared
from flax_xla_ops import keep_freed_memory, spmd

SUITES = {
    "steps": partial(steps.cases, training=True),
    "inference": partial(steps.cases, training=False),
    "transformers": transformers.cases,
    "layers": partial(layers.cases, backward=True),
    "forward": partial(layers.cases, backward=False),
    "interfaces": interfaces.cases,
    "ops": lambda setting: (Case(*pair) for pair in functions.workloads(setting.seed)),
    "sharding": lambda setting: (Case(*pair) for pair in sharding.workloads(setting.seed)),
}


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = options.add_argument
    add("--suite", nargs="+", choices=SUITES, default=["steps"])
    add("--only", nargs="+", default=[""], help="run the cases whose name contains any of these")
    add("--seed", type=int, default=0, help="draws every size")
    add("--seconds", type=float, default=2.0, help="timing for each case")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="of steps and layers")
    add("--batch-size", type=int, help="of steps and layers, in place of the one that is drawn")
    add("--devices", type=int, choices=(1, 2, 4), default=1, help="CPU devices that share a batch")
    add("--eager", action="store_true", help="leave jit out")
    add("--keep-memory", action="store_true", help="call keep_freed_memory, for every contender")
    add("--pytorch", nargs="+", choices=("eager", "compile"), default=[], help="the faster counts")
    return options


def measure(case: Case, options: argparse.Namespace) -> tuple[float, str]:
    """Our speed against the faster peer's, and a row of the table."""
    libraries = flax.nnx, flax_xla_ops.nnx
    stock, ours = (prepared(case.workload, nn, eager=options.eager) for nn in libraries)
    runs = [stock.run, ours.run]
    for mode in options.pytorch if case.pytorch else ():
        pytorch = import_module("benchmarks.pytorch")
        runs.append(
            case.pytorch(pytorch, pytorch.torch.compile if mode == "compile" else lambda f: f)
        )
    theirs, own, *peers = (1e3 * seconds for seconds in medians(runs, options.seconds))
    cells = [case.name, f"{own:.2f}", f"{theirs / own:.2f}x"]
    for index in range(len(options.pytorch)):
        cells.append(f"{peers[index] / own:.2f}x" if peers else "")
    cells.append(f"{stock.compile_seconds:.1f} / {ours.compile_seconds:.1f}")
    cells.append(f"{stock.temporary_bytes >> 20} / {ours.temporary_bytes >> 20}")
    return min([theirs, *peers]) / own, f"| {' | '.join(cells)} |"


def main() -> None:
    options = parser().parse_args()
    if options.keep_memory:
        keep_freed_memory()
    jax.config.update("jax_num_cpu_devices", options.devices)
    print(f"{machine.describe()}\nSeed {options.seed}, {options.dtype}. Pairs are stock / ours.")
    if options.devices > 1:
        jax.set_mesh(spmd.make_mesh(data=options.devices))

    peers = [f"against PyTorch, {mode}" for mode in options.pytorch]
    columns = ["ours, ms", "against stock", *peers, "compile, s", "temporaries, MB"]
    for suite in options.suite:
        rows = []
        for case in SUITES[suite](Setting(options.seed, options.dtype, options.batch_size)):
            if any(word in case.name for word in options.only):
                rows.append(measure(case, options))
                print(rows[-1][1], file=sys.stderr)
        print(f"\n| {suite} | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
        print("\n".join(row for _, row in sorted(rows)), flush=True)


if __name__ == "__main__":
    main()

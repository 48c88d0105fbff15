"""Prints how much faster than stock and PyTorch each step, layer and op runs, the worst first."""

import argparse
import math
import sys
from functools import partial
from importlib import import_module

import flax.nnx
import jax

import flax_xla_ops.nnx
from benchmarks import functions, interfaces, layers, machine, sharding, steps, transformers
from benchmarks.timing import Case, Contender, Setting, compile_workload, measure_medians
from flax_xla_ops import keep_freed_memory, spmd

SUITES = {
    "steps": partial(steps.make_cases, training=True),
    "inference": partial(steps.make_cases, training=False),
    "transformers": transformers.make_cases,
    "layers": partial(layers.make_cases, backward=True),
    "forward": partial(layers.make_cases, backward=False),
    "interfaces": interfaces.make_cases,
    "ops": lambda setting: (Case(*pair) for pair in functions.make_workloads(setting.seed)),
    "sharding": lambda setting: (Case(*pair) for pair in sharding.make_workloads(setting.seed)),
}
PEERS = {"stock": "stock", "pytorch": "eager PyTorch", "compiled": "torch.compile"}


def make_parser() -> argparse.ArgumentParser:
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
    add("--against", nargs="+", choices=PEERS, default=["stock"], help="the fastest counts")
    return options


def make_contender(peer: str, case: Case, eager: bool) -> Contender | None:
    if peer == "stock":
        return compile_workload(case.workload, flax.nnx, eager=eager)
    if case.pytorch is None:
        return None
    pytorch = import_module("benchmarks.pytorch")
    wrap = pytorch.torch.compile if peer == "compiled" else lambda f: f
    return Contender(case.pytorch(pytorch, wrap))


def measure(case: Case, options: argparse.Namespace) -> tuple[float, str]:
    """Our speed against the fastest peer's, and a row of the table."""
    found = {peer: make_contender(peer, case, options.eager) for peer in options.against}
    found["ours"] = compile_workload(case.workload, flax_xla_ops.nnx, eager=options.eager)
    contenders = {name: each for name, each in found.items() if each}
    seconds = measure_medians([each.run for each in contenders.values()], options.seconds)
    ratios = {
        name: time / seconds[-1] for name, time in zip(contenders, seconds[:-1], strict=False)
    }
    in_jax = [contenders[name] for name in ("stock", "ours") if name in contenders]
    cells = [
        case.name,
        f"{1e3 * seconds[-1]:.2f}",
        *(f"{ratios[peer]:.2f}x" if peer in ratios else "" for peer in options.against),
        " / ".join(f"{each.compile_seconds:.1f}" for each in in_jax),
        " / ".join(str(each.temporary_bytes >> 20) for each in in_jax),
    ]
    return min(ratios.values(), default=math.inf), f"| {' | '.join(cells)} |"


def main() -> None:
    options = make_parser().parse_args()
    if options.keep_memory:
        keep_freed_memory()
    jax.config.update("jax_num_cpu_devices", options.devices)
    print(f"{machine.describe()}\nSeed {options.seed}, {options.dtype}. Pairs are stock / ours.")
    if options.devices > 1:
        jax.set_mesh(spmd.make_mesh(data=options.devices))

    peers = [f"against {PEERS[peer]}" for peer in options.against]
    columns = ["ours, ms", *peers, "compile, s", "temporaries, MB"]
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

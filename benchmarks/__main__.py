"""Prints how much faster than its peers each step, layer and op runs, the worst first."""

import argparse
import math
import os
import shutil
import sys
from contextlib import ExitStack, closing
from functools import partial

import flax.nnx
import jax

import flax_xla_ops.nnx
from benchmarks import functions, interfaces, layers, sharding, steps, transformers
from benchmarks.cases import Case, Setting
from benchmarks.jax_runner import compile_workload
from benchmarks.machine import Machine
from benchmarks.peers import Peer
from benchmarks.timing import take_turns, time_calls
from benchmarks.work import count_work
from flax_xla_ops import spmd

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
SUITES_WITH_LIMIT = ("steps", "inference", "layers", "forward")
PEERS = {
    "stock": "stock",
    "pytorch": "PyTorch",
    "compiled": "torch.compile",
    "onnxruntime": "ONNX Runtime",
}
Row = dict[str, str]
"""Cells by their column's heading."""


def parse_positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, but got {text!r}")
    return int(text)


def find_program(name: str) -> str:
    if path := shutil.which(name):
        return os.path.abspath(path)  # following a symlink would leave its virtual environment
    raise argparse.ArgumentTypeError(f"{name!r} is not a program")


def make_parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = options.add_argument
    add("--suite", nargs="+", choices=SUITES, default=["steps"])
    add("--only", nargs="+", default=[""], help="run the cases whose name contains any of these")
    add("--seed", type=int, default=0, help="draws every size")
    add("--seconds", type=float, default=2.0, help="timing for each case")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="of steps and layers")
    add("--batch-size", type=parse_positive, help="of steps and layers, in place of the drawn one")
    add("--image-size", type=parse_positive, help="of steps and inference, likewise")
    add(
        "--scale",
        type=parse_positive,
        default=1,
        help="multiplies the batch of networks, layers, interfaces and attention",
    )
    add("--devices", type=int, choices=(1, 2, 4), default=1, help="CPU devices that share a batch")
    add("--eager", action="store_true", help="leave jit out")
    add(
        "--against",
        nargs="+",
        choices=PEERS,
        default=["stock", "pytorch", "onnxruntime"],
        help="only these run, and the fastest orders the rows; by default, all but compiled",
    )
    add(
        "--peer-python",
        type=find_program,
        default=sys.executable,
        metavar="PATH",
        help="the Python that has PyTorch and ONNX Runtime; by default, this one",
    )
    return options


def measure(
    case: Case, options: argparse.Namespace, peers: list[Peer], machine: Machine | None
) -> tuple[float, Row]:
    """Our speed against the fastest peer's, and a row of the table."""
    libraries = {"stock": flax.nnx} if "stock" in options.against else {}
    in_jax = {
        name: compile_workload(case.workload, library, eager=options.eager)
        for name, library in (libraries | {"ours": flax_xla_ops.nnx}).items()
    }
    turns = {name: partial(time_calls, each.run) for name, each in in_jax.items()}
    for peer in peers:
        if case.peer_workload and peer.supports(case.peer_workload):
            peer.prepare(case.peer_workload)
            turns[peer.name] = peer.time_calls
    seconds = dict(zip(turns, take_turns(list(turns.values()), options.seconds), strict=True))
    ours = seconds.pop("ours")

    row = {"ours, ms": f"{1e3 * ours:.2f}"}
    for name in options.against:
        row[f"against {PEERS[name]}"] = f"{seconds[name] / ours:.2f}x" if name in seconds else ""
    if machine:
        least = machine.compute_least_seconds(count_work(case.workload), options.dtype)
        row["share of limit"] = f"{least / ours:.0%}"
    row["first call, s"] = " / ".join(f"{each.first_call_seconds:.2f}" for each in in_jax.values())
    row["temporaries, MB"] = " / ".join(str(each.temporary_bytes >> 20) for each in in_jax.values())
    return min(seconds.values(), default=math.inf) / ours, row


def format_table(rows: list[Row]) -> str:
    """Leaves out the columns of peers that ran no row."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---", *["---:"] * (len(columns) - 1)]]
    lines += [[row[column] for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def run_suite(suite: str, options: argparse.Namespace, peers: list[Peer], machine: Machine) -> None:
    setting = Setting(
        options.seed, options.dtype, options.batch_size, options.image_size, options.scale
    )
    results = []
    for case in SUITES[suite](setting):
        if any(word in case.name for word in options.only):
            speed, row = measure(
                case, options, peers, machine if suite in SUITES_WITH_LIMIT else None
            )
            results.append((speed, {suite: case.name} | row))
            print(f"| {case.name} | {' | '.join(row.values())} |", file=sys.stderr)
    rows = [row for _, row in sorted(results, key=lambda result: result[0])]
    print(f"\n{format_table(rows)}" if rows else f"\nNo case of {suite} ran.", flush=True)


def main() -> None:
    options = make_parser().parse_args()
    jax.config.update("jax_num_cpu_devices", options.devices)
    machine = Machine.measure()
    pairs = " Pairs are stock / ours." if "stock" in options.against else ""
    print(f"{machine}\nSeed {options.seed}, {options.dtype}.{pairs}", flush=True)
    if options.devices > 1:
        jax.set_mesh(spmd.make_mesh(data=options.devices))

    with ExitStack() as stack:
        peers = [
            stack.enter_context(closing(Peer(name, options.peer_python)))
            for name in dict.fromkeys(options.against)
            if name != "stock"
        ]
        for suite in options.suite:
            run_suite(suite, options, peers, machine)


if __name__ == "__main__":
    main()

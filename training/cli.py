"""The ``flax-xla-ops`` command."""

import argparse
import math
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import jax
from jax.sharding import Mesh

from flax_xla_ops import keep_freed_memory, spmd
from flax_xla_ops.spmd.meshes import describe
from flax_xla_ops.training.options import Options

_MOST_CPU_DEVICES = 64


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"flax-xla-ops: error: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. Whatever the user can put right is reported on one line."""
    parsed = _parser().parse_args(arguments)
    try:
        _train(parsed)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"flax-xla-ops: error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="flax-xla-ops", description="Trains sample models on a device mesh.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="train a model and test it")
    add, defaults = train.add_argument, Options()

    def usually(meaning: str) -> str:
        return f"{meaning} (default: %(default)s)"

    add("--model", choices=["mobilenet"], default="mobilenet", help=usually("the network"))
    add(
        "--dataset",
        choices=["fashion-mnist-sample"],
        default="fashion-mnist-sample",
        help=usually("the images"),
    )
    add(
        "--mesh",
        type=_axis_sizes,
        default="data=-1",
        metavar="data=N,model=N",
        help=usually("data splits the batch, model the features; -1 is the rest of the devices"),
    )
    add(
        "--devices",
        type=_integer(1, _MOST_CPU_DEVICES),
        metavar="N",
        help="run on the CPU, split into N devices",
    )
    add("--steps", type=_integer(1), default=defaults.steps, metavar="N", help=usually("updates"))
    add(
        "--batch-size",
        type=_integer(1, 4096),
        default=defaults.batch_size,
        metavar="N",
        help=usually("examples in each step, over all devices"),
    )
    add(
        "--seed",
        type=_integer(0),
        default=defaults.seed,
        metavar="N",
        help=usually("draws the weights and the order of examples"),
    )
    add(
        "--layers",
        choices=["xla", "stock"],
        default="xla",
        help=usually("ours, or stock Flax's to compare"),
    )
    add("--out", type=Path, metavar="DIR", help="where results go (default: a new folder in runs/)")
    return parser


def _integer(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {least} to {most}")
        return int(text)

    return parse


def _axis_sizes(text: str) -> dict[str, int]:
    entries = [re.fullmatch(r"\s*(data|model)\s*=\s*(-1|[1-9]\d*)\s*", e) for e in text.split(",")]
    sizes = {entry[1]: int(entry[2]) for entry in entries if entry}
    if len(sizes) != len(entries):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a mesh. Give data, model or both a positive size or -1, "
            "once each, as in data=2,model=2"
        )
    return sizes


def _mesh(sizes: dict[str, int], cpu_devices: int | None) -> Mesh:
    if cpu_devices is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    needed, available = abs(math.prod(sizes.values())), jax.device_count()
    if needed > available or (cpu_devices and -1 not in sizes.values() and needed != available):
        raise ValueError(
            f"--mesh {describe(sizes)} needs {needed} devices, but the run has {available}. "
            f"Pass --devices {needed} (the most is {_MOST_CPU_DEVICES}), or change the mesh."
        )
    return spmd.make_mesh(**sizes)  # type: ignore[arg-type]


def _train(parsed: argparse.Namespace) -> None:
    keep_freed_memory()
    mesh = _mesh(parsed.mesh, parsed.devices)

    # Flax, Optax and Matplotlib take seconds to load, which --help should not wait for.
    import flax.nnx

    from flax_xla_ops import nnx
    from flax_xla_ops.models import MobileNet
    from flax_xla_ops.training.data import fashion_mnist_sample
    from flax_xla_ops.training.loop import train

    options = Options(steps=parsed.steps, batch_size=parsed.batch_size, seed=parsed.seed)
    out = parsed.out or Path(
        "runs", f"{parsed.model}-{parsed.layers}-{time.strftime('%Y%m%d-%H%M%S')}"
    )
    dataset = fashion_mnist_sample()
    layers = flax.nnx if parsed.layers == "stock" else nnx

    @jax.jit
    def build(key: jax.Array) -> MobileNet:
        channels = dataset.train.images.shape[-1]
        return MobileNet(channels, len(dataset.classes), layers=layers, rngs=nnx.Rngs(key))

    # One program on XLA's own generator compiles in a third of the default's time.
    model = build(jax.random.key(parsed.seed, impl="rbg"))
    last = train(model, dataset, out, options, mesh=mesh)[-1]
    print(f"Test accuracy {last['test_accuracy']:.1%}. Metrics and curves are in {out}")

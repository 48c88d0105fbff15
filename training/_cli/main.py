"""The ``flax-xla-ops`` command's arguments. JAX loads only once they have been read."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from flax_xla_ops.training.options import SCHEDULES, Options

_AXES = ("data", "fsdp", "model", "stage", "height")
_RUN = "a run's folder, or a pretrained model's name or folder"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"flax-xla-ops: error: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. Whatever the user can put right is reported on one line."""
    parsed = parser().parse_args(arguments)
    try:
        from flax_xla_ops.training._cli import startup

        mesh = startup.start(parsed)
        run(parsed, mesh)
    except (ValueError, OSError, FloatingPointError, ImportError) as error:
        print(f"flax-xla-ops: error: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
        # A clean exit would wait for the other processes, which are waiting for this one.
        (os._exit if parsed.coordinator else sys.exit)(1)
    except KeyboardInterrupt:
        sys.exit(130)


def run(parsed: argparse.Namespace, mesh: Any) -> None:
    import jax

    from flax_xla_ops.training._cli import commands

    with jax.set_mesh(mesh):
        getattr(commands, parsed.command)(parsed)


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="flax-xla-ops", description="Trains and runs models on a device mesh.")
    commands = top.add_subparsers(dest="command", required=True)
    for name, summary, add_arguments in [
        ("train", "train a model; the same command again resumes", _train),
        ("evaluate", "score a model on test data", _evaluate),
        ("predict", "classify or segment images", _predict),
        ("generate", "continue a text", _generate),
    ]:
        command = commands.add_parser(name, help=summary, description=summary)
        add_arguments(command)
        _devices(
            _group(command, "devices"), "data=-1" if name in ("train", "evaluate") else "data=1"
        )
    return top


Add = Callable[..., None]


def _group(command: argparse.ArgumentParser, title: str) -> Add:
    group = command.add_argument_group(title)

    def add(flag: str, meaning: str, default: Any = None, **options: Any) -> None:
        shown = meaning if default in (None, (), []) else f"{meaning} (default: %(default)s)"
        group.add_argument(flag, default=default, help=shown, **options)

    return add


def _train(command: argparse.ArgumentParser) -> None:
    add, usual = _group(command, "model"), Options()
    names = (
        "mobilenet, resnet, resnext, convnext, unet, gpt, or a pretrained model's name or folder"
    )
    add("--model", names, "mobilenet", metavar="NAME")
    setting = {"dest": "model_options", "action": "append", "type": _setting, "metavar": "KEY=JSON"}
    add("--set", "an argument of the model, as in width=128; repeat it for more", [], **setting)
    add("--dtype", "what the layers compute in", "float32", choices=["float32", "bfloat16"])
    add("--layers", "ours, or stock Flax's to compare", "xla", choices=["xla", "stock"])

    _data(add := _group(command, "data"), "a sample that needs no network")
    add("--image-size", "the side that images are resized to", **_integer(1, 4096))
    add("--augment", "of images", (), nargs="+", choices=["flip", "shift"])
    add("--context", "tokens in an example of text", 64, **_integer(1))
    add(
        "--tokenizer", "a tokenizer.json (default: each byte is a token)", type=Path, metavar="FILE"
    )

    add, number = _group(command, "training"), {"type": float, "metavar": "X"}
    add("--steps", "updates", usual.steps, **_integer(1))
    add(
        "--batch-size", "examples in each, over all devices", usual.batch_size, **_integer(1, 2**16)
    )
    add("--accumulate", "parts of a batch that run in turn", usual.accumulate, **_integer(1))
    add("--learning-rate", "AdamW's peak (default: the model's own)", **number)
    add("--schedule", "how it falls after the warm-up", usual.schedule, choices=SCHEDULES)
    add("--weight-decay", "of kernels and embeddings", usual.weight_decay, **number)
    add("--seed", "draws the weights, masks and order of examples", usual.seed, **_integer(0))
    add("--evaluations", "tests along the way", usual.evaluations, **_integer(1))
    add("--checkpoint-every", "steps between checkpoints", usual.checkpoint_every, **_integer(1))
    add("--out", "the run's folder (default: in runs/, by the settings)", type=Path, metavar="DIR")


def _evaluate(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="DIR", help=_RUN)
    _data(add := _group(command, "data"), "the run's own")
    add("--batch-size", "examples at a time", 64, **_integer(1, 2**16))


def _predict(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="DIR", help=_RUN)
    command.add_argument(
        "images", metavar="IMAGE", nargs="+", type=Path, help="or a folder of them"
    )
    add = _group(command, "output")
    add("--top", "classes to print for each image", 1, **_integer(1))
    add("--masks", "where a U-Net's masks go", type=Path, metavar="DIR")


def _generate(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="DIR", help=_RUN)
    add = _group(command, "text")
    add("--prompt", "what to continue", required=True, metavar="TEXT")
    add("--tokens", "how many to add (default: 50, or what the context holds)", **_integer(1))
    add("--temperature", "0 takes the likeliest token", 0.0, type=float, metavar="X")
    add("--seed", "of the sampling", 0, **_integer(0))


def _data(add: Add, default: str) -> None:
    sources = "a TensorFlow Datasets name, a folder of images or a text file"
    add("--dataset", f"{sources} (default: {default})", metavar="NAME|PATH")
    add("--data-dir", "where TensorFlow Datasets are prepared", metavar="DIR")


def _devices(add: Add, mesh: str) -> None:
    axes = f"sizes of any of {', '.join(_AXES)}; -1 is the rest of the devices"
    add("--mesh", axes, mesh, type=_axis_sizes, metavar="data=N,model=N")
    add("--devices", "run on the CPU, split into N devices in each process", **_integer(1, 64))
    add("--coordinator", "process 0's address, or auto on a known cluster", metavar="HOST:PORT")
    add("--processes", "how many take part", **_integer(1))
    add("--process-id", "which of them this is", **_integer(0))


def _integer(least: int, most: int = 2**31 - 1) -> dict[str, Any]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {least} to {most}")
        return int(text)

    return {"type": parse, "metavar": "N"}


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not KEY=JSON, as in dropout=0.1, remat=true or 'widths=[32,64]'"
        ) from None


def _axis_sizes(text: str) -> dict[str, int]:
    pattern = rf"\s*({'|'.join(_AXES)})\s*=\s*(-1|[1-9]\d*)\s*"
    entries = [re.fullmatch(pattern, entry) for entry in text.split(",")]
    sizes = {entry[1]: int(entry[2]) for entry in entries if entry}
    if len(sizes) != len(entries):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a mesh. Give any of {', '.join(_AXES)} a positive size or -1, "
            "once each, as in data=2,model=2"
        )
    return sizes

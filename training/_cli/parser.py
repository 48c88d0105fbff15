"""The command's options. This module must not import JAX."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from flax_xla_ops.training.options import SCHEDULES, Options

_AddOption: TypeAlias = Callable[..., None]

_MESH_AXES = ("data", "fsdp", "model", "stage", "height")
_MAX_BATCH_SIZE = 2**16
_RUN_HELP = "a run's folder, or a pretrained model's name or folder"
_FLOAT: dict[str, Any] = {"type": float, "metavar": "X"}
_FOLDER: dict[str, Any] = {"type": Path, "metavar": "DIR"}


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"flax-xla-ops: error: {message} (see {self.prog} --help)\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _OneLineErrorParser(
        prog="flax-xla-ops", description="Trains and runs models on a device mesh."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, add_options, default_mesh in [
        ("train", "train a model; the same command again resumes", _add_train_options, "data=-1"),
        ("evaluate", "score a model on test data", _add_evaluate_options, "data=-1"),
        ("predict", "classify or segment images", _add_predict_options, "data=1"),
        ("generate", "continue a text", _add_generate_options, "data=1"),
    ]:
        command = commands.add_parser(name, help=summary, description=summary)
        add_options(command)
        _add_device_options(_add_group(command, "devices"), default_mesh)
    return parser


def _add_train_options(command: argparse.ArgumentParser) -> None:
    add = _add_group(command, "model")
    add(
        "--model",
        "mobilenet, resnet, resnext, convnext, unet, gpt, or a pretrained model's name or folder",
        "mobilenet",
        metavar="NAME",
    )
    add(
        "--set",
        "an argument of the model, as in width=128; repeat it for more",
        [],
        dest="model_options",
        action="append",
        type=_parse_model_option,
        metavar="KEY=JSON",
    )
    add("--dtype", "what the layers compute in", "float32", choices=["float32", "bfloat16"])
    add("--layers", "ours, or stock Flax's to compare", "xla", choices=["xla", "stock"])

    add = _add_group(command, "data")
    _add_dataset_options(add, "a sample that needs no network")
    add("--image-size", "the side that images are resized to", **_integer(1, 4096))
    add("--augment", "random changes to the images", (), nargs="+", choices=["flip", "shift"])
    add("--context", "tokens in an example of text", 64, **_integer(1))
    add("--tokenizer", "a tokenizer.json (default: a token per byte)", type=Path, metavar="FILE")

    add, default = _add_group(command, "training"), Options()
    add("--steps", "optimiser updates", default.steps, **_integer(1))
    add(
        "--batch-size",
        "examples in each step, over all devices",
        default.batch_size,
        **_integer(1, _MAX_BATCH_SIZE),
    )
    add("--accumulate", "microbatches in each step", default.accumulate, **_integer(1))
    add("--learning-rate", "AdamW's peak (default: the model's own)", **_FLOAT)
    add("--schedule", "its decay after the warm-up", default.schedule, choices=SCHEDULES)
    add("--weight-decay", "applies to kernels and embeddings", default.weight_decay, **_FLOAT)
    add("--seed", "seeds the weights, dropout and order of examples", default.seed, **_integer(0))
    add("--evaluations", "evaluations during the run", default.evaluations, **_integer(1))
    add("--checkpoint-every", "steps between checkpoints", default.checkpoint_every, **_integer(1))
    add("--out", "the run's folder (default: in runs/, named after the settings)", **_FOLDER)


def _add_evaluate_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="DIR", help=_RUN_HELP)
    add = _add_group(command, "data")
    _add_dataset_options(add, "the run's own")
    add("--batch-size", "examples at a time", 64, **_integer(1, _MAX_BATCH_SIZE))


def _add_predict_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="DIR", help=_RUN_HELP)
    command.add_argument("images", metavar="IMAGE", nargs="+", type=Path, help="a file or a folder")
    add = _add_group(command, "output")
    add("--top", "classes to print for each image", 1, **_integer(1))
    add("--masks", "where to write a U-Net's masks", **_FOLDER)


def _add_generate_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="DIR", help=_RUN_HELP)
    add = _add_group(command, "text")
    add("--prompt", "the text to continue", required=True, metavar="TEXT")
    add("--tokens", "how many to add (default: 50, or what the context holds)", **_integer(1))
    add("--temperature", "0 takes the likeliest token", 0.0, **_FLOAT)
    add("--seed", "seeds the sampling", 0, **_integer(0))


def _add_dataset_options(add: _AddOption, default_help: str) -> None:
    sources = "a TensorFlow Datasets name, a folder of images or a text file"
    add("--dataset", f"{sources} (default: {default_help})", metavar="NAME|PATH")
    add("--data-dir", "where TensorFlow Datasets are prepared", metavar="DIR")


def _add_device_options(add: _AddOption, default_mesh: str) -> None:
    mesh_help = f"sizes of any of {', '.join(_MESH_AXES)}; -1 is the rest of the devices"
    add("--mesh", mesh_help, default_mesh, type=_parse_mesh, metavar="data=N,model=N")
    add("--devices", "run on the CPU, split into N devices in each process", **_integer(1, 64))
    add("--coordinator", "process 0's address, or auto on a known cluster", metavar="HOST:PORT")
    add("--processes", "the number of processes", **_integer(1))
    add("--process-id", "the index of this process", **_integer(0))


def _add_group(command: argparse.ArgumentParser, title: str) -> _AddOption:
    """Adds a section to the help, and returns a function that adds an option to it."""
    group = command.add_argument_group(title)

    def add(flag: str, help_text: str, default: Any = None, **kwargs: Any) -> None:
        if default not in (None, (), []):
            help_text += " (default: %(default)s)"
        group.add_argument(flag, default=default, help=help_text, **kwargs)

    return add


def _integer(minimum: int, maximum: int = 2**31 - 1) -> dict[str, Any]:
    """Returns the keyword arguments of an integer option with these bounds."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not an integer from {minimum} to {maximum}"
            )
        return int(text)

    return {"type": parse, "metavar": "N"}


def _parse_model_option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not KEY=JSON, as in dropout=0.1, remat=true or 'widths=[32,64]'"
        ) from None


def _parse_mesh(text: str) -> dict[str, int]:
    pattern = rf"\s*({'|'.join(_MESH_AXES)})\s*=\s*(-1|[1-9]\d*)\s*"
    entries = [re.fullmatch(pattern, entry) for entry in text.split(",")]
    sizes = {entry[1]: int(entry[2]) for entry in entries if entry}
    if len(sizes) != len(entries):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a mesh. Give any of {', '.join(_MESH_AXES)} a positive size or -1, "
            "once each, as in data=2,model=2"
        )
    return sizes

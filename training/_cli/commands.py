"""The subcommands. Each takes the parsed arguments, and runs on the current mesh."""

import json
import re
from argparse import Namespace
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from flax_xla_ops import models, nnx
from flax_xla_ops.training import loop, scoring, trained
from flax_xla_ops.training._run_dir.files import RUNS_DIR, TOKENIZER_FILE
from flax_xla_ops.training._run_dir.metrics import Record
from flax_xla_ops.training._run_dir.model_config import (
    ModelConfig,
    check_overrides,
    runtime_options,
)
from flax_xla_ops.training.data import DEFAULT_DATASETS, Dataset, load_dataset
from flax_xla_ops.training.data._fingerprint import fingerprint_of
from flax_xla_ops.training.data._images.folder import list_images
from flax_xla_ops.training.options import Options

_FINE_TUNING_LEARNING_RATE = 1e-4


def train(args: Namespace) -> None:
    """Trains a model from scratch or fine-tunes a pretrained one, and prints its test scores."""
    recipe = models.MODELS.get(args.model)
    if args.learning_rate is None:
        args.learning_rate = recipe.learning_rate if recipe else _FINE_TUNING_LEARNING_RATE
    options = Options(**{field.name: getattr(args, field.name) for field in fields(Options)})
    model, config, dataset = _set_up_from_scratch(args) if recipe else _set_up_fine_tuning(args)
    about = {
        "blueprint": asdict(config),
        "pretrained": None if recipe else Path(args.model).name,
        "shape": dataset.shape,
        "classes": dataset.classes,
        "has_tokenizer": args.tokenizer is not None,
    }
    out = args.out or _default_run_dir(args, options, about)
    about["found_at"] = {
        "dataset": _make_absolute(args.dataset),
        "data_dir": _make_absolute(args.data_dir),
    }
    files = {TOKENIZER_FILE: args.tokenizer} if args.tokenizer else {}
    history = loop.train(model, dataset, out, options, about=about, files=files)
    _print_once(f"{_format_test_scores(history[-1] if history else {})}. The run is in {out}")


def evaluate(args: Namespace) -> None:
    """Prints a model's test scores as JSON."""
    run = trained.load(args.run)
    if not (source := args.dataset or run.found_at.get("dataset")):
        raise ValueError(f"{args.run} comes with no data. Pass --dataset.")
    input_format: dict[str, Any]
    if run.task == "text":
        input_format = {"context": run.shape[0], "tokenizer_file": run.tokenizer_file}
    else:
        input_format = {"image_size": run.shape[:2], "channels": run.shape[2]}
    data_dir = args.data_dir or run.found_at.get("data_dir")
    dataset = load_dataset(source, task=run.task, data_dir=data_dir, **input_format)
    has_class_names = bool(run.found_at)  # A pretrained model's classes are only numbered.
    if len(dataset.classes) != len(run.classes) or (
        has_class_names and dataset.classes != run.classes
    ):
        raise ValueError(
            f"{source} has the {len(dataset.classes)} classes {dataset.classes[:10]}, but the "
            f"model knows the {len(run.classes)} classes {run.classes[:10]}."
        )
    scores = scoring.evaluate(run.model, dataset.test, args.batch_size)
    report = {f"test_{name}": score for name, score in scores.items()}
    _print_once(json.dumps(report | {"examples": len(dataset.test)}))


def predict(args: Namespace) -> None:
    """Prints each image's top classes, by probability or, to segment, by share of the pixels."""
    run = trained.load(args.run)
    if args.masks and run.task != "segment":
        raise ValueError("--masks is for a model that labels each pixel, and this one does not.")
    paths = [Path(p) for x in args.images for p in (list_images(x) if x.is_dir() else [x])]
    if not paths:
        raise FileNotFoundError(f"{args.images[0]} holds no images.")
    for path, scores in zip(paths, run.predict(paths), strict=True):
        if run.task == "segment":
            mask = scores.argmax(-1)
            scores = np.bincount(mask.ravel(), minlength=len(run.classes)) / mask.size
            if args.masks:
                _save_mask(mask, args.masks / f"{path.stem}.png")
        top = np.argsort(-scores, kind="stable")[: args.top]
        _print_once("\t".join([str(path), *(f"{run.classes[i]}\t{scores[i]:.3f}" for i in top)]))


def generate(args: Namespace) -> None:
    """Prints the prompt and its continuation."""
    run = trained.load(args.run)
    text = run.generate(args.prompt, args.tokens, temperature=args.temperature, seed=args.seed)
    _print_once(args.prompt + text)


def _set_up_from_scratch(args: Namespace) -> tuple[nnx.Module, ModelConfig, Dataset]:
    overrides = dict(args.model_options)
    check_overrides(args.model, overrides)
    dataset = _load_training_data(args, models.MODELS[args.model].task)
    if dataset.tokenizer is None:
        sizes = {"channels": dataset.shape[-1], "classes": len(dataset.classes)}
    else:
        sizes = {"vocabulary": dataset.tokenizer.size, "context": args.context}
    config = ModelConfig.with_defaults(args.model, sizes, overrides, args.dtype, args.layers)
    return config.build(args.seed), config, dataset


def _set_up_fine_tuning(args: Namespace) -> tuple[nnx.Module, ModelConfig, Dataset]:
    """Loads a pretrained model and the data to fine-tune it on.

    ``args.tokenizer`` and ``args.image_size`` default to the model's.
    """
    if not trained.is_pretrained(args.model):
        raise ValueError(
            f"--model is {args.model!r}. Pass one of {', '.join(models.MODELS)}, a name on "
            "Hugging Face such as timm/resnet18.a1_in1k, or a folder with a config.json."
        )
    loaded = models.load_pretrained(args.model)
    overrides = dict(args.model_options)
    check_overrides(loaded.name, overrides)
    base = trained.from_pretrained(loaded)
    if base.task == "text":
        args.tokenizer = args.tokenizer or base.tokenizer_file
        dataset = _load_training_data(args, base.task)
    else:
        args.image_size = args.image_size or base.shape[0]
        dataset = _load_training_data(args, base.task, channels=base.shape[-1])
        overrides["classes"] = len(dataset.classes)
    del loaded, base  # The data decides the size of the head, so the weights are loaded again.
    options = runtime_options(args.dtype, args.layers, args.seed)
    loaded = models.load_pretrained(args.model, **overrides, **options)
    return loaded.model, ModelConfig(loaded.name, loaded.options, args.dtype, args.layers), dataset


def _load_training_data(args: Namespace, task: str, channels: int | None = None) -> Dataset:
    """Loads ``args.dataset``, after defaulting it to the task's sample."""
    args.dataset = args.dataset or DEFAULT_DATASETS[task]
    return load_dataset(
        args.dataset,
        task=task,
        image_size=args.image_size,
        channels=channels,
        context=args.context,
        tokenizer_file=args.tokenizer,
        data_dir=args.data_dir,
    )


def _default_run_dir(args: Namespace, options: Options, about: dict[str, Any]) -> Path:
    """Names a folder after the settings, so that repeating a command resumes its run."""
    prefix = "-".join(Path(name).name for name in (args.model, args.dataset))
    settings = json.dumps([asdict(options) | {"checkpoint_every": None}, about], sort_keys=True)
    return Path(RUNS_DIR, re.sub(r"[^\w.-]+", "_", f"{prefix}-{fingerprint_of(settings)[:6]}"))


def _make_absolute(name_or_path: str | None) -> str | None:
    """Makes an existing path absolute, and returns anything else unchanged."""
    is_sample = name_or_path in DEFAULT_DATASETS.values()
    if name_or_path and not is_sample and Path(name_or_path).exists():
        return str(Path(name_or_path).absolute())
    return name_or_path


def _format_test_scores(record: Record) -> str:
    if "test_loss" not in record:
        return "Finished"
    accuracy = f", accuracy {record['test_accuracy']:.1%}" if "test_accuracy" in record else ""
    return f"Test loss {record['test_loss']:.3f}{accuracy}"


def _save_mask(mask: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:  # Never overwrites a file, which could be the image itself.
        Image.fromarray(mask.astype("uint8" if mask.max() < 256 else "uint16")).save(file, "png")


def _print_once(text: str) -> None:
    if jax.process_index() == 0:
        print(text)

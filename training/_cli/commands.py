"""What each command does, on the mesh in force."""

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
from flax_xla_ops.training._run_dir.model_config import (
    ModelConfig,
    check_options,
    compute_options,
    streams,
)
from flax_xla_ops.training._run_dir.run_dir import RUNS, TOKENIZER
from flax_xla_ops.training.data import DEFAULT_DATASETS, Dataset, load_dataset
from flax_xla_ops.training.data._images.folder import images_in
from flax_xla_ops.training.data._split import fingerprint_of
from flax_xla_ops.training.options import Options

_FINE_TUNING_RATE = 1e-4


def train(arguments: Namespace) -> None:
    known = models.MODELS.get(arguments.model)
    chosen = {field.name: getattr(arguments, field.name) for field in fields(Options)}
    if chosen["learning_rate"] is None:
        chosen["learning_rate"] = known.learning_rate if known else _FINE_TUNING_RATE
    options = Options(**chosen)
    model, blueprint, dataset = (_from_scratch if known else _pretrained)(arguments)
    about = {
        "blueprint": asdict(blueprint),
        "pretrained": None if known else Path(arguments.model).name,
        "shape": dataset.shape,
        "classes": dataset.classes,
        "has_tokenizer": arguments.tokenizer is not None,
    }
    out = arguments.out or _default_folder(arguments, options, about)
    found_at = {name: _absolute(getattr(arguments, name)) for name in ("dataset", "data_dir")}
    files = {TOKENIZER: arguments.tokenizer} if arguments.tokenizer else {}
    history = loop.train(
        model, dataset, out, options, about=about | {"found_at": found_at}, files=files
    )
    last = history[-1] if history else {}
    tested = {name[5:]: value for name, value in last.items() if name.startswith("test_")}
    _print(f"{_scores(tested)}. The run is in {out}")


def evaluate(arguments: Namespace) -> None:
    run = trained.load(arguments.run)
    if not (source := arguments.dataset or run.found_at.get("dataset")):
        raise ValueError(f"{arguments.run} comes with no data. Pass --dataset.")
    sizes: dict[str, Any] = {"context": run.shape[0], "tokenizer_file": run.tokenizer_file}
    if run.task != "text":
        sizes = {"image_size": run.shape[:2], "channels": run.shape[2]}
    data_dir = arguments.data_dir or run.found_at.get("data_dir")
    dataset = load_dataset(source, task=run.task, data_dir=data_dir, **sizes)
    if len(dataset.classes) != len(run.classes) or (
        run.found_at and dataset.classes != run.classes
    ):
        raise ValueError(
            f"{source} has the {len(dataset.classes)} classes {dataset.classes[:10]}, but the "
            f"model knows the {len(run.classes)} classes {run.classes[:10]}."
        )
    scores = scoring.evaluate(run.model, dataset.test, arguments.batch_size)
    _print(
        json.dumps(
            {f"test_{name}": x for name, x in scores.items()} | {"examples": len(dataset.test)}
        )
    )


def predict(arguments: Namespace) -> None:
    run = trained.load(arguments.run)
    if arguments.masks and run.task != "segment":
        raise ValueError("--masks is for a model that labels each pixel, and this one does not.")
    paths = [Path(p) for x in arguments.images for p in (images_in(x) if x.is_dir() else [x])]
    if not paths:
        raise FileNotFoundError(f"{arguments.images[0]} holds no images.")
    for path, chances in zip(paths, run.predict(paths), strict=True):
        if run.task == "segment":
            mask = chances.argmax(-1)
            chances = np.bincount(mask.ravel(), minlength=len(run.classes)) / mask.size
            if arguments.masks:
                _save_mask(mask, arguments.masks / f"{path.stem}.png")
        likeliest = np.argsort(-chances, kind="stable")[: arguments.top]
        _print("\t".join([str(path), *(f"{run.classes[i]}\t{chances[i]:.3f}" for i in likeliest)]))


def generate(arguments: Namespace) -> None:
    sampling = {"temperature": arguments.temperature, "seed": arguments.seed}
    run = trained.load(arguments.run)
    _print(arguments.prompt + run.generate(arguments.prompt, arguments.tokens, **sampling))


def _from_scratch(arguments: Namespace) -> tuple[nnx.Module, ModelConfig, Dataset]:
    check_options(arguments.model, chosen := dict(arguments.model_options))
    dataset = _dataset(arguments, models.MODELS[arguments.model].task)
    sizes = {"channels": dataset.shape[-1], "classes": len(dataset.classes)}
    if dataset.tokenizer is not None:
        sizes = {"vocabulary": dataset.tokenizer.size, "context": arguments.context}
    blueprint = ModelConfig.of(
        arguments.model, sizes, chosen, dtype=arguments.dtype, layers=arguments.layers
    )
    return blueprint.build(arguments.seed), blueprint, dataset


def _pretrained(arguments: Namespace) -> tuple[nnx.Module, ModelConfig, Dataset]:
    if not trained.is_pretrained(arguments.model):
        raise ValueError(
            f"--model is {arguments.model!r}. Pass one of {', '.join(models.MODELS)}, a name on "
            "Hugging Face such as timm/resnet18.a1_in1k, or a folder with a config.json."
        )
    loaded = models.load_pretrained(arguments.model)
    check_options(loaded.name, chosen := dict(arguments.model_options))
    like = trained.from_pretrained(loaded)
    if like.task == "text":
        arguments.tokenizer = arguments.tokenizer or like.tokenizer_file
        dataset = _dataset(arguments, like.task)
    else:
        arguments.image_size = arguments.image_size or like.shape[0]
        dataset = _dataset(arguments, like.task, channels=like.shape[-1])
        chosen["classes"] = len(dataset.classes)
    del loaded, like  # the data decides the head, so the weights are read again
    how: dict[str, Any] = compute_options(arguments.dtype, arguments.layers) | {
        "rngs": streams(arguments.seed)
    }
    loaded = models.load_pretrained(arguments.model, **chosen, **how)
    blueprint = ModelConfig(loaded.name, loaded.options, arguments.dtype, arguments.layers)
    return loaded.model, blueprint, dataset


def _dataset(arguments: Namespace, task: str, channels: int | None = None) -> Dataset:
    arguments.dataset = arguments.dataset or DEFAULT_DATASETS[task]
    return load_dataset(
        arguments.dataset,
        task=task,
        image_size=arguments.image_size,
        channels=channels,
        context=arguments.context,
        tokenizer_file=arguments.tokenizer,
        data_dir=arguments.data_dir,
    )


def _default_folder(arguments: Namespace, options: Options, about: dict[str, Any]) -> Path:
    """The same for the same settings, so that repeating a command resumes."""
    words = "-".join(Path(name).name for name in (arguments.model, arguments.dataset))
    settings = json.dumps([asdict(options) | {"checkpoint_every": None}, about], sort_keys=True)
    return Path(RUNS, re.sub(r"[^\w.-]+", "_", f"{words}-{fingerprint_of(settings)[:6]}"))


def _absolute(place: str | None) -> str | None:
    is_path = place and place not in DEFAULT_DATASETS.values() and Path(place).exists()
    return str(Path(place or "").absolute()) if is_path else place


def _scores(tested: dict[str, float]) -> str:
    accuracy = f", accuracy {tested['accuracy']:.1%}" if "accuracy" in tested else ""
    return f"Test loss {tested['loss']:.3f}{accuracy}" if tested else "Finished"


def _save_mask(mask: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:  # never over a file, such as the image itself
        Image.fromarray(mask.astype("uint8" if mask.max() < 256 else "uint16")).save(file, "png")


def _print(text: str) -> None:
    if jax.process_index() == 0:
        print(text)

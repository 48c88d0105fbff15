"""Using a model that has been trained: a run's, or a pretrained one."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from flax_xla_ops import models
from flax_xla_ops.training._run_dir.checkpoints import Checkpoints
from flax_xla_ops.training._run_dir.model_config import ModelConfig
from flax_xla_ops.training._run_dir.run_dir import (
    CHECKPOINTS,
    RUNS,
    SETTINGS,
    TOKENIZER,
    read_settings,
)
from flax_xla_ops.training._trainer.trainer import State
from flax_xla_ops.training.data import load_tokenizer, read_image
from flax_xla_ops.training.scoring import model_inputs

_IMAGES_AT_ONCE = 32


@dataclass(frozen=True)
class Trained:
    """A model in evaluation mode, with what its inputs and outputs stand for.

    Attributes:
        model: Laid out on the mesh that was in force.
        task: ``"classify"``, ``"segment"`` or ``"text"``.
        shape: One image's, or ``(context,)``.
        classes: Their names. Text has none.
        tokenizer_file: ``None`` if each byte is a token.
        found_at: The ``dataset`` that it was trained on, and that one's ``data_dir``.
    """

    model: Any
    task: str
    shape: tuple[int, ...]
    classes: tuple[str, ...]
    tokenizer_file: Path | None
    found_at: dict[str, Any] = field(default_factory=dict)

    def predict(self, images: Sequence[str | PathLike[str]]) -> Iterator[np.ndarray]:
        """For each image file, each class's probability: once, or at each pixel."""
        if self.task == "text":
            raise ValueError("This model continues text, and takes no images. Use generate.")
        for start in range(0, len(images), _IMAGES_AT_ONCE):
            batch = [
                read_image(path, self.shape) for path in images[start : start + _IMAGES_AT_ONCE]
            ]
            yield from np.asarray(_probabilities(self.model, np.stack(batch)))

    def generate(self, prompt: str, tokens: int | None = None, **sampling: Any) -> str:
        """What follows ``prompt``: by default 50 tokens, or as many as the context has room for.

        ``sampling`` is ``temperature`` and ``seed``, as in ``models.generate``.
        """
        if self.task != "text":
            raise ValueError("This model takes images, and makes no text. Use predict.")
        tokenizer = load_tokenizer(self.tokenizer_file)
        if not (ids := tokenizer.encode(prompt)):
            raise ValueError("The prompt is empty. Give it some text to continue.")
        if tokens is None:
            tokens = max(1, min(50, self.model.context - len(ids)))
        return tokenizer.decode(models.generate(self.model, [ids], tokens, **sampling)[0])


def load(source: str | PathLike[str]) -> Trained:
    """The latest checkpoint of a command-line run, or a pretrained model's name or folder."""
    folder = Path(source)
    if not (folder / SETTINGS).exists() and is_pretrained(str(source)):
        return from_pretrained(models.load_pretrained(source))
    about = read_settings(folder)["about"]
    if "blueprint" not in about:
        raise ValueError(
            f"The run in {folder} was trained from Python, on a model that only its program can "
            "build. Build it there, and call flax_xla_ops.training.trained.restore."
        )
    blueprint = ModelConfig(**about["blueprint"])
    restore(model := blueprint.build(0), folder)
    model.eval()
    tokenizer_file = folder / TOKENIZER if about["has_tokenizer"] else None
    meaning = tuple(about["shape"]), tuple(about["classes"]), tokenizer_file
    return Trained(model, models.MODELS[blueprint.name].task, *meaning, about["found_at"])


def restore(model: nnx.Module, folder: str | PathLike[str]) -> int:
    """Gives ``model`` the weights of a run's latest checkpoint, and returns its step."""
    read_settings(folder := Path(folder))
    if not any(path.name.isdecimal() for path in folder.glob(f"{CHECKPOINTS}/*")):
        raise FileNotFoundError(f"The run in {folder} has no checkpoint yet.")
    with closing(Checkpoints(folder)) as saved:
        params, rest = nnx.state(model, nnx.Param, ...)
        state = saved.restore(State(params, rest, optimizer=None))
        nnx.update(model, state.params, state.rest)
        return saved.step


def is_pretrained(source: str) -> bool:
    """A folder with a ``config.json``, or ``owner/name`` where ``owner`` is no folder here."""
    path = Path(source)
    is_name = len(path.parts) == 2 and path.parts[0] != RUNS and not path.parent.exists()
    return is_name or (path / "config.json").exists()


def from_pretrained(loaded: models.Pretrained) -> Trained:
    task, options = models.MODELS[loaded.name].task, loaded.options
    if task == "text":
        if loaded.tokenizer_file is None:
            raise FileNotFoundError(f"This pretrained model has no {TOKENIZER} beside its weights.")
        return Trained(loaded.model, task, (options["context"],), (), loaded.tokenizer_file)
    shape: Any = (loaded.image_size, loaded.image_size, options["channels"])
    classes = tuple(f"class {i}" for i in range(options["classes"]))
    return Trained(loaded.model, task, shape, classes, None)


@jax.jit
def _probabilities(model: Any, images: jax.Array) -> jax.Array:
    return jax.nn.softmax(model(model_inputs(images)))

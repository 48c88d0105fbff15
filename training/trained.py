"""Loading and using a trained model: one from a run, or a pretrained one."""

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
from flax_xla_ops._core.types import Shape
from flax_xla_ops.training._run_dir.checkpoints import Checkpoints
from flax_xla_ops.training._run_dir.files import (
    CHECKPOINTS_DIR,
    RUNS_DIR,
    SETTINGS_FILE,
    TOKENIZER_FILE,
)
from flax_xla_ops.training._run_dir.model_config import ModelConfig
from flax_xla_ops.training._run_dir.settings import read_settings
from flax_xla_ops.training._trainer.loss import preprocess
from flax_xla_ops.training._trainer.trainer import TrainState
from flax_xla_ops.training.data import load_tokenizer, read_image

__all__ = ["Trained", "from_pretrained", "is_pretrained", "load", "restore"]

_PREDICT_BATCH_SIZE = 32
_DEFAULT_NEW_TOKENS = 50


@dataclass(frozen=True)
class Trained:
    """A model in evaluation mode, with a description of its inputs and outputs.

    Attributes:
        model: The NNX model, sharded over the mesh that was current when it was loaded.
        task: ``"classify"``, ``"segment"`` or ``"text"``.
        shape: The shape of one image, or ``(context,)`` for text.
        classes: The class names. Empty for text.
        tokenizer_file: The ``tokenizer.json``, or ``None`` if each byte is a token.
        found_at: The ``dataset`` and ``data_dir`` that it was trained on. Empty for a pretrained
            model.

    Examples:
        >>> import tempfile
        >>> from PIL import Image
        >>> from flax_xla_ops.training.trained import Trained
        >>> brightness = nnx.Sequential(lambda x: x.mean((1, 2)) * jnp.array([-1.0, 1.0]))
        >>> trained = Trained(brightness, "classify", (8, 8, 1), ("night", "day"), None)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Image.new("L", (8, 8), "white").save(f"{folder}/noon.png")
        ...     (probabilities,) = trained.predict([f"{folder}/noon.png"])
        >>> print(trained.classes[probabilities.argmax()], f"{probabilities.max():.2f}")
        day 0.88
    """

    model: Any
    task: str
    shape: Shape
    classes: tuple[str, ...]
    tokenizer_file: Path | None
    found_at: dict[str, Any] = field(default_factory=dict)

    def predict(self, images: Sequence[str | PathLike[str]]) -> Iterator[np.ndarray]:
        """Computes the class probabilities of image files.

        Args:
            images: The files' paths. Each is read as ``read_image`` reads it.

        Yields:
            An array for each file: ``[classes]``, or ``[height, width, classes]`` to segment.

        Raises:
            ValueError: If this is a text model.
        """
        if self.task == "text":
            raise ValueError("This model continues text, and takes no images. Use generate.")
        for start in range(0, len(images), _PREDICT_BATCH_SIZE):
            paths = images[start : start + _PREDICT_BATCH_SIZE]
            batch = np.stack([read_image(path, self.shape) for path in paths])
            yield from np.asarray(_predict_step(self.model, batch))

    def generate(self, prompt: str, tokens: int | None = None, **sampling: Any) -> str:
        """Continues a text.

        Args:
            prompt: The text to continue.
            tokens: How many tokens to add. By default 50, or as many as fit in the context.
            **sampling: ``temperature`` and ``seed``, as in ``models.generate``.

        Returns:
            The new text, without the prompt.

        Raises:
            ValueError: If this is an image model, or the prompt is empty.
        """
        if self.task != "text":
            raise ValueError("This model takes images, and makes no text. Use predict.")
        tokenizer = load_tokenizer(self.tokenizer_file)
        if not (ids := tokenizer.encode(prompt)):
            raise ValueError("The prompt is empty. Give it some text to continue.")
        if tokens is None:
            tokens = max(1, min(_DEFAULT_NEW_TOKENS, self.model.context - len(ids)))
        return tokenizer.decode(models.generate(self.model, [ids], tokens, **sampling)[0])


def load(source: str | PathLike[str]) -> Trained:
    """Loads the latest checkpoint of a command-line run, or a pretrained model.

    Args:
        source: A run's folder, or a pretrained model's name or folder.

    Returns:
        The model in evaluation mode, sharded over the current mesh.

    Raises:
        FileNotFoundError: If there is no such run, or it has no checkpoint.
        ValueError: If the run was trained from Python. Use ``restore`` for those.

    Examples:
        After ``flax-xla-ops train --out runs/first``:

        >>> from flax_xla_ops.training.trained import load
        >>> load("runs/first").classes[:3]  # doctest: +SKIP
        ('T-shirt/top', 'Trouser', 'Pullover')
        >>> load("nowhere")
        Traceback (most recent call last):
        FileNotFoundError: nowhere holds no run: it has no run.json.
    """
    folder = Path(source)
    if not (folder / SETTINGS_FILE).exists() and is_pretrained(str(source)):
        return from_pretrained(models.load_pretrained(source))
    about = read_settings(folder)["about"]
    if "blueprint" not in about:
        raise ValueError(
            f"The run in {folder} was trained from Python, on a model that only its program can "
            "build. Build it there, and call flax_xla_ops.training.trained.restore."
        )
    config = ModelConfig(**about["blueprint"])
    model = config.build(seed=0)
    restore(model, folder)
    model.eval()
    return Trained(
        model,
        task=models.MODELS[config.name].task,
        shape=tuple(about["shape"]),
        classes=tuple(about["classes"]),
        tokenizer_file=folder / TOKENIZER_FILE if about["has_tokenizer"] else None,
        found_at=about["found_at"],
    )


def restore(model: nnx.Module, folder: str | PathLike[str]) -> int:
    """Loads a run's latest checkpoint into a model, in place.

    Args:
        model: Has the structure and shapes of the model that was trained. It keeps its sharding.
        folder: The run's folder.

    Returns:
        The checkpoint's step.

    Raises:
        FileNotFoundError: If ``folder`` holds no run, or the run has no checkpoint.
        ValueError: If the checkpoint is damaged, or is another model's.

    Examples:
        >>> import tempfile
        >>> from flax_xla_ops.training import Options, restore, train
        >>> from flax_xla_ops.training.data import fashion_mnist_sample
        >>> def network():
        ...     linear = nnx.Linear(784, 10, rngs=nnx.Rngs(0))
        ...     return nnx.Sequential(lambda x: x.reshape(len(x), -1), linear)
        >>> with tempfile.TemporaryDirectory() as out:
        ...     history = train(network(), fashion_mnist_sample(), out, Options(steps=2))
        ...     restore(network(), out)
        2
    """
    folder = Path(folder)
    read_settings(folder)  # Raises unless this is a run, in a format that this release reads.
    if not any(path.name.isdecimal() for path in folder.glob(f"{CHECKPOINTS_DIR}/*")):
        raise FileNotFoundError(f"The run in {folder} has no checkpoint yet.")
    with closing(Checkpoints(folder)) as checkpoints:
        params, rest = nnx.state(model, nnx.Param, ...)
        state = checkpoints.restore(TrainState(params, rest, optimizer=None))
        nnx.update(model, state.params, state.rest)
        return checkpoints.latest_step


def is_pretrained(source: str) -> bool:
    """Returns whether a name or path refers to a pretrained model. It uses no network.

    Args:
        source: A name or a path.

    Returns:
        True for a folder with a ``config.json``, and for ``owner/name`` unless ``owner`` is
        ``runs`` or an existing path.

    Examples:
        >>> from flax_xla_ops.training.trained import is_pretrained
        >>> is_pretrained("timm/resnet18.a1_in1k"), is_pretrained("runs/first")
        (True, False)
    """
    path = Path(source)
    is_hub_name = len(path.parts) == 2 and path.parts[0] != RUNS_DIR and not path.parent.exists()
    return is_hub_name or (path / "config.json").exists()


def from_pretrained(loaded: models.Pretrained) -> Trained:
    """Wraps a pretrained model, to give it ``predict`` and ``generate``.

    Args:
        loaded: What ``models.load_pretrained`` returns.

    Returns:
        The same model as a ``Trained``. A classifier's classes are named by their numbers.

    Raises:
        FileNotFoundError: If a text model has no tokenizer.

    Examples:
        >>> from flax_xla_ops import models
        >>> from flax_xla_ops.training.trained import from_pretrained
        >>> options = {"channels": 3, "classes": 2, "blocks": []}
        >>> model = models.MobileNet(**options, rngs=nnx.Rngs(0))
        >>> trained = from_pretrained(models.Pretrained(model, "mobilenet", options, 32, None))
        >>> trained.task, trained.shape, trained.classes
        ('classify', (32, 32, 3), ('class 0', 'class 1'))
    """
    task, options = models.MODELS[loaded.name].task, loaded.options
    if task == "text":
        if loaded.tokenizer_file is None:
            raise FileNotFoundError(
                f"This pretrained model has no {TOKENIZER_FILE} beside its weights."
            )
        return Trained(loaded.model, task, (options["context"],), (), loaded.tokenizer_file)
    # Any, because ``image_size`` is optional, though only text models lack it.
    shape: Any = (loaded.image_size, loaded.image_size, options["channels"])
    classes = tuple(f"class {i}" for i in range(options["classes"]))
    return Trained(loaded.model, task, shape, classes, None)


@jax.jit
def _predict_step(model: nnx.Module, images: jax.Array) -> jax.Array:
    return jax.nn.softmax(model(preprocess(images)))

"""The models by name, each with what a trainer needs to know about it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from flax_xla_ops import nnx
from flax_xla_ops.models._convnext import ConvNeXt
from flax_xla_ops.models._gpt import GPT
from flax_xla_ops.models._mobilenet import MobileNet
from flax_xla_ops.models._resnet import ResNet
from flax_xla_ops.models._unet import UNet


@dataclass(frozen=True)
class Recipe:
    """Describes how to build a model and how to train it.

    Attributes:
        build: The constructor. It takes ``channels`` and ``classes``, or for text ``vocabulary``
            and ``context``.
        task: Whether the logits are for each image, each pixel or each token.
        learning_rate: A good peak learning rate for AdamW, at the model's default size.

    Examples:
        >>> from flax_xla_ops.models import MODELS
        >>> recipe = MODELS["unet"]
        >>> recipe.build.__name__, recipe.task, recipe.learning_rate
        ('UNet', 'segment', 0.01)
    """

    build: Callable[..., nnx.Module]
    task: Literal["classify", "segment", "text"]
    learning_rate: float


_resnext = partial(ResNet, widths=(32, 64, 128), bottlenecks=(16, 32, 64), groups=4)

MODELS: dict[str, Recipe] = {
    "mobilenet": Recipe(MobileNet, "classify", 2e-2),
    "resnet": Recipe(ResNet, "classify", 1e-2),
    "resnext": Recipe(_resnext, "classify", 1e-2),
    "convnext": Recipe(ConvNeXt, "classify", 3e-3),
    "unet": Recipe(UNet, "segment", 1e-2),
    "gpt": Recipe(GPT, "text", 5e-3),
}
"""The recipe of each sample model, by the name that the command line takes."""

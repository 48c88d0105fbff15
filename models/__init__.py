"""Sample models that run on our layers or stock Flax's, and adapt to the current mesh."""

from flax_xla_ops.models._convnext import ConvNeXt
from flax_xla_ops.models._generate import generate
from flax_xla_ops.models._gpt import GPT
from flax_xla_ops.models._mobilenet import MobileNet
from flax_xla_ops.models._partitioning import batch_spec, param_specs, shard_params
from flax_xla_ops.models._pretrained.load_pretrained import Pretrained, load_pretrained
from flax_xla_ops.models._recipes import MODELS, Recipe
from flax_xla_ops.models._resnet import ResNet
from flax_xla_ops.models._unet import UNet

__all__ = [
    "GPT",
    "MODELS",
    "ConvNeXt",
    "MobileNet",
    "Pretrained",
    "Recipe",
    "ResNet",
    "UNet",
    "batch_spec",
    "generate",
    "load_pretrained",
    "param_specs",
    "shard_params",
]

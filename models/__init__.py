"""Sample models, on either our layers or stock Flax's, that fit the mesh they are called on."""

from flax_xla_ops.models.convnext import ConvNeXt
from flax_xla_ops.models.generation import generate
from flax_xla_ops.models.gpt import GPT
from flax_xla_ops.models.mobilenet import MobileNet
from flax_xla_ops.models.partitioning import batch_spec, param_specs, shard_params
from flax_xla_ops.models.pretrained import Pretrained, load_pretrained
from flax_xla_ops.models.recipes import MODELS, Recipe
from flax_xla_ops.models.resnet import ResNet
from flax_xla_ops.models.unet import UNet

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

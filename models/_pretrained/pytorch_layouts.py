"""Maps the configuration, tensor names and layouts of PyTorch checkpoints onto our models."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flax_xla_ops._core.types import Shape
from flax_xla_ops.models._transformer import NORM_EPSILON

Path = tuple[Any, ...]
"""A variable's path in a model's state: attribute names and list indices."""
GetTensor = Callable[[str, Shape], np.ndarray]
"""Returns the checkpoint's tensor of this name, which must have this shape."""


@dataclass(frozen=True)
class Conversion:
    """Describes how to load one checkpoint into one of our models.

    Attributes:
        name: The model's key in ``MODELS``.
        options: The constructor's arguments.
        read: Returns the value of the variable with a given path and shape, in our layout.
        ignored: A regular expression for the names of the tensors that hold nothing learnt.
        image_size: The side of the images that the model was trained on.
    """

    name: str
    options: dict[str, Any]
    read: Callable[[GetTensor, Path, Shape], np.ndarray]
    ignored: str
    image_size: int | None = None


def get_conversion(config: Mapping[str, Any]) -> Conversion:
    """Returns the conversion for the architecture that a ``config.json`` describes."""
    kind = config.get("model_type") or config.get("architecture")
    if kind == "gpt2":
        return _make_gpt2_conversion(config)
    if match := _TIMM_RESNET.fullmatch(str(kind)):
        return _make_resnet_conversion(config, match)
    raise ValueError(
        f"The architecture is {kind!r}. Pass a GPT-2, or one of timm's plain ResNets, such as "
        "resnet18, wide_resnet50_2 or resnext50_32x4d."
    )


def _check_defaults(config: Mapping[str, Any], **defaults: Any) -> None:
    """Rejects settings that would change the results, but no tensor's name or shape."""
    for key, default in defaults.items():
        if config.get(key, default) != default:
            raise ValueError(f"config.json sets {key} to {config[key]!r}. Only {default!r} loads.")


_TIMM_DEPTHS = {
    "18": (2, 2, 2, 2),
    "26": (2, 2, 2, 2),
    "34": (3, 4, 6, 3),
    "50": (3, 4, 6, 3),
    "101": (3, 4, 23, 3),
    "152": (3, 8, 36, 3),
    "200": (3, 24, 36, 3),
}
_TIMM_RESNET = re.compile(
    rf"(?P<wide>wide_)?resne(?:t|xt)(?P<size>{'|'.join(_TIMM_DEPTHS)})"
    r"(?(wide)_2|(?:_(?P<groups>\d+)x(?P<group_width>\d+)d)?)"
)
_TORCH_NAMES = {"scale": "weight", "mean": "running_mean", "var": "running_var", "bias": "bias"}


def _make_resnet_conversion(config: Mapping[str, Any], match: re.Match[str]) -> Conversion:
    _check_defaults(config, global_pool="avg", model_args={})
    pretrained_cfg, groups = config["pretrained_cfg"], int(match["groups"] or 1)
    channels, image_size, _ = pretrained_cfg["input_size"]
    bottleneck = groups * int(match["group_width"] or (128 if match["wide"] else 64))
    has_basic_blocks = match["size"] in ("18", "34")
    options = {
        "channels": channels,
        "classes": config["num_classes"],
        "stem": 64,
        "widths": [(64 if has_basic_blocks else 256) << stage for stage in range(4)],
        "depths": _TIMM_DEPTHS[match["size"]],
        "bottlenecks": None if has_basic_blocks else [bottleneck << stage for stage in range(4)],
        "groups": groups,
        "imagenet_stem": True,
        # timm's images run from 0 to 1, and ours from -1 to 1.
        "mean": [2 * mean - 1 for mean in pretrained_cfg["mean"]],
        "std": [2 * std for std in pretrained_cfg["std"]],
    }
    name = "resnext" if groups > 1 else "resnet"
    return Conversion(name, options, _read_resnet_variable, r".*\.num_batches_tracked", image_size)


def _read_resnet_variable(get_tensor: GetTensor, path: Path, shape: Shape) -> np.ndarray:
    *module_path, variable = (key for key in path if key not in ("body", "layers"))
    match module_path:
        case ["head"]:
            layer = "fc"
        case [0, kind]:
            layer = "conv1" if kind == "conv" else "bn1"
        case [stage, block, "shortcut", kind]:
            layer = f"layer{stage}.{block}.downsample.{0 if kind == 'conv' else 1}"
        case [stage, block, "branch", unit, kind]:
            layer = f"layer{stage}.{block}.{'conv' if kind == 'conv' else 'bn'}{unit + 1}"
    if variable != "kernel":
        return get_tensor(f"{layer}.{_TORCH_NAMES[variable]}", shape)
    *window, in_features, out_features = shape
    weight = get_tensor(f"{layer}.weight", (out_features, in_features, *window))
    return np.moveaxis(weight, (0, 1), (-1, -2))


_GPT2_NAMES = {
    "tokens.embedding": "wte.weight",
    "positions.embedding": "wpe.weight",
    "norm.scale": "ln_f.weight",
    "norm.bias": "ln_f.bias",
    "attention_norm.scale": "ln_1.weight",
    "attention_norm.bias": "ln_1.bias",
    "attention.up.kernel": "attn.c_attn.weight",
    "attention.up.bias": "attn.c_attn.bias",
    "attention.down.kernel": "attn.c_proj.weight",
    "attention.bias": "attn.c_proj.bias",
    "mlp_norm.scale": "ln_2.weight",
    "mlp_norm.bias": "ln_2.bias",
    "mlp.up.kernel": "mlp.c_fc.weight",
    "mlp.up.bias": "mlp.c_fc.bias",
    "mlp.down.kernel": "mlp.c_proj.weight",
    "mlp.bias": "mlp.c_proj.bias",
}


def _make_gpt2_conversion(config: Mapping[str, Any]) -> Conversion:
    _check_defaults(
        config,
        activation_function="gelu_new",
        layer_norm_epsilon=NORM_EPSILON,
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        tie_word_embeddings=True,
    )
    options = {
        "vocabulary": config["vocab_size"],
        "context": config["n_positions"],
        "width": config["n_embd"],
        "depth": config["n_layer"],
        "heads": config["n_head"],
        "dropout": config.get("resid_pdrop", 0.1),
    }

    def read(get_tensor: GetTensor, path: Path, shape: Shape) -> np.ndarray:
        if path[0] != "blocks":
            return get_tensor(_GPT2_NAMES[".".join(path)], shape)
        name = _GPT2_NAMES[".".join(path[1:])]
        stack = np.stack([get_tensor(f"h.{i}.{name}", shape[1:]) for i in range(shape[0])])
        if "c_attn" not in name:
            return stack
        # PyTorch orders the columns as [query/key/value, head], and we order them the other way.
        return stack.reshape(*shape[:-1], 3, config["n_head"], -1).swapaxes(-3, -2).reshape(shape)

    # The ignored tensors are the causal masks and a copy of the tied embeddings.
    return Conversion("gpt", options, read, r"h\.\d+\.attn\.(masked_)?bias|lm_head\.weight")

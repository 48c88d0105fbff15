"""``load_pretrained``: PyTorch's weights, from Hugging Face or a local folder."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np

from flax_xla_ops import nnx
from flax_xla_ops.models._partitioning import param_specs, shard_params
from flax_xla_ops.models._pretrained.pytorch_layouts import Conversion, Shape, conversion_for
from flax_xla_ops.models._recipes import MODELS


@dataclass(frozen=True)
class Pretrained:
    """A model with trained weights.

    Attributes:
        model: In evaluation mode, and laid out on the mesh that was in force.
        name: Its key in ``MODELS``.
        options: JSON from which ``MODELS[name].build(**options, rngs=...)`` makes its like.
        image_size: The side of the images that it was trained on, or None.
        tokenizer_file: Its ``tokenizer.json``, or None.
    """

    model: Any
    name: str
    options: dict[str, Any]
    image_size: int | None
    tokenizer_file: Path | None


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    classes: int | None = None,
    rngs: nnx.Rngs | None = None,
    **model_options: Any,
) -> Pretrained:
    """Loads a GPT-2, or one of timm's ResNets. Nothing is unpickled.

    Args:
        name_or_folder: A name on Hugging Face, such as ``"distilbert/distilgpt2"`` or
            ``"timm/resnet18.a1_in1k"``, or a folder with ``config.json`` and ``model.safetensors``.
        classes: Gives a classifier a fresh head with this many logits, to fine-tune.
        rngs: Draws that head and the dropout masks. The default has seed 0.
        **model_options: For the constructor, such as ``dtype``, ``layers`` or ``dropout``.

    Raises:
        ImportError: Without the extra ``pretrained``.
        FileNotFoundError: If the model or one of those files is not there.
        ValueError: For an unknown architecture, or tensors that do not fit it.
    """
    source = os.fspath(name_or_folder)
    conversion = _recognised(_file(source, "config.json"))
    if classes is not None:
        if "classes" not in conversion.options:
            raise ValueError(f"classes is {classes}, but {source} is no classifier. Leave it out.")
        model_options["classes"] = classes
    rngs = nnx.Rngs(0) if rngs is None else rngs
    build = partial(MODELS[conversion.name].build, **conversion.options | model_options)

    abstract = jax.eval_shape(lambda rngs: build(rngs=rngs), rngs)
    weights = _read(_file(source, "model.safetensors"), abstract, conversion, classes is not None)

    @partial(jax.jit, donate_argnums=0)
    def assembled(weights: nnx.State, rngs: nnx.Rngs) -> nnx.Module:
        model = build(rngs=rngs)  # under jit, the initial values that get replaced are never drawn
        nnx.update(model, weights)
        shard_params(model)
        return model

    model = assembled(_on_devices(weights, abstract), rngs)
    model.eval()
    tokenizer_file = _tokenizer_file(source) if MODELS[conversion.name].task == "text" else None
    options = _architecture(type(model), build.keywords)
    return Pretrained(model, conversion.name, options, conversion.image_size, tokenizer_file)


def _architecture(kind: type[Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults are included, so that a saved run outlives a change to them."""
    options = {**kind.__init__.__kwdefaults__, **given}
    return json.loads(
        json.dumps({k: v for k, v in options.items() if k not in ("dtype", "layers")})
    )


def _need(package: str) -> None:
    if find_spec(package) is None:
        raise ImportError(
            f"Pretrained models need {package}. Install it with "
            "pip install 'flax-xla-ops[pretrained]'."
        )


def _file(source: str, name: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        if not (folder / name).is_file():
            raise FileNotFoundError(f"The folder {source} has no {name}.")
        return folder / name
    _need("huggingface_hub")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except (errors.HFValidationError, errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        raise FileNotFoundError(
            f"{source} is not a folder, and Hugging Face gave no {name} for it: {error}"
        ) from error


def _tokenizer_file(source: str) -> Path | None:
    try:
        return _file(source, "tokenizer.json")
    except FileNotFoundError:
        return None


def _recognised(config: Path) -> Conversion:
    try:
        return conversion_for(json.loads(config.read_bytes()))
    except json.JSONDecodeError as error:
        raise ValueError(f"{config} is not JSON: {error}") from error
    except KeyError as error:
        raise ValueError(f"{config} lacks the key {error}.") from error


def _read(file: Path, abstract: nnx.Module, conversion: Conversion, fresh_head: bool) -> nnx.State:
    """The model's parameters and statistics, or an error that names each tensor that is amiss."""
    tensors, missing, misshapen = _tensors(file), [], []

    def take(name: str, shape: Shape) -> np.ndarray:
        if (tensor := tensors.pop(name, None)) is None:
            missing.append(name)
        elif tensor.shape != shape:
            misshapen.append(f"{name} is {tensor.shape}, not {shape}")
        else:
            return tensor.astype(np.float32, copy=False)
        return np.zeros(shape, np.float32)

    wanted = nnx.to_flat_state(nnx.state(abstract, nnx.Any(nnx.Param, nnx.BatchStat)))
    weights = {
        path: variable.replace(conversion.read(take, path, variable.shape))
        for path, variable in wanted
        if not (fresh_head and path[0] == "head")
    }
    ignored = conversion.ignored + (r"|fc\..*" if fresh_head else "")
    leftover = [name for name in tensors if not re.fullmatch(ignored, name)]
    faults = {"Missing": missing, "Left over": leftover, "Wrong shape": misshapen}
    if any(faults.values()):
        raise ValueError(f"{file} does not fit its config.json and options. {_listed(faults)}")
    return nnx.from_flat_state(weights)


def _tensors(file: Path) -> dict[str, np.ndarray]:
    _need("safetensors")
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        # Transformers adds this prefix when it saves a model with its head.
        return {name.removeprefix("transformer."): x for name, x in load_file(file).items()}
    except SafetensorError as error:
        raise ValueError(f"{file} is not a whole safetensors file: {error}") from error


def _listed(faults: Mapping[str, list[str]], most: int = 5) -> str:
    def some(names: list[str]) -> str:
        return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")

    return " ".join(f"{fault}: {some(names)}." for fault, names in faults.items() if names)


def _on_devices(weights: nnx.State, abstract: nnx.Module) -> nnx.State:
    """Sends each device only its part of each parameter."""
    if (mesh := jax.sharding.get_abstract_mesh()).empty:
        return jax.device_put(weights)
    specs = dict(nnx.to_flat_state(param_specs(abstract, mesh)))
    return nnx.map_state(
        lambda path, variable: jax.device_put(variable, specs.get(path, jax.P())), weights
    )

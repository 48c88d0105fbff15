"""``load_pretrained``, which builds one of our models from a PyTorch checkpoint."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from flax_xla_ops import nnx
from flax_xla_ops._core.types import Shape
from flax_xla_ops.models._partitioning import param_specs, shard_params
from flax_xla_ops.models._pretrained.files import fetch_file, fetch_optional_file, read_tensors
from flax_xla_ops.models._pretrained.pytorch_layouts import Conversion, get_conversion
from flax_xla_ops.models._recipes import MODELS

_MAX_NAMES_IN_ERROR = 5


@dataclass(frozen=True)
class Pretrained:
    """Holds a model with trained weights, as ``load_pretrained`` returns it.

    Attributes:
        model: The model, in evaluation mode and sharded over the mesh that was current.
        name: Its key in ``MODELS``.
        options: The JSON arguments with which ``MODELS[name].build(**options, rngs=...)`` builds
            the same architecture.
        image_size: The side of the images that it was trained on, or None.
        tokenizer_file: The path of its ``tokenizer.json``, or None.

    Examples:
        >>> from flax_xla_ops.models import MODELS, Pretrained
        >>> options = {"vocabulary": 256, "context": 32}
        >>> model = nnx.eval_shape(lambda: MODELS["gpt"].build(**options, rngs=nnx.Rngs(0)))
        >>> gpt = Pretrained(model, "gpt", options, image_size=None, tokenizer_file=None)
        >>> MODELS[gpt.name].task, gpt.model.context
        ('text', 32)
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
        classes: If given, a classifier gets a new head with this many logits, to fine-tune.
        rngs: Draws that head and the dropout masks. The default has seed 0.
        **model_options: Passed to the constructor, such as ``dtype``, ``layers`` or ``dropout``.

    Returns:
        The model, sharded over the current mesh, with what is needed to build it again.

    Raises:
        ImportError: If the ``pretrained`` extra is not installed.
        FileNotFoundError: If the model or one of those files does not exist.
        ValueError: If the architecture is unknown, or the tensors do not fit it.

    Examples:
        >>> from flax_xla_ops.models import load_pretrained
        >>> load_pretrained("timm/resnet18.a1_in1k", classes=5).image_size  # doctest: +SKIP
        224

        A folder works too, if it holds a supported architecture:

        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:  # doctest: +ELLIPSIS
        ...     _ = pathlib.Path(folder, "config.json").write_text('{"model_type": "bert"}')
        ...     load_pretrained(folder)
        Traceback (most recent call last):
        ValueError: The architecture is 'bert'. Pass a GPT-2, or one of timm's plain ResNets, ...
    """
    source = os.fspath(name_or_folder)
    conversion = _read_config(fetch_file(source, "config.json"))
    recipe, has_new_head = MODELS[conversion.name], classes is not None
    if has_new_head:
        if "classes" not in conversion.options:
            raise ValueError(f"classes is {classes}, but {source} is no classifier. Leave it out.")
        model_options["classes"] = classes
    rngs = nnx.Rngs(0) if rngs is None else rngs
    build = partial(recipe.build, **conversion.options | model_options)

    abstract_model = jax.eval_shape(lambda rngs: build(rngs=rngs), rngs)
    weights_file = fetch_file(source, "model.safetensors")
    weights = _read_weights(weights_file, abstract_model, conversion, has_new_head)

    @partial(jax.jit, donate_argnums=0)
    def build_with_weights(weights: nnx.State, rngs: nnx.Rngs) -> nnx.Module:
        model = build(rngs=rngs)  # under jit, the initial values that get replaced are never drawn
        nnx.update(model, weights)
        shard_params(model)
        return model

    model = build_with_weights(_put_on_devices(weights, abstract_model), rngs)
    model.eval()
    tokenizer = fetch_optional_file(source, "tokenizer.json") if recipe.task == "text" else None
    options = _serialize_options(type(model), build.keywords)
    return Pretrained(model, conversion.name, options, conversion.image_size, tokenizer)


def _read_config(file: Path) -> Conversion:
    try:
        return get_conversion(json.loads(file.read_bytes()))
    except json.JSONDecodeError as error:
        raise ValueError(f"{file} is not JSON: {error}") from error
    except KeyError as error:
        raise ValueError(f"{file} lacks the key {error}.") from error


def _read_weights(
    file: Path, abstract_model: nnx.Module, conversion: Conversion, has_new_head: bool
) -> nnx.State:
    """Returns the model's parameters and statistics, or raises and names the mismatched tensors."""
    tensors, missing, misshapen = read_tensors(file), [], []

    def pop_tensor(name: str, shape: Shape) -> np.ndarray:
        if (tensor := tensors.pop(name, None)) is None:
            missing.append(name)
        elif tensor.shape != shape:
            misshapen.append(f"{name} is {tensor.shape}, not {shape}")
        else:
            return tensor.astype(np.float32, copy=False)
        return np.zeros(shape, np.float32)  # carry on, so that one error lists every mismatch

    variables = nnx.to_flat_state(nnx.state(abstract_model, nnx.Any(nnx.Param, nnx.BatchStat)))
    weights = {
        path: variable.replace(conversion.read(pop_tensor, path, variable.shape))
        for path, variable in variables
        if not (has_new_head and path[0] == "head")
    }
    ignored = conversion.ignored + (r"|fc\..*" if has_new_head else "")
    leftover = [name for name in tensors if not re.fullmatch(ignored, name)]
    mismatches = {"Missing": missing, "Left over": leftover, "Wrong shape": misshapen}
    if details := [f"{kind}: {_abbreviate(names)}." for kind, names in mismatches.items() if names]:
        raise ValueError(f"{file} does not fit its config.json and options. {' '.join(details)}")
    return nnx.from_flat_state(weights)


def _abbreviate(names: list[str]) -> str:
    shown, hidden = names[:_MAX_NAMES_IN_ERROR], names[_MAX_NAMES_IN_ERROR:]
    return ", ".join(shown) + (f" and {len(hidden)} more" if hidden else "")


def _put_on_devices(weights: nnx.State, abstract_model: nnx.Module) -> nnx.State:
    """Sends each device only its shard of each parameter."""
    if (mesh := jax.sharding.get_abstract_mesh()).empty:
        return jax.device_put(weights)
    specs = dict(nnx.to_flat_state(param_specs(abstract_model, mesh)))
    return nnx.map_state(
        lambda path, variable: jax.device_put(variable, specs.get(path, jax.P())), weights
    )


def _serialize_options(cls: type[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the architecture's options as JSON, with defaults in case those later change."""
    merged = {**cls.__init__.__kwdefaults__, **options}
    architecture = {k: v for k, v in merged.items() if k not in ("dtype", "layers")}
    return json.loads(json.dumps(architecture))

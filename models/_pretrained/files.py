"""Finds a checkpoint's files, in a local folder or on Hugging Face, and reads its tensors."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np


def fetch_file(source: str, name: str) -> Path:
    """Returns the path of a checkpoint's file, and downloads it unless ``source`` is a folder."""
    if (folder := Path(source).expanduser()).is_dir():
        if not (folder / name).is_file():
            raise FileNotFoundError(f"The folder {source} has no {name}.")
        return folder / name
    _check_installed("huggingface_hub")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except (errors.HFValidationError, errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        raise FileNotFoundError(
            f"{source} is not a folder, and Hugging Face gave no {name} for it: {error}"
        ) from error


def fetch_optional_file(source: str, name: str) -> Path | None:
    """Returns what ``fetch_file`` does, or None if the checkpoint has no such file."""
    try:
        return fetch_file(source, name)
    except FileNotFoundError:
        return None


def read_tensors(file: Path) -> dict[str, np.ndarray]:
    """Returns the tensors of a safetensors file, by name."""
    _check_installed("safetensors")
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        # Transformers adds this prefix when it saves a model with its head.
        return {name.removeprefix("transformer."): x for name, x in load_file(file).items()}
    except SafetensorError as error:
        raise ValueError(f"{file} is not a complete safetensors file: {error}") from error


def _check_installed(package: str) -> None:
    if find_spec(package) is None:
        raise ImportError(
            f"Pretrained models need {package}. Install it with "
            "pip install 'flax-xla-ops[pretrained]'."
        )

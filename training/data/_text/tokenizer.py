"""Converting between text and token ids."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from flax_xla_ops.training.data._fingerprint import fingerprint_of


class Tokenizer(Protocol):
    """Converts between text and token ids.

    Attributes:
        size: The size of the vocabulary. Ids run from 0 to ``size - 1``.
        fingerprint: Distinguishes this tokenizer from any other.

    Examples:
        >>> from flax_xla_ops.training.data import load_tokenizer
        >>> tokenizer = load_tokenizer()
        >>> tokenizer.size, tokenizer.decode(tokenizer.encode("café"))
        (256, 'café')
    """

    size: int
    fingerprint: str

    def encode(self, text: str) -> list[int]:
        """Returns the token ids of ``text``."""

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text that ``ids`` stand for."""


class ByteTokenizer:
    """A tokenizer with a token for each byte of UTF-8."""

    size = 256
    fingerprint = "bytes"

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Iterable[int]) -> str:
        # A model may stop in the middle of a character.
        return bytes(map(int, ids)).decode(errors="replace")


class HuggingFaceTokenizer:
    """A tokenizer from a ``tokenizer.json``, with no special tokens, padding or truncation."""

    def __init__(self, path: Path) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise ValueError(
                f"Reading {path} needs tokenizers: pip install 'flax-xla-ops[pretrained]'."
            ) from error
        try:
            definition = path.read_text("utf-8-sig")
            self._compiled = tokenizers.Tokenizer.from_str(definition).compile()
        except ValueError as error:
            raise ValueError(f"{path} is not a Hugging Face tokenizer.json: {error}") from error
        self.size = max(self._compiled.get_vocab().values()) + 1
        self.fingerprint = fingerprint_of(definition.encode())

    def encode(self, text: str) -> list[int]:
        encode = self._compiled.encode
        return encode(text, add_special_tokens=False, padding=None, truncation=None).ids

    def decode(self, ids: Iterable[int]) -> str:
        return self._compiled.decode(list(map(int, ids)), skip_special_tokens=False)


def load_tokenizer(tokenizer_file: str | os.PathLike[str] | None = None) -> Tokenizer:
    """Loads a Hugging Face tokenizer, or by default a byte-level one.

    Args:
        tokenizer_file: A ``tokenizer.json``. With ``None``, each byte of UTF-8 is a token.

    Returns:
        The tokenizer. It adds no special tokens, and never pads or truncates.

    Raises:
        ValueError: If the file is not a tokenizer, or the ``pretrained`` extra is not installed.

    Examples:
        >>> from flax_xla_ops.training.data import load_tokenizer
        >>> load_tokenizer().encode("né")
        [110, 195, 169]
    """
    if tokenizer_file is None:
        return ByteTokenizer()
    return HuggingFaceTokenizer(Path(tokenizer_file).expanduser())

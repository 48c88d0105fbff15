"""Text to token numbers and back."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from flax_xla_ops.training.data._split import fingerprint_of


class Tokenizer(Protocol):
    """Numbers its tokens from 0 to ``size - 1``. ``fingerprint`` tells it from any other."""

    size: int
    fingerprint: str

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Iterable[int]) -> str: ...


class ByteTokenizer:
    """A token for each byte of UTF-8."""

    size = 256
    fingerprint = "bytes"

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Iterable[int]) -> str:
        # A model may stop in the middle of a character.
        return bytes(map(int, ids)).decode(errors="replace")


class FileTokenizer:
    """A Hugging Face ``tokenizer.json``. It never adds, pads or cuts off tokens."""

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
    """The tokenizer in a Hugging Face ``tokenizer.json``, or with no file, one of bytes.

    Examples:
        >>> from flax_xla_ops.training.data import load_tokenizer
        >>> load_tokenizer().encode("né")
        [110, 195, 169]
    """
    if tokenizer_file is None:
        return ByteTokenizer()
    return FileTokenizer(Path(tokenizer_file).expanduser())

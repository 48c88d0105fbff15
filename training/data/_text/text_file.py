"""Text, read and tokenized a piece at a time."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from flax_xla_ops.training.data._dataset import Dataset
from flax_xla_ops.training.data._text.tokenizer import Tokenizer
from flax_xla_ops.training.data._text.tokens import TokenFile, token_dataset, write_tokens

PIECE_CHARACTERS = 2**16
_THROUGH_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)


def text_dataset(name: str, pieces: Iterable[str], tokenizer: Tokenizer, context: int) -> Dataset:
    """Its tokens go to a file with no name, which the system removes however the run ends."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 (TokenFile closes it)
    try:
        fingerprint = write_tokens(pieces, tokenizer, file)
    except BaseException:
        file.close()
        raise
    return token_dataset(name, TokenFile(file, tokenizer, fingerprint), None, context)


def read_pieces(path: Path) -> Iterator[str]:
    """A UTF-8 file's text, cut at the ends of words, where tokenizers cut it too."""
    advice = f"{path} is not UTF-8 text. Save it as plain text in UTF-8"
    rest = ""
    try:
        with path.open(encoding="utf-8-sig") as file:
            while more := file.read(PIECE_CHARACTERS):
                if "\0" in more:
                    raise ValueError(f"{advice}: it holds zero bytes.")
                text = rest + more
                words = _THROUGH_LAST_WORD.match(text)
                cut = words.end() if words else len(text)
                yield text[:cut]
                rest = text[cut:]
    except UnicodeDecodeError as error:
        raise ValueError(f"{advice}: it holds the byte {error.object[error.start]:#x}.") from error
    yield rest

"""Reading and tokenizing text, a chunk at a time."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from flax_xla_ops.training.data._dataset import Dataset
from flax_xla_ops.training.data._text.token_file import TokenFile, make_token_dataset, write_tokens
from flax_xla_ops.training.data._text.tokenizer import Tokenizer

CHUNK_CHARACTERS = 2**16
_THROUGH_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)


def tokenize_dataset(
    name: str, chunks: Iterable[str], tokenizer: Tokenizer, context: int
) -> Dataset:
    """Tokenizes text into an unnamed file, which the system removes however the run ends."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 (TokenFile closes it)
    try:
        fingerprint = write_tokens(chunks, tokenizer, file)
    except BaseException:
        file.close()
        raise
    return make_token_dataset(name, TokenFile(file, tokenizer, fingerprint), None, context)


def read_chunks(path: Path) -> Iterator[str]:
    """Yields a UTF-8 file's text in chunks that end between words, where tokenizers split too."""
    message = f"{path} is not UTF-8 text. Save it as plain text in UTF-8"
    remainder = ""
    try:
        with path.open(encoding="utf-8-sig") as file:
            while block := file.read(CHUNK_CHARACTERS):
                if "\0" in block:
                    raise ValueError(f"{message}: it holds zero bytes.")
                text = remainder + block
                words = _THROUGH_LAST_WORD.match(text)
                end = words.end() if words else len(text)
                yield text[:end]
                remainder = text[end:]
    except UnicodeDecodeError as error:
        raise ValueError(f"{message}: it holds the byte {error.object[error.start]:#x}.") from error
    yield remainder

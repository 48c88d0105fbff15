"""Tokens kept in a file, and read a window at a time so that memory stays flat."""

import hashlib
import os
import threading
import weakref
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from flax_xla_ops.training.data._dataset import MOST_TEST_TOKENS, Dataset, held_out
from flax_xla_ops.training.data._split import NO_LABEL, Batch, Split, fingerprint_of
from flax_xla_ops.training.data._text.tokenizer import Tokenizer


def write_tokens(pieces: Iterable[str], tokenizer: Tokenizer, file: BinaryIO) -> str:
    """Writes the tokens of each piece in turn, and returns their fingerprint."""
    written = hashlib.sha256()
    for piece in pieces:
        tokens = np.array(tokenizer.encode(piece), _dtype(tokenizer)).tobytes()
        file.write(tokens)
        written.update(tokens)
    return fingerprint_of(written.digest(), tokenizer.fingerprint)


def _dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.size - 1)


class TokenFile:
    """Reads what ``write_tokens`` wrote. It owns ``file``, and closes it when it is collected."""

    def __init__(self, file: BinaryIO, tokenizer: Tokenizer, fingerprint: str) -> None:
        weakref.finalize(self, file.close)
        self.tokenizer, self.fingerprint = tokenizer, fingerprint
        self._file, self._dtype, self._lock = file, _dtype(tokenizer), threading.Lock()
        self.count = file.seek(0, os.SEEK_END) // self._dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        width = self._dtype.itemsize
        with self._lock:
            self._file.seek(start * width)
            return np.frombuffer(self._file.read((stop - start) * width), self._dtype)


class Windows(Split):
    """Runs of ``context`` tokens, end to end. Each token after the first is a target once.

    If the last run is short, ``NO_LABEL`` fills its targets.
    """

    task = "text"

    def __init__(self, tokens: TokenFile, start: int, stop: int, context: int) -> None:
        self._tokens, self._starts, self._stop = tokens, range(start, stop - 1, context), stop
        self.shape = (context,)
        self.fingerprint = fingerprint_of(tokens.fingerprint, start, stop, context)

    def __len__(self) -> int:
        return len(self._starts)

    def take(self, indices: np.ndarray) -> Batch:
        (context,) = self.shape
        windows = np.full((len(indices), context + 1), NO_LABEL, np.int32)
        for window, index in zip(windows, indices, strict=True):
            start = self._starts[index]
            tokens = self._tokens.read(start, min(start + context + 1, self._stop))
            window[: len(tokens)] = tokens
        return np.maximum(windows[:, :-1], 0), windows[:, 1:].copy()


def token_dataset(name: str, train: TokenFile, test: TokenFile | None, context: int) -> Dataset:
    """With no ``test``, the end of ``train`` is held out."""
    if test is None or test.count < 2:
        trained = train.count - held_out(train.count, MOST_TEST_TOKENS)
        # The last training token is only the input that the first held-out one follows.
        tested = Windows(train, trained - 1, train.count, context)
    else:
        trained, tested = train.count, Windows(test, 0, test.count, context)
    if trained <= context:
        raise ValueError(
            f"{name} is too short: it leaves {trained} tokens to train on, and a context of "
            f"{context} needs {context + 1}. Add text, or shorten the context."
        )
    whole_windows = Windows(train, 0, trained - (trained - 1) % context, context)
    return Dataset(whole_windows, tested, tokenizer=train.tokenizer)

"""Tokens kept in a file, and read a window at a time so that memory stays flat."""

import hashlib
import os
import threading
import weakref
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from flax_xla_ops.training.data._dataset import Dataset
from flax_xla_ops.training.data._fingerprint import fingerprint_of
from flax_xla_ops.training.data._holdout import MAX_TEST_TOKENS, holdout_size
from flax_xla_ops.training.data._split import NO_LABEL, Batch, Split
from flax_xla_ops.training.data._text.tokenizer import Tokenizer


def write_tokens(chunks: Iterable[str], tokenizer: Tokenizer, file: BinaryIO) -> str:
    """Writes the tokens of each chunk in turn, and returns their fingerprint."""
    digest = hashlib.sha256()
    for chunk in chunks:
        tokens = np.array(tokenizer.encode(chunk), _token_dtype(tokenizer)).tobytes()
        file.write(tokens)
        digest.update(tokens)
    return fingerprint_of(digest.digest(), tokenizer.fingerprint)


def _token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.size - 1)


class TokenFile:
    """Reads what ``write_tokens`` wrote. It owns ``file``, and closes it when it is collected."""

    def __init__(self, file: BinaryIO, tokenizer: Tokenizer, fingerprint: str) -> None:
        weakref.finalize(self, file.close)
        self.tokenizer, self.fingerprint = tokenizer, fingerprint
        self._file, self._dtype, self._lock = file, _token_dtype(tokenizer), threading.Lock()
        self.count = file.seek(0, os.SEEK_END) // self._dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        itemsize = self._dtype.itemsize
        with self._lock:
            self._file.seek(start * itemsize)
            return np.frombuffer(self._file.read((stop - start) * itemsize), self._dtype)


class TokenWindows(Split):
    """Consecutive windows of ``context`` tokens. Each token after the first is a target once.

    If the last window is short, its targets are padded with ``NO_LABEL``.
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


def make_token_dataset(
    name: str, train: TokenFile, test: TokenFile | None, context: int
) -> Dataset:
    """Splits tokens into windows. With no ``test``, the end of ``train`` is held out."""
    if test is None or test.count < 2:
        num_train = train.count - holdout_size(train.count, MAX_TEST_TOKENS)
        # Starts a token early, so that the first held-out token is a target.
        test_windows = TokenWindows(train, num_train - 1, train.count, context)
    else:
        num_train, test_windows = train.count, TokenWindows(test, 0, test.count, context)
    if num_train <= context:
        raise ValueError(
            f"{name} is too short: it leaves {num_train} tokens to train on, and a context of "
            f"{context} needs {context + 1}. Add text, or shorten the context."
        )
    # Training drops a short last window.
    train_windows = TokenWindows(train, 0, num_train - (num_train - 1) % context, context)
    return Dataset(train_windows, test_windows, tokenizer=train.tokenizer)

"""Keras variables in per-shard code, where each holds only this device's part."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import keras

_scope: ContextVar[Any] = ContextVar("scope", default=None)


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Cell:
    """A value that ``spmd`` carries into per-shard code, and back out if it is replaced."""

    value: jax.Array

    def get_raw_value(self) -> jax.Array:
        return self.value

    def set_raw_value(self, value: jax.Array) -> None:
        self.value = value


@contextmanager
def holding(variables: Sequence[Any], values: Sequence[jax.Array]) -> Iterator[Any]:
    """The scope of ``stateless_call``, which itself refuses values that are a variable's part."""
    with keras.StatelessScope(collect_losses=True) as scope:
        for pair in zip(variables, values, strict=True):
            scope.add_update(pair)
        token = _scope.set(scope)
        try:
            yield scope
        finally:
            _scope.reset(token)


def assign(variable: Any, value: jax.Array) -> None:
    """``variable.assign``, which in ``holding`` also takes this device's part."""
    if (scope := _scope.get()) is None or value.shape == variable.shape:
        variable.assign(value)
    else:
        scope.add_update((variable, value.astype(variable.dtype)))

"""Reads and writes Keras variables, also in per-shard code, where they hold only local shards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import keras

_current_scope: ContextVar[keras.StatelessScope | None] = ContextVar("scope", default=None)


def read_variable(variable: keras.Variable) -> jax.Array:
    """Returns the variable's current value, in the dtype that its layer computes in."""
    return keras.ops.convert_to_tensor(variable)


def assign_variable(variable: keras.Variable, value: jax.Array) -> None:
    """Assigns ``value`` to the variable. In ``bind_variables``, it may be a local shard."""
    if (scope := _current_scope.get()) is None or value.shape == variable.shape:
        variable.assign(value)
    else:
        scope.add_update((variable, value.astype(variable.dtype)))


@contextmanager
def bind_variables(
    variables: Sequence[keras.Variable], values: Sequence[jax.Array]
) -> Iterator[keras.StatelessScope]:
    """Enters a stateless scope in which ``variables`` hold ``values``, and that collects losses.

    ``Layer.stateless_call`` does the same, but rejects a shard because it has another shape.
    """
    with keras.StatelessScope(collect_losses=True) as scope:
        for update in zip(variables, values, strict=True):
            scope.add_update(update)
        token = _current_scope.set(scope)
        try:
            yield scope
        finally:
            _current_scope.reset(token)

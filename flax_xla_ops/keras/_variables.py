"""Reads and writes Keras variables, also in per-shard code, where they hold only local shards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import keras

from flax_xla_ops._core import compat

_current_scope: ContextVar[keras.StatelessScope | None] = ContextVar("scope", default=None)


def read_variable(variable: keras.Variable) -> jax.Array:
    """Returns the variable's current value, in the dtype that its layer computes in."""
    return keras.ops.convert_to_tensor(variable)


def assign_variable(variable: keras.Variable, value: jax.Array) -> None:
    """Assigns ``value`` to the variable. In ``bind_variables``, it may be a local shard."""
    if (scope := _current_scope.get()) is None or value.shape == variable.shape:
        variable.assign(value)
    else:
        compat.set_in_scope(scope, variable, value.astype(variable.dtype))


@contextmanager
def bind_variables(
    variables: Sequence[keras.Variable], values: Sequence[jax.Array]
) -> Iterator[tuple[keras.StatelessScope, list[jax.Array]]]:
    """Enters a stateless scope in which ``variables`` hold ``values``.

    ``Layer.stateless_call`` does the same, but rejects a shard because it has another shape.

    Yields:
        The scope, and the list in which it collects the losses that layers add.
    """
    scope, losses = compat.make_scope_with_losses()
    with scope:
        for variable, value in zip(variables, values, strict=True):
            compat.set_in_scope(scope, variable, value)
        token = _current_scope.set(scope)
        try:
            yield scope, losses
        finally:
            _current_scope.reset(token)

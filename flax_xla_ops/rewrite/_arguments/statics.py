"""Static arguments as keys for ``jit``'s cache."""

import io
import pickle
from typing import Any, NamedTuple

import jax
import numpy as np


class Static(NamedTuple):
    """A hashable value. Its ``tag`` keeps 1 from equalling 1.0, and 0.0 from equalling -0.0."""

    tag: type | str
    value: Any

    @classmethod
    def of(cls, value: Any) -> "Static":
        is_inexact = isinstance(value, float | complex | np.inexact)
        return cls(repr(value) if is_inexact else type(value), value)


class Snapshot(NamedTuple):
    """A hashable copy of an unhashable value, which its owner may change between calls."""

    pickled: bytes
    shared: tuple[Any, ...]
    """The JAX arrays and hashable parts, which are referred to instead of pickled."""

    @classmethod
    def of(cls, value: Any) -> "Snapshot":
        shared: list[Any] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if isinstance(part, jax.Array):
                    shared.append(_ByIdentity(part))
                elif is_hashable(part) and type(part) not in (tuple, str, bytes, int):
                    shared.append(Static.of(part))
                else:
                    return None
                return len(shared) - 1

        file = io.BytesIO()
        try:
            Pickler(file).dump(value)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"A {type(value).__name__} can be neither hashed nor copied, so accelerate cannot "
                "tell when it changes. Give it a __hash__, or let the function close over it."
            ) from error
        return cls(file.getvalue(), tuple(shared))

    def copy(self) -> Any:
        """Returns a new copy of the value as it was."""
        shared = self.shared

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Any:
                return shared[number].value

        return Unpickler(io.BytesIO(self.pickled)).load()


class _ByIdentity:
    """A wrapper that hashes and compares its value by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def is_hashable(x: object) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True

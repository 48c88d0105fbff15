"""Values that are compiled in, and how two of them are told apart."""

import io
import pickle
from typing import Any, NamedTuple

import jax
import numpy as np


class Static(NamedTuple):
    """A hashable value. Unlike the value itself, it tells 1 from 1.0, and 0.0 from -0.0."""

    spelling: Any
    value: Any

    @classmethod
    def of(cls, value: Any) -> "Static":
        inexact = isinstance(value, float | complex | np.inexact)
        return cls(repr(value) if inexact else type(value), value)


class Snapshot(NamedTuple):
    """An unhashable value as it was at one moment: its owner may change it between calls."""

    pickled: bytes
    kept: tuple[Any, ...]
    """The parts that need no copy."""

    @classmethod
    def of(cls, value: Any) -> "Snapshot":
        kept: list[Any] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if isinstance(part, jax.Array):
                    kept.append(_Same(part))
                elif is_hashable(part) and type(part) not in (tuple, str, bytes, int):
                    kept.append(Static.of(part))
                else:
                    return None
                return len(kept) - 1

        file = io.BytesIO()
        try:
            Pickler(file).dump(value)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"A {type(value).__name__} can be neither hashed nor copied, so accelerate cannot "
                "tell when it changes. Give it a __hash__, or let the function close over it."
            ) from error
        return cls(file.getvalue(), tuple(kept))

    def copy(self) -> Any:
        kept = self.kept

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Any:
                return kept[number].value

        return Unpickler(io.BytesIO(self.pickled)).load()


class _Same:
    """Compares by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def is_hashable(x: Any) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True

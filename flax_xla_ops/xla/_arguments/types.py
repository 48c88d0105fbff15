"""Type aliases for the arguments of the ``xla_*`` functions."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike


class Message(Protocol):
    """A protobuf message, such as those in TensorFlow's ``xla_data_pb2``."""

    def SerializeToString(self) -> bytes: ...


Proto: TypeAlias = Message | bytes | bytearray | str
"""A protobuf message, or its serialised form."""

ConvNumbers: TypeAlias = Proto | lax.ConvGeneralDilatedDimensionNumbers
DotNumbers: TypeAlias = Proto | lax.DotDimensionNumbers
PrecisionConfig: TypeAlias = Proto | lax.PrecisionLike
OpSharding: TypeAlias = Proto | jax.P

StaticInt: TypeAlias = SupportsIndex
"""An integer that is known while tracing."""

StaticInts: TypeAlias = Sequence[StaticInt] | np.ndarray | jax.Array
"""A list or a concrete vector of integers."""

StaticIntMatrix: TypeAlias = Sequence[StaticInts] | np.ndarray | jax.Array
"""A nested list or a concrete matrix of integers."""

Indices: TypeAlias = ArrayLike | Sequence["Indices"]
"""An array or a nested list of integers, which may be traced."""

BinaryFunction: TypeAlias = Callable[[jax.Array, jax.Array], ArrayLike]
"""A reducer or a predicate. It is called on two scalars."""

VariadicFunction: TypeAlias = Callable[..., Any]
"""A function that takes arrays as separate arguments, and returns an array or a sequence."""

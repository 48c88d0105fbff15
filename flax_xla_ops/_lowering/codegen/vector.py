"""Vectors as wide as a register. Nothing is reordered or approximated, so NaN and infinity stay."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from flax_xla_ops._lowering.codegen.function import Value, current_function
from flax_xla_ops._lowering.codegen.index import Condition, Index, Int, to_value


def float_type() -> str:
    return "double" if current_function().dtype == np.float64 else "float"


def vector_type(element: str | None = None, lanes: int | None = None) -> str:
    return f"<{lanes or current_function().lanes} x {element or float_type()}>"


@dataclass(frozen=True)
class Mask:
    """A boolean in each lane."""

    value: Value

    @classmethod
    def first(cls, count: Int) -> "Mask":
        """Returns the mask of the first ``count`` lanes."""
        return Vector.of(range(current_function().lanes)) < Vector.from_index(count)

    def __and__(self, other: "Mask") -> "Mask":
        return Mask(_define(f"and {vector_type('i1')} {self.value}, {other.value}"))

    def __or__(self, other: "Mask") -> "Mask":
        return Mask(_define(f"or {vector_type('i1')} {self.value}, {other.value}"))

    def __invert__(self) -> "Mask":
        return Mask(_define(f"xor {vector_type('i1')} {self.value}, splat (i1 true)"))

    def any(self) -> Condition:
        bits = f"i{current_function().lanes}"
        packed = _define(f"bitcast {vector_type('i1')} {self.value} to {bits}")
        return Condition(_define(f"icmp ne {bits} {packed}, 0"))


@dataclass(frozen=True)
class Vector:
    """A float of the function's dtype in each lane."""

    value: Value

    @classmethod
    def of(cls, x: "Operand | Sequence[float]") -> "Vector":
        """Converts a number, or a number for each lane, to a constant. A vector stays as it is."""
        if isinstance(x, Vector):
            return x
        if isinstance(x, Sequence):
            return cls(Value(f"<{', '.join(map(_format_float, x))}>"))
        return cls(Value(f"splat ({_format_float(x)})"))

    @classmethod
    def from_index(cls, index: Int) -> "Vector":
        if isinstance(index, int):
            return cls.of(index)
        return cls(splat(_define(f"sitofp i64 {to_value(index)} to {float_type()}"), float_type()))

    def to_index(self) -> Index:
        """Converts the first lane, which holds a whole number."""
        first = _define(f"extractelement {vector_type()} {self.value}, i32 0")
        return Index.of(_define(f"fptosi {float_type()} {first} to i64"))

    def __add__(self, other: "Operand") -> "Vector":
        return self._apply("fadd", other)

    def __sub__(self, other: "Operand") -> "Vector":
        return self._apply("fsub", other)

    def __mul__(self, other: "Operand") -> "Vector":
        return self._apply("fmul", other)

    def __truediv__(self, other: "Operand") -> "Vector":
        return self._apply("fdiv", other)

    def __neg__(self) -> "Vector":
        return Vector(_define(f"fneg {vector_type()} {self.value}"))

    def __abs__(self) -> "Vector":
        return _call_intrinsic("fabs", self)

    def __lt__(self, other: "Operand") -> Mask:
        return self._compare("olt", other)

    def __le__(self, other: "Operand") -> Mask:
        return self._compare("ole", other)

    def __gt__(self, other: "Operand") -> Mask:
        return self._compare("ogt", other)

    def __ge__(self, other: "Operand") -> Mask:
        return self._compare("oge", other)

    def equals(self, other: "Operand") -> Mask:
        return self._compare("oeq", other)

    def is_nan(self) -> Mask:
        return self._compare("uno", self)

    def shuffle(self, lanes: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """Picks ``lanes`` from this vector followed by ``other``."""
        return Vector(shuffle(self.value, vector_type(), lanes, other.value if other else None))

    def apply_to_bits(self, op: str, other: "Vector | int") -> "Vector":
        """Applies ``"and"``, ``"or"`` or the signed ``"smax"`` to the floats' bit patterns."""
        function = current_function()
        integer = f"i{8 * function.dtype.itemsize}"
        kind = vector_type(integer)
        a, b = (
            _define(f"bitcast {vector_type()} {x.value} to {kind}")
            if isinstance(x, Vector)
            else f"splat ({integer} {x})"
            for x in (self, other)
        )
        if op == "smax":
            bits = function.call(
                f"llvm.smax.v{function.lanes}{integer}", kind, (kind, a), (kind, b)
            )
        else:
            bits = _define(f"{op} {kind} {a}, {b}")
        return Vector(_define(f"bitcast {kind} {bits} to {vector_type()}"))

    def _apply(self, op: str, other: "Operand") -> "Vector":
        return Vector(_define(f"{op} {vector_type()} {self.value}, {Vector.of(other).value}"))

    def _compare(self, predicate: str, other: "Operand") -> Mask:
        return Mask(self._apply(f"fcmp {predicate}", other).value)


Operand: TypeAlias = Vector | float


def fma(a: Vector, b: Operand, c: Operand) -> Vector:
    """Returns ``a * b + c``, rounded once."""
    return _call_intrinsic("fma", a, b, c)


def where(mask: Mask, if_true: Operand, if_false: Operand) -> Vector:
    a, b, kind = Vector.of(if_true).value, Vector.of(if_false).value, vector_type()
    return Vector(_define(f"select {vector_type('i1')} {mask.value}, {kind} {a}, {kind} {b}"))


def extreme(a: Vector, b: Operand, largest: bool) -> Vector:
    """Returns the larger or smaller value in each lane, or NaN if either is."""
    result = where(a < b if largest else a > b, b, a)
    return where(b.is_nan(), b, result) if isinstance(b, Vector) else result


def transpose(rows: Sequence[Vector]) -> list[Vector]:
    """Transposes a square matrix, given as one vector for each lane."""
    rows, lanes = list(rows), len(rows)
    for step in (1 << level for level in range(lanes.bit_length() - 1)):
        # Exchanges the off-diagonal blocks of this size.
        upper = [lane - step + lanes if lane & step else lane for lane in range(lanes)]
        lower = [lane + lanes if lane & step else lane + step for lane in range(lanes)]
        for i in (i for i in range(lanes) if not i & step):
            a, b = rows[i], rows[i + step]
            rows[i], rows[i + step] = a.shuffle(upper, b), a.shuffle(lower, b)
    return rows


def reduce_lanes(combine: Callable[[Vector, Vector], Vector], x: Vector) -> Vector:
    """Combines all lanes, in a fixed order. Every lane of the result holds the total."""
    lanes = current_function().lanes
    for step in (lanes >> level for level in range(1, lanes.bit_length())):
        x = combine(x, x.shuffle([lane ^ step for lane in range(lanes)]))
    return x


def splat(scalar: Value, element: str) -> Value:
    """Copies a scalar of LLVM type ``element`` to every lane."""
    kind = vector_type(element)
    first = _define(f"insertelement {kind} poison, {element} {scalar}, i32 0")
    return shuffle(first, kind, [0] * current_function().lanes)


def shuffle(value: Value, kind: str, lanes: Sequence[int], other: Value | None = None) -> Value:
    """Picks ``lanes`` from two vectors of LLVM type ``kind``. The second defaults to zeros."""
    picks = ", ".join(f"i32 {lane}" for lane in lanes)
    second = other or "zeroinitializer"
    return _define(f"shufflevector {kind} {value}, {kind} {second}, <{len(lanes)} x i32> <{picks}>")


def _call_intrinsic(name: str, *arguments: Operand) -> Vector:
    function, kind = current_function(), vector_type()
    intrinsic = f"llvm.{name}.v{function.lanes}f{8 * function.dtype.itemsize}"
    return Vector(function.call(intrinsic, kind, *((kind, Vector.of(x).value) for x in arguments)))


def _format_float(x: float) -> str:
    rounded = float(current_function().dtype.type(x))
    return f"{float_type()} 0x{struct.pack('>d', rounded).hex()}"  # a double, for either type


def _define(expression: str) -> Value:
    return current_function().define_pure(expression)

"""64-bit integers for sizes and addresses, and the conditions that compare them.

Python's integers work wherever an ``Index`` does, and arithmetic on them stays in Python.
"""

import hashlib
from dataclasses import dataclass
from typing import TypeAlias

from flax_xla_ops._lowering.codegen.function import Value, current_function


@dataclass(frozen=True)
class Condition:
    """A boolean that is known only at run time."""

    value: Value

    def __and__(self, other: "Condition | bool") -> "Condition | bool":
        return self._combine("and", other) if isinstance(other, Condition) else other and self

    def __or__(self, other: "Condition | bool") -> "Condition | bool":
        return self._combine("or", other) if isinstance(other, Condition) else other or self

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Condition":
        return Condition(_hoist(f"xor i1 {self.value}, true", self.value))

    def __bool__(self) -> bool:
        raise TypeError("This condition is known only at run time. Branch on it with when().")

    def _combine(self, op: str, other: "Condition") -> "Condition":
        return Condition(_hoist(f"{op} i1 {self.value}, {other.value}", self.value, other.value))


@dataclass(frozen=True)
class Index:
    """A constant plus multiples of run-time values.

    Keeping that form lets an address split into the part that a loop changes, the part that is
    hoisted out of it, and a constant displacement.
    """

    terms: tuple[tuple[Value, int], ...]
    constant: int = 0

    @classmethod
    def of(cls, value: Value) -> "Index":
        return cls(((value, 1),))

    def __add__(self, other: "Int") -> "Int":
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other)
        factors = dict(self.terms)
        for value, factor in other.terms:
            factors[value] = factors.get(value, 0) + factor
        terms = sorted((term for term in factors.items() if term[1]), key=lambda t: t[0].depth)
        constant = self.constant + other.constant
        return Index(tuple(terms), constant) if terms else constant

    def __mul__(self, other: "Int") -> "Int":
        if isinstance(other, Index):
            return _apply("mul", self, other)
        terms = tuple((value, factor * other) for value, factor in self.terms)
        return Index(terms, self.constant * other) if other else 0

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Int":
        return self * -1

    def __sub__(self, other: "Int") -> "Int":
        return self + -other

    def __rsub__(self, other: int) -> "Int":
        return -self + other

    def __floordiv__(self, divisor: int) -> "Int":
        """Divides an index that is not negative."""
        return self if divisor == 1 else _apply("udiv", self, divisor)

    def __mod__(self, divisor: int) -> "Int":
        return 0 if divisor == 1 else _apply("urem", self, divisor)

    def __lt__(self, other: "Int") -> Condition:
        return _compare("slt", self, other)

    def __le__(self, other: "Int") -> Condition:
        return _compare("sle", self, other)

    def __gt__(self, other: "Int") -> Condition:
        return _compare("sgt", self, other)

    def __ge__(self, other: "Int") -> Condition:
        return _compare("sge", self, other)


Int: TypeAlias = Index | int
Bool: TypeAlias = Condition | bool


def to_value(index: Int) -> Value:
    """Emits the instructions that compute ``index``."""
    if not isinstance(index, Index):
        return Value(str(index))
    total = None
    for value, factor in index.terms:
        term = value if factor == 1 else _hoist(f"mul i64 {value}, {factor}", value)
        total = _hoist(f"add i64 {total}, {term}", total, term) if total else term
    assert total is not None
    return _hoist(f"add i64 {total}, {index.constant}", total) if index.constant else total


def select(condition: Bool, if_true: Int, if_false: Int) -> Int:
    if not isinstance(condition, Condition):
        return if_true if condition else if_false
    flag, a, b = condition.value, to_value(if_true), to_value(if_false)
    return Index.of(_hoist(f"select i1 {flag}, i64 {a}, i64 {b}", flag, a, b))


def minimum(a: Int, b: Int) -> Int:
    return select(a < b, a, b)


def maximum(a: Int, b: Int) -> Int:
    return select(a > b, a, b)


def look_up(table: tuple[int, ...], index: Int) -> Int:
    """Returns ``table[index]``, for an index that is in range."""
    if isinstance(index, int):
        return table[index]
    if len(set(table)) == 1:
        return table[0]
    function = current_function()
    entries = f"[{len(table)} x i64] [{', '.join(f'i64 {entry}' for entry in table)}]"
    name = f"@table{hashlib.sha256(entries.encode()).hexdigest()[:16]}"
    function.declarations.add(f"{name} = private constant {entries}")
    address = function.define_pure(f"getelementptr i64, ptr {name}, i64 {to_value(index)}")
    return Index.of(function.define_pure(f"load i64, ptr {address}"))


def unravel(index: Int, sizes: tuple[int, ...]) -> tuple[Int, ...]:
    """Converts a flat, row-major index that is in range to coordinates."""
    coordinates: list[Int] = []
    remaining = [size for size in sizes if size > 1]
    for size in reversed(sizes):
        if size == 1:
            coordinates.insert(0, 0)
            continue
        remaining.pop()
        coordinates.insert(0, index % size if remaining else index)
        index = index // size if remaining else 0
    return tuple(coordinates)


def _apply(op: str, a: Int, b: Int) -> Index:
    left, right = to_value(a), to_value(b)
    return Index.of(_hoist(f"{op} i64 {left}, {right}", left, right))


def _compare(predicate: str, a: Int, b: Int) -> Condition:
    left, right = to_value(a), to_value(b)
    return Condition(_hoist(f"icmp {predicate} i64 {left}, {right}", left, right))


def _hoist(expression: str, *operands: Value) -> Value:
    """Evaluates ``expression`` in the outermost scope that has all of its operands."""
    return current_function().define_pure(expression, max(x.depth for x in operands))

"""Collects the instructions of one LLVM function, as text."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flax_xla_ops._lowering.codegen.target import Target


class Value(NamedTuple):
    """An LLVM value, and the number of loops and branches around its definition."""

    name: str
    depth: int = 0

    def __str__(self) -> str:
        return self.name


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Function:
    """A function that is being generated.

    It shares equal expressions and hoists address arithmetic out of loops as it goes. So the text
    needs almost none of LLVM's optimisation passes, which would take most of the compile time.

    Attributes:
        target: The machine that it is for.
        dtype: The float type that its vectors hold.
        lanes: The number of elements in a vector.
        declarations: The intrinsics and constant tables that it uses.
    """

    def __init__(self, target: Target, dtype: np.dtype) -> None:
        self.target, self.dtype = target, dtype
        self.lanes = target.vector_bytes // dtype.itemsize
        self.declarations: set[str] = set()
        self._scopes = [_Scope()]
        self._numbers = itertools.count()

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def make_name(self) -> str:
        return f"v{next(self._numbers)}"

    def emit(self, *lines: str) -> None:
        """Appends lines to the innermost scope."""
        self._scopes[-1].lines += lines

    def define(self, expression: str, depth: int | None = None) -> Value:
        """Evaluates ``expression`` here, or in the enclosing scope at ``depth``."""
        value = Value(f"%{self.make_name()}", self.depth if depth is None else depth)
        self._scopes[value.depth].lines.append(f"{value} = {expression}")
        return value

    def define_pure(self, expression: str, depth: int | None = None) -> Value:
        """Like ``define``, but reuses an earlier evaluation that is still in scope."""
        for scope in self._scopes:
            if expression in scope.known:
                return scope.known[expression]
        value = self.define(expression, depth)
        self._scopes[value.depth].known[expression] = value
        return value

    def declare_variable(self, kind: str) -> Value:
        """Returns a variable's address. LLVM puts it in a register only if it is declared first."""
        slot = Value(f"%{self.make_name()}")
        self._scopes[0].lines.insert(0, f"{slot} = alloca {kind}")
        return slot

    def call(self, intrinsic: str, result: str, *arguments: tuple[str, object]) -> Value:
        """Calls a pure intrinsic on ``(type, value)`` arguments."""
        types = ", ".join(kind for kind, _ in arguments)
        self.declarations.add(f"declare {result} @{intrinsic}({types})")
        values = ", ".join(f"{kind} {value}" for kind, value in arguments)
        return self.define_pure(f"call {result} @{intrinsic}({values})")

    @contextmanager
    def nest(self) -> Iterator[list[str]]:
        """Opens a scope. The caller emits the yielded lines once it has closed."""
        self._scopes.append(_Scope())
        yield self._scopes[-1].lines
        self._scopes.pop()

    @contextmanager
    def generate(self) -> Iterator[list[str]]:
        """Makes this the function that values are emitted into. Yields its lines."""
        token = _current.set(self)
        try:
            yield self._scopes[0].lines
        finally:
            _current.reset(token)


_current: ContextVar[Function] = ContextVar("function")


def current_function() -> Function:
    return _current.get()

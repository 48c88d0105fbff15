"""Loops, branches and the variables that they change.

The loops are generators whose body runs once in Python, so never leave one with ``break``.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from flax_xla_ops._lowering.codegen.function import Value, current_function
from flax_xla_ops._lowering.codegen.index import Bool, Condition, Index, Int, to_value
from flax_xla_ops._lowering.codegen.vector import Operand, Vector, vector_type


def loop(start: Int, stop: Int, step: int = 1) -> Iterator[Int]:
    """Loops over ``range(start, stop, step)`` at run time."""
    length = stop - start
    if isinstance(length, int) and length <= step:
        yield from [start] * (length > 0)
        return
    function = current_function()
    first, end, name = to_value(start), to_value(stop), function.make_name()
    with function.nest() as body:
        yield Index.of(Value(f"%{name}", function.depth))
    runs = "true" if isinstance(length, int) else function.define(f"icmp slt i64 {first}, {end}")
    function.emit(
        f"br i1 {runs}, label %{name}.enter, label %{name}.exit",
        f"{name}.enter:",
        f"br label %{name}.body",
        f"{name}.body:",
        f"%{name} = phi i64 [{first}, %{name}.enter], [%{name}.next, %{name}.latch]",
        *body,
        f"br label %{name}.latch",
        f"{name}.latch:",
        f"%{name}.next = add nsw i64 %{name}, {step}",
        f"%{name}.more = icmp slt i64 %{name}.next, {end}",
        f"br i1 %{name}.more, label %{name}.body, label %{name}.exit",
        f"{name}.exit:",
    )


def grid(*sizes: Int) -> Iterator[tuple[Int, ...]]:
    """Loops over every coordinate of an array of shape ``sizes``, at run time."""
    if not sizes:
        yield ()
        return
    for first in loop(0, sizes[0]):
        for rest in grid(*sizes[1:]):
            yield first, *rest


def blocks(total: int, size: int) -> Iterator[tuple[Int, int]]:
    """Yields the start and size of each block: a loop over the full ones, then any remainder."""
    full = total - total % size
    for start in loop(0, full, size):
        yield start, size
    if full < total:
        yield full, total - full


@contextmanager
def when(condition: Bool) -> Iterator[None]:
    """Runs the body at run time only if ``condition`` holds."""
    function = current_function()
    with function.nest() as body:
        yield
    flag = condition.value if isinstance(condition, Condition) else str(condition).lower()
    name = function.make_name()
    function.emit(
        f"br i1 {flag}, label %{name}.then, label %{name}.end",
        f"{name}.then:",
        *body,
        f"br label %{name}.end",
        f"{name}.end:",
    )


class Register:
    """A vector that changes inside loops or branches."""

    def __init__(self, initial: Operand = 0.0) -> None:
        self._slot = current_function().declare_variable(vector_type())
        self.set(initial)

    def get(self) -> Vector:
        return Vector(current_function().define(f"load {vector_type()}, ptr {self._slot}"))

    def set(self, x: Operand) -> None:
        current_function().emit(f"store {vector_type()} {Vector.of(x).value}, ptr {self._slot}")


class Counter:
    """An index that changes inside loops or branches."""

    def __init__(self, initial: Int = 0) -> None:
        self._slot = current_function().declare_variable("i64")
        self.set(initial)

    def get(self) -> Index:
        return Index.of(current_function().define(f"load i64, ptr {self._slot}"))

    def set(self, x: Int) -> None:
        current_function().emit(f"store i64 {to_value(x)}, ptr {self._slot}")

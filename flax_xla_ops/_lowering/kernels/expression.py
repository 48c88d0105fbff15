"""A kernel's operand as elementwise work on strided arrays, which the kernel does as it loads."""

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from flax_xla_ops._lowering.codegen.conversions import round_to
from flax_xla_ops._lowering.codegen.index import Int
from flax_xla_ops._lowering.codegen.vector import Mask, Vector, extreme, fma, where
from flax_xla_ops._lowering.codegen.view import Buffer, Position, View

OPERATIONS: dict[str, Callable[..., Vector | Mask]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negate": operator.neg,
    "abs": abs,
    "maximum": partial(extreme, largest=True),
    "minimum": partial(extreme, largest=False),
    "select": where,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": Vector.equals,
    "NE": lambda a, b: ~a.equals(b),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}
"""What can be fused, by its name in StableHLO. So can ``convert``, between floats."""


@dataclass(frozen=True)
class Leaf:
    """An array in memory, read with these strides. A stride of 0 broadcasts it."""

    source: Hashable
    dtype: np.dtype
    size: int
    strides: tuple[int, ...]
    offset: int = 0


@dataclass(frozen=True)
class Constant:
    value: float
    dtype: np.dtype


@dataclass(frozen=True)
class Operation:
    name: str
    operands: tuple["Expression", ...]
    dtype: np.dtype


Expression: TypeAlias = Leaf | Constant | Operation


def walk(expression: Expression) -> Iterator[Expression]:
    """Yields every node, operands first."""
    if isinstance(expression, Operation):
        for operand in expression.operands:
            yield from walk(operand)
    yield expression


def find_leaves(*expressions: Expression) -> list[Leaf]:
    """Returns the distinct leaves, in a fixed order."""
    nodes = (node for expression in expressions for node in walk(expression))
    return list(dict.fromkeys(node for node in nodes if isinstance(node, Leaf)))


def map_leaves(f: Callable[[Leaf], Leaf], expression: Expression) -> Expression:
    if isinstance(expression, Operation):
        return replace(expression, operands=tuple(map_leaves(f, x) for x in expression.operands))
    return f(expression) if isinstance(expression, Leaf) else expression


@dataclass(frozen=True)
class Input:
    """A kernel's operand. It is indexed as a ``View`` is, and computes the elements it loads."""

    expression: Expression
    views: Mapping[Leaf, View]

    @classmethod
    def bind(cls, expression: Expression) -> "Input":
        """Reads each leaf from the kernel's buffer whose number is the leaf's ``source``."""
        views = {}
        for leaf in find_leaves(expression):
            buffer = Buffer(f"%buffer{leaf.source}", leaf.dtype, leaf.size, read_only=True)
            views[leaf] = View(buffer, leaf.strides, leaf.offset)
        return cls(expression, views)

    def at(self, *position: Int) -> "Input":
        return replace(self, views={leaf: x.at(*position) for leaf, x in self.views.items()})

    def shift(self, *position: Int) -> "Input":
        return replace(self, views={leaf: x.shift(*position) for leaf, x in self.views.items()})

    def transpose(self) -> "Input":
        views = {leaf: replace(x, strides=x.strides[::-1]) for leaf, x in self.views.items()}
        return replace(self, views=views)

    @property
    def contiguous_dims(self) -> set[int]:
        """Those of its largest array."""
        views: Sequence[View] = sorted(self.views.values(), key=lambda x: x.buffer.size)
        return views[-1].contiguous_dims if views else set()

    def __getitem__(self, position: Position) -> Vector:
        def evaluate(node: Expression) -> Any:
            if isinstance(node, Operation):
                if node.name == "convert":
                    return round_to(evaluate(node.operands[0]), node.dtype)
                if node.name in ("maximum", "minimum"):  # a constant saves the test for NaN
                    a, b = sorted(node.operands, key=lambda x: isinstance(x, Constant))
                    is_number = isinstance(b, Constant) and not np.isnan(b.value)
                    return OPERATIONS[node.name](evaluate(a), b.value if is_number else evaluate(b))  # type: ignore[union-attr]
                if node.name == "add":  # rounded once, as XLA compiles it
                    for product, other in node.operands, node.operands[::-1]:
                        if isinstance(product, Operation) and product.name == "multiply":
                            return fma(*map(evaluate, (*product.operands, other)))
                return OPERATIONS[node.name](*map(evaluate, node.operands))
            x = self.views[node][position] if isinstance(node, Leaf) else Vector.of(node.value)
            return x > 0 if node.dtype == bool else x

        root = self.expression
        # As XLA does, arithmetic on low-precision floats keeps its extra bits until the end.
        is_rounded = not isinstance(root, Operation) or root.name == "convert"
        return evaluate(root) if is_rounded else round_to(evaluate(root), root.dtype)

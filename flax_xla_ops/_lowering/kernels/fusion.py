"""Finds the elementwise work and changes of layout that make a kernel's operands.

While a kernel is lowered, the StableHLO that produces its operands already exists. The kernel
repeats that work as it loads them, and XLA drops the original if nothing else reads it. So a
bias, a normalisation, an activation, a residual sum and their gradients need no pass of their own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

from flax_xla_ops._core.types import Shape
from flax_xla_ops._lowering.codegen.compiler import name_prefix
from flax_xla_ops._lowering.codegen.view import row_major_strides
from flax_xla_ops._lowering.kernels.expression import (
    OPERATIONS,
    Constant,
    Expression,
    Leaf,
    Operation,
    find_leaves,
    map_leaves,
    walk,
)

# Each reader repeats the work, so past these limits it is cheaper to let XLA store the result.
_MAX_LARGE_ARRAYS, _MAX_OPERATIONS = 2, 24
_MAX_DEPTH = 48

TRANSPOSE_KERNEL = "swap_last_dims"

_DTYPES = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16", "i1": "bool"}
_DTYPES |= {"ui8": "uint8", "ui16": "uint16", "ui32": "uint32"}


class _Call(NamedTuple):
    """A ``func.call`` that is being looked into, and the one around it."""

    op: Any
    outer: "_Call | None"


class Fuser:
    """Reads the operands of one kernel as expressions.

    Args:
        module: The module that is being lowered.
        dtype: The float type that the kernel computes in.
    """

    def __init__(self, module: ir.Module, dtype: np.dtype) -> None:
        self._functions, self._dtype = ir.SymbolTable(module.operation), dtype
        self._known: dict[tuple[ir.Value, _Call | None], Expression | None] = {}

    def read(self, value: ir.Value) -> Expression:
        """Returns an expression for ``value``. The sources of its leaves are MLIR values."""
        expression = self._read(value, None, 0)
        assert expression is not None
        return expression

    def load(self, value: ir.Value) -> Expression:
        """Returns ``value`` as an array in memory, with nothing fused."""
        leaf = self._load(value, None)
        assert leaf is not None
        return leaf

    def _read(self, value: Any, call: _Call | None, depth: int) -> Expression | None:
        """Returns ``None`` for a value that cannot be loaded, nor computed from what can."""
        if (value, call) not in self._known:
            fused = self._read_producer(value, call, depth + 1) if depth < _MAX_DEPTH else None
            self._known[value, call] = fused or self._load(value, call)
        return self._known[value, call]

    def _load(self, value: Any, call: _Call | None) -> Leaf | None:
        """Returns ``value`` as an array in memory, if the kernel's own function can reach it."""
        if call is None:
            shape, dtype = tuple(value.type.shape), _get_dtype(value)
            if dtype is None or dtype.itemsize > self._dtype.itemsize:
                return None
            strides = (0 if n == 1 else s for n, s in zip(shape, row_major_strides(shape)))  # noqa: B905
            return Leaf(value, dtype, math.prod(shape), tuple(strides))
        body = self._get_body(call.op)
        outside = dict(zip(body.arguments, call.op.operands, strict=True))
        outside = dict(zip(_get_returned(body), call.op.results, strict=True)) | outside
        return self._load(outside[value], call.outer) if value in outside else None

    def _read_producer(self, value: Any, call: _Call | None, depth: int) -> Expression | None:
        if isinstance(value.owner, ir.Block):
            if call is None:
                return None
            argument = call.op.operands[list(value.owner.arguments).index(value)]
            return self._read(argument, call.outer, depth)
        op, dtype = value.owner.operation, _get_dtype(value)
        name, shape = op.name.removeprefix("stablehlo."), tuple(value.type.shape)
        if name == "func.call":
            returned = _get_returned(self._get_body(op))[list(op.results).index(value)]
            return self._read(returned, _Call(op, call), depth)
        if dtype is None or dtype.itemsize > self._dtype.itemsize:
            return None
        if name == "constant":
            return _read_splat(op.attributes["value"], dtype)
        if name == "custom_call" and _is_transpose_kernel(op):
            name = TRANSPOSE_KERNEL
        if name in _LAYOUT_RULES:
            source = op.operands[0]
            expression = self._read(source, call, depth)
            if isinstance(expression, Operation) and math.prod(shape) > _count_elements(source):
                # Otherwise each copy would compute it again.
                expression = self._load(source, call) or expression
            rule = partial(_LAYOUT_RULES[name], op, tuple(source.type.shape), shape)
            return expression and _change_layout(rule, expression)
        if name == "compare":
            name = str(op.attributes["comparison_direction"]).split()[-1].rstrip(">")
            if "TOTALORDER" in str(op.attributes["compare_type"] if len(op.attributes) > 1 else ""):
                return None
        if name not in (*OPERATIONS, "convert") or not self._is_supported(name, op):
            return None
        operands = [self._read(operand, call, depth) for operand in op.operands]
        if None in operands:
            return None
        operation = Operation(name, tuple(filter(None, operands)), dtype)
        return operation if _is_worth_fusing(operation, shape) else None

    def _is_supported(self, name: str, op: Any) -> bool:
        """Returns whether the operands are booleans for logic, and otherwise suitable floats."""
        values = [*op.operands[name == "select" :]]
        if name in ("and", "or", "not"):
            return all(_get_dtype(value) == np.dtype(bool) for value in values)
        if op.name == "stablehlo.convert":
            values += op.results
        if name == "select" and op.operands[0].type.shape != op.operands[1].type.shape:
            return False
        floats = (
            [self._dtype] if self._dtype == np.float64 else [self._dtype, "float16", "bfloat16"]
        )
        return all(str(_get_dtype(value)) in map(str, floats) for value in values)

    def _get_body(self, call: Any) -> Any:
        return self._functions[call.attributes["callee"].value].regions[0].blocks[0]


def _is_transpose_kernel(op: Any) -> bool:
    return str(op.attributes["call_target_name"].value).startswith(name_prefix(TRANSPOSE_KERNEL))


def _get_returned(body: Any) -> list[ir.Value]:
    return list(body.operations[len(body.operations) - 1].operands)


def _get_dtype(value: Any) -> np.dtype | None:
    name = _DTYPES.get(str(value.type.element_type))
    return None if name is None else jnp.dtype(name)


def _count_elements(value: Any) -> int:
    return math.prod(value.type.shape)


def _read_splat(attribute: Any, dtype: np.dtype) -> Constant | None:
    if not isinstance(attribute, ir.DenseElementsAttr) or not attribute.is_splat:
        return None
    return Constant(float(attribute.get_splat_value().value), dtype)  # type: ignore[attr-defined]


def _is_worth_fusing(operation: Operation, shape: Shape) -> bool:
    def count_read(leaf: Leaf) -> int:
        return math.prod(n for n, stride in zip(shape, leaf.strides, strict=True) if stride)

    large = [leaf for leaf in find_leaves(operation) if count_read(leaf) == math.prod(shape)]
    layouts = {tuple(stride == 1 for stride in leaf.strides) for leaf in large}
    operations = {node for node in walk(operation) if isinstance(node, Operation)}
    return (
        len(large) <= _MAX_LARGE_ARRAYS and len(layouts) <= 1 and len(operations) <= _MAX_OPERATIONS
    )


def _change_layout(
    rule: Callable[[Leaf], Leaf | None], expression: Expression
) -> Expression | None:
    moved = {leaf: rule(leaf) for leaf in find_leaves(expression)}
    return None if None in moved.values() else map_leaves(lambda x: moved[x] or x, expression)


def _get_integers(op: Any, name: str) -> Sequence[int]:
    return list(ir.DenseI64ArrayAttr(op.attributes[name]))


def _broadcast(op: Any, before: Shape, after: Shape, leaf: Leaf) -> Leaf:
    strides = dict(zip(_get_integers(op, "broadcast_dimensions"), leaf.strides, strict=True))
    return replace(leaf, strides=tuple(strides.get(dim, 0) for dim in range(len(after))))


def _transpose(op: Any, before: Shape, after: Shape, leaf: Leaf) -> Leaf:
    return replace(leaf, strides=tuple(leaf.strides[d] for d in _get_integers(op, "permutation")))


def _swap_last_dims(op: Any, before: Shape, after: Shape, leaf: Leaf) -> Leaf:
    batch, rows, columns = leaf.strides
    return replace(leaf, strides=(batch, columns, rows))


def _reverse(op: Any, before: Shape, after: Shape, leaf: Leaf) -> Leaf:
    dims = _get_integers(op, "dimensions")
    offset = leaf.offset + sum((before[dim] - 1) * leaf.strides[dim] for dim in dims)
    strides = tuple(-stride if dim in dims else stride for dim, stride in enumerate(leaf.strides))
    return replace(leaf, strides=strides, offset=offset)


def _slice(op: Any, before: Shape, after: Shape, leaf: Leaf) -> Leaf:
    starts, steps = _get_integers(op, "start_indices"), _get_integers(op, "strides")
    offset = leaf.offset + sum(i * stride for i, stride in zip(starts, leaf.strides, strict=True))
    dims = zip(after, leaf.strides, steps, strict=True)
    return replace(leaf, strides=tuple(s * step * (n > 1) for n, s, step in dims), offset=offset)


def _reshape(op: Any, before: Shape, after: Shape, leaf: Leaf) -> Leaf | None:
    """Returns ``None`` if the new shape merges dimensions that are not evenly spaced."""
    old = [(n, stride) for n, stride in zip(before, leaf.strides, strict=True) if n > 1]
    strides: list[int] = []
    left, step = 1, 0  # the innermost run of evenly spaced elements that is not yet used
    for size in reversed(after):
        while left % size:
            n, stride = old.pop()
            if left > 1 and stride != left * step:
                return None
            left, step = left * n, step if left > 1 else stride
        strides.insert(0, step * (size > 1))
        left, step = left // size, step * size
    return replace(leaf, strides=tuple(strides))


_LAYOUT_RULES: dict[str, Callable[[Any, Shape, Shape, Leaf], Leaf | None]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "reverse": _reverse,
    "slice": _slice,
    "transpose": _transpose,
    TRANSPOSE_KERNEL: _swap_last_dims,
}

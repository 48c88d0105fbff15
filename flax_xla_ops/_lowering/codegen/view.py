"""Strided views of a kernel's buffers, which load and store vectors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flax_xla_ops._lowering.codegen.control import blocks, when
from flax_xla_ops._lowering.codegen.conversions import STORAGE_TYPES, decode, encode
from flax_xla_ops._lowering.codegen.function import Value, current_function
from flax_xla_ops._lowering.codegen.index import Condition, Index, Int, select, to_value
from flax_xla_ops._lowering.codegen.vector import Operand, Vector, shuffle, splat, vector_type


class Lanes(NamedTuple):
    """Neighbouring positions along one dimension, each for one lane. The other lanes load 0."""

    start: Int
    size: int


Position: TypeAlias = Int | Lanes | tuple[Int | Lanes, ...]


def vectors(size: int) -> Iterator[Lanes]:
    """Loops over a dimension of ``size``, a vector at a time."""
    return (Lanes(*block) for block in blocks(size, current_function().lanes))


def vector_blocks(size: int, count: int) -> Iterator[list[Lanes]]:
    """Loops over a dimension of ``size``, ``count`` vectors at a time."""
    lanes = current_function().lanes
    for start, width in blocks(size, count * lanes):
        yield [Lanes(start + i, min(lanes, width - i)) for i in range(0, width, lanes)]


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class Buffer:
    """Memory for ``size`` elements, which starts ``start`` bytes past the pointer ``base``."""

    base: str
    dtype: np.dtype
    size: int
    start: int = 0
    read_only: bool = False


@dataclass(frozen=True)
class View:
    """An array in a buffer.

    ``view[row, Lanes(column, 8)]`` is a vector of 8 neighbours, and can be assigned to. With no
    ``Lanes`` in its position, one element is loaded into every lane, or stored from the first.
    """

    buffer: Buffer
    strides: tuple[int, ...]
    offset: Int = 0

    def at(self, *position: Int) -> "View":
        """Fixes the leading dimensions, and returns a view of the rest."""
        return replace(self.shift(*position), strides=self.strides[len(position) :])

    def take(self, dim: int, index: Int) -> "View":
        """Fixes one dimension, and returns a view of the others."""
        strides = (*self.strides[:dim], *self.strides[dim + 1 :])
        return replace(self.advance(index * self.strides[dim]), strides=strides)

    def shift(self, *position: Int) -> "View":
        """Moves the origin to ``position`` along the leading dimensions."""
        return self.advance(self.locate(*position))

    def locate(self, *position: Int) -> Int:
        """Returns how many elements past the origin ``position`` is."""
        return sum(i * stride for i, stride in zip(position, self.strides, strict=False))

    def advance(self, elements: Int) -> "View":
        """Moves the origin by a distance that ``locate`` has given."""
        return replace(self, offset=self.offset + elements)

    @property
    def contiguous_dims(self) -> set[int]:
        return {dim for dim, stride in enumerate(self.strides) if stride == 1}

    def __getitem__(self, position: Position) -> Vector:
        offset, stride, size = self._resolve(position)
        element, lanes = self._element, current_function().lanes
        if stride == 0:
            stored = splat(self._load(element, offset, 1), element)
        elif stride == 1:
            return self._load_and_pick(offset, size, [min(lane, size) for lane in range(lanes)])
        else:
            stored = Value("zeroinitializer")
            for lane in range(size):
                scalar = self._load(element, offset + lane * stride, 1)
                stored = current_function().define_pure(
                    f"insertelement {vector_type(element)} {stored}, {element} {scalar}, i32 {lane}"
                )
        return decode(stored, self.buffer.dtype)

    def pick(self, position: tuple[Int, ...], distances: Sequence[int]) -> Vector:
        """Loads the elements at these small distances after ``position``, one for each lane.

        It reads a power of two of them, so the buffer needs that much room.
        """
        size = 1 << max(distances).bit_length()
        return self._load_and_pick(self._resolve(position)[0], size, distances)

    def __setitem__(self, position: Position, x: Operand) -> None:
        offset, stride, size = self._resolve(position)
        stored, kind = encode(Vector.of(x), self.buffer.dtype), vector_type(self._element)
        runs = [range(size)] if stride == 1 else [range(lane, lane + 1) for lane in range(size)]
        for run in runs:
            is_whole = len(run) == current_function().lanes
            part = stored if is_whole else shuffle(stored, kind, run)
            address = offset + run.start * stride
            self._store(vector_type(self._element, len(run)), part, address, len(run))

    def prefetch(self, element: Int) -> None:
        """Asks for an element of the buffer to be cached. One that is out of bounds is ignored."""
        function, start = current_function(), self.buffer.start
        offset = to_value(element * self.buffer.dtype.itemsize + start)
        address = function.define(f"getelementptr i8, ptr {self.buffer.base}, i64 {offset}")
        function.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        function.emit(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)")

    def load_index(self, *position: Int) -> Index:
        """Loads an element of an int64 array."""
        return Index.of(self._load("i64", self._resolve(position)[0], 1))

    def store_index(self, *position: Int, value: Int) -> None:
        self._store("i64", to_value(value), self._resolve(position)[0], 1)

    @property
    def _element(self) -> str:
        return STORAGE_TYPES[self.buffer.dtype.name]

    def _resolve(self, position: Position) -> tuple[Int, int, int]:
        """Returns the first element's offset, the distance between lanes, and their number."""
        indices: Any = position if type(position) is tuple else (position,)  # Lanes is a tuple too
        offset, step, size = self.offset, 0, 1
        for i, stride in zip(indices, self.strides, strict=True):
            if isinstance(i, Lanes):
                step, size = stride, i.size
            offset += (i.start if isinstance(i, Lanes) else i) * stride
        return offset, step, size

    def _load_and_pick(self, offset: Int, size: int, lanes: Sequence[int]) -> Vector:
        kind = vector_type(self._element, size)
        stored = self._load(kind, offset, size)
        if list(lanes) != list(range(size)):
            stored = shuffle(stored, kind, lanes)
        return decode(stored, self.buffer.dtype)

    def _load(self, kind: str, offset: Int, size: int) -> Value:
        function = current_function()
        define = function.define_pure if self.buffer.read_only else function.define
        return define(f"load {kind}, ptr {self._address(offset, size)}, align 1")

    def _store(self, kind: str, value: Value, offset: Int, size: int) -> None:
        assert not self.buffer.read_only
        current_function().emit(f"store {kind} {value}, ptr {self._address(offset, size)}, align 1")

    def _address(self, offset: Int, size: int) -> Value:
        function, itemsize = current_function(), self.buffer.dtype.itemsize
        if function.target.checked:
            offset = self._check(offset, size)
        terms, constant = (
            (offset.terms, offset.constant) if isinstance(offset, Index) else ((), offset)
        )
        # One step for each term, outermost first, so that each is taken outside the inner loops.
        steps = [to_value(Index(((value, factor * itemsize),))) for value, factor in terms]
        pointer = Value(self.buffer.base)
        for step in Value(str(self.buffer.start)), *steps, Value(str(constant * itemsize)):
            if step.name != "0":
                expression = f"getelementptr i8, ptr {pointer}, i64 {step}"
                pointer = function.define_pure(expression, max(pointer.depth, step.depth))
        return pointer

    def _check(self, offset: Int, size: int) -> Int:
        """Returns ``offset`` if it is in bounds. Otherwise it makes the call fail."""
        function = current_function()
        limit = max(self.buffer.size - size + 1, 0)
        outside = Condition(function.define_pure(f"icmp uge i64 {to_value(offset)}, {limit}"))
        with when(outside):
            function.emit("store atomic i64 1, ptr %failed monotonic, align 8")
        return select(outside, 0, offset)

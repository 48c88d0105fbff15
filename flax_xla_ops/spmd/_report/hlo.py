"""Finds the collectives in the HLO text of a compiled program, in one pass over it."""

import functools
import graphlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops.spmd._report.replica_groups import (
    QUOTED_AXIS,
    extract_groups,
    find_spanned_axes,
    parse_integers,
)

_COLLECTIVES = frozenset(
    {
        "all-gather",
        "all-reduce",
        "all-to-all",
        "collective-broadcast",
        "collective-permute",
        "ragged-all-to-all",
        "recv",
        "reduce-scatter",
    }
)
_QUOTED = r'"((?:[^"\\]|\\.)*+)"'
_STRINGS = re.compile(f"{QUOTED_AXIS}|{_QUOTED}")
_NAME = re.compile(r"%([\w.-]+)")
_OPCODE = re.compile(r" ([a-z][a-z0-9-]*+)\(")
_CALLEES = re.compile(r", (body|condition|to_apply|calls|\w+_computations?)=(\{[^}]*+\}|[^,]++)")
_TRIP_COUNT = re.compile(r'[{,] ?"known_trip_count": ?\{(?:"n": ?"?(\d+))?')
_ARRAY_SHAPE = re.compile(r"\b(?:pred|[a-z]++(\d++)\w*+)\[([^\]]*+)\]")

_Tables = dict[str, dict[int, str]]
"""The module's tables of source locations, each from a row's number to its text."""


class Executions(NamedTuple):
    """How often a computation executes. A loop of unknown length counts as one trip."""

    times: int = 0
    unknown_trips: bool = False
    conditional: bool = False


class CollectiveInstruction(NamedTuple):
    """One collective in an HLO module. ``source`` is empty if XLA recorded none."""

    op: str
    axes: tuple[str, ...]
    bytes: int
    executions: Executions
    source: str
    scope: str


class _Instruction(NamedTuple):
    name: str
    opcode: str
    shape: str
    attributes: str
    """Everything after the opcode, including the operands."""


@dataclass
class _Computation:
    collectives: list[_Instruction] = field(default_factory=list)
    callees: list[tuple[str, Executions]] = field(default_factory=list)
    first_user: dict[str, str] = field(default_factory=dict)
    """For each collective, the attributes of its first user that has a source line."""


def find_collectives(
    text: str, mesh_shape: Mapping[str, int], libraries: tuple[str, ...]
) -> list[CollectiveInstruction]:
    """Returns the collectives that can execute in an HLO module.

    Args:
        text: The module, after partitioning.
        mesh_shape: The size of each axis. HLO numbers devices by their position in the mesh, so
            the order of their ids does not matter.
        libraries: Directories whose files are given as a source only if no other file is.
    """
    tables, computations, entry = _parse_module(text)
    frames = _resolve_stack_frames(tables, libraries)
    spanned_axes = functools.cache(lambda groups: find_spanned_axes(groups, mesh_shape))
    collectives = []
    for computation_name, executions in _count_executions(computations, entry).items():
        if not executions.times:
            continue
        computation = computations[computation_name]
        for name, opcode, shape, attributes in computation.collectives:
            source = _read_source(attributes, frames)
            collectives.append(
                CollectiveInstruction(
                    op=opcode.removesuffix("-start"),
                    axes=spanned_axes(extract_groups(attributes)),
                    bytes=_count_bytes(_result_shape(opcode, shape)),
                    executions=executions,
                    source=source or _read_source(computation.first_user.get(name, ""), frames),
                    scope=_read_string("op_name", attributes),
                )
            )
    return collectives


def _parse_module(text: str) -> tuple[_Tables, dict[str, _Computation], str]:
    """Returns the tables of source locations, the computations, and the entry's name."""
    tables: _Tables = defaultdict(dict)
    computations: dict[str, _Computation] = defaultdict(_Computation)
    section = entry = ""
    for line in text.split("\n"):
        if line.isalpha():
            section = line
        elif line[:1].isdigit():
            number, _, row = line.partition(" ")
            tables[section][int(number)] = row
        elif header := re.match(r"(ENTRY )?%([\w.-]+) ", line):
            section = header[2]
            entry = section if header[1] else entry
        elif line.startswith(" ") and (opcode := _OPCODE.search(line)):
            name, _, shape = line[: opcode.start()].partition(" = ")
            instruction = _Instruction(
                name.rpartition("%")[2], opcode[1], shape, line[opcode.end() :]
            )
            _add_instruction(computations[section], instruction)
    if not entry:
        raise ValueError(
            "The compiled program's text has no entry computation, so its collectives cannot "
            "be read. Compile it for a backend that prints HLO: a CPU, GPU or TPU."
        )
    return tables, computations, entry


def _add_instruction(computation: _Computation, instruction: _Instruction) -> None:
    name, opcode, _, attributes = instruction
    unquoted = _STRINGS.sub("", attributes)  # A scope's name may look like any HLO syntax.
    if computation.first_user and "stack_frame_id=" in unquoted:
        for operand in _NAME.findall(unquoted):
            if computation.first_user.get(operand) == "":
                computation.first_user[operand] = attributes
    if opcode.removesuffix("-start") in _COLLECTIVES:
        if "is_host_transfer=true" not in unquoted:
            computation.collectives.append(instruction)
            computation.first_user[name] = ""
    elif not opcode.endswith(("-update", "-done")):  # These may repeat their start's callee.
        computation.callees.extend(_find_callees(opcode, unquoted, attributes))


def _find_callees(opcode: str, unquoted: str, attributes: str) -> Iterator[tuple[str, Executions]]:
    """Yields each computation that an instruction calls, and how often it does so."""
    for role, names in _CALLEES.findall(unquoted):
        final_test = role == "condition"  # A loop's condition runs once more than its body.
        if opcode != "while":
            executions = Executions(1, conditional=opcode == "conditional")
        elif trips := _TRIP_COUNT.search(attributes):
            executions = Executions(int(trips[1] or 0) + final_test)
        else:
            executions = Executions(1 + final_test, unknown_trips=True)
        yield from ((name, executions) for name in _NAME.findall(names))


def _count_executions(computations: dict[str, _Computation], entry: str) -> dict[str, Executions]:
    """Counts each computation's executions. Callers go first, so each callee is visited once."""
    graph = {name: [callee for callee, _ in c.callees] for name, c in computations.items()}
    totals = {entry: Executions(1)}
    for name in reversed(list(graphlib.TopologicalSorter(graph).static_order())):
        caller = totals.get(name, Executions())
        if not caller.times:
            continue
        for callee, per_call in computations[name].callees:
            so_far = totals.get(callee, Executions())
            totals[callee] = Executions(
                so_far.times + caller.times * per_call.times,
                so_far.unknown_trips or caller.unknown_trips or per_call.unknown_trips,
                so_far.conditional or caller.conditional or per_call.conditional,
            )
    return totals


def _result_shape(opcode: str, shape: str) -> str:
    """Returns the received part of ``shape``. An asynchronous op's also has operands and flags."""
    if opcode == "recv":
        return _split_tuple(shape)[0]
    only_results = opcode == "all-reduce-start" and not shape.startswith("((")
    return _split_tuple(shape)[1] if opcode.endswith("-start") and not only_results else shape


def _split_tuple(shape: str) -> list[str]:
    """Splits a tuple shape at its outermost commas."""
    depth, starts = 0, [0]
    for index, character in enumerate(shape):
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 1:
            starts.append(index)
    return [shape[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]


def _count_bytes(shape: str) -> int:
    arrays = _ARRAY_SHAPE.findall(shape)
    bits = (int(width or 8) * math.prod(parse_integers(dims)) for width, dims in arrays)
    return sum(ceil_div(size, 8) for size in bits)


def _resolve_stack_frames(tables: _Tables, libraries: tuple[str, ...]) -> dict[int, str]:
    """Maps each stack frame to its innermost line outside ``libraries``, or else its outermost."""
    files = {number: _unescape(row[1:-1]) for number, row in tables["FileNames"].items()}
    stack = tables["StackFrames"]
    # The first frame has no parent. XLA prints that as 1, and every other parent 1 too high.
    shift = _read_int("parent_frame_id", stack.get(1, ""))
    sources: dict[int, str] = {}
    for number, row in stack.items():
        location = tables["FileLocations"][_read_int("file_location_id", row)]
        file = files[_read_int("file_name_id", location)]
        outer = sources.get(_read_int("parent_frame_id", row) - shift)
        own = f"{file}:{_read_int('line', location)}"
        sources[number] = outer if outer and file.startswith(libraries) else own
    return sources


def _read_source(attributes: str, frames: dict[int, str]) -> str:
    unquoted = _STRINGS.sub("", attributes)
    if file := _read_string("source_file", attributes):
        return f"{file}:{_read_int('source_line', unquoted)}"
    return frames.get(_read_int("stack_frame_id", unquoted), "")


def _read_int(key: str, text: str) -> int:
    match = re.search(rf"\b{key}=(\d+)", text)
    return int(match[1]) if match else 0


def _read_string(key: str, text: str) -> str:
    match = re.search(rf"\b{key}={_QUOTED}", text)
    return _unescape(match[1]) if match else ""


def _unescape(text: str) -> str:
    """Decodes C escapes, in which XLA writes UTF-8 one byte at a time."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")

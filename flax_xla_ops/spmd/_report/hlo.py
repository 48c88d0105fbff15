"""Finds the collectives in the text of a compiled program, in one pass over it."""

import functools
import graphlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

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
_AXIS = r"'((?:[^'\\]|\\.)*+)'"
_STRINGS = re.compile(f"{_AXIS}|{_QUOTED}")
_NAME = re.compile(r"%([\w.-]+)")
_OPCODE = re.compile(r" ([a-z][a-z0-9-]*+)\(")
_CALLEES = re.compile(r", (body|condition|to_apply|calls|\w+_computations?)=(\{[^}]*+\}|[^,]++)")
_TRIPS = re.compile(r'[{,] ?"known_trip_count": ?\{(?:"n": ?"?(\d+))?')
_ARRAY = re.compile(r"\b(?:pred|[a-z]++(\d++)\w*+)\[([^\]]*+)\]")
_LISTED = r"\{(?:\{[\d, ]*+\},? ?)*+\}"
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_ON_MESH = (
    rf"mesh\[(?P<sizes>(?:{_AXIS}|[^'\]])*+)\](?:, ?device_ids=\((?P<ids>[^{{]*)\))? ?"
    rf"\{{(?P<over>(?:{_AXIS}|[^'}}])*+)\}}"
)
_GROUPS = re.compile(
    rf'(?:replica_groups|source_target_pairs)="?({_LISTED}|\[[\d,]+\]<={_IOTA}|{_ON_MESH})'
)


class Runs(NamedTuple):
    """How often something runs. A loop of unknown length counts as one trip."""

    times: int = 0
    unknown_trips: bool = False
    conditional: bool = False


class Transfer(NamedTuple):
    """One collective instruction. ``source`` is empty if XLA kept none."""

    op: str
    axes: tuple[str, ...]
    bytes: int
    runs: Runs
    source: str
    scope: str


@dataclass
class _Computation:
    collectives: list[tuple[str, str, str, str]] = field(default_factory=list)
    """The name, opcode, shape and attributes of each."""
    callees: list[tuple[str, Runs]] = field(default_factory=list)
    first_use: dict[str, str] = field(default_factory=dict)
    """For a collective, the attributes of the first instruction with a source that reads it."""


def transfers(text: str, mesh: Mapping[str, int], libraries: tuple[str, ...]) -> list[Transfer]:
    """The collectives that can run in the HLO module ``text``.

    Args:
        text: The module, after partitioning.
        mesh: Each axis's size. HLO numbers devices by their place in the mesh, so their
            own order does not matter.
        libraries: Directories whose files are a source only if no other file is.
    """
    tables, computations, entry = _parse(text)
    frames = _sources(tables, libraries)
    axes = functools.cache(lambda groups: _axes(groups, mesh))
    found = []
    for caller, runs in _runs(computations, entry).items():
        computation = computations[caller]
        for name, opcode, shape, attributes in computation.collectives if runs.times else ():
            groups = _GROUPS.search(attributes.partition(", metadata={")[0])
            source = _source(attributes, frames)
            found.append(
                Transfer(
                    op=opcode.removesuffix("-start"),
                    axes=axes(groups[1] if groups else "{}"),
                    bytes=_bytes(_result(opcode, shape)),
                    runs=runs,
                    source=source or _source(computation.first_use.get(name, ""), frames),
                    scope=_string("op_name", attributes),
                )
            )
    return found


def _parse(text: str) -> tuple[dict[str, dict[int, str]], dict[str, _Computation], str]:
    """The tables of source locations, the computations, and the name of the entry."""
    tables: dict[str, dict[int, str]] = defaultdict(dict)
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
            rest = line[opcode.end() :]
            _record(computations[section], name.rpartition("%")[2], opcode[1], shape, rest)
    if not entry:
        raise ValueError(
            "The compiled program's text has no entry computation, so its collectives cannot "
            "be read. Compile it for a backend that prints HLO: a CPU, GPU or TPU."
        )
    return tables, computations, entry


def _record(into: _Computation, name: str, opcode: str, shape: str, attributes: str) -> None:
    bare = _STRINGS.sub("", attributes)  # a scope's name may look like anything
    if into.first_use and "stack_frame_id=" in bare:
        for operand in _NAME.findall(bare):
            if into.first_use.get(operand) == "":
                into.first_use[operand] = attributes
    if opcode.removesuffix("-start") in _COLLECTIVES:
        if "is_host_transfer=true" not in bare:
            into.collectives.append((name, opcode, shape, attributes))
            into.first_use[name] = ""
    elif not opcode.endswith(("-update", "-done")):  # these may name their start's callee again
        into.callees.extend(_callees(opcode, bare, attributes))


def _callees(opcode: str, bare: str, attributes: str) -> Iterator[tuple[str, Runs]]:
    for role, names in _CALLEES.findall(bare):
        if opcode != "while":
            runs = Runs(1, conditional=opcode == "conditional")
        elif trips := _TRIPS.search(attributes):
            runs = Runs(int(trips[1] or 0) + (role == "condition"))  # the last test fails
        else:
            runs = Runs(1 + (role == "condition"), unknown_trips=True)
        yield from ((name, runs) for name in _NAME.findall(names))


def _runs(computations: dict[str, _Computation], entry: str) -> dict[str, Runs]:
    """How often each computation runs. Callers go first, so shared callees are read once."""
    graph = {name: [callee for callee, _ in c.callees] for name, c in computations.items()}
    runs = {entry: Runs(1)}
    for name in reversed(list(graphlib.TopologicalSorter(graph).static_order())):
        outer = runs.get(name, Runs())
        for callee, each in computations[name].callees if outer.times else ():
            before = runs.get(callee, Runs())
            runs[callee] = Runs(
                before.times + outer.times * each.times,
                before.unknown_trips or outer.unknown_trips or each.unknown_trips,
                before.conditional or outer.conditional or each.conditional,
            )
    return runs


def _result(opcode: str, shape: str) -> str:
    """The part of ``shape`` that arrives: an asynchronous op also holds operands and flags."""
    if opcode == "recv":
        return _elements(shape)[0]
    only_results = opcode == "all-reduce-start" and not shape.startswith("((")
    return _elements(shape)[1] if opcode.endswith("-start") and not only_results else shape


def _elements(shape: str) -> list[str]:
    """The outermost elements of a tuple shape."""
    depth, cuts = 0, [0]
    for at, character in enumerate(shape):
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 1:
            cuts.append(at)
    return [shape[start:stop] for start, stop in zip(cuts, [*cuts[1:], None], strict=True)]


def _bytes(shape: str) -> int:
    bits = (int(width or 8) * math.prod(_integers(dims)) for width, dims in _ARRAY.findall(shape))
    return sum(-(-size // 8) for size in bits)


def _axes(spelling: str, mesh: Mapping[str, int]) -> tuple[str, ...]:
    """The axes along which the devices of any one group, or pair, differ."""
    sizes = tuple(mesh.values())
    groups = _groups(spelling) or [list(range(math.prod(sizes)))]
    members = [device for group in groups for device in group]
    leaders = [group[0] for group in groups for _ in group]
    if not mesh or max(members) >= math.prod(sizes):
        return ()
    places = zip(np.unravel_index(members, sizes), np.unravel_index(leaders, sizes), strict=True)
    return tuple(name for name, (a, b) in zip(mesh, places, strict=True) if np.any(a != b))


def _groups(spelling: str) -> list[list[int]]:
    if on_mesh := re.fullmatch(_ON_MESH, spelling):
        return _groups_on_mesh(on_mesh["sizes"], on_mesh["ids"], on_mesh["over"])
    shape, is_iota, devices = spelling.partition("<=")
    if is_iota:
        return _devices(devices).reshape(-1, _integers(shape)[-1]).tolist()
    return [_integers(group) for group in re.findall(r"\{([\d, ]+)\}", spelling)]


def _devices(spelling: str) -> np.ndarray:
    """A list of devices, or ``[2,4]T(1,0)``: a range in that shape, transposed."""
    if not (iota := re.search(_IOTA, spelling)):
        return np.array(_integers(spelling))
    shape, order = _integers(iota[1]), _integers(iota[2] or "")
    devices = np.arange(math.prod(shape)).reshape(shape)
    return (devices.transpose(order) if order else devices).ravel()


def _groups_on_mesh(sizes: str, ids: str | None, over: str) -> list[list[int]]:
    """Groups along axes of a mesh of XLA's own. ``'x':(2)4`` is the 4 in an axis of 2x4x..."""
    shape = {name: int(size) for name, size in re.findall(rf"{_AXIS}=(\d+)", sizes)}
    places = np.arange(math.prod(shape.values()))
    strides = dict(zip(shape, len(places) // np.cumprod(list(shape.values())), strict=True))
    leaders = places.copy()
    for name, before, size in re.findall(rf"{_AXIS}(?::\((\d+)\)(\d+))?", over):
        length = int(size or shape[name])
        stride = strides[name] * shape[name] // (int(before or 1) * length)
        leaders -= places // stride % length * stride
    devices = _devices(ids) if ids else places
    return devices[np.argsort(leaders)].reshape(len(set(leaders)), -1).tolist()


def _sources(tables: dict[str, dict[int, str]], libraries: tuple[str, ...]) -> dict[int, str]:
    """For each stack frame, the innermost line outside ``libraries``, else the outermost."""
    files = {number: _unescaped(row[1:-1]) for number, row in tables["FileNames"].items()}
    stack = tables["StackFrames"]
    # The first frame has no parent. XLA prints that as 1, and every other parent 1 too high.
    shift = _number("parent_frame_id", stack.get(1, ""))
    sources: dict[int, str] = {}
    for number, row in stack.items():
        location = tables["FileLocations"][_number("file_location_id", row)]
        file = files[_number("file_name_id", location)]
        outer = sources.get(_number("parent_frame_id", row) - shift)
        own = f"{file}:{_number('line', location)}"
        sources[number] = outer if outer and file.startswith(libraries) else own
    return sources


def _source(attributes: str, frames: dict[int, str]) -> str:
    bare = _STRINGS.sub("", attributes)
    if file := _string("source_file", attributes):
        return f"{file}:{_number('source_line', bare)}"
    return frames.get(_number("stack_frame_id", bare), "")


def _number(key: str, text: str) -> int:
    found = re.search(rf"\b{key}=(\d+)", text)
    return int(found[1]) if found else 0


def _string(key: str, text: str) -> str:
    found = re.search(rf"\b{key}={_QUOTED}", text)
    return _unescaped(found[1]) if found else ""


def _unescaped(text: str) -> str:
    """Undoes C's escapes, which spell UTF-8 one byte at a time."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def _integers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]

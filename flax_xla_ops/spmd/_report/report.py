"""``report``: what a compiled step sends between devices, and the memory that it needs."""

import html
import inspect
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from flax_xla_ops._core.flat_call import FlatCall
from flax_xla_ops.spmd._report import hlo

_COLUMNS = ("collective", "axes", "each", "count", "total", "source")
_NUMERIC = ("each", "count", "total")


@dataclass(frozen=True)
class Collective:
    """One place where devices exchange data.

    Attributes:
        op: As HLO spells it, such as ``"all-reduce"``.
        axes: The mesh axes that it spans, in the mesh's order.
        bytes: What one execution yields on one device.
        count: Executions in one call, with loop trips. See ``exact``.
        source: The ``file:line`` that caused it, then ``" (backward)"`` in a backward pass.
        scope: The transformations and named scopes around it.
        unknown_trips: It is in a loop of unknown length, of which ``count`` has one trip.
        conditional: It is in a branch, which ``count`` takes every time.
    """

    op: str
    axes: tuple[str, ...]
    bytes: int
    count: int
    source: str
    scope: str = ""
    unknown_trips: bool = False
    conditional: bool = False

    @property
    def total_bytes(self) -> int:
        """``bytes * count``."""
        return self.bytes * self.count

    @property
    def exact(self) -> bool:
        """Whether ``count`` holds whatever the arguments' values are."""
        return not (self.unknown_trips or self.conditional)


@dataclass(frozen=True)
class Memory:
    """Bytes on each device. ``donated`` is part of both ``arguments`` and ``outputs``."""

    arguments: int
    outputs: int
    temporaries: int
    donated: int = 0

    @property
    def total(self) -> int:
        """All of them, with donated buffers counted once."""
        return self.arguments + self.outputs + self.temporaries - self.donated


@dataclass(frozen=True, repr=False)
class Report:
    """What ``report`` found. It prints as a table, and a notebook draws it.

    Attributes:
        collectives: Largest traffic first.
        memory: Bytes on each device.
    """

    collectives: list[Collective]
    memory: Memory

    @property
    def total_bytes(self) -> int:
        """What all the collectives yield on one device in one call. See ``exact``."""
        return sum(c.total_bytes for c in self.collectives)

    @property
    def exact(self) -> bool:
        """False if a collective is in a branch, or in a loop of unknown length."""
        return all(c.exact for c in self.collectives)

    def __repr__(self) -> str:
        rows = [_COLUMNS, *map(_cells, self.collectives)] if self.collectives else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = [">" if name in _NUMERIC else "<" for name in _COLUMNS]
        table = ["  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows]
        parts = ", ".join(f"{name} {_size(size)}" for name, size in self._memory_parts())
        memory = f"Memory per device: {_size(self.memory.total)} ({parts})"
        return "\n".join([*table, *self._summary(), memory])

    def _repr_html_(self) -> str:
        traffic = [(_cells(c), c.total_bytes, c.scope) for c in self.collectives]
        parts = [*self._memory_parts(), ("total", self.memory.total)]
        memory = [((name, _size(size)), size, "") for name, size in parts]
        table = _html_table(_COLUMNS, traffic) if traffic else ""
        summary = "<br>".join(map(html.escape, self._summary()))
        return f"<div>{table}<p>{summary}</p>{_html_table(('memory', 'per device'), memory)}</div>"

    def _memory_parts(self) -> list[tuple[str, int]]:
        parts = [(name, getattr(self.memory, name)) for name in ("arguments", "outputs")]
        parts.append(("temporaries", self.memory.temporaries))
        return [*parts, ("less donated", self.memory.donated)] if self.memory.donated else parts

    def _summary(self) -> list[str]:
        if not self.collectives:
            return ["No collectives."]
        lines = [f"Traffic per device: {_marked(_size(self.total_bytes), *self.collectives)}"]
        if any(c.unknown_trips for c in self.collectives):
            lines.append("? A loop's trip count is unknown. One trip is counted.")
        if any(c.conditional for c in self.collectives):
            lines.append("<= A branch may not run. Every branch is counted.")
        return lines


def report(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles ``fn(*args, **kwargs)`` and lists its collectives and memory. Nothing runs.

    The mesh is JAX's current one, else the one that the arguments lie on. The figures are
    the compiler's: it may merge several collectives, which then share one source, and on
    the CPU it widens narrow floats before it sends them.

    Args:
        fn: A function or a module. One that ``jax.jit`` or ``nnx.jit`` has wrapped keeps
            its shardings, static arguments and donations.
        *args: Pytrees, NNX modules among them, of arrays or ``jax.ShapeDtypeStruct``.
            Other leaves are static. Updates that ``fn`` makes to a module count as
            outputs, and never reach the caller's.
        **kwargs: Likewise.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     x = spmd.shard(jnp.ones((8, 3)), jax.P("data"))
        ...     (found,) = spmd.report(lambda x: x.sum(0), x).collectives
        >>> found.op, found.axes, found.bytes, found.count
        ('all-reduce', ('data',), 12, 1)
    """
    call = FlatCall(fn, args, kwargs)
    if isinstance(fn, jax.stages.Wrapped):
        compiled = fn.lower(*args, **kwargs).compile()
    else:
        compiled = jax.jit(call.results).lower(call.arrays).compile()
    text, sizes = compiled.as_text(), compiled.memory_analysis()
    if text is None or sizes is None:
        raise RuntimeError(
            f"The {jax.default_backend()} backend does not describe its compiled programs. "
            "Make the report on the CPU, with JAX_PLATFORMS=cpu and JAX_NUM_CPU_DEVICES."
        )
    # A function may also bring a mesh of its own, which only the compiled program shows.
    layouts = [getattr(x, "sharding", None) for x in call.arrays]
    layouts += jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    meshes: list[Any] = [jax.sharding.get_abstract_mesh()]
    meshes += [s.mesh for s in layouts if isinstance(s, jax.NamedSharding)]
    axes: Any = next((m.shape for m in meshes if m.size > 1), {})
    collectives = [_collective(found, fn) for found in hlo.transfers(text, axes, library_paths())]
    memory = Memory(
        arguments=sizes.argument_size_in_bytes,
        outputs=sizes.output_size_in_bytes,
        temporaries=sizes.temp_size_in_bytes,
        donated=sizes.alias_size_in_bytes,
    )
    return Report(sorted(collectives, key=lambda c: -c.total_bytes), memory)


def _collective(found: hlo.Transfer, fn: Callable[..., Any]) -> Collective:
    backward = " (backward)" if re.search(r"(?:^|[/(])transpose\(", found.scope) else ""
    return Collective(
        op=found.op,
        axes=found.axes,
        bytes=found.bytes,
        count=found.runs.times,
        source=(found.source or _definition(fn)) + backward,
        scope=found.scope,
        unknown_trips=found.runs.unknown_trips,
        conditional=found.runs.conditional,
    )


def _definition(fn: Callable[..., Any]) -> str:
    """Where ``fn`` starts: XLA moves arguments and outputs without naming a line."""
    code = getattr(inspect.unwrap(getattr(fn, "func", fn)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "unknown"


def _cells(c: Collective) -> tuple[str, ...]:
    count, total = _marked(str(c.count), c), _marked(_size(c.total_bytes), c)
    axes = ",".join(map(str, c.axes)) or "-"
    return c.op, axes, _size(c.bytes), count, total, os.path.basename(c.source)


def _marked(figure: str, *collectives: Collective) -> str:
    if any(c.unknown_trips for c in collectives):
        return f"{figure}?"
    return f"<={figure}" if any(c.conditional for c in collectives) else figure


def _size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size} B"


def _html_table(columns: Sequence[str], rows: Sequence[tuple[Sequence[str], int, str]]) -> str:
    """Each row is its cells, the length of its bar and its tooltip."""
    longest = max(1, *(length for _, length, _ in rows))
    lines = ["<tr>" + "".join(f"<th>{name}</th>" for name in columns) + "<th></th></tr>"]
    for cells, length, tooltip in rows:
        text = "".join(f"<td>{html.escape(cell)}</td>" for cell in cells)
        style = f"width:{120 * length / longest:.0f}px;min-width:1px;height:10px;background:#4c78a8"
        bar = f'<td><div style="{style}"></div></td>'
        lines.append(f'<tr title="{html.escape(tooltip)}">{text}{bar}</tr>')
    return f"<table>{''.join(lines)}</table>"


_LIBRARIES = ("flax_xla_ops", "flax", "jax", "keras", "optax")


def library_paths() -> tuple[str, ...]:
    """The directories of the packages whose code is not the user's."""
    packages = (sys.modules.get(name) for name in _LIBRARIES)
    return tuple(os.path.join(path, "") for p in packages for path in getattr(p, "__path__", ()))

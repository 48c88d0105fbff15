"""What ``accelerate`` swaps in a traced function, and what it leaves."""

import os
import sysconfig
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops.ops._conv.explain import UNCHANGED, explain_eqn
from flax_xla_ops.rewrite._pool_rules import with_padding_joined
from flax_xla_ops.rewrite._rules import ENTERED, has_swap, obstacle, swapped, under_vmap
from flax_xla_ops.spmd._report.report import library_paths


@dataclass(frozen=True)
class Entry:
    """Equal operations from one line of code.

    Attributes:
        op: The stock primitive's name.
        shapes: Its operands' shapes.
        source: The ``file:line`` that called it, or whose gradient it is.
        algorithm: What a swapped convolution runs as. Otherwise ``None``.
        reason: Why it was left, or why that algorithm was chosen.
        count: How often it occurs in the program. A loop's body counts once.
    """

    op: str
    shapes: tuple[tuple[int, ...], ...]
    source: str
    algorithm: str | None = None
    reason: str = ""
    count: int = 1


@dataclass(frozen=True, repr=False)
class Report:
    """What ``accelerate(fn).report`` found, in the program's order. It prints as a table."""

    swapped: list[Entry]
    left: list[Entry]

    def __repr__(self) -> str:
        swapped = _table("swapped", self.swapped, "algorithm")
        return "\n".join([*swapped, *_table("left", self.left, "reason")])


def report_on(jaxpr: Jaxpr) -> Report:
    counts = Counter(_findings(jaxpr, "", mapped=False, closed=None))
    entries = [(done, replace(entry, count=count)) for (done, entry), count in counts.items()]
    return Report([e for done, e in entries if done], [e for done, e in entries if not done])


def _findings(
    jaxpr: Jaxpr, caller: str, mapped: bool, closed: str | None
) -> Iterator[tuple[bool, Entry]]:
    """Whether each is swapped. ``closed`` names a primitive around them that is not entered."""
    for eqn in with_padding_joined(jaxpr.eqns):
        name, reason = eqn.primitive.name, obstacle(eqn)
        within_vmap = mapped or under_vmap(eqn)
        try:
            functions = _functions(eqn)
        except NameError:
            functions, reason = [], "it is rewritten, but its collectives keep it from being listed"
        if not (reason or functions or has_swap(eqn)):
            continue
        shapes = tuple(getattr(x.aval, "shape", ()) for x in eqn.invars)
        entry = Entry(name, shapes, _source(eqn, caller))
        if closed and has_swap(eqn):
            reason = f"it is inside {closed}, which accelerate cannot enter"
        if reason:
            yield False, replace(entry, reason=reason)
        elif eqn.primitive is lax.conv_general_dilated_p:
            yield _convolution(swapped(eqn, within_vmap), entry)
        elif has_swap(eqn):
            yield True, entry
        around = closed or (None if name in ENTERED else name)
        for function in functions:
            yield from _findings(function, entry.source, within_vmap, around)


def _functions(eqn: Any) -> list[Jaxpr]:
    if eqn.primitive.name != "linear_map":
        return list(jaxprs_in_params(eqn.params))
    types, split = [x.aval for x in eqn.invars], eqn.params["split"]
    with eqn.ctx.manager:
        return [jax.make_jaxpr(eqn.params["forward"])(types[:split], types[split:]).jaxpr]


def _convolution(eqn: Any, entry: Entry) -> tuple[bool, Entry]:
    types = (x.aval for x in eqn.invars)
    operands = (jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=t.sharding) for t in types)
    with eqn.ctx.manager:
        choice = explain_eqn(eqn, resolve_mesh(*operands))
    tuned = choice.algorithm != UNCHANGED
    return tuned, replace(
        entry, algorithm=choice.algorithm if tuned else None, reason=choice.reason
    )


def _source(eqn: JaxprEqn, caller: str) -> str:
    """The innermost line of the user's, else the line that called the function around it."""
    standard = sysconfig.get_path("stdlib")
    libraries = library_paths()
    traceback: Any = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        # Traces are cached, so the frames beyond this one may be an earlier caller's.
        if caller and frame.function_name.startswith("trace_to_jaxpr"):
            break
        file = frame.file_name
        if not file.startswith(libraries) and os.path.dirname(file) != standard:
            return f"{file}:{frame.line_num}"
    return caller or "unknown"


def _table(title: str, entries: list[Entry], remark: str) -> list[str]:
    if not entries:
        return [f"Nothing {title}."]
    rows = [(title, "count", "shapes", "source", remark)]
    for entry in entries:
        shapes = " ".join("x".join(map(str, shape)) for shape in entry.shapes if shape)
        source = os.path.basename(entry.source)
        rows.append((entry.op, str(entry.count), shapes, source, getattr(entry, remark) or ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map("{:{}{}}".format, row, "<><<<", widths)).rstrip() for row in rows]

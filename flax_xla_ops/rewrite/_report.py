"""The report of what ``accelerate`` swaps in a traced function, and what it leaves."""

import os
import sysconfig
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from flax_xla_ops._core import compat
from flax_xla_ops._core.jaxprs import get_avals
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.source_paths import find_library_paths
from flax_xla_ops._core.tables import align_columns
from flax_xla_ops._core.types import Shape
from flax_xla_ops._lowering.decisions import STOCK_ALGORITHM
from flax_xla_ops.ops._conv.explain import explain_eqn
from flax_xla_ops.rewrite._pool_rules import fold_pads_into_window_sums
from flax_xla_ops.rewrite._rules import (
    ENTERED_PRIMITIVES,
    find_obstacle,
    has_replacement,
    swap_eqn,
)


@dataclass(frozen=True)
class Entry:
    """One row of a ``Report``: the identical operations that come from one line of code.

    Attributes:
        op: The stock primitive's name.
        shapes: Its operands' shapes.
        source: The ``file:line`` that called it, or whose gradient it is.
        algorithm: What a swapped convolution runs as. Otherwise ``None``.
        reason: Why it was left, or why that algorithm was chosen.
        count: How often it occurs in the program. A loop's body counts once.

    Examples:
        >>> (entry,) = accelerate(jnp.sort).report(jnp.ones((2, 5))).swapped
        >>> entry.op, entry.shapes, entry.count
        ('sort', ((2, 5),), 1)
    """

    op: str
    shapes: tuple[Shape, ...]
    source: str
    algorithm: str | None = None
    reason: str = ""
    count: int = 1


@dataclass(frozen=True, repr=False)
class Report:
    """The result of ``accelerate(fn).report``, in program order. It prints as a table.

    Attributes:
        swapped: The operations that run in a tuned form.
        left: The operations that may be slow but stay as they are, each with its reason.

    Examples:
        >>> report = accelerate(lambda x: jax.lax.approx_max_k(jnp.sort(x), 2)).report(jnp.ones(5))
        >>> [entry.op for entry in report.swapped]
        ['sort']
        >>> [(entry.op, entry.reason) for entry in report.left]
        [('approx_top_k', 'it has no tuned form; ops.top_k is exact')]
    """

    swapped: list[Entry]
    left: list[Entry]

    def __repr__(self) -> str:
        swapped = _format_table("swapped", self.swapped, "algorithm")
        return "\n".join([*swapped, *_format_table("left", self.left, "reason")])


def make_report(jaxpr: Jaxpr) -> Report:
    """Returns the report for a jaxpr that has not been rewritten."""
    report = Report(swapped=[], left=[])
    for (is_swapped, entry), count in Counter(_find_entries(jaxpr)).items():
        (report.swapped if is_swapped else report.left).append(replace(entry, count=count))
    return report


def _find_entries(
    jaxpr: Jaxpr, caller: str = "", in_vmap: bool = False, blocker: str | None = None
) -> Iterator[tuple[bool, Entry]]:
    """Yields whether each operation worth reporting is swapped, and its entry, at any depth.

    Args:
        jaxpr: The equations to search.
        caller: The source line of the equation that holds ``jaxpr``.
        in_vmap: Whether that equation was traced under ``vmap``.
        blocker: The name of an enclosing primitive that ``accelerate`` does not enter.
    """
    for eqn in fold_pads_into_window_sums(jaxpr.eqns):
        name, reason = eqn.primitive.name, find_obstacle(eqn)
        eqn_in_vmap = in_vmap or compat.has_vmap_scope(eqn)
        try:
            inner_jaxprs = _find_inner_jaxprs(eqn)
        except compat.UnboundAxisError:  # a collective's axis is not bound here
            inner_jaxprs = []
            reason = "it is rewritten, but its collectives keep it from being listed"
        if not (reason or inner_jaxprs or has_replacement(eqn)):
            continue
        shapes = tuple(getattr(x.aval, "shape", ()) for x in eqn.invars)
        entry = Entry(name, shapes, _find_source_line(eqn, caller))
        if blocker and has_replacement(eqn):
            reason = f"it is inside {blocker}, which accelerate cannot enter"
        if reason:
            yield False, replace(entry, reason=reason)
        elif eqn.primitive is lax.conv_general_dilated_p:
            yield _explain_conv(swap_eqn(eqn, eqn_in_vmap), entry)
        elif has_replacement(eqn):
            yield True, entry
        inner_blocker = blocker or (None if name in ENTERED_PRIMITIVES else name)
        for inner in inner_jaxprs:
            yield from _find_entries(inner, entry.source, eqn_in_vmap, inner_blocker)


def _find_inner_jaxprs(eqn: JaxprEqn) -> list[Jaxpr]:
    """Returns the jaxprs in ``eqn``. A ``linear_map`` holds a Python function, which is traced."""
    if eqn.primitive.name != "linear_map":
        return list(jaxprs_in_params(eqn.params))
    avals, num_residuals = get_avals(eqn.invars), eqn.params["num_residuals"]
    with compat.use_eqn_context(eqn):
        return [
            jax.make_jaxpr(eqn.params["forward"])(
                avals[:num_residuals], avals[num_residuals:]
            ).jaxpr
        ]


def _explain_conv(eqn: JaxprEqn, entry: Entry) -> tuple[bool, Entry]:
    """Returns whether the planner changes a convolution, and ``entry`` with its choice."""
    operands = (
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=aval.sharding)
        for aval in get_avals(eqn.invars)
    )
    with compat.use_eqn_context(eqn):
        choice = explain_eqn(eqn, resolve_mesh(*operands))
    is_swapped = choice.algorithm != STOCK_ALGORITHM
    algorithm = choice.algorithm if is_swapped else None
    return is_swapped, replace(entry, algorithm=algorithm, reason=choice.reason)


def _find_source_line(eqn: JaxprEqn, caller: str) -> str:
    """Returns the innermost ``file:line`` of user code behind ``eqn``, or else ``caller``."""
    stdlib = sysconfig.get_path("stdlib")
    libraries = find_library_paths()
    for file, line in compat.iter_source_lines(eqn):
        if not file.startswith(libraries) and os.path.dirname(file) != stdlib:
            return f"{file}:{line}"
    return caller or "unknown"


def _format_table(title: str, entries: list[Entry], last_column: str) -> list[str]:
    """Returns the lines of a table. ``last_column`` names the attribute that it ends with."""
    if not entries:
        return [f"Nothing {title}."]
    rows = [(title, "count", "shapes", "source", last_column)]
    for entry in entries:
        shapes = " ".join("x".join(map(str, shape)) for shape in entry.shapes if shape)
        source = os.path.basename(entry.source)
        rows.append((entry.op, str(entry.count), shapes, source, getattr(entry, last_column) or ""))
    return align_columns(rows, "<><<<")

"""Formats a ``Report`` as text for a terminal and as HTML for a notebook."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from flax_xla_ops._core.tables import align_columns

if TYPE_CHECKING:
    from flax_xla_ops.spmd._report.report import Collective, Memory, Report

_COLUMNS = ("collective", "axes", "each", "count", "total", "source")
_RIGHT_ALIGNED = ("each", "count", "total")


class _HtmlRow(NamedTuple):
    cells: Sequence[str]
    bar_length: int
    tooltip: str = ""


def format_text(report: Report) -> str:
    """Returns an aligned table of the collectives, then the total traffic and the memory."""
    rows = [_COLUMNS, *map(_format_cells, report.collectives)] if report.collectives else []
    alignments = [">" if name in _RIGHT_ALIGNED else "<" for name in _COLUMNS]
    table = align_columns(rows, alignments)
    parts = ", ".join(f"{name} {_format_bytes(n)}" for name, n in _itemise_memory(report.memory))
    memory = f"Memory per device: {_format_bytes(report.memory.total)} ({parts})"
    return "\n".join([*table, *_summarise_traffic(report), memory])


def format_html(report: Report) -> str:
    """Returns tables of the collectives and the memory, with a bar for each size."""
    traffic_rows = [_HtmlRow(_format_cells(c), c.total_bytes, c.scope) for c in report.collectives]
    parts = [*_itemise_memory(report.memory), ("total", report.memory.total)]
    memory_rows = [_HtmlRow((name, _format_bytes(size)), size) for name, size in parts]
    traffic = _format_html_table(_COLUMNS, traffic_rows) if traffic_rows else ""
    summary = "<br>".join(map(html.escape, _summarise_traffic(report)))
    memory = _format_html_table(("memory", "per device"), memory_rows)
    return f"<div>{traffic}<p>{summary}</p>{memory}</div>"


def _format_cells(collective: Collective) -> tuple[str, ...]:
    return (
        collective.op,
        ",".join(map(str, collective.axes)) or "-",
        _format_bytes(collective.bytes),
        _mark_if_inexact(str(collective.count), [collective]),
        _mark_if_inexact(_format_bytes(collective.total_bytes), [collective]),
        os.path.basename(collective.source),
    )


def _summarise_traffic(report: Report) -> list[str]:
    if not report.collectives:
        return ["No collectives."]
    total = _mark_if_inexact(_format_bytes(report.total_bytes), report.collectives)
    lines = [f"Traffic per device: {total}"]
    if any(c.unknown_trips for c in report.collectives):
        lines.append("? A loop's trip count is unknown. One trip is counted.")
    if any(c.conditional for c in report.collectives):
        lines.append("<= A branch may not run. Every branch is counted.")
    return lines


def _itemise_memory(memory: Memory) -> list[tuple[str, int]]:
    parts = [
        ("arguments", memory.arguments),
        ("outputs", memory.outputs),
        ("temporaries", memory.temporaries),
    ]
    return [*parts, ("less donated", memory.donated)] if memory.donated else parts


def _mark_if_inexact(figure: str, collectives: Sequence[Collective]) -> str:
    if any(c.unknown_trips for c in collectives):
        return f"{figure}?"
    return f"<={figure}" if any(c.conditional for c in collectives) else figure


def _format_bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size} B"


def _format_html_table(columns: Sequence[str], rows: Sequence[_HtmlRow]) -> str:
    longest = max(1, *(row.bar_length for row in rows))
    lines = ["<tr>" + "".join(f"<th>{name}</th>" for name in columns) + "<th></th></tr>"]
    for cells, length, tooltip in rows:
        text = "".join(f"<td>{html.escape(cell)}</td>" for cell in cells)
        style = f"width:{120 * length / longest:.0f}px;min-width:1px;height:10px;background:#4c78a8"
        bar = f'<td><div style="{style}"></div></td>'
        lines.append(f'<tr title="{html.escape(tooltip)}">{text}{bar}</tr>')
    return f"<table>{''.join(lines)}</table>"

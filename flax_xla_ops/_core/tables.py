"""Aligns the columns of the text tables that reports print."""

from collections.abc import Sequence


def align_columns(rows: Sequence[Sequence[str]], alignments: Sequence[str]) -> list[str]:
    """Returns a line for each row. ``alignments`` has ``"<"`` or ``">"`` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map("{:{}{}}".format, row, alignments, widths)).rstrip() for row in rows]

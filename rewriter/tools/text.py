"""Text for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

_WIDEST_COLUMN = 60


def printable(text: str) -> str:
    """Names come from model files, and may hold line breaks or a terminal's control codes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]], most: int | None = None, indent: str = "  ") -> list[str]:
    """Aligned lines. Of more than `most` rows, the first and the last are shown."""
    hidden = 0 if most is None else max(0, len(rows) - most)
    middle = (len(rows) - hidden) // 2
    shown = [[printable(cell) for cell in row] for row in (*rows[:middle], *rows[middle + hidden :])]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*shown)]
    lines = [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    if hidden:
        lines.insert(middle, f"{indent}... {hidden:,} more; --all lists them")
    return lines

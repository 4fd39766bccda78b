"""What the name of a column says."""

from __future__ import annotations

import re
import unicodedata

_SEPARATORS = re.compile(r"[\s_-]+")


def folded(name: str) -> str:
    """Names are the same whatever their letter case, and whether spaces, hyphens or underscores part their words."""
    return _SEPARATORS.sub(" ", unicodedata.normalize("NFKC", name).casefold()).strip()


def shown(header: list[str], column: int) -> str:
    """How a message names a column."""
    return repr(header[column]) if header[column] else str(column + 1)

"""Reads numbers as spreadsheets write them, with a decimal point or comma and perhaps grouped digits."""

from __future__ import annotations

import math
import re
import unicodedata

_SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'"})
_OTHER = {".": ",", ",": "."}


def _pattern(decimal: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?P<group>[ '{_OTHER[decimal]}])(?:\d{{2,3}}(?P=group))*\d{{3}}|\d+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?", re.ASCII)


_PATTERNS = {decimal: _pattern(decimal) for decimal in _OTHER}
_TRUTHS = {"true": 1.0, "false": 0.0}
_WORD = re.compile(r"(?!tr|fa)[a-z]{2}", re.IGNORECASE | re.ASCII)  # a short cut past most text


def number(text: str, decimal: str) -> float | None:
    """The finite number that `text` is, with this decimal mark."""
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS).strip().removeprefix("'")
    if (found := _PATTERNS[decimal].fullmatch(text)) is None:
        return _TRUTHS.get(text.lower())
    value = float((text.replace(found["group"], "") if found["group"] else text).replace(decimal, "."))
    return value if math.isfinite(value) else None


def readings(text: str) -> dict[str, float]:
    """For each decimal mark with which `text` is a number, that number. `1,234` has two."""
    if _WORD.match(text):
        return {}
    return {decimal: value for decimal in _OTHER if (value := number(text, decimal)) is not None}

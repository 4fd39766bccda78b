"""Asks charset-normalizer in which encoding a text file was saved."""

from __future__ import annotations

import re

UTF_8, WINDOWS = "utf-8", "cp1252"
_ENCODINGS = [UTF_8, "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", WINDOWS]
_TEXT = re.compile(r"[^\0 \t\r\n]*[ \t\r\n][^\0]*[\0\x1a]*")  # in another width, spaces vanish or zeros appear


def encoding_of(data: bytes) -> str:
    """One of the Unicode forms or cp1252. Left to choose among all code pages, the library reads `niño` as `nińo`.

    It ranks by likeness to prose, which a table is not: it would take `Größe` in UTF-8 for `GrÃ¶ÃŸe`, and rule out a
    file for its repeated accents. So it judges the style of the first bytes only, and UTF-8 wins where it fits.
    """
    import charset_normalizer  # most runs of `apply` read no text

    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1, steps=1, chunk_size=64)
    names = [match.encoding.replace("_", "-") for match in matches if match.bom or _TEXT.fullmatch(str(match))]
    return UTF_8 if UTF_8 in names else next(iter(names), WINDOWS)

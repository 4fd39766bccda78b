"""Finds rule files and decodes them, however an editor saved them."""

from __future__ import annotations

import codecs
import os
from collections.abc import Iterable
from pathlib import Path

from rewriter.diagnostics import RewriterError, RuleError, Source, Span

LARGEST_FILE = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_sources(paths: Iterable[str | os.PathLike[str] | Source]) -> list[Source]:
    """Read each file, and each `.rules` file under each folder, once. A `Source` is passed on as it is."""
    files: dict[Path | Source, Path | Source] = {}
    for path in paths:
        if isinstance(path, Source):
            files[path] = path
        else:
            for file in _files_at(Path(path)):
                files.setdefault(Path(os.path.realpath(file)), file)
    return [file if isinstance(file, Source) else _read(file) for file in files.values()]


def _files_at(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    found = (p for p in path.rglob("*") if p.suffix.lower() == ".rules" and not p.name.startswith("."))
    if files := sorted(file for file in found if not file.is_dir()):
        return files
    raise RewriterError(f"the folder {path} holds no .rules file")


def _read(path: Path) -> Source:
    try:
        with path.open("rb") as stream:
            data = stream.read(LARGEST_FILE + 1)
    except OSError as error:
        raise RewriterError(f"cannot read the rule file {path}: {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise RewriterError(f"{path} is larger than the limit of {LARGEST_FILE >> 20} MiB for a rule file; split it")
    return decode(str(path), data)


def decode(path: str, data: bytes) -> Source:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and len(data) > 1 and (data[0] == 0) != (data[1] == 0):
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode(encoding, "replace")
        # A comment saved in a legacy code page is harmless; anywhere else the bytes would be misread.
        offset = 0
        for line in text.splitlines(keepends=True):
            column = line.partition("#")[0].find("\ufffd")
            if column >= 0:
                span = Span(Source(path, text), offset + column, offset + column + 1)
                raise RuleError(span, "this is not UTF-8 or UTF-16 text", "save the file as UTF-8") from None
            offset += len(line)
    return Source(path, text.replace("\r\n", "\n").replace("\r", "\n"))

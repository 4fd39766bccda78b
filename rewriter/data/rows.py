"""Splits a text file into rows of cells, a few at a time, so that the file is never in memory."""

from __future__ import annotations

import codecs
import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rewriter.base import text
from rewriter.base.diagnostics import DataError, OptionError
from rewriter.base.files import PathLike
from rewriter.data import numerals

_BLOCK = 1 << 16  # bytes
_COMMENT = re.compile(r"#(\s|#|$)")  # a cell such as #N/A is none

Row = tuple[int, list[str]]
"""A line's number, and its cells."""


class QuoteError(DataError):
    """A quotation mark takes in rows that follow it."""


@dataclass(frozen=True)
class TextFile:
    path: PathLike
    encoding: str
    is_stated: bool
    """Whether the user named the encoding. If not, a byte that it lacks may stand in text that nothing reads."""

    @classmethod
    def at(cls, path: PathLike, encoding: str | None) -> TextFile:
        if encoding is None:
            return cls(path, text.encoding_of(_sample(path)), False)
        try:
            "".encode(encoding)  # which refuses codecs that are not for text too
            return cls(path, codecs.lookup(encoding).name.removesuffix("-sig"), True)
        except (LookupError, ValueError):
            raise OptionError(f"--encoding {encoding} is not known; give a name such as cp1251 or shift_jis") from None

    def lines(self) -> Iterator[str]:
        try:
            with open(self.path, encoding=self.encoding, errors="surrogateescape") as stream:
                for number, line in enumerate(stream, 1):
                    line = line.replace("\ufeff", "").rstrip("\x1a\0")
                    if "\0" in line:
                        raise DataError(
                            f"{self.path} is neither text nor an .npz file, since row {number} has a zero byte; "
                            "save the data as CSV or with numpy.savez, or name its encoding with --encoding"
                        )
                    if self.is_stated and is_garbled(line):
                        raise self.wrong_encoding(f"{self.path}, row {number}")
                    yield line
        except OSError as error:
            raise DataError(f"cannot read {self.path}: {error.strerror}") from None
        except UnicodeError:
            raise self.wrong_encoding(str(self.path)) from None

    def wrong_encoding(self, place: str) -> DataError:
        return DataError(f"{place} is not {self.encoding} text; name the file's encoding with --encoding")


def is_garbled(cell: str) -> bool:
    """Whether it holds a byte that the encoding lacks."""
    return not cell.isascii() and re.search("[\udc80-\udcff]", cell) is not None


def _sample(path: PathLike) -> bytes:
    """The first block that is not plain ASCII, up to the end of a character."""
    try:
        with open(path, "rb") as stream:
            while (block := stream.read(_BLOCK)).isascii() and b"\0" not in block:
                if not block:
                    return b"\n"
            while not block[-4:].isascii() and (more := stream.read(4)):
                block += more
            return block
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None


def split(file: TextFile, delimiter: str) -> Iterator[Row]:
    """The rows that are not empty, without the empty cells at their ends."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in file.lines():
            taken.append(line)
            yield line
        taken.append("")  # a row takes this in only if its quotation is still open

    line = 1
    try:
        for raw in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True):
            cells = list(map(str.strip, raw))
            while cells and not cells[-1]:
                cells.pop()
            if len(taken) > 1 and _swallows_rows(taken, cells, delimiter):
                last = line + len(taken) - 1 - (not taken[-1])
                raise QuoteError(
                    f"{file.path}, row {line}: a quotation mark is left open, and makes one cell of all up to row "
                    f"{last}; close it or delete it"
                )
            if cells:
                yield line, cells
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        kind = QuoteError if len(taken) > 1 else DataError
        raise kind(f"{file.path}, row {line}: {error}; a quotation mark may be left open") from None


def _swallows_rows(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """A quoted cell may have line breaks. But it must end, and no two of its lines may each be a row of data."""
    alone = [
        next(csv.reader([line.replace('"', "")], delimiter=delimiter, skipinitialspace=True), []) for line in lines
    ]
    if not lines[-1]:
        return any(cell.strip() for row in alone[1:] for cell in row)
    columns = [index for index, cell in enumerate(cells) if numerals.readings(cell)]
    if not columns:  # a header or a title
        wide = [row for row in alone[1:] if len(row) >= max(2, len(cells)) and any(map(numerals.readings, row))]
        return len(wide) > (len(cells) == 1)
    numbers = [sum(bool(numerals.readings(row[index])) for index in columns if index < len(row)) for row in alone]
    needed = max(2, len(columns))
    return sum(2 * count > len(columns) and len(row) >= needed for count, row in zip(numbers, alone)) > 1


def is_comment(row: Row) -> bool:
    """numpy.savetxt writes the header as a comment, so the first line is none."""
    line, cells = row
    return cells[0][:1] == "#" and bool(_COMMENT.match(cells[0])) and line > 1 and not all_numbers(cells[1:])


def all_numbers(cells: list[str]) -> bool:
    return bool(cells) and all(map(numerals.readings, cells))

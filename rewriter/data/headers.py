"""Finds a table's delimiter and header, and makes sure that no data is passed over as a title or a comment."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rewriter.base import text
from rewriter.base.diagnostics import DataError, listed, suggestion
from rewriter.data import numerals, rows
from rewriter.data.names import folded
from rewriter.data.rows import Row, TextFile

_DELIMITERS = (",", ";", "\t", "|", " ")
_WITHIN = 200  # rows


@dataclass(frozen=True)
class Header:
    file: TextFile
    delimiter: str
    line: int
    names: list[str]

    def body(self, comments: list[Row] | None = None) -> Iterator[Row]:
        """The rows below it, but for its repetitions and the comments."""
        first = folded(self.names[0])
        starts = {self.names[0].casefold(), first, first.replace(" ", "_")}
        for row in rows.split(self.file, self.delimiter):
            line, cells = row
            if line <= self.line or (cells[0].casefold() in starts and _same(cells, self.names)):
                continue
            if not rows.is_comment(row):
                yield row
            elif comments is not None and len(cells) > 1:
                comments.append(row)


def _same(a: list[str], b: list[str]) -> bool:
    return len(a) == len(b) and all(folded(x) == folded(y) for x, y in zip(a, b))


def _as_names(cells: list[str], delimiter: str) -> list[str]:
    return cells[1:] if delimiter == " " and cells[0] == "#" else [re.sub(r"^#\s+", "", cells[0]), *cells[1:]]


def _start(file: TextFile, delimiter: str, quotes: list[DataError]) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each of the first rows as it would name the columns, and the row after it. The delimiter may be wrong."""

    def readable() -> Iterator[Row]:
        try:
            yield from itertools.islice(itertools.filterfalse(rows.is_comment, rows.split(file, delimiter)), _WITHIN)
        except rows.QuoteError as error:
            quotes.append(error)
        except DataError:
            pass  # if the delimiter is right, reading the body meets it again
        yield 0, []

    for (line, cells), (_, following) in itertools.pairwise(readable()):
        yield line, _as_names(cells, delimiter), following


def find(file: TextFile, labels: Sequence[str]) -> Header:
    """The widest row with a label's name, by the delimiter that makes the next row as wide."""
    wanted, found, quotes = set(map(folded, labels)), [], list[DataError]()
    for delimiter in _DELIMITERS:
        for line, names, following in _start(file, delimiter, quotes):
            whole, fits = folded(",".join(names)), len(following) == len(names) > 1
            may_be = (fits or delimiter != " ") and any(label in whole for label in wanted)
            if may_be and not wanted.isdisjoint(map(folded, names)):
                found.append(((len(names), fits, -line), Header(file, delimiter, line, names)))
    if not found:
        raise _missing(file, labels, quotes)
    best = max(found, key=lambda entry: entry[0])[1]
    alike = [other for _, other in found if (other.delimiter, len(other.names)) == (best.delimiter, len(best.names))]
    if any(map(numerals.readings, best.names)):  # it may be a row of data with the word `target`
        best = next(
            (other for other in alike[: alike.index(best)] if not any(map(numerals.readings, other.names))), best
        )
    return next(other for other in alike if _same(other.names, best.names))


def _missing(file: TextFile, labels: Sequence[str], quotes: list[DataError]) -> DataError:
    label, start = labels[0], folded("".join(itertools.islice(file.lines(), _WITHIN)))
    if not start:
        return DataError(f"{file.path} is empty; it needs a header with a column {label!r}, and rows of data")
    others = [
        ((delimiter != " ", len(names), -line), names)
        for delimiter in _DELIMITERS
        for line, names, following in _start(file, delimiter, [])
        if len(following) == len(names) > 1 and not rows.all_numbers(names) and any(map(numerals.readings, following))
    ]
    is_doubtful = not file.is_stated and file.encoding == text.WINDOWS
    doubt = f"; if it is not {file.encoding} text, name its encoding with --encoding" * is_doubtful
    if quotes and (not others or any(folded(name) in start for name in labels)):
        return quotes[0]
    if not others:
        return DataError(
            f"{file.path} has no header with a column {label!r}; its first row must name the columns{doubt}"
        )
    names = max(others, key=lambda entry: entry[0])[1]
    hint = suggestion(label, names) or "name the column of the labels with --label NAME"
    return DataError(f"{file.path} has no column {label!r}, only {listed(names, 12)}{doubt}; {hint}")


def _is_data(cells: list[str], numeric: Sequence[int]) -> bool:
    """Whether most of the columns of numbers have one in this row."""
    if 2 * len(cells) <= len(numeric):
        return False
    return 2 * sum(bool(numerals.readings(cells[i])) for i in numeric if i < len(cells)) > len(numeric)


def check_titles(header: Header, numeric: Sequence[int]) -> None:
    """`numeric` are the columns of numbers. A title has neither such numbers, nor most of these names over numbers."""
    path, own = header.file.path, set(map(folded, header.names)) - {""}
    for line, names, following in _start(header.file, header.delimiter, []):
        if line >= header.line:
            return
        shared = len(own.intersection(map(folded, names)))
        if shared > 1 and 2 * sum(bool(numerals.readings(cell)) for cell in following) >= len(following):
            if not _same(following, header.names):
                raise DataError(
                    f"{path} has two headers with different columns, in rows {line} and {header.line}; "
                    "give all rows the same columns, under one header"
                )
        elif len(names) > 1 and _is_data(names, numeric):
            raise DataError(
                f"{path}, row {line} looks like data, but is above the header in row {header.line}; "
                "move the header to the top, or delete the row"
            )


def check_comments(header: Header, comments: list[Row], numeric: Sequence[int]) -> None:
    """A name may begin with #, and numpy.savetxt writes the header of each table that it appends as a comment."""
    path, own = header.file.path, sorted(map(folded, header.names))
    for line, cells in comments:
        names = _as_names(cells, header.delimiter)
        if sorted(map(folded, names)) == own and not _same(names, header.names):
            raise DataError(
                f"{path}, row {line} is a second header, with the columns of row {header.line} in another order; "
                "give all rows the same order"
            )
        if 0 not in numeric and header.delimiter != " " and _is_data(cells, numeric):
            raise DataError(
                f"{path}, row {line} begins with {cells[0][:40]!r}, so it may be data or a comment; "
                "delete the # to keep the row, or delete the row"
            )

"""Reads a CSV file as people save it. What cannot be read in just one way is refused, with its row."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rewriter.base.charsets import encoding_of
from rewriter.base.diagnostics import DataError, RewriterError, listed, suggestion
from rewriter.base.files import PathLike
from rewriter.data import numerals

_DELIMITERS = (",", ";", "\t", "|", " ")
_HEADER_WITHIN = 200  # rows
_PLAIN = {mark: re.compile(rf"[-+0-9eE {mark}]*") for mark in ".,"}
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "-", "?")

Row = tuple[int, list[str]]
"""A line's number, and its cells."""
Classes = Mapping[str, Sequence[str]]
"""For a label column's folded name, or for any (""), its words in the order of their numbers."""


@dataclass
class Table:
    path: PathLike
    columns: list[str]
    values: np.ndarray
    """float64, with a row for each of `lines`."""
    lines: list[int]
    classes: dict[int, list[str]]
    """For each label column of words, those words in the order of their numbers."""
    remarks: list[str] = field(default_factory=list)
    """The columns that were left out, since they hold no number at all."""

    def place(self, row: int, column: int) -> str:
        return _place(self.path, self.lines[row], self.columns, column)


def _place(path: PathLike, line: int, columns: Sequence[str], column: int) -> str:
    return f"{path}, row {line}, column {repr(columns[column]) if columns[column] else column + 1}"


def folded(name: str) -> str:
    """Names are the same whatever their letter case, and whether spaces, hyphens or underscores part their words."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def class_word(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split())


def read(path: PathLike, labels: Sequence[str], decimal: str | None = None, classes: Classes | None = None) -> Table:
    """The header is the row that has one of `labels`. Only such columns may hold words."""
    text = _text(path)
    delimiter, (header_line, header) = _find_header(path, text, labels)

    def body() -> Iterator[Row]:
        for line, cells in _rows(path, text, delimiter):
            if line > header_line and not (cells[0].casefold() == header[0].casefold() and _same(cells, header)):
                yield line, cells

    decimal = decimal or _decimal_mark(path, body(), delimiter)
    wanted = set(map(folded, labels))
    words: dict[int, list[str]] = {index: [] for index, name in enumerate(header) if folded(name) in wanted}
    remarks = _without_numbers(body(), [index for index in range(len(header)) if index not in words])
    lines, rows = [], []
    for line, cells in body():
        if len(cells) > len(header):
            hint = "; if those are decimal commas, save it with semicolons" * (delimiter == ",")
            raise DataError(f"{path}, row {line} has {len(cells)} cells, but the header has {len(header)}{hint}")
        if len(cells) == 1 < len(header) - len(remarks) and not numerals.readings(cells[0]):
            raise DataError(f"{path}, row {line} holds only {cells[0][:40]!r}; delete the row")
        cells += [""] * (len(header) - len(cells))
        for index, seen in words.items():
            seen.append(cells[index])
        for index in (*words, *remarks):
            cells[index] = "0"
        lines.append(line)
        rows.append(_numbers(path, line, cells, header, decimal))
    if not rows:
        raise DataError(f"{path} has no data under its header in row {header_line}")
    table, known = Table(path, header, np.array(rows), lines, {}), classes or {}
    for index, seen in words.items():
        _read_labels(table, index, seen, decimal, known.get(folded(header[index])) or known.get(""))
    kept = [index for index in range(len(header)) if index not in remarks]
    found = {kept.index(column): names for column, names in table.classes.items()}
    named = [header[index] for index in remarks if header[index]]
    return Table(path, [header[index] for index in kept], table.values[:, kept], lines, found, named)


def _without_numbers(rows: Iterator[Row], columns: list[int]) -> list[int]:
    for _, cells in rows:
        if not (columns := [i for i in columns if i >= len(cells) or not numerals.readings(cells[i])]):
            break
    return columns


def _same(a: list[str], b: list[str]) -> bool:
    return list(map(folded, a)) == list(map(folded, b))


def _text(path: PathLike) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    text = text.replace("\ufeff", "").rstrip("\x1a\0")
    if "\0" in text:
        raise DataError(f"{path} is neither text nor an .npz file; save the data as CSV, or with numpy.savez")
    return text


def _rows(path: PathLike, text: str, delimiter: str) -> Iterator[Row]:
    """Those that are neither empty nor comments, without the empty cells at their ends."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            # numpy.savetxt writes the header as a comment, and a cell such as #N/A is none.
            if cells and not (re.match(r"#(\s|#|$)", cells[0]) and line > 1 and not _has_numbers(cells[1:])):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, row {line}: {error}; a quotation mark may be left open") from None


def _has_numbers(cells: list[str]) -> bool:
    return bool(cells) and all(numerals.readings(cell) for cell in cells)


def _find_header(path: PathLike, text: str, labels: Sequence[str]) -> tuple[str, Row]:
    """The widest row with a label's name, by the delimiter that makes the next row as wide."""
    wanted, found, others = set(map(folded, labels)), [], []
    for delimiter in _DELIMITERS:
        rows: list[Row] = []
        with contextlib.suppress(RewriterError):
            rows += itertools.islice(_rows(path, text, delimiter), _HEADER_WITHIN)
        for (line, cells), (_, following) in zip(rows, [*rows[1:], (0, [])]):
            cells = cells[1:] if delimiter == " " and cells[0] == "#" else [re.sub(r"^#\s+", "", cells[0]), *cells[1:]]
            fits = len(following) == len(cells) and len(cells) > 1
            if not wanted.isdisjoint(map(folded, cells)) and (fits or delimiter != " "):
                found.append(((len(cells), fits, -line), delimiter, (line, cells)))
            elif fits and not _has_numbers(cells) and any(map(numerals.readings, following)):
                others.append(((delimiter != " ", len(cells), -line), cells))
    if found:
        return max(found, key=lambda entry: entry[0])[1:]
    if not others:
        raise DataError(f"{path} has no header with a column {labels[0]!r}; its first row must name the columns")
    names = max(others, key=lambda entry: entry[0])[1]
    hint = suggestion(labels[0], names) or "name the column of the labels with --label NAME"
    raise DataError(f"{path} has no column {labels[0]!r}, only {listed(names, 12)}; {hint}")


def _decimal_mark(path: PathLike, rows: Iterator[Row], delimiter: str) -> str:
    """The first number that can be read in only one way decides for the whole file."""
    doubt = None
    for line, cells in rows:
        for cell in (cell for cell in cells if "." in cell or "," in cell):
            found = numerals.readings(cell)
            if len(found) == 1:
                return next(iter(found))
            if found and doubt is None and ("," in cell or delimiter == ";"):
                doubt = f"row {line}: {cell!r} may mean {found['.']:g} or {found[',']:g}"
    if doubt:
        raise DataError(f"{path}, {doubt}; give the decimal mark with --decimal point or --decimal comma")
    return "."


def _numbers(path: PathLike, line: int, cells: list[str], header: list[str], decimal: str) -> np.ndarray:
    if _PLAIN[decimal].fullmatch("".join(cells)):
        with contextlib.suppress(ValueError):
            row = np.array(cells if decimal == "." else [cell.replace(",", ".") for cell in cells], np.float64)
            if np.isfinite(row).all():
                return row
    values = [numerals.number(cell, decimal) for cell in cells]
    if None in values:
        column = values.index(None)
        raise DataError(f"{_place(path, line, header, column)} {_fault(cells[column], decimal)}")
    return np.array(values, np.float64)


def _fault(cell: str, decimal: str) -> str:
    if cell.casefold() in _MISSING:
        return f"{f'has no value ({cell!r})' if cell else 'is empty'}; fill it in, or delete the row"
    if numerals.readings(cell):
        return f"is {cell!r}, but the file's decimal mark is {decimal!r}; use one mark throughout"
    return f"is {cell[:40]!r}, which is not a number; correct it, or delete its row or column"


def _read_labels(table: Table, column: int, cells: list[str], decimal: str, known: Sequence[str] | None) -> None:
    """Numbers stand for themselves. Words are numbered as they are `known`, or else in alphabetical order."""
    numbers = {cell: numerals.number(cell, decimal) for cell in set(cells)}
    are_words = all(value is None for value in numbers.values())
    for row, cell in enumerate(cells):
        if numbers[cell] is None and (not are_words or cell.casefold() in _MISSING or numerals.readings(cell)):
            raise DataError(f"{table.place(row, column)} {_fault(cell, decimal)}")
    if are_words:
        keys = {cell: class_word(cell) for cell in numbers}
        table.classes[column] = names = list(map(class_word, known)) if known else sorted(set(keys.values()))
        order = {name: float(index) for index, name in enumerate(names)}
        for row, cell in enumerate(cells):
            if keys[cell] not in order:
                raise DataError(f"{table.place(row, column)} is {cell[:40]!r}, but the classes are {listed(names, 12)}")
        numbers = {cell: order[key] for cell, key in keys.items()}
    table.values[:, column] = [numbers[cell] for cell in cells]

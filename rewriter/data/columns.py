"""Decides which columns of a table feed which input."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rewriter.base.diagnostics import DataError, counted, listed, suggestion
from rewriter.data.batches import Bounds, Input
from rewriter.data.tables import Table, folded

USUAL_LABELS = ("label", "labels", "target")
_UNNAMED = ("", "unnamed: 0")  # as pandas writes its index, and reads it back


def label_input(inputs: Sequence[Input], labels: Sequence[str]) -> Input:
    """The input that `--loss-fn` added; in a model with a loss of its own, the one that looks like it."""
    names = {*map(folded, labels)}
    tests = (
        lambda spec: spec.is_label,
        lambda spec: folded(spec.name) in names,
        lambda spec: any(bounds.what == "classes" for bounds in spec.bounds),
        lambda spec: folded(spec.name) in (*USUAL_LABELS, "targets", "y"),
        lambda spec: len(inputs) == 2 and spec is inputs[1],
    )
    found = next(filter(None, ([spec for spec in inputs if test(spec)] for test in tests)), [])
    found = [spec for spec in found if folded(spec.name) in names] or found
    if len(found) != 1:
        shown = listed([spec.name for spec in found or inputs], 8)
        raise DataError(f"it is not clear which input takes the labels: {shown}; use an .npz keyed by those names")
    return found[0]


def arrays(table: Table, inputs: Sequence[Input], labels: Sequence[str], notes: list[str]) -> dict[str, np.ndarray]:
    """Without `labels`, the label column has one of the usual names."""
    target = label_input(inputs, labels)
    usual = [name for name in (target.name, *USUAL_LABELS) if folded(name) in map(folded, table.columns)]
    chosen = {target.name: [_column(table, name) for name in labels or usual[:1]]}
    rest = [index for index in range(len(table.columns)) if index not in chosen[target.name]]
    features = [spec for spec in inputs if spec is not target]
    if rest and _is_row_numbers(table, rest[0]) and _width(features) != len(rest):
        notes.append("the first column has no name and numbers the rows, so it is left out")
        rest = rest[1:]
    if table.remarks and len(features) == 1 and _width(features) != len(rest):
        raise DataError(
            f"{table.path}, row {table.lines[0]}: the column {table.remarks[0]!r} holds no numbers, and the input "
            f"{features[0].name!r} ({features[0]}) may need it; write it as numbers, or delete it"
        )
    if table.remarks:
        notes.append(f"these columns hold no numbers, and are left out: {listed(table.remarks)}")
    for spec in features:
        own = re.compile(rf"{re.escape(folded(spec.name))}[ .\[]*\d*\]?")
        chosen[spec.name] = [i for i in rest if len(features) == 1 or own.fullmatch(folded(table.columns[i]))]
        if not chosen[spec.name]:
            raise DataError(
                f"{table.path} has no column for the input {spec.name!r}; with several inputs, "
                f"name the columns after them: {spec.name}, or {spec.name}_0, {spec.name}_1 and so on"
            )
        notes.append(f"{spec.name} takes, in this order: {listed([table.columns[i] for i in chosen[spec.name]], 8)}")
    if unused := [table.columns[i] for i in rest if not any(i in columns for columns in chosen.values())]:
        notes.append(f"these columns are named after no input, and are left out: {listed(unused)}")
    for column, names in table.classes.items():
        _check_words(table, column, target if column in chosen[target.name] else None)
        notes.append(f"classes: {listed([f'{index} = {name}' for index, name in enumerate(names)], 50)}")
    return {spec.name: _array(table, spec, chosen[spec.name]) for spec in inputs}


def layout(table: Table, labels: Sequence[str]) -> list[Any]:
    """What two files must share to mean the same: the order of their other columns, and the words for the classes."""
    names = [name for name in map(folded, table.columns) if name not in (*_UNNAMED, *map(folded, labels))]
    return [names, *table.classes.values()]


def _column(table: Table, name: str) -> int:
    exact = [index for index, column in enumerate(table.columns) if column == name]
    found = exact or [index for index, column in enumerate(table.columns) if folded(column) == folded(name)]
    if len(found) > 1:
        raise DataError(f"{table.path} has {len(found)} columns named {name!r}; rename all but the labels")
    if not found:
        raise DataError(f"{table.path} has no column {name!r}; {suggestion(name, table.columns)}".rstrip("; "))
    return found[0]


def _is_row_numbers(table: Table, column: int) -> bool:
    values = table.values[:, column]
    unnamed = folded(table.columns[column]) in _UNNAMED
    return unnamed and len(np.unique(values)) == len(values) and bool((values == values.round()).all())


def _width(specs: Sequence[Input]) -> int | None:
    sizes: list[Any] = [(None,) if spec.shape is None else spec.shape[1:] for spec in specs]
    is_known = all(isinstance(size, int) for shape in sizes for size in shape)
    return sum(math.prod(shape) for shape in sizes) if is_known else None


def _check_words(table: Table, column: int, spec: Input | None) -> None:
    """Words get their numbers from their order. That holds only if each of the model's classes has one."""
    names, limits = table.classes[column], [b for b in spec.bounds if b.what != "indices"] if spec else []
    if not limits:
        raise DataError(f"{table.place(0, column)} holds a word, but this loss needs numbers")
    if limits[0].high not in (len(names) - 1, np.inf):
        raise DataError(
            f"{table.path}, column {table.columns[column]!r} has {len(names)} different words ({listed(names, 8)}), "
            f"but the model has {limits[0].high + 1} classes; correct them, or write the classes as numbers"
        )


def _array(table: Table, spec: Input, columns: list[int]) -> np.ndarray:
    values = table.values[:, columns]
    if spec.dtype.kind in "iub":
        low, high = (0, 1) if spec.dtype.kind == "b" else (np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max)
        fits = Bounds("whole numbers", max(low, -(2**53)), min(high, 2**53))
        _refuse(table, spec, columns, (values != values.round()) | fits.outside(values), spec.dtype.name)
    for bounds in spec.bounds:
        _refuse(table, spec, columns, bounds.outside(values), str(bounds))
    with np.errstate(over="ignore"):
        array = values.astype(spec.dtype)
    _refuse(table, spec, columns, ~np.isfinite(array), spec.dtype.name)
    sizes = [size if isinstance(size, int) else -1 for size in spec.shape[1:]] if spec.shape else [-1]
    try:
        return array.reshape(len(array), *sizes)
    except ValueError:
        names = listed([table.columns[index] for index in columns], 8)
        takes = counted(width, "value") if (width := _width([spec])) else "a shape that a row cannot give"
        raise DataError(
            f"the input {spec.name!r} ({spec}) takes {takes} a row, but {table.path} has "
            f"{counted(len(columns), 'column')} for it: {names}; add or delete columns, or use an .npz"
        ) from None


def _refuse(table: Table, spec: Input, columns: list[int], wrong: np.ndarray, expected: str) -> None:
    for row, index in np.argwhere(wrong)[:1].tolist():
        value = table.values[row, columns[index]]
        raise DataError(
            f"{table.place(row, columns[index])} is {value:g}, but the input {spec.name!r} must hold {expected}"
        )

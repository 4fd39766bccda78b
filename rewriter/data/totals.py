"""Finds a row that sums up other rows, as spreadsheets add them. Its numbers must show it: Total is a firm too."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping

import numpy as np

from rewriter.data.names import folded

_SUMS = (
    r"(?:sub|sous|grand)?tota(?:l|ls|le|li|ux|al|les|is)|sums?|(?:zwischen|gesamt)?summe|(?:ins)?gesamt(?:ergebnis)?|"
    r"ergebnis|somme|somma|suma|summa|soma|razem|celkem|toplam|итого?|всего|сумма|合計|合计|总计|総計|小計|小计|합계|[σς∑]"
)
_OTHERS = (
    r"mean|average|avg|median|min(?:imum)?|max(?:imum)?|count|std|stdev|sd|overall|all|mittelwert|durchschnitt|"
    r"moyenne|media|média|promedio|gemiddelde|среднее|平均值?|평균"
)
_SUM = re.compile(rf"(?<!\w)(?:{_SUMS})(?!\w)")
WORD = re.compile(rf"(?<!\w)(?:{_SUMS})(?!\w)|^\W*(?:{_OTHERS})\W*$", re.IGNORECASE | re.MULTILINE)
"""Finds a cell that may name such a row."""
_ROUNDING = 0.005
_CELLS = 1 << 17  # looked at in one piece
_FEWEST = 4  # rows above a total that has no name
_SMALL = 5  # the largest count that adds up by chance
_MOST_NAMED = 64  # rows at each end


def find(values: np.ndarray, columns: list[int], named: Mapping[int, str]) -> int | None:
    """`columns` are those of numbers, and `named` has the rows with a `WORD`, with that cell."""
    if not columns:
        return None
    sums = sorted(row for row, cell in named.items() if _SUM.search(folded(cell)))
    found = [*_subtotals(values, columns, sums), *_at_ends(values, columns, named, sums), *_nameless(values, columns)]
    return min(found, default=None)


def outermost(named: dict[int, str]) -> dict[int, str]:
    """As many of the named rows as `find` needs."""
    order = sorted(named)
    return {row: named[row] for row in (*order[:_MOST_NAMED], *order[-_MOST_NAMED:])}


def _close(a: np.ndarray, b: np.ndarray, share: float | np.ndarray = _ROUNDING) -> np.ndarray:
    return np.abs(a - b) <= share * np.abs(b)


def _as_shown(row: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Whether each number is the exact one, or that rounded, if enough of it is left. A zero shows nothing."""
    rounded = ((row == exact.round(digits)) & (digits > 1 or np.abs(row) * 10**digits >= 10) for digits in range(5))
    return np.any([_close(row, exact), *rounded], axis=0) & (row != 0)


def _is_telling(numbers: np.ndarray) -> np.ndarray:
    """Small counts agree by chance."""
    return (numbers != numbers.round()) | (np.abs(numbers) > _SMALL)


def _is_evidence(values: np.ndarray, columns: list[int], row: int, fits: np.ndarray) -> bool:
    """Half of the row's numbers must fit, and one of those must be rare in its column."""
    numbers = values[row, columns].astype(np.float64)
    if 2 * fits.sum() < np.count_nonzero(numbers) or fits.sum() < min(2, len(columns)):
        return False
    telling = np.flatnonzero(fits & _is_telling(numbers))
    return any((values[:, columns[i]] == numbers[i]).sum() <= 1 + len(values) // 20 for i in telling)


def _subtotals(values: np.ndarray, columns: list[int], sums: list[int]) -> list[int]:
    """Those of `sums` that add up the rows before or after them, if many do. Otherwise the word is a category."""

    def adds_up(row: int, group: np.ndarray) -> bool:
        fits = _as_shown(values[row, columns].astype(np.float64), group.sum(0, np.float64)[columns])
        return len(group) > 1 and _is_evidence(values, columns, row, fits)

    groups = list(zip([-1, *sums], sums, [*sums[1:], len(values)]))[: _MOST_NAMED - 1]
    above = [row for before, row, _ in groups if adds_up(row, values[before + 1 : row])]
    below = [row for _, row, after in groups if adds_up(row, values[row + 1 : after])]
    return next((found for found in (above, below) if found and 3 * len(found) >= len(groups)), [])


def _at_ends(values: np.ndarray, columns: list[int], named: Mapping[int, str], sums: list[int]) -> Iterator[int]:
    """A mean and the like count only at the top or the bottom, and only once, since `average` is a grade too."""
    counts = collections.Counter(named.values())
    start, end = 0, len(values)
    while start < end and counts.get(named.get(start, "")) == 1:
        start += 1
    while start < end and counts.get(named.get(end - 1, "")) == 1:
        end -= 1
    if end - start < 2 or (start, end) == (0, len(values)):
        return
    body = (values[start:end, column].astype(np.float64) for column in columns)
    statistics = np.transpose([(*_moments(column), np.median(column), column.min(), column.max()) for column in body])
    moments, ranks = statistics[:-3], statistics[-3:]
    for row in (*range(start), *range(end, len(values))):
        numbers = values[row, columns].astype(np.float64)
        fits = list(_as_shown(numbers, moments))
        if row in sums:  # it may have means in some columns, or be older than the last change of the rows
            if end - start > 2 and (numbers == moments[0]).all() and (numbers > ranks[2]).any():
                yield row
            beyond = np.abs(numbers) > 3 * np.abs(ranks).max(0)
            fits = [fits[0] | fits[1] | (beyond & (end - start > _SMALL))]
        elif _close(numbers, ranks).all(1).any() and end - start > _SMALL and _is_telling(numbers).sum() > 1:
            yield row
        if any(_is_evidence(values, columns, row, each) for each in fits):
            yield row


def _moments(column: np.ndarray) -> list[float]:
    return [column.sum(), column.mean(), len(column), column.std(), column.std(ddof=1)]


def _nameless(values: np.ndarray, columns: list[int]) -> Iterator[int]:
    """A row that is the sum of all above it in most columns, and in two of them is larger than any of those."""
    total, largest = np.zeros((2, 1, len(columns)))
    step = 1 + _CELLS // len(columns)
    for start in range(0, len(values), step):
        piece = values[start : start + step, columns].astype(np.float64)
        sums = np.cumsum(np.concatenate([total, piece]), 0)
        peaks = np.maximum.accumulate(np.concatenate([largest, np.abs(piece)]), 0)
        total, largest, sums, peaks = sums[-1:], peaks[-1:], sums[:-1], peaks[:-1]
        # In a column that doubles, each number is nearly the sum of those above it.
        fits = _close(piece, sums, np.where(np.abs(piece) > 2.1 * peaks, _ROUNDING, 1e-9)) & (piece != 0)
        is_most = 2 * fits.sum(1) > np.count_nonzero(sums, 1)
        for row in (start + np.flatnonzero(is_most & ((fits & (np.abs(piece) > peaks)).sum(1) > 1))).tolist():
            if row >= _FEWEST and _is_evidence(values, columns, row, fits[row - start]):
                yield row
                return

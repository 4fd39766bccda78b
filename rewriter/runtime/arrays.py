"""Converts and compares what a runtime takes and gives: arrays, lists of them, and None for an empty optional."""

from __future__ import annotations

from typing import Any

import numpy as np

Arrays = dict[str, Any]


def parts(value: Any) -> list[np.ndarray]:
    """The arrays of a tensor, a sequence or an optional."""
    if isinstance(value, list):
        return [array for item in value for array in parts(item)]
    return [] if value is None else [np.asarray(value)]


def converted(value: Any, old: Any, new: Any) -> Any:
    if isinstance(value, list):
        return [converted(item, old, new) for item in value]
    if value is None:
        return None
    array = np.asarray(value)
    with np.errstate(over="ignore"):
        return array.astype(new) if array.dtype == old else array


def widened(value: Any) -> Any:
    return converted(value, np.float32, np.float64)


def is_float(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def first_difference(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> tuple[int, ...] | None:
    """Where two arrays of one shape differ most, if by more than the tolerance, which is relative to their scale."""
    if not is_float(wanted):
        excess = np.asarray(found != wanted, float)
    else:
        a, b = np.asarray(found, np.float64), wanted.astype(np.float64)
        sizes = np.abs(b[np.isfinite(b)])
        scale = max(float(np.median(sizes)), 0.1) if sizes.size else 1.0
        with np.errstate(invalid="ignore"):
            excess = np.abs(a - b) - tolerance * (np.abs(b) + scale)
        excess = np.where((a == b) | np.isnan(b), 0, np.nan_to_num(excess, nan=np.inf))
    if not excess.size or excess.max() <= 0:
        return None
    return tuple(int(i) for i in np.unravel_index(excess.argmax(), excess.shape))


def are_alike(found: Any, wanted: Any) -> bool:
    """Whether two kernels computed the same thing, for all that one of them rounds to float32."""
    if isinstance(wanted, list):
        return isinstance(found, list) and len(found) == len(wanted) and all(map(are_alike, found, wanted))
    if found is None or wanted is None:
        return found is wanted
    return np.shape(found) == wanted.shape and first_difference(found, wanted, 1e-3) is None

"""The slope of one node along a direction, by central differences, with a bound on its own error.

Tensors, sequences and directions are all flat float64 vectors here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rewriter.runtime.arrays import parts
from rewriter.runtime.execution import CannotRun
from rewriter.runtime.kernels import Kernel
from rewriter.runtime.pieces import WIDE, WIDE_REFERENCE

# Steps, relative to the values that they move.
_FINE, _ROUGH, _BOLD = 1e-6, 5e-3, 2.0
_LINEAR = 1e-4
_SAMPLES = 2048
Directions = Mapping[int, np.ndarray]
"""For each argument that moves, its direction."""


class Slope(NamedTuple):
    """`values` and `doubts` have an entry for each output. At a kink, the doubt reaches both one-sided slopes."""

    values: list[np.ndarray]
    doubts: list[np.ndarray]
    direction: np.ndarray
    """The direction as rounding left it: a mask of -1e38 does not move at all."""


def flat(value: Any) -> np.ndarray:
    arrays = [array.ravel() for array in parts(value) if array.dtype.kind not in "OSU"]
    return np.asarray(arrays[0] if len(arrays) == 1 else np.concatenate([[], *arrays]), np.float64)


def shaped(vector: np.ndarray, like: Any, dtype: Any = None) -> Any:
    if not isinstance(like, list):
        return vector.reshape(np.shape(like)).astype(dtype or like.dtype, copy=False)
    pieces = np.split(vector, np.cumsum([np.size(item) for item in like])[:-1])
    return [shaped(piece, item, dtype) for piece, item in zip(pieces, like)]


def norm(vector: np.ndarray) -> float:
    return float(np.sqrt(np.dot(vector, vector)))


def typical(vector: np.ndarray, quantile: float = 0.5) -> float:
    """A quantile of the magnitudes that are finite and not zero; 0 if there are none."""
    sample = np.abs(vector[:: (vector.size // _SAMPLES) | 1])
    if not sample.any():
        sample = np.abs(vector)
    sample = np.sort(sample[(sample > 0) & (sample < np.inf)])
    return float(sample[int(quantile * sample.size)]) if sample.size else 0.0


def precision(value: Any) -> float:
    return max((float(np.finfo(a.dtype).eps) for a in parts(value) if a.dtype.kind == "f"), default=0.0)


def agree(found: Any, wanted: Any, tolerance: float, floor: float = 0.0) -> bool:
    """Whether `found` is near `wanted`, relative to its size, wherever that is finite."""
    if [a.shape for a in parts(found)] != [a.shape for a in parts(wanted)]:
        return False
    a, b = flat(found), flat(wanted)
    a, b = a[np.isfinite(b)], b[np.isfinite(b)]
    return bool(np.all(np.abs(a - b) <= tolerance * (np.abs(b) + typical(b, 0.75)) + floor))


def slope(
    kernel: Kernel,
    arguments: Sequence[Any],
    results: Sequence[Any],
    edges: Sequence[int],
    direction: np.ndarray,
    stretch: float = 1.0,
) -> Slope:
    """Move the arguments at `edges`, which hold one tensor. `results` are the node's own outputs. Raises `CannotRun`.

    Float64 is best. Without such a kernel in onnxruntime, a node that is linear in this tensor, as a convolution is,
    loses nothing to a bold step in float32. That is far quicker than `onnx.reference`, which comes next.
    """
    x = flat(arguments[edges[0]])
    unit = stretch / (typical(direction / x, 0.9) or typical(direction) or 1.0)

    def measure(step: float, wide: bool, reference: bool = False) -> Slope:
        def run(moved: Sequence[Any]) -> list[Any]:
            return kernel.run(moved, WIDE_REFERENCE if reference else WIDE) if wide else kernel.native(moved)

        centre = run(arguments) if wide else results
        if (reference or kernel.is_random) and not all(agree(b, a, 1e-3) for a, b in zip(results, centre)):
            raise CannotRun("it computes something else in float64")
        sides, points = [], []
        for sign in (1, -1):
            point = shaped(x + (sign * step) * direction, arguments[edges[0]], np.float64 if wide else None)
            sides.append(run([point if index in edges else value for index, value in enumerate(arguments)]))
            points.append(flat(point))
        pairs = [_difference(y, up, down, step) for y, up, down in zip(centre, sides[0], sides[1])]
        taken = np.nan_to_num((points[0] - points[1]) / (2 * step), nan=0.0, posinf=0.0, neginf=0.0)
        return Slope([value for value, _ in pairs], [doubt for _, doubt in pairs], taken)

    is_widenable = precision(arguments[edges[0]]) < 1e-6
    with contextlib.suppress(CannotRun):
        if is_widenable:
            fine = measure(_FINE * unit, wide=True)
            if _doubt(fine) > 0.01 * sum(map(norm, fine.values)):  # a kink, or a kernel that is float32 inside
                with contextlib.suppress(CannotRun):
                    rough = measure(_ROUGH * unit / stretch, wide=True)
                    return rough if _doubt(rough) < _doubt(fine) / 4 else fine
            return fine

    with contextlib.suppress(CannotRun):
        bold = measure(_BOLD * unit / stretch, wide=False)
        if all(norm(doubt) <= _LINEAR * norm(value) for value, doubt in zip(bold.values, bold.doubts)):
            other = measure(_BOLD * unit / stretch / 3, wide=False)  # an odd function shows no gap at its centre
            if all(norm(a - b) <= _LINEAR * norm(a) for a, b in zip(bold.values, other.values)):
                return bold
    with contextlib.suppress(CannotRun):
        if is_widenable:
            return measure(_FINE * unit, wide=True, reference=True)
    return measure(_ROUGH * unit / stretch**0.75, wide=False)


def _doubt(found: Slope) -> float:
    return sum(map(norm, found.doubts))


def _difference(centre: Any, ahead: Any, behind: Any, step: float) -> tuple[np.ndarray, np.ndarray]:
    y, up, down = flat(centre), flat(ahead), flat(behind)
    if not y.size == up.size == down.size:
        raise CannotRun("the size of its output depends on the values of its input")
    if not (eps := precision(centre)):
        return np.zeros(y.size), np.zeros(y.size)
    value = (up - down) / (2 * step)
    doubt = (np.abs(up + down - 2 * y) / 2 + eps * np.abs(y)) / step
    if not np.isfinite(doubt).all():
        is_wild = ~np.isfinite(doubt)
        value[is_wild], doubt[is_wild] = 0, np.where((up == down) & (up == y), 0, np.inf)[is_wild]
    return value, doubt

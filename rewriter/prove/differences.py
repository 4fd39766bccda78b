"""Compares gradients with central differences, at a step and a tolerance that suit the function's rounding noise."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rewriter.runtime.arrays import Arrays, widened
from rewriter.runtime.execution import CannotRun

_FEW, _MOST = 6, 300
"""Up to `_FEW` elements are always tried one by one, and never more than `_MOST`."""
_QUIET = 1e-11
_DIRECTIONS = 2
_UNEVEN = np.sqrt([1, 3, 7, 13, 29, 53])


class Disagreement(NamedTuple):
    place: tuple[int, ...]
    found: float
    expected: float


class Slopes(NamedTuple):
    """Differences on either side of a point. They part at a kink, where any value between them is a gradient."""

    left: float
    right: float
    noise: float

    @property
    def central(self) -> float:
        return (self.left + self.right) / 2


class Differences:
    """The derivatives of `sum(seed * output)` at one point. Each is measured once, when it is first asked for."""

    def __init__(self, function: Callable[[Arrays], list[Any]], feed: Mapping[str, Any], seeds: Sequence[Any]) -> None:
        self._function, self._feed = function, {name: widened(array) for name, array in feed.items()}
        base = [np.asarray(output, np.float64) for output in function(self._feed)]
        self._parts = [(np.isfinite(y), y, np.broadcast_to(seed, y.shape)) for y, seed in zip(base, seeds)]
        self._size = float(sum(np.abs(y[kept] * seed[kept]).sum() for kept, y, seed in self._parts))
        self._noises: dict[str, float] = {}
        self._slopes: dict[Any, Slopes] = {}

    def _change(self, name: str, shift: np.ndarray) -> float:
        try:
            outputs = self._function(self._feed | {name: np.asarray(self._feed[name] + shift)})
        except CannotRun:
            return np.nan
        if any(np.shape(moved) != y.shape for moved, (_, y, _) in zip(outputs, self._parts)):
            return np.nan
        pairs = zip(outputs, self._parts)
        with np.errstate(all="ignore"):
            return float(
                sum(((np.asarray(moved)[kept] - y[kept]) * seed[kept]).sum() for moved, (kept, y, seed) in pairs)
            )

    def _direction(self, name: str, number: int) -> np.ndarray:
        rng, shape = np.random.default_rng(number), self._feed[name].shape
        return np.asarray(rng.uniform(0.5, 1, shape) * rng.choice([-1, 1], shape))

    def noise(self, name: str) -> float:
        """A kernel may round to float32 inside, whatever its type. Then tiny steps fit no parabola."""
        if name not in self._noises:
            changes = [self._change(name, self._direction(name, 0) * 1e-6 * step) for step in _UNEVEN]
            powers = np.vander(_UNEVEN, 3)
            rough = 2 * float(np.abs(changes - powers @ np.linalg.pinv(powers) @ changes).max())
            still = not np.any(np.diff(changes))  # flat, or rounded so coarsely that these steps vanish
            coarse = still and self._change(name, self._direction(name, 0) * 1e-4) not in (changes[0], 0)
            if coarse or rough > _QUIET * (1 + self._size):
                self._noises[name] = max(rough, 3e-8 * self._size)
            else:
                self._noises[name] = 0.0
        return self._noises[name]

    def _measure(self, name: str, key: Any, direction: np.ndarray, step: float) -> Slopes:
        if (name, key, step) not in self._slopes:
            left, right = (self._change(name, direction * sign * step) * sign / step for sign in (-1, 1))
            noise = max(self.noise(name), 4e-16 * self._size) / step
            self._slopes[name, key, step] = Slopes(left, right, noise)
        return self._slopes[name, key, step]

    def compare(self, name: str, gradient: np.ndarray) -> Disagreement | bool:
        """The worst disagreement; else whether anything could be compared."""
        point, gradient = self._feed[name], np.asarray(gradient, np.float64)
        noisy = self.noise(name) > 0
        step, tolerance = (4e-3, 2e-3) if noisy else (1e-6, 1e-5)
        if (
            point.size > _FEW
            and self._size
            and not noisy
            and np.isfinite(gradient).all()
            and self._along_directions(name, gradient)
        ):
            return True
        indices = [index for index in np.ndindex(point.shape) if np.isfinite(point[index])]
        if len(indices) > _MOST:
            indices = [indices[i] for i in np.random.default_rng(0).permutation(len(indices))[:_MOST]]
        measured = {}
        for index in indices:
            slopes = self._along_axis(name, index, step * max(1, abs(point[index]) / 10))
            if np.isfinite(slopes.central):
                measured[index] = slopes
        if not measured or not any(kept.any() for kept, _, _ in self._parts):
            return point.size == 0
        scale = float(np.median([min(abs(s.left), abs(s.right)) for s in measured.values()])) + 0.01
        worst, most, sharp = None, 0.0, False
        for index, slopes in measured.items():
            found, (low, high) = float(gradient[index]), sorted((slopes.left, slopes.right))
            allowed = tolerance * (min(abs(low), abs(high)) + scale) + 2 * slopes.noise
            excess = max(low - found, found - high) - allowed if np.isfinite(found) else np.inf
            sharp |= 2 * slopes.noise < 0.05 * (abs(slopes.central) + scale)
            if excess > most and not self._agrees_closer(name, index, found):
                worst, most = Disagreement(index, found, slopes.central), excess
        return worst or sharp

    def _along_axis(self, name: str, index: tuple[int, ...], step: float) -> Slopes:
        unit = np.zeros(self._feed[name].shape)
        unit[index] = 1
        return self._measure(name, index, unit, step)

    def _agrees_closer(self, name: str, index: tuple[int, ...], found: float) -> bool:
        """A function that bends fast needs a smaller step. Noise will not hit five digits by chance."""
        return found != 0 and abs(self._along_axis(name, index, 1e-7).central / found - 1) < 1e-5

    def _along_directions(self, name: str, gradient: np.ndarray) -> bool:
        """In float64 a random direction shows a fault in any element, for the price of one."""
        for number in range(_DIRECTIONS):
            direction = self._direction(name, number)
            slopes = self._measure(name, number, direction, 1e-6)
            allowed = 3e-6 * float(np.sqrt((gradient**2).sum())) + 2 * slopes.noise
            if not abs(slopes.central - (gradient * direction).sum()) <= allowed:
                return False
        return True

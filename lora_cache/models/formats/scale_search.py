"""Rounds groups of weights to integer levels, trying several scales for each group and keeping the least error.

The sums run in a fixed order, without fast maths, so every machine gives a model the same codes.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# While the scales are compared, a value's levels are looked up by its ratio to its group's peak, in this many steps
# from 0 to 1.
_STEPS = 2048
_SMALLEST_PEAK = 1e-30


class ScaleSearch:
    """`levels` are ascending integers. Each candidate is the level, whole or not, to which it maps a group's peak."""

    def __init__(self, levels: Floats, candidates: Floats) -> None:
        midpoints = (levels[:-1] + levels[1:]) / 2
        ratios = np.linspace(-1, 1, 2 * _STEPS + 1)
        self._candidates = candidates.astype(np.float32)
        self._levels_by_ratio = levels[midpoints.searchsorted(ratios[:, None] * candidates)].astype(np.int8)
        # Every midpoint is a multiple of a half, so all the values in one half-step have the same nearest level.
        self._nearest = midpoints.searchsorted(np.arange(-128, 128, 0.5) + 0.25).astype(np.uint8)

    def round(self, groups: Floats, scales: Floats | None = None) -> tuple[NDArray[np.uint8], Floats]:
        """Takes a row for each group. Returns each value's index in the levels, and each group's float16 scale."""
        if scales is None:
            peaks = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1).ravel()
            scales = _best_scales(groups, peaks, self._candidates, self._levels_by_ratio)
            scales = scales.astype(np.float16).astype(np.float32)
        return _nearest_levels(groups, scales, self._nearest), scales


def _compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    try:
        return cast(Callable[Arguments, Result], numba.njit(nogil=True, error_model="numpy", cache=True)(function))
    except RuntimeError:  # There is no folder in which Numba may keep its cache.
        return cast(Callable[Arguments, Result], numba.njit(nogil=True, error_model="numpy")(function))


@_compiled
def _best_scales(groups: Floats, peaks: Floats, candidates: Floats, levels_by_ratio: NDArray[np.int8]) -> Floats:
    """For each candidate, rounds the group and then fits the scale to those levels by least squares."""
    scales = np.zeros(len(groups), np.float32)
    ratios = np.empty(groups.shape[1], np.float32)
    squares, products, norms = np.empty_like(candidates), np.empty_like(candidates), np.empty_like(candidates)
    for group in range(len(groups)):
        peak = peaks[group]
        if not _SMALLEST_PEAK < abs(peak) < np.inf:
            scales[group] = 0 * peak  # If the peak is not finite this is NaN, which the caller refuses.
            continue
        for index in range(len(ratios)):
            ratios[index] = groups[group, index] / peak
        for each in range(len(candidates)):
            squares[each] = products[each] = norms[each] = 0
        for ratio in ratios:
            step = np.uint32(ratio * np.float32(_STEPS) + np.float32(_STEPS + 0.5))
            for each in range(len(candidates)):
                level = np.float32(levels_by_ratio[step, each])
                miss = ratio * candidates[each] - level
                squares[each] += miss * miss
                products[each] += miss * level
                norms[each] += level * level
        for each in range(len(candidates)):
            squares[each] = (squares[each] - products[each] ** 2 / norms[each]) / candidates[each] ** 2
        best = squares.argmin()
        scales[group] = peak / candidates[best] * (1 + products[best] / norms[best])
    return scales


@_compiled
def _nearest_levels(groups: Floats, scales: Floats, nearest: NDArray[np.uint8]) -> NDArray[np.uint8]:
    indices, middle = np.empty(groups.shape, np.uint8), np.float32(len(nearest) // 2)
    for group in range(len(groups)):
        factor = np.float32(2) / scales[group] if scales[group] else np.float32(0)
        for index in range(groups.shape[1]):
            half_steps = np.int32(groups[group, index] * factor + middle) if abs(factor) > 0 else len(nearest) // 2
            indices[group, index] = nearest[np.uint32(min(max(half_steps, 0), len(nearest) - 1))]
    return indices

"""Tolerances for the columns of a tensor that are far smaller than the rest, as scores beside boxes.

A column is all elements with one index along any one axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphcut.check.compare import ZERO_SCALE, root_mean_square
from graphcut.ir.arrays import Array

#: A column is small if its largest element is under this share of the tensor's root mean square,
_SMALL = 1 / 30
#: and if ordinary columns with as few elements would be that small only with this probability.
_CHANCE = 1e-3
#: Its absolute tolerance is its largest element times this many relative tolerances, or this share.
_RTOLS, _LARGEST_SHARE = 10, 0.015


def column_peaks(array: Array, axis: int) -> Array:
    """Return the largest finite absolute value at each index along an axis."""
    others = tuple(other for other in range(array.ndim) if other != axis)
    peaks: Array = np.abs(array).max(others, initial=0, where=np.isfinite(array))
    return peaks.astype(np.float64)


class Columns:
    """The columns of one output, as ordinary samples show them."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.scale = root_mean_square(list(values))
        #: For each axis of one size in all samples: its peaks, and the elements of a column.
        self._axes: dict[int, tuple[Array, int]] = {}
        tensors = all(isinstance(v, np.ndarray) and v.dtype.kind == "f" for v in values)
        if not tensors or len({value.ndim for value in values}) != 1:
            return
        self._rank = values[0].ndim
        for axis, sizes in enumerate(zip(*(value.shape for value in values), strict=True)):
            if len(set(sizes)) == 1 and sizes[0] > 1:
                peaks = np.max([column_peaks(value, axis) for value in values], axis=0)
                self._axes[axis] = peaks, sum(value.size for value in values) // sizes[0]

    def tolerances(self, expected: Any, rtol: float) -> dict[int, Array]:
        """Return the absolute tolerance at each index of the axes that have small columns."""
        found = {}
        for axis, (peaks, count) in self._axes.items():
            shape = np.shape(expected)
            if not (rtol and count) or len(shape) != self._rank or shape[axis] != len(peaks):
                continue
            share = min(_SMALL, (_CHANCE / len(peaks)) ** (1 / count))
            if (peaks < share * self.scale).any():
                peaks = np.maximum(peaks, column_peaks(expected, axis))
                # Zeros may come from a cut-off such as Relu, which rounding can cross.
                sizes = np.where(peaks, peaks, min(ZERO_SCALE, self.scale))
                limits = sizes * min(_RTOLS * rtol, _LARGEST_SHARE)
                found[axis] = np.where(peaks < share * self.scale, limits, np.inf)
        return found

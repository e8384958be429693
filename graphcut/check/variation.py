"""Variation that a conversion has lost, though the cosine and the top-1 agreement hide it.

Both follow the largest numbers. So scores beside boxes in pixels may all be rounded to 0, and a
score beside a large offset to a constant. Each group of columns of one magnitude is therefore
compared by itself, around its own mean. A column is all elements with one index along an axis.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphcut.ir.arrays import Array

#: Variation is lost where the error is this share of it, which is a correlation of about 0.8.
LOST = 0.6
#: Columns whose largest elements are this many times apart belong to different groups.
_GAP = 8
#: A group has at least this share of the columns; fewer are outliers of one quantity.
_LEAST_SHARE = 1 / 16
#: The fewest elements that show a variation, in a whole tensor and in a group.
_LEAST_ELEMENTS, _LEAST_IN_GROUP = 3, 8
#: Variation below this share of the largest element is float32's own rounding.
_NOISE = 1e-6
#: A longer axis lists classes or positions, and no quantities of different kinds.
_MOST_COLUMNS = 4096


class Loss(NamedTuple):
    #: The error around its mean, over the variation around its mean.
    share: float
    where: str


@dataclass(frozen=True)
class Moments:
    """Sums for each column. Those of several samples add up."""

    #: By axis: the count, sum and squares of the reference, the sum and squares of the error, and
    #: the reference's peak. The axis None has the whole tensor as one column.
    by_axis: dict[int | None, Array]

    @classmethod
    def of(cls, expected: Array, actual: Array) -> Moments:
        finite = np.isfinite(expected) & np.isfinite(actual)
        ours = np.where(finite, expected, 0).astype(np.float64)
        error = np.where(finite, actual, 0) - ours
        terms, peaks = (finite, ours, ours * ours, error, error * error), np.abs(ours)
        by_axis: dict[int | None, Array] = {}
        for axis in (None, *range(ours.ndim)):
            if axis is None or (
                1 < ours.shape[axis] <= _MOST_COLUMNS and not _sums_to_one(ours, axis)
            ):
                others = tuple(other for other in range(ours.ndim) if other != axis)
                rows = [*(term.sum(others) for term in terms), peaks.max(others, initial=0)]
                by_axis[axis] = np.array(rows, np.float64).reshape(len(rows), -1)
        return cls(by_axis)

    def __add__(self, other: Moments) -> Moments:
        """An axis counts only if it has one size in all samples."""
        return Moments(
            {
                axis: np.vstack([ours[:-1] + theirs[:-1], np.maximum(ours[-1], theirs[-1])])
                for axis, ours in self.by_axis.items()
                if (theirs := other.by_axis.get(axis)) is not None and theirs.shape == ours.shape
            }
        )

    def worst(self) -> Loss:
        found = [Loss(0.0, "")]
        for axis, table in self.by_axis.items():
            peaks, least = table[-1], _LEAST_ELEMENTS if axis is None else _LEAST_IN_GROUP
            for group in _groups(peaks):
                count, total, squares, error, error_squares = table[:-1, group].sum(1)
                if count < least or len(group) < _LEAST_SHARE * len(peaks):
                    continue
                variation = squares / count - (total / count) ** 2
                if variation > (_NOISE * peaks.max()) ** 2:
                    spread = max(error_squares / count - (error / count) ** 2, 0)
                    span = f" at {group.min()} to {group.max()} of axis {axis}"
                    whole = len(group) == len(peaks)
                    found.append(Loss(float(np.sqrt(spread / variation)), "" if whole else span))
        return max(found)


def _sums_to_one(array: Array, axis: int) -> bool:
    """The small classes of a distribution are rightly rounded to 0."""
    return bool(array.min(initial=0) >= 0 and np.allclose(array.sum(axis), 1, atol=0.02))


def _groups(peaks: Array) -> list[Array]:
    columns = np.argsort(peaks)[np.count_nonzero(peaks == 0) :]
    gaps = np.flatnonzero(peaks[columns[1:]] > _GAP * peaks[columns[:-1]])
    return np.split(columns, gaps + 1) if len(columns) else []

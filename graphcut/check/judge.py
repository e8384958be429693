"""Whether a candidate's value is right in one sample, given all that the reference has shown."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphcut.check.columns import Columns, column_peaks
from graphcut.check.compare import Allowance, Difference, Tolerance, compare, default_rtol, equal
from graphcut.inputs.flow import Array
from graphcut.inputs.reference import Sample, float_feeds
from graphcut.ort.sessions import Values

#: A candidate may be this many times as far from the reference as the reference is from itself,
#: when it is optimised or when its inputs are rounded otherwise.
DRIFT = 4.0
#: Inputs are moved by up to this many units in the last place, in this many runs. float16 is
#: moved less, as its sums are made in float32.
_ULPS, _COARSE_ULPS, _NUDGES = 16, 2, 3
#: With no float to move, a small column may be off by this share of the output's scale.
_ROUNDING = 16 * float(np.finfo(np.float32).eps)


@dataclass
class Doubt:
    """A difference that may be the reference's own rounding, amplified or beside a small value."""

    name: str
    sample: Sample
    actual: Any
    allowance: Allowance
    #: The largest change that nudging the inputs made, overall and in each column.
    noise: float = 0.0
    column_noise: dict[int, Array] = field(default_factory=dict)


class Judge:
    def __init__(
        self,
        samples: Sequence[Sample],
        elements: Mapping[str, int],
        tolerance: Tolerance,
        least_rtol: float,
        floors: Mapping[str, float] | None = None,
    ) -> None:
        """`floors` are added to the default absolute tolerance of some values."""
        self._floors = floors or {}
        self._usual = [sample for sample in samples if sample.usual] or samples[:1]
        self._elements, self._tolerance, self._least_rtol = elements, tolerance, least_rtol
        self._columns: dict[str, Columns] = {}

    def _compare(self, name: str, expected: Any, actual: Any, allowance: Allowance) -> Difference:
        tolerance = self._tolerance.of(name)
        if name in self._floors and tolerance.atol is None:
            allowance = replace(allowance, slack=allowance.slack + self._floors[name])
        return compare(expected, actual, self._elements[name], tolerance, allowance)

    def _of(self, name: str) -> Columns:
        if name not in self._columns:
            self._columns[name] = Columns([sample.results[name] for sample in self._usual])
        return self._columns[name]

    def _allowance(self, name: str, sample: Sample) -> Allowance:
        if sample.usual:
            return Allowance(least_rtol=self._least_rtol)
        # A sample of one element, or of zeros, says nothing of the scale that rounding has.
        ignore = "not finite" if sample.kind == "extreme" else "nan"
        return Allowance(0, self._least_rtol, self._of(name).scale, sample.gain, ignore)  # type: ignore[arg-type]

    def unoptimised(
        self, name: str, sample: Sample, actual: Any
    ) -> tuple[Difference, Doubt | None]:
        expected = sample.results[name]
        if _identical(expected, actual):
            return equal(actual, self._elements[name]), None
        allowance = self._allowance(name, sample)
        found = self._compare(name, expected, actual, allowance)
        if found.problem or found.where is None:
            return found, None
        if not found.ok:
            return found, None if sample.usual else Doubt(name, sample, actual, allowance)
        defaults = self._tolerance.of(name).atol is None and found.judged_by <= {"elements"}
        if defaults and sample.kind != "extreme":
            rtol = max(default_rtol(self._elements[name]), self._least_rtol)
            if columns := self._of(name).tolerances(expected, rtol):
                allowance = replace(allowance, columns=columns)
                found = self._compare(name, expected, actual, allowance)
                return found, None if found.ok else Doubt(name, sample, actual, allowance)
        return found, None

    def optimised(
        self, name: str, sample: Sample, nearest: Any, actual: Any, slack: float
    ) -> Difference:
        """Compare with the optimised reference, or else with the unoptimised one plus `slack`."""
        if _identical(nearest, actual):
            return self._compare(name, nearest, actual, Allowance())
        allowance = self._allowance(name, sample)
        found = self._compare(name, nearest, actual, allowance)
        if found.ok:
            return found
        return self._compare(name, sample.results[name], actual, replace(allowance, slack=slack))

    def measure_noise(
        self,
        doubts: Sequence[Doubt],
        run: Callable[[Values], Values | None],
        floats: Mapping[str, Sequence[float]],
    ) -> None:
        """Run the doubts' one sample with nudged inputs.

        `floats` are the inputs to nudge, each with the constants that it must stay equal to.
        """
        sample, rng = doubts[0].sample, np.random.default_rng(0)
        names = float_feeds(sample.feeds, floats)
        for doubt in doubts if not names else ():
            noise = _ROUNDING * self._of(doubt.name).scale / DRIFT
            doubt.column_noise = {axis: np.array(noise) for axis in doubt.allowance.columns}
        for _ in range(_NUDGES if names else 0):
            nudged = {name: _nudged(sample.feeds[name], floats[name], rng) for name in names}
            if (results := run(sample.feeds | nudged)) is None:
                continue
            for doubt in doubts:
                before, after = sample.results[doubt.name], results[doubt.name]
                moved = self._compare(doubt.name, before, after, Allowance(ignore="not finite"))
                if not moved.problem and np.isfinite(moved.max_abs):
                    doubt.noise = max(doubt.noise, moved.max_abs)
                    for axis in doubt.allowance.columns:
                        with np.errstate(all="ignore"):
                            peaks = column_peaks(after - before, axis)
                        doubt.column_noise[axis] = np.maximum(
                            doubt.column_noise.get(axis, 0), peaks
                        )

    def again(self, doubt: Doubt) -> Difference:
        """Compare once more, allowing for the noise that was measured."""
        old = doubt.allowance
        columns = {
            axis: limits + DRIFT * doubt.column_noise.get(axis, np.zeros(()))
            for axis, limits in old.columns.items()
        }
        new = replace(old, columns=columns) if columns else replace(old, slack=DRIFT * doubt.noise)
        return self._compare(doubt.name, doubt.sample.results[doubt.name], doubt.actual, new)


def _identical(one: Any, other: Any) -> bool:
    tensors = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    return tensors and one.dtype == other.dtype and np.array_equal(one, other)


def _nudged(array: Array, constants: Sequence[float], rng: np.random.Generator) -> Array:
    ulps = _COARSE_ULPS if array.itemsize < 4 else _ULPS
    factors = 1 + rng.uniform(-ulps, ulps, array.shape) * float(np.finfo(array.dtype).eps)
    with np.errstate(all="ignore"):
        stays = np.isin(array, np.array(constants).astype(array.dtype))
        return np.where(stays, array, array * factors).astype(array.dtype)

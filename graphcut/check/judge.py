"""Whether a candidate's value is right in one sample, given all that the reference has shown."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphcut.check.columns import Columns, column_peaks
from graphcut.check.compare import (
    Allowance,
    Difference,
    compare,
    default_rtol,
    equal,
    magnitude,
    overall,
)
from graphcut.check.precision import as_type, is_castable, is_float
from graphcut.check.tolerance import Tolerance
from graphcut.check.variation import LOST
from graphcut.inputs.reference import Sample, Subject, float_feeds
from graphcut.ir import walk
from graphcut.ir.arrays import Array
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.values import element_of
from graphcut.ort.sessions import Values

#: A candidate may be this many times as far from the reference as the reference is from itself,
#: when it is optimised or when its inputs are rounded otherwise.
DRIFT = 4.0
#: Inputs are moved by up to this many units in the last place, in this many runs. float16 is
#: moved less, as its sums are made in float32.
_ULPS, _COARSE_ULPS, _NUDGES = 16, 2, 3
#: With no float to move, a small column may be off by this share of the output's scale.
_ROUNDING = 16 * float(np.finfo(np.float32).eps)
#: The CPU's Sigmoid adds 0.5 to an approximation, so however small a result is, it is off by up to
#: twice the rounding of 1. Neither a more exact provider nor a sum in another order may fail for that.
_SIGMOID = 4 * float(np.finfo(np.float32).eps)
#: An ill-conditioned reference could excuse any fault, so at most this share of its peak counts.
_MOST_OWN_ERROR = 1e-3
#: Further float16 cuts widen the tolerance no more, so that it stays below a real fault's error.
_MOST_ROUNDINGS = 9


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
    """Every comparison of two values goes through this, or through the two measures below it."""

    def __init__(
        self,
        reference: Subject,
        candidates: Sequence[Model],
        tolerance: Tolerance,
        samples: Sequence[Sample] = (),
        cuts: Sequence[Sequence[str]] = (),
        own_error: Callable[[str, Sample], float] | None = None,
    ) -> None:
        """`cuts` are the inner values that the candidate hands from model to model.

        `own_error` gives how far a value of the reference is from the exact one.
        """
        self._own_error = own_error
        models = [stage.model for stage in reference.running]
        #: The element type of each input and output, in the reference if that has it.
        self.elements = {
            value.name: element_of(value.type)
            for model in (*candidates, *models, reference.model)
            for value in (*model.graph.input, *model.graph.output)
        }
        #: The candidate's types of the outputs that have another width.
        self.recast = {
            value.name: element
            for model in candidates
            for value in model.graph.output
            if is_castable(element := value.type.tensor_type.elem_type, self.elements[value.name])
        }
        # onnxruntime keeps float16 as float32 between ops on the CPU, and a cut rounds it. The
        # errors of several cuts add up as a random walk does.
        coarse, handed = pb.TensorProto.FLOAT16, [*cuts, *(m.output_names for m in models[:-1])]
        roundings = sum(any(self.elements[name] == coarse for name in cut) for cut in handed)
        least = default_rtol(coarse) * math.sqrt(min(roundings, _MOST_ROUNDINGS))
        self._least_rtol = max(
            [least, *map(default_rtol, (*self.recast.values(), reference.rounded_to))]
        )
        self._floors, self._tolerance = _error_floors(reference.model), tolerance
        self._usual = [sample for sample in samples if sample.usual] or samples[:1]
        self._columns: dict[str, Columns] = {}

    def _compare(
        self, name: str, expected: Any, actual: Any, allowance: Allowance, element: int = 0
    ) -> Difference:
        tolerance, element = self._tolerance.of(name), element or self.elements.get(name, 0)
        if name in self._floors and tolerance.atol is None:
            allowance = replace(allowance, slack=allowance.slack + _SIGMOID)
        if name in self.recast:
            actual = as_type(actual, element)
        found = compare(expected, actual, element, tolerance, allowance)
        is_noise = name in self._floors and not found.problem and found.max_abs <= _SIGMOID
        if is_noise and not found.ok and "elements" not in found.judged_by:
            # Results that are no larger than that error have no direction to compare.
            return replace(found, ok=True, cosine=None, moments=None)
        return found

    def inner(self, name: str, expected: Any, actual: Any, ours: int, theirs: int) -> Difference:
        """Compare a value inside two models, whose element types there are `ours` and `theirs`."""
        actual = as_type(actual, ours) if is_castable(theirs, ours) else actual
        return self._compare(
            name, expected, actual, Allowance(least_rtol=default_rtol(theirs)), ours
        )

    def overall(self, name: str, samples: Iterable[Difference]) -> Difference:
        return overall(samples, self._tolerance.of(name))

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

    def _excused(self, name: str, sample: Sample, found: Difference) -> float:
        """Return the reference's own error, if a difference fails the default tolerance."""
        is_default = self._tolerance.of(name).atol is None and found.judged_by <= {"elements"}
        if found.ok or found.problem or not is_default or not self._own_error:
            return 0.0
        error = self._own_error(name, sample)
        most = _MOST_OWN_ERROR * magnitude(sample.results[name])
        return min(error, most) if math.isfinite(error) else 0.0

    def unoptimised(
        self, name: str, sample: Sample, actual: Any
    ) -> tuple[Difference, Doubt | None]:
        expected = sample.results[name]
        if _identical(expected, actual) and not self._tolerance.of(name).statistical:
            return equal(actual, self.elements[name]), None
        allowance = self._allowance(name, sample)
        found = self._compare(name, expected, actual, allowance)
        if excused := self._excused(name, sample, found):
            allowance = replace(allowance, slack=excused)
            found = self._compare(name, expected, actual, allowance)
        if found.problem or found.where is None:
            return found, None
        if not found.ok:
            return found, None if sample.usual else Doubt(name, sample, actual, allowance)
        defaults = self._tolerance.of(name).atol is None and found.judged_by <= {"elements"}
        if defaults and sample.kind != "extreme":
            rtol = max(default_rtol(self.elements[name]), self._least_rtol)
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
        expected = sample.results[name]
        found = self._compare(name, expected, actual, replace(allowance, slack=slack))
        if excused := self._excused(name, sample, found):
            return self._compare(name, expected, actual, replace(allowance, slack=slack + excused))
        return found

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
            axis: limits + DRIFT * _pooled(doubt.column_noise.get(axis, np.zeros(())), limits)
            for axis, limits in old.columns.items()
        }
        new = (
            replace(old, columns=columns)
            if columns
            else replace(old, slack=old.slack + DRIFT * doubt.noise)
        )
        return self._compare(doubt.name, doubt.sample.results[doubt.name], doubt.actual, new)


def _pooled(noise: Array, limits: Array) -> Array:
    """Give the columns that are mostly noise, as a gradient that should be 0, their largest noise.

    A few runs of a column with few elements say little of its own.
    """
    is_noise = noise > limits
    return np.where(is_noise, np.max(np.where(is_noise, noise, 0)), noise)


def largest_error(one: object, other: object, element: int) -> float:
    """Return the largest difference between two values; infinite if they cannot be compared."""
    found = compare(one, other, element, Tolerance())
    return math.inf if found.problem else found.max_abs


def squared_error(expected: object, actual: object, element: int) -> float:
    """Return the squared error of a value over its squared length, for ranking layers by."""
    found = compare(expected, actual, element, Tolerance(min_cosine=-1))
    if found.problem:  # another shape counts as nothing right
        return 1.0
    if not is_float(element):
        return found.out_of_tolerance / (found.elements or 1)
    lost = found.moments.worst().share if found.moments else 0
    return found.norm_error**2 + (lost**2 if lost > LOST else 0)


def _error_floors(model: Model) -> set[str]:
    """Return the results of Sigmoid, and the values that they are moved into."""
    found: set[str] = set()
    for node in map(model.index.nodes.__getitem__, model.index.order):
        moved = node.input[moves] if (moves := op_of(node).moves) else ()
        if walk.is_op(node, "Sigmoid") or not found.isdisjoint(moved):
            found.update(node.output)
    return found


def _identical(one: Any, other: Any) -> bool:
    tensors = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    return tensors and one.dtype == other.dtype and np.array_equal(one, other)


def _nudged(array: Array, constants: Sequence[float], rng: np.random.Generator) -> Array:
    ulps = _COARSE_ULPS if array.itemsize < 4 else _ULPS
    factors = 1 + rng.uniform(-ulps, ulps, array.shape) * float(np.finfo(array.dtype).eps)
    with np.errstate(all="ignore"):
        stays = np.isin(array, np.array(constants).astype(array.dtype))
        return np.where(stays, array, array * factors).astype(array.dtype)

"""Whether two values are the same, and by how much they are not."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal

import numpy as np

from graphcut.check.results import OutputCheck
from graphcut.check.tolerance import Tolerance
from graphcut.check.variation import LOST, Moments
from graphcut.inputs.reference import leaves
from graphcut.ir.arrays import Array
from graphcut.ir.stored import BITS
from graphcut.ir.values import type_name

#: Default relative tolerance of each type; integers, booleans and strings have none.
_RTOL = {
    "float64": 1e-7,
    "complex128": 1e-7,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 5e-3,
    "bfloat16": 1.6e-2,
}
#: One step of rounding, for types too coarse for an absolute tolerance to mean anything.
_STEP = {"float8e4m3": 0.125, "float8e5m2": 0.25}
#: The default absolute tolerance is the relative one times the tensor's root mean square, so
#: that tiny outputs are still checked; the cap keeps a mask's -1e9 from hiding everything else.
_LARGEST_SCALE = 10.0
#: The scale of zeros, which have none of their own.
ZERO_SCALE = 1e-2
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Allowance:
    """What a check knows of a value beyond its two versions."""

    #: Added to the absolute tolerance.
    slack: float = 0.0
    #: The least default relative tolerance, where a coarser type is on the way.
    least_rtol: float = 0.0
    #: The least scale of the default absolute tolerance: the output's in ordinary samples.
    least_scale: float = 0.0
    #: How many times larger than ordinary ones the inputs were.
    gain: float = 1.0
    #: Expected elements that give no verdict: `nan`, or all that are `not finite`.
    ignore: Literal["", "nan", "not finite"] = ""
    #: For some axes, a lower default absolute tolerance at each index; see `columns.py`.
    columns: Mapping[int, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Difference:
    ok: bool = True
    elements: int = 0
    out_of_tolerance: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0
    #: The index of the largest absolute error, after the place in any sequence or map.
    where: tuple[int | str, ...] | None = None
    cosine: float | None = None
    #: Why the values could not be compared element by element.
    problem: str | None = None
    #: The length of the error over that of the expected tensor.
    norm_error: float = 0.0
    #: The rows of scores, or the labels, and how many of them have the same winner.
    rows: int = 0
    agreeing: int = 0
    #: What decides `ok`: `elements`, `cosine`, `top1`. Nothing does where the values are equal.
    judged_by: frozenset[str] = frozenset()
    #: Kept where the value is judged as a whole.
    moments: Moments | None = None
    #: The limits that it was judged by; see `OutputCheck.tolerance`.
    limits: Mapping[str, float] = field(default_factory=dict)

    @property
    def top1(self) -> float | None:
        return self.agreeing / self.rows if self.rows else None

    def as_check(self, name: str, subject: str, optimised: bool, sample: str | None) -> OutputCheck:
        return OutputCheck(
            name,
            subject,
            optimised,
            self.ok,
            self.elements,
            self.out_of_tolerance / self.elements if self.elements else 0.0,
            self.max_abs,
            self.max_rel,
            None if self.where is None else list(self.where),
            self.cosine,
            self.problem,
            sample,
            self.top1,
            sorted(self.judged_by),
            dict(self.limits),
        )

    def merge(self, other: Difference) -> Difference:
        """Return the totals, and the worse of each figure."""
        cosines = [cosine for cosine in (self.cosine, other.cosine) if cosine is not None]
        worse = max(self, other, key=lambda side: (side.out_of_tolerance > 0, side.max_abs))
        return Difference(
            self.ok and other.ok,
            self.elements + other.elements,
            self.out_of_tolerance + other.out_of_tolerance,
            max(self.max_abs, other.max_abs),
            max(self.max_rel, other.max_rel),
            other.where if other.max_abs > self.max_abs or self.where is None else self.where,
            min(cosines, default=None),
            self.problem or other.problem,
            max(self.norm_error, other.norm_error),
            self.rows + other.rows,
            self.agreeing + other.agreeing,
            self.judged_by | other.judged_by,
            self.moments + other.moments
            if self.moments and other.moments
            else self.moments or other.moments,
            worse.limits or self.limits or other.limits,
        )


def overall(samples: Iterable[Difference], tolerance: Tolerance) -> Difference:
    """Return the verdict on one value in all samples. Top-1 agreement is a share of them all."""
    total = reduce(Difference.merge, samples)
    if "top1" in total.judged_by and (total.top1 or 0) < (tolerance.min_top1 or 0):
        return replace(total, ok=False)
    if total.ok and total.moments:
        lost, cosine = total.moments.worst(), max(tolerance.min_cosine or 1, 0)
        if lost.share > max(LOST, math.sqrt(1 - cosine**2)):
            problem = f"its variation{lost.where} is lost: the error is {lost.share:.0%} of it"
            return replace(total, ok=False, problem=problem)
    return total


def equal(array: Array, element: int) -> Difference:
    """Return how an array compares with itself."""
    rows = _rows(array, element)
    cosine = 1.0 if array.size else None
    return Difference(elements=array.size, cosine=cosine, rows=rows, agreeing=rows)


def _is_score(array: Array, element: int) -> bool:
    """Whether an array holds floats or quantised numbers, and not indices."""
    return array.dtype.kind in "fc" or (array.dtype.kind in "iu" and BITS.get(element, 64) <= 8)


def _rows(array: Array, element: int) -> int:
    """Return how many winners an array names: one for each row of scores, or for each label."""
    if not _is_score(array, element):
        return array.size if array.dtype.kind in "iu" else 0
    is_ranked = array.ndim and array.shape[-1] > 1 and array.dtype.kind != "c"
    return array.size // array.shape[-1] if is_ranked else 0


def _agreeing(expected: Array, actual: Array, element: int) -> int:
    if not _is_score(expected, element):
        return int(np.count_nonzero(expected == actual))
    # Where the reference has a tie, any of its winners will do.
    chosen = np.take_along_axis(expected, actual.argmax(-1)[..., None], -1)[..., 0]
    best = expected.max(-1)
    is_lost = np.isnan(actual).any(-1)
    return int(np.count_nonzero(np.where(np.isnan(best), is_lost, (chosen == best) & ~is_lost)))


def default_rtol(element: int) -> float:
    return _RTOL.get(type_name(element), 0.0)


def compare(
    expected: Any,
    actual: Any,
    element: int,
    tolerance: Tolerance,
    allowance: Allowance | None = None,
) -> Difference:
    """Compare two values of any ONNX type."""
    if isinstance(expected, list | dict) and type(expected) is type(actual):
        keys = list(expected) if isinstance(expected, dict) else range(len(expected))
        if len(expected) != len(actual):
            return Difference(False, problem=f"{len(actual)} items in place of {len(expected)}")
        if isinstance(expected, dict) and set(expected) != set(actual):
            return Difference(False, problem="the map's keys differ")
        total = Difference()
        for key in keys:
            item = compare(expected[key], actual[key], element, tolerance, allowance)
            total = total.merge(
                item if item.where is None else replace(item, where=(key, *item.where))
            )
        return total
    if any(value is None or isinstance(value, list | dict) for value in (expected, actual)):
        if expected is actual:
            return Difference()
        return Difference(False, problem=f"{_what(actual)} in place of {_what(expected)}")
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape:
        return Difference(
            False, problem=f"shape {list(actual.shape)} in place of {list(expected.shape)}"
        )
    texts = expected.dtype.kind in "OU", actual.dtype.kind in "OU"
    if any(texts) != all(texts) or (expected.dtype != actual.dtype and not all(texts)):
        return Difference(False, problem=f"type {actual.dtype} in place of {expected.dtype}")
    if all(texts):
        wrong = np.argwhere(np.atleast_1d(expected != actual))
        where = tuple(wrong[0].tolist()) if len(wrong) else None
        return Difference(where is None, expected.size, len(wrong), where=where)
    with np.errstate(all="ignore"):
        return _numbers(expected, actual, element, tolerance, allowance or Allowance())


def _what(value: Any) -> str:
    return {list: "a sequence", dict: "a map", type(None): "no value"}.get(type(value), "a tensor")


def _chunks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _wide(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def root_mean_square(value: Any) -> float:
    """Return the root mean square of a value's finite floats."""
    squares = count = 0.0
    for chunk in _float_chunks(value):
        finite = np.abs(_wide(chunk[np.isfinite(chunk)]))
        with np.errstate(over="ignore"):
            squares, count = squares + float(np.square(finite).sum()), count + finite.size
    return math.sqrt(squares / count) if squares else 0.0


def _float_chunks(value: Any) -> Iterator[Array]:
    return (
        chunk for array in leaves(value) if array.dtype.kind in "fc" for chunk in _chunks(array)
    )


def _absolute_tolerances(
    expected: Array, atol: float, columns: Mapping[int, Array]
) -> Iterator[Array | float]:
    """Yield the absolute tolerance for each chunk."""
    for start in range(0, expected.size, _CHUNK):
        least: Array | float = atol
        for axis, limits in columns.items():
            flat = np.arange(start, min(start + _CHUNK, expected.size))
            stride = math.prod(expected.shape[axis + 1 :])
            least = np.minimum(least, limits[flat // stride % len(limits)])
        yield least


def _numbers(
    expected: Array, actual: Array, element: int, tolerance: Tolerance, allowance: Allowance
) -> Difference:
    name = type_name(element) if element else expected.dtype.name
    floats = "float" in name or "complex" in name
    whole = tolerance.statistical and expected.dtype.kind == "f" and expected.size
    moments = Moments.of(expected, actual) if whole else None
    if np.array_equal(expected, actual):
        return replace(equal(expected, element), moments=moments)
    default = max(_RTOL.get(name, 0.0), allowance.least_rtol) if floats else 0.0
    rtol = (
        tolerance.rtol if tolerance.rtol is not None and floats else _STEP.get(name[:10], default)
    )
    slack, columns = allowance.slack, allowance.columns
    if name == "bool":
        atol = slack = 0.0
    elif tolerance.atol is not None:
        atol, columns = tolerance.atol * (allowance.gain if floats else 1), {}
    else:
        scale = max(root_mean_square(expected), allowance.least_scale) or ZERO_SCALE
        atol = default * min(scale, _LARGEST_SCALE * allowance.gain)
    atols = _absolute_tolerances(expected, atol, columns)

    total, start = Difference(), 0
    products = np.zeros(4)
    for want, got, limit in zip(_chunks(expected), _chunks(actual), atols, strict=True):
        a, b = _wide(want), _wide(got)
        same = (want == got) | (np.isnan(a) & np.isnan(b))
        if allowance.ignore:
            same |= np.isnan(a) if allowance.ignore == "nan" else ~np.isfinite(a)
        finite = np.isfinite(a) & np.isfinite(b)
        # Large integers can differ by less than a float64 resolves.
        error = np.where(same, 0, np.where(finite, np.maximum(np.abs(a - b), not floats), np.inf))
        wrong = ~same & (~finite | (error > slack + limit + rtol * np.abs(a)))
        relative = np.where(finite & (a != 0), error / np.abs(a), 0)
        worst = int(error.argmax())
        where = (
            tuple(map(int, np.unravel_index(start + worst, expected.shape)))
            if error[worst]
            else None
        )
        figures = float(error[worst]), float(relative.max())
        decisive = int(np.where(wrong, error, 0).argmax()) if wrong.any() else worst
        limits = {"rtol": rtol, "atol": slack + float(np.broadcast_to(limit, a.shape)[decisive])}
        found = Difference(True, want.size, int(wrong.sum()), *figures, where, limits=limits)
        total = total.merge(found)
        a, b = a[finite], b[finite]
        products += [(x.conj() * y).sum().real for x, y in ((a, b), (a, a), (b, b), (a - b, a - b))]
        start += want.size
    both, first, second, apart = products.tolist()
    cosine = (
        both / math.sqrt(first) / math.sqrt(second) if first and second else float(first == second)
    )
    rows, judged_by, limits = _rows(expected, element), set(), {}
    ok = math.isfinite(total.max_abs)
    if tolerance.min_cosine is not None and _is_score(expected, element):
        judged_by.add("cosine")
        limits["min_cosine"] = tolerance.min_cosine
        ok &= cosine >= tolerance.min_cosine
    if tolerance.min_top1 is not None and rows:
        judged_by.add("top1")
        limits["min_top1"] = tolerance.min_top1
    if not judged_by or tolerance.rtol is not None or tolerance.atol is not None:
        judged_by.add("elements")
        limits |= total.limits
        ok &= not total.out_of_tolerance
    norm_error = (
        math.sqrt(apart / (first or second or 1)) if math.isfinite(total.max_abs) else math.inf
    )
    return replace(
        total,
        ok=ok,
        cosine=min(cosine, 1.0),
        norm_error=norm_error,
        rows=rows,
        agreeing=rows and _agreeing(expected, actual, element),
        judged_by=frozenset(judged_by),
        moments=moments,
        limits=limits,
    )


def magnitude(value: Any) -> float:
    """Return the largest finite absolute number in a value."""
    chunks = _float_chunks(value)
    return max((float(np.abs(c[np.isfinite(c)]).max(initial=0)) for c in chunks), default=0.0)


def weakness(samples: list[Any]) -> str | None:
    """Say why agreeing on these values of an output would mean little, if it would."""
    arrays = [array for value in samples for array in leaves(value) if array.size]
    if not arrays:
        return "empty"
    if all(array.dtype.kind == "f" and np.isnan(array).all() for array in arrays):
        return "all NaN"
    if all(array.dtype.kind == "f" and not np.isfinite(array).any() for array in arrays):
        return "never finite"
    first = arrays[0].flat[0]
    if sum(array.size for array in arrays) > 1 and all((array == first).all() for array in arrays):
        return "constant"
    return None

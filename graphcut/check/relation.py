"""The values that a contract promises, computed in numpy from runs of the original."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphcut.check.heads import appended, suppressed
from graphcut.inputs.reference import Relation
from graphcut.ir.arrays import Array
from graphcut.ir.edits import Adapt, Append, DynamicBatch, Rename, Specialization, Step, Suppress
from graphcut.ort.sessions import Values
from graphcut.ort.worker import RunError

Run = Callable[[Values], Values]
Subscripts = Mapping[str, tuple[slice | int, ...]]


@dataclass(frozen=True)
class Subscripted:
    """Only a part of some outputs is kept."""

    subscripts: Subscripts

    def sources(self, names: Sequence[str]) -> list[str]:
        return list(names)

    def results(self, run: Run, feeds: Values) -> Values:
        values = run(feeds)
        try:
            return values | {
                name: np.array(values[name][index])
                for name, index in self.subscripts.items()
                if name in values
            }
        except IndexError as error:
            raise RunError(str(error)) from None


@dataclass(frozen=True)
class Representable:
    """The candidate takes narrower integers, so a sample with larger ones says nothing."""

    dtypes: Mapping[str, np.dtype[np.generic]]
    inner: Relation | None

    def sources(self, names: Sequence[str]) -> list[str]:
        return self.inner.sources(names) if self.inner else list(names)

    def results(self, run: Run, feeds: Values) -> Values:
        for name in self.dtypes.keys() & feeds.keys():
            _check_range(name, feeds[name], self.dtypes[name])
        return self.inner.results(run, feeds) if self.inner else run(feeds)


@dataclass(frozen=True)
class ThroughEdits:
    """Inputs go back through the steps, and the original's results forward."""

    steps: Sequence[Step]

    def sources(self, names: Sequence[str]) -> list[str]:
        for step in reversed(self.steps):
            names = [source for name in names for source in _sources(step, name)]
        return list(dict.fromkeys(names))

    def results(self, run: Run, feeds: Values) -> Values:
        try:
            with np.errstate(all="ignore"):
                return _through(self.steps, run, feeds)
        except (ValueError, LookupError) as error:  # as the edited model may refuse these inputs
            raise RunError(f"the edit does not apply to these inputs: {error}") from None


def _sources(step: Step, name: str) -> list[str]:
    match step:
        case Rename():
            return [next((old for old, new in step.values.items() if new == name), name)]
        case Append() if name in (step.source, step.indices):
            return [step.output]
        case Suppress() if name in (step.source, step.output):
            return [step.output, step.boxes or step.output]
        case Adapt() if name == step.source:
            return [step.name]
    return [name]


def _through(steps: Sequence[Step], run: Run, feeds: Values) -> Values:
    later: list[tuple[Step, Values]] = []
    for at, step in reversed(list(enumerate(steps))):
        if isinstance(step, DynamicBatch):
            run = partial(_row_by_row, step, partial(_through, steps[:at], run))
            break
        later.append((step, feeds))
        feeds = _old_feeds(step, feeds)
    values = run(feeds)
    for step, own in reversed(later):
        values = _new_values(step, values, own)
    return values


def _old_feeds(step: Step, feeds: Values) -> Values:
    match step:
        case Rename():
            return _renamed(feeds, {new: old for old, new in step.values.items()})
        case Specialization():
            fixed = {n: np.array(v, t).reshape(shape) for n, (t, shape, v) in step.values.items()}
            return feeds | fixed
        case Adapt(side="input") if step.name in feeds:
            return feeds | {step.name: _old_input(step, feeds[step.name])}
    return feeds


def _new_values(step: Step, values: Values, feeds: Values) -> Values:
    match step:
        case Rename():
            return _renamed(values, step.values)
        case Specialization():
            return Subscripted(_subscripts(step)).results(lambda _: values, feeds)
        case Adapt(side="output") if step.name in values:
            old = values[step.name]
            return values | {step.source: old, step.name: _new_output(step, old)}
        case Append() if step.output in values:
            old = values[step.output]
            return values | {step.source: old} | appended(step, old, feeds)
        case Suppress() if step.output in values:
            old = values[step.output]
            return values | {step.source: old, step.output: suppressed(step, values)}
    return values


def _subscripts(step: Specialization) -> Subscripts:
    return {
        name: tuple(item if isinstance(item, int) else slice(*item) for item in items)
        for name, items in step.subscripts.items()
    }


def as_new_feeds(steps: Sequence[Step], feeds: Values) -> Values:
    """Return the inputs of the edited model that come nearest to some of the original's."""
    for step in steps:
        match step:
            case Rename():
                feeds = _renamed(feeds, step.values)
            case Specialization():
                feeds = {name: value for name, value in feeds.items() if name not in step.values}
            case Adapt(side="input") if step.name in feeds:
                value = _rearranged(step, feeds[step.name])
                feeds = feeds | {step.name: in_new_units(step, value)}
    return feeds


def in_new_units(step: Adapt, value: Array) -> Array:
    """Undo an input's normalisation."""
    if step.mean or step.std:
        mean, std = _statistics(step, value.ndim)
        value = value * std + mean
    return _saturated(np.rint(value) if step.truncates else value, np.dtype(step.new))


def _renamed(values: Values, names: Mapping[str, str]) -> Values:
    displaced = set(names.values()) - names.keys()
    return {names.get(name, name): v for name, v in values.items() if name not in displaced}


def _statistics(step: Adapt, rank: int) -> tuple[Array, Array]:
    shape = [-1 if axis == step.channels else 1 for axis in range(rank)]
    return np.reshape(step.mean or [0.0], shape), np.reshape(step.std or [1.0], shape)


def _rearranged(step: Adapt, old: Array) -> Array:
    new = old.transpose(step.perm) if step.perm else old
    return np.flip(new, step.channels) if step.reverse else new


def _old_input(step: Adapt, value: Array) -> Array:
    if step.mean or step.std:
        mean, std = _statistics(step, value.ndim)
        # The edited model stores them in float32 too.
        dtype = np.promote_types(step.old, np.float32)
        value = (value.astype(dtype) - mean.astype(dtype)) / std.astype(dtype)
    value = np.flip(value, step.channels) if step.reverse else value
    value = value.transpose(step.inverse_perm) if step.perm else value
    _check_range(step.name, value, np.dtype(step.old))
    return np.asarray(value).astype(step.old, order="C")


def _new_output(step: Adapt, value: Array) -> Array:
    value, dtype = _rearranged(step, value), np.dtype(step.new)
    if step.truncates and np.isnan(value).any():
        raise ValueError(f"'{step.name}' has a NaN, which {step.new} cannot hold")
    if step.truncates:
        return _saturated(value, dtype)
    return value.astype(dtype, order="C")


def _saturated(value: Array, dtype: np.dtype[np.generic]) -> Array:
    """Cast, with the nearest integer of the type for those beyond it."""
    if dtype.kind in "iu" and value.dtype.kind != "b":
        limits = np.iinfo(dtype.name)
        if value.dtype.kind == "f":
            value = value.astype(np.promote_types(value.dtype, np.float32))
            high = value.dtype.type(limits.max)
            high = np.nextafter(high, value.dtype.type(0)) if int(high) > limits.max else high
            value = np.clip(value, value.dtype.type(limits.min), high)
        else:
            own = np.iinfo(value.dtype)
            value = np.clip(value, max(limits.min, own.min), min(limits.max, own.max))
    return np.asarray(value).astype(dtype, order="C")


def _check_range(name: str, value: Array, dtype: np.dtype[np.generic]) -> None:
    if dtype.kind in "iu" and value.size:
        limits = np.iinfo(dtype.name)
        if not limits.min <= value.min().item() <= value.max().item() <= limits.max:
            raise RunError(f"the input '{name}' has values that {dtype} cannot hold")


def _row_by_row(step: DynamicBatch, run: Run, feeds: Values) -> Values:
    """Run `size` rows at a time. The last run is filled up with rows from the start."""
    counts = {feeds[name].shape[axis] for name, axis in step.inputs.items()}
    if len(counts) != 1 or not (rows := min(counts)):
        raise ValueError("the batch is empty, or the inputs have different batch sizes")
    runs = []
    for start in range(0, rows, step.size):
        chosen = np.arange(start, start + step.size) % rows
        runs.append(run(feeds | {n: feeds[n].take(chosen, at) for n, at in step.inputs.items()}))
    values = dict(runs[0])
    for name in values.keys() & step.outputs.keys():
        values[name] = _joined([each[name] for each in runs], step.outputs[name], step.size, rows)
    return values


def _joined(parts: list[Array], where: Mapping[str, int], size: int, rows: int) -> Array:
    if "axis" not in where:
        return np.stack(parts)
    axis, shape = where["axis"], parts[0].shape
    each = shape[axis] // size
    outer = where["outer"] if "outer" in where else each // max(where["inner"], 1)
    split = (*shape[:axis], outer, size, each // max(outer, 1), *shape[axis + 1 :])
    joined = np.concatenate([part.reshape(split) for part in parts], axis + 1)
    kept = joined.take(range(rows), axis + 1)
    return kept.reshape(*shape[:axis], each * rows, *shape[axis + 1 :])

"""Comparing a model with an edit of it. The reference's values go through the edit in numpy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from graphcut.check.candidate import Candidate, needed_for
from graphcut.check.relation import ThroughEdits, as_new_feeds, in_new_units
from graphcut.check.results import Validation
from graphcut.check.tolerance import Tolerance
from graphcut.errors import CheckError, InputError, some
from graphcut.inputs.datasets import Feeds
from graphcut.inputs.feeds import DataSet, load_feeds
from graphcut.inputs.reference import Sample, Subject
from graphcut.inputs.samples import Samples
from graphcut.inputs.sizes import check_dims
from graphcut.ir.contract import Stage
from graphcut.ir.edits import Adapt, Append, DynamicBatch, Rename, Step, Suppress, renamed
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ort.sessions import Values

Check = Callable[[Samples, Candidate], Validation]

#: The rows of the sample that proves a dynamic batch: odd, and more than any old batch of 1 or 2.
_ROWS = 3


def edited_samples(
    original: Model,
    edited: Model,
    steps: Sequence[Step],
    feeds: Feeds | None,
    dims: Mapping[str, int],
    seed: int,
) -> Samples:
    """Return samples of the edited model's inputs, on which the original runs by way of `steps`.

    `feeds` and `dims` may be those of either model.
    """
    for step in steps:
        if isinstance(step, Rename):
            dims = {step.dims.get(name, name): size for name, size in dims.items()}
    check_dims(edited, dims)
    halves = any(isinstance(s, Adapt) and "float16" in (s.old, s.new) for s in steps)
    halves |= any(isinstance(s, Append | Suppress) for s in steps) and any(
        value.type.tensor_type.elem_type == pb.TensorProto.FLOAT16
        for value in original.graph.output
    )
    subject = Subject(
        edited, [Stage(original)], ThroughEdits(steps), pb.TensorProto.FLOAT16 * halves
    )
    given = _feeds_of_either(original, edited, steps, feeds) if feeds else DataSet()
    return Samples(subject, given, dims, seed=seed)


def _feeds_of_either(
    original: Model, edited: Model, steps: Sequence[Step], feeds: Feeds
) -> DataSet:
    new = load_feeds(feeds, edited.inputs, edited.feedable)
    try:
        _ = new[0]
    except InputError as error:
        old = load_feeds(feeds, original.inputs, original.feedable)
        try:
            _ = old[0]
        except InputError as other:
            also = f"\nnor does it fit the model before its edit: {other}" * (
                str(other) != str(error)
            )
            raise InputError(f"{error}{also}") from None
        return load_feeds(old.map(partial(as_new_feeds, steps)), edited.inputs, edited.feedable)
    return new


def under_new_names(tolerance: Tolerance, steps: Sequence[Step]) -> Tolerance:
    names = renamed(steps)
    return replace(
        tolerance, outputs={names.get(n, n): own for n, own in tolerance.outputs.items()}
    )


def check_edited(check: Check, samples: Samples, candidate: Candidate) -> Validation:
    """`samples` are those of `edited_samples`."""
    relation = samples.subject.relation
    assert isinstance(relation, ThroughEdits)
    with suppress(CheckError):  # the check itself says why no input can be made
        samples = replace(samples, added=list(_telling_samples(samples, relation.steps)))
    found = check(samples, candidate)
    if found.status == "mismatch" and not found.problems and len(candidate.pipelines[0]) == 1:
        return _in_two_halves(check, samples, candidate, relation.steps, found)
    return found


def with_scores(candidate: Candidate, steps: Sequence[Step]) -> Candidate:
    """Also compare what an argmax or a suppression reads: noise may always give one class, or no box."""
    deciding = (
        s for s in steps if isinstance(s, Suppress) or (isinstance(s, Append) and s.op == "argmax")
    )
    if (
        not (names := [_last_name(steps, step, step.source) for step in deciding])
        or candidate.problems
    ):
        return candidate
    model = candidate.pipelines[0][0].model
    edit = Rewriter(model)
    edit.set_outputs([*model.graph.output, *(pb.ValueInfoProto(name=name) for name in names)])
    model = edit.finish()
    return replace(candidate, pipelines=[[Stage(model)]], outputs=model.output_names)


def _telling_samples(samples: Samples, steps: Sequence[Step]) -> Iterator[Sample]:
    """Yield what the usual samples may lack: rows that differ, and floats in the new units."""
    scales = [s for s in steps if isinstance(s, Adapt) and (s.mean or s.std) and "float" in s.new]
    batches = [step for step in steps if isinstance(step, DynamicBatch) and samples.chosen_by_user]
    if not (batches or (scales and not samples.given)):
        return
    generator = samples.generator
    feeds = (
        samples.given[0] if samples.given else generator.values(next(generator.candidates(0))[1], 0)
    )
    for step in scales if not samples.given else ():
        if (name := _last_name(steps, step, step.name)) in feeds:
            with suppress(ValueError):  # a later edit has moved its channels
                feeds = feeds | {name: in_new_units(step, feeds[name])}
    for batch in batches:
        for name, axis in batch.inputs.items():
            feeds = _with_different_rows(feeds, _last_name(steps, batch, name), axis)
    yield Sample("different rows" if batches else "in the new units", feeds, "trial")


def _last_name(steps: Sequence[Step], step: Step, name: str) -> str:
    at = next(at for at, each in enumerate(steps) if each is step)
    return renamed(steps[at:]).get(name, name)


def _with_different_rows(feeds: Values, name: str, axis: int) -> Values:
    """Make rows of one by rotating its elements, which keeps ids and masks valid."""
    if name not in feeds or not feeds[name].size:
        return feeds
    row = feeds[name].take([0], axis)
    return feeds | {name: np.concatenate([np.roll(row, shift) for shift in range(_ROWS)], axis)}


def _in_two_halves(
    check: Check, samples: Samples, candidate: Candidate, steps: Sequence[Step], found: Validation
) -> Validation:
    """An argmax or a threshold may turn a rounding error into another result, and softmax enlarges it.

    So compare the values before such steps, and the steps with numpy on the candidate's own values.
    """
    model, failed = candidate.pipelines[0][0].model, {o.name for o in found.outputs if not o.ok}
    outputs = model.output_names
    tail: list[Step] = []
    # The candidate's values that the tail starts from, by the names that the tail reads them under.
    starts: dict[str, str] = {}
    followed: set[str] = set()
    for step in steps:
        if isinstance(step, Rename):
            tail.append(Rename({old: new for old, new in step.values.items() if old in followed}))
            followed = {step.values.get(name, name) for name in followed}
        elif isinstance(step, Append | Suppress) or (
            isinstance(step, Adapt) and step.side == "output"
        ):
            name = step.name if isinstance(step, Adapt) else step.output
            if name not in followed and (not isinstance(step, Adapt) or step.truncates):
                starts[name] = _last_name(steps, step, step.source)
                followed |= {name, getattr(step, "indices", "") or name}
                if isinstance(step, Suppress) and step.boxes:
                    starts[step.boxes] = _last_name(steps, step, step.boxes)
            if name in followed and isinstance(step, Append) and step.mask:
                step = replace(step, mask=_last_name(steps, step, step.mask))
            tail += [step] * (name in followed)
    before = list(dict.fromkeys([*starts.values(), *(n for n in outputs if n not in followed)]))
    if not failed <= followed or not model.index.ids.keys() >= set(before):
        return found
    head = needed_for(model, before)
    relation = ThroughEdits([Rename({own: name for name, own in starts.items()}), *tail])
    decided = [name for name in outputs if name in followed]
    first = check(samples, replace(candidate, pipelines=[[Stage(head)]], outputs=before))
    own = replace(
        samples, subject=replace(samples.subject, stages=[Stage(head)], relation=relation)
    )
    rest = replace(candidate, pipelines=[[Stage(needed_for(model, decided))]], outputs=decided)
    second = check(own, rest) if first.ok else first
    if not second.ok:
        return found
    first.outputs += second.outputs
    first.elements += second.elements
    first.warnings.append(
        f"in {some(map(repr, sorted(failed)))}, the last steps enlarge rounding errors, as at a "
        "near tie; they were checked by themselves, and the values before them are within tolerance"
    )
    return first

"""Running a candidate at sizes that only it accepts. A batch that was merely renamed crashes there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphcut.check.candidate import Candidate
from graphcut.check.judge import Judge
from graphcut.check.pipeline import PipelineRunner
from graphcut.check.relation import ThroughEdits
from graphcut.check.results import FailingSample, Validation
from graphcut.check.tolerance import Tolerance
from graphcut.errors import some
from graphcut.inputs.reference import Sample, TrackedSession
from graphcut.inputs.samples import Samples
from graphcut.inputs.sizes import dims_of, input_dims
from graphcut.ir.edits import DynamicBatch
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import facts_of
from graphcut.ort.sessions import Runtime, Values

#: The most dimensions that each get a run.
_MOST_DIMS = 4


class _Freed(NamedTuple):
    """The candidate's dimensions for one axis and size of the reference. They vary together."""

    axis: int
    size: int
    names: list[str]

    def other_sizes(self) -> list[int]:
        """A length may have a limit, or need to be a multiple of something. A batch may not."""
        if self.axis == 0:
            return [self.size + 2]
        return [size for size in (2 * self.size, self.size // 2, self.size + 1) if size]


def _freed(reference: Model, candidate: Model) -> list[_Freed]:
    ours = {value.name: facts_of(value.type).dims or () for value in reference.inputs}
    found: dict[tuple[int, int], list[str]] = {}
    for value in candidate.inputs:
        for axis, (old, new) in enumerate(
            zip(ours.get(value.name, ()), input_dims(value), strict=False)
        ):
            if isinstance(old, int) and old and isinstance(new, str):
                found.setdefault((axis, old), []).append(new)
    return [_Freed(axis, size, list(dict.fromkeys(names))) for (axis, size), names in found.items()]


def try_wider_sizes(
    runtime: Runtime,
    samples: Samples,
    candidate: Candidate,
    tolerance: Tolerance,
    result: Validation,
) -> None:
    """Make a match a mismatch if the candidate crashes, or garbles a batch, at another size."""
    stages = candidate.pipelines[0]
    model = stages[0].model
    if len(stages) > 1 or not (freed := _freed(samples.model, model)):
        return
    feeds = samples.run(runtime, samples.model.output_names[:1])[0][0]
    values: Values = {}

    def keep(_subject: str, _sample: int, name: str, value: object) -> None:
        values[name] = value

    for dim in freed[:_MOST_DIMS]:
        failures = []
        for size in dim.other_sizes():
            sample = Sample(f"{dim.names[0]}={size}", _resized(model, feeds, dim, size), "trial")
            runner = PipelineRunner(runtime, runtime.provider)
            for level in ("default", "off"):
                runner.run(stages, {0: sample}, keep, level)
            if runner.problems:
                failures.append((sample, runner.problems[-1]))
                continue
            expected = _row_by_row(runtime, samples, dim, sample)
            failures = [(sample, text) for text in _misshapen(samples.model, expected, values)]
            if not failures:
                result.warnings += _remarks(samples, tolerance, sample, expected, values)
            break
        if failures:
            sample, problem = failures[0]
            result.status = "mismatch"
            result.problems.append(f"only the candidate accepts {sample.name}, and {problem}")
            sizes = dims_of(model, sample.feeds)
            result.failing_sample = FailingSample(sample.name, sizes, None, sample.feeds)
            return


def _resized(model: Model, feeds: Values, dim: _Freed, size: int) -> Values:
    """Repeat or crop. A repeated row has its elements rotated, so that rows differ."""
    feeds = dict(feeds)
    for value in model.inputs:
        for axis, name in enumerate(input_dims(value)):
            if (
                name in dim.names
                and isinstance(old := feeds.get(value.name), np.ndarray)
                and old.size
            ):
                feeds[value.name] = new = old.take(np.arange(size) % old.shape[axis], axis)
                for row in range(len(old), len(new)) if old.ndim > 1 else ():
                    new[row] = np.roll(new[row], row)
    return feeds


def _row_by_row(runtime: Runtime, samples: Samples, dim: _Freed, sample: Sample) -> Values:
    """If the dimension looks like a batch, return the reference's outputs for the sample's rows."""
    reference, subject = samples.model, samples.subject

    def with_rows(listed: Iterable[pb.ValueInfoProto]) -> list[str]:
        return [v.name for v in listed if (facts_of(v.type).dims or ())[:1] == (dim.size,)]

    if dim.axis != 0 or not (outputs := with_rows(reference.graph.output)):
        return {}
    inputs = {n: 0 for n in with_rows(reference.inputs) if len(sample.feeds[n]) != dim.size}
    rows = DynamicBatch("", dim.size, inputs, {name: {"axis": 0, "outer": 1} for name in outputs})
    steps = subject.relation.steps if isinstance(subject.relation, ThroughEdits) else ()
    by_rows = replace(subject, relation=ThroughEdits([*steps, rows]))
    with closing(TrackedSession(runtime, by_rows, outputs)) as session:
        values = session.attempt(sample.feeds) or {}
    return {name: values[name] for name in outputs if name in values}


def _misshapen(reference: Model, expected: Values, actual: Values) -> Iterator[str]:
    """An output of a static shape either grows with the batch or, like a loss, stays as it is."""
    for value in reference.graph.output:
        if (name := value.name) in expected and (static := facts_of(value.type).shape):
            shape, wanted = np.shape(actual[name]), expected[name].shape
            if shape not in (wanted, static):
                yield f"its '{name}' then has the shape {list(shape)} in place of {list(wanted)}"


def _remarks(
    samples: Samples, tolerance: Tolerance, sample: Sample, expected: Values, actual: Values
) -> Iterator[str]:
    """A model may combine its rows on purpose, so other values only get a warning."""
    if not expected:
        yield f"the candidate also runs at {sample.name}, where there is nothing to compare it with"
    judge = Judge(samples.subject, [], tolerance)
    kinds = {name: judge.elements[name] for name in expected}
    if wrong := [
        n for n, e in kinds.items() if not judge.inner(n, expected[n], actual[n], e, e).ok
    ]:
        yield (
            f"at {sample.name}, the candidate's {some(map(repr, wrong))} is not what the reference "
            "gives for the same rows in several runs"
        )

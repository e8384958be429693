"""What helps to read a mismatch: the reference's own noise, an overflow, a tolerance that suits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from graphcut.check.compare import Difference
from graphcut.check.job import CheckJob
from graphcut.check.judge import Judge, largest_error
from graphcut.check.precision import conversion
from graphcut.check.randomness import REASON, random_values
from graphcut.check.results import Conversion, Validation
from graphcut.check.tally import Tally
from graphcut.check.tolerance import Tolerance
from graphcut.errors import CheckError, some
from graphcut.inputs.reference import Sample, Subject, TrackedSession, leaves
from graphcut.ir.proto import pb
from graphcut.ort.sessions import Runtime
from graphcut.ort.worker import RunError


def diagnose(
    job: CheckJob, result: Validation, samples: Sequence[Sample], judge: Judge, tally: Tally
) -> None:
    """Add what helps to read a mismatch."""
    again = [sample for sample in samples if sample.usual or job.source.is_random]
    finals = {name: judge.elements[name] for name in job.finals}
    try:
        result.reference_self_error = _self_error(
            job.runtime, job.source.subject, again, finals, job.inner
        )
    except RunError as failure:
        result.warnings.append(f"the reference did not run a second time: {failure}")
    failing = result.failing_sample
    if sample := next((s for s in samples if failing and s.name == failing.name), None):
        result.problems += _overflows_at_cuts(sample, job.inner, judge.elements)
    failed = {output.name for output in result.outputs if not output.ok}
    defaults = {n for n in failed if replace(job.tolerance.of(n), outputs={}) == Tolerance()}
    first = [stage.model for stage in job.candidate.pipelines[0]]
    if defaults and (kind := conversion(job.source.subject.running[0].model, first)):
        ordinary = [t.ordinary for (_, name, _), t in tally.totals().items() if name in defaults]
        result.conversion = _figures_to_judge_by(kind, ordinary)


def excuse_random_values(job: CheckJob, result: Validation) -> None:
    """Take back the differences that follow from each side's drawing its own numbers."""
    if all(output.ok for output in result.outputs):
        return
    stages = (stage for stages in job.candidate.pipelines for stage in stages)
    sides = {job.runtime.host if stage.on_host else job.provider for stage in stages}
    if sides == {job.runtime.provider} and (
        job.provider.is_host or not result.reference_self_error
    ):
        return
    drawn = random_values(job.source.model)
    if excused := [output for output in result.outputs if not output.ok and output.name in drawn]:
        result.outputs = [output for output in result.outputs if output not in excused]
        result.elements -= sum(output.elements for output in excused if not output.optimised)
        names = dict.fromkeys(repr(output.name) for output in excused)
        message = f"{some(names)} cannot be compared: {REASON}"
        if not result.failures():
            result.failing_sample = result.conversion = result.reference_self_error = None
            raise CheckError(f"{message}\nfeed the random values as inputs, or use bisect")
        result.warnings.append(message)


def _self_error(
    runtime: Runtime,
    reference: Subject,
    samples: Sequence[Sample],
    outputs: Mapping[str, int],
    inner: Sequence[str],
) -> float:
    """Return how far a second session of the reference is from the first. Raises `RunError`."""
    error = 0.0
    with TrackedSession(runtime, reference, [*outputs, *inner]) as session:
        for sample in samples:
            again = session.run(sample.feeds)[0]
            for name, element in outputs.items():
                error = max(error, largest_error(sample.results[name], again[name], element))
    return error


def _overflows_at_cuts(
    sample: Sample, cut: Sequence[str], elements: Mapping[str, int]
) -> list[str]:
    """Name the first value that a cut stores as float16 and that exceeds its range, if any does."""
    for name in cut:
        arrays = leaves(sample.results.get(name))
        if elements[name] == pb.TensorProto.FLOAT16 and any(np.isinf(a).any() for a in arrays):
            return [
                f"'{name}' overflows float16 at the cut, where onnxruntime would have kept "
                "float32; cut elsewhere, or convert those nodes to float32"
            ]
    return []


def _figures_to_judge_by(kind: str, totals: Sequence[Difference]) -> Conversion | None:
    """Return the worst cosine and top-1 agreement of a conversion, from each output's total."""
    if any(total.problem or math.isinf(total.max_abs) for total in totals):
        return None  # no tolerance would pass it
    cosine = min((t.cosine for t in totals if t.cosine is not None), default=None)
    top1 = min((t.top1 for t in totals if t.top1 is not None), default=None)
    return None if cosine is None else Conversion(kind, cosine, top1)

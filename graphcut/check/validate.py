"""Running a reference and a candidate on the same inputs: unoptimised first, and then optimised."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

from graphcut.check import coverage, diagnosis
from graphcut.check.candidate import Candidate
from graphcut.check.drift import Drift
from graphcut.check.job import CheckJob
from graphcut.check.judge import Judge
from graphcut.check.pipeline import PipelineRunner, Visit
from graphcut.check.precision import ROUNDED, fed
from graphcut.check.results import FailingSample, Validation
from graphcut.check.tally import Tally
from graphcut.check.tolerance import Tolerance
from graphcut.errors import CheckError, some
from graphcut.inputs.hunt import Findings
from graphcut.inputs.reference import Sample, Subject, TrackedSession, leaves
from graphcut.inputs.samples import Baseline, Samples, TooLargeError
from graphcut.inputs.sizes import dims_of
from graphcut.ir.contract import Stage
from graphcut.ort.providers import AUTO, Provider
from graphcut.ort.sessions import Runtime
from graphcut.ort.worker import RunError

#: A looser tolerance means a candidate of lower precision, which may have a smaller range too.
_LOSSY_GAIN = 10.0


def validate(
    runtime: Runtime,
    samples: Samples,
    candidate: Candidate,
    tolerance: Tolerance,
    may_shrink: bool = False,
) -> Validation:
    """Compare `candidate` with the samples' model. `may_shrink` allows smaller inputs."""
    job = CheckJob(runtime, samples, candidate, tolerance)
    result = Validation("unchecked", problems=[*candidate.problems], warnings=[*samples.warnings])
    try:
        if more := _compare(job, result):
            return validate(runtime, replace(samples, added=more), candidate, tolerance, may_shrink)
        diagnosis.excuse_random_values(job, result)
    except CheckError as error:
        if isinstance(error, TooLargeError) and may_shrink and samples.chosen_by_user:
            result = validate(runtime, samples.small(), candidate, tolerance)
            result.warnings.append(
                "the original is too large to run at the sizes given, "
                "so it was checked at smaller dimensions"
            )
            return result
        result.problems += candidate.widths
        result.status = "mismatch" if result.failures() else "unchecked"
        result.problems.append(str(error))
        if isinstance(error, TooLargeError):
            _run_parts_alone(job, result)
        return result
    result.problems += candidate.widths
    result.warnings = list(dict.fromkeys(result.warnings))  # each batch may give the same
    result.status = "mismatch" if result.failures() else "match"
    return result


@dataclass
class _Earlier:
    """What the batches of samples so far have shown."""

    tally: Tally | None = None
    weak: dict[str, str | None] = field(default_factory=dict)
    #: The counts of elements, and the reference's branches that have run.
    found: Findings = field(default_factory=Findings)
    branches: set[int] = field(default_factory=set)


def _compare(job: CheckJob, result: Validation) -> list[Sample]:
    """Fill in `result`; or return samples that reach more of the candidate, to start anew."""
    candidate, earlier = job.candidate, _Earlier()
    runner = PipelineRunner(job.runtime, job.provider, candidate.borrowed, result.problems)
    runner.total = len(job.source.given)
    start: int | None = 0 if candidate.pipelines else None
    while start is not None and not runner.problems[len(candidate.problems) :]:
        runner.done = start
        baseline = _run_reference(job, result, start)
        if more := _compare_batch(job, result, runner, baseline, earlier):
            return more
        start = baseline.rest
        for sample in baseline.found.samples:
            sample.results = {}
    if _fails_unoptimised(result):
        result.optimisation_error, result.coverage.optimised_samples = None, 0
    return []


def _compare_batch(
    job: CheckJob, result: Validation, runner: PipelineRunner, baseline: Baseline, earlier: _Earlier
) -> list[Sample]:
    samples, is_last = baseline.found.samples, baseline.rest is None
    if not earlier.tally:
        _name_provider(job, result, runner.provider)
    _note_coverage(job, result, baseline, earlier)
    judge = job.judge(samples)
    earlier.tally = tally = Tally(judge, samples, earlier.tally)
    for stages in job.candidate.pipelines:
        runner.run(stages, dict(enumerate(samples)), tally.unoptimised)
        if stages is job.candidate.pipelines[0]:
            _review_assignments(job, result, runner)
        _recheck_doubts(job, baseline, tally)
        _record(result, tally, runner.refused)
    coverage.note_branches(result.coverage, baseline.branches, [*runner.branches.values()])
    if is_last and _fails_unoptimised(result):
        diagnosis.diagnose(job, result, samples, judge, tally)
    if result.problems or tally.has_failed or (is_last and _fails_unoptimised(result)):
        return []
    if is_last:
        if not job.source.added and (more := _reach_their_branches(job, baseline, runner)):
            return more
        result.warnings += coverage.branch_warnings(result.coverage)
        if reason := coverage.nothing_to_compare(earlier.weak):
            raise CheckError(reason)
    _compare_optimised(job, result, runner, samples, judge, tally)
    return []


def _fails_unoptimised(result: Validation) -> bool:
    return any(not output.ok and not output.optimised for output in result.outputs)


def _note_coverage(
    job: CheckJob, result: Validation, baseline: Baseline, earlier: _Earlier
) -> None:
    found = baseline.found
    earlier.weak = coverage.weaknesses(found, job.finals, earlier.weak)
    earlier.branches = baseline.branches.seen = earlier.branches | baseline.branches.seen
    found.elements += earlier.found.elements
    found.not_finite += earlier.found.not_finite
    earlier.found = Findings(elements=found.elements, not_finite=found.not_finite)
    if baseline.rest is None:
        result.warnings += coverage.sample_warnings(found, earlier.weak, result.dims)


def _compare_optimised(
    job: CheckJob,
    result: Validation,
    runner: PipelineRunner,
    samples: Sequence[Sample],
    judge: Judge,
    tally: Tally,
) -> None:
    if not (drift := _optimised_reference(job, result, samples, judge)):
        return
    for stages in (each for each in job.candidate.pipelines if each[0].role != ROUNDED):
        chosen = {number: samples[number] for number in drift.results}
        _run_optimised(job, result, runner, stages, chosen, partial(tally.optimised, drift))
    if tally.drifted:
        number = min(number for _, number, _ in tally.drifted)
        elements = sum(array.size for array in leaves(drift.results[number]))
        drift.measure_more(result.dims[tally.witness(number).place], elements)
        for key, actual in list(tally.drifted.items()):
            tally.optimised(drift, *key, actual)
        tally.drifted.clear()
    errors = [error for error in (result.optimisation_error, drift.largest) if error is not None]
    result.optimisation_error = max(errors, default=None)
    _record(result, tally, runner.refused)


def _run_optimised(
    job: CheckJob,
    result: Validation,
    runner: PipelineRunner,
    stages: Sequence[Stage],
    chosen: dict[int, Sample],
    visit: Visit,
) -> None:
    """onnxruntime's own fusions put -1 into Reshapes, which then fail on empty tensors. That may
    happen to any model whose sizes are known better, and is a fault only in slices that we wrote."""
    lenient = job.source.slice_counts is not None and not job.source.slice_counts
    empty = {n: chosen.pop(n) for n in list(chosen) if lenient and chosen[n].kind == "empty"}
    before = len(runner.problems)
    runner.run(stages, chosen | empty, visit, "default")
    if runner.problems[before:] and runner.refused and runner.refused[-1] in empty:
        runner.refused.pop()
        result.warnings.append(
            f"onnxruntime's fusions fail on an empty input: {runner.problems.pop()}"
        )
        if len(stages) > 1:  # the later ones have not run
            runner.run(stages, chosen, visit, "default")


def _run_reference(job: CheckJob, result: Validation, start: int) -> Baseline:
    if not job.finals:
        raise CheckError("the reference has no outputs, so it cannot run")
    job.runtime.pair([stage.model for stage in job.source.subject.running], job.models)
    # A quantised model is calibrated on ordinary inputs, and clips the rest by design.
    exact = job.tolerance == Tolerance() and not job.candidate.widths
    most_gain = 1 if job.tolerance.statistical else math.inf if exact else _LOSSY_GAIN
    first = [stage.model for stage in job.candidate.pipelines[0]]
    baseline = job.source.baseline(job.runtime, job.finals, job.inner, first, most_gain, start)
    samples = baseline.found.samples
    coverage.note_samples(result.coverage, baseline.found)
    result.samples += len(samples)
    result.dims += [dims_of(job.source.model, sample.feeds) for sample in samples]
    return baseline


def _optimised_reference(
    job: CheckJob, result: Validation, samples: Sequence[Sample], judge: Judge
) -> Drift | None:
    for sample in samples:  # what is not needed again makes room for the optimised results
        kept = [*job.finals, *job.candidate.borrowed] if sample.optimise else []
        sample.results = {name: sample.results[name] for name in kept}
    try:
        drift = Drift(job.runtime, job.source, samples, {n: judge.elements[n] for n in job.finals})
    except RunError as error:
        result.warnings.append(
            f"checked only with optimisations off: with them the reference fails: {error}"
        )
        return None
    if drift.unstable:
        result.warnings.append(
            f"{some(map(repr, drift.unstable))} checked only with optimisations off: they "
            "change the shape or the NaNs of the reference's own result"
        )
    result.coverage.optimised_samples += len(drift.results)
    return drift


def _record(result: Validation, tally: Tally, refused: Sequence[int]) -> None:
    result.outputs, failing = tally.verdicts()
    plain = [output for output in result.outputs if not output.optimised]
    result.elements = sum(output.elements for output in plain)
    result.exact = bool(plain) and all(output.ok and output.where is None for output in plain)
    result.failing_sample = None
    if witnesses := [*failing, *map(tally.witness, refused)]:
        place, sample = min(witnesses, key=lambda witness: witness.place)
        given = sample.kind == "given"
        result.failing_sample = FailingSample(
            sample.name, result.dims[place], None, sample.feeds, given
        )


def _name_provider(job: CheckJob, result: Validation, provider: Provider) -> None:
    reference = job.runtime.provider
    result.provider, result.device = provider.name, provider.device
    result.software, result.reference_provider = provider.software, reference.name
    result.python, result.onnxruntime = provider.origin
    result.across_runtimes = provider.environment.python != reference.environment.python
    if not provider.is_host:
        result.host_parts = sorted(s.part or "" for s in job.candidate.pipelines[0] if s.on_host)


def _review_assignments(job: CheckJob, result: Validation, runner: PipelineRunner) -> None:
    """Count the nodes left on the CPU. If that is all of them, the provider was not tested."""
    found = runner.assignments.values()
    result.cpu_nodes = [label for assignment in found for label in assignment.labels]
    on_device = {stage.subject for stage in job.candidate.pipelines[0] if not stage.on_host}
    if on_device != runner.assignments.keys() or any(assignment.taken for assignment in found):
        return
    if job.candidate.provider or job.runtime.requested != AUTO:
        result.problems[:] = job.candidate.problems
        result.provider = result.device = None
        raise CheckError(runner.provider.took_nothing("the model"))
    _name_provider(job, result, job.runtime.host)
    result.reference_provider, result.cpu_nodes = result.provider, []


def _recheck_doubts(job: CheckJob, baseline: Baseline, tally: Tally) -> None:
    if not tally.doubts:
        return
    generator = baseline.hunt.generator if baseline.hunt else job.source.generator
    roles = ((n, role) for n, role in generator.roles.items() if generator.kinds[n] == "float")
    floats = {name: [*role.categories, *role.thresholds] for name, role in roles}
    names = [*job.finals, *job.inner]
    with closing(TrackedSession(job.runtime, job.source.subject, names)) as session:
        # A new run of a random model would draw other numbers.
        tally.recheck_with_rounding_noise(None if job.source.is_random else session.attempt, floats)


def _reach_their_branches(
    job: CheckJob, baseline: Baseline, runner: PipelineRunner
) -> list[Sample]:
    """Return samples that run branches which only the candidate has, and none has reached."""
    if not baseline.hunt or len(job.candidate.pipelines[0]) > 1 or job.candidate.borrowed:
        return []
    branches, model = runner.branches[job.candidate.pipelines[0][0].subject], job.models[0]
    if not branches.outputs or set(branches.unseen()) <= set(baseline.branches.unseen()):
        return []
    more, seen = list[Sample](), set(branches.seen)
    with closing(TrackedSession(job.runtime, Subject(model), [], runner.provider)) as session:
        for sample in baseline.hunt.spare_samples():
            try:
                reached = session.run(fed(model, sample.feeds))[1]
            except RunError:  # a branch that fails is a fault too, if the reference runs
                reached = {-1 - len(more)} if len(more) < len(branches.labels) else set()
            if reached - seen:
                more.append(sample)
                seen |= reached
            if seen.issuperset(range(len(branches.labels))):
                break
    return more


def _run_parts_alone(job: CheckJob, result: Validation) -> None:
    """Where the whole is too large, show at least that each part loads and runs."""
    if len(stages := job.candidate.pipelines[0]) < 2:
        return
    generator = job.source.generator
    feeds = job.source.given[:1] or [generator.values(next(generator.candidates(0))[1], 0)]
    samples = {n: Sample(str(n), values, "given") for n, values in enumerate(feeds, 1)}
    runner = PipelineRunner(job.runtime, job.provider)
    try:
        runner.run(stages, samples, lambda *_: None)
    except CheckError as error:
        runner.problems.append(str(error))
    _name_provider(job, result, runner.provider)
    result.problems += runner.problems or ["each part loads and runs, but nothing was compared"]

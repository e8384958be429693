"""Running a reference and a candidate on the same inputs, one model in memory at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from graphcut import progress
from graphcut.check import coverage, diagnosis
from graphcut.check.candidate import Candidate
from graphcut.check.compare import Difference, Tolerance, default_rtol, overall
from graphcut.check.drift import Drift
from graphcut.check.floors import error_floors
from graphcut.check.judge import Doubt, Judge
from graphcut.check.precision import as_float, conversion, fed, is_float
from graphcut.check.randomness import REASON, random_values
from graphcut.check.results import FailingSample, Validation
from graphcut.errors import CheckError, some
from graphcut.inputs.branches import Branches
from graphcut.inputs.reference import Sample, TrackedSession, leaves
from graphcut.inputs.samples import Samples, TooLargeError
from graphcut.inputs.sizes import dims_of
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import element_of
from graphcut.ort.assignment import Assignment
from graphcut.ort.providers import AUTO, Provider
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError

#: A looser tolerance means a candidate of lower precision, which may have a smaller range too.
_LOSSY_GAIN = 10.0
#: Further float16 cuts widen the tolerance no more, so that it stays below a real fault's error.
_MOST_ROUNDINGS = 9

Pipeline = list[tuple[str, Model]]
#: A subject, the name of its value, and whether the sessions were optimised.
Key = tuple[str, str, bool]


def validate(
    runtime: Runtime,
    samples: Samples,
    candidate: Candidate,
    tolerance: Tolerance,
    may_shrink: bool = False,
) -> Validation:
    """Compare `candidate` with the samples' model. `may_shrink` allows smaller inputs."""
    check = _Check(runtime, samples, candidate, tolerance)
    try:
        if more := check.run(may_search=True):
            check = _Check(runtime, samples.including(more), candidate, tolerance)
            check.run(may_search=False)
        check.excuse_random_values()
    except CheckError as error:
        if isinstance(error, TooLargeError) and may_shrink and samples.chosen_by_user:
            result = validate(runtime, samples.small(), candidate, tolerance)
            result.warnings.append(
                "the original is too large to run at the sizes given, "
                "so it was checked at smaller dimensions"
            )
            return result
        result = check.result
        result.problems += candidate.widths
        result.status = "mismatch" if result.failures() else "unchecked"
        result.problems.append(str(error))
        if isinstance(error, TooLargeError):
            check.run_parts_alone()
        return result
    check.result.problems += candidate.widths
    check.result.status = "mismatch" if check.result.failures() else "match"
    return check.result


class _Check:
    def __init__(
        self, runtime: Runtime, samples: Samples, candidate: Candidate, tolerance: Tolerance
    ) -> None:
        self._runtime, self._source = runtime, samples
        self._candidate, self._tolerance = candidate, tolerance
        self._reference = reference = samples.model
        self.result = Validation(
            "unchecked", problems=list(candidate.problems), warnings=list(samples.warnings)
        )
        models = [model for pipeline in candidate.pipelines for _, model in pipeline]
        self._finals = list(dict.fromkeys(candidate.outputs or reference.output_names))
        self._elements = {
            value.name: element_of(value.type)
            for model in (*models, reference)
            for value in (*model.graph.input, *model.graph.output)
        }
        known, finals = reference.index.ids, set(self._finals)
        parts = [
            model
            for pipeline in candidate.pipelines
            for name, model in pipeline
            if name.startswith("part ")
        ]
        cuts = [[n for n in m.output_names if n in known and n not in finals] for m in parts]
        #: The inner values that the candidate is given, and those that each part hands on.
        self._cuts = [candidate.borrowed, *cuts]
        self._inner = [name for cut in self._cuts for name in cut]
        runtime.pair(reference, models)
        #: The candidate's types of the outputs that are floats of another width.
        self._recast = {
            value.name: element
            for model in models
            for value in model.graph.output
            if is_float(element := value.type.tensor_type.elem_type)
            and is_float(self._elements[value.name])
            and element != self._elements[value.name]
        }
        self._samples: list[Sample] = []
        #: The difference in each sample, by the sample's number.
        self._differences: dict[Key, dict[int, Difference]] = {}
        self._doubts: dict[int, list[tuple[Key, Doubt]]] = {}
        self._their_branches: list[Branches] = []
        #: The numbers of the samples on which the candidate failed to run.
        self._refused: list[int] = []
        #: What the provider took of the first pipeline's models, by subject.
        self._assignments: dict[str, Assignment] = {}

    @property
    def _provider(self) -> Provider:
        name = self._candidate.provider
        return self._runtime.find(name) if name else self._runtime.provider

    def _provider_of(self, subject: str) -> Provider:
        return self._runtime.host if subject in self._candidate.on_host else self._provider

    def _name_provider(self, provider: Provider) -> None:
        result, reference = self.result, self._runtime.provider
        result.provider, result.device = provider.name, provider.device
        result.software, result.reference_provider = provider.software, reference.name
        result.python, result.onnxruntime = provider.origin
        result.across_runtimes = provider.environment.python != reference.environment.python
        if not provider.is_host:
            result.host_parts = sorted(s.removeprefix("part ") for s in self._candidate.on_host)

    def _review_assignments(self) -> None:
        """Count the nodes left on the CPU. If that is all of them, the provider was not tested."""
        found, result = self._assignments.values(), self.result
        result.cpu_nodes = [label for assignment in found for label in assignment.labels]
        on_device = {s for s, _ in self._candidate.pipelines[0]} - self._candidate.on_host
        if on_device != self._assignments.keys() or any(a.taken for a in found):
            return
        if self._candidate.provider or self._runtime.requested != AUTO:
            self._differences.clear()
            self._doubts.clear()
            self._refused.clear()
            result.problems[:] = self._candidate.problems
            result.provider = result.device = None
            raise CheckError(self._provider.took_nothing("the model"))
        self._name_provider(self._runtime.host)
        result.reference_provider, result.cpu_nodes = result.provider, []

    def excuse_random_values(self) -> None:
        """Take back the differences that follow from each side's drawing its own numbers."""
        result = self.result
        if all(output.ok for output in result.outputs):
            return
        sides = {self._provider_of(output.subject) for output in result.outputs}
        repeats = self._provider.is_host or not result.reference_self_error
        if sides == {self._runtime.provider} and repeats:
            return
        drawn = random_values(self._reference)
        excused = [o for o in result.outputs if not o.ok and o.name in drawn]
        if excused:
            result.outputs = [o for o in result.outputs if o.ok or o.name not in drawn]
            result.elements -= sum(o.elements for o in excused if not o.optimised)
            names = dict.fromkeys(repr(output.name) for output in excused)
            message = f"{some(names)} cannot be compared: {REASON}"
            if not result.failures():
                result.failing_sample = result.conversion = result.reference_self_error = None
                raise CheckError(f"{message}\nfeed the random values as inputs, or use bisect")
            result.warnings.append(message)

    def run(self, may_search: bool) -> list[Sample]:
        """Make the check; or return samples that reach more of the candidate, to start anew."""
        result, candidate = self.result, self._candidate
        provider = self._provider
        if not candidate.pipelines:
            return []
        if not self._finals:
            raise CheckError("the reference has no outputs, so it cannot run")
        self._run_reference()
        found = self._baseline.found
        self._name_provider(provider)
        weak = coverage.weaknesses(found, self._finals)
        result.warnings += coverage.sample_warnings(found, weak, result.dims)
        try:
            for pipeline in candidate.pipelines:
                self._run_pipeline(pipeline, range(len(self._samples)), self._compare_unoptimised)
                if pipeline is candidate.pipelines[0]:
                    self._review_assignments()
        finally:
            self._settle_doubts()
            self._record(optimised=False)
        coverage.note_branches(result.coverage, self._baseline.branches, self._their_branches)
        if not all(output.ok for output in result.outputs):
            self._diagnose()
        if result.failures():
            return []
        if may_search and (more := self._reach_their_branches()):
            return more
        result.warnings += coverage.branch_warnings(result.coverage)
        if reason := coverage.nothing_to_compare(weak):
            raise CheckError(reason)
        self._check_optimised()
        return []

    def _run_reference(self) -> None:
        result, tolerance = self.result, self._tolerance
        # A quantised model is calibrated on ordinary inputs, and clips the rest by design.
        most_gain = math.inf if tolerance == Tolerance() and not self._recast else _LOSSY_GAIN
        self._baseline = self._source.baseline(
            self._runtime,
            self._finals,
            self._inner,
            [model for _, model in self._candidate.pipelines[0]],
            1 if tolerance.statistical else most_gain,
        )
        self._samples = self._baseline.found.samples
        result.samples, result.coverage = (
            len(self._samples),
            coverage.coverage_of(self._baseline.found),
        )
        result.dims = [dims_of(self._reference, sample.feeds) for sample in self._samples]
        # onnxruntime keeps float16 as float32 between ops on the CPU, and a cut rounds it.
        coarse = pb.TensorProto.FLOAT16
        # The errors of several cuts add up as a random walk does.
        roundings = sum(any(self._elements[n] == coarse for n in cut) for cut in self._cuts)
        least = default_rtol(coarse) * math.sqrt(min(roundings, _MOST_ROUNDINGS))
        least = max([least, *map(default_rtol, self._recast.values())])
        floors = error_floors(self._reference)
        self._judge = Judge(self._samples, self._elements, tolerance, least, floors)

    def _compare_unoptimised(self, subject: str, number: int, name: str, actual: Any) -> None:
        if name in (sample := self._samples[number]).results:
            key = subject, name, False
            difference, doubt = self._judge.unoptimised(name, sample, actual)
            self._differences.setdefault(key, {})[number] = difference
            if doubt:
                self._doubts.setdefault(number, []).append((key, doubt))

    def _settle_doubts(self) -> None:
        """Excuse the differences that the reference makes itself when its inputs are nudged."""
        if not self._doubts:
            return
        generator = self._baseline.hunt.generator if self._baseline.hunt else self._source.generator
        floats = {
            name: [*role.categories, *role.thresholds]
            for name, role in generator.roles.items()
            if generator.kinds[name] == "float"
        }
        session = TrackedSession(self._runtime, self._reference, [*self._finals, *self._inner])

        def run(feeds: Values) -> Values | None:
            try:
                return session.run(feeds)[0]
            except RunError:
                return None

        try:
            for number, doubts in self._doubts.items():
                progress.step("measuring the reference's rounding")
                if not self._baseline.random:  # or a new run would draw other numbers
                    self._judge.measure_noise([doubt for _, doubt in doubts], run, floats)
                for key, doubt in doubts:
                    self._differences[key][number] = self._judge.again(doubt)
        finally:
            session.close()
        self._doubts.clear()

    def _reach_their_branches(self) -> list[Sample]:
        """Return samples that run branches which only the candidate has, and none has reached."""
        hunt, (pipeline, *_) = self._baseline.hunt, self._candidate.pipelines
        if not hunt or len(pipeline) > 1 or self._candidate.borrowed:
            return []
        branches, model = self._their_branches[0], pipeline[0][1]
        if not branches.outputs or set(branches.unseen()) <= set(self._baseline.branches.unseen()):
            return []
        more: list[Sample] = []
        seen = set(branches.seen)
        session = TrackedSession(self._runtime, model, [], self._provider)
        try:
            for sample in hunt.spare_samples():
                try:
                    reached = session.run(fed(model, sample.feeds))[1]
                except RunError:  # a branch that fails is a fault too, if the reference runs
                    reached = {-1 - len(more)} if len(more) < len(branches.labels) else set()
                if reached - seen:
                    more.append(sample)
                    seen |= reached
                if seen.issuperset(range(len(branches.labels))):
                    break
        finally:
            session.close()
        return more

    def _check_optimised(self) -> None:
        result, samples = self.result, self._samples
        for sample in samples:  # what is not needed again makes room for the optimised results
            kept = [*self._finals, *self._candidate.borrowed] if sample.optimise else []
            sample.results = {name: sample.results[name] for name in kept}
        elements = {name: self._elements[name] for name in self._finals}
        try:
            drift = Drift(self._runtime, self._source, samples, elements)
        except RunError as error:
            result.warnings.append(
                f"checked only with optimisations off: with them the reference fails: {error}"
            )
            return
        if drift.unstable:
            result.warnings.append(
                f"{some(map(repr, drift.unstable))} checked only with optimisations off: they "
                "change the shape or the NaNs of the reference's own result"
            )
        result.coverage.optimised_samples = len(drift.results)
        failed: dict[tuple[str, int, str], Any] = {}

        def judge(subject: str, number: int, name: str, actual: Any) -> None:
            if (name, number) in drift.errors:
                nearest, slack = drift.results[number][name], drift.slack(name, number)
                found = self._judge.optimised(name, samples[number], nearest, actual, slack)
                self._differences.setdefault((subject, name, True), {})[number] = found
                if not found.ok and not found.problem:
                    failed[subject, number, name] = actual

        try:
            for pipeline in self._candidate.pipelines:
                self._run_pipeline(pipeline, list(drift.results), judge, optimise=True)
            if failed:
                number = min(number for _, number, _ in failed)
                size = sum(array.size for array in leaves(drift.results[number]))
                drift.measure_more(result.dims[number], size)
                for key, actual in list(failed.items()):
                    judge(*key, actual)
        finally:
            result.optimisation_error = drift.largest
            self._record(optimised=True)

    def _diagnose(self) -> None:
        """Add what helps to read a mismatch."""
        result, elements = self.result, self._elements
        samples = [s for s in self._samples if s.usual or self._baseline.random]
        finals = {name: elements[name] for name in self._finals}
        try:
            result.reference_self_error = diagnosis.self_error(
                self._runtime, self._reference, samples, finals, self._inner
            )
        except RunError as failure:
            result.warnings.append(f"the reference did not run a second time: {failure}")
        if failing := result.failing_sample:
            sample = next(s for s in self._samples if s.name == failing.name)
            result.problems += diagnosis.overflows_at_cuts(sample, self._inner, elements)
        failed = {output.name for output in result.outputs if not output.ok}
        defaults = {n for n in failed if replace(self._tolerance.of(n), outputs={}) == Tolerance()}
        models = [model for _, model in self._candidate.pipelines[0]]
        if defaults and (kind := conversion(self._reference, models)):
            ordinary = (
                [d for number, d in found.items() if self._samples[number].gain <= 1]
                for (_, name, _), found in self._differences.items()
                if name in defaults
            )
            result.conversion = diagnosis.figures_to_judge_by(kind, ordinary)

    def _run_pipeline(
        self,
        pipeline: Pipeline,
        numbers: Sequence[int],
        judge: Callable[[str, int, str, Any], None],
        optimise: bool = False,
    ) -> None:
        """Run each model on the samples, and keep only the values that a later model reads."""
        values = {}
        for number in numbers:
            sample = self._samples[number]
            values[number] = sample.feeds | {n: sample.results[n] for n in self._candidate.borrowed}
        last_read = {v.name: at for at, (_, model) in enumerate(pipeline) for v in model.feedable}
        for at, (subject, model) in enumerate(pipeline):
            what = "the candidate" if subject == "model" else subject
            running = None
            try:
                with self._opened(subject, model, optimise) as run:
                    for done, number in enumerate(numbers):
                        running = number
                        progress.step(
                            f"running {what}{', optimised' * optimise}", done, len(numbers)
                        )
                        results = run(fed(model, values[number]))
                        for name in results:
                            judge(subject, number, name, self._as_reference(name, results[name]))
                        values[number] = {
                            name: value
                            for name, value in (values[number] | results).items()
                            if last_read.get(name, -1) > at
                        }
                        del results
            except RunError as error:
                doing = "load" if running is None else "run"
                doing += " with default optimisations" * optimise
                if running is not None:
                    doing += f" on the sample '{self._samples[running].name}'"
                if error.out_of_memory:  # that says nothing of what it computes
                    raise CheckError(f"{what} has too little memory to {doing}: {error}") from None
                self.result.problems.append(f"{what} does not {doing}: {error}")
                self._refused += [] if running is None else [running]
                return

    def _as_reference(self, name: str, value: Any) -> Any:
        return as_float(value, self._elements[name]) if name in self._recast else value

    @contextmanager
    def _opened(
        self, subject: str, model: Model, optimise: bool
    ) -> Iterator[Callable[[Values], Values]]:
        runtime, provider, names = self._runtime, self._provider_of(subject), model.output_names
        if optimise:
            with runtime.open(model, "default", provider=provider) as session:
                yield lambda feeds: session.run(feeds, names)
            return
        with TrackedSession(runtime, model, names, provider) as tracked:
            if tracked.session.assignment:
                self._assignments[subject] = tracked.session.assignment
            self._their_branches.append(branches := tracked.branches)

            def run(feeds: Values) -> Values:
                results, reached = tracked.run(feeds)
                branches.seen |= reached
                return results

            yield run

    def _record(self, optimised: bool) -> None:
        """Add the totals of one level of optimisation to the result."""
        result, failing = self.result, list(self._refused)
        for (subject, name, level), found in self._differences.items():
            if level == optimised:
                wrong = [number for number, difference in found.items() if not difference.ok]
                total = overall(found.values(), self._tolerance.of(name))
                if not total.ok and not wrong:
                    wrong = [number for number, d in found.items() if d.agreeing < d.rows]
                failing += wrong[:1]
                sample = self._samples[wrong[0]].name if wrong else None
                result.outputs.append(total.as_check(name, subject, optimised, sample))
        if not optimised:
            result.elements = sum(output.elements for output in result.outputs)
            result.exact = bool(result.outputs) and all(
                output.ok and output.where is None for output in result.outputs
            )
        if failing:
            first = self._samples[min(failing)]
            dims = result.dims[min(failing)]
            result.failing_sample = FailingSample(first.name, dims, None, first.feeds)

    def run_parts_alone(self) -> None:
        """Where the whole is too large, show at least that each part loads and runs."""
        pipeline = self._candidate.pipelines[0]
        if len(pipeline) < 2:
            return
        generator = self._source.generator
        feeds = self._source.given or [generator.values(next(generator.candidates(0))[1], 0)]
        self._samples = [Sample(str(n), values, "given") for n, values in enumerate(feeds, 1)]
        before = len(self.result.problems)
        try:
            self._run_pipeline(pipeline, range(len(feeds)), lambda *_: None)
        except CheckError as error:
            self.result.problems.append(str(error))
        self._name_provider(self._provider)
        if len(self.result.problems) == before:
            self.result.problems.append("each part loads and runs, but nothing was compared")

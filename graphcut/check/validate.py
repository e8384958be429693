"""Running a reference and a candidate on the same inputs, one model in memory at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from functools import reduce

from graphcut.check.candidate import Candidate
from graphcut.check.compare import (
    Difference,
    Tolerance,
    compare,
    default_rtol,
    magnitude,
    weakness,
)
from graphcut.check.results import OutputCheck, Validation
from graphcut.errors import CheckError, some
from graphcut.inputs.generate import SAMPLES, dims_of
from graphcut.inputs.samples import Samples, TooLargeError, run_all
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import element_of
from graphcut.ort import child
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError

#: With optimisations on, a candidate may be this many times as far from the unoptimised
#: reference as the optimised reference is.
DRIFT = 4.0


def validate(
    runtime: Runtime,
    samples: Samples,
    candidate: Candidate,
    tolerance: Tolerance,
    may_shrink: bool = False,
) -> Validation:
    """Compare `candidate` with the samples' model. `may_shrink` allows smaller inputs."""
    check = _Check(runtime, samples, candidate, tolerance)
    result = check.result
    try:
        check.run()
    except CheckError as error:
        if isinstance(error, TooLargeError) and may_shrink and samples.chosen_by_user:
            result = validate(runtime, samples.small(), candidate, tolerance)
            result.warnings.append(
                "the original is too large to run at the sizes given, "
                "so it was checked at smaller dimensions"
            )
            return result
        result.status = "mismatch" if result.problems else "unchecked"
        result.problems.append(str(error))
        if isinstance(error, TooLargeError):
            check.run_parts_alone()
        return result
    result.status = "mismatch" if result.failures() else "match"
    return result


class _Check:
    def __init__(
        self, runtime: Runtime, samples: Samples, candidate: Candidate, tolerance: Tolerance
    ) -> None:
        self._runtime, self._samples = runtime, samples
        self._candidate, self._tolerance = candidate, tolerance
        self._reference = reference = samples.model
        self.result = Validation("unchecked", problems=list(candidate.problems))
        models = [model for pipeline in candidate.pipelines for _, model in pipeline]
        self._finals = candidate.outputs or reference.output_names
        self._elements = {
            value.name: element_of(value.type)
            for model in (*models, reference)
            for value in (*model.graph.input, *model.graph.output)
        }
        known, finals = reference.index.ids, set(self._finals)
        parts = [
            m
            for pipeline in candidate.pipelines
            for name, m in pipeline
            if name.startswith("part ")
        ]
        self._cuts = [n for m in parts for n in m.output_names if n in known and n not in finals]
        runtime.pair(reference, models)
        self._feeds: list[Values] = []

    def run(self) -> None:
        runtime, result, candidate = self._runtime, self.result, self._candidate
        provider = candidate.provider or runtime.provider
        device = runtime.device(provider)
        if not candidate.pipelines:
            return
        if not self._finals:
            raise CheckError("the reference has no outputs, so it cannot run")
        names = [*self._finals, *candidate.borrowed, *self._cuts]
        inputs, plain = self._samples.run(runtime, names)
        result.provider, result.device, result.samples = provider, device, len(inputs)
        result.dims = [dims_of(self._reference, values) for values in inputs]
        self._feeds = [
            values | {name: known[name] for name in candidate.borrowed}
            for values, known in zip(inputs, plain, strict=True)
        ]
        self._warn_if_weak(plain)

        # onnxruntime keeps float16 as float32 between ops on the CPU, and a cut rounds it.
        coarse = pb.TensorProto.FLOAT16
        rounds = any(self._elements[name] == coarse for name in (*self._cuts, *candidate.borrowed))
        least = default_rtol(coarse) if rounds else 0.0
        for pipeline in candidate.pipelines:
            self._compare_pipeline(pipeline, plain, None, {}, least)
        result.elements = sum(output.elements for output in result.outputs)
        result.exact = bool(result.outputs) and all(
            output.ok and output.where is None for output in result.outputs
        )
        if not all(output.ok for output in result.outputs):
            self._compare_with_itself(inputs, plain)
        if result.failures():
            return
        try:
            with runtime.open(self._reference, "default", expose=self._finals) as session:
                optimised = run_all(session, inputs, self._finals, "the reference, optimised")
        except RunError as error:
            result.warnings.append(
                f"checked only with optimisations off: with them the reference fails: {error}"
            )
            return
        drift = {name: self._errors(name, plain, optimised) for name in self._finals}
        if unstable := [name for name, errors in drift.items() if math.inf in errors]:
            result.warnings.append(
                f"{some(map(repr, unstable))} checked only with optimisations off: they change "
                "the shape or the NaNs of the reference's own result"
            )
        slack = {}
        for name in drift.keys() - unstable:
            # Rounding flips by chance, so each sample is allowed the worst one's share of error.
            scales = [magnitude(values[name]) or 1.0 for values in plain]
            worst = max(error / scale for error, scale in zip(drift[name], scales, strict=True))
            slack[name] = [DRIFT * worst * scale for scale in scales]
        result.optimisation_error = max((max(drift[name]) for name in slack), default=None)
        for pipeline in candidate.pipelines:
            self._compare_pipeline(pipeline, plain, optimised, slack, least)

    def _errors(self, name: str, one: list[Values], other: list[Values]) -> list[float]:
        found = [
            compare(a[name], b[name], self._elements[name], Tolerance())
            for a, b in zip(one, other, strict=True)
        ]
        return [math.inf if each.problem else each.max_abs for each in found]

    def _compare_with_itself(self, inputs: list[Values], plain: list[Values]) -> None:
        try:
            with self._runtime.open(self._reference, expose=list(plain[0])) as session:
                again = run_all(session, inputs, self._finals, "the reference again")
        except RunError as error:
            self.result.warnings.append(f"the reference did not run a second time: {error}")
        else:
            self.result.reference_self_error = max(
                max(self._errors(n, plain, again)) for n in self._finals
            )

    def _compare_pipeline(
        self,
        pipeline: list[tuple[str, Model]],
        plain: list[Values],
        optimised: list[Values] | None,
        slack: Mapping[str, list[float]],
        least_rtol: float,
    ) -> None:
        values = [dict(feeds) for feeds in self._feeds]
        last_read = {v.name: at for at, (_, model) in enumerate(pipeline) for v in model.feedable}
        for at, (subject, model) in enumerate(pipeline):
            results = self._run_model(subject, model, values, optimised is not None)
            if results is None:
                return
            for name in results[0]:
                if name not in (plain[0] if optimised is None else slack):
                    continue
                found = []
                for number, result in enumerate(results):
                    rules = self._elements[name], self._tolerance
                    nearest = (optimised or plain)[number][name]
                    difference = compare(nearest, result[name], *rules, 0, least_rtol)
                    if optimised and not difference.ok:
                        expected = plain[number][name]
                        difference = compare(
                            expected, result[name], *rules, slack[name][number], least_rtol
                        )
                    found.append(difference)
                total = reduce(Difference.merge, found)
                self.result.outputs.append(_record(name, subject, optimised is not None, total))
            values = [
                {
                    name: value
                    for name, value in (known | new).items()
                    if last_read.get(name, -1) > at
                }
                for known, new in zip(values, results, strict=True)
            ]

    def _run_model(
        self, subject: str, model: Model, values: list[Values], optimise: bool
    ) -> list[Values] | None:
        provider = self._candidate.provider or self._runtime.provider
        watch = provider != "cpu" and not optimise
        what = "the candidate" if subject == "model" else subject
        doing = "load"
        try:
            level = "default" if optimise else "off"
            with self._runtime.open(model, level, provider=provider, profile=watch) as session:
                doing = "run"
                results = run_all(
                    session, values, model.output_names, what + ", optimised" * optimise
                )
                if watch:
                    stayed = [step.name for step in session.profile() if step.provider == child.CPU]
                    self.result.cpu_nodes = list(dict.fromkeys(self.result.cpu_nodes + stayed))
                return results
        except RunError as error:
            how = " with default optimisations" * optimise
            self.result.problems.append(f"{what} does not {doing}{how}: {error}")
            return None

    def run_parts_alone(self) -> None:
        """Where the whole is too large, show at least that each part loads and runs."""
        pipeline = self._candidate.pipelines[0]
        if len(pipeline) < 2:
            return
        generator = self._samples.generator
        self._feeds = self._samples.given or [generator.values(next(generator.candidates(0))[1], 0)]
        before = len(self.result.problems)
        self._compare_pipeline(pipeline, [{}], None, {}, 0)
        self.result.provider = self._runtime.provider
        if len(self.result.problems) == before:
            self.result.problems.append("each part loads and runs, but nothing was compared")

    def _warn_if_weak(self, plain: list[Values]) -> None:
        weak: dict[str, list[str]] = {}
        for name in dict.fromkeys(self._finals):
            if reason := weakness([values[name] for values in plain]):
                weak.setdefault(reason, []).append(f"'{name}'")
        warnings = self.result.warnings
        for reason, names in weak.items():
            verb = "is" if len(names) == 1 else "are"
            warnings.append(f"{some(names, 2)} {verb} {reason}, so agreement there means little")
        if not self._samples.given:
            if len(plain) < SAMPLES:
                warnings.append(
                    f"the reference ran on only {len(plain)} of {SAMPLES} generated samples"
                )
            sizes: Collection[int] = {size for dims in self.result.dims for size in dims.values()}
            if sizes == {1}:
                warnings.append(
                    "every dynamic dimension was 1, which hides many faults; try --feeds"
                )


def _record(name: str, subject: str, optimised: bool, found: Difference) -> OutputCheck:
    share = found.out_of_tolerance / found.elements if found.elements else 0.0
    where = None if found.where is None else list(found.where)
    return OutputCheck(
        name,
        subject,
        optimised,
        found.ok,
        found.elements,
        share,
        found.max_abs,
        found.max_rel,
        where,
        found.cosine,
        found.problem,
    )

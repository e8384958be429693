"""Judging a model that a search made: on the search's samples, and then on ones it never saw."""

from __future__ import annotations

from dataclasses import replace

from graphcut.check.candidate import Candidate
from graphcut.check.comparison import Comparison
from graphcut.check.conversion.confidence import Confidence
from graphcut.check.conversion.rounding import with_real_rounding
from graphcut.check.conversion.trials import TrialRunner, with_weights_in_place
from graphcut.check.precision import ROUNDED
from graphcut.check.results import Validation
from graphcut.check.validate import validate
from graphcut.errors import CheckError
from graphcut.inputs.samples import Samples
from graphcut.ir.contract import Stage
from graphcut.ir.model import Model
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Values


class HeldOut:
    def __init__(self, context: Comparison, provider: Provider, rounds: bool) -> None:
        """`provider` is the candidate's. With `rounds`, float16 is judged as a GPU computes it."""
        self.context, self.provider, self.rounds = context, provider, rounds and provider.is_host
        # Every other sample is held out, as a data set is often sorted by class or by length.
        given = context.samples.given
        self.seen, self.unseen = given[::2], given[1::2]
        self._attempts = 0
        #: Set when a model has passed on the user's samples.
        self.confidence: Confidence | None = None

    def as_computed(self, model: Model) -> Model:
        return with_real_rounding(model, self.context.typed(model)) if self.rounds else model

    def trials(self, feeds: list[Values]) -> TrialRunner:
        return TrialRunner(self.context.runtime, self.provider, feeds, self.as_computed)

    def verdict(self, model: Model, samples: Samples | None = None) -> Validation:
        """Return what `validate` says of a model's values, by default on all samples."""
        context, pipelines = self.context, [[Stage(model)]]
        if self.rounds:
            pipelines.append([Stage(self.as_computed(model), role=ROUNDED)])
        other = None if self.provider == context.runtime.provider else self.provider.name
        candidate = Candidate(pipelines, provider=other)
        result = validate(context.runtime, samples or context.samples, candidate, context.tolerance)
        if result.status == "unchecked":
            raise CheckError("\n".join(["the outputs could not be compared", *result.problems]))
        return result

    def judge(self, model: Model) -> Validation:
        """Return the first verdict that fails, or the last. Only a passing model meets the unseen."""
        samples, model = self.context.samples, with_weights_in_place(model)
        result = self.verdict(model, replace(samples, given=self.seen))
        if result.ok and self.unseen:
            result = self.verdict(model, replace(samples, given=self.unseen, slice_counts=None))
            self._attempts += 1
            self.reveal(result)
        if result.ok and samples.given:
            self.confidence = Confidence.of(result, len(self.unseen), max(self._attempts, 1))
        return result

    def reveal(self, failed: Validation) -> None:
        """Let the search see a held-out sample that failed. Those before it have passed a test."""
        names = self.unseen.names
        if failed.failing_sample and (name := failed.failing_sample.name) in names:
            end = names.index(name) + 1
            self.seen, self.unseen = self.seen + self.unseen[:end], self.unseen[end:]
            self._attempts = max(self._attempts, 1)

    def few(self, most: int) -> list[Values]:
        """Return the first samples that a search may use."""
        return list(self.seen[:most]) or self.context.feeds()[:most]

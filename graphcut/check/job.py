"""One check: what is compared with what, where, and by which tolerance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from graphcut.check.candidate import Candidate
from graphcut.check.judge import Judge
from graphcut.check.statistics import StatisticsRounding
from graphcut.check.tolerance import Tolerance
from graphcut.inputs.reference import Sample
from graphcut.inputs.samples import Samples
from graphcut.ir.model import Model
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime


@dataclass(frozen=True)
class CheckJob:
    runtime: Runtime
    source: Samples
    candidate: Candidate
    tolerance: Tolerance

    @cached_property
    def models(self) -> list[Model]:
        return [stage.model for stages in self.candidate.pipelines for stage in stages]

    @cached_property
    def finals(self) -> list[str]:
        return list(dict.fromkeys(self.candidate.outputs or self.source.model.output_names))

    @cached_property
    def cuts(self) -> list[list[str]]:
        """The inner values that the candidate is given, and those that each part hands on."""
        inner = self.source.model.index.ids.keys() - self.finals
        if self.source.subject.relation:  # it says nothing of inner values
            inner.clear()
        parts = (
            s.model for stages in self.candidate.pipelines for s in stages if s.part is not None
        )
        return [
            self.candidate.borrowed,
            *([n for n in m.output_names if n in inner] for m in parts),
        ]

    @property
    def inner(self) -> list[str]:
        return [name for cut in self.cuts for name in cut]

    @property
    def provider(self) -> Provider:
        name = self.candidate.provider
        return self.runtime.find(name) if name else self.runtime.provider

    def judge(self, samples: Sequence[Sample] = ()) -> Judge:
        reference, names = self.source.subject, [*self.finals, *self.inner]
        # A new run of a random model would draw other numbers.
        own = None if self.source.is_random else StatisticsRounding(self.runtime, reference, names)
        return Judge(reference, self.models, self.tolerance, samples, self.cuts, own)

"""What the steps of `bisect` share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from graphcut.check.candidate import Candidate
from graphcut.check.results import Validation
from graphcut.check.tolerance import Tolerance
from graphcut.check.validate import validate
from graphcut.inputs.samples import FEW, Samples
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ort.sessions import Runtime, Values


@dataclass(frozen=True)
class Comparison:
    runtime: Runtime
    #: Their model is the reference.
    samples: Samples
    tolerance: Tolerance
    #: Returns the facts of a model, with the types of all its values if at all possible.
    typed: Callable[[Model], Facts]
    warn: Callable[[str], None]

    @property
    def reference(self) -> Model:
        return self.samples.model

    def feeds(self) -> list[Values]:
        """Return a few of the user's samples, or else a few that the reference accepts."""
        given = list(self.samples.given[:FEW])
        return given or self.samples.run(self.runtime, self.reference.output_names[:1])[0]

    def with_failure_first(self, candidate: Model, provider: str) -> Comparison:
        """Nodes are compared on a few samples only, so lead with one whose outputs differ."""
        given = self.samples.given
        if len(given) <= FEW:
            return self
        note = f"nodes were compared on a few of the {len(given):,} samples"
        if not {*self.reference.output_names} <= {*candidate.output_names}:
            self.warn(f"{note}, the first ones")
            return self
        self.warn(f"{note}, and outputs on all")
        failing = self.verdict(candidate, provider).failing_sample
        at = given.names.index(failing.name) if failing and failing.given else 0
        return replace(self, samples=replace(self.samples, given=given[at:] + given[:at]))

    def verdict(self, model: Model, provider: str | None) -> Validation:
        """Return what `validate` says of a model's values, whatever it says of its signature."""
        return validate(self.runtime, self.samples, Candidate.of(model, provider), self.tolerance)

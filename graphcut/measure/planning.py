"""The one set of inputs that a command's memory figures are for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from graphcut.analysis.infer import concrete_facts
from graphcut.errors import CheckError
from graphcut.inputs.generate import PLANNING, dims_of
from graphcut.inputs.samples import Samples
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ort.sessions import Values


class PlanningInputs:
    """The user's first feeds, or generated ones. Models keep their facts under this object."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples

    @cached_property
    def _chosen(self) -> tuple[dict[str, int], Values]:
        """The first sizes that fit the model, and inputs that have at least their shapes."""
        model, first = self._samples.model.unindexed(), None
        for dims, values in self._candidates():
            facts = concrete_facts(model, values)
            if first is None or not facts.conflict:
                first, model.facts.own[self] = (dims, values), facts
            if not facts.conflict:
                break
        assert first
        return first

    def _candidates(self) -> Iterator[tuple[dict[str, int], Values]]:
        if given := self._samples.given:
            yield dims_of(self._samples.model, given[0]), given[0]
            return
        generator = self._samples.generator
        for _, sizes in generator.candidates(PLANNING):
            try:
                yield sizes, generator.values(sizes, PLANNING, hollow=True)
            except CheckError:
                yield sizes, {}

    @property
    def dims(self) -> dict[str, int]:
        return self._chosen[0]

    @cached_property
    def feeds(self) -> Values:
        if self._samples.given:
            return self._samples.given[0]
        with suppress(CheckError):
            return self._samples.generator.values(self.dims, PLANNING)
        return {}

    def facts(self, model: Model) -> Facts:
        """Return the shapes in the command's model, or in one that was made from it."""
        return concrete_facts(model, self._chosen[1], self)

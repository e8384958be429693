"""The one set of inputs that a command's memory figures are for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from graphcut import progress
from graphcut.analysis.infer import concrete_facts
from graphcut.errors import CheckError
from graphcut.inputs.samples import Samples
from graphcut.inputs.sizes import PLANNING, dims_of
from graphcut.inputs.vary import Variations
from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ort.sessions import Runtime, Values


class PlanningInputs:
    """The user's first feeds, or generated ones. Models keep their facts under this object."""

    def __init__(self, samples: Samples, runtime: Runtime | None = None) -> None:
        """With `runtime`, sizes that inference cannot vouch for are found by running the model."""
        self._samples, self._runtime = samples, runtime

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
        candidates = [sizes for _, sizes in generator.candidates(PLANNING)]
        if len(candidates) > 1 and self._runtime and _has_uninferable_shapes(self._samples.model):
            progress.step("finding sizes that run")
            if style := self._samples.style_that_runs(self._runtime, PLANNING):
                candidates = [generator.sizes.of(style, PLANNING)]
        for sizes in candidates:
            try:
                yield sizes, generator.values(sizes, PLANNING, hollow=True)
            except CheckError:
                yield sizes, {}

    @property
    def model(self) -> Model:
        """The command's model, as its file has it."""
        return self._samples.model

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

    def other_sizes(self) -> Mapping[str, Iterable[Values]]:
        """Return small inputs and odd ones to try in turn, if the model has a dynamic dimension."""
        generator = self._samples.small().generator
        if not (generator.sizes.free and self.feeds):
            return {}
        return Variations(generator, self.feeds, self.dims, lambda *_: True).small_and_odd()

    def facts(self, model: Model) -> Facts:
        """Return the shapes in the command's model, or in one that was made from it."""
        return concrete_facts(model, self._chosen[1], self)


def _has_uninferable_shapes(model: Model) -> bool:
    """Say whether sizes that do not fit could pass inference: in a body, or at a vendor's op."""
    known = walk.functions(model.proto)
    return any(
        walk.bodies(node.attribute)
        or (node.domain not in walk.ONNX_DOMAINS and walk.callee(node) not in known)
        for node in walk.all_nodes(model.proto)
    )

"""Measuring what each converted layer costs at the outputs, by putting it into the reference."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from graphcut import progress
from graphcut.analysis.scopes import outline
from graphcut.check.bisect import Finding
from graphcut.check.conversion.layers import Layer, Pairing
from graphcut.check.conversion.pair import error_of
from graphcut.check.conversion.search import HarmSearch
from graphcut.check.conversion.splice import Recipe, splice, with_weights_in_place
from graphcut.check.judge import largest_error, squared_error
from graphcut.check.precision import fed
from graphcut.errors import CheckError
from graphcut.ir.model import Model
from graphcut.ir.values import element_of
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError

#: A ranking takes a run for every so many layers, within these bounds.
_LAYERS_A_RUN, _RUNS = 3, (16, 32)
#: About how many modules the layers are divided into.
_MODULES = 16
#: An overflow that would raise the outputs' squared error this many times does not happen here.
_LATENT = 4.0
#: A float16 layer with an error above this may have got an input beyond float16's range.
_SATURATED = 0.01


@dataclass
class Trials:
    """Runs models on the samples that a search uses."""

    runtime: Runtime
    provider: Provider
    feeds: list[Values]
    runs: int = 0
    #: onnxruntime's message for the last model that failed.
    failure: str = ""

    def add(self, feeds: Values) -> None:
        """Take in a sample, unless it is one of them already."""

        def same(other: Values) -> bool:
            return not largest_error(feeds, other, 0)

        if not any(map(same, self.feeds)):
            self.feeds.append(feeds)

    def run(self, model: Model, names: Sequence[str], optimise: str = "off") -> list[Values] | None:
        """Return the values `names` for each sample, or None if the model does not load or run."""
        self.runs += 1
        model = with_weights_in_place(model)
        try:
            with self.runtime.open(model, optimise, provider=self.provider) as session:
                return [session.run(fed(model, values), names) for values in self.feeds]
        except RunError as error:
            if error.out_of_memory:
                raise CheckError(f"there is too little memory to try a layer: {error}") from None
            self.failure = str(error)
            return None


class Harms:
    def __init__(
        self,
        trials: Trials,
        pairing: Pairing,
        layers: Sequence[Layer],
        findings: Mapping[str, Finding],
        outputs: Sequence[str],
        optimise: str,
    ) -> None:
        """Rank `layers` by their effect on `outputs`."""
        self._trials, self._pairing, self.layers = trials, pairing, layers
        self._outputs, self._optimise = outputs, optimise
        self._elements = {v.name: element_of(v.type) for v in pairing.reference.model.graph.output}
        self._recipe = Recipe((), entering="saturate")
        if (expected := self._run(Recipe(()))) is None:
            raise CheckError(
                f"the reference does not run at the candidate's opset: {trials.failure}"
            )
        self._expected = expected
        #: The harm of the whole candidate.
        self.total = self._error(expected, self._run(Recipe(pairing.joints)))
        self._errors = errors = {name: error_of(finding) for name, finding in findings.items()}
        lost = [
            n
            for n in findings
            if n in pairing.halved and math.isinf(findings[n].difference.norm_error)
        ]
        #: Joints that would overflow on a provider that stores them as float16, unlike this one.
        self.latent = self._keep_overflows(lost)

        scopes = [layer.scope for layer in layers]
        modules = outline(scopes, _MODULES)
        kinds = [
            (re.sub(r"\d+", "", "/".join(la.scope)), pairing.node(la).op_type) for la in layers
        ]
        self.search = HarmSearch(
            [max(errors.get(name, 0) for name in layer.makes) for layer in layers],
            [modules[scope] for scope in scopes],
            kinds,
            self._harm,
        )
        self.search.refine(min(max(len(layers) // _LAYERS_A_RUN, _RUNS[0]), _RUNS[1]))

    def _keep_overflows(self, names: list[str]) -> list[str]:
        """Make the joints `names` overflow in every trial; return them if the candidate does not.

        On the CPU, onnxruntime keeps float32 between float16 ops, so a layer that overflows among
        its neighbours may not overflow alone.
        """
        if not names:
            return []
        forced = self._run(Recipe(self._pairing.joints, overflowing=set(names)))
        if self._error(self._expected, forced) > _LATENT * self.total:
            self._recipe = Recipe(())
            return names
        self._recipe = replace(self._recipe, overflowing=set(names))
        return []

    @property
    def overflowing(self) -> Container[str]:
        """The joints that overflow float16 in every trial."""
        return self._recipe.overflowing

    def _run(self, recipe: Recipe) -> list[Values] | None:
        progress.step(f"measuring the harm of layers, run {self._trials.runs + 1}")
        return self._trials.run(splice(self._pairing, recipe), self._outputs, self._optimise)

    def _with(self, numbers: Sequence[int]) -> list[Values] | None:
        converted = {name for number in numbers for name in self.layers[number].makes}
        return self._run(replace(self._recipe, converted=converted))

    def _harm(self, numbers: Sequence[int]) -> float:
        return self._error(self._expected, self._with(numbers))

    def own_harm(self, number: int) -> float:
        """Return the harm of a layer that was measured alone, without that of its inputs' forms.

        QLinearConv takes its input in the scale that the layer before it chose.
        """
        layer, pairing = self.layers[number], self._pairing
        forms = pairing.quantised_reads(layer)
        if self.overflowing and max(self._errors.get(n, 0) for n in layer.makes) > _SATURATED:
            forms += [pairing.joints[name].held for name in layer.reads if name in pairing.halved]
        rounded = self._run(replace(self._recipe, rounded=(layer, forms))) if forms else None
        return self._error(rounded, self._with([number])) if rounded else self.search.alone[number]

    def _error(self, expected: list[Values], actual: list[Values] | None) -> float:
        """Return the mean squared error of the outputs, each relative to its length."""
        if actual is None:
            return math.inf
        errors = [
            squared_error(want[name], got[name], self._elements[name])
            for want, got in zip(expected, actual, strict=True)
            for name in self._outputs
        ]
        return sum(errors) / len(errors)

"""Measuring what each converted layer costs at the outputs, by putting it into the reference."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphcut import progress
from graphcut.check.bisect import Finding
from graphcut.check.conversion.layers import Layer, Pairing
from graphcut.check.conversion.pair import error_of
from graphcut.check.conversion.search import search_layers
from graphcut.check.conversion.splice import Recipe, splice
from graphcut.check.conversion.trials import TrialRunner, mean_error, output_types
from graphcut.errors import CheckError
from graphcut.ort.sessions import Values

#: A ranking takes a run for every so many layers, within these bounds.
_LAYERS_A_RUN, _RUNS = 3, (16, 32)
#: If forcing an overflow raises the outputs' squared error this many times, the provider hides it.
_LATENT = 4.0
#: Above this relative error, a float16 layer's input may have been clipped to float16's range.
_SATURATED = 0.01


class Harms:
    def __init__(
        self,
        trials: TrialRunner,
        pairing: Pairing,
        layers: Sequence[Layer],
        findings: Mapping[str, Finding],
        outputs: Sequence[str],
        optimise: str,
    ) -> None:
        """Rank `layers` by their effect on `outputs`."""
        self._trials, self._pairing, self.layers = trials, pairing, layers
        self._outputs, self._optimise = output_types(pairing.reference.model, outputs), optimise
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

        self.search = search_layers(
            [pairing.node(layer) for layer in layers],
            [layer.scope for layer in layers],
            [max(errors.get(name, 0) for name in layer.makes) for layer in layers],
            self._harm,
            min(max(len(layers) // _LAYERS_A_RUN, _RUNS[0]), _RUNS[1]),
        )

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

    def _run(self, recipe: Recipe) -> list[Values] | None:
        progress.step(f"measuring the harm of layers, run {self._trials.runs + 1}")
        return self._trials.run(splice(self._pairing, recipe), list(self._outputs), self._optimise)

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
        if (
            self._recipe.overflowing
            and max(self._errors.get(n, 0) for n in layer.makes) > _SATURATED
        ):
            forms += [pairing.joints[name].held for name in layer.reads if name in pairing.halved]
        rounded = self._run(replace(self._recipe, rounded=(layer, forms))) if forms else None
        return self._error(rounded, self._with([number])) if rounded else self.search.alone[number]

    def _error(self, expected: list[Values], actual: list[Values] | None) -> float:
        return mean_error(expected, actual, self._outputs)

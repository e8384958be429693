"""Choosing the fewest layers to take from the reference, so that the candidate passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphcut import progress
from graphcut.check.conversion.harm import Harms, Trials
from graphcut.check.conversion.layers import Pairing
from graphcut.check.conversion.search import fewest
from graphcut.check.conversion.splice import Recipe, splice
from graphcut.check.judge import Judge
from graphcut.check.results import Validation
from graphcut.check.tolerance import Tolerance
from graphcut.errors import CheckError
from graphcut.inputs.reference import Sample, Subject
from graphcut.ir.model import Model
from graphcut.ort.providers import Provider

#: One or a few bad layers are found by these counts alone, without a finer ranking.
_FIRST_COUNTS = (1, 2, 4)
#: The further runs that rank the layers, where the error is spread over many.
_MORE_RUNS = 24
#: After this many failed checks, each further one doubles the layers restored.
_PATIENT_CHECKS = 4


class Repairer:
    def __init__(
        self,
        trials: Trials,
        pairing: Pairing,
        harms: Harms,
        tolerance: Tolerance,
        provider: Provider,
    ) -> None:
        """`provider` is the reference's."""
        self._trials, self._pairing, self._harms = trials, pairing, harms
        self._tolerance, self._provider = tolerance, provider
        self._names = pairing.outputs
        self._levels = ["off"]
        self._verdicts: dict[frozenset[int], bool] = {}
        self._failed_checks = 0
        self._run_reference()

    def _run_reference(self) -> None:
        trials, reference = self._trials, self._pairing.reference.model
        results = Trials(trials.runtime, self._provider, trials.feeds).run(reference, self._names)
        if results is None:
            raise CheckError("the reference does not run on a sample that it ran on before")
        self._samples = [
            Sample("search", feeds, "given", results=values)
            for feeds, values in zip(trials.feeds, results, strict=True)
        ]
        candidates = [self._pairing.candidate.model]
        self._judge = Judge(Subject(reference), candidates, self._tolerance, self._samples)

    def model(self, restored: Sequence[int], strict: bool = False) -> Model:
        """With `strict`, a value that float16 cannot hold overflows on any provider."""
        gone = {name for number in restored for name in self._harms.layers[number].makes}
        recipe = Recipe(self._pairing.joints.keys() - gone, "repair")
        if strict:
            recipe = replace(recipe, overflowing=self._harms.overflowing, entering="overflow")
        return splice(self._pairing, recipe)

    def passes(self, restored: Sequence[int]) -> bool:
        """Whether the candidate, with these layers restored, passes on the search's samples."""
        if (key := frozenset(restored)) not in self._verdicts:
            progress.step(f"trying {len(restored):,} layers from the reference")
            model = self.model(restored, strict=True)
            self._verdicts[key] = all(self._passes(model, level) for level in self._levels)
        return self._verdicts[key]

    def _passes(self, model: Model, level: str) -> bool:
        if (results := self._trials.run(model, self._names, level)) is None:
            return False
        for name in self._names:
            pairs = zip(self._samples, results, strict=True)
            found = (self._judge.unoptimised(name, sample, got[name])[0] for sample, got in pairs)
            if not self._judge.overall(name, found).ok:
                return False
        return True

    def _note_level(self, failed: Validation) -> None:
        if failed.outputs and all(output.ok or output.optimised for output in failed.outputs):
            self._levels = ["off", "default"]

    def choose(self, failed: Validation) -> list[int] | None:
        """Return layers that pass on the search's samples, or None if not even all of them do."""
        self._note_level(failed)
        search = self._harms.search
        if not search.order():
            return None
        for before, count in zip((0, *_FIRST_COUNTS), _FIRST_COUNTS, strict=False):
            if self.passes(first := search.order()[:count]):
                return fewest(first, self.passes, before)
        if not self.passes(search.order()):
            return None
        search.refine(search.runs + _MORE_RUNS)
        return fewest(search.order(), self.passes, 0)

    def learn(self, restored: Sequence[int], failed: Validation) -> list[int] | None:
        """Return layers to try next, after a check of `restored` has failed."""
        self._failed_checks += 1
        self._note_level(failed)
        if failed.failing_sample:
            self._trials.add(failed.failing_sample.feeds)
            self._run_reference()
        self._verdicts.clear()
        # The failed set goes first, and grows: what it lacks is looked for among the rest.
        order = list(dict.fromkeys([*restored, *self._harms.search.order()]))
        if len(order) == len(restored) or not self.passes(order):
            return None
        if self._failed_checks > _PATIENT_CHECKS:
            return order[: 2 * len(restored) + 1]
        self._verdicts[frozenset(restored)] = False
        return fewest(order, self.passes, len(restored))

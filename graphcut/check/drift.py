"""How far default optimisations move the reference's own results, and so may move a candidate's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from graphcut import progress
from graphcut.check.compare import magnitude
from graphcut.check.judge import DRIFT, largest_error
from graphcut.errors import CheckError
from graphcut.inputs.reference import Sample, TrackedSession
from graphcut.inputs.samples import Samples
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError

#: The numbers of the further samples on which drift is measured before a candidate is blamed.
_MORE_SAMPLES = range(10_000, 10_016)
#: Fewer of them are run where their results would have more elements than this.
_MORE_ELEMENTS = 1 << 25


class Drift:
    def __init__(
        self,
        runtime: Runtime,
        source: Samples,
        samples: Sequence[Sample],
        elements: Mapping[str, int],
    ) -> None:
        """Run the samples that ask for it, for the outputs in `elements`. Raises `RunError`."""
        self._runtime, self._source = runtime, source
        self._samples, self._elements = samples, elements
        #: The optimised reference's results, by the sample's number.
        self.results = self._run()
        errors = {
            (name, number): largest_error(samples[number].results[name], values[name], element)
            for number, values in self.results.items()
            for name, element in elements.items()
        }
        #: Outputs whose shape or NaNs the optimisations change, which leaves nothing to compare.
        self.unstable = list(
            dict.fromkeys(n for (n, at), e in errors.items() if e == math.inf and samples[at].usual)
        )
        unstable = set(self.unstable)
        self.errors = {k: e for k, e in errors.items() if e < math.inf and k[0] not in unstable}
        #: The largest error in any sample.
        self.largest = max(self.errors.values(), default=None)
        # Rounding flips by chance, so each sample is allowed the worst one's share of error.
        self._shares = dict.fromkeys(elements, 0.0)
        for (name, number), found in self.errors.items():
            self._note(name, found, samples[number].results)

    def _run(self) -> dict[int, Values]:
        results = {}
        with self._open("default") as session:
            for number, sample in enumerate(self._samples):
                progress.step("running the reference, optimised", number, len(self._samples))
                try:
                    if sample.optimise:
                        results[number] = session.run(sample.feeds)[0]
                except RunError:
                    if sample.usual:
                        raise
                    if self._source.is_random:  # later runs would draw other numbers
                        break
        return results

    def _open(self, level: str) -> TrackedSession:
        return TrackedSession(
            self._runtime, self._source.subject, list(self._elements), None, level
        )

    def _note(self, name: str, found: float, plain: Values) -> None:
        if 0 < found < math.inf:
            self.largest = max(self.largest or 0.0, found)
            self._shares[name] = max(self._shares[name], found / (magnitude(plain[name]) or 1.0))

    def slack(self, name: str, number: int) -> float:
        """Return how far a candidate's output may be from the unoptimised reference's."""
        share = self._shares[name]
        return share and DRIFT * share * (magnitude(self._samples[number].results[name]) or 1.0)

    def measure_more(self, sizes: Mapping[str, int], elements: int) -> None:
        """Measure on further samples, each of whose results has about this many `elements`.

        In a quantised model one rounding that flips moves the whole result, and few samples do.
        """
        numbers = _MORE_SAMPLES[: _MORE_ELEMENTS // (elements + 1) + 1]
        with suppress(RunError, CheckError):
            feeds, runs = [self._source.generator.values(sizes, number) for number in numbers], []
            for level in ("off", "default"):
                with self._open(level) as session:
                    runs.append([session.run(values)[0] for values in feeds])
            for plain, optimised in zip(*runs, strict=True):
                for name, element in self._elements.items():
                    self._note(name, largest_error(plain[name], optimised[name], element), plain)

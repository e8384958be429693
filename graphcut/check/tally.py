"""The differences of a check, sample by sample, and their totals."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphcut import progress
from graphcut.check.compare import Difference
from graphcut.check.drift import Drift
from graphcut.check.judge import Doubt, Judge
from graphcut.check.results import OutputCheck
from graphcut.inputs.reference import Sample
from graphcut.ort.sessions import Values

#: A subject, the name of its value, and whether the sessions were optimised.
Key = tuple[str, str, bool]


class Tally:
    def __init__(self, judge: Judge, samples: Sequence[Sample]) -> None:
        self._judge, self._samples = judge, samples
        #: The difference in each sample, by the sample's number.
        self.differences: dict[Key, dict[int, Difference]] = {}
        self.doubts: dict[int, list[tuple[Key, Doubt]]] = {}
        #: The optimised values that were out of tolerance, by subject, sample and name.
        self.drifted: dict[tuple[str, int, str], Any] = {}

    def unoptimised(self, subject: str, number: int, name: str, actual: Any) -> None:
        if name in (sample := self._samples[number]).results:
            key = subject, name, False
            difference, doubt = self._judge.unoptimised(name, sample, actual)
            self.differences.setdefault(key, {})[number] = difference
            if doubt:
                self.doubts.setdefault(number, []).append((key, doubt))

    def optimised(self, drift: Drift, subject: str, number: int, name: str, actual: Any) -> None:
        if (name, number) in drift.errors:
            nearest, slack = drift.results[number][name], drift.slack(name, number)
            found = self._judge.optimised(name, self._samples[number], nearest, actual, slack)
            self.differences.setdefault((subject, name, True), {})[number] = found
            if not found.ok and not found.problem:
                self.drifted[subject, number, name] = actual

    def recheck_with_rounding_noise(
        self, run: Callable[[Values], Values | None] | None, floats: Mapping[str, Sequence[float]]
    ) -> None:
        """Excuse the differences that the reference makes itself when `run` with nudged inputs."""
        for number, doubts in self.doubts.items():
            progress.step("measuring the reference's rounding")
            if run:
                self._judge.measure_noise([doubt for _, doubt in doubts], run, floats)
            for key, doubt in doubts:
                self.differences[key][number] = self._judge.again(doubt)
        self.doubts.clear()

    def totals(self) -> tuple[list[OutputCheck], list[int]]:
        """Return the verdict on each value, and the first sample of each that fails."""
        checks, failing = [], []
        for (subject, name, optimised), found in self.differences.items():
            total = self._judge.overall(name, found.values())
            wrong = [number for number, difference in found.items() if not difference.ok]
            if not total.ok and not wrong:  # it fails only over all samples
                wrong = [number for number, d in found.items() if d.agreeing < d.rows] or [*found]
            failing += wrong[:1]
            sample = self._samples[wrong[0]].name if wrong else None
            checks.append(total.as_check(name, subject, optimised, sample))
        return checks, failing

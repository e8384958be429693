"""The differences of a check, sample by sample, and their totals."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

from graphcut import progress
from graphcut.check.compare import Difference
from graphcut.check.drift import Drift
from graphcut.check.judge import Doubt, Judge
from graphcut.check.results import OutputCheck
from graphcut.inputs.reference import Sample
from graphcut.ort.sessions import Values

#: A subject, the name of its value, and whether the sessions were optimised.
OutputKey = tuple[str, str, bool]


class Witness(NamedTuple):
    """A sample without its results, and its place among all."""

    place: int
    sample: Sample


@dataclass(frozen=True)
class Total:
    """One value, over many samples."""

    difference: Difference
    #: The same without samples of extreme values.
    ordinary: Difference
    #: The first sample, the first that fails, and the first in which a row has another winner.
    first: Witness
    wrong: Witness | None
    disagreeing: Witness | None

    @classmethod
    def of(cls, found: Difference, witness: Witness) -> Total:
        return cls(
            found,
            found if witness.sample.gain <= 1 else Difference(),
            witness,
            None if found.ok else witness,
            witness if found.agreeing < found.rows else None,
        )

    def then(self, later: Total) -> Total:
        return Total(
            self.difference.merge(later.difference),
            self.ordinary.merge(later.ordinary),
            self.first,
            self.wrong or later.wrong,
            self.disagreeing or later.disagreeing,
        )


class Tally:
    """Keeps the differences of one batch of samples, and only the totals of earlier ones."""

    def __init__(self, judge: Judge, samples: Sequence[Sample], earlier: Tally | None) -> None:
        self._judge, self._samples = judge, samples
        self._earlier: dict[OutputKey, Total] = earlier.totals() if earlier else {}
        self._start: int = earlier._start + len(earlier._samples) if earlier else 0
        #: The difference in each sample, by the sample's number.
        self.differences: dict[OutputKey, dict[int, Difference]] = {}
        self.doubts: dict[int, list[tuple[OutputKey, Doubt]]] = {}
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

    def witness(self, number: int) -> Witness:
        return Witness(self._start + number, replace(self._samples[number], results={}))

    def totals(self) -> dict[OutputKey, Total]:
        totals, witnesses = dict(self._earlier), list(map(self.witness, range(len(self._samples))))
        for key, found in self.differences.items():
            total = reduce(Total.then, (Total.of(found[n], witnesses[n]) for n in found))
            totals[key] = totals[key].then(total) if key in totals else total
        return totals

    def verdicts(self) -> tuple[list[OutputCheck], list[Witness]]:
        """Return the verdict on each value, and the first sample of each that fails."""
        found: list[tuple[OutputCheck, Witness | None]] = []
        for (subject, name, optimised), total in self.totals().items():
            overall = self._judge.overall(name, [total.difference])
            witness = None if overall.ok else total.wrong or total.disagreeing or total.first
            sample = witness.sample.name if witness else None
            found.append((overall.as_check(name, subject, optimised, sample), witness))
        if any(witness and not check.optimised for check, witness in found):
            # Optimised runs stop at a failure, so they have only some of the samples.
            found = [(check, witness) for check, witness in found if not check.optimised]
        return [check for check, _ in found], [witness for _, witness in found if witness]

    @property
    def has_failed(self) -> bool:
        """Whether no later sample can make up for what differs."""
        return any(
            total.wrong for (_, _, optimised), total in self.totals().items() if not optimised
        )

"""Running the reference on as many varied samples as a check can afford."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from graphcut import progress
from graphcut.errors import CheckError
from graphcut.inputs.cost import Budget, CostModel
from graphcut.inputs.draw import Pattern
from graphcut.inputs.generate import Generator
from graphcut.inputs.reference import Sample, TrackedSession, float_feeds, leaves, not_finite
from graphcut.inputs.sizes import PLANNING, SAMPLES, Dims, Style
from graphcut.inputs.trials import Trial, Trials
from graphcut.ir.model import Model
from graphcut.ort.sessions import Values
from graphcut.ort.worker import RunError

#: The most trials planned, and the most made at random to reach a branch.
_MOST_TRIALS, _MOST_RANDOM = 400, 300
#: A test for overflow: floats scaled by this give far fewer infinities and NaNs.
_SCALE_DOWN = 1e-3


@dataclass
class Findings:
    samples: list[Sample] = field(default_factory=list)
    #: The names of the samples that give no verdict, and of the trials that cost too much.
    rejected: list[str] = field(default_factory=list)
    overflowed: list[str] = field(default_factory=list)
    unaffordable: list[str] = field(default_factory=list)
    #: For each output, its elements in the ordinary samples, and how many were not finite.
    elements: Counter[str] = field(default_factory=Counter)
    not_finite: Counter[str] = field(default_factory=Counter)
    #: The reference's limit on lengths, if it has one.
    limit: int | None = None
    #: Whether the reference ran on anything that is not in `samples`.
    discarded_runs: bool = False

    def count(self, results: Values, outputs: Sequence[str]) -> None:
        for name in outputs:
            self.elements[name] += sum(array.size for array in leaves(results[name]))
            self.not_finite[name] += not_finite(results[name])

    def accepts(self, sample: Sample, session: TrackedSession) -> bool:
        """Run a sample, and say whether the reference accepted it."""
        try:
            sample.results, sample.branches = session.run(sample.feeds)
        except RunError:
            self.rejected.append(sample.name)
            self.discarded_runs = True
            return False
        return True


def ordinary_samples(
    generator: Generator, run: Callable[[Values], tuple[Values, set[int]]]
) -> tuple[list[tuple[Sample, Style, Dims]], bool]:
    """Return a sample at each of three sizes that run, and whether any run failed."""
    found: list[tuple[Sample, Style, Dims]] = []
    errors: list[RunError] = []

    def attempt(number: int, patterns: Mapping[str, Pattern]) -> None:
        worked = found[-1][1] if found else None
        for style, sizes in sorted(generator.candidates(number), key=lambda c: c[0] != worked):
            feeds = generator.values(sizes, number, patterns=patterns)
            sample = Sample(f"ordinary {number + 1}", feeds, "ordinary")
            try:
                sample.results, sample.branches = run(feeds)
            except RunError as error:
                if error.out_of_memory or error.crashed:
                    raise
                errors.append(error)
            else:
                found.append((sample, style, sizes))
                return

    integers = [n for n, kind in generator.kinds.items() if kind in ("integer", "index")]
    # Integers whose use is unknown are most likely to be valid if they are 0 or 1.
    for value in (None, 0, 1) if integers else (None,):
        safe = {} if value is None else dict.fromkeys(integers, Pattern("among", [value]))
        for number in range(SAMPLES):
            progress.step("running the reference", number, SAMPLES)
            attempt(number, {n: p for n, p in safe.items() if n not in generator.defaults})
        if found:
            return found, bool(errors)
    raise CheckError(
        f"the reference does not run on generated inputs: {errors[0]}\n"
        "pass real inputs with --feeds, or sizes with --dim"
    )


class Hunt:
    def __init__(
        self,
        session: TrackedSession,
        model: Model,
        generator: Generator,
        outputs: Sequence[str],
        most_gain: float,
    ) -> None:
        """Run the ordinary samples, whose cost sets the budget."""
        self._session, self.generator, self._outputs = session, generator, outputs
        self._numbers = itertools.count(PLANNING + 1)
        ordinary, discarded_runs = ordinary_samples(generator, session.run)
        first, style, small = ordinary[0]
        self._trials = Trials(generator, style, small, most_gain)
        self._tried = {repr((sizes, {})) for _, _, sizes in ordinary}
        costs = CostModel(model, generator, first.results)
        batched = any(
            generator.sizes.is_batch(n, style) and small[n] > 1 for n in generator.sizes.free
        )
        self._budget = Budget(costs, [(sizes, _bytes(s)) for s, _, sizes in ordinary], batched)
        self.found = Findings(
            limit=max(self._trials.limits(), default=None), discarded_runs=discarded_runs
        )
        for drawn, _, sizes in ordinary:
            sample = self._affordable(drawn, sizes)
            self.found.count(sample.results, outputs)
            self._keep(sample)

    def _affordable(self, sample: Sample, sizes: Dims) -> Sample:
        """Draw an ordinary sample again if its values made it costly, as it is to run four times."""
        if (overrun := self._budget.overrun(sizes, _bytes(sample))) == 1:
            return sample
        self._budget.charge_discarded(sizes, overrun)
        other = Sample(sample.name, self.generator.values(sizes, next(self._numbers)), "ordinary")
        self.found.discarded_runs = True
        try:
            other.results, other.branches = self._session.run(other.feeds)
        except RunError:
            return sample
        return min(sample, other, key=_bytes) if other.branches >= sample.branches else sample

    def run(self, added: Sequence[Sample], insist: bool) -> None:
        """Run the `added` samples, the planned trials, and then any that reach a new branch.

        With `insist`, lengths at which the two graphs differ are tried whatever time they take.
        """
        for sample in added:
            if self.found.accepts(sample, self._session):
                self._keep(sample)
        works = []
        for trial in itertools.islice(self._trials.planned(), _MOST_TRIALS):
            progress.step(f"running the reference: {trial.name}")
            if made := self._attempt(trial):
                works.append(made)
                self._keep(made[0])
        for trial in self._trials.differing_lengths() if insist else ():
            progress.step(f"running the reference: {trial.name}")
            if made := self._attempt(trial):
                self._keep(made[0])
        # What is left pays for running trials with optimisations too, the cheapest first.
        left = self._budget.work
        for sample, work in sorted(works, key=lambda pair: pair[1]):
            if sample.kind == "trial" and work <= left:
                sample.optimise, left = True, left - work
        self._budget.work = left
        self._reach_branches()

    def _reach_branches(self) -> None:
        branches = self._session.branches
        self._budget.extend()
        for trial in itertools.islice(self._trials.random(), _MOST_RANDOM):
            if not (branches.outputs and branches.unseen()):
                break
            if made := self._attempt(trial, listed=False):
                if made[0].branches - branches.seen:
                    self._keep(made[0])
                else:
                    self.found.discarded_runs = True

    def _attempt(self, trial: Trial, listed: bool = True) -> tuple[Sample, float] | None:
        """Run a trial at its first affordable, accepted size; return it and its work."""
        rejected = False
        for sizes in trial.sizes:
            if (key := repr((sizes, trial.patterns))) in self._tried:
                return None
            if trial.required:
                work = 0.0 if self._budget.fits_in_memory(sizes) else None
            else:
                work = self._budget.price(sizes, self.found.limit in sizes.values())
            if work is None:
                continue
            self._tried.add(key)
            sample = self._sample(trial, sizes)
            try:
                sample.results, sample.branches = self._session.run(sample.feeds)
            except RunError as error:
                self._budget.charge_rejected(work, error.crashed)
                rejected = self.found.discarded_runs = True
            else:
                overrun, left = self._budget.overrun(sizes, _bytes(sample)), self._budget.work
                self._budget.work -= (work := work * overrun)
                if overrun == 1 or work <= left or sample.branches - self._session.branches.seen:
                    return sample, work
                self.found.discarded_runs, rejected = True, False
                break
        if listed and trial.sizes:
            (self.found.rejected if rejected else self.found.unaffordable).append(trial.name)
        return None

    def _sample(self, trial: Trial, sizes: Dims) -> Sample:
        feeds = self.generator.values(sizes, next(self._numbers), patterns=trial.patterns)
        return Sample(
            trial.name, feeds, "extreme" if trial.extreme else "trial", trial.gain, optimise=False
        )

    def _keep(self, sample: Sample) -> None:
        """Add a sample, unless the reference overflows on it."""
        found = self.found
        if sample.kind == "extreme":
            # A value at a cut counts too: float16 overflows there, and not inside a session.
            clean = [s.results for s in found.samples if s.kind == "ordinary"]
            overflows = any(
                not_finite(value) and not any(not_finite(other[name]) for other in clean)
                for name, value in sample.results.items()
            )
        else:
            overflows = bool(milder := self._milder(sample))
            if milder and sample.usual:
                self._add(milder)
        if overflows:
            found.overflowed.append(sample.name)
            found.discarded_runs, sample.results = True, {}
        else:
            self._add(sample)

    def _add(self, sample: Sample) -> None:
        self.found.samples.append(sample)
        self._session.branches.seen |= sample.branches
        self._budget.bytes -= 0 if sample.usual else _bytes(sample)

    def _milder(self, sample: Sample) -> Sample | None:
        """Return the sample with smaller floats, if the reference overflows only on the original.

        What stays is a mask's minus infinity or the root of a negative number, and must match.
        """
        before = sum(not_finite(sample.results[name]) for name in self._outputs)
        if not before or not (names := float_feeds(sample.feeds, self.generator.plain_floats)):
            return None
        feeds = sample.feeds | {name: sample.feeds[name].copy() for name in names}
        for name in names:
            feeds[name] *= _SCALE_DOWN
        milder = Sample(f"{sample.name}, scaled down", feeds, "extreme", optimise=False)
        self.found.discarded_runs = True
        try:
            milder.results, milder.branches = self._session.run(feeds)
        except RunError:
            return None
        after = sum(not_finite(milder.results[name]) for name in self._outputs)
        return milder if 2 * after <= before else None

    def spare_samples(self) -> Iterator[Sample]:
        """Yield samples that have not run, to reach a candidate's branches with."""
        self._budget.extend()
        for trial in itertools.islice(self._trials.random(), _MOST_RANDOM):
            if work := self._budget.price(trial.sizes[0]):
                self._budget.work -= work
                yield self._sample(trial, trial.sizes[0])


def _bytes(sample: Sample) -> int:
    return sum(array.nbytes for array in leaves([sample.feeds, sample.results]))

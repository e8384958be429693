"""The inputs that a command runs a model on: the user's, or generated ones that it accepts."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from graphcut import progress
from graphcut.errors import CheckError
from graphcut.inputs.branches import Branches
from graphcut.inputs.feeds import Feed, load_feeds
from graphcut.inputs.generate import Fixed, Generator
from graphcut.inputs.hunt import Findings, Hunt, ordinary_samples
from graphcut.inputs.reference import Sample, Subject, TrackedSession
from graphcut.inputs.screen import index_screen
from graphcut.inputs.sizes import Style, check_dims, clashes, dims_of
from graphcut.inputs.vary import Variations
from graphcut.ir.model import Model
from graphcut.ort.adapt import unseeded
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError


class TooLargeError(CheckError):
    """The reference ran out of memory."""


@dataclass(frozen=True)
class Baseline:
    """What the reference did with a check's samples."""

    found: Findings
    branches: Branches
    #: None if the user gave the samples.
    hunt: Hunt | None


@dataclass(frozen=True, eq=False)
class Samples:
    subject: Subject
    #: The user's own. With none, samples are generated.
    given: Sequence[Values] = ()
    #: The sizes that the user cares most about, and all that no sample may differ in.
    dims: Mapping[str, int] = field(default_factory=dict)
    fixed: Fixed = field(default_factory=Fixed)
    seed: int = 0
    #: For the check of a rewrite, which also runs other sizes, the numbers of slices that it made.
    slice_counts: Collection[int] | None = None
    #: Further ones, which reach the candidate's branches.
    added: Sequence[Sample] = ()

    @classmethod
    def of(
        cls, model: Model, feeds: Feed | Sequence[Feed] | None, dims: Mapping[str, int], seed: int
    ) -> Samples:
        check_dims(model, dims)
        given = [] if feeds is None else load_feeds(feeds, model.inputs, model.feedable)
        return cls(Subject(model), given, dims, seed=seed)

    @property
    def model(self) -> Model:
        return self.subject.model

    @cached_property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(w for values in self.given for w in clashes(self.model, values)))

    @property
    def chosen_by_user(self) -> bool:
        return bool(self.given or self.dims)

    @cached_property
    def is_random(self) -> bool:
        """Whether the model draws random numbers, so that a result depends on the runs before it."""
        return any(any(unseeded(stage.model.proto)) for stage in self.subject.running)

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.model, self._at_chosen_sizes, self.seed)

    @property
    def _at_chosen_sizes(self) -> Fixed:
        return replace(self.fixed, dims={**self.dims, **self.fixed.dims})

    def small(self) -> Samples:
        """Return generated samples, whatever sizes the user asked for."""
        return replace(self, given=(), dims={}, added=())

    def run(self, runtime: Runtime, names: Sequence[str]) -> tuple[list[Values], list[Values]]:
        """Return a few inputs on which the model runs, unoptimised, and its values `names`."""
        with _explained(), TrackedSession(runtime, self.subject, names) as tracked:
            if self.given:
                return list(self.given), [tracked.run(feeds)[0] for feeds in self.given]
            with index_screen(runtime, self.model) as tracked.screen:
                found, _ = ordinary_samples(self.generator, tracked.run)
        return [each[0].feeds for each in found], [each[0].results for each in found]

    def style_that_runs(self, runtime: Runtime, sample: int) -> Style | None:
        """Return the first style of sizes that the model accepts, the user's sizes aside."""
        generator = self.small().generator if self.dims else self.generator
        with suppress(RunError, CheckError), runtime.open_for_facts(self.model) as session:
            for style, sizes in generator.candidates(sample):
                try:
                    session.run(generator.values(sizes, sample), self.model.output_names[:1])
                    return style
                except RunError as error:
                    if error.out_of_memory or error.crashed:
                        raise
        return None

    def baseline(
        self,
        runtime: Runtime,
        outputs: Sequence[str],
        inner: Sequence[str] = (),
        candidates: Sequence[Model] = (),
        most_gain: float = math.inf,
    ) -> Baseline:
        """Run the model on all of a check's samples, for its `outputs` and some `inner` values.

        `candidates` suggest samples too. No float is over `most_gain` times an ordinary one.
        """
        added, hunt = [replace(sample) for sample in self.added], None
        with _explained(), TrackedSession(runtime, self.subject, [*outputs, *inner]) as session:
            found = self._run_given(session, outputs)
            with index_screen(runtime, self.model) as session.screen:
                if self.given:
                    found.samples += [sample for sample in added if found.accepts(sample, session)]
                else:
                    generator = Generator(self.model, self._at_chosen_sizes, self.seed, candidates)
                    hunt = Hunt(session, self.model, generator, outputs, most_gain)
                    hunt.run(added, insist=self.slice_counts is None)
                    found = hunt.found
                if self.slice_counts is not None and dims_of(self.model, found.samples[0].feeds):
                    self._vary(found, session, hunt)
            session.branches.seen.update(*(sample.branches for sample in found.samples))
            if self.is_random:
                _replay(found, session)
        return Baseline(found, session.branches, hunt)

    def _run_given(self, session: TrackedSession, outputs: Sequence[str]) -> Findings:
        found = Findings()
        for number, feeds in enumerate(self.given):
            progress.step("running the reference", number, len(self.given))
            sample = Sample(f"feeds {number + 1}", feeds, "given")
            sample.results, sample.branches = session.run(feeds)
            found.count(sample.results, outputs)
            found.samples.append(sample)
        return found

    def _vary(self, found: Findings, session: TrackedSession, hunt: Hunt | None) -> None:
        """Add samples at other sizes than those that the user chose, and empty ones."""

        def accepts(name: str, feeds: Values) -> bool:
            progress.step(f"running the reference: {name}")
            sample = Sample(name, feeds, "empty" if name.endswith("=0") else "trial")
            try:
                sample.results, sample.branches = session.run(feeds)
            except RunError:
                found.discarded_runs = True
                return False
            found.samples.append(sample)
            return True

        first = found.samples[0].feeds
        generator = hunt.generator if hunt and not self.dims else self.small().generator
        variations = Variations(generator, first, dims_of(self.model, first), accepts)
        if self.chosen_by_user:
            variations.other_sizes(self.slice_counts or ())
        variations.empty()
        found.rejected += variations.rejected


def _replay(found: Findings, session: TrackedSession) -> None:
    """Give every session the same runs in the same order, as each uses up random numbers."""
    leading = True
    for sample in found.samples:
        sample.optimise = leading = leading and sample.optimise
    if found.discarded_runs:
        session.close()
        for sample in found.samples:
            sample.results, _ = session.run(sample.feeds)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        kind = TooLargeError if error.out_of_memory else CheckError
        raise kind(f"the reference does not run: {error}") from None

"""The inputs that a command runs a model on: the user's, or generated ones that it accepts."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from graphcut import progress
from graphcut.errors import CheckError, InputError
from graphcut.inputs.branches import Branches
from graphcut.inputs.datasets import Feeds
from graphcut.inputs.feeds import DataSet, load_feeds
from graphcut.inputs.generate import Fixed, Generator
from graphcut.inputs.hunt import Findings, Hunt, ordinary_samples
from graphcut.inputs.reference import Sample, Subject, TrackedSession, leaves
from graphcut.inputs.screen import index_screen
from graphcut.inputs.sizes import Style, check_dims, clashes, dims_of
from graphcut.inputs.vary import Variations
from graphcut.ir.model import Model
from graphcut.ort.adapt import unseeded
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError

#: The user's samples are checked in batches whose inputs and results take this many bytes, or this
#: share of the weights if that is more, as each batch loads the models again.
_BATCH_BYTES, _BATCH_SHARE = 16 << 20, 0.5
#: The most of the user's samples that are held at once for a look inside the model.
FEW = 16


class TooLargeError(CheckError):
    """The reference ran out of memory."""


@dataclass(frozen=True)
class Baseline:
    """What the reference did with a check's samples, or with one batch of them."""

    found: Findings
    branches: Branches
    #: None if the user gave the samples.
    hunt: Hunt | None
    #: The first of the user's samples that is left for the next batch, if any is.
    rest: int | None = None


@dataclass(frozen=True, eq=False)
class Samples:
    subject: Subject
    #: The user's own. With none, samples are generated.
    given: DataSet = field(default_factory=DataSet)
    #: The sizes that the user cares most about, and all that no sample may differ in.
    dims: Mapping[str, int] = field(default_factory=dict)
    fixed: Fixed = field(default_factory=Fixed)
    seed: int = 0
    #: For the check of a rewrite, which also runs other sizes, the numbers of slices that it made.
    slice_counts: Collection[int] | None = None
    #: Further ones, which reach the candidate's branches.
    added: Sequence[Sample] = ()

    @classmethod
    def of(cls, model: Model, feeds: Feeds | None, dims: Mapping[str, int], seed: int) -> Samples:
        check_dims(model, dims)
        given = load_feeds([] if feeds is None else feeds, model.inputs, model.feedable)
        samples = cls(Subject(model), given, dims, seed=seed)
        _ = samples.warnings  # refuses a bad sample now
        return samples

    @property
    def model(self) -> Model:
        return self.subject.model

    @cached_property
    def warnings(self) -> list[str]:
        """What is odd about the user's samples. This reads them all, and refuses a bad one."""
        warnings: dict[str, None] = {}
        for source, values in self.given.scan("reading the feeds"):
            warnings |= dict.fromkeys(clashes(self.model, values))
            for name, size in dims_of(self.model, values).items():
                if self.dims.get(name, size) != size:
                    raise InputError(
                        f"--dim gives {name}={self.dims[name]}, and the feeds have {name}={size} "
                        f"in {source}\nleave out one of them"
                    )
        return list(warnings)[:FEW]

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
        return replace(self, given=DataSet(), dims={}, added=())

    def run(self, runtime: Runtime, names: Sequence[str]) -> tuple[list[Values], list[Values]]:
        """Return a few inputs on which the model runs, unoptimised, and its values `names`."""
        with _explained(), TrackedSession(runtime, self.subject, names) as tracked:
            if self.given:
                few = list(self.given[:FEW])
                return few, [tracked.run(feeds)[0] for feeds in few]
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
        start: int = 0,
    ) -> Baseline:
        """Run the model on a check's samples, for its `outputs` and some `inner` values.

        `candidates` suggest samples too. No float is over `most_gain` times an ordinary one.
        Of the user's samples, one batch is run, from `start` on.
        """
        added, hunt = [replace(sample) for sample in self.added], None
        with _explained(), TrackedSession(runtime, self.subject, [*outputs, *inner]) as session:
            found = self._run_given(session, outputs, start)
            end = start + len(found.samples)
            rest = end if end < len(self.given) else None
            with index_screen(runtime, self.model) as session.screen:
                if self.given:
                    added = added if rest is None else []
                    found.samples += [sample for sample in added if found.accepts(sample, session)]
                else:
                    generator = Generator(self.model, self._at_chosen_sizes, self.seed, candidates)
                    hunt = Hunt(session, self.model, generator, outputs, most_gain)
                    hunt.run(added, insist=self.slice_counts is None)
                    found = hunt.found
                if self.slice_counts is not None and rest is None:
                    self._vary(found, session, hunt)
            session.branches.seen.update(*(sample.branches for sample in found.samples))
            if self.is_random:
                _replay(found, session)
        return Baseline(found, session.branches, hunt, rest)

    def _run_given(self, session: TrackedSession, outputs: Sequence[str], start: int) -> Findings:
        found, room = Findings(), max(_BATCH_BYTES, _BATCH_SHARE * self.model.weight_bytes())
        for number, (name, read) in enumerate(self.given.entries[start:], start):
            progress.step("running the reference", number, len(self.given))
            sample = Sample(name, read(), "given")
            with _explained(f" on the sample '{name}'"):
                sample.results, sample.branches = session.run(sample.feeds)
            found.count(sample.results, outputs)
            found.samples.append(sample)
            if (room := room - value_bytes([sample.feeds, sample.results])) < 0:
                break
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

        first = self.given[0] if self.given else found.samples[0].feeds
        if not (sizes := dims_of(self.model, first)):
            return
        generator = hunt.generator if hunt and not self.dims else self.small().generator
        variations = Variations(generator, first, sizes, accepts)
        if self.chosen_by_user:
            variations.other_sizes(self.slice_counts or ())
        variations.empty()
        found.rejected += variations.rejected


def value_bytes(value: object) -> int:
    return sum(array.nbytes for array in leaves(value))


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
def _explained(where: str = "") -> Iterator[None]:
    try:
        yield
    except RunError as error:
        kind = TooLargeError if error.out_of_memory else CheckError
        raise kind(f"the reference does not run{where}: {error}") from None

"""The inputs that a command runs a model on: the user's, or generated ones that it accepts."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from graphcut import progress
from graphcut.errors import CheckError
from graphcut.inputs.branches import Branches
from graphcut.inputs.feeds import Feed, load_feeds
from graphcut.inputs.generate import Fixed, Generator
from graphcut.inputs.hunt import Findings, Hunt, ordinary_samples
from graphcut.inputs.reference import Sample, TrackedSession
from graphcut.inputs.screen import index_screen
from graphcut.inputs.sizes import Style, check_dims, clashes
from graphcut.ir.model import Model
from graphcut.ort.adapt import unseeded
from graphcut.ort.sessions import Runtime, Session, Values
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
    #: Whether it draws random numbers, so that a result depends on the runs before it.
    random: bool


class Samples:
    def __init__(
        self, model: Model, feeds: Feed | Sequence[Feed] | None, dims: Mapping[str, int], seed: int
    ) -> None:
        check_dims(model, dims)
        self.model, self._fixed, self._seed = model, Fixed(dims), seed
        self.given = [] if feeds is None else load_feeds(feeds, model.inputs, model.feedable)
        self.warnings = list(dict.fromkeys(w for v in self.given for w in clashes(model, v)))
        self._added: list[Sample] = []
        self._optimised: tuple[Path, Values, Values] | None = None

    @property
    def chosen_by_user(self) -> bool:
        return bool(self.given or self._fixed.dims)

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.model, self._fixed, self._seed)

    def keep_optimised(self, model: Model, feeds: Values, outputs: Values) -> None:
        """Take note of a run on the CPU with default optimisations, if it spares a check a session."""
        if (
            model.path
            and model.path == self.model.path
            and len(self.given) == 1
            and feeds is self.given[0]
            and not any(unseeded(model.proto))
        ):
            self._optimised = model.path, feeds, outputs

    def optimised_outputs(self, feeds: Values) -> Values:
        """Return what `keep_optimised` kept, if it is of this model and of these feeds."""
        path, fed, outputs = self._optimised or (None, None, {})
        return outputs if path == self.model.path and fed is feeds else {}

    def _copy(self, **changes: Any) -> Samples:
        other = copy.copy(self)
        vars(other).pop("generator", None)
        vars(other).update(changes)
        return other

    def for_part(self, model: Model) -> Samples:
        """Return the same samples for a model that has the same inputs, and fewer nodes."""
        return self._copy(model=model)

    def small(self) -> Samples:
        """Return generated samples, whatever sizes the user asked for."""
        return self._copy(given=[], warnings=[], _added=[], _fixed=replace(self._fixed, dims={}))

    def fixing(
        self, shapes: Mapping[str, Sequence[int]] | None = None, values: Values | None = None
    ) -> Samples:
        """Return samples in which some inputs always have these shapes, or these values.

        A dimension that such an input shares with another is fixed there too.
        """
        values = load_feeds(values or {}, [], self.model.feedable)[0]
        old = self._fixed
        fixed = Fixed(old.dims, {**old.shapes, **(shapes or {})}, {**old.values, **values})
        return self._copy(given=[given | values for given in self.given], _fixed=fixed)

    def including(self, samples: Sequence[Sample]) -> Samples:
        return self._copy(_added=[*self._added, *samples])

    def run(self, runtime: Runtime, names: Collection[str]) -> tuple[list[Values], list[Values]]:
        """Return a few inputs on which the model runs, unoptimised, and its values `names`."""
        if self.given:
            with _explained(), runtime.open(self.model, expose=names) as session:
                return self.given, run_all(session, self.given, names, "the reference")
        with (
            _explained(),
            TrackedSession(runtime, self.model, list(names)) as tracked,
            index_screen(runtime, self.model) as tracked.screen,
        ):
            found, _ = ordinary_samples(self.generator, tracked.run)
        return [each[0].feeds for each in found], [each[0].results for each in found]

    def style_that_runs(self, runtime: Runtime, sample: int) -> Style | None:
        """Return the first style of sizes that the model accepts, the user's sizes aside."""
        generator = self.small().generator if self._fixed.dims else self.generator
        with (
            suppress(RunError, CheckError),
            runtime.open_for_facts(self.model) as session,
        ):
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
        added = [replace(sample) for sample in self._added]
        hunt = None
        with _explained(), TrackedSession(runtime, self.model, [*outputs, *inner]) as session:
            if self.given:
                found = Findings()
                for number, feeds in enumerate(self.given):
                    progress.step("running the reference", number, len(self.given))
                    sample = Sample(f"feeds {number + 1}", feeds, "given")
                    sample.results, sample.branches = session.run(feeds)
                    found.count(sample.results, outputs)
                    found.samples.append(sample)
                found.samples += [sample for sample in added if found.accepts(sample, session)]
            else:
                generator = Generator(self.model, self._fixed, self._seed, candidates)
                hunt = Hunt(session, self.model, generator, outputs, most_gain)
                with index_screen(runtime, self.model) as session.screen:
                    hunt.run(added)
                found = hunt.found
            session.branches.seen.update(*(sample.branches for sample in found.samples))
            if random := any(unseeded(self.model.proto)):
                _replay(found, session)
        return Baseline(found, session.branches, hunt, random)


def _replay(found: Findings, session: TrackedSession) -> None:
    """Give every session the same runs in the same order, as each uses up random numbers."""
    leading = True
    for sample in found.samples:
        sample.optimise = leading = leading and sample.optimise
    if found.strayed:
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


def run_all(
    session: Session, feeds: Sequence[Values], names: Collection[str], what: str
) -> list[Values]:
    results = []
    for number, values in enumerate(feeds):
        progress.step(f"running {what}", number, len(feeds))
        results.append(session.run(values, list(names)))
    return results

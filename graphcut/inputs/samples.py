"""The inputs that a command runs a model on: the user's, or generated ones that it accepts."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from graphcut import progress
from graphcut.errors import CheckError
from graphcut.inputs.feeds import Feed, load_feeds
from graphcut.inputs.generate import SAMPLES, Generator, Style, check_dims
from graphcut.ir.model import Model
from graphcut.ort.adapt import unseeded
from graphcut.ort.sessions import Runtime, Session, Values
from graphcut.ort.worker import RunError


class TooLargeError(CheckError):
    """The reference ran out of memory."""


class Samples:
    def __init__(
        self, model: Model, feeds: Feed | Sequence[Feed] | None, dims: Mapping[str, int], seed: int
    ) -> None:
        check_dims(model, dims)
        self.model, self._dims, self._seed = model, dims, seed
        self.given = [] if feeds is None else load_feeds(feeds, model.inputs, model.feedable)

    @property
    def chosen_by_user(self) -> bool:
        return bool(self.given or self._dims)

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.model, self._dims, self._seed)

    def small(self) -> Samples:
        """Return generated samples, whatever sizes the user asked for."""
        return Samples(self.model, None, {}, self._seed)

    def run(
        self, runtime: Runtime, names: Collection[str], provider: str | None = None
    ) -> tuple[list[Values], list[Values]]:
        """Return inputs on which the model runs, unoptimised, and its values `names` for each."""
        try:
            with runtime.open(self.model, expose=names, provider=provider) as session:
                if self.given:
                    return self.given, run_all(session, self.given, names, "the reference")
                feeds, results, missed = self._search(session, list(names))
            if missed and any(unseeded(self.model.proto)):  # a failed run used up random numbers
                with runtime.open(self.model, expose=names, provider=provider) as session:
                    results = run_all(session, feeds, names, "the reference")
        except RunError as error:
            kind = TooLargeError if error.out_of_memory else CheckError
            raise kind(f"the reference does not run: {error}") from None
        return feeds, results

    def _search(
        self, session: Session, names: list[str]
    ) -> tuple[list[Values], list[Values], bool]:
        feeds, results = [], []
        errors: list[RunError] = []
        worked: Style | None = None
        for sample in range(SAMPLES):
            progress.step("running the reference", sample, SAMPLES)
            candidates = list(self.generator.candidates(sample))
            for style, sizes in sorted(candidates, key=lambda pair: pair[0] != worked):
                values = self.generator.values(sizes, sample)
                try:
                    results.append(session.run(values, names))
                except RunError as error:
                    if error.out_of_memory or error.crashed:
                        raise
                    errors.append(error)
                else:
                    feeds.append(values)
                    worked = style
                    break
        if not feeds:
            raise CheckError(
                f"the reference does not run on generated inputs: {errors[0]}\n"
                "pass real inputs with --feeds, or sizes with --dim"
            )
        return feeds, results, bool(errors)


def run_all(
    session: Session, feeds: Sequence[Values], names: Collection[str], what: str
) -> list[Values]:
    results = []
    for number, values in enumerate(feeds):
        progress.step(f"running {what}", number, len(feeds))
        results.append(session.run(values, list(names)))
    return results

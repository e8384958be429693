"""Runs of either side of a comparison, and the samples that they leave."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

import numpy as np

from graphcut.inputs.branches import Branches, track_branches
from graphcut.ir.arrays import Array
from graphcut.ir.contract import Stage
from graphcut.ir.model import Model
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime, Session, Values
from graphcut.ort.worker import RunError


@dataclass
class Sample:
    name: str
    feeds: Values
    #: `given` by the user, `ordinary`, a `trial` with odd sizes or settings, an `empty` one, or one
    #: with `extreme` values, `gain` times the ordinary ones.
    kind: Literal["given", "ordinary", "trial", "empty", "extreme"]
    gain: float = 1.0
    #: What the reference returns, unoptimised, and the branches that it takes.
    results: Values = field(default_factory=dict)
    branches: set[int] = field(default_factory=set)
    #: Whether to run it with default optimisations too.
    optimise: bool = True

    @property
    def usual(self) -> bool:
        return self.kind in ("given", "ordinary")


class Relation(Protocol):
    """How the values that a result must have follow from runs of the original."""

    def sources(self, names: Sequence[str]) -> list[str]:
        """Return the original's values that `names` follow from."""

    def results(self, run: Callable[[Values], Values], feeds: Values) -> Values:
        """Return the values for the result's `feeds`. `run` runs the original."""


@dataclass(frozen=True)
class Subject:
    """One side of a comparison."""

    #: Its graph and its signature decide what samples are made.
    model: Model
    #: What runs in its place, if anything, and how its values follow from those.
    stages: Sequence[Stage] = ()
    relation: Relation | None = None
    #: An element type, coarser than those of its outputs, that its values were rounded to.
    rounded_to: int = 0

    @property
    def running(self) -> Sequence[Stage]:
        return self.stages or [Stage(self.model)]


class TrackedSession:
    """Sessions that count branches, unless optimised, and that open again if a run spoils them."""

    def __init__(
        self,
        runtime: Runtime,
        subject: Subject,
        names: Sequence[str],
        provider: Provider | None = None,
        optimise: str = "off",
    ) -> None:
        self._runtime, self._provider, self._optimise = runtime, provider, optimise
        self._stages, self._relation = subject.running, subject.relation
        self._names = self._relation.sources(names) if self._relation else list(names)
        #: Raises for generated inputs that the provider would wrongly accept.
        self.screen: Callable[[Values], None] = lambda _: None
        first, tracks = self._stages[0].model, len(self._stages) == 1 and optimise == "off"
        self.branches = track_branches(first) if tracks else Branches(first)
        self._stack = ExitStack()
        self._sessions: list[Session] = []

    def __enter__(self) -> Self:
        try:
            _ = self.sessions
        except RunError:
            if not self.branches.outputs:
                raise
            # The model itself decides whether it loads, and words the error.
            self.branches = Branches(self._stages[0].model, self.branches.labels)
            _ = self.sessions
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._sessions = []
        self._stack.close()

    @property
    def sessions(self) -> list[Session]:
        if not self._sessions:
            with ExitStack() as stack:
                opened = [stack.enter_context(self._open(stage)) for stage in self._stages]
                self._sessions, self._stack = opened, stack.pop_all()
        return self._sessions

    def _open(self, stage: Stage) -> AbstractContextManager[Session]:
        alone, runtime = len(self._stages) == 1, self._runtime
        return runtime.open(
            self.branches.model if alone else stage.model,
            self._optimise,
            expose=[name for name in self._names if alone or name in stage.model.index.ids],
            provider=runtime.host if stage.on_host else self._provider,
        )

    def run(self, feeds: Values) -> tuple[Values, set[int]]:
        """Return the results, and the branches that ran."""
        self.screen(feeds)
        reached: set[int] = set()

        def in_turn(values: Values) -> Values:
            for session in self.sessions:
                wanted = [*self._names, *self.branches.outputs] if len(self._stages) == 1 else None
                values = values | session.run(values, wanted)
            reached.update(self.branches.take(values))
            return {name: values[name] for name in self._names}

        try:
            results = self._relation.results(in_turn, feeds) if self._relation else in_turn(feeds)
        except RunError as error:
            if error.crashed or not (self._provider or self._runtime.provider).survives_errors:
                self.close()
            raise
        return results, reached

    def attempt(self, feeds: Values) -> Values | None:
        """Return the results, or None if the inputs are rejected."""
        with suppress(RunError):
            return self.run(feeds)[0]
        return None


def leaves(value: Any) -> Iterator[Array]:
    """Yield the tensors in a value."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif value is not None:
        yield np.asarray(value)


def not_finite(value: Any) -> int:
    """Return how many elements of a value are NaN or infinite."""
    arrays = (array for array in leaves(value) if array.dtype.kind in "fc")
    return sum(array.size - int(np.count_nonzero(np.isfinite(array))) for array in arrays)


def float_feeds(feeds: Values, among: Collection[str]) -> list[str]:
    """Return the inputs `among` those that are tensors of floats."""
    arrays = ((name, feeds[name]) for name in among if name in feeds)
    return [n for n, array in arrays if isinstance(array, np.ndarray) and array.dtype.kind == "f"]

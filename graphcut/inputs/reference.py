"""Runs of the reference, and the samples that they leave."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from graphcut.inputs.branches import Branches, track_branches
from graphcut.inputs.flow import Array
from graphcut.ir.model import Model
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime, Session, Values
from graphcut.ort.worker import RunError


@dataclass
class Sample:
    name: str
    feeds: Values
    #: `given` by the user, `ordinary`, a `trial` with odd sizes or settings, or one with `extreme`
    #: values, `gain` times the ordinary ones.
    kind: Literal["given", "ordinary", "trial", "extreme"]
    gain: float = 1.0
    #: What the reference returns, unoptimised, and the branches that it takes.
    results: Values = field(default_factory=dict)
    branches: set[int] = field(default_factory=set)
    #: Whether to run it with default optimisations too.
    optimise: bool = True

    @property
    def usual(self) -> bool:
        return self.kind in ("given", "ordinary")


class TrackedSession:
    """An unoptimised session that counts branches, and that is opened again if a run spoils it."""

    def __init__(
        self,
        runtime: Runtime,
        model: Model,
        names: Sequence[str],
        provider: Provider | None = None,
    ) -> None:
        self._runtime, self._model, self._names = runtime, model, list(names)
        self._provider = provider
        #: Raises for generated inputs that the provider would wrongly accept.
        self.screen: Callable[[Values], None] = lambda _: None
        self.branches = track_branches(model)
        self._stack = ExitStack()
        self._session: Session | None = None

    def __enter__(self) -> Self:
        try:
            _ = self.session
        except RunError:
            if not self.branches.outputs:
                raise
            # The model itself decides whether it loads, and words the error.
            self.branches = Branches(self._model, self.branches.labels)
            _ = self.session
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._session = None
        self._stack.close()

    @property
    def session(self) -> Session:
        if self._session is None:
            self._session = self._stack.enter_context(
                self._runtime.open(self.branches.model, expose=self._names, provider=self._provider)
            )
        return self._session

    def run(self, feeds: Values) -> tuple[Values, set[int]]:
        """Return the results, and the branches that ran."""
        self.screen(feeds)
        try:
            results = self.session.run(feeds, [*self._names, *self.branches.outputs])
        except RunError as error:
            if error.crashed or not (self._provider or self._runtime.provider).survives_errors:
                self.close()
            raise
        return results, self.branches.take(results)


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

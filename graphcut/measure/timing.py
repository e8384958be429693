"""Confirming by the clock what an estimate chose: a rewrite's time, and its cost at other sizes."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from graphcut import progress
from graphcut.inputs.sizes import dims_of
from graphcut.ir.model import Model
from graphcut.measure.probe import Probe
from graphcut.measure.process import RUNS, Process, ProcessCost, Timing
from graphcut.ort.sessions import Values
from graphcut.ort.worker import RunError

#: Two models take at least this many turns, and go on for this many seconds while one seems slow.
_FEWEST_ROUNDS, _SECONDS = 3, 3.0
#: A turn lasts this many seconds, as the other model's threads spin for a while after its last run.
_TURN = 0.2
#: A run that takes longer than this many seconds is not repeated without need.
_LONG_RUN = 0.5


class Comparison(NamedTuple):
    """The quickest runs of an original and of its rewrite."""

    before: Timing
    after: Timing

    @property
    def ratio(self) -> float:
        return self.after.seconds / self.before.seconds if self.before.seconds else 1.0

    @property
    def disturbed(self) -> bool:
        return self.before.disturbed or self.after.disturbed

    @property
    def is_long(self) -> bool:
        return self.before.seconds > _LONG_RUN


def in_turn(
    probe: Probe, before: Model, after: Model, known: Comparison, limit: float
) -> Comparison:
    """Time two models again, in turn, until the second shows that it is within `limit`."""
    progress.step("measuring time")
    with suppress(RunError), Process(probe, before) as old, Process(probe, after) as new:
        old.load(probe.feeds)
        new.load(probe.feeds)
        start = time.perf_counter()
        for done in itertools.count(1):
            known = Comparison(min(known.before, _turn(old)), min(known.after, _turn(new)))
            if known.ratio <= limit and done > 1:
                break
            if done >= _FEWEST_ROUNDS and time.perf_counter() - start > _SECONDS:
                break
    return known


def _turn(process: Process) -> Timing:
    end = time.perf_counter() + _TURN
    quickest = process.time()
    while time.perf_counter() < end:
        quickest = min(quickest, process.time())
    return quickest


@dataclass(frozen=True)
class OtherSize:
    """A rewrite at a size that it was not planned for. None is a figure that was not measured."""

    #: `small` or `odd`.
    kind: str
    dims: dict[str, int]
    #: How many runs the memory is for.
    runs: int
    private_before: int | None
    private_after: int | None
    seconds_before: float | None
    seconds_after: float
    machine_busy: bool


def at_other_sizes(
    probe: Probe, before: Model | None, after: Model, planned_seconds: float
) -> list[OtherSize]:
    """Measure a small and an odd size. Without `before`, the original is too large to load."""
    if not (options := probe.inputs.other_sizes()):
        return []
    progress.step("measuring other sizes")
    runs = {"small": RUNS, "odd": RUNS if planned_seconds < _LONG_RUN else 1}
    old = (
        {k: (feeds, cost) for k, feeds, cost in _costs(probe, before, options, runs)}
        if before
        else {}
    )
    if before:
        options = {kind: [feeds] for kind, (feeds, _) in old.items()}
    found = []
    for kind, feeds, new in _costs(probe, after, options, runs):
        cost = old[kind][1] if before else None
        found.append(
            OtherSize(
                kind,
                dims_of(after, feeds),
                runs[kind],
                cost.memory.private_bytes if cost and cost.memory else None,
                new.memory.private_bytes if new.memory else None,
                cost.time.seconds if cost else None,
                new.time.seconds,
                new.time.disturbed or bool(cost and cost.time.disturbed),
            )
        )
    return found


def _costs(
    probe: Probe, model: Model, options: Mapping[str, Iterable[Values]], runs: Mapping[str, int]
) -> Iterator[tuple[str, Values, ProcessCost]]:
    """Yield the first inputs of each kind that run. The small ones come first, in one process."""
    with suppress(RunError), Process(probe, model) as process:
        loaded = False
        for kind, candidates in options.items():
            for feeds in candidates:
                if not loaded:
                    process.load(feeds)
                    loaded = True
                with suppress(RunError):
                    yield kind, feeds, process.cost(feeds, runs[kind])
                    break

"""Choosing regions and slice counts: a shortest path over the places where an order can be cut."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

#: Neighbouring points of a front differ in peak by at least this factor.
_FRONT_STEP = 1.02


class Option(NamedTuple):
    """One way to run a loop."""

    peak: int
    added_time: float
    trips: int
    #: The most units in one of them.
    core: int = 1
    #: The peak in a branch of an If, which holds its inputs until it ends.
    peak_in_branch: int = 0
    #: The nodes that unrolling writes.
    unrolled_nodes: int = 0
    #: If not 0, the peak holds only if the body is sliced again, down to so many bytes.
    body_limit: int = 0


@dataclass(frozen=True)
class Span(Generic[T]):
    """One way to get from the place `start` to the later place `end`."""

    start: int
    end: int
    #: The peak outside its loops.
    floor: int
    #: The options of each loop, the quickest first.
    loops: Sequence[Sequence[Option]] = ()
    #: Added to its time when paths are compared, but not reported.
    penalty: float = 0
    region: T | None = None
    #: Whether its region crosses from one numbered layer to the next.
    crosses: bool = False


@dataclass(frozen=True)
class Cover(Generic[T]):
    peak: int
    added_time: float
    #: The spans that have loops, with the option chosen for each loop.
    chosen: Sequence[tuple[Span[T], Sequence[Option]]]


def cheapest(spans: Sequence[Span[T]], limit: float) -> Cover[T] | None:
    """Return the quickest path from the first place to the last whose peak is within `limit`.

    `spans` are sorted by their start.
    """
    cost = {spans[0].start: 0.0}
    came: dict[int, tuple[Span[T], list[Option]]] = {}
    for span in spans:
        if span.floor > limit or span.start not in cost:
            continue
        total, options = cost[span.start] + span.penalty, []
        for loop in span.loops:
            if (option := next((o for o in loop if o.peak <= limit), None)) is None:
                break
            total += option.added_time
            options.append(option)
        else:
            if total < cost.get(span.end, total + 1):
                cost[span.end], came[span.end] = total, (span, options)
    place, path = max(span.end for span in spans), []
    if place not in came:
        return None
    while place in came:
        path.append(came[place])
        place = came[place][0].start
    taken = [option for _, options in path for option in options]
    return Cover(
        max(*(span.floor for span, _ in path), *(option.peak for option in taken), 0),
        sum(option.added_time for option in taken),
        [step for step in reversed(path) if step[1]],
    )


def front(spans: Sequence[Span[T]]) -> Iterator[Cover[T]]:
    """Yield the quickest covers for ever lower peaks, down to the lowest."""
    cover = cheapest(spans, float("inf"))
    while cover:
        yield cover
        peak = cover.peak
        cover = cheapest(spans, (peak - 1) / _FRONT_STEP) or _lowest(spans, peak)


def _lowest(spans: Sequence[Span[T]], below: int) -> Cover[T] | None:
    """Return the cover with the least peak, if that is under `below` (a bottleneck path)."""
    least = {spans[0].start: 0}
    for span in spans:
        if span.start in least:
            loops = (min(option.peak for option in loop) for loop in span.loops)
            peak = max(least[span.start], span.floor, *loops)
            least[span.end] = min(peak, least.get(span.end, peak))
    lowest = least[max(least)]
    return cheapest(spans, lowest) if lowest < below else None

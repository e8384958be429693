"""Where to cut a chain so that the largest part is smallest, by dynamic programming."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphcut.plan.dag import Dag
from graphcut.plan.linearize import CUT_WIDTHS, handed_on, linearize, thin
from graphcut.plan.liveness import Problem, last_users, simulate

#: Narrow cuts are kept unless wider ones make the largest part this many times smaller.
_SLACK = 1.05
#: The places considered: this many, or this many for each part if that is more.
_PLACES, _PLACES_A_PART = 300, 6

#: A node without weights counts as this share of the mean, so that it gets places to cut too.
_WEIGHTLESS = 0.25
#: Added to each profiled time, so that no node is free and the running total always grows.
_LEAST_SECONDS = 1e-9

#: Parts are uneven if the smallest is below this share of the largest.
_UNEVEN = 0.5
#: A part below this share of the largest is as good as empty. To avoid one, the largest may grow
#: by as much.
_NEGLIGIBLE = 0.01
#: At most this many parts are settled before the rest: each takes one more solve.
_MOST_SETTLED = 8

#: For each place, the places at which a part that starts there may end, and its load.
Options = dict[int, list[tuple[int, float]]]


@dataclass(frozen=True)
class Chain:
    """The nodes that are not copied, in an order."""

    dag: Dag
    order: Sequence[int]
    problem: Problem
    #: The bytes of every value, inputs included.
    size: Sequence[int]
    #: The weights that each node needs, with their bytes, through the copies that it reads.
    weights: Sequence[Mapping[int, int]]
    #: The values that need not be handed on, as they are weights or copies.
    fixed: frozenset[int]
    #: The seconds that each node takes, if those are to be balanced and not memory.
    seconds: Sequence[float] | None = None


class Balancer:
    def __init__(self, chain: Chain, side: set[int]) -> None:
        self._chain, self._side = chain, side
        self._crossing = handed_on(chain.dag, chain.order, chain.size)
        self._last_user = last_users(chain.problem, chain.order)
        own = [sum(chain.weights[node].values()) for node in chain.order]
        floor = sum(own) / len(own) * _WEIGHTLESS + 1
        loads = (
            [chain.seconds[node] + _LEAST_SECONDS for node in chain.order]
            if chain.seconds
            else [w + floor for w in own]
        )
        self._so_far = [0.0, *itertools.accumulate(loads)]

    def memory(self, start: int) -> Iterator[int]:
        """Yield weights, inputs and peak of the parts from `start`, one node longer each time."""
        chain, problem = self._chain, self._chain.problem
        counted: set[int] = set()
        freed_by: dict[int, int] = {}  # only of the part's own buffers: its inputs are held
        nodes = range(start, len(chain.order))
        steps = simulate(problem, map(chain.order.__getitem__, nodes), freed_by)
        held = peak = 0
        for node in map(chain.order.__getitem__, nodes):
            for value, size in chain.weights[node].items():
                held += 0 if value in counted else size
                counted.add(value)
            for value in chain.dag.reads[node]:
                if value not in counted and value not in chain.fixed:
                    held += chain.size[value]
                    counted.add(value)
            counted.update(chain.dag.writes[node])
            for buffer in problem.makes[node]:
                freed_by[buffer] = self._last_user.get(buffer, -1)
            peak = max(peak, next(steps)[0])
            yield held + peak

    def _load(self, start: int, end: int, memory: int) -> float:
        return self._so_far[end] - self._so_far[start] if self._chain.seconds else memory

    def load(self, start: int, end: int) -> int:
        """Return the weights, inputs and peak of one part."""
        return next(itertools.islice(self.memory(start), end - start - 1, None))

    def _fitting(self, start: int, budget: float, extra: Sequence[float]) -> Iterator[int]:
        """Yield the memory of the parts from `start` that fit. A single node always counts."""
        for place, memory in enumerate(self.memory(start), start):
            budget -= extra[place] if extra else 0
            if memory > budget and place > start:
                return
            yield memory

    def _options(
        self, places: list[int], budget: float, most: float, extra: Sequence[float] = ()
    ) -> Options:
        ends = set(places)
        options: Options = {place: [] for place in places}
        for start in places:
            for end, memory in enumerate(self._fitting(start, budget, extra), start + 1):
                if (load := self._load(start, end, memory)) > most:
                    break
                if end in ends:
                    options[start].append((end, load))
        return options

    def _levels(self, parts: int) -> list[list[int]]:
        """Return sets of places to cut at, from the narrowest cuts only to anywhere."""
        chain, most = self._chain, max(_PLACES, _PLACES_A_PART * parts)
        widths = (*CUT_WIDTHS, chain.dag.values)
        found = (linearize(chain.dag, chain.order, self._side, width) for width in widths)
        thinned = (thin(places, self._so_far, self._crossing, most) for places in found)
        return [list(places) for places in dict.fromkeys(map(tuple, thinned))]

    def by_count(self, parts: int) -> list[int]:
        """Return the places, 0 and the end among them, that make exactly `parts` parts."""
        size = len(self._chain.order)
        levels = [places for places in self._levels(parts) if len(places) > parts]
        found = [
            self._evened(self._options(places, math.inf, self._even(places, parts)), parts)
            for places in levels or [list(range(size + 1))]
        ]
        least = min(max(loads) for loads, _ in found)
        found = [(loads, cuts) for loads, cuts in found if max(loads) <= least * _SLACK]
        fullest = max(min(loads) for loads, _ in found)
        return next(cuts for loads, cuts in found if min(loads) >= fullest * _UNEVEN)

    def _evened(self, options: Options, parts: int) -> tuple[list[float], list[int]]:
        """Return the loads and cuts of the best parts.

        One large node may set the largest load, and leave any cuts of the rest as good as
        another. So while the parts are uneven, the largest is settled and the rest solved again.
        """
        load = {(start, end): each for start, ends in options.items() for end, each in ends}
        # A large node is smallest alone, which can leave the few nodes beside it a part of their own.
        largest = max(map(load.__getitem__, itertools.pairwise(self._best(options, parts))))
        least, most = largest * _NEGLIGIBLE, largest * (1 + _NEGLIGIBLE)
        solid = {
            start: [(end, each) for end, each in ends if least <= each <= most]
            for start, ends in options.items()
        }
        options = solid if self._best(solid, parts) else options
        settled: set[tuple[int, int]] = set()
        while True:
            cuts = self._best(options, parts)
            rest = {part: load[part] for part in itertools.pairwise(cuts) if part not in settled}
            if min(rest.values()) >= max(rest.values()) * _UNEVEN or len(settled) == _MOST_SETTLED:
                return [load[part] for part in itertools.pairwise(cuts)], cuts
            first, last = max(rest, key=rest.__getitem__)
            settled.add((first, last))
            options = {
                start: [(end, each) for end, each in ends if end <= first or start >= last]
                for start, ends in options.items()
            } | {first: [(last, 0.0)]}

    def _even(self, places: list[int], parts: int) -> float:
        """Return the largest load of one fair way to cut, which the best cannot exceed."""
        loads = [self._so_far[place] for place in places]
        picks = [0]
        for part in range(1, parts):
            fair = bisect.bisect_left(loads, loads[-1] * part / parts)
            picks.append(min(max(fair, picks[-1] + 1), len(places) - 1 - parts + part))
        cuts = [*(places[pick] for pick in picks), places[-1]]
        return max(self._load(a, b, self.load(a, b)) for a, b in itertools.pairwise(cuts))

    def by_budget(self, budget: int, extra: Sequence[float] = ()) -> list[int]:
        """Return the places that make the fewest parts within `budget`.

        `extra` gives the bytes that the node at each place adds to a part, beyond the estimate.
        """
        size, greedy = len(self._chain.order), [0]
        while greedy[-1] < size:
            greedy.append(greedy[-1] + sum(1 for _ in self._fitting(greedy[-1], budget, extra)))
        levels = self._levels(len(greedy))
        levels.append(sorted({*levels[-1], *greedy}))
        tried = [self._options(places, budget, math.inf, extra) for places in levels]
        counts = [_fewest(options)[0] for options in tried]
        return self._best(tried[counts.index(min(counts))], int(min(counts)))

    def _best(self, options: Options, parts: int) -> list[int]:
        """Return the cheapest cuts into `parts` parts that make the largest load smallest, if any."""
        fewest, end = _fewest(options), max(options)
        layers: list[dict[int, float]] = [{0: 0.0}]
        for left in reversed(range(parts)):
            layer: dict[int, float] = {}
            for start, largest in layers[-1].items():
                for stop, load in options[start]:
                    if fewest[stop] <= left and max(largest, load) < layer.get(stop, math.inf):
                        layer[stop] = max(largest, load)
            layers.append(layer)
        if (limit := layers[-1].get(end)) is None:
            return []
        paths: list[dict[int, tuple[int, int]]] = [{0: (0, 0)}]  # place -> (bytes, place before)
        for layer in layers[1:]:
            step: dict[int, tuple[int, int]] = {}
            for start, (sent, _) in paths[-1].items():
                for stop, load in options[start]:
                    if load <= limit and stop in layer:
                        way = sent + self._crossing[stop], start
                        step[stop] = min(step.get(stop, way), way)
            paths.append(step)
        cuts = [end]
        for step in reversed(paths[1:]):
            cuts.append(step[cuts[-1]][1])
        return cuts[::-1]


def _fewest(options: Options) -> dict[int, float]:
    """Return the fewest parts from each place to the end."""
    fewest: dict[int, float] = {}
    for place in reversed(options):
        fewest[place] = min(
            (fewest[end] + 1 for end, _ in options[place]), default=math.inf if fewest else 0
        )
    return fewest

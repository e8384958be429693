"""Where to cut a chain so that the largest part is smallest, by dynamic programming."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphcut.plan.dag import Dag
from graphcut.plan.linearize import handed_on, linearize, thin
from graphcut.plan.liveness import Problem

#: Narrow cuts are kept unless wider ones make the largest part this many times smaller.
_SLACK = 1.05
#: The places considered: this many, or this many for each part if that is more.
_PLACES, _PLACES_A_PART = 300, 6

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
        self._place = {node: place for place, node in enumerate(chain.order)}
        self._crossing = handed_on(chain.dag, chain.order, chain.size)
        self._last_use = [
            max((self._place.get(u, -1) for u in users), default=-1)
            for users in chain.problem.users
        ]
        own = [sum(chain.weights[node].values()) for node in chain.order]
        floor = sum(own) / len(own) / 4 + 1  # so that stretches without weights get places too
        loads = (
            [chain.seconds[node] + 1e-9 for node in chain.order]
            if chain.seconds
            else [w + floor for w in own]
        )
        self._so_far = [0.0, *itertools.accumulate(loads)]

    def memory(self, start: int) -> Iterator[int]:
        """Yield weights, inputs and peak of the parts from `start`, one node longer each time."""
        chain, problem = self._chain, self._chain.problem
        counted: set[int] = set()
        made: set[int] = set()
        held = live = peak = 0
        for place in range(start, len(chain.order)):
            node = chain.order[place]
            for value, size in chain.weights[node].items():
                held += 0 if value in counted else size
                counted.add(value)
            for value in chain.dag.reads[node]:
                if value not in counted and value not in chain.fixed:
                    held += chain.size[value]
                    counted.add(value)
            counted.update(chain.dag.writes[node])
            made.update(problem.makes[node])
            during = live = live + sum(problem.size[buffer] for buffer in problem.makes[node])
            for buffer in problem.uses[node]:
                if buffer in made and self._last_use[buffer] == place:
                    live -= problem.size[buffer]
                    during -= problem.size[buffer] * (buffer == problem.in_place[node])
            peak = max(peak, during)
            yield held + peak

    def _load(self, start: int, end: int, memory: int) -> float:
        return self._so_far[end] - self._so_far[start] if self._chain.seconds else memory

    def _options(self, places: list[int], budget: float, most: float) -> Options:
        ends = set(places)
        options: Options = {place: [] for place in places}
        for start in places:
            for end, memory in enumerate(self.memory(start), start + 1):
                load = self._load(start, end, memory)
                if memory > budget or load > most:
                    break
                if end in ends:
                    options[start].append((end, load))
        return options

    def _levels(self, parts: int) -> list[list[int]]:
        """Return sets of places to cut at, from waists only to anywhere."""
        chain, most = self._chain, max(_PLACES, _PLACES_A_PART * parts)
        widths = (1, 2, 4, chain.dag.values)
        found = (linearize(chain.dag, chain.order, self._side, width) for width in widths)
        thinned = (thin(places, self._so_far, self._crossing, most) for places in found)
        return [list(places) for places in dict.fromkeys(map(tuple, thinned))]

    def by_count(self, parts: int) -> list[int]:
        """Return the places, 0 and the end among them, that make exactly `parts` parts."""
        found = []
        for places in self._levels(parts):
            if len(places) > parts:
                found.append(
                    self._best(self._options(places, math.inf, self._even(places, parts)), parts)
                )
        if not found:
            places = list(range(len(self._chain.order) + 1))
            found.append(
                self._best(self._options(places, math.inf, self._even(places, parts)), parts)
            )
        least = min(largest for largest, _ in found)
        return next(cuts for largest, cuts in found if largest <= least * _SLACK)

    def _even(self, places: list[int], parts: int) -> float:
        """Return the largest load of one fair way to cut, which the best cannot exceed."""
        loads = [self._so_far[place] for place in places]
        picks = [0]
        for part in range(1, parts):
            fair = bisect.bisect_left(loads, loads[-1] * part / parts)
            picks.append(min(max(fair, picks[-1] + 1), len(places) - 1 - parts + part))
        cuts = [*(places[pick] for pick in picks), places[-1]]
        return max(
            self._load(
                start, end, next(itertools.islice(self.memory(start), end - start - 1, None))
            )
            for start, end in itertools.pairwise(cuts)
        )

    def by_budget(self, budget: int) -> list[int] | None:
        """Return the places that make the fewest parts within `budget`, if there are any."""
        size, greedy = len(self._chain.order), [0]
        while greedy[-1] < size:
            fitting = itertools.takewhile(lambda memory: memory <= budget, self.memory(greedy[-1]))
            if not (length := sum(1 for _ in fitting)):
                return None
            greedy.append(greedy[-1] + length)
        levels = self._levels(len(greedy))
        levels.append(sorted({*levels[-1], *greedy}))
        tried = [self._options(places, budget, math.inf) for places in levels]
        counts = [_fewest(options)[0] for options in tried]
        return self._best(tried[counts.index(min(counts))], int(min(counts)))[1]

    def _best(self, options: Options, parts: int) -> tuple[float, list[int]]:
        """Return the smallest largest load of `parts` parts, and the cheapest cuts that reach it."""
        fewest, end = _fewest(options), max(options)
        layers: list[dict[int, float]] = [{0: 0.0}]
        for left in reversed(range(parts)):
            layer: dict[int, float] = {}
            for start, largest in layers[-1].items():
                for stop, load in options[start]:
                    if fewest[stop] <= left and max(largest, load) < layer.get(stop, math.inf):
                        layer[stop] = max(largest, load)
            layers.append(layer)
        limit = layers[-1][end]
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
        return limit, cuts[::-1]


def _fewest(options: Options) -> dict[int, float]:
    """Return the fewest parts from each place to the end."""
    fewest: dict[int, float] = {}
    for place in reversed(options):
        fewest[place] = min(
            (fewest[end] + 1 for end, _ in options[place]), default=math.inf if fewest else 0
        )
    return fewest

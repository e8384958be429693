"""The order in which onnxruntime runs a graph, and how to make it run another.

It takes the unread nodes from last to first, and before each its producers, also from last to
first. Pins are unread nodes at the end of the file; fused nodes are numbered after even those.
"""

from __future__ import annotations

import bisect
import functools
import random
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphcut.plan.dag import Dag, invert, post_order, ranks, reach, stable_order
from graphcut.plan.liveness import Problem, timeline_with_reuse

#: Peaks this close are as good as equal.
_CLOSE = 1.005
#: Nodes simulated at an effort of 1, in moving pins and in dropping them.
_WORK = 600_000
#: The fewest simulations on a huge graph, and the most moves on a small one.
_FEWEST_TRIES, _MOST_MOVES = 8, 600
#: How far from the peak a pin is moved: mostly near, and sometimes across a whole cell.
_MOVE_SPANS = (3, 8, 24)
#: A move may be taken that makes the score this much worse, to leave a local minimum.
_UPHILL = 0.3
#: The allowance is drawn as a uniform number to this power, so that it is seldom large.
_SELDOM = 4
#: The score sums each step's excess to this power, so that the highest steps dominate.
_POWER = 4


class DepthFirstOrder:
    """onnxruntime's default order, for one numbering of the nodes."""

    def __init__(self, dag: Dag, number: Sequence[int] | None = None) -> None:
        """Numbers from `len(dag)` up are those of nodes that an optimisation made."""
        key = (number or range(len(dag))).__getitem__
        self._visit = [sorted(set(sources), key=key, reverse=True) for sources in dag.sources]
        self._leaves = sorted(dag.leaves(), key=key, reverse=True)
        self._made = [leaf for leaf in self._leaves if key(leaf) >= len(dag)]

    def order(self, pins: Sequence[int] = ()) -> list[int]:
        pinned = set(pins) if self._made else ()
        first = [leaf for leaf in self._made if leaf not in pinned]
        return post_order([*first, *pins, *self._leaves], self._visit)

    def pins_for(self, order: Sequence[int]) -> list[int]:
        """Return the nodes that need a pin for exactly `order` to be run."""
        rank = ranks(order)
        trees: list[tuple[int, int]] = []  # (root, first position) of runs that need no pin inside
        for place, node in enumerate(order):
            start, sources = place, self._visit[node]
            while trees and trees[-1][0] in sources:
                # Visited in the right turn, this tree too follows from a pin on `node`.
                root, first = trees[-1]
                if next(source for source in sources if rank[source] >= first) != root:
                    break
                trees.pop()
                start = first
            trees.append((node, start))
        return [root for root, _ in trees]


def file_order(dag: Dag, wanted: Sequence[int]) -> list[int]:
    """Return a valid order for the file under which onnxruntime comes closest to `wanted`."""
    return stable_order(invert(dag.preds, len(dag)), wanted)[::-1]


@dataclass(frozen=True)
class PinProblem:
    """A fused graph, and the nodes that a pin can be put on."""

    dag: Dag
    problem: Problem
    #: The values of one pool pass their buffers on.
    pools: Mapping[int, Hashable]
    #: The nodes that an optimisation made, and numbered.
    made: Collection[int]
    pinnable: Collection[int]
    #: Unread buffers by their node. They are held to the end, unless a pin reads them.
    unread: Mapping[int, int]

    def steps(self, order: Sequence[int], pins: Collection[int]) -> list[int]:
        held = [self.unread[node] for node in self.unread.keys() - pins] if self.unread else []
        return timeline_with_reuse(self.problem, order, self.pools, held)

    def traversals(self, wanted: Sequence[int]) -> list[DepthFirstOrder]:
        """Return the ways that the file for `wanted` may run: how `made` is numbered is unknown."""
        size = len(self.dag)
        number, rank = ranks(file_order(self.dag, wanted)), ranks(wanted)
        return [
            DepthFirstOrder(
                self.dag,
                [2 * size + sign * rank[n] if n in self.made else number[n] for n in range(size)],
            )
            for sign in ((1, -1) if self.made else (1,))
        ]

    def branch_points(self) -> set[int]:
        """Return the nodes worth a pin: along a path with no branch, the order is fixed."""
        dag = self.dag
        return {
            node
            for node in self.pinnable
            if len(succs := set(dag.succs[node])) != 1
            or len(set(dag.preds[min(succs)])) > 1
            or min(succs) not in self.pinnable
        }


@dataclass(frozen=True)
class Steering:
    order: list[int]
    #: Lists of pins to try in turn: the fewest found that hold the peak, those that hold the very
    #: order, and all that are of any use.
    pins: list[tuple[int, ...]]
    peak: int


def steer(pinning: PinProblem, wanted: Sequence[int], floor: int, effort: float) -> Steering:
    """Return an order near `wanted` that pins can hold; no peak below `floor` is looked for."""
    tries = max(int(_WORK * effort) // len(pinning.dag), _FEWEST_TRIES)
    ends = pinning.branch_points()
    order = _improve(pinning, ends, wanted, floor, min(tries, int(_MOST_MOVES * effort)))
    traversals = pinning.traversals(order)

    @functools.lru_cache(2 * len(traversals))  # dropping a pin often leaves the order as it was
    def peak_of(order: tuple[int, ...], released: frozenset[int]) -> int:
        return max(pinning.steps(order, released))

    def peaks(pins: Sequence[int]) -> Iterator[int]:
        released = frozenset(pinning.unread).intersection(pins)
        return (peak_of(tuple(traversal.order(pins)), released) for traversal in traversals)

    def holds(pins: Sequence[int]) -> bool:
        return all(reached <= peak * _CLOSE for reached in peaks(pins))

    needed = {node for traversal in traversals for node in traversal.pins_for(order)}
    useful = ends | needed.intersection(pinning.pinnable)  # the order may interrupt a path
    pins = many = [node for node in order if node in useful]
    peak = max(peaks(many))
    for subset in ((), set(pinning.dag.leaves()), needed):
        if holds(fewer := [node for node in many if node in subset]):
            pins = fewer
            break
    # Drop runs of pins, long runs first, for as long as the peak holds.
    length = len(pins)
    while length and tries > 0:
        end = len(pins)
        while end > 0 and tries > 0:
            start, tries = max(end - length, 0), tries - 1
            if holds(rest := pins[:start] + pins[end:]):
                pins = rest
            end = start
        length //= 2
    exact = [node for node in many if node in needed]
    return Steering(order, list(dict.fromkeys(map(tuple, (pins, exact, many)))), peak)


def _improve(
    pinning: PinProblem, ends: set[int], wanted: Sequence[int], floor: int, tries: int
) -> list[int]:
    """Local search: move pins near the peak, to undo what buffer reuse and missing pins add."""
    dag, traversal, rng = pinning.dag, pinning.traversals(wanted)[0], random.Random(0)

    def judge(pins: list[int]) -> tuple[tuple[int, int], list[int], list[int]]:
        order = (
            stable_order(dag.preds, traversal.order(pins)) if dag.control else traversal.order(pins)
        )
        steps = pinning.steps(order, ends)
        # A model often reaches its peak once in each layer, and each has to come down.
        return (
            (max(steps), sum((step - floor) ** _POWER for step in steps if step > floor)),
            order,
            steps,
        )

    score, order, steps = best = judge([node for node in wanted if node in pinning.pinnable])
    for _ in range(tries if len(ends) > 1 else 0):
        if best[0][0] <= floor * _CLOSE:
            break
        places = [at for at, node in enumerate(order) if node in ends]
        pins = [order[at] for at in places]
        hot = rng.choice([at for at, step in enumerate(steps) if step == score[0]])
        centre, span = bisect.bisect(places, hot), rng.choice(_MOVE_SPANS)
        near = (centre + rng.randint(-span, span) for _ in range(2))
        low, high = sorted(min(max(place, 0), len(pins) - 1) for place in near)
        if rng.random() < 0.5:
            pins.insert(low, pins.pop(high))
        else:  # to run a node later, what needs it must go along
            between = set(order[places[low] : places[high] + 1])
            late = reach([pins[low]], dag.succs, between.__contains__)
            pins[low : high + 1] = sorted(pins[low : high + 1], key=late.__contains__)
        trial = judge(pins)
        if trial[0][1] <= score[1] * (1 + _UPHILL * rng.random() ** _SELDOM):
            score, order, steps = trial
            best = min(best, trial)
    return best[1]

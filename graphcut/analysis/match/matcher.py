"""Pairing the nodes of two graphs by structure and weights. Names only break ties.

Pairs grow outwards from the inputs, the outputs and *anchors*, which are nodes with a weight that
each graph has once. The surest rule that still applies always goes first. A matching is a proposal:
`diff` then compares every pair in full, and `bisect` tests it on values.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

from graphcut.analysis.match.dead import pair_dead_nodes
from graphcut.analysis.match.graph import NONE, FlatGraph
from graphcut.analysis.match.matching import Key, Matching, Pair
from graphcut.analysis.match.weights import likeness, size_of

#: How many unpaired nodes are searched for the other end of a gap: a decomposed op and its readers.
_GAP_NODES = 48


def match(
    ours: FlatGraph, theirs: FlatGraph, known: Sequence[Pair], outputs: Sequence[Pair]
) -> Matching:
    """Pair two graphs. `known` are values that correspond, the inputs among them."""
    # A walk back from the outputs finds the isomorphism if there is one, even if all weights differ.
    walked = _Matcher(Matching(ours, theirs, known, outputs)).run(from_outputs=True)
    if (cost := walked.cost()) <= 1:
        return walked
    anchored = _Matcher(Matching(ours, theirs, known, outputs)).run(from_outputs=False)
    return walked if cost <= anchored.cost() else anchored


class _Matcher:
    def __init__(self, matching: Matching) -> None:
        self._found, self._graphs = matching, matching.graphs

    def run(self, from_outputs: bool) -> Matching:
        found = self._found
        same_producer = found.operands, partial(found.pair_producers, self._op)
        if from_outputs:
            self._grow([same_producer])
            pair_dead_nodes(found)
        if found.is_exhausted:
            return found
        self._anchor()
        self._grow(
            [
                (found.linked, partial(self._readers, self._label_and_reads)),
                (found.linked, partial(self._readers, self._op_and_reads)),
                same_producer,
                (found.paired, self._sources),
                (found.linked, partial(self._readers, self._op_and_reads, in_order=True)),
                (found.linked, partial(self._bridge, self._op_and_size, True)),
                (found.operands, partial(self._bridge, self._op_and_size, False)),
                (found.operands, partial(found.pair_producers, self._reads_in_order)),
                (found.operands, self._link_across_gap),
                (found.linked, partial(self._bridge, self._op_and_arity, True)),
                (found.operands, partial(self._bridge, self._op_and_arity, False)),
            ]
        )
        # What is left hangs on nothing that is paired, as dead nodes may.
        self._pair_among(found.unpaired(0), found.unpaired(1), self._content, in_order=True)
        self._grow([(found.operands, partial(found.pair_producers, self._reads_in_order))])
        return found

    def _grow(self, rules: Sequence[tuple[list[Pair], Callable[[int, int], None]]]) -> None:
        """Apply each rule to each pair in its list, and go back to earlier rules when theirs grow."""
        found = self._found
        done, level = [0] * len(rules), 0
        while level < len(rules) and not found.is_exhausted:
            pairs, rule = rules[level]
            if done[level] == len(pairs):
                level += 1
                continue
            before = len(found.paired) + len(found.linked)
            rule(*pairs[done[level]])
            done[level] += 1
            if len(found.paired) + len(found.linked) > before:
                level = 0

    def _pair_among(
        self, ours: Iterable[int], theirs: Iterable[int], key: Key, in_order: bool = False
    ) -> None:
        """Pair the nodes that share a key. Ties that nothing breaks stay, unless `in_order`."""
        for group in self._found.groups(ours, theirs, key):
            ties = (self._label_and_future, self._label, self._future, self._home, self._name)
            for tie in (self._any, *ties):
                for ones, others in self._found.groups(*group, tie):
                    if len(ones) == len(others) == 1:
                        self._found.pair(ones[0], others[0])
            for tie in (*ties[:2], self._any) if in_order else ():
                for ones, others in self._found.groups(*group, tie):
                    for pair in zip(ones, others, strict=False):
                        self._found.pair(*pair)

    # Keys

    def _any(self, side: int, node: int) -> Hashable:
        return True

    def _op(self, side: int, node: int) -> Hashable:
        return self._graphs[side].nodes[node].op

    def _label(self, side: int, node: int) -> Hashable:
        return self._graphs[side].labels[node]

    def _future(self, side: int, node: int) -> Hashable:
        return self._graphs[side].futures[node]

    def _label_and_future(self, side: int, node: int) -> Hashable:
        return self._label(side, node), self._future(side, node), self._home(side, node)

    def _name(self, side: int, node: int) -> Hashable:
        return self._graphs[side].nodes[node].name

    def _home(self, side: int, node: int) -> Hashable:
        nodes = self._graphs[side].nodes
        return "" if nodes[node].home == NONE else nodes[nodes[node].home].op

    def _content(self, side: int, node: int) -> Hashable:
        graph = self._graphs[side]
        reads = (graph.contents.get(value, 0) for value in graph.nodes[node].inputs)
        return graph.kinds[node], self._home(side, node), *reads

    def _op_and_arity(self, side: int, node: int) -> Hashable:
        graph = self._graphs[side]
        return self._op(side, node), sum(v not in graph.constant for v in graph.nodes[node].inputs)

    def _op_and_size(self, side: int, node: int) -> Hashable | None:
        weight = self._graphs[side].main_weights.get(node)
        return None if weight is None else (self._op(side, node), size_of(weight))

    def _reads_in_order(self, side: int, node: int) -> tuple[int, ...] | None:
        """Return our values for those that a node reads, constants aside, if all are paired."""
        if self._found.waiting[side][node]:
            return None
        graph = self._graphs[side]
        reads = (value for value in graph.nodes[node].inputs if value not in graph.constant)
        return tuple(self._found.values[1][value] if side else value for value in reads) or None

    def _label_and_reads(self, side: int, node: int) -> Hashable | None:
        reads = self._reads_in_order(side, node)
        return reads and (self._label(side, node), reads)

    def _op_and_reads(self, side: int, node: int) -> Hashable | None:
        reads = self._reads_in_order(side, node)
        return reads and (self._op(side, node), *sorted(reads))

    # Rules

    def _anchor(self) -> None:
        """Pair the nodes whose weight each side has once: the very same, and then a rounded one."""
        ours, theirs = self._graphs

        def similar(side: int, node: int) -> Hashable | None:
            found = likeness(self._graphs[side].main_weights[node])
            return found and (self._op(side, node), found)

        for key in (self._label, similar):
            groups = self._found.groups(ours.main_weights, theirs.main_weights, key)
            found = [(ones[0], others[0]) for ones, others in groups if len(ones + others) == 2]
            found.sort(key=lambda pair: (ours.depths[pair[0]], theirs.depths[pair[1]]))
            # Anchors that cross the others are weights that changed places, and not nodes.
            for at in _longest_rising([theirs.depths[other] for _, other in found]):
                self._found.pair(*found[at])

    def _readers(self, key: Key, one: int, other: int, in_order: bool = False) -> None:
        ours, theirs = self._graphs
        self._pair_among(ours.readers[one], theirs.readers[other], key, in_order)

    def _link_across_gap(self, one: int, other: int) -> None:
        """Take two operands for twins though their producers differ, so that other readers pair."""
        if all(
            value not in graph.constant and self._found.is_free(side, graph.producer[value])
            for side, (graph, value) in enumerate(zip(self._graphs, (one, other), strict=True))
        ):
            self._found.link(one, other)

    def _sources(self, one: int, other: int) -> None:
        """Pair the producers of operands that are no longer in the same place."""
        sources = (
            dict.fromkeys(graph.sources(graph.nodes[node]))
            for graph, node in zip(self._graphs, (one, other), strict=True)
        )
        self._pair_among(next(sources), next(sources), self._op)

    def _bridge(self, key: Key, forwards: bool, one: int, other: int) -> None:
        """Pair the nearest nodes beyond a stretch in which the graphs differ."""
        if not (ours := self._nearby(0, one, forwards)):
            return
        theirs = self._nearby(1, other, forwards)
        if groups := self._found.groups(ours, theirs, key):
            ones, others = min(groups, key=lambda group: ours[group[0][0]] + theirs[group[1][0]])
            nearest = (
                [node for node in nodes if steps[node] == steps[nodes[0]]]
                for nodes, steps in ((ones, ours), (others, theirs))
            )
            self._pair_among(next(nearest), next(nearest), key, in_order=True)

    def _nearby(self, side: int, start: int, forwards: bool) -> dict[int, int]:
        """Return the free nodes after or before a value, nearest first, with their distances."""
        graph, found, queue = self._graphs[side], dict[int, int](), deque([(start, 0)])
        while queue and len(found) < _GAP_NODES:
            value, steps = queue.popleft()
            if value in graph.constant:
                continue
            for node in graph.readers[value][:_GAP_NODES] if forwards else [graph.producer[value]]:
                if node not in found and self._found.is_free(side, node):
                    found[node] = steps
                    further = graph.nodes[node].outputs if forwards else graph.nodes[node].inputs
                    queue += [(value, steps + 1) for value in further[:_GAP_NODES]]
        return found


def _longest_rising(numbers: Sequence[int]) -> list[int]:
    """Return the positions of a longest non-decreasing subsequence, by patience sorting."""
    tails: list[int] = []
    before: list[int] = []
    for at, number in enumerate(numbers):
        length = bisect_right(tails, number, key=numbers.__getitem__)
        before.append(tails[length - 1] if length else NONE)
        tails[length : length + 1] = [at]
    found = tails[-1:]
    while found and before[found[-1]] != NONE:
        found.append(before[found[-1]])
    return found[::-1]

"""The pairs that have been found between two graphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from graphcut.analysis.match.graph import NONE, FlatGraph

#: One of our nodes or values, and one of theirs.
Pair = tuple[int, int]
#: What two nodes must share to be paired, from the side (0 or 1) and the node. None pairs nothing.
Key = Callable[[int, int], Hashable | None]


class Matching:
    def __init__(
        self, ours: FlatGraph, theirs: FlatGraph, known: Sequence[Pair], outputs: Sequence[Pair]
    ) -> None:
        self.graphs = ours, theirs
        #: From our nodes to theirs, and back. The same for values, weights aside.
        self.nodes: tuple[dict[int, int], dict[int, int]] = {}, {}
        self.values: tuple[dict[int, int], dict[int, int]] = {}, {}
        #: For each node, how many of the values that it reads are not paired yet, constants aside.
        self.waiting = [[len({*n.inputs} - g.constant) for n in g.nodes] for g in self.graphs]
        #: In the order found: paired nodes, paired values, and what paired nodes read in one place.
        self.paired: list[Pair] = []
        self.linked: list[Pair] = []
        self.operands: list[Pair] = [*outputs, *known]
        for pair in known:
            self.link(*pair)

    @property
    def is_exhausted(self) -> bool:
        """Whether one side has no node left to pair."""
        return len(self.paired) == min(len(graph.nodes) for graph in self.graphs)

    def link(self, one: int, other: int) -> None:
        if NONE in (one, other) or one in self.values[0] or other in self.values[1]:
            return
        self.values[0][one], self.values[1][other] = other, one
        self.linked.append((one, other))
        for graph, waiting, value in zip(self.graphs, self.waiting, (one, other), strict=True):
            for reader in () if value in graph.constant else graph.readers[value]:
                waiting[reader] -= 1

    def pair(self, one: int, other: int) -> None:
        self.nodes[0][one], self.nodes[1][other] = other, one
        self.paired.append((one, other))
        ours, theirs = self.graphs[0].nodes[one], self.graphs[1].nodes[other]
        for pair in zip(ours.outputs, theirs.outputs, strict=False):
            self.link(*pair)
        self.operands += zip(ours.inputs, theirs.inputs, strict=False)
        for name, entry in ours.entries.items():
            if name in theirs.entries:
                self.pair(entry, theirs.entries[name])

    def is_free(self, side: int, node: int) -> bool:
        """An entry is never free: it is paired with the node that has the body."""
        return not (
            node == NONE or node in self.nodes[side] or self.graphs[side].nodes[node].is_entry
        )

    def unpaired(self, side: int) -> list[int]:
        return [n for n in range(len(self.graphs[side].nodes)) if self.is_free(side, n)]

    def groups(
        self, ours: Iterable[int], theirs: Iterable[int], key: Key
    ) -> list[tuple[list[int], list[int]]]:
        """Return the free nodes of both sides that share each key."""
        groups = defaultdict[Hashable, tuple[list[int], list[int]]](lambda: ([], []))
        for side, nodes in enumerate((ours, theirs)):
            for node in nodes:
                if self.is_free(side, node) and (found := key(side, node)) is not None:
                    groups[found][side].append(node)
        return [group for group in groups.values() if all(group)]

    def cost(self) -> int:
        """Return the number of nodes that are unpaired, or differ from their twin."""
        ours, theirs = self.graphs
        total = len(ours.nodes) + len(theirs.nodes) - 2 * len(self.nodes[0])
        for one, other in self.nodes[0].items():
            reads = zip(ours.nodes[one].inputs, theirs.nodes[other].inputs, strict=False)
            total += ours.labels[one] != theirs.labels[other] or any(
                self.values[0].get(read, twin) != twin for read, twin in reads
            )
        return total

    def pair_producers(self, key: Key, one: int, other: int) -> None:
        if NONE in (one, other):
            return
        ours, theirs = self.graphs[0].producer[one], self.graphs[1].producer[other]
        if self.is_free(0, ours) and self.is_free(1, theirs):
            found = key(0, ours)
            if found is not None and found == key(1, theirs):
                self.pair(ours, theirs)

"""Pairing the nodes that no output needs, and that a walk from the outputs therefore misses.

Colour refinement (Weisfeiler-Leman) tells apart those that are alike but for their neighbours.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from graphcut.analysis.match.graph import NONE, FlatGraph
from graphcut.analysis.match.matching import Matching

#: Each round is a sweep forwards and one backwards, so a few carry a difference far.
_ROUNDS = 3


def pair_dead_nodes(matching: Matching) -> None:
    """Pair what no output needs, if it is the same on both sides. Nodes may have duplicates."""
    free = matching.unpaired(0), matching.unpaired(1)
    colours = [
        _refined_colours(
            graph, nodes, matching.values[1] if side else {v: v for v in matching.values[0]}
        )
        for side, (graph, nodes) in enumerate(zip(matching.graphs, free, strict=True))
    ]

    def colour(side: int, node: int) -> Hashable:
        return colours[side][node]

    def add_readers(one: int, other: int) -> None:
        def place(side: int, node: int) -> Hashable:
            reads = matching.graphs[side].nodes[node].inputs
            return colour(side, node), reads.index(other if side else one)

        ours, theirs = matching.graphs
        groups.extend(matching.groups(ours.readers[one], theirs.readers[other], place))

    groups = matching.groups(*free, colour)
    walked, seen = len(matching.operands), len(matching.linked)
    while groups:  # those of new pairs' readers are last, and so come first
        ones, others = groups[-1]
        for side, nodes in enumerate((ones, others)):
            while nodes and not matching.is_free(side, nodes[-1]):
                nodes.pop()
        if not ones or not others:
            groups.pop()
            continue
        matching.pair(ones[-1], others[-1])
        while walked < len(matching.operands):
            matching.pair_producers(colour, *matching.operands[walked])
            walked += 1
        for pair in matching.linked[seen:]:
            add_readers(*pair)
        seen = len(matching.linked)


def _refined_colours(
    graph: FlatGraph, nodes: Sequence[int], shared: Mapping[int, int]
) -> dict[int, int]:
    """Return a hash of each of `nodes`, which are in order, and of its place among the others.

    `shared` numbers the values that are paired already, as it does their twins.
    """
    colours = {number: graph.labels[number] for number in nodes}
    for _ in range(_ROUNDS):
        written: dict[int, int] = {}
        for number in nodes:
            node = graph.nodes[number]
            reads = ((written.get(value, 0), shared.get(value, NONE)) for value in node.inputs)
            colours[number] = colour = hash((colours[number], *reads))
            outputs = (pair for pair in enumerate(node.outputs) if pair[1] != NONE)
            written |= {value: hash((colour, place)) for place, value in outputs}
        read_by = defaultdict[int, int](int)
        for number in reversed(nodes):
            node = graph.nodes[number]
            readers = (read_by[value] for value in node.outputs if value != NONE)
            colours[number] = colour = hash((colours[number], *readers))
            for place, value in enumerate(node.inputs):
                read_by[value] += hash((colour, place))
    return colours

"""From paired nodes to the tensors of the main graphs that should hold the same values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from graphcut.analysis.match.graph import NONE, FlatGraph
from graphcut.analysis.match.matcher import Matching, Pair

#: Names hold if this many agree for each that clashes. Duplicate nodes may be paired crosswise.
_AGREEMENTS = 50


def tensor_pairs(matching: Matching, known: Mapping[str, str]) -> dict[str, str]:
    """Return `known`, and further pairs of computed tensors, from our names to theirs.

    A node that was changed may have absorbed the next one, as a Conv does a BatchNormalization.
    So the operands of paired nodes come before the results of a changed pair.
    """
    ours, theirs = matching.graphs
    unchanged: list[Pair] = []
    operands: list[Pair] = []
    changed: list[Pair] = []
    for one, other in sorted(matching.nodes[0].items()):
        our_node, their_node = ours.nodes[one], theirs.nodes[other]
        results = unchanged if ours.labels[one] == theirs.labels[other] else changed
        results += zip(our_node.outputs, their_node.outputs, strict=False)
        if our_node.op == their_node.op:
            reads = zip(our_node.inputs, their_node.inputs, strict=False)
            operands += [pair for pair in reads if not _are_rewired(matching, pair)]
    found, taken = dict(known), set(known.values())
    for one, other in (*unchanged, *operands, *changed):
        if _is_computed(ours, one) and _is_computed(theirs, other):
            name, twin = ours.names[one], theirs.names[other]
            if name not in found and twin not in taken:
                found[name] = twin
                taken.add(twin)
    return found


def _are_rewired(matching: Matching, operands: Pair) -> bool:
    """Whether each of two operands has a twin, and not the other."""
    one, other = operands
    return other in matching.values[1] and matching.values[0].get(one, other) != other


def _is_computed(graph: FlatGraph, value: int) -> bool:
    producer = NONE if value in graph.constant else graph.producer[value]
    return producer != NONE and graph.ids.get(graph.names[value]) == value


def is_complete(matching: Matching) -> bool:
    """Whether each node that depends on an input has a twin."""
    return all(
        number in pairs or graph.constant.issuperset(node.outputs)
        for graph, pairs in zip(matching.graphs, matching.nodes, strict=True)
        for number, node in enumerate(graph.nodes)
    )


def names_hold(matching: Matching) -> bool:
    """Whether a name that both models have can be taken to mean one tensor.

    That is so after an edit or a conversion. Two exports both count `val_1`, `val_2`, and so on,
    and then some tensor that is surely another's twin has its name on a third.
    """
    ours, theirs = matching.graphs
    outputs = {*ours.model.output_names, *theirs.model.output_names}
    agree = clash = 0
    for one, other in _sure_pairs(matching):
        name, twin = ours.names[one], theirs.names[other]
        if name == twin:
            agree += 1
        elif not outputs & {name, twin}:  # an output's name moves to a node that is appended
            clash += name in theirs.ids or twin in ours.ids
    return clash * _AGREEMENTS <= agree


def _sure_pairs(matching: Matching) -> Iterator[Pair]:
    """Yield the results of nodes that have the same op, attributes, weights and operands."""
    ours, theirs = matching.graphs
    for one, other in matching.nodes[0].items():
        our_node, their_node = ours.nodes[one], theirs.nodes[other]
        reads = zip(our_node.inputs, their_node.inputs, strict=False)
        if ours.labels[one] == theirs.labels[other] and (
            one in ours.main_weights
            or all(a in ours.constant or matching.values[0].get(a) == b for a, b in reads)
        ):
            for pair in zip(our_node.outputs, their_node.outputs, strict=False):
                if _is_computed(ours, pair[0]) and _is_computed(theirs, pair[1]):
                    yield pair

"""From paired nodes to the tensors of the main graphs that should hold the same values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from graphcut.analysis.match.graph import NONE, FlatGraph
from graphcut.analysis.match.matching import Matching, Pair

#: Names hold if this many agree for each that clashes. Duplicate nodes may be paired crosswise.
_AGREEMENTS = 50

#: Says of our tensor and theirs whether nothing rules out that they are twins.
MayPair = Callable[[str, str], bool]


def tensor_pairs(
    matching: Matching, known: Mapping[str, str], may_pair: MayPair = lambda _one, _other: True
) -> dict[str, str]:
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
            if name not in found and twin not in taken and may_pair(name, twin):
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
    """Whether each node that depends on an input has a twin, which reads the twins of its operands."""
    return all(
        number in pairs or graph.constant.issuperset(node.outputs)
        for graph, pairs in zip(matching.graphs, matching.nodes, strict=True)
        for number, node in enumerate(graph.nodes)
    ) and all(_have_same_operands(matching, one, other) for one, other in matching.nodes[0].items())


def _have_same_operands(matching: Matching, one: int, other: int) -> bool:
    ours, theirs = matching.graphs
    reads = zip(ours.nodes[one].inputs, theirs.nodes[other].inputs, strict=False)
    return all(a in ours.constant or matching.values[0].get(a) == b for a, b in reads)


def names_hold(matching: Matching) -> bool:
    """Whether a name that both models have can be taken to mean one tensor.

    That is so after an edit or a conversion. Two exports both count `val_1`, `val_2`, and so on,
    and then some tensor that is surely another's twin has its name on a third.
    """
    ours, theirs = matching.graphs
    outputs = {*ours.model.output_names, *theirs.model.output_names}
    agree = differ = clash = 0
    for one, other in _sure_pairs(matching):
        name, twin = ours.names[one], theirs.names[other]
        if name == twin:
            agree += 1
        elif not outputs & {name, twin}:  # an output's name moves to a node that is appended
            # A fused node takes the name of the last that it absorbed, which is then unpaired.
            clash += (
                theirs.ids.get(name) in matching.values[1]
                or ours.ids.get(twin) in matching.values[0]
            )
            differ += name not in theirs.ids and twin not in ours.ids
    return max(clash * _AGREEMENTS, differ) <= agree


def _sure_pairs(matching: Matching) -> Iterator[Pair]:
    """Yield the results of nodes that do the same with the same weight, or the same operands."""
    ours, theirs = matching.graphs
    for one, other in matching.nodes[0].items():
        our_node, their_node = ours.nodes[one], theirs.nodes[other]
        has_same_weight = one in ours.main_weights and ours.labels[one] == theirs.labels[other]
        if has_same_weight or (
            ours.kinds[one] == theirs.kinds[other] and _have_same_operands(matching, one, other)
        ):
            for pair in zip(our_node.outputs, their_node.outputs, strict=False):
                if _is_computed(ours, pair[0]) and _is_computed(theirs, pair[1]):
                    yield pair

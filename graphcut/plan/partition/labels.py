"""From tags on some nodes to parts that can run one after another.

Every function here takes a `Dag` whose node numbers are a valid order.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from graphcut.plan.dag import (
    CycleError,
    Dag,
    Edges,
    Sets,
    bits,
    components,
    invert,
    reach,
    stable_order,
)
from graphcut.plan.mincut import EARLY, LATE, MinCut

#: The label of a node that may go into any part.
FREE = -1
#: The part of a node that is copied into each part that reads it.
COPIED = -2


@dataclass(frozen=True)
class Partition:
    """Each node's part. Parts are numbered in an order in which they can run."""

    part_of: list[int]
    #: The label that each part came from; a label in a cycle has several parts.
    labels: list[int]


def label_preds(dag: Dag, labels: Sequence[int], count: int) -> Edges:
    """Return the labels that each label waits for, directly or through free nodes."""
    behind: dict[int, int] = {}  # free node -> bit set of the labels that feed it
    waits = [0] * count
    for node, label in enumerate(labels):
        mask = 0
        for pred in dag.preds[node]:
            mask |= behind[pred] if labels[pred] < 0 else 1 << labels[pred]
        if label < 0:
            behind[node] = mask
        else:
            waits[label] |= mask & ~(1 << label)
    return [bits(mask)[::-1] for mask in waits]


def label_cycle(dag: Dag, labels: Sequence[int], count: int) -> list[int]:
    """Return labels that form a cycle, or nothing."""
    try:
        stable_order(label_preds(dag, labels, count))
    except CycleError as cycle:
        return cycle.nodes
    return []


def absorb(dag: Dag, labels: Sequence[int], count: int) -> list[int]:
    """Break every cycle by giving the nodes between two nodes of a label to that label."""
    labels = list(labels)
    ring = components(label_preds(dag, labels, count))
    tangled = {
        label for group in invert([[r] for r in ring], count) if group[1:] for label in group
    }
    members = invert([[label] if label >= 0 else [] for label in labels], count)
    preds, succs = list(dag.preds), list(dag.succs)
    for label in sorted(tangled, key=lambda label: members[label][0]):
        own = [node for node in members[label] if labels[node] == label]
        hull = sorted(reach(own, succs) & reach(own, preds))
        # Make the finished part strongly connected, so later labels treat it as one node.
        for node, following in zip(hull, hull[1:] + hull[:1], strict=True):
            labels[node] = label
            succs[node] = [*succs[node], following]
            preds[following] = [*preds[following], node]
    return labels


def runs(dag: Dag, labels: Sequence[int], count: int) -> Partition:
    """Order the labels, dividing those in a cycle into runs. Free nodes stay free."""
    waits = label_preds(dag, labels, count)
    ring = components(waits)
    rings = invert([[r] for r in ring], max(ring) + 1)
    ring_preds = [
        [ring[pred] for label in group for pred in waits[label] if ring[pred] != number]
        for number, group in enumerate(rings)
    ]
    by_first_label = sorted(range(len(rings)), key=lambda number: rings[number][0])

    waiting = [len(preds) for preds in dag.preds]
    ready: dict[int, list[int]] = defaultdict(list)
    for node, label in enumerate(labels):
        if not waiting[node]:
            ready[max(label, FREE)].append(node)
    part_of, parts = list(labels), list[int]()

    def drain(label: int) -> None:
        while queue := ready[FREE] or ready[label]:
            node = heapq.heappop(queue)
            if labels[node] >= 0:
                part_of[node] = len(parts) - 1
            for succ in dag.succs[node]:
                waiting[succ] -= 1
                if not waiting[succ]:
                    heapq.heappush(ready[max(labels[succ], FREE)], succ)

    drain(FREE)
    for number in stable_order(ring_preds, by_first_label):
        while able := [label for label in rings[number] if ready[label]]:
            parts.append(min(able, key=lambda label: ready[label][0]))
            drain(parts[-1])
    return Partition(part_of, parts)


def place(
    dag: Dag, partition: Partition, cost: Sequence[int], bonds: Collection[tuple[int, int]] = ()
) -> Partition:
    """Give each free node the part that makes no cycle and sends the least `cost` across.

    `bonds` are (producer, reader) pairs to keep together at any cost, where the labels allow.
    Each boundary is an exact minimum cut, given the boundaries before it.
    """
    part_of = list(partition.part_of)
    free = [node for node, part in enumerate(part_of) if part == FREE]
    linked = Sets(len(dag))
    for node in free:
        for pred in dag.preds[node]:
            if part_of[pred] == FREE:
                linked.join(node, pred)
    for value, readers in enumerate(dag.readers):
        if (producer := dag.producer[value]) >= 0 and part_of[producer] != COPIED:
            undecided = [reader for reader in readers if part_of[reader] == FREE]
            for reader in undecided[1:]:
                linked.join(reader, undecided[0])
    groups: dict[int, list[int]] = defaultdict(list)
    for node in free:
        groups[linked.find(node)].append(node)
    bond_cost = sum(cost) + 1
    for group in groups.values():
        near = {part_of[n] for node in group for n in (*dag.preds[node], *dag.succs[node])}
        near.update(
            part_of[n] for value in _values(dag, part_of, group) for n in dag.readers[value]
        )
        *earlier, last = sorted(part for part in near if part >= 0) or [0]
        for part in earlier:
            early = _early_side(dag, part_of, group, part, cost, bonds, bond_cost)
            for node in group:
                if node in early:
                    part_of[node] = part
            group = [node for node in group if node not in early]
        for node in group:
            part_of[node] = last
    return Partition(part_of, partition.labels)


def _values(dag: Dag, part_of: list[int], nodes: list[int]) -> list[int]:
    """Return the values around `nodes` that could cross a cut."""
    touched = dict.fromkeys(v for node in nodes for v in (*dag.reads[node], *dag.writes[node]))
    return [v for v in touched if dag.producer[v] >= 0 and part_of[dag.producer[v]] != COPIED]


def _early_side(
    dag: Dag,
    part_of: list[int],
    group: list[int],
    part: int,
    cost: Sequence[int],
    bonds: Collection[tuple[int, int]],
    bond_cost: int,
) -> set[Hashable]:
    """Return the nodes of `group` that belong in `part` and not in a later one."""

    def side(node: int) -> Hashable:
        return node if part_of[node] == FREE else EARLY if part_of[node] <= part else LATE

    cut = MinCut()
    for node in group:
        edges = [(pred, node) for pred in dag.preds[node]]
        edges += [(node, succ) for succ in dag.succs[node] if part_of[succ] != FREE]
        for before, after in edges:
            cut.order(side(before), side(after))
            if (before, after) in bonds:
                cut.pull(side(before), side(after), bond_cost)
    for value in _values(dag, part_of, group):
        cut.value(side(dag.producer[value]), map(side, dag.readers[value]), cost[value])
    return cut.solve()[1]


def members(dag: Dag, partition: Partition, home: Sequence[int]) -> list[list[int]]:
    """Return each part's nodes, with the copies that it reads.

    A copied node that nobody reads, or that writes an output, also goes to its `home` part.
    """
    part_of = partition.part_of
    own: list[list[int]] = [[] for _ in partition.labels]
    returned = {dag.producer[value] for value in dag.outputs}
    for node, part in enumerate(part_of):
        if part != COPIED:
            own[part].append(node)
        elif node in returned or not dag.succs[node]:
            own[home[node]].append(node)
    return [sorted(reach(nodes, dag.sources, lambda n: part_of[n] == COPIED)) for nodes in own]

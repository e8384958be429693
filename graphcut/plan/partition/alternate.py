"""The fewest parts for nodes that each belong on one of two devices.

Parts of one device that follow each other can be merged, so the devices alternate, and a part's
number gives its device. Every function takes a `Dag` whose node numbers are a valid order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from graphcut.plan.dag import Dag, components, invert, stable_order
from graphcut.plan.mincut import EARLY, LATE, MinCut
from graphcut.plan.partition.labels import COPIED, Partition

ACCELERATOR, HOST = 0, 1
#: The most rounds of improving the cuts. They stop earlier once nothing moves.
_ROUNDS = 6


def groups(dag: Dag, tied: Collection[int]) -> list[int]:
    """Number the sets of nodes that must share a part if the values in `tied` may not cross.

    A set takes in each node on a path between two members, and any set that it is in a cycle with.
    """
    succs = [list(nodes) for nodes in dag.succs]
    for value in tied:
        for reader in dag.readers[value] if dag.producer[value] >= 0 else ():
            succs[reader].append(dag.producer[value])
    return components(succs)


def crossing(dag: Dag, part_of: Sequence[int], cost: Sequence[int]) -> int:
    """Return the cost of all values, once for each other part that reads them."""
    return sum(
        cost[value] * len({part_of[reader] for reader in readers} - {part_of[producer]})
        for value, (producer, readers) in enumerate(zip(dag.producer, dag.readers, strict=True))
        if producer >= 0 and part_of[producer] != COPIED
    )


def settled(dag: Dag, device: Sequence[int], anywhere: Collection[int]) -> list[int]:
    """Give each node in `anywhere` the device of the first part that it can be in.

    No other choice for those nodes needs fewer parts.
    """
    found = []
    for first in (ACCELERATOR, HOST):
        level, chosen = [0] * len(dag), list(device)
        for node in range(len(dag)):
            if device[node] != COPIED:
                least = max((level[pred] for pred in dag.preds[node]), default=0)
                if node in anywhere:
                    chosen[node] = (least + first) % 2
                level[node] = least + (least + first + chosen[node]) % 2
        found.append((max(level, default=0), chosen))
    return min(found, key=lambda pair: pair[0])[1]


def alternate(
    dag: Dag,
    device: Sequence[int],
    group: Sequence[int],
    cost: Sequence[int],
    bonds: Collection[tuple[int, int]] = (),
) -> Partition:
    """Return the fewest parts and, among those, one whose values cost little to send across.

    `device` is ACCELERATOR, HOST or COPIED for each node, and the same within a `group`.
    """
    members = invert(
        [[g] if d != COPIED else [] for g, d in zip(group, device, strict=True)], len(dag)
    )
    preds = [
        [
            group[p]
            for node in nodes
            for p in dag.preds[node]
            if device[p] != COPIED and group[p] != number
        ]
        for number, nodes in enumerate(members)
    ]
    order = [number for number in stable_order(preds) if members[number]]

    def levels(order: Sequence[int], preds: Sequence[Sequence[int]], first: int) -> dict[int, int]:
        level: dict[int, int] = {}
        for number in order:
            least = max((level[pred] for pred in preds[number]), default=0)
            level[number] = least + (least + first + device[members[number][0]]) % 2
        return level

    earliest = {first: levels(order, preds, first) for first in (ACCELERATOR, HOST)}
    count = min(max(level.values()) for level in earliest.values()) + 1
    found = []
    for first, early in earliest.items():
        if max(early.values()) < count:
            late = levels(order[::-1], invert(preds, len(preds)), (first + count - 1) % 2)
            for level in (early, {number: count - 1 - back for number, back in late.items()}):
                part_of = [
                    COPIED if d == COPIED else level[g] for g, d in zip(group, device, strict=True)
                ]
                _improve(dag, part_of, count, group, cost, bonds)
                broken = sum(
                    part_of[a] != part_of[b]
                    for a, b in bonds
                    if min(a, b) >= 0 and part_of[a] != COPIED
                )
                found.append((broken, crossing(dag, part_of, cost), first, part_of))
    _, _, first, part_of = min(found)
    return Partition(part_of, [(first + part) % 2 for part in range(count)])


def _improve(
    dag: Dag,
    part_of: list[int],
    count: int,
    group: Sequence[int],
    cost: Sequence[int],
    bonds: Collection[tuple[int, int]],
) -> None:
    """Divide the nodes of each part and the next on its device afresh, by a minimum cut."""
    nodes = invert([[part] if part >= 0 else [] for part in part_of], count)
    bond_cost = sum(cost) * count + 1
    for round_ in range(_ROUNDS):
        before = list(part_of)
        for part in range(count - 2)[:: -1 if round_ % 2 else 1]:
            pair = sorted(nodes[part] + nodes[part + 2])
            early = _divide(dag, part_of, part, pair, group, cost, bonds, bond_cost)
            nodes[part], nodes[part + 2] = [], []
            for node in pair:
                part_of[node] = part if group[node] in early else part + 2
                nodes[part_of[node]].append(node)
        if part_of == before:
            break


def _divide(
    dag: Dag,
    part_of: list[int],
    part: int,
    pair: list[int],
    group: Sequence[int],
    cost: Sequence[int],
    bonds: Collection[tuple[int, int]],
    bond_cost: int,
) -> set[Hashable]:
    cut = MinCut()
    readers: dict[int, list[int]] = defaultdict(list)
    for node in pair:
        for pred in dag.preds[node]:
            if part_of[pred] == part + 1:
                cut.order(LATE, group[node])
            elif part_of[pred] >= part:
                cut.order(group[pred], group[node])
                if (pred, node) in bonds:
                    cut.pull(group[pred], group[node], bond_cost)
        if any(part_of[succ] == part + 1 for succ in dag.succs[node]):
            cut.order(group[node], EARLY)
        for value in dag.reads[node]:
            readers[value].append(group[node])
    for value, reading in readers.items():
        producer = dag.producer[value]
        if producer < 0 or part_of[producer] == COPIED:
            continue
        source: Hashable = group[producer]
        # A value from a third part crosses once anyway, and twice if both read it.
        if part_of[producer] not in (part, part + 2):
            source = ("entry", value)
            for reader in reading:
                cut.order(source, reader)
        cut.value(source, reading, cost[value])
    return cut.solve()[1]

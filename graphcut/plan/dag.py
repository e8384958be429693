"""A graph as integers, and the walks that every planner needs."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

Edges = Sequence[Sequence[int]]


class CycleError(Exception):
    """No order exists. Each of `nodes` comes before the next, and the last before the first."""

    def __init__(self, nodes: list[int]) -> None:
        super().__init__(nodes)
        self.nodes = nodes


@dataclass(frozen=True)
class Dag:
    """Nodes that read and write values. A node's number is its position in the file."""

    reads: Edges
    writes: Edges
    values: int
    outputs: Sequence[int]
    #: Pairs (A, B): B runs after A, though no value passes between them.
    control: Sequence[tuple[int, int]] = ()

    def __len__(self) -> int:
        return len(self.reads)

    @cached_property
    def producer(self) -> list[int]:
        """The node that writes each value, or -1 for inputs and weights."""
        producer = [-1] * self.values
        for node, values in enumerate(self.writes):
            for value in values:
                producer[value] = node
        return producer

    @cached_property
    def readers(self) -> Edges:
        return invert(self.reads, self.values)

    @cached_property
    def sources(self) -> Edges:
        """The nodes whose values each node reads. A node may be listed twice."""
        producer = self.producer
        return [tuple([p for v in values if (p := producer[v]) >= 0]) for values in self.reads]

    @cached_property
    def preds(self) -> Edges:
        """The nodes that each node waits for, by data or by a control edge."""
        preds = list(self.sources)
        for before, after in self.control:
            preds[after] = [*preds[after], before]
        return preds

    @cached_property
    def succs(self) -> Edges:
        return invert(self.preds, len(self))

    @cached_property
    def ordered(self) -> frozenset[int]:
        """The nodes that have a control edge."""
        return frozenset(node for edge in self.control for node in edge)

    def leaves(self) -> list[int]:
        """Return the nodes whose values no node reads."""
        read = {source for sources in self.sources for source in sources}
        return [node for node in range(len(self)) if node not in read]

    def live(self, keep: Iterable[int] = ()) -> set[int]:
        """Return the nodes that the outputs, or the values in `keep`, wait for."""
        roots = (self.producer[value] for value in (*self.outputs, *keep))
        return reach((node for node in roots if node >= 0), self.preds)


def invert(edges: Edges, size: int) -> list[list[int]]:
    """Return the same edges, listed by their other end."""
    inverse: list[list[int]] = [[] for _ in range(size)]
    for here, theres in enumerate(edges):
        for there in theres:
            inverse[there].append(here)
    return inverse


def reach(
    roots: Iterable[int], edges: Edges, within: Callable[[int], bool] | None = None
) -> set[int]:
    """Return `roots` and all that they lead to, stepping only on nodes `within` allows."""
    seen = set(roots)
    stack = list(seen)
    while stack:
        for other in edges[stack.pop()]:
            if other not in seen and (within is None or within(other)):
                seen.add(other)
                stack.append(other)
    return seen


def ranks(order: Sequence[int]) -> list[int]:
    """Return each node's position in `order`."""
    rank = [0] * len(order)
    for position, node in enumerate(order):
        rank[node] = position
    return rank


def bits(mask: int) -> list[int]:
    """Return the members of a bit set, lowest first."""
    found = []
    while mask:
        low = mask & -mask
        found.append(low.bit_length() - 1)
        mask ^= low
    return found


def is_sorted(preds: Edges) -> bool:
    return all(pred < node for node, before in enumerate(preds) for pred in before)


def stable_order(preds: Edges, wish: Sequence[int] | None = None) -> list[int]:
    """Return a valid order that always takes the ready node earliest in `wish` (or the file)."""
    size = len(preds)
    if wish is None and is_sorted(preds):
        return list(range(size))
    rank, node_at = (range(size), range(size)) if wish is None else (ranks(wish), wish)
    succs = invert(preds, size)
    waiting = [len(before) for before in preds]
    ready = sorted(rank[node] for node in range(size) if not waiting[node])
    order = []
    while ready:
        node = node_at[heapq.heappop(ready)]
        order.append(node)
        for succ in succs[node]:
            waiting[succ] -= 1
            if not waiting[succ]:
                heapq.heappush(ready, rank[succ])
    if len(order) < size:
        raise CycleError(_cycle(preds, waiting))
    return order


def _cycle(preds: Edges, waiting: list[int]) -> list[int]:
    """Return one cycle among the nodes that a sort left waiting."""
    node = next(node for node, number in enumerate(waiting) if number)
    visited: dict[int, int] = {}
    while node not in visited:
        visited[node] = len(visited)
        node = next(pred for pred in preds[node] if waiting[pred])
    cycle = list(visited)[visited[node] :][::-1]
    first = cycle.index(min(cycle))
    return cycle[first:] + cycle[:first]


def post_order(roots: Iterable[int], visit: Edges) -> list[int]:
    """Return a depth-first post-order that takes `roots`, and each node's `visit`, in turn."""
    seen = bytearray(len(visit))
    order = []
    for root in roots:
        if seen[root]:
            continue
        seen[root] = 1
        stack = [(root, iter(visit[root]))]
        while stack:
            for other in stack[-1][1]:
                if not seen[other]:
                    seen[other] = 1
                    stack.append((other, iter(visit[other])))
                    break
            else:
                order.append(stack.pop()[0])
    return order


def components(succs: Edges) -> list[int]:
    """Number the strongly connected components; return each node's number (Kosaraju)."""
    preds = invert(succs, len(succs))
    component = [-1] * len(succs)
    number = 0
    for root in reversed(post_order(range(len(succs)), succs)):
        if component[root] < 0:
            for node in reach([root], preds, lambda other: component[other] < 0):
                component[node] = number
            number += 1
    return component


class Sets:
    """Disjoint sets of integers, each known by its smallest member."""

    def __init__(self, size: int) -> None:
        self._parent = list(range(size))

    def find(self, item: int) -> int:
        parent = self._parent
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    def join(self, one: int, other: int) -> None:
        low, high = sorted((self.find(one), self.find(other)))
        self._parent[high] = low

"""The cheapest cut through a graph's values, by maximum flow (Dinic)."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

EARLY, LATE = "early", "late"
#: An infinite capacity, as an integer so that flows stay exact.
_UNCUTTABLE = 1 << 120


class MinCut:
    """Puts nodes on the early or the late side, so that the values that cross cost the least.

    A node is any hashable; `EARLY` and `LATE` stand for all nodes whose side is given.
    """

    def __init__(self) -> None:
        self._ids: dict[Hashable, int] = {EARLY: 0, LATE: 1}
        self._arcs: list[list[int]] = [[], []]
        self._head: list[int] = []  # arc `a ^ 1` is the reverse of arc `a`
        self._room: list[int] = []

    def order(self, before: Hashable, after: Hashable) -> None:
        """Forbid `after` to be early while `before` is late."""
        if before != EARLY and after != LATE:
            self.pull(after, before, _UNCUTTABLE)

    def value(self, producer: Hashable, readers: Iterable[Hashable], cost: int) -> None:
        """Charge `cost` once if the producer is early and any reader is late."""
        maybe_late = list(dict.fromkeys(reader for reader in readers if reader != EARLY))
        if producer == LATE or not maybe_late or not cost:
            return
        if len(maybe_late) == 1 or LATE in maybe_late:
            self.pull(producer, LATE if LATE in maybe_late else maybe_late[0], cost)
            return
        fork = object()
        self.pull(producer, fork, cost)
        for reader in maybe_late:
            self.pull(fork, reader, _UNCUTTABLE)

    def pull(self, early: Hashable, late: Hashable, cost: int) -> None:
        """Charge `cost` if `early` is early and `late` is late."""
        tail, head = self._id(early), self._id(late)
        for start, end, room in ((tail, head, cost), (head, tail, 0)):
            self._arcs[start].append(len(self._head))
            self._head.append(end)
            self._room.append(room)

    def solve(self) -> tuple[int, set[Hashable]]:
        """Return the least cost, and the fewest early nodes that reach it."""
        total = 0
        while (level := self._levels())[1] >= 0:
            total += self._push(level)
        return total, {key for key, node in self._ids.items() if level[node] >= 0}

    def _id(self, key: Hashable) -> int:
        if key not in self._ids:
            self._ids[key] = len(self._arcs)
            self._arcs.append([])
        return self._ids[key]

    def _levels(self) -> list[int]:
        level = [-1] * len(self._arcs)
        level[0] = 0
        queue = [0]
        for node in queue:
            for arc in self._arcs[node]:
                if self._room[arc] and level[head := self._head[arc]] < 0:
                    level[head] = level[node] + 1
                    queue.append(head)
        return level

    def _push(self, level: list[int]) -> int:
        """Find a blocking flow: saturate every shortest augmenting path."""
        heads, room = self._head, self._room
        tried = [0] * len(level)
        path: list[int] = []
        total = node = 0
        while True:
            arcs = self._arcs[node]
            if node == 1:
                amount = min(room[arc] for arc in path)
                for arc in path:
                    room[arc] -= amount
                    room[arc ^ 1] += amount
                total += amount
                path.clear()
                node = 0
            elif tried[node] == len(arcs):
                if not path:
                    return total
                node = heads[path.pop() ^ 1]
                tried[node] += 1
            elif room[arc := arcs[tried[node]]] and level[heads[arc]] == level[node] + 1:
                path.append(arc)
                node = heads[arc]
            else:
                tried[node] += 1

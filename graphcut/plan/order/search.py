"""The best order for one window of a schedule, by a beam search over sets of finished nodes.

It is exact until the beam has to drop a set. Three dominance rules keep the sets few: a node that
frees as much as it takes runs at once, a node that can free nothing waits for its first reader,
and a node on a path whose memory only grows runs together with its successor. For speed, liveness
is updated on bit sets here; the tests hold it to `liveness.simulate` and to a naive validator.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphcut.plan.dag import bits, invert
from graphcut.plan.liveness import Problem

Trail = tuple["Trail", int] | None


class State(NamedTuple):
    peak: int
    live: int
    done: int
    ready: int
    trail: Trail


@dataclass(frozen=True)
class Found:
    #: An order below the limit, if one was found.
    order: list[int] | None
    peak: int
    #: Whether nothing was left out, so that no order is better.
    exact: bool
    work: int


class WindowSearch:
    """Consecutive `nodes` of an order, which start with `live` bytes in use."""

    def __init__(self, problem: Problem, nodes: Sequence[int], rank: Sequence[int], live: int):
        self.nodes, self._live = nodes, live
        start = min(rank[node] for node in nodes)
        local = {node: number for number, node in enumerate(nodes)}
        size = problem.size
        self._alloc = [problem.allocations[node] for node in nodes]
        #: For each node, the buffers it may free: (their users here, bytes, overwritten).
        self._frees: list[list[tuple[int, int, bool]]] = [[] for _ in nodes]
        for buffer in dict.fromkeys(b for node in nodes for b in problem.uses[node] if size[b]):
            users = problem.users[buffer]
            if all(rank[user] < start + len(nodes) for user in users):
                here = [local[user] for user in users if user in local]
                mask = sum(1 << user for user in here)
                for user in here:
                    overwrites = problem.in_place[nodes[user]] == buffer
                    self._frees[user].append((mask, size[buffer], overwrites))
        preds = [sorted({local[p] for p in problem.preds[node] if p in local}) for node in nodes]
        self._succs = invert(preds, len(nodes))
        lazy = [
            bool(self._alloc[n] and self._succs[n] and not preds[n] and not self._frees[n])
            for n in range(len(nodes))
        ]
        self._lazy = [[pred for pred in before if lazy[pred]] for before in preds]
        self._needs = [sum(1 << pred for pred in before if not lazy[pred]) for before in preds]
        for node in range(len(nodes)):
            if lazy[node]:
                self._succs[node] = []
        self._first = sum(
            1 << n for n, needs in enumerate(self._needs) if not needs and not lazy[n]
        )
        self._next = [self._fused_successor(node, preds) for node in range(len(nodes))]

    def _fused_successor(self, node: int, preds: list[list[int]]) -> int:
        """Return the node to run straight after `node`, or -1."""
        if len(self._succs[node]) != 1 or self._lazy[node]:
            return -1
        following = self._succs[node][0]
        freed = sum(size for _, size, _ in self._frees[node])
        added = self._alloc[following] - sum(s for _, s, over in self._frees[following] if over)
        return (
            following
            if len(preds[following]) == 1 and freed <= min(self._alloc[node], added)
            else -1
        )

    def _run(self, state: State, node: int) -> State:
        peak, live, done, ready, trail = state
        for pred in self._lazy[node]:
            if not done >> pred & 1:
                live, done, trail = live + self._alloc[pred], done | 1 << pred, (trail, pred)
        done |= 1 << node
        during = live = live + self._alloc[node]
        for users, size, overwritten in self._frees[node]:
            if users & done == users:
                live -= size
                if overwritten:
                    during -= size
        ready ^= 1 << node
        for succ in self._succs[node]:
            if self._needs[succ] & done == self._needs[succ]:
                ready |= 1 << succ
        return State(during if during > peak else peak, live, done, ready, (trail, node))

    def _settle(self, state: State) -> tuple[State, list[tuple[int, State]], int]:
        """Run what costs nothing; return the state, the moves left in it, and the work done."""
        work = 0
        while True:
            moves, before = [], state.done
            for node in bits(state.ready):
                after = self._run(state, node)
                work += 1
                if after.live <= state.live and after.peak == state.peak:
                    state = after
                else:
                    moves.append((node, after))
            if state.done == before:
                return state, moves, work

    def search(self, floor: int, limit: int, width: int, budget: int) -> Found:
        """Look for the lowest peak below `limit`; any peak up to `floor` is as good as another."""
        count = len(self.nodes)
        levels: list[dict[int, State]] = [{} for _ in range(count + 1)]
        levels[0][0] = State(floor, self._live, 0, self._first, None)
        exact, work = True, 0
        for number, level in enumerate(levels[:-1]):
            states = sorted(level.values(), key=lambda state: (state.live, state.peak))
            level.clear()
            if len(states) > width:
                # Half by what is held now, half by the peak so far: either alone is too greedy.
                by_peak = sorted(states[width // 2 :], key=lambda state: state.peak)
                states, exact = states[: width // 2] + by_peak[: width - width // 2], False
            for state in states:
                state, moves, spent = self._settle(state)
                work += spent
                if state.done.bit_count() > number:
                    moves = [(-1, state)]
                for node, after in moves:
                    while node >= 0 and (node := self._next[node]) >= 0:
                        after = self._run(after, node)
                    target = levels[after.done.bit_count()]
                    known = target.get(after.done)
                    if after.peak < (known.peak if known else limit):
                        target[after.done] = after
            if work > budget:
                return Found(None, limit, False, work)
        if not levels[count]:
            return Found(None, limit, exact, work)
        (best,) = levels[count].values()
        order, trail = [], best.trail
        while trail:
            trail, node = trail
            order.append(self.nodes[node])
        return Found(order[::-1], best.peak, exact, work)

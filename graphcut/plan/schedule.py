"""An order of nodes with a low peak: good orders first, then a search where the peak is."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from graphcut import progress
from graphcut.plan.bound import lower_bound
from graphcut.plan.dag import Edges, invert, post_order, ranks
from graphcut.plan.memory import Problem, peak, timeline
from graphcut.plan.search import Stretch

#: Moves tried at an effort of 1.
WORK = 1_500_000
#: Nodes and edges visited for the lower bound at an effort of 1.
_BOUND_WORK = 300_000
#: A graph of up to this many nodes is searched to the end, with every byte counted.
EXACT = 28
#: The most nodes searched at once; a longer piece is taken in windows.
_WINDOW = 4000
#: In larger graphs, buffers this many times smaller than the largest count as nothing.
_CRUMB = 512


@dataclass(frozen=True)
class Schedule:
    order: list[int]
    peak: int
    #: No order has a lower peak. It equals `peak` when that is proved optimal.
    bound: int


def schedule(problem: Problem, starts: Sequence[Sequence[int]], effort: float = 1.0) -> Schedule:
    """Return the best order found, which is never worse than any of the valid `starts`."""
    if not len(problem):
        return Schedule([], 0, 0)
    small = len(problem) <= EXACT
    coarse = problem if small else problem.without_crumbs(max(problem.size) // _CRUMB)
    succs = invert(problem.preds, len(problem))
    leaves = [node for node in starts[0] if not succs[node]]
    orders = [*starts, post_order(leaves, problem.preds)]
    orders += [_eager(coarse, succs, order) for order in orders]
    order = list(min(orders, key=lambda order: peak(coarse, order)))
    tries = max(1, int(_BOUND_WORK * effort) // len(problem))
    bound = lower_bound(coarse, order, tries // 4 + 1)
    bound = _improve(coarse, order, bound, int(WORK * effort) * (20 if small else 1))
    best = min([*starts, order], key=lambda order: peak(problem, order))
    reached = peak(problem, best)
    if bound < reached:
        bound = max(bound, lower_bound(problem, best, tries))
    return Schedule(list(best), reached, bound)


def _eager(problem: Problem, succs: Edges, order: Sequence[int]) -> list[int]:
    """Return `order`, with each node that frees as much as it takes run as early as it can."""
    size, alloc = problem.size, problem.allocations()
    waiting = [len(preds) for preds in problem.preds]
    users = [len(nodes) for nodes in problem.users]
    done = bytearray(len(problem))
    result = []
    stack = [node for node in reversed(order) if not waiting[node]]

    def run(node: int) -> None:
        done[node] = 1
        result.append(node)
        for buffer in problem.uses[node]:
            users[buffer] -= 1
            if users[buffer] == 1:
                stack.extend(problem.users[buffer])
        for succ in succs[node]:
            waiting[succ] -= 1
            stack.append(succ)

    for planned in order:
        while stack:
            node = stack.pop()
            if not done[node] and not waiting[node]:
                freed = sum(size[buffer] for buffer in problem.uses[node] if users[buffer] == 1)
                overwrites = problem.in_place[node] >= 0 and users[problem.in_place[node]] == 1
                if not alloc[node] or overwrites or 2 * alloc[node] <= freed:
                    run(node)
        if not done[planned]:
            run(planned)
    return result


def waists(problem: Problem, order: Sequence[int]) -> list[int]:
    """Return the positions p such that a best order runs just `order[:p]` first.

    Those are the nodes that all others lead to or follow from. Nodes that take nothing and
    could run first do not stand in the way.
    """
    alloc = problem.allocations()
    idle = bytearray(len(problem))
    for node in order:
        idle[node] = not alloc[node] and all(idle[pred] for pred in problem.preds[node])
    kept = [(position, node) for position, node in enumerate(order) if not idle[node]]
    place = {node: number for number, (_, node) in enumerate(kept)}
    # Node i is a waist if no edge passes over it, counting edges from the start and to the end.
    latest_pred, earliest_succ = [-1] * len(kept), [len(kept)] * len(kept)
    for number, (_, node) in enumerate(kept):
        for pred in problem.preds[node]:
            if not idle[pred]:
                latest_pred[number] = max(latest_pred[number], place[pred])
                earliest_succ[place[pred]] = min(earliest_succ[place[pred]], number)
    forward = [0, *itertools.accumulate(earliest_succ, max)]
    backward = [*reversed([*itertools.accumulate(reversed(latest_pred), min)]), len(kept)]
    return [at + 1 for i, (at, _) in enumerate(kept) if forward[i] <= i <= backward[i + 1]]


def _improve(problem: Problem, order: list[int], bound: int, budget: int) -> int:
    """Search the fullest piece of `order` again and again, in place; return a lower bound."""
    edges = sorted({0, len(order), *waists(problem, order)})
    steps, rank = timeline(problem, order), ranks(order)
    live = _live_before(problem, order)
    heap = [
        (
            -max(steps[at : min(at + _WINDOW, end)]),
            at,
            min(at + _WINDOW, end),
            end - start <= _WINDOW,
            1,
        )
        for start, end in itertools.pairwise(edges)
        for at in range(start, end, _WINDOW)
    ]
    heapq.heapify(heap)
    work = 0
    while work < budget and (limit := -heap[0][0]) > bound:
        progress.step("searching for an order", work, budget)
        _, start, end, whole, width = heapq.heappop(heap)
        stretch = Stretch(problem, order[start:end], rank, live[start])
        found = stretch.search(bound, limit, width, budget - work)
        work += found.work + 4 * (end - start)
        if found.order:
            order[start:end], limit = found.order, found.peak
        if found.exact:
            if not whole:
                break
            bound = max(bound, limit)
        heapq.heappush(heap, (-limit, start, end, whole, width * 4))
    return bound


def _live_before(problem: Problem, order: Sequence[int]) -> list[int]:
    rank = ranks(order)
    change = [0, *map(problem.allocations().__getitem__, order)]
    for buffer, users in enumerate(problem.users):
        if users:
            change[max(rank[user] for user in users) + 1] -= problem.size[buffer]
    return list(itertools.accumulate(change))

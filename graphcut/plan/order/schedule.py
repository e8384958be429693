"""An order of nodes with a low peak: good orders first, then a search where the peak is."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from graphcut import progress
from graphcut.plan.dag import Edges, invert, post_order, ranks, stable_order
from graphcut.plan.liveness import Problem, peak, simulate
from graphcut.plan.order.bound import lower_bound
from graphcut.plan.order.search import WindowSearch

#: Moves tried at an effort of 1.
WORK = 1_500_000
#: Nodes and edges visited for the lower bound at an effort of 1.
_BOUND_WORK = 300_000
#: The bound before the search only tells it when to stop, and does this many times less work.
_FIRST_BOUND = 4
#: A graph of up to this many nodes is searched to the end, with every byte counted.
EXACT = 28
#: How many nodes on each side of the peak are searched at first, and the most searched at once.
_RADIUS, _WINDOW = 32, 4096
#: In larger graphs, buffers this many times smaller than the largest count as nothing.
_NEGLIGIBLE = 512
#: A node with more predecessors than this is never contracted, or its edges would multiply.
_FAN = 8
#: Running a node early is safest if it frees twice what it takes, and at times pays if it frees
#: just as much. Both are tried.
_GAINS = (2, 1)
#: An exact search may do this many times the work, which is little on so small a graph.
_EXACT_WORK = 20
#: Setting up a window costs about as much as this many moves for each of its nodes.
_SETUP_WORK = 8
#: The beam's width at first. It grows fourfold after each search that finds nothing.
_BEAM = 4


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
    rounded = problem if small else problem.without_small_buffers(max(problem.size) // _NEGLIGIBLE)
    coarse, nodes = contract(rounded, starts[0])
    number = {node: place for place, node in enumerate(nodes)}
    succs = invert(coarse.preds, len(coarse))
    orders = [[number[node] for node in start if node in number] for start in starts]
    orders.append(post_order((node for node in orders[0] if not succs[node]), coarse.preds))
    orders += [_eager(coarse, succs, order, gain) for gain in _GAINS for order in orders]
    order = min(orders, key=lambda order: peak(coarse, order))
    tries = max(1, int(_BOUND_WORK * effort) // len(problem))
    bound = lower_bound(coarse, order, tries // _FIRST_BOUND + 1)
    if order:
        # A small graph gets the full effort for its proof only when that is asked for.
        work = WORK * effort * (_EXACT_WORK if small and effort >= 1 else 1)
        bound = _improve(coarse, order, bound, int(work))
    light = [node for node in starts[0] if node not in number]
    found = stable_order(problem.preds, light + [nodes[place] for place in order])
    best = min([*starts, found], key=lambda order: peak(problem, order))
    reached = peak(problem, best)
    if bound < reached:
        bound = max(bound, lower_bound(problem, best, tries))
    return Schedule(list(best), reached, bound)


def contract(problem: Problem, order: Sequence[int]) -> tuple[Problem, list[int]]:
    """Contract the nodes that are best run as soon as they can; return which nodes are left.

    Those take no memory, and either need none or follow a single node, as a Shape does.
    """
    size, alloc = problem.size, problem.allocations
    nodes: list[int] = []
    preds: list[list[int]] = []
    uses: list[list[int]] = []
    frontier: dict[int, list[int]] = {}  # the nearest nodes left, at or before each node
    for node in order:
        before = sorted({other for pred in problem.preds[node] for other in frontier[pred]})
        needs = [buffer for buffer in problem.uses[node] if size[buffer]]
        follows = len(before) == 1 and problem.in_place[nodes[before[0]]] not in needs
        if not alloc[node] and (follows or (not needs and len(before) <= _FAN)):
            frontier[node] = before
            if needs:
                uses[before[0]] = list(dict.fromkeys(uses[before[0]] + needs))
        else:
            frontier[node] = [len(nodes)]
            nodes.append(node)
            preds.append(before)
            uses.append(needs)
    makes, in_place = [problem.makes[n] for n in nodes], [problem.in_place[n] for n in nodes]
    return Problem(preds, size, makes, uses, invert(uses, len(size)), in_place), nodes


def _eager(problem: Problem, succs: Edges, order: Sequence[int], gain: int) -> list[int]:
    """Return `order`, with each node that frees `gain` times what it takes run as early as it can."""
    size, alloc = problem.size, problem.allocations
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
                if not alloc[node] or overwrites or gain * alloc[node] <= freed:
                    run(node)
        if not done[planned]:
            run(planned)
    return result


def cut_vertices(preds: Edges, order: Sequence[int]) -> list[int]:
    """Return the positions of the nodes that every order passes at the same point."""
    rank, size = ranks(order), len(order)
    # No edge may pass over such a node, counting edges from the start and to the end.
    latest_pred, earliest_succ = [-1] * size, [size] * size
    for place, node in enumerate(order):
        for pred in preds[node]:
            latest_pred[place] = max(latest_pred[place], rank[pred])
            earliest_succ[rank[pred]] = min(earliest_succ[rank[pred]], place)
    forward = [0, *itertools.accumulate(earliest_succ, max)]
    backward = [*reversed([*itertools.accumulate(reversed(latest_pred), min)]), size]
    return [place for place in range(size) if forward[place] <= place <= backward[place + 1]]


def _improve(problem: Problem, order: list[int], bound: int, budget: int) -> int:
    """Search around the fullest step of `order` again and again, in place; return a lower bound.

    The window and the beam grow for as long as nothing better is found. An exact search of all
    that lies between two cut vertices proves that no order of the whole is lower.
    """
    edges = sorted({0, len(order), *(place + 1 for place in cut_vertices(problem.preds, order))})
    rank = ranks(order)
    steps, live = [0] * len(order), [0] * (len(order) + 1)
    fullest: list[tuple[int, int]] = []

    def record(start: int, end: int) -> None:
        for place in range(start, end):
            rank[order[place]] = place
        uses = (buffer for node in order[start:end] for buffer in problem.uses[node])
        last = {b: max(problem.users[b], key=rank.__getitem__) for b in dict.fromkeys(uses)}
        for place, used in enumerate(simulate(problem, order[start:end], last, live[start]), start):
            steps[place], live[place + 1] = used
            heapq.heappush(fullest, (-steps[place], place))

    record(0, len(order))
    work = failures = 0
    while work < budget:
        while steps[fullest[0][1]] != -fullest[0][0]:
            heapq.heappop(fullest)
        place = fullest[0][1]
        if steps[place] <= bound:
            break
        progress.step("searching for an order", work, budget)
        segment = bisect.bisect(edges, place)
        radius = min(_RADIUS << failures // 2, _WINDOW // 2)
        start, end = max(edges[segment - 1], place - radius), min(edges[segment], place + radius)
        window = WindowSearch(problem, order[start:end], rank, live[start])
        found = window.search(bound, steps[place], _BEAM << 2 * failures, budget - work)
        work += found.work + _SETUP_WORK * (end - start)
        failures = 0 if found.order else failures + 1
        if found.order:
            order[start:end] = found.order
            record(start, end)
        if found.exact and [start, end] == edges[segment - 1 : segment + 1]:
            bound = max(bound, found.peak)
        elif found.exact and radius == _WINDOW // 2 and not found.order:
            break
    return bound

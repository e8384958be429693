"""A peak that no order can beat."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from graphcut.plan.dag import Edges, invert, reach
from graphcut.plan.liveness import Problem, timeline
from graphcut.plan.mincut import EARLY, LATE, MinCut


def least_during(problem: Problem, succs: Edges, node: int) -> int:
    """Return the fewest bytes in use while `node` runs, over all orders: a minimum cut."""
    early, late = reach([node], problem.preds) - {node}, reach([node], succs)

    def side(other: int) -> Hashable:
        return EARLY if other in early else LATE if other in late else other

    cut = MinCut()
    for other, preds in enumerate(problem.preds):
        if other in late:
            continue
        for pred in preds if other not in early else ():
            cut.order(side(pred), other)
        for buffer in problem.makes[other]:
            users = problem.users[buffer]
            overwrites = buffer == problem.in_place[node]
            sides = [side(user) for user in users if not (overwrites and user == node)]
            cut.value(side(other), sides if users else [LATE], problem.size[buffer])
    return cut.solve()[0] + sum(problem.size[buffer] for buffer in problem.makes[node])


def lower_bound(problem: Problem, order: Sequence[int], tries: int) -> int:
    """Return the best of the cuts around the `tries` nodes at which `order` is fullest."""
    succs = invert(problem.preds, len(problem))
    steps = sorted(zip(timeline(problem, order), order, strict=True), reverse=True)
    # What nothing frees is all held at the end.
    bound = sum(problem.size[b] for made in problem.makes for b in made if not problem.users[b])
    for during, node in steps[:tries]:
        if during <= bound:
            break
        bound = max(bound, least_during(problem, succs, node))
    return bound

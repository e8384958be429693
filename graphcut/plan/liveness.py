"""How much memory an order of nodes takes. Inputs and weights are not counted."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from graphcut.plan.dag import Dag, Edges, invert, stable_order


@dataclass(frozen=True)
class Problem:
    """Nodes that make and use buffers. A buffer has the number of the value that allocates it."""

    preds: Edges
    size: Sequence[int]
    makes: Edges
    #: The buffers that each node needs; one is freed after the last of them. A buffer that no
    #: node lists is held to the end.
    uses: Edges
    users: Edges
    #: The buffer that each node overwrites if it is its last user, or -1.
    in_place: Sequence[int]

    def __len__(self) -> int:
        return len(self.preds)

    def allocations(self) -> list[int]:
        size = self.size
        return [sum(size[buffer] for buffer in made) for made in self.makes]

    def without_small_buffers(self, limit: int) -> Problem:
        """Return the problem with buffers of at most `limit` bytes counted as nothing."""
        return replace(self, size=[size if size > limit else 0 for size in self.size])


def build_problem(
    dag: Dag,
    size: Sequence[int],
    aliases: Mapping[int, int],
    in_place: Mapping[int, int],
    released: Collection[int] = (),
) -> Problem:
    """`aliases` and `in_place` give, for a node, the value whose buffer its first output takes.

    Outputs and unread values are held to the end, but for the unread values in `released`.
    """
    returned = set(dag.outputs)
    buffer = [-1] * dag.values
    makes: list[list[int]] = [[] for _ in dag.reads]
    for node in stable_order(dag.preds):
        for position, value in enumerate(dag.writes[node]):
            if position == 0 and node in aliases and value not in returned:
                buffer[value] = buffer[aliases[node]]
            else:
                buffer[value] = value
                makes[node].append(value)
    unread = [value for value, readers in enumerate(dag.readers) if not readers]
    held = {-1, *(buffer[v] for v in (*returned, *(v for v in unread if v not in released)))}
    needs = [[buffer[value] for value in values] for values in dag.reads]
    for value in unread:
        if dag.producer[value] >= 0:
            needs[dag.producer[value]].append(buffer[value])
    uses = [[b for b in dict.fromkeys(buffers) if b not in held] for buffers in needs]
    overwrites = [-1] * len(dag)
    for node, value in in_place.items():
        first, source = dag.writes[node][0], buffer[value]
        if source not in held and first not in returned and size[source] == size[first]:
            overwrites[node] = source
    return Problem(dag.preds, size, makes, uses, invert(uses, dag.values), overwrites)


def timeline(problem: Problem, order: Iterable[int]) -> list[int]:
    """Return the bytes in use while each node of `order` runs."""
    size, waiting = problem.size, [len(users) for users in problem.users]
    steps, live = [], 0
    for node in order:
        for buffer in problem.makes[node]:
            live += size[buffer]
        during = live
        for buffer in problem.uses[node]:
            waiting[buffer] -= 1
            if not waiting[buffer]:
                live -= size[buffer]
                if buffer == problem.in_place[node]:
                    during -= size[buffer]
        steps.append(during)
    return steps


def peak(problem: Problem, order: Iterable[int]) -> int:
    return max(timeline(problem, order), default=0)


def timeline_with_reuse(
    problem: Problem,
    order: Sequence[int],
    shape: Sequence[Hashable | None],
    held: Iterable[int] = (),
) -> list[int]:
    """Return the timeline under onnxruntime's planner.

    It hands a freed buffer to the next value of the same `shape`, and holds it in between.
    """
    size, waiting = problem.size, [len(users) for users in problem.users]
    for buffer in held:
        waiting[buffer] += 1
    change = [0] * (len(order) + 1)
    spare: dict[Hashable, list[int]] = {}  # when each buffer of a shape was freed
    for step, node in enumerate(order):
        overwritten = problem.in_place[node]
        if overwritten >= 0 and waiting[overwritten] != 1:
            overwritten = -1
        for buffer in problem.makes[node][overwritten >= 0 :]:
            freed = spare.get(shape[buffer])
            change[freed.pop() if freed else step] += size[buffer]
        for buffer in problem.uses[node]:
            waiting[buffer] -= 1
            if not waiting[buffer] and buffer != overwritten:
                change[step + 1] -= size[buffer]
                if shape[buffer] is not None:
                    spare.setdefault(shape[buffer], []).append(step + 1)
    steps, live = [], 0
    for delta in change[:-1]:
        live += delta
        steps.append(live)
    return steps

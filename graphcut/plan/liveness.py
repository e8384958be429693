"""Liveness: how much memory an order of nodes takes. Inputs and weights are not counted."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from graphcut.plan.dag import Dag, Edges, invert, stable_order


@dataclass(frozen=True)
class Problem:
    """Nodes that make and use buffers. A buffer has the number of the value that allocates it.

    Higher numbers than any value's are scratch buffers, which live while one node runs.
    """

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

    @cached_property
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
    scratch: Mapping[int, int] | None = None,
) -> Problem:
    """`aliases` and `in_place` give, for a node, the value whose buffer its first output takes.

    Outputs and unread values are held to the end, but for the unread values in `released`.
    `scratch` gives the bytes that a node needs while it runs, such as the peak of its body.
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
    sizes = list(size)
    for node, extra in (scratch or {}).items():
        makes[node].append(len(sizes))
        uses[node].append(len(sizes))
        sizes.append(extra)
    # A tuple takes half the memory of a list that was appended to.
    made, used, users = (list(map(tuple, e)) for e in (makes, uses, invert(uses, len(sizes))))
    return Problem(dag.preds, sizes, made, used, users, overwrites)


def last_users(problem: Problem, order: Iterable[int]) -> dict[int, int]:
    """Return the last node of `order` that needs each buffer."""
    uses = problem.uses
    return {buffer: node for node in order for buffer in uses[node]}


def simulate(
    problem: Problem, order: Iterable[int], freed_by: Mapping[int, int], live: int = 0
) -> Iterator[tuple[int, int]]:
    """Yield the bytes in use while each node of `order` runs, and after it.

    `live` bytes are in use at the start. `freed_by` gives the node after which a buffer is
    freed; any other buffer is held.
    """
    size, uses, in_place, freer = problem.size, problem.uses, problem.in_place, freed_by.get
    allocations = problem.allocations
    for node in order:
        during = live = live + allocations[node]
        for buffer in uses[node]:
            if freer(buffer) == node:
                live -= size[buffer]
                if buffer == in_place[node]:
                    during -= size[buffer]
        yield during, live


def timeline(problem: Problem, order: Sequence[int]) -> list[int]:
    """Return the bytes in use while each node of `order` runs."""
    return [during for during, _ in simulate(problem, order, last_users(problem, order))]


def peak(problem: Problem, order: Sequence[int]) -> int:
    return max(timeline(problem, order), default=0)


def timeline_with_reuse(
    problem: Problem,
    order: Sequence[int],
    pool: Mapping[int, Hashable],
    held: Iterable[int] = (),
) -> list[int]:
    """Return the timeline under onnxruntime's allocation planner.

    It hands a freed buffer to the next one of the same `pool`, and holds it in between.
    """
    freed_by = last_users(problem, order)
    for buffer in held:
        freed_by.pop(buffer, None)
    size, makes, uses, in_place = problem.size, problem.makes, problem.uses, problem.in_place
    change = [0] * len(order)  # in the bytes that wait in pools
    spare: dict[Hashable, list[int]] = {}  # the steps since which each pool's buffers wait
    for step, node in enumerate(order if pool else ()):
        overwritten = in_place[node] if freed_by.get(in_place[node]) == node else -1
        for buffer in makes[node] if overwritten < 0 else makes[node][1:]:
            if buffer in pool and (since := spare.get(pool[buffer])):
                change[since.pop()] += size[buffer]
                change[step] -= size[buffer]
        for buffer in uses[node]:
            if buffer in pool and freed_by.get(buffer) == node and buffer != overwritten:
                spare.setdefault(pool[buffer], []).append(step + 1)
    steps = zip(simulate(problem, order, freed_by), itertools.accumulate(change), strict=True)
    return [during + waiting for (during, _), waiting in steps]


def live_ranges(problem: Problem, order: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Return the first and the last step of `order` at which each buffer counts."""
    freed_by, step_of = last_users(problem, order), {node: at for at, node in enumerate(order)}
    ranges = {}
    for step, node in enumerate(order):
        for buffer in problem.makes[node]:
            freer = freed_by.get(buffer)
            overwritten = freer is not None and problem.in_place[freer] == buffer
            ranges[buffer] = step, len(order) - 1 if freer is None else step_of[freer] - overwritten
    return ranges

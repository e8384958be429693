"""Orders in which nodes may run more than once. A node reads the latest copy of each value."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from graphcut.plan.dag import Dag, reach
from graphcut.plan.liveness import Problem, build_problem, timeline, timeline_with_reuse

#: A cheap value is recomputed through at most this many nodes.
_DEPTH = 8
#: A value below this share of the peak saves too little to be worth recomputing.
_WORTH_REMAKING = 0.02


@dataclass(frozen=True)
class Graph:
    dag: Dag
    size: Sequence[int]
    aliases: Mapping[int, int]
    in_place: Mapping[int, int]
    time: Sequence[float]
    #: Nodes that may run only once, such as random ones.
    once: Collection[int]
    #: The values of one pool pass their buffers on; empty for a runtime that does no such thing.
    pools: Mapping[int, Hashable]
    #: What a node needs while it runs, beyond its outputs.
    scratch: Mapping[int, int]

    def problem(self, size: Sequence[int]) -> Problem:
        """Return the graph with these sizes, and with unread values freed at once."""
        everything = range(self.dag.values)
        return build_problem(self.dag, size, self.aliases, self.in_place, everything, self.scratch)


@dataclass(frozen=True)
class Plan:
    sequence: list[int]
    peak: int
    #: The peak if no buffer were held for reuse. A new order can undo some of the difference.
    bare_peak: int
    added_time: float
    #: Whether it is to be written so that no buffer is held for reuse.
    unpooled: bool = False

    @property
    def merit(self) -> int:
        """The rank of a plan, lowest first: between its peaks with and without buffer reuse."""
        return self.peak + self.bare_peak


def unrolled(graph: Graph, sequence: Sequence[int]) -> tuple[Dag, Problem]:
    """Return the graph with a node for each step. A copy's values get new numbers."""
    dag = graph.dag
    latest, size = list(range(dag.values)), list(graph.size)
    reads, writes, aliases, in_place = [], [], {}, {}
    done = set()
    for step, node in enumerate(sequence):
        reads.append([latest[value] for value in dag.reads[node]])
        if node in graph.aliases:
            aliases[step] = latest[graph.aliases[node]]
        if node in graph.in_place:
            in_place[step] = latest[graph.in_place[node]]
        for value in dag.writes[node] if node in done else ():
            latest[value] = len(size)
            size.append(size[value])
        writes.append([latest[value] for value in dag.writes[node]])
        done.add(node)
    steps = Dag(reads, writes, len(size), dag.outputs)
    scratch = {at: graph.scratch[node] for at, node in enumerate(sequence) if node in graph.scratch}
    return steps, build_problem(steps, size, aliases, in_place, range(len(size)), scratch)


def make_plan(graph: Graph, sequence: Sequence[int]) -> Plan:
    """Return the plan, without the copies that nothing reads."""
    dag = graph.dag
    first = {node: step for step, node in reversed(list(enumerate(sequence)))}
    wanted: set[int] = set()
    kept, added = [], 0.0
    for step in reversed(range(len(sequence))):
        node = sequence[step]
        if step != first[node]:
            if node in graph.once or wanted.isdisjoint(dag.writes[node]):
                continue
            added += graph.time[node]
        wanted.difference_update(dag.writes[node])
        wanted.update(dag.reads[node])
        kept.append(node)
    kept.reverse()
    steps, problem = unrolled(graph, kept)
    pools = {
        copy: graph.pools[value]
        for node, copies in zip(kept, steps.writes, strict=True)
        for value, copy in zip(dag.writes[node], copies, strict=True)
        if value in graph.pools
    }
    order = range(len(kept))
    reusing = max(timeline_with_reuse(problem, order, pools), default=0)
    return Plan(kept, reusing, max(timeline(problem, order), default=0), added)


def cheap_plans(
    graph: Graph, order: Sequence[int], cheap: Collection[int], tries: int
) -> list[Plan]:
    """Greedily rematerialise the value that is live across the peak and saves the most."""
    plans = [make_plan(graph, order)]
    for _ in range(tries):
        sequence = plans[-1].sequence
        steps, problem = unrolled(graph, sequence)
        used = timeline(problem, range(len(sequence)))
        peak = used.index(max(used))
        waiting = {
            buffer: min(user for user in users if user > peak)
            for buffer, users in enumerate(problem.users)
            if buffer < steps.values
            and users
            and steps.producer[buffer] < peak < max(users)
            and peak not in users
        }
        best: tuple[int, int, list[int]] | None = None
        is_cheap = [node in cheap for node in sequence[:peak]]
        for buffer, next_use in waiting.items():
            if problem.size[buffer] > used[peak] * _WORTH_REMAKING and (
                found := _rematerialise(steps, problem, is_cheap, buffer, peak)
            ):
                best = max(best or (0, 0, []), (found[0], next_use, found[1]))
        if not best:
            break
        _, next_use, again = best
        plans.append(
            make_plan(
                graph, [*sequence[:next_use], *(sequence[s] for s in again), *sequence[next_use:]]
            )
        )
    return plans


def _rematerialise(
    steps: Dag, problem: Problem, cheap: list[bool], buffer: int, peak: int
) -> tuple[int, list[int]] | None:
    """Return the bytes saved at the peak by making `buffer` again, and the steps that do it."""
    maker = steps.producer[buffer]
    views = reach(
        [maker],
        steps.succs,
        lambda s: s < peak and not problem.makes[s] and buffer in problem.uses[s],
    )
    again, best = set(views), None
    while len(again) <= _DEPTH + len(views) and all(cheap[step] for step in again):
        # The copies extend the live ranges of their operands.
        made = {b for step in again for b in problem.makes[step]}
        extended = {
            b
            for step in again
            for b in problem.uses[step]
            if b not in made and max(problem.users[b]) < peak
        }
        saved = problem.size[buffer] - sum(problem.size[b] for b in extended)
        if saved > (best[0] if best else 0):
            best = saved, sorted(again)
        if not extended:
            break
        largest = max(sorted(extended), key=problem.size.__getitem__)
        made_or_viewed = {s for s in problem.users[largest] if not problem.makes[s]}
        again = reach(again, steps.sources, made_or_viewed.__contains__) | {steps.producer[largest]}
    return best

"""Finding a forward sweep, and the later readers of its values, in a graph's structure."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from graphcut.plan.dag import Dag, post_order, reach
from graphcut.plan.linearize import CUT_WIDTHS, handed_on, linearize, spans, thin
from graphcut.plan.liveness import Problem, last_users, simulate
from graphcut.plan.recompute.repeat import Graph, Plan, make_plan
from graphcut.plan.recompute.rotor import Block, Rotor, Step

#: Rotor's time grows with the cube of this.
MAX_BLOCKS = 100
#: Wider cuts are tried until the sweep has this many blocks to choose checkpoints from.
_FEWEST_BLOCKS = 4
#: A value counts as long-lived once it has waited for this share of the graph.
_LONG_WAIT = 1 / 20
#: An input that is read again within this share of the sweep is a residual, and not a mask.
_RESIDUAL_SPAN = 1 / 4
#: Rotor rounds each size up to a whole slot, so its largest budget needs this margin.
_ROUNDING = 1.25


def along_critical_path(dag: Dag) -> tuple[list[int], list[int]]:
    """Return an order that follows the longest path, and that path.

    Other nodes run just before they are needed, and an unread one as soon as it can.
    """
    depth = [0] * len(dag)
    for node, preds in enumerate(dag.preds):
        depth[node] = 1 + max((depth[pred] for pred in preds), default=0)
    visit = [sorted(set(preds), key=lambda pred: (-depth[pred], pred)) for preds in dag.preds]
    path = [depth.index(max(depth))]
    while visit[path[-1]]:
        path.append(visit[path[-1]][0])
    path.reverse()
    reached = [0] * len(dag)  # the last node of the path that each node waits for
    for place, node in enumerate(path):
        reached[node] = place
    for node, preds in enumerate(dag.preds):
        reached[node] = max([reached[node], *(reached[pred] for pred in preds)])
    leaves = [node for node in range(len(dag)) if not dag.succs[node]]
    return post_order(sorted([*path, *leaves], key=reached.__getitem__), visit), path


def turning_point(graph: Graph, order: Sequence[int], path: Sequence[int]) -> int:
    """Return the end of the forward sweep: where long-lived values take the most memory."""
    waits = [0] * graph.dag.values
    for value, (first, last) in spans(graph.dag, order).items():
        waits[value] = (
            graph.size[value]
            * min(last - first - 1, int(len(order) * _LONG_WAIT) + 1)
            * (last > first)
        )
    held, place = handed_on(graph.dag, order, waits), {node: at for at, node in enumerate(order)}
    return max(reversed(path), key=lambda node: held[place[node] + 1])


@dataclass(frozen=True)
class Sweep:
    """A chain: each block's forward nodes, the later nodes that read its state, and its sizes."""

    forward: list[list[int]]
    backward: list[list[int]]
    blocks: list[Block]

    def nodes(self, steps: Iterable[Step]) -> list[int]:
        return [
            n
            for kind, block in steps
            for n in (self.backward if kind == "back" else self.forward)[block]
        ]


def find_sweep(
    graph: Graph, order: Sequence[int], turn: int, side: Collection[int], inputs: set[int]
) -> Sweep:
    """Divide the ancestors of `turn` into blocks, and the rest into their backward steps."""
    dag = graph.dag
    ahead = reach([turn], dag.preds)
    forward, backward = [n for n in order if n in ahead], [n for n in order if n not in ahead]
    main = [0 if value in side else size for value, size in enumerate(graph.size)]
    load = [0.0, *itertools.accumulate(sum(main[v] for v in dag.writes[n]) + 1.0 for n in forward)]
    crossing = handed_on(dag, forward, main)
    # An input that is read again later, as by a first residual, passes the places in between.
    first_read: dict[int, int] = {}
    bypassed: set[int] = set()
    for place, node in enumerate(forward):
        for value in inputs.intersection(dag.reads[node]):
            since = first_read.setdefault(value, place)
            if place - since < int(len(forward) * _RESIDUAL_SPAN):
                bypassed.update(range(since + 1, place + 1))
    for width in CUT_WIDTHS:
        narrow = [p for p in linearize(dag, forward, side, width) if p not in bypassed]
        places = thin(narrow, load, crossing, MAX_BLOCKS - 2)
        if len(places) > _FEWEST_BLOCKS:
            break
    forward_steps = [forward[start:end] for start, end in itertools.pairwise(places)]
    block_of = {
        v: k
        for k, nodes in enumerate(forward_steps)
        for n in nodes
        for v in dag.writes[n]
        if main[v]
    }
    # A block's output is also at hand in the backward step of the next block.
    passed = {
        v
        for k, nodes in enumerate(forward_steps)
        for n in nodes
        for v in dag.reads[n]
        if block_of.get(v, k) < k
    }
    wishes = [
        [
            (block_of[v] + extra, main[v])
            for v in dag.reads[n]
            if v in block_of
            for extra in range(1 + (v in passed))
        ]
        for n in backward
    ]
    backward_steps: list[list[int]] = [[] for _ in forward_steps]
    for node, block in zip(backward, _assign_blocks(wishes, len(forward_steps)), strict=True):
        backward_steps[block].append(node)
    problem = graph.problem(main)
    return Sweep(
        forward_steps, backward_steps, _block_sizes(graph, problem, forward_steps, backward_steps)
    )


def _assign_blocks(wishes: list[list[tuple[int, int]]], count: int) -> list[int]:
    """Assign backward nodes to blocks in non-increasing order, maximising block-local reads."""
    events = [at for at, wish in enumerate(wishes) if wish]
    score, tables = [0] * count, []
    for at in events:
        # Suffix maximum over the blocks; ties go to the highest block.
        best = list(
            itertools.accumulate(((s, k) for k, s in reversed(list(enumerate(score)))), max)
        )[::-1]
        tables.append([came_from for _, came_from in best])
        score = [total for total, _ in best]
        for block, size in wishes[at]:
            score[block] += size
    block = max(range(count), key=lambda k: (score[k], k))
    chosen = []
    for table in reversed(tables):
        chosen.append(block)
        block = table[block]
    chosen = [count - 1, *reversed(chosen)]
    return [chosen[bisect.bisect(events, at)] for at in range(len(wishes))]


def _block_sizes(
    graph: Graph, problem: Problem, forward_steps: list[list[int]], backward_steps: list[list[int]]
) -> list[Block]:
    size, users = problem.size, problem.users

    def run(nodes: list[int], live: dict[int, int], lasting: Collection[int]) -> int:
        """Run `nodes` on the buffers in `live`, in place; return the most in use."""
        before = sum(live.values())
        live |= {buffer: size[buffer] for node in nodes for buffer in problem.makes[node]}
        last = last_users(problem, nodes).items()
        freed_by = {
            buffer: node for buffer, node in last if buffer in live and buffer not in lasting
        }
        for buffer in freed_by:
            del live[buffer]
        return max([before, *(used for used, _ in simulate(problem, nodes, freed_by, before))])

    backward_of = {node: k for k, nodes in enumerate(backward_steps) for node in nodes}
    forward_of = {node: k for k, nodes in enumerate(forward_steps) for node in nodes}
    blocks = []
    returned: dict[int, int] = {}  # what backward steps have made and not yet freed
    for k in reversed(range(len(forward_steps))):
        made = [buffer for node in forward_steps[k] for buffer in problem.makes[node]]
        output = {b for b in made if any(forward_of.get(user, k) > k for user in users[b])}
        saved = output | {b for b in made if any(user in backward_of for user in users[b])}
        passing: dict[int, int] = {}
        state: dict[int, int] = {}
        pass_peak = run(forward_steps[k], passing, output)
        keep_peak = run(forward_steps[k], state, saved)
        incoming = sum(returned.values())
        needed = {b for node in backward_steps[k] for b in problem.uses[node]}
        live = returned | {b: s for b, s in state.items() if b in needed}
        later = {
            b
            for b in needed
            if b not in state and any(backward_of.get(user, k) < k for user in users[b])
        }
        back_peak = run(backward_steps[k], live, later)
        returned = {b: s for b, s in live.items() if b not in state}
        time = sum(graph.time[node] for node in forward_steps[k])
        blocks.append(
            Block(
                time,
                sum(passing.values()),
                sum(state.values()),
                pass_peak,
                keep_peak,
                incoming,
                back_peak,
            )
        )
    return blocks[::-1]


def rotor_plans(graph: Graph, sweep: Sweep, most: int) -> list[Plan]:
    """Return the solver's plans for up to `most` budgets at which its time changes."""
    blocks = sweep.blocks
    states = itertools.accumulate((block.state for block in blocks), initial=0)
    plenty = max(
        held + max(b.keep_peak + blocks[-1].incoming, b.back_peak)
        for held, b in zip(states, blocks, strict=False)
    )
    plans: list[Plan] = []
    top = int(plenty * _ROUNDING) + 1
    for _ in range(2):  # the second time with finer slots, where a slot matters most
        rotor = Rotor(blocks, top)
        times = rotor.times.tolist()
        steps = [
            free
            for free, time in enumerate(times)
            if time < (times[free - 1] if free else float("inf"))
        ]
        picks = dict.fromkeys([*steps[:: len(steps) * 2 // most + 1], *steps[-1:]])
        plans += [make_plan(graph, sweep.nodes(rotor.sequence(free))) for free in picks]
        if not steps or (top := 2 * steps[0] * rotor.slot) > plenty:
            break
    return plans

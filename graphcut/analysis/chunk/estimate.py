"""The memory and time of a region, for each number of slices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.region import LoopPlan, Region
from graphcut.analysis.chunk.style import Form, Forms
from graphcut.ir.ops import op_of
from graphcut.plan.chunk.cover import Option, Span
from graphcut.plan.liveness import last_users, simulate

#: Starting a node and waking its threads takes as long as reading this many elements.
_NODE_TIME = 6000
#: The nodes that each trip needs for itself, and for each tensor that it cuts or keeps.
_TRIP_NODES, _CUT_NODES = 4, 1
#: The numbers of slices that are tried grow by this factor, up to the most.
_TRIPS_STEP, _MOST_TRIPS = 1.3, 256
#: Unrolling may write this many nodes for one loop.
_MOST_UNROLLED = 4000
#: Slicing a body again is expected to leave these shares of its peak, and to add these of its time.
_NESTED = ((1 / 2, 0.08), (1 / 4, 0.12))


def span_of(flow: Dataflow, region: Region, style: Forms, penalty: float) -> Span[Region] | None:
    """Return the region's options. A trip's memory is taken to be in proportion to its window."""
    problem, members, size = flow.problem, region.members, flow.problem.size
    made = {buffer for node in members for buffer in problem.makes[node]}
    in_loops = [[*loop.nodes, *loop.reductions] for loop in region.loops]
    turns = itertools.zip_longest(region.whole, in_loops, fillvalue=())
    order = [node for whole, inside in turns for node in (*whole, *inside)]
    # A loop holds what it reads until it ends, so buffers are freed by turns and not by nodes.
    freed_by = {
        buffer: node
        for buffer, node in last_users(problem, order).items()
        if flow.place[flow.freed_by[buffer]] < region.end
    }
    last_turn = {node: turn for turn, inside in enumerate(in_loops) for node in inside}
    live, floor, loops, done = flow.live[region.start], 0, [], set[int]()
    for turn, whole in enumerate(region.whole):
        for during, after in simulate(problem, whole, freed_by, live):
            floor, live = max(floor, during), after
        if turn == len(region.loops):
            break
        loop = region.loops[turn]
        if not (form := style.form(flow, region, loop)):
            return None
        freed = sum(
            size[buffer]
            for buffer, node in freed_by.items()
            if last_turn.get(node) == turn and buffer not in made
        )
        loops.append(list(_options(flow, region, loop, form, live, freed, done)))
        done.update(loop.nodes)
        reduced = (flow.output(n, 0) for n in loop.reductions if not members[n].outputs)
        live += sum(map(flow.bytes, (*(value for value, _ in loop.results), *reduced))) - freed
    return Span(region.start, region.end, floor, loops, penalty, region) if all(loops) else None


def _body_peaks(flow: Dataflow, loop: LoopPlan) -> dict[int, int]:
    """Return the peak of each level of a trip whose window is the whole."""
    problem, order = flow.problem, [*loop.nodes, *loop.reductions]
    step_of = {node: step for step, node in enumerate(order)}
    kept = {value for value, _ in loop.results}
    own = {buffer for node in loop.nodes for buffer in problem.makes[node]} - kept
    freed_by = {b: node for b, node in last_users(problem, order).items() if b in own}
    change = [0] * (len(order) + 1)  # in the bytes of the inputs' slices
    for value, _ in loop.inputs:
        steps = [step_of[node] for node in flow.index.dag.readers[value] if node in step_of]
        if steps:
            change[min(steps)] += flow.bytes(value)
            change[max(steps) + 1] -= flow.bytes(value)
    timeline = [during for during, _ in simulate(problem, loop.nodes, freed_by)]
    # A part of a reduction crops its input, and may centre and square it.
    for node in loop.reductions:
        timeline.append(3 * flow.bytes(flow.input(node, 0)))
    peaks: dict[int, int] = {}
    for during, cut, level in zip(
        timeline, itertools.accumulate(change), loop.windows.levels, strict=False
    ):
        peaks[level] = max(peaks.get(level, 0), during + cut)
    return peaks


def _trip_counts(units: int, most: int) -> Iterator[tuple[int, int]]:
    """Yield numbers of trips, each with the units of its longest core."""
    trips = 2
    while trips <= min(units, most):
        core = -(-units // trips)
        yield -(-units // core), core
        if core == 1:
            return
        trips = min(max(math.ceil(trips * _TRIPS_STEP), -(-units // (core - 1))), units)


def _options(
    flow: Dataflow,
    region: Region,
    loop: LoopPlan,
    form: Form,
    live: int,
    freed: int,
    done: set[int],
) -> Iterator[Option]:
    """`live` bytes are in use before the loop, of which its end frees `freed`."""
    windows, peaks = loop.windows, _body_peaks(flow, loop)
    times, repeated, per_trip = dict.fromkeys(windows.levels, 0.0), 0.0, 0.0
    for node, level in zip(loop.nodes, windows.levels, strict=False):
        times[level] += flow.time[node]
        repeated += flow.time[node] * (node in done)
        if op_of(flow.index.nodes[node]).cost:  # it reads its weights or keys again in each trip
            sliced = {value for value, _ in region.members[node].inputs.values()}
            whole = (value for value in flow.index.dag.reads[node] if value not in sliced)
            per_trip += _elements(flow, list(whole))
    cuts = len(loop.inputs) + len(loop.results) + 4 * len(loop.reductions)
    nodes = len(loop.nodes) + _TRIP_NODES + _CUT_NODES * cuts
    per_trip += _NODE_TIME * nodes
    results = [value for value, _ in loop.results]
    sizes, joined = list(map(flow.bytes, results)), _elements(flow, results)
    copied = 2 * (_elements(flow, [value for value, _ in loop.inputs]) + 2 * joined)
    copied += 3 * _elements(flow, [flow.input(node, 0) for node in loop.reductions])
    parts = sum(
        flow.bytes(flow.output(n, 0)) for n in loop.reductions if not region.members[n].outputs
    )
    unrolls = form in ("static", "unrolled")
    join = live - freed + sum(sizes) + max(sizes, default=0)
    if form == "stacked":  # the Loop joins while it still holds its inputs, and more copies follow
        join, copied = live + 2 * sum(sizes), copied + 8 * joined
    total, lowest = loop.units + windows.spare, math.inf
    for trips, core in _trip_counts(
        loop.units, _MOST_UNROLLED // nodes if unrolls else _MOST_TRIPS
    ):
        margins = windows.margins(core)
        share = {
            level: min((core + windows.spare + sum(margins[level]) / windows.unit) / total, 1)
            for level in times
        }
        body = max(peak * share[level] for level, peak in peaks.items())
        held = live + sum(sizes) * (1 - 1 / trips) + 2 * parts * trips
        added = repeated + copied + per_trip * trips
        for level, time in times.items():  # the first and the last window lack one margin
            added += (
                time * (trips - 1) * (windows.spare + sum(margins[level]) / windows.unit) / total
            )
        if (peak := int(max(held + body, join))) < lowest:
            lowest = peak
            yield Option(peak, added, trips)
        for left, more in _NESTED if core == 1 and windows.exact and not unrolls else ():
            if (peak := int(max(held + body * left, join))) < lowest:
                lowest = peak
                yield Option(peak, added + more * sum(times.values()), trips, int(peak - held))
        if held + body <= join:
            return


def _elements(flow: Dataflow, values: Sequence[int]) -> int:
    return sum(math.prod(flow.shape(value) or ()) for value in values)

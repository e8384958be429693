"""The memory and time of a region in each way of slicing it, for each number of slices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from graphcut.analysis.chunk.band_estimate import band_options
from graphcut.analysis.chunk.banded import Banded, banded
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.fallback import fallback_of, is_writable
from graphcut.analysis.chunk.overhead import (
    CACHED_COPY_TIME,
    COPY_TIME,
    NODE_TIME,
    cache_gain,
    cores,
    elements,
    net_time,
    time_per_trip,
)
from graphcut.analysis.chunk.region import Region, in_order
from graphcut.analysis.chunk.style import Form, Forms, Slicing, unrolls
from graphcut.analysis.chunk.windowed import LoopPlan, Windowed, windowed
from graphcut.plan.chunk.cover import Option, Span
from graphcut.plan.liveness import last_users, simulate

#: The nodes that each trip needs for itself, and for each reduction's parts.
_TRIP_NODES, _PART_NODES = 4, 4
#: Slicing a body again is expected to leave these shares of its peak, and to add these of its time.
_NESTED = ((1 / 2, 0.08), (1 / 4, 0.12))
#: Penalties, as shares of the whole time: for each numbered layer that a region crosses into, and
#: for unrolling an axis of unknown length.
_CROSSING, _UNROLLING = 0.01, 0.02
#: A node takes about 4 KiB of a session, which a process weighs as it does half as many of its peak.
_NODE_BYTES = 2048


def slicings(flow: Dataflow, region: Region, bands: bool = True) -> Iterator[Slicing]:
    if plan := windowed(flow, region):
        yield plan
    if bands:
        yield from banded(flow, region)


def spans_for(
    flow: Dataflow, region: Region, style: Forms, crossings: int, bands: bool
) -> Iterator[Span[Slicing]]:
    for slicing in slicings(flow, region, bands):
        if not (forms := style.of(flow, slicing)):
            continue
        fallback = fallback_of(flow, slicing, forms, style)
        if not is_writable(flow, slicing, forms, fallback):
            continue
        in_branch = bool(fallback and fallback.needed)
        if isinstance(slicing, Banded):
            floor, options = band_options(flow, slicing, unrolls(forms[0]), in_branch)
            loops: Sequence[Sequence[Option]] = [options]
        else:
            floor, loops = _window_options(flow, slicing, forms, in_branch)
        if style.lean:
            loops = [list(map(_with_nodes, options)) for options in loops]
        # A Loop needs no more memory for a longer input, and keeps the file small.
        loses_loop = fallback is not None and any(map(unrolls, forms))
        penalty = (crossings * _CROSSING + loses_loop * _UNROLLING) * flow.total_time
        if all(loops):
            yield Span(region.start, region.end, floor, loops, penalty, slicing, crossings > 0)


def _with_nodes(option: Option) -> Option:
    return option._replace(peak=option.peak + option.unrolled_nodes * _NODE_BYTES)


def _window_options(
    flow: Dataflow, plan: Windowed, forms: Sequence[Form], in_branch: bool
) -> tuple[int, list[list[Option]]]:
    """Return the peak outside the loops, and each loop's options."""
    region, problem, size = plan.region, flow.problem, flow.problem.size
    made = {buffer for node in region.members for buffer in problem.makes[node]}
    in_loops = [[*loop.nodes, *loop.reductions] for loop in plan.loops]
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
        if turn == region.turns:
            break
        loop = plan.loops[turn]
        freed = sum(
            size[buffer]
            for buffer, node in freed_by.items()
            if last_turn.get(node) == turn and buffer not in made
        )
        early = 0 if in_branch else freed
        loops.append(list(_options(flow, region, loop, forms[turn], live, early, done)))
        done.update(loop.nodes)
        reduced = (flow.output(n, 0) for n in loop.reductions if not region.members[n].outputs)
        live += sum(map(flow.bytes, (*(value for value, _ in loop.results), *reduced))) - freed
    return floor, loops


def _body_peaks(flow: Dataflow, region: Region, loop: LoopPlan) -> dict[int, int]:
    """Return the peak of each level of a trip whose window is the whole."""
    problem, order = flow.problem, in_order(flow, region, loop.nodes, loop.reductions)
    step_of = {node: step for step, node in enumerate(order)}
    level_of = dict(zip([*loop.nodes, *loop.reductions], loop.windows.levels, strict=True))
    kept = {value for value, _ in loop.results}
    own = {buffer for node in loop.nodes for buffer in problem.makes[node]} - kept
    freed_by = {b: node for b, node in last_users(problem, order).items() if b in own}
    change = [0] * (len(order) + 1)  # in the bytes that the simulation does not see
    for value, _ in loop.inputs:
        steps = [step_of[node] for node in flow.index.dag.readers[value] if node in step_of]
        if steps:
            change[min(steps)] += flow.bytes(value)
            change[max(steps) + 1] -= flow.bytes(value)
    for node in loop.reductions:
        scratch = flow.bytes(flow.input(node, 0)) * _part_copies(region, loop, node)
        change[step_of[node]] += scratch - problem.allocations[node]
        change[step_of[node] + 1] -= scratch
    peaks: dict[int, int] = {}
    timeline = simulate(problem, order, freed_by)
    for node, (during, _), more in zip(order, timeline, itertools.accumulate(change), strict=False):
        peaks[level_of[node]] = max(peaks.get(level_of[node], 0), during + more)
    return peaks


def _part_copies(region: Region, loop: LoopPlan, node: int) -> int:
    """A reduction crops its input's halo, and a variance also centres and squares it."""
    return (not loop.windows.exact) + 2 * bool(region.members[node].outputs)


def _options(
    flow: Dataflow,
    region: Region,
    loop: LoopPlan,
    form: Form,
    live: int,
    freed: int,
    done: set[int],
) -> Iterator[Option]:
    """`live` bytes are in use before the loop, of which `freed` go before its results are joined.

    A trip's memory is taken to be in proportion to its window.
    """
    windows, peaks = loop.windows, _body_peaks(flow, region, loop)
    times = dict.fromkeys(windows.levels, 0.0)
    for node, level in zip(loop.nodes, windows.levels, strict=False):
        times[level] += flow.time[node]
    repeated = sum(flow.time[node] for node in loop.nodes if node in done)
    extra = _TRIP_NODES + len(loop.inputs) + len(loop.results) + _PART_NODES * len(loop.reductions)
    per_trip = time_per_trip(flow, region, loop.nodes) + NODE_TIME * extra
    results = [value for value, _ in loop.results]
    sizes, joined = list(map(flow.bytes, results)), elements(flow, results)
    copied: float = COPY_TIME * (elements(flow, (value for value, _ in loop.inputs)) + 2 * joined)
    for node in loop.reductions:
        count = flow.elements(flow.input(node, 0))
        copied += CACHED_COPY_TIME * count * _part_copies(region, loop, node)
    parts = sum(
        flow.bytes(flow.output(n, 0)) for n in loop.reductions if not region.members[n].outputs
    )
    join_in_branch = live + sum(sizes) + max(sizes, default=0)
    join = join_in_branch - freed
    if form == "stacked":  # the Loop joins while it still holds its inputs, and more copies follow
        join = join_in_branch = live + 2 * sum(sizes)
        copied += 4 * COPY_TIME * joined
    gain = cache_gain(flow, region) / region.turns
    total, lowest = loop.units + windows.spare, math.inf
    nodes = (len(loop.nodes) + extra) * unrolls(form)
    for core in cores(loop.units, nodes):
        trips, margins = -(-loop.units // core), windows.margins(core)
        halos = {level: windows.spare + sum(margins[level]) / windows.unit for level in times}
        body = max(peak * min((core + halos[level]) / total, 1) for level, peak in peaks.items())
        held = live + sum(sizes) * (1 - 1 / trips) + 2 * parts * trips
        added = repeated + copied
        # The first and the last window lack one margin.
        added += sum(time * (trips - 1) * halos[level] / total for level, time in times.items())
        added = net_time(added, gain) + per_trip * trips
        nests = core == 1 and windows.exact and not unrolls(form)
        for left, more in ((1, 0), *(_NESTED if nests else ())):
            if (peak := int(max(held + body * left, join))) < lowest:
                lowest, time = peak, added + more * sum(times.values())
                limit = int(peak - held) if more else 0
                yield Option(
                    peak, time, trips, core, max(peak, join_in_branch), nodes * trips, limit
                )
        if held + body <= join:
            return

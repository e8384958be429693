"""The memory and time of a region in bands, for each number of bands."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from graphcut.analysis.chunk.banded import Banded, Sweep, held_bytes
from graphcut.analysis.chunk.dataflow import Dataflow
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
from graphcut.analysis.chunk.region import planned_length
from graphcut.ir.ops import op_of
from graphcut.plan.chunk.cover import Option
from graphcut.plan.liveness import last_users, simulate

#: The nodes of a line buffer when unrolled and in a Loop, and those of a reduction's parts.
_BUFFER_NODES, _LOOPED_BUFFER_NODES, _PART_NODES = 3, 6, 10


class _Work(NamedTuple):
    """What one sweep takes."""

    #: For each lead in units, the peak of the nodes with that lead, if a band were the whole.
    peaks: dict[float, int]
    #: The bytes in line buffers.
    carried: float
    #: The added time: in all, and for each band.
    fixed: float
    per_band: float
    nodes: int


def band_options(
    flow: Dataflow, plan: Banded, unrolled: bool, in_branch: bool
) -> tuple[int, list[Option]]:
    """Return the peak before and after the bands, and the options."""
    region, problem = plan.region, flow.problem
    order = [*region.whole[0], *region.inner, *region.whole[-1]]
    freed_by = {
        buffer: node
        for buffer, node in last_users(problem, order).items()
        if flow.place[flow.freed_by[buffer]] < region.end
    }
    live, floor = flow.live[region.start], 0
    for during, after in simulate(problem, region.whole[0], freed_by, live):
        floor, live = max(floor, during), after
    *_, (_, left) = simulate(problem, region.inner, freed_by, live)
    after_region = simulate(problem, region.whole[-1], freed_by, left)
    floor = max([floor, *(during for during, _ in after_region)])
    # The nodes between two sweeps are taken to hold their results to the end.
    live += sum(problem.allocations[node] for whole in region.whole[1:-1] for node in whole)
    sizes = [flow.bytes(value) for value, _ in region.results]
    join_in_branch = live + sum(sizes) + max(sizes, default=0)
    join = join_in_branch if in_branch else min(left + max(sizes, default=0), join_in_branch)
    return floor, list(_options(flow, plan, unrolled, live, join, join_in_branch))


def _options(
    flow: Dataflow, plan: Banded, unrolled: bool, live: int, join: int, join_in_branch: int
) -> Iterator[Option]:
    region, units = plan.region, plan.units
    works = [_work(flow, plan, turn, unrolled) for turn in range(region.turns)]
    results = [value for value, _ in region.results]
    held = [0, *(held_bytes(flow, sweep.held) for sweep in plan.sweeps[:-1])]
    held.append(sum(map(flow.bytes, results)))
    once = {node for sweep in plan.sweeps for node in sweep.nodes}
    fixed = sum(work.fixed for work in works) - sum(flow.time[node] for node in once)
    fixed += COPY_TIME * elements(flow, results) * (1 if unrolled else 2)
    fixed = net_time(fixed, cache_gain(flow, region))
    per_band, lowest = sum(work.per_band for work in works), math.inf
    nodes = sum(work.nodes for work in works) * unrolled
    for core in cores(units, nodes):
        layout = plan.bands.layout(core)
        if (count := layout.count(units)) < 3:
            continue
        peak = float(join)
        for work, before, after in zip(works, held, held[1:], strict=False):
            # A sweep frees the maps that it was given while it makes those that it leaves.
            first = max(n * (layout.first + lead) for lead, n in work.peaks.items()) / units
            last = max(n * (layout.last - lead) for lead, n in work.peaks.items()) / units
            middle = max(work.peaks.values()) * core / units
            carried = work.carried * (1 if unrolled else 2)
            at_ends = max(before + first, after * (1 - layout.last / units) + last) + work.carried
            peak = max(peak, live + at_ends, live + max(before, after) + middle + carried)
        if peak < lowest:
            lowest = peak
            in_branch = max(int(peak), join_in_branch)
            yield Option(int(peak), fixed + per_band * count, count, core, in_branch, nodes * count)
        if peak <= join or core == 1:
            return


def _work(flow: Dataflow, plan: Banded, turn: int, unrolled: bool) -> _Work:
    region, sweep, leads = plan.region, plan.sweeps[turn], plan.bands.leads
    peaks: dict[float, int] = {}
    carried, fixed, buffers = 0.0, 0.0, 0
    per_band = time_per_trip(flow, region, sweep.nodes)
    for node, during in zip(sweep.nodes, _timeline(flow, sweep), strict=True):
        own, reach = region.members[node], plan.reaches[node]
        fixed += flow.time[node]
        written = [value for value, _ in own.outputs.values()]
        for tensor in own.inputs.values():
            size, count = flow.bytes(tensor[0]), elements(flow, tensor[:1])
            if tensor in region.inputs:
                during, fixed = during + size, fixed + COPY_TIME * count
            elif depth := plan.depth(node, tensor) / planned_length(flow, tensor):
                lags = leads[tensor] > reach.stop
                # It is joined to the carried rows, may be cut, and leaves and enters a blocked layout.
                copies = 1 + lags + 2 * (len(flow.shape(tensor[0]) or ()) == 4)
                carried, buffers = carried + size * depth, buffers + 1
                fixed += CACHED_COPY_TIME * count * copies
                per_band += CACHED_COPY_TIME * count * depth * 3
                during += size * lags
        if op_of(flow.index.nodes[node]).cost:
            read = sum(flow.bytes(value) for value, _ in own.inputs.values())
            during += max(sum(map(flow.bytes, written)) - read, 0)
        if reach.cropped:
            fixed += CACHED_COPY_TIME * elements(flow, written)
            spoilt = (reach.stop - reach.start) / planned_length(flow, own.inputs[0])
            per_band += flow.time[node] * spoilt + NODE_TIME
        tensor = next(iter(own.outputs.values()))
        lead = leads[tensor] * int(tensor[1].pitch) / plan.bands.unit
        peaks[lead] = max(peaks.get(lead, 0), during)
    for node in region.reductions[turn]:
        tensor = region.members[node].inputs[0]
        lead = leads[tensor] * int(tensor[1].pitch) / plan.bands.unit
        normalises = bool(region.members[node].outputs)
        # A variance centres and squares its input.
        peaks[lead] = max(peaks.get(lead, 0), flow.bytes(tensor[0]) * (1 + 2 * normalises))
        fixed += 3 * CACHED_COPY_TIME * elements(flow, tensor[:1]) * normalises
    extra = buffers * (_BUFFER_NODES if unrolled else _LOOPED_BUFFER_NODES)
    extra += _PART_NODES * len(region.reductions[turn]) + len(region.inputs) + len(region.results)
    return _Work(
        peaks or {0: 0}, carried, fixed, per_band + NODE_TIME * extra, len(sweep.nodes) + extra
    )


def _timeline(flow: Dataflow, sweep: Sweep) -> Iterator[int]:
    """Yield the bytes that the sweep's own values take while each node runs, if they were whole."""
    problem = flow.problem
    own = {buffer for node in sweep.nodes for buffer in problem.makes[node]}
    freed_by = {b: node for b, node in last_users(problem, sweep.nodes).items() if b in own}
    return (during for during, _ in simulate(problem, sweep.nodes, freed_by))

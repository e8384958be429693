"""Writing one loop of a region: as a Loop node, or unrolled."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from graphcut.analysis.chunk.region import LoopPlan
from graphcut.analysis.chunk.style import Form
from graphcut.analysis.chunk.terms import Source
from graphcut.ir.proto import pb
from graphcut.passes.memory.chunk import joins, reduction
from graphcut.passes.memory.chunk.arithmetic import Int
from graphcut.passes.memory.chunk.trip import Division, Outside, Trip


class Written(NamedTuple):
    #: The Loop, unless the trips were unrolled.
    node: pb.NodeProto | None
    #: The shapes of new values outside any body.
    value_info: Sequence[pb.ValueInfoProto]


def write_loop(outside: Outside, loop: LoopPlan, trips: int, form: Form) -> Written:
    """Add the nodes that compute the loop's results and reductions, in `trips` slices."""
    flow, region, math = outside.flow, outside.region, outside.math
    units, core = _units(outside, loop), -(-loop.units // trips)
    margins = loop.windows.margins(core)
    turn = next((n for n, other in enumerate(region.loops[:-1], 1) if other is loop), 0)
    suffix = f"_pass{turn}" if turn else ""
    if form in ("static", "unrolled"):
        division = Division(units, trips, margins, turn, surplus_trips=form == "unrolled")
        stacked, written = _unrolled(outside, loop, division, suffix)
    else:
        count = math.maximum(math.divide(math.add(units, core - 1), core), 1)
        even = math.maximum(math.divide(math.add(units, math.subtract(count, 1)), count), 1)
        division = Division(units, count, margins, turn, core=even)
        stacked, written = _looped(outside, loop, division, suffix, form)
    for number, parts in zip(loop.reductions, stacked, strict=True):
        own, node = region.members[number], flow.index.nodes[number]
        data = flow.fact(own.inputs[0][0])
        assert own.tiling.reduction
        if own.outputs:
            outside.normalisers[number] = reduction.scale_and_shift(math.builder, node, parts, data)
        else:
            reduction.combine(
                math.builder, own.tiling.reduction, parts, data.element, node.output[0]
            )
            math.builder.nodes[-1].name = node.name
    return written


def _units(outside: Outside, loop: LoopPlan) -> Int:
    """Return the whole units in the shortest input. One that broadcasts leaves a single trip."""
    region, math, unit = outside.region, outside.math, loop.windows.unit
    lengths = [(outside.size(Source(value, label.axis)), label) for value, label in loop.inputs]
    for node in loop.nodes:
        if node in region.targets and (term := region.targets[node].length):
            lengths.append((outside.evaluate(term), region.members[node].outputs[0][1]))
    each = (math.divide(length, unit // int(label.pitch)) for length, label in lengths)
    least, spare = functools.reduce(math.minimum, each), loop.windows.spare
    units = math.maximum(math.subtract(least, spare), 0) if spare else least
    for node in loop.nodes:
        if (target := region.targets.get(node)) and target.guard and target.length:
            scaled = math.multiply(
                outside.evaluate(target.guard), region.members[node].tiling.halo.up
            )
            units = math.multiply(units, math.equal(scaled, outside.evaluate(target.length)))
    return units


def _unrolled(
    outside: Outside, loop: LoopPlan, division: Division, suffix: str
) -> tuple[list[list[str]], Written]:
    builder, names = outside.math.builder, outside.flow.index.names
    assert isinstance(division.trips, int)
    trips = [
        Trip(outside, loop, division, builder, k, f"{suffix}_slice{k}")
        for k in range(division.trips)
    ]
    for at, (value, label) in enumerate(loop.results):
        pieces = (trip.results[at] for trip in trips)
        builder.add("Concat", *pieces, axis=label.axis, output=names[value])
    stacked = [
        [
            builder.add("Concat", *(builder.with_axes("Unsqueeze", p, [0]) for p in same), axis=0)
            for same in zip(*of_node, strict=True)
        ]
        for of_node in zip(*(trip.parts for trip in trips), strict=True)
    ]
    declared = [value for trip in trips for value in trip.value_info]
    return stacked, Written(None, declared if division.surplus_trips else ())


def _looped(
    outside: Outside, loop: LoopPlan, division: Division, suffix: str, form: Form
) -> tuple[list[list[str]], Written]:
    flow, outer = outside.flow, outside.math.builder
    node = joins.LoopNode(outer)
    number = node.body.with_axes("Unsqueeze", node.number, [0])
    trip = Trip(outside, loop, division, node.body, number, suffix)
    for (value, label), piece in zip(loop.results, trip.results, strict=True):
        result = joins.Result(flow.index.names[value], flow.fact(value), label.axis, piece)
        if form == "sequence":
            joins.in_sequence(node, result)
        else:
            assert division.core is not None
            length = outside.math.multiply(division.core, loop.windows.unit // int(label.pitch))
            joins.stacked(node, result, trip.math, number, length)
    stacked = [
        [
            node.stack(part, reduction.wide(flow.fact(flow.input(reducer, 0)).element))
            for part in parts
        ]
        for reducer, parts in zip(loop.reductions, trip.parts, strict=True)
    ]
    return stacked, Written(node.finish(outside.math.name(division.trips), trip.value_info), ())

"""The regions worth slicing in one graph, as the spans that the planner chooses among."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from graphcut.analysis.chunk.axes import Member, follow
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.estimate import spans_for
from graphcut.analysis.chunk.region import region_of
from graphcut.analysis.chunk.style import Forms, Slicing
from graphcut.analysis.scopes import Scopes
from graphcut.ir.ops import op_of
from graphcut.plan.chunk.cover import Span

#: No plan is sought for a peak more than this many times lower.
_DEEPEST = 64
#: Tensors below this size gain less from slices than a loop costs.
_SMALLEST = 16 * 1024
#: An axis is followed from tensors of at least this share of the lowest peak sought.
_SEED_SHARE = 1 / 8
#: The total length of the stretches to try at an effort of 1, and of those also tried in bands.
_REGION_WORK, _BAND_WORK = 200_000, 50_000
#: Skip a stretch if more than this share of its peak is live at one of its ends.
_LEAST_GAIN = 0.8
#: Stretches of up to this many places start and end anywhere: the most that the work allows.
_FINENESS = 32, 16, 11, 8, 6, 4
#: Stretches of up to this many places are always tried, which takes linear time.
_SHORT = 8

_Stretch = tuple[Mapping[int, Member], int, int]


def spans_of(flow: Dataflow, style: Forms, effort: float) -> tuple[list[Span[Slicing]], bool]:
    """Return spans between places of the order, sorted by their start, and whether the search
    was cut short."""
    if not flow.order:  # it has only constants
        return [Span(0, 1, 0)], False
    layers = _layers(flow)
    places = _places(flow, layers)
    spans = [
        Span[Slicing](start, end, max(flow.during[start:end]))
        for start, end in itertools.pairwise(places)
    ]
    outputs = sum(flow.problem.size[value] for value in flow.returned)
    floor = max(max(flow.during, default=0) / _DEEPEST, outputs, _SMALLEST)
    hot = [0, *itertools.accumulate(during > floor for during in flow.during)]
    axes = [(axis, _ends(flow, axis, places)) for axis in _axes(flow, floor)]
    stretches, cut_short = _stretches(axes, hot, _REGION_WORK * effort)
    coarse, _ = _stretches(axes, hot, _BAND_WORK * effort)
    for_bands = {(id(axis), start, end) for axis, start, end in coarse}
    # A network's first stage has its largest maps and its smallest input, so try all ends for it.
    firsts = {(id(axis), ends[0][0]) for axis, ends in axes if ends}
    for_bands.update((id(a), start, end) for a, start, end in stretches if (id(a), start) in firsts)
    distinct = {(id(axis), start, end): axis for axis, start, end in (*stretches, *coarse)}
    for key, axis in distinct.items():
        _, start, end = key
        if max(flow.live[start], flow.live[end]) > max(flow.during[start:end]) * _LEAST_GAIN:
            continue
        if region := region_of(flow, axis, start, end):
            crossings = len({layers[flow.place[node]] for node in region.members} - {""}) - 1
            spans += spans_for(flow, region, style, max(crossings, 0), key in for_bands)
    return sorted(spans, key=lambda span: span.start), cut_short


def _layers(flow: Dataflow) -> list[str]:
    """Return each data node's outermost numbered module, such as `encoder/layer.3`, if any."""
    scopes, layers = Scopes(flow.index.nodes).of, []
    for node in flow.order:
        numbered = (n for n, level in enumerate(scopes[node], 1) if level.split(".")[-1].isdigit())
        layers.append("/".join(scopes[node][: next(numbered, 0)]))
    return layers


def _places(flow: Dataflow, layers: Sequence[str]) -> list[int]:
    """Return where a region may start or end: between layers, and where least is live between
    two nodes that compute or resize. The last such place keeps activations with their layer."""
    places, gap = {0, len(flow.order)}, 0
    for at, node in enumerate(flow.order):
        read = max(map(flow.bytes, flow.dag.reads[node]), default=0)
        written = sum(map(flow.bytes, flow.dag.writes[node]))
        resizes = max(read, written) >= max(2 * min(read, written), _SMALLEST)
        if (
            op_of(flow.index.nodes[node]).cost
            or resizes
            or (not flow.tilings(node) and read >= _SMALLEST)
        ):
            places.add(min(range(at, gap - 1, -1), key=flow.live.__getitem__))
            gap = at + 1
        if at and layers[at] != layers[at - 1] and max(read, written) >= _SMALLEST:
            places.add(at)
    return sorted(places)


def _axes(flow: Dataflow, floor: float) -> Iterator[Mapping[int, Member]]:
    """Yield the axes that run through large tensors, the largest first."""

    def written(node: int) -> int:
        return flow.problem.allocations[node]

    followed: set[tuple[int, int | None]] = set()
    for seed in sorted(flow.order, key=written, reverse=True):
        if written(seed) < floor * _SEED_SHARE:
            return
        for tiling in flow.tilings(seed) if flow.during[flow.place[seed]] > floor else ():
            if tiling.outputs and (seed, tiling.outputs[0]) not in followed:
                axis = follow(flow, seed, tiling)
                followed.update((node, own.tiling.outputs.get(0)) for node, own in axis.items())
                if axis:
                    yield axis


def _ends(
    flow: Dataflow, axis: Mapping[int, Member], places: Sequence[int]
) -> list[tuple[int, int, int]]:
    """Return the stretches between neighbouring places that hold members, each with a hash of
    how those are sliced."""
    held: dict[int, set[object]] = {}
    for node, own in axis.items():
        tensors = (*own.inputs.values(), *own.outputs.values())
        held.setdefault(bisect.bisect_right(places, flow.place[node]), set()).add((node, tensors))
    return [(places[n - 1], places[n], hash(frozenset(held[n]))) for n in sorted(held)]


def _stretches(
    axes: Sequence[tuple[Mapping[int, Member], Sequence[tuple[int, int, int]]]],
    hot: Sequence[int],
    work: float,
) -> tuple[list[_Stretch], bool]:
    """Return the stretches to try, and whether the long ones were left out.

    If all are too many, long ones start and end only at every second place, every fourth and so on.
    """

    def listed(fine: float, longest: float = math.inf) -> Iterator[_Stretch]:
        seen = set()
        for axis, ends in axes:
            kinds = tuple(kind for _, _, kind in ends)
            for first, (start, _, _) in enumerate(ends):
                last = first
                while last < min(len(ends), first + longest):
                    grid = 1 << int((last - first) / fine).bit_length() >> 1 or 1
                    whole = last == len(ends) - 1
                    aligned = first % grid == 0 and ((last + 1) % grid == 0 or whole)
                    # Axes that were followed from different seeds often agree on a stretch.
                    key = start, ends[last][1], hash(kinds[first : last + 1])
                    if aligned and hot[ends[last][1]] > hot[start] and key not in seen:
                        seen.add(key)
                        yield axis, start, ends[last][1]
                    last = (
                        len(ends) if whole else min(last + grid - (last + 1) % grid, len(ends) - 1)
                    )

    def within_work(fine: float) -> bool:
        return all(n <= work for n in itertools.accumulate(e - s for _, s, e in listed(fine)))

    fine = next(filter(within_work, _FINENESS), None)
    return list(listed(fine) if fine else listed(_SHORT, longest=_SHORT)), not fine

"""A region in overlapping windows. Its trips are independent, and compute their halos again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphcut.analysis.chunk.axes import Member, Sliced
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.region import Region, needed_for, planned_units, wanted_in
from graphcut.plan.chunk.halo import POINTWISE
from graphcut.plan.chunk.windows import Step, Windows, plan_windows

#: Each turn repeats all the turns before it, so more of them never pay.
_MOST_TURNS = 3


@dataclass(frozen=True)
class LoopPlan:
    #: The members that each trip computes, in order.
    nodes: Sequence[int]
    #: The members for which each trip gives a part of a reduction.
    reductions: Sequence[int]
    #: The tensors that are cut from outside, and those that are joined.
    inputs: Sequence[Sliced]
    results: Sequence[Sliced]
    #: Its steps are `nodes`, then `reductions`.
    windows: Windows
    #: At the sizes planned for.
    units: int


@dataclass(frozen=True)
class Windowed:
    region: Region
    #: One for each turn.
    loops: Sequence[LoopPlan]

    @property
    def members(self) -> Mapping[int, Member]:
        return self.region.members


def windowed(flow: Dataflow, region: Region) -> Windowed | None:
    if region.turns > _MOST_TURNS:
        return None
    loops = []
    for turn in range(region.turns):
        if not (loop := _loop(flow, region, turn)):
            return None
        loops.append(loop)
    return Windowed(region, loops)


def _loop(flow: Dataflow, region: Region, turn: int) -> LoopPlan | None:
    members, reductions = region.members, region.reductions[turn]
    nodes = needed_for(region, wanted_in(region, turn), set())
    steps = [region.steps[node] for node in nodes]
    steps += [Step([members[node].inputs[0]], (), POINTWISE) for node in reductions]
    if not steps:
        return None
    written = {tensor for step in steps for tensor in step.outputs}
    tensors = dict.fromkeys(t for step in steps for t in (*step.inputs, *step.outputs))
    inputs = [tensor for tensor in tensors if tensor not in written]
    windows = plan_windows(steps, {tensor: int(tensor[1].pitch) for tensor in tensors})
    if not windows.exact and any(
        members[node].tiling.may_fail and not written.isdisjoint(members[node].inputs.values())
        for node in nodes
    ):
        return None
    sources = [*inputs, *(tensor for tensor, _ in region.generated(nodes))]
    units = planned_units(flow, sources, windows.unit) - windows.spare
    results = region.results if turn == region.turns - 1 else []
    return LoopPlan(nodes, reductions, inputs, results, windows, units) if units > 1 else None

"""A region in bands. Halos pass from one band to the next, and maps stay in bands between turns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphcut.analysis.chunk.axes import Member, Sliced
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.region import (
    Region,
    needed_for,
    planned_length,
    planned_units,
    wanted_in,
)
from graphcut.ir.ops import op_of
from graphcut.plan.chunk.bands import Bands, Reach, plan_bands
from graphcut.plan.chunk.halo import POINTWISE
from graphcut.plan.chunk.windows import Step

#: The most plans for one region. Each holds less between turns, and recomputes more.
_MOST_PLANS = 3


class Sweep(NamedTuple):
    """One turn over all bands."""

    #: The members that it computes, in order.
    nodes: Sequence[int]
    #: The values that are held in bands after it.
    held: frozenset[int]


@dataclass(frozen=True)
class Banded:
    region: Region
    sweeps: Sequence[Sweep]
    bands: Bands[Sliced]
    reaches: Mapping[int, Reach]
    #: At the sizes planned for.
    units: int

    @property
    def members(self) -> Mapping[int, Member]:
        return self.region.members

    @property
    def phased(self) -> bool:
        return self.region.phased or any(m.tiling.phased for m in self.region.members.values())

    def lead(self, node: int) -> int:
        """Return how far the cuts of a node's outputs lie after the common cuts."""
        return self.bands.leads[next(iter(self.region.members[node].outputs.values()))]

    def depth(self, node: int, tensor: Sliced) -> int:
        """Return how many elements of earlier bands of `tensor` a node needs."""
        return self.bands.leads[tensor] - self.reaches[node].start


def banded(flow: Dataflow, region: Region) -> Iterator[Banded]:
    """Yield the plan that computes nothing twice, then those that hold less between turns."""
    members = region.members
    halos = sum(not own.tiling.halo.exact for own in members.values())
    if (halos < 2 and region.turns < 2) or not region.has_inputs_early:
        return
    # A copy between a DequantizeLinear and its reader would keep them from being fused.
    if halos and any(op_of(flow.index.nodes[node]).quantisation for node in members):
        return
    nodes = [node for node, own in members.items() if own.outputs]
    steps = [_step(flow, region, node) for node in nodes]
    reduced = (members[node].inputs[0] for turn in region.reductions for node in turn)
    steps += [Step([tensor], (), POINTWISE) for tensor in reduced]
    pitch = {t: int(t[1].pitch) for step in steps for t in (*step.inputs, *step.outputs)}
    bands = plan_bands(steps, pitch)
    for step, reach in zip(steps[: len(nodes)], bands.reaches, strict=False):
        if any(t[1].folded and bands.leads[t] != reach.start for t in step.inputs):
            return  # a folded axis cannot be cut
    sources = [*region.inputs, *(tensor for tensor, _ in region.generated())]
    if (units := planned_units(flow, sources, bands.unit)) < bands.head + bands.tail:
        return
    reaches = dict(zip(nodes, bands.reaches, strict=False))
    for sweeps in _schedules(flow, region):
        yield Banded(region, sweeps, bands, reaches, units)


def _step(flow: Dataflow, region: Region, node: int) -> Step[Sliced]:
    own = region.members[node]
    tiling = own.tiling
    phase = planned_length(flow, own.inputs[0]) % tiling.halo.stride if tiling.phased else 0
    return region.steps[node]._replace(unpadded=tiling.pads is not None, phase=phase)


def held_bytes(flow: Dataflow, values: frozenset[int]) -> int:
    """A view shares the buffer of the value that it is of."""
    return sum(map(flow.bytes, {flow.owners.get(value, value) for value in values}))


def _schedules(flow: Dataflow, region: Region) -> Iterator[list[Sweep]]:
    """Yield sweeps that hold ever less, by rematerialising values where the most is held."""
    dropped: list[set[int]] = [set() for _ in range(region.turns)]
    sweeps = _sweeps(region, dropped)
    for _ in range(_MOST_PLANS):
        yield sweeps
        most = max(held_bytes(flow, sweep.held) for sweep in sweeps)
        for sweep, values in zip(sweeps, dropped, strict=True):
            if most and held_bytes(flow, sweep.held) == most:
                values.update(_recomputable(flow, region, sweep))
        sweeps = _sweeps(region, dropped)
        if max(held_bytes(flow, sweep.held) for sweep in sweeps) >= most:
            return


def _recomputable(flow: Dataflow, region: Region, sweep: Sweep) -> set[int]:
    """Return the values that this sweep computed from others that stay held, or from inputs."""
    lost: set[int] = set()  # those that depend on a value which is no longer held
    computed: set[int] = set()
    inputs = {value for value, _ in region.inputs}
    for node in sweep.nodes:
        reads, writes = region.values[node]
        given = {v for v in reads - computed if v not in inputs and not _is_held(flow, sweep, v)}
        if given or not lost.isdisjoint(reads):
            lost.update(writes)
        computed.update(writes)
    return computed - lost


def _is_held(flow: Dataflow, sweep: Sweep, value: int) -> bool:
    owner = flow.owners.get(value, value)
    return any(flow.owners.get(other, other) == owner for other in sweep.held)


def _sweeps(region: Region, dropped: Sequence[set[int]]) -> list[Sweep]:
    """Compute each value in the first turn that needs it, and again if it was `dropped` since."""
    stored: set[int] = set()
    turns, writes, reads = [], [], []
    for turn in range(region.turns):
        wanted = wanted_in(region, turn)
        turns.append(nodes := needed_for(region, wanted, stored))
        writes.append(set[int]().union(*(region.values[node][1] for node in nodes)))
        reads.append(wanted.union(*(region.values[node][0] for node in nodes)))
        stored = (stored | writes[-1]) - dropped[turn]
    inputs = {value for value, _ in region.inputs}
    sweeps, later = [], frozenset[int]()
    for nodes, written, read in reversed(list(zip(turns, writes, reads, strict=True))):
        sweeps.append(Sweep(nodes, later))
        later = (later | read) - written - inputs
    return sweeps[::-1]

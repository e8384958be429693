"""A region: the nodes of a stretch of the order that are computed in slices along one axis."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from graphcut.analysis.chunk.axes import Member, Sliced
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.targets import KnownSizes, Target, target_of
from graphcut.analysis.chunk.terms import Term
from graphcut.plan.chunk.windows import Step

#: The turn of a node that needs a joined result, and so runs after the whole region.
_AFTER = sys.maxsize


@dataclass(frozen=True)
class Region:
    """A region takes one turn over its slices, and one more for each reduction that it waits for."""

    #: Its places in the order.
    start: int
    end: int
    members: Mapping[int, Member]
    #: The members that gather a reduction's parts in each turn.
    reductions: Sequence[Sequence[int]]
    #: The other nodes that run before each turn, and after the last.
    whole: Sequence[Sequence[int]]
    #: The tensors that are cut from outside, and those that are joined.
    inputs: Sequence[Sliced]
    results: Sequence[Sliced]
    #: Whether all inputs exist before the first turn.
    has_inputs_early: bool
    targets: Mapping[int, Target]
    #: The shapes that others need of the values that exist only in slices.
    shapes: Mapping[int, Sequence[Term]]

    @property
    def turns(self) -> int:
        return len(self.reductions)

    @property
    def phased(self) -> bool:
        """Whether slices are right only at lengths that differ from the planned by whole units."""
        return any(target.phased for target in self.targets.values())

    @cached_property
    def unit(self) -> int:
        sides = (side for own in self.members.values() for side in (own.inputs, own.outputs))
        return math.lcm(*(int(label.pitch) for side in sides for _, label in side.values()))

    @property
    def inner(self) -> list[int]:
        """The members, and the other nodes that run between two turns."""
        return [*self.members, *(node for whole in self.whole[1:-1] for node in whole)]

    @cached_property
    def steps(self) -> Mapping[int, Step[Sliced]]:
        steps = {}
        for node, own in self.members.items():
            target = self.targets.get(node)
            reads = [*own.inputs.values(), *([target.like] if target and target.like else [])]
            steps[node] = Step(reads, list(own.outputs.values()), own.tiling.halo)
        return steps

    @cached_property
    def values(self) -> Mapping[int, tuple[set[int], set[int]]]:
        """The sliced values that each member reads, and those that it writes."""
        return {
            node: ({value for value, _ in step.inputs}, {value for value, _ in step.outputs})
            for node, step in self.steps.items()
        }

    def generated(self, nodes: Sequence[int] | None = None) -> list[tuple[Sliced, Term]]:
        """Return the tensors whose whole length is given by a term and not by an input."""
        targets = ((n, self.targets.get(n)) for n in (self.targets if nodes is None else nodes))
        return [(self.members[n].outputs[0], t.length) for n, t in targets if t and t.length]


def region_of(flow: Dataflow, axis: Mapping[int, Member], start: int, end: int) -> Region | None:
    """Return the region between two places, unless it cannot be written."""
    span, producer = flow.order[start:end], flow.dag.producer
    members: dict[int, Member] = {}
    for node in span:
        own = axis.get(node)
        # A reduction of a tensor that is whole anyway gains nothing from slices.
        if own and (own.outputs or producer[own.inputs[0][0]] in members):
            members[node] = own
    turns = _turns(flow, span, members)
    if not members or (last := max(turns[node] for node in members)) >= _AFTER:
        return None
    made = {tensor[0]: tensor for own in members.values() for tensor in own.outputs.values()}
    read = dict.fromkeys(tensor for own in members.values() for tensor in own.inputs.values())
    inputs = [tensor for tensor in read if tensor[0] not in made]
    if any(label.folded for _, label in inputs):
        return None
    early = [tensor for tensor in inputs if _ready(flow, tensor[0], turns, members)]
    sizes = KnownSizes(flow, made, early)

    targets = {}
    for node, own in members.items():
        if own.tiling.target is not None:
            if not (target := target_of(flow, node, own, sizes)):
                return None
            targets[node] = target

    results, shapes = [], {}
    for value, tensor in made.items():
        readers = flow.dag.readers[value]
        joined = value in flow.returned or not all(reader in members for reader in readers)
        needing = [
            reader
            for reader, operand in flow.shape_readers.get(value, ())
            if reader not in targets or not _only_target(flow, reader, members[reader], operand)
        ]
        inside = any(start <= flow.place.get(reader, -1) < end for reader in needing)
        if inside or (needing and not joined):
            if (terms := sizes.whole_shape(value)) is not None:
                shapes[value] = terms
            elif inside:
                return None
            else:
                joined = True
        if joined:
            results.append(tensor)
    if any(label.folded or not flow.fact(value).element for value, label in results):
        return None

    reductions: list[list[int]] = [[] for _ in range(last + 1)]
    whole: list[list[int]] = [[] for _ in range(last + 2)]
    for node in span:
        if not (own := members.get(node)):
            whole[min(turns[node], last + 1)].append(node)
        elif own.tiling.reduction:
            # A normalisation runs in the turn after the one that gathers its statistics.
            reductions[turns[node] - bool(own.outputs)].append(node)
    all_early = len(early) == len(inputs)
    return Region(
        start, end, members, reductions, whole, inputs, results, all_early, targets, shapes
    )


def _ready(
    flow: Dataflow, value: int, turns: Mapping[int, int], members: Mapping[int, Member]
) -> bool:
    """Say whether a value exists before the first turn."""
    writer = flow.dag.producer[value]
    return writer not in members and turns.get(writer, 0) == 0


def _turns(flow: Dataflow, span: Sequence[int], members: Mapping[int, Member]) -> dict[int, int]:
    """Return how many turns must end before each node runs."""
    turns: dict[int, int] = {}
    for node in span:
        own, turn = members.get(node), 0
        for source in flow.dag.preds[node]:
            if (before := turns.get(source)) is not None:
                if source in members and not members[source].outputs:
                    before += 1
                elif source in members and not own:
                    before = _AFTER
                turn = max(turn, before)
        for source in flow.shape_sources.get(node, ()):
            if source not in members or not members[source].outputs:
                turn = max(turn, turns.get(source, 0) + (source in members))
        turns[node] = turn + bool(own and own.tiling.reduction and own.outputs)
    return turns


def _only_target(flow: Dataflow, node: int, own: Member, operand: int) -> bool:
    name, names = flow.index.names[operand], flow.index.nodes[node].input
    return all(at == own.tiling.target for at, other in enumerate(names) if other == name)


def planned_length(flow: Dataflow, tensor: Sliced) -> int:
    return (flow.shape(tensor[0]) or ())[tensor[1].axis]


def planned_units(flow: Dataflow, tensors: Sequence[Sliced], unit: int) -> int:
    """Return the whole units in the shortest of `tensors`, at the sizes planned for."""
    return min((planned_length(flow, t) * int(t[1].pitch) // unit for t in tensors), default=0)


def needed_for(region: Region, values: set[int], stored: set[int]) -> list[int]:
    """Return the members that compute `values`, in order, given those that are `stored`."""
    wanted, nodes = values - stored, []
    for node in reversed(list(region.members)):
        reads, writes = region.values[node]
        if not wanted.isdisjoint(writes):
            nodes.append(node)
            target = region.targets.get(node)
            wanted |= reads.union(target.shape_reads if target else ()) - stored
    return nodes[::-1]


def wanted_in(region: Region, turn: int) -> set[int]:
    """Return the values that a turn reduces or joins."""
    reduced = {region.members[node].inputs[0][0] for node in region.reductions[turn]}
    return reduced.union(value for value, _ in region.results if turn == region.turns - 1)


def in_order(
    flow: Dataflow, region: Region, nodes: Sequence[int], reductions: Sequence[int]
) -> list[int]:
    """Return the nodes of a turn, each followed by the reductions of its outputs."""
    after: dict[int, list[int]] = {node: [] for node in (-1, *nodes)}
    for node in reductions:
        writer = flow.dag.producer[region.members[node].inputs[0][0]]
        after[writer if writer in after else -1].append(node)
    return [each for node, own in after.items() for each in (node, *own)][1:]

"""Cutting a model into the parts that a planner chose."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from graphcut import progress
from graphcut.analysis.footprint import footprint
from graphcut.ir.carve import Carver
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.pin import unpinned
from graphcut.passes.pipeline import Dump, Pass, PassContext, run_passes, verify
from graphcut.plan.partition.labels import Partition, members
from graphcut.storage.manifest import file_stems

#: The cost of a value of unknown size, when choosing what crosses: more than any usual tensor.
_UNKNOWN_COST = 1 << 40


@dataclass(frozen=True)
class Placement:
    """Where a split by support put a node, and why."""

    node: str
    op: str
    part: str
    device: str
    reason: str


@dataclass(frozen=True)
class Choice:
    partition: Partition
    names: list[str]
    #: Where a copied node stays if no part reads it, or if it writes an output.
    home: Sequence[int]
    devices: Sequence[str] = ()
    placements: Sequence[Placement] = ()


@dataclass(frozen=True)
class PartModel:
    model: Model
    name: str
    #: The parts that must finish first because of a control edge.
    after: list[str]
    device: str | None
    #: Those of the passes that followed the cut.
    reports: Sequence[object] = ()
    #: Weights, inputs and peak in a session, if a budget made that worth measuring.
    measured_bytes: int | None = None


@dataclass(frozen=True)
class Split:
    whole: Model
    parts: list[PartModel]
    placements: Sequence[Placement] = field(default_factory=list)


class Splitter(Protocol):
    def split(self, model: Model, context: PassContext, cut: Callable[[Choice], Split]) -> Split:
        """Give each node of a sorted model a part, and return what `cut` makes of that."""


def split_model(
    model: Model,
    splitter: Splitter,
    then: Sequence[Pass],
    context: PassContext,
    dump: Dump | None = None,
) -> Split:
    """Split a sorted model, and apply the passes in `then` to each part."""
    edit = Rewriter(model)
    edit.unshadow()  # copies and inlining change what is defined before what
    whole = edit.finish()

    # Not before planning, which may take sizes from value_info.
    restated = functools.cache(lambda: context.probe.types.restated(whole))

    def cut(choice: Choice) -> Split:
        parts, here = _cut(restated(), choice, context), context
        for number, stem in enumerate(file_stems(choice.names)):
            part = parts[number]
            verify(part.model, "cut")
            if dump:
                replace(dump, part=stem).write(part.model, 1, "cut")
            later = dump and replace(dump, done=dump.done + 1, part=stem)
            if part.device:
                here = here.with_probe(replace(here.probe, device=part.device))
            done = run_passes(part.model, then, here, later)
            parts[number] = replace(part, model=done.model, reports=done.report)
            if any(done.report) and number < len(parts) - 1:  # a pass that reports may measure
                here = here.with_probe(here.probe.after(here.probe.outputs(done.model)))
        return Split(restated().unindexed(), parts, choice.placements)

    progress.step("cut")
    return splitter.split(whole, context, cut)


def crossing_costs(model: Model, context: PassContext, values: set[int]) -> list[int]:
    """Return what it costs for each value to cross; only those in `values` need be right."""
    index = model.index
    if not values:
        return [0] * index.dag.values
    facts = context.probe.sized(model, [index.names[value] for value in values])
    sizes = footprint(model, facts, optimised=True).known  # what crosses is not folded
    return [_UNKNOWN_COST if size is None else size + 1 for size in sizes]


def bonds(model: Model) -> set[tuple[int, int]]:
    """Return the (producer, reader) pairs that make up a quantised op."""
    index = model.index
    dag, pairs = index.dag, set()
    for number, node in enumerate(index.nodes):
        role = op_of(node).quantisation
        if role == "dequantise":
            pairs |= {
                (number, reader) for value in dag.writes[number] for reader in dag.readers[value]
            }
        elif role == "quantise" and dag.reads[number]:
            pairs.add((dag.producer[dag.reads[number][0]], number))
    return pairs


def _cut(model: Model, choice: Choice, context: PassContext) -> list[PartModel]:
    index, carver = model.index, Carver(model)
    dag, part_of = index.dag, choice.partition.part_of
    parts = members(dag, choice.partition, choice.home)
    returned = set(dag.outputs)
    inputs = [[n for n in carver.needs(nodes) if not carver.is_weight(n)] for nodes in parts]
    first_use = {name: at for at, name in enumerate(dict.fromkeys(n for ns in inputs for n in ns))}
    outputs = []
    for part, nodes in enumerate(parts):
        own = (n for n in nodes if (part_of[n] if part_of[n] >= 0 else choice.home[n]) == part)
        written = [value for node in own for value in dag.writes[node]]
        names = [index.names[v] for v in written if v in returned or index.names[v] in first_use]
        if part == len(parts) - 1:
            names += [name for name in dict.fromkeys(model.output_names) if carver.is_weight(name)]
        unread = (index.names[v] for node in nodes for v in dag.writes[node] if not dag.readers[v])
        outputs.append(
            sorted(names, key=lambda n: first_use.get(n, len(first_use))) or list(unread)
        )

    ins, outs = context.probe.types.interface(model, first_use, [n for ns in outputs for n in ns])
    after: list[dict[str, None]] = [{} for _ in parts]
    for before, waiting in dag.control:
        if part_of[before] != part_of[waiting]:
            after[part_of[waiting]][choice.names[part_of[before]]] = None
    made = []
    for part, nodes in enumerate(parts):
        progress.step("cutting", part, len(parts))
        carved = carver.carve(
            nodes, (ins[n] for n in inputs[part]), (outs[n] for n in outputs[part])
        )
        device = choice.devices[part] if choice.devices else None
        if device == "accelerator":  # those that a control edge needs are made again
            carved = unpinned(carved)
        made.append(PartModel(carved, choice.names[part], list(after[part]), device))
    return made

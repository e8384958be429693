"""Cutting a model into the parts that a planner chose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from graphcut import progress
from graphcut.analysis.footprint import sizes_of
from graphcut.ir.carve import Carver
from graphcut.ir.model import Model
from graphcut.passes.pipeline import Piece, Work
from graphcut.passes.sort import unshadow
from graphcut.plan.partition.labels import Partition, members

#: The cost of a value of unknown size, when choosing what crosses: more than any usual tensor.
_UNKNOWN_COST = 1 << 40


@dataclass(frozen=True)
class Choice:
    partition: Partition
    names: list[str]
    #: Where a copied node stays if no part reads it, or if it writes an output.
    home: Sequence[int]
    devices: Sequence[str] = ()


class Chooser(Protocol):
    def choose(self, work: Work, constant: list[bool]) -> Choice:
        """Give each node of a sorted model a part; `constant` nodes are copied."""


def crossing_costs(work: Work, values: set[int]) -> list[int]:
    """Return what it costs for each value to cross; only those in `values` need be right."""
    index = work.model.index
    if not values:
        return [0] * index.dag.values
    sizes = sizes_of(index, work.probe.sized([index.names[value] for value in values]))
    return [_UNKNOWN_COST if size is None else size + 1 for size in sizes]


def bonds(model: Model) -> set[tuple[int, int]]:
    """Return the (producer, reader) pairs that make up a quantised op."""
    index = model.index
    dag, pairs = index.dag, set()
    for number, node in enumerate(index.nodes):
        if node.op_type == "DequantizeLinear":
            pairs |= {
                (number, reader) for value in dag.writes[number] for reader in dag.readers[value]
            }
        elif node.op_type == "QuantizeLinear" and dag.reads[number]:
            pairs.add((dag.producer[dag.reads[number][0]], number))
    return pairs


@dataclass(frozen=True)
class Cut:
    name: ClassVar[str] = "cut"
    chooser: Chooser

    def apply(self, work: Work) -> None:
        work.whole = model = work.model
        choice = self.chooser.choose(work, model.constant_nodes())
        if any(graph.bodies for graph in (model.index, *model.function_indexes)):
            unshadow(model)  # copies and inlining change what is defined before what
            model.changed()
        index, carver = model.index, Carver(model)
        dag, part_of = index.dag, choice.partition.part_of
        parts = members(dag, choice.partition, choice.home)
        returned = set(dag.outputs)
        inputs = [[n for n in carver.needs(nodes) if not carver.is_weight(n)] for nodes in parts]
        first_use = {
            name: at for at, name in enumerate(dict.fromkeys(n for ns in inputs for n in ns))
        }
        outputs = []
        for part, nodes in enumerate(parts):
            own = (n for n in nodes if (part_of[n] if part_of[n] >= 0 else choice.home[n]) == part)
            written = [value for node in own for value in dag.writes[node]]
            names = [
                index.names[v] for v in written if v in returned or index.names[v] in first_use
            ]
            if part == len(parts) - 1:
                names += [
                    name for name in dict.fromkeys(model.output_names) if carver.is_weight(name)
                ]
            unread = (
                index.names[v] for node in nodes for v in dag.writes[node] if not dag.readers[v]
            )
            outputs.append(
                sorted(names, key=lambda n: first_use.get(n, len(first_use))) or list(unread)
            )

        declared = {value.name: value for value in model.graph.output if value.type.ByteSize()}
        wanted = [
            *first_use,
            *(name for names in outputs for name in names if name not in declared),
        ]
        described = work.probe.describe(list(dict.fromkeys(wanted)))
        after: list[dict[str, None]] = [{} for _ in parts]
        for before, waiting in dag.control:
            if part_of[before] != part_of[waiting]:
                after[part_of[waiting]][choice.names[part_of[before]]] = None
        work.pieces = []
        for part, nodes in enumerate(parts):
            progress.step("cutting", part, len(parts))
            piece = carver.carve(
                nodes,
                (described[name] for name in inputs[part]),
                (declared.get(name) or described[name] for name in outputs[part]),
            )
            device = choice.devices[part] if choice.devices else None
            work.pieces.append(Piece(piece, choice.names[part], list(after[part]), device))

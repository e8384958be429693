"""The stable sort, of the graph and of every body and function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphcut.ir import walk
from graphcut.ir.index import Index, keep_nodes
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.passes.pipeline import Work


@dataclass(frozen=True)
class Sort:
    name: ClassVar[str] = "sort"

    def apply(self, work: Work) -> None:
        for piece in work.pieces:
            model = piece.model
            unsorted = [s for s in model.graphs() if s.order != list(range(len(s.nodes)))]
            if unsorted:
                unshadow(model)
                for graph in unsorted:
                    keep_nodes(graph.owner, graph.order)
                model.changed()


def permuted(model: Model, order: Sequence[int]) -> Model:
    """Return a copy of the model, without pins, whose nodes are in `order`."""
    result = Model(model.copy().proto)
    if model.index.bodies:
        unshadow(result)
    keep_nodes(result.graph, order)
    result.changed()
    return result


def unshadow(model: Model) -> None:
    """Rename a body's value that has the name of an outer one.

    That is valid only while the outer value is defined later in the file, so no longer once
    nodes move. The numbers in the model's index still hold afterwards; its names may not.
    """
    for top in (model.index, *model.function_indexes):
        if not top.bodies:
            continue
        taken = {name for graph in top.graphs() for name in graph.ids}
        queue: list[tuple[Index, list[Index]]] = [(top, [])]
        for graph, outer in queue:
            queue += [
                (body, [*outer, graph]) for bodies in graph.bodies.values() for body in bodies
            ]
            written = (graph.names[value] for values in graph.dag.writes for value in values)
            new_names = {}
            for name in written if outer else ():
                if any(name in s.ids and name not in s.captured for s in outer):
                    new_names[name] = walk.fresh(name, taken)
                    taken.add(new_names[name])
            if new_names and isinstance(graph.owner, pb.GraphProto):
                walk.rename_reads(graph.nodes, new_names)
                for node in graph.nodes:
                    node.output[:] = [new_names.get(name, name) for name in node.output]
                for value in (*graph.owner.output, *graph.owner.value_info):
                    value.name = new_names.get(value.name, value.name)

"""The stable sort, of the graph and of every body and function."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphcut.ir.model import Model
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.pipeline import Outcome, PassContext


@dataclass(frozen=True)
class Sort:
    name: ClassVar[str] = "sort"

    def apply(self, model: Model, context: PassContext) -> Outcome[None]:
        edit = Rewriter(model)
        if unsorted := [g for g in model.graphs() if g.order != list(range(len(g.nodes)))]:
            edit.unshadow()
            for graph in unsorted:
                edit.arrange(graph.order, graph)
        return Outcome(edit.finish(), None)

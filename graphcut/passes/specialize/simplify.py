"""Taking decided branches and folding constants, until neither leads to more."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from graphcut.analysis.infer import symbolic_facts
from graphcut.analysis.reachable import Branch, Reached, branch_name, branch_taken, reachable
from graphcut.ir import walk
from graphcut.ir.index import Index
from graphcut.ir.inline import Site, flattened, inlined
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.passes.prune import Prune
from graphcut.passes.specialize.fold import ConstantFolder
from graphcut.passes.specialize.misfit import refuse_misfit
from graphcut.passes.specialize.pools import with_floor_pools


@dataclass
class Simplified:
    branches: list[Branch] = field(default_factory=list)
    #: The functions that were inlined.
    functions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Simplify:
    name: ClassVar[str] = "fold"
    #: The model before it was narrowed. Shapes that clash there too are no fault of the sizes.
    original: Model
    flatten: bool = False
    fold_limit: int | None = None

    def apply(self, model: Model, context: PassContext) -> Outcome[Simplified]:
        report, folder = Simplified(), ConstantFolder(model, context, self.fold_limit)
        if self.flatten:
            used = walk.called(model.graph.node, walk.functions(model.proto))
            report.functions = sorted({name for _, name, _ in used})
            model = flattened(model)
        while True:
            graphs = reachable(model, symbolic_facts(model))
            if chosen := _branches(graphs, report) or _calls(model, graphs, report):
                model = inlined(model, chosen)
                continue
            if (respelt := with_floor_pools(model, graphs)) is not model:
                model = respelt
                continue
            refuse_misfit(model, self.original)
            folded = folder.fold(model, graphs)
            model = Prune().apply(folded, context).model
            if not folder.evaluated:  # inference had seen all that was folded
                return Outcome(model, report)


def _branches(graphs: Sequence[Reached], report: Simplified) -> dict[Site, Index]:
    chosen = {}
    for graph in graphs:
        index = graph.index
        for node in index.bodies:
            if branch := graph.branch(node):
                chosen[id(index), node] = branch
                nodes = sum(len(inner.nodes) for inner in branch.graphs())
                name = branch_name(index, node, branch)
                report.branches.append(Branch(index.label(node), name, nodes))
    return chosen


def _calls(model: Model, graphs: Sequence[Reached], report: Simplified) -> dict[Site, Index]:
    """Choose the calls to functions in which a branch or a shape is known for only some calls."""
    varying = set()
    for graph in graphs:
        if len(graph.facts) > 1 and any(_varies(graph)):
            while graph.outer:
                graph = graph.outer
            varying.add(id(graph.index))
    known = walk.functions(model.proto)
    keys = {key for key, index in model.callees.items() if id(index) in varying}
    keys |= {key for key, f in known.items() if keys & walk.called(f.node, known)}
    chosen = {}
    for index in model.index.graphs() if keys else ():
        for number, node in enumerate(index.nodes):
            if (key := walk.callee(node)) in keys:
                chosen[id(index), number] = model.callees[key]
                report.functions += [node.op_type] * (node.op_type not in report.functions)
    return chosen


def _varies(graph: Reached) -> Iterator[bool]:
    index = graph.index
    for number, node in enumerate(index.nodes):
        if number in index.bodies:
            yield any(branch_taken(index, number, facts) for facts in graph.facts)
        elif op_of(node).reads_shape and not graph[name := walk.first_output(node)].exact:
            yield any(name in facts and facts[name].exact for facts in graph.facts)

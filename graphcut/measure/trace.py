"""Sizes and times of a model's own nodes, from one profiled run with no optimisation."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.index import Index, node_label
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import ValueFacts
from graphcut.ort.child import Step
from graphcut.ort.sessions import Runtime, Values, element_named


@dataclass(frozen=True)
class Trace:
    #: The model that ran: each node has a name of its own, which the profile knows it by.
    model: Model
    #: By node name. Of a node that ran many times, the run with the largest outputs.
    steps: Mapping[str, Step]

    def seconds(self) -> list[float]:
        """Return the time of each node of the main graph."""
        steps = (self.steps.get(node.name) for node in self.model.graph.node)
        return [step.microseconds / 1e6 if step else 0.0 for step in steps]

    def complete(self, facts: Facts) -> Facts:
        """Return `facts` with unknown shapes filled in, and without the branches not taken."""
        return replace(self._complete(self.model.index, facts), traced=True)

    def _complete(self, index: Index, facts: Facts) -> Facts:
        by_name, inner = dict(facts.by_name), dict(facts.inner)
        for number, node in enumerate(index.nodes):
            if node.name not in self.steps:
                continue
            for name, seen in output_facts(node, self.steps[node.name]).items():
                if by_name[name].shape is None and not by_name[name].other:
                    by_name[name] = seen._replace(element=by_name[name].element or seen.element)
            if bodies := index.bodies.get(number):
                inner[walk.first_output(node)] = [
                    self._complete(body, known) if known and self._ran(body) else None
                    for body, known in zip(bodies, facts.inside(node), strict=False)
                ]
        return replace(facts, by_name=by_name, inner=inner)

    def _ran(self, body: Index) -> bool:
        return any(node.name in self.steps for node in body.nodes)


def output_facts(node: pb.NodeProto, step: Step) -> dict[str, ValueFacts]:
    pairs = zip(filter(None, node.output), step.outputs, strict=False)
    return {
        name: ValueFacts(element_named(element), tuple(shape)) for name, (element, shape) in pairs
    }


def trace(runtime: Runtime, model: Model, feeds: Values) -> Trace:
    """Run the model, on the CPU if it loads there. Raises `RunError` if it does not run."""
    model = _with_distinct_names(model)
    with runtime.open_for_facts(model, profile=True) as session:
        session.run(feeds)
        steps = sorted(session.profile(), key=lambda s: sum(math.prod(d) for _, d in s.outputs))
    return Trace(model, {step.name: step for step in steps})


def _with_distinct_names(model: Model) -> Model:
    """Name nodes that have no name, or share one, by their label, which messages can quote."""
    edit = Rewriter(model)
    uses = Counter(node.name for graph in model.index.graphs() for node in graph.nodes)
    for graph in model.index.graphs():
        for node in graph.nodes:
            if not node.name or uses[node.name] > 1 or not walk.is_text(node.name):
                edit.rename_node(node, edit.fresh(node_label(node)))
                edit.set_control_edges([])
    return edit.finish()

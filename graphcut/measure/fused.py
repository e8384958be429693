"""The graph that onnxruntime really runs, as a memory problem."""

from __future__ import annotations

from dataclasses import replace

from graphcut.analysis.footprint import buffer_pools, footprint
from graphcut.analysis.order import PinRule, pin_for
from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts
from graphcut.measure.observed import Observation
from graphcut.plan.dag import stable_order
from graphcut.plan.liveness import peak
from graphcut.plan.order.steer import PinProblem

#: A tensor of this share of the peak is worth a pin that costs a copy.
_LARGE = 0.05

Origins = list[tuple[str, ...]]


def origins_of(model: Model, fused: Index, facts: Facts) -> Origins:
    """A change of layout renames tensors, and either keeps a node's name or makes one from its
    old output."""
    by_node = {node.name: node.output[0] for node in model.graph.node if node.output}
    return [
        tuple(
            name
            if name in facts
            else by_node.get(node.name, walk.text(node.name).removesuffix("_nchwc"))
            for name in node.output
        )
        for node in fused.nodes
    ]


def fused_facts(model: Model, seen: Observation, origins: Origins, facts: Facts) -> Facts:
    """Return the shapes in the graph that ran: from the run, or else from the original's."""
    known = {value.name: facts.get(value.name, ValueFacts()) for value in model.inputs}
    for node, names in zip(seen.ran.index.nodes, origins, strict=True):
        for name, old in zip(node.output, names, strict=True):
            known[name] = seen.facts.get(name) or facts.get(old, ValueFacts())
    return Facts(known, facts.inner)


def _made(model: Model, fused: Index) -> set[int]:
    """Return the nodes that an optimisation made."""

    def signature(node: pb.NodeProto) -> tuple[str, ...]:
        return node.domain, node.op_type, *node.output

    own = set(map(signature, model.graph.node))
    return {n for n, node in enumerate(fused.nodes) if signature(node) not in own}


def _by_place(model: Model, origins: Origins) -> list[int]:
    """Sort the fused nodes by where their values are written in the model's file."""
    place = {name: at for at, node in enumerate(model.graph.node) for name in node.output}
    latest = [max((place.get(name, 0) for name in names), default=0) for names in origins]
    return sorted(range(len(origins)), key=latest.__getitem__)


class FusedGraph:
    """What a session at one `level` of optimisation made of `model`.

    `facts` are the concrete shapes of the model's values; `static` says that it has no others.
    """

    def __init__(
        self,
        model: Model,
        seen: Observation,
        facts: Facts,
        static: bool,
        level: str,
        rule: PinRule,
    ) -> None:
        self.level = level
        index = seen.ran.index
        #: The original's values that each node stands for.
        self.origins = origins_of(model, index, facts)
        known, made = fused_facts(model, seen, self.origins, facts), _made(model, index)
        index = self._with_control(index, model) if model.control_edges else index
        buffers = replace(footprint(seen.ran, known, optimised=True), index=index)
        dag = index.dag
        #: The original tensor that a pin on each node would read.
        self.tensors = {n: pin for n in index.order if (pin := pin_for(index, n, facts, rule))}
        pinned = ((node, index.ids[name]) for node, name in self.tensors.items())
        unread = {node: value for node, value in pinned if not dag.readers[value]}
        self.pinning = PinProblem(
            dag,
            buffers.problem(set(unread.values())),
            buffer_pools(index, known, static),
            made=made,
            pinnable=self.tensors.keys(),
            unread=unread,
        )
        pins = {dag.producer[index.ids[name]] for name in seen.ran.pins}
        #: The peak of the order that the session chose, by the estimate.
        self.peak = max(self.pinning.steps(range(len(dag)), pins), default=0)
        #: How much of that is freed buffers that wait for reuse.
        self.pooled = (
            self.peak - peak(self.pinning.problem, range(len(dag))) if self.pinning.pools else 0
        )
        #: The order nearest to that of the model's file.
        self.in_file = stable_order(dag.preds, _by_place(model, self.origins))
        #: Whether large tensors have lost their names.
        self.renamed = any(
            name not in facts and (size or 0) > self.peak * _LARGE
            for name, size in zip(index.names, buffers.known, strict=True)
        )

    def _with_control(self, index: Index, model: Model) -> Index:
        """Add the control edges whose nodes can be found, if the session obeyed them."""
        place = {name: node for node, origins in enumerate(self.origins) for name in origins}
        ends = [
            [
                next((place[name] for name in model.index.nodes[n].output if name in place), -1)
                for n in edge
            ]
            for edge in model.index.dag.control
        ]
        control = [(before, after) for before, after in ends if 0 <= before < after]
        return replace(index, dag=replace(index.dag, control=control)) if control else index

"""Keeping only what lies between named tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphcut.errors import InputError, some
from graphcut.ir.carve import Carver
from graphcut.ir.contract import Contract
from graphcut.ir.model import Model
from graphcut.ir.selection import Listed, select_tensors
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.plan.dag import reach


@dataclass(frozen=True)
class Extract:
    name: ClassVar[str] = "extract"
    #: None stands for those of the model's own that are needed, and for all of its outputs.
    inputs: Listed | None
    outputs: Listed | None

    def apply(self, model: Model, context: PassContext) -> Outcome[None]:
        model = context.probe.types.restated(model)
        index, carver = model.index, Carver(model)
        dag, ends = index.dag, model.output_names
        outputs = select_tensors(index, ends if self.outputs is None else self.outputs, ends)
        if not outputs:
            raise InputError("--outputs names no tensor")
        own = [value.name for value in model.inputs]
        inputs = select_tensors(index, own if self.inputs is None else self.inputs, own)
        given = {index.value(name) for name in inputs}
        unlisted = {index.ids[name] for name in own} - given
        preds = [
            [dag.producer[v] for v in vs if v not in given and dag.producer[v] >= 0]
            for vs in dag.reads
        ]

        # What can be computed from the inputs listed; a control edge from there still holds.
        able = bytearray(len(dag))
        for node in index.order:
            able[node] = unlisted.isdisjoint(dag.reads[node]) and all(able[p] for p in preds[node])
        upstream = reach((dag.producer[v] for v in given if dag.producer[v] >= 0), dag.preds)
        for before, after in dag.control:
            if able[before] and before not in upstream:
                preds[after].append(before)
        wanted = [value for value in map(index.value, outputs) if value not in given]
        nodes = sorted(reach((dag.producer[v] for v in wanted if dag.producer[v] >= 0), preds))
        needed = [*carver.needs(nodes), *outputs]
        if missing := [n for n in dict.fromkeys(needed) if index.ids[n] in unlisted]:
            raise InputError(
                f"the outputs also depend on {some(map(repr, missing))}, which --inputs does not list"
                + _frontier(model, nodes, given)
            )
        if self.inputs is None:
            inputs = [name for name in inputs if name in needed]
        elif idle := [
            f"'{n}'"
            for n in inputs
            if n not in needed and all(index.ids[n] not in dag.reads[i] for i in nodes)
        ]:
            context.warn(f"the outputs do not depend on {some(idle)}")
        inside = set(nodes)
        edges = zip(dag.control, model.control_edges, strict=True)
        if cut := [
            f"{a} -> {b}"
            for (before, after), (a, b) in edges
            if after in inside and before not in inside
        ]:
            context.warn(f"the control edge {some(cut)} starts outside the part, and is left out")

        ins, outs = context.probe.types.interface(model, inputs, outputs)
        feedable = {value.name for value in model.feedable}
        subgraph = carver.carve(
            nodes,
            (ins[name] for name in inputs),
            (outs[name] for name in outputs),
            without_weights=set(inputs) - feedable,
        )
        return Outcome(subgraph, None, Contract(subgraph=True))


def _frontier(model: Model, nodes: list[int], given: set[int]) -> str:
    """Name the inner tensors that would do in place of the missing inputs."""
    index = model.index
    dag, constant = index.dag, model.constant_nodes()
    after = reach((reader for value in given for reader in dag.readers[value]), dag.succs)
    entering = {
        index.names[value]: None
        for node in nodes
        if node in after
        for value in dag.reads[node]
        if value not in given
        and (p := dag.producer[value]) >= 0
        and p not in after
        and not constant[p]
    }
    return f"\nadd that, or what the part reads of it: {some(entering)}" if entering else ""

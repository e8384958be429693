"""The steps of `specialize`, and its report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from graphcut.inputs.sizes import input_dims
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.values import show_type
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.passes.sort import Sort
from graphcut.passes.specialize.declare import DeclareShapes
from graphcut.passes.specialize.narrow import Narrow
from graphcut.passes.specialize.report import Specialized
from graphcut.passes.specialize.simplify import Simplify
from graphcut.passes.specialize.slice import Sliced, SliceOutputs, Subscript


@dataclass(frozen=True)
class Specialize:
    name: ClassVar[str] = "specialize"
    narrow: Narrow
    slices: Mapping[str, Subscript]
    flatten: bool
    fold_limit: int | None = None

    def apply(self, model: Model, context: PassContext) -> Outcome[Specialized]:
        original, unread = model.unindexed(), _unread(model)
        model = self.narrow.apply(Sort().apply(model, context).model, context).model
        simplified = Simplify(original, self.flatten, self.fold_limit).apply(model, context)
        model, sliced = simplified.model, Sliced(0, [])
        if self.slices:
            done = SliceOutputs(self.slices).apply(model, context)
            model, sliced = Simplify(original).apply(done.model, context).model, done.report
        declared = DeclareShapes().apply(model, context)
        model = declared.model
        nodes = list(walk.all_nodes(model.proto))
        dims = (dim for value in model.inputs for dim in input_dims(value))
        report = Specialized(
            inputs={value.name: show_type(value.type) for value in model.inputs},
            outputs={value.name: show_type(value.type) for value in model.graph.output},
            dims=dict(self.narrow.dims),
            dynamic_dims=list(dict.fromkeys(dim for dim in dims if isinstance(dim, str))),
            removed_inputs=list(self.narrow.values),
            unread_inputs=[name for name in _unread(model) if name not in unread],
            branches=simplified.report.branches,
            functions=simplified.report.functions,
            ifs_left=sum(walk.is_op(node, "If") for node in nodes),
            shape_nodes_left=sum(op_of(node).reads_shape for node in nodes),
            static_tensors=declared.report.static,
            dynamic_tensors=declared.report.dynamic,
            sliced_nodes=sliced.nodes,
            sliced_tensors=sliced.tensors,
        )
        subscripts = {name: subscript.for_numpy() for name, subscript in self.slices.items()}
        return Outcome(model, report, replace(self.narrow.contract, subscripts=subscripts))


def _unread(model: Model) -> list[str]:
    index = model.index
    values = (index.ids[value.name] for value in model.inputs)
    returned = set(index.dag.outputs)
    return [index.names[v] for v in values if not index.dag.readers[v] and v not in returned]

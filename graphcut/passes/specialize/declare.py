"""Declaring the shapes that are now proved, in place of those that the file had."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from graphcut.analysis.infer import ANONYMOUS, symbolic_facts
from graphcut.analysis.reachable import Reached, reachable
from graphcut.ir import walk
from graphcut.ir.functions import FUNCTION_INFO_IR
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import ValueFacts, facts_of
from graphcut.passes.pipeline import Outcome, PassContext


@dataclass(frozen=True)
class Declared:
    static: int
    #: The tensors whose shape is still open, in the order in which they are computed.
    dynamic: list[str]


@dataclass(frozen=True)
class DeclareShapes:
    name: ClassVar[str] = "declare"

    def apply(self, model: Model, context: PassContext) -> Outcome[Declared]:
        edit, static, dynamic = Rewriter(model), 0, []
        dims = (dim for value in model.feedable for dim in facts_of(value.type).dims or ())
        names = {dim for dim in dims if isinstance(dim, str) and dim not in ANONYMOUS}
        graphs = reachable(model, symbolic_facts(model))
        branches = {
            id(body)
            for graph in graphs
            for node, bodies in graph.index.bodies.items()
            for body in bodies
            if walk.is_op(graph.index.nodes[node], "If")
        }
        for graph in graphs:
            index, owner = graph.index, graph.index.owner
            is_main, is_graph = index is model.index, isinstance(owner, pb.GraphProto)
            stated = {
                value.name: _restated(value, graph[value.name], names, keep=False)
                for value in owner.value_info
                if value.name in index.ids
            }
            returned = set(index.dag.outputs)
            may_add = is_graph or model.proto.ir_version >= FUNCTION_INFO_IR
            for name in _computed(graph):
                fact = graph[name]
                if fact.element and fact.shape is not None:
                    static += 1
                    if may_add and name not in stated and index.ids[name] not in returned:
                        stated[name] = pb.ValueInfoProto(name=name, type=fact.type_proto())
                elif not fact.other:
                    dynamic.append(name)
            edit.declare(stated.values(), index)
            if isinstance(owner, pb.GraphProto):
                outputs = list(owner.output)
                # A Loop that makes no trip takes the shapes of its results from its body's outputs.
                if is_main or id(index) in branches:
                    outputs = [_restated(v, graph[v.name], names, keep=is_main) for v in outputs]
                edit.set_outputs(outputs, index)
        return Outcome(edit.finish(), Declared(static, dynamic))


def _computed(graph: Reached) -> list[str]:
    index = graph.index
    nodes = (index.nodes[node] for node in index.order)
    return [name for node in nodes if not op_of(node).constant for name in node.output if name]


def _restated(
    value: pb.ValueInfoProto, fact: ValueFacts, names: Collection[str], keep: bool
) -> pb.ValueInfoProto:
    """Return a declaration of what is proved. With `keep`, the rest of what it says stays."""
    if not fact.element or value.type.WhichOneof("value") not in (None, "tensor_type"):
        return value
    value = walk.copied(value)
    tensor = value.type.tensor_type
    tensor.elem_type = fact.element
    if fact.dims is None:
        if not keep:
            tensor.ClearField("shape")
        return value
    tensor.shape.SetInParent()
    if len(tensor.shape.dim) != len(fact.dims):
        del tensor.shape.dim[:]
        tensor.shape.dim.extend(pb.TensorShapeProto.Dimension() for _ in fact.dims)
    for dim, proved in zip(tensor.shape.dim, fact.dims, strict=True):
        if isinstance(proved, int):
            dim.dim_value = proved
        elif isinstance(proved, str) and proved in names:
            dim.dim_param = proved
        elif not keep:
            dim.ClearField("value")
    return value

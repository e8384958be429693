"""Keeping the slices of a dynamically quantised product fusable.

onnxruntime fuses MatMulInteger, Cast and Mul into one kernel only where the product of the two
scales is computed in the same graph, for that one reader. Slices would share it.
"""

from __future__ import annotations

from graphcut.ir import walk
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.memory.clone import mark


def with_own_scales(model: Model) -> Model:
    """Give each scaled integer product its own copy of the Mul that makes its scale."""
    edit = Rewriter(model)
    if not edit.find("MatMulInteger"):
        return model
    scopes: list[tuple[Index, ...]] = [(model.index,)]
    copies = 0
    for scope in scopes:
        graph = scope[0]
        scopes += [(body, *scope) for bodies in graph.bodies.values() for body in bodies]
        for node in graph.nodes:
            if not (walk.is_op(node, "Mul") and _is_cast_product(graph, node.input[0])):
                continue
            scale = node.input[1]
            owner = next(outer for outer in scope if scale not in outer.captured)
            is_own = owner is graph and len(graph.dag.readers[graph.ids[scale]]) == 1
            if (maker := _writer(owner, scale, "Mul")) and not is_own:
                new, copies = edit.before(node), copies + 1
                edit.redirect(node, {scale: new.add("Mul", *maker.input)})
                mark(new.nodes[-1], copies)
    result = edit.finish()
    return _without_unread(result, model) if copies else result


def _writer(graph: Index, name: str, op_type: str) -> pb.NodeProto | None:
    number = graph.dag.producer[graph.ids[name]]
    return graph.nodes[number] if number >= 0 and walk.is_op(graph.nodes[number], op_type) else None


def _is_cast_product(graph: Index, name: str) -> bool:
    cast = _writer(graph, name, "Cast")
    return bool(cast and _writer(graph, cast.input[0], "MatMulInteger"))


def _without_unread(model: Model, source: Model) -> Model:
    """Remove the Muls that only their copies have replaced."""
    edit = Rewriter(model)
    for graph, old in zip(model.index.graphs(), source.index.graphs(), strict=True):
        unread = (graph.nodes[number] for number in graph.dag.leaves())
        edit.remove(
            node
            for node in unread
            if walk.is_op(node, "Mul")
            and old.dag.readers[old.ids[node.output[0]]]
            and graph.ids[node.output[0]] not in graph.dag.outputs
        )
    return edit.finish()

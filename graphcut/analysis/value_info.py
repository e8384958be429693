"""Clearing the shapes in value_info that are not proved, since they may be stale."""

from __future__ import annotations

from collections.abc import Iterator

from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import Dim


def _dim_names(values: list[pb.ValueInfoProto]) -> Iterator[str]:
    return (dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim)


def proved_value_info(model: Model, facts: Facts) -> tuple[Model, dict[str, Dim]]:
    """Return the model with only proved sizes in value_info, and what each dimension name means.

    onnxruntime trusts value_info when it folds shapes and reuses buffers.
    """
    meanings: dict[str, Dim] = {name: name for name in _dim_names([*model.graph.input])}
    edit, queue = Rewriter(model), [(model.index, facts)]
    for graph, known in queue:
        for number, bodies in graph.bodies.items():
            pairs = zip(bodies, known.inside(graph.nodes[number]), strict=False)
            queue += [(body, inner) for body, inner in pairs if inner is not None]
        for at, value in enumerate(graph.owner.value_info):
            tensor = value.type.tensor_type
            if value.name not in known or not tensor.HasField("shape"):
                continue
            dims = known[value.name].dims
            if dims is None or len(dims) != len(tensor.shape.dim):
                edit.twin(graph).value_info[at].type.tensor_type.ClearField("shape")
                continue
            for axis, (stated, dim) in enumerate(zip(tensor.shape.dim, dims, strict=True)):
                if stated.HasField("dim_value"):
                    holds = stated.dim_value == dim
                else:
                    name = walk.text(stated.dim_param)
                    holds = not name or meanings.setdefault(name, dim) == dim
                if not holds:
                    shape = edit.twin(graph).value_info[at].type.tensor_type.shape
                    shape.dim[axis].ClearField("value")
    return edit.finish(), dict.fromkeys(_dim_names([*model.graph.output])) | meanings

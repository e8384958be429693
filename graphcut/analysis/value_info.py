"""Clearing the shapes in value_info that are not proved, since they may be stale."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import Dim


def _dim_names(values: list[pb.ValueInfoProto]) -> Iterator[str]:
    return (dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim)


def _declarations(model: Model, graph: Index) -> Iterator[pb.ValueInfoProto]:
    """An output's shape is part of the signature, and matters here only if a node reads it."""
    yield from graph.owner.value_info
    if isinstance(owner := graph.owner, pb.GraphProto):
        read = (v for v in owner.output if graph.dag.readers[graph.ids[v.name]])
        yield from (v for v in read if graph.dag.producer[graph.ids[v.name]] >= 0)


def _proved(
    value: pb.ValueInfoProto, dims: Sequence[Dim] | None, meanings: dict[str, Dim]
) -> pb.ValueInfoProto | None:
    """Return a declaration without the sizes that are not proved; None if all of them are."""
    proved = walk.copied(value)
    if not (tensor := proved.type.tensor_type).HasField("shape"):
        return None
    if dims is None or len(dims) != len(tensor.shape.dim):
        tensor.ClearField("shape")
    for stated, dim in zip(tensor.shape.dim, dims or (), strict=False):
        name = walk.text(stated.dim_param)
        if (stated.HasField("dim_value") and stated.dim_value != dim) or (
            name and meanings.setdefault(name, dim) != dim
        ):
            stated.ClearField("value")
    return None if proved == value else proved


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
        stated = (value for value in _declarations(model, graph) if value.name in known)
        cleared = (_proved(value, known[value.name].dims, meanings) for value in stated)
        if proved := [value for value in cleared if value is not None]:
            edit.declare(proved, graph)
    return edit.finish(), dict.fromkeys(_dim_names([*model.graph.output])) | meanings

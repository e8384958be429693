"""The weights that each graph can read, and the nodes that only convert them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from graphcut.ir import mapped, walk
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter


@dataclass(frozen=True)
class Scope:
    """A graph or body, with what is visible in it."""

    index: Index
    weights: Mapping[str, pb.TensorProto]
    writers: Mapping[str, pb.NodeProto]


def scopes(model: Model) -> Iterator[Scope]:
    """Yield the main graph and its bodies, outermost first."""
    outer: dict[int, Mapping[str, pb.NodeProto]] = {}
    for index, (_, weights) in zip(model.index.graphs(), mapped.scopes(model.proto), strict=True):
        above = outer.get(id(index), {})
        writers = {name: above[name] for name in index.captured if name in above}
        writers |= {name: node for node in index.nodes for name in node.output if name}
        visible = {**above, **writers} if index.bodies else {}
        outer |= {id(body): visible for bodies in index.bodies.values() for body in bodies}
        yield Scope(index, weights, writers)


def without_unread(model: Model, names: Collection[str]) -> Model:
    """Remove those of some weights, and of the nodes that convert them, that nothing reads."""
    while names:
        edit = Rewriter(model)
        for index in model.index.graphs():
            dag, outputs = index.dag, set(index.dag.outputs)
            values = (index.ids[name] for name in names if name in index.ids)
            unread = [value for value in values if not dag.readers[value] and value not in outputs]
            edit.remove(index.nodes[dag.producer[v]] for v in unread if dag.producer[v] >= 0)
            weights = set(walk.weight_names(index.owner))
            edit.remove_weights(weights.intersection(index.names[v] for v in unread), index)
        if (pruned := edit.finish()) is model:
            break
        model = pruned
    return model

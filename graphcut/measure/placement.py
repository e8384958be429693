"""Asking a provider which nodes of a model it takes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from graphcut import progress
from graphcut.ir import walk
from graphcut.ir.model import Model, store_control_edges
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime

#: Each node is named by its number. Inlining and changes of layout add to a name, and keep this.
_NAME, _NUMBER = "<node {}>", re.compile(r"<node (\d+)>")


@dataclass(frozen=True)
class Placed:
    #: For each node of the main graph with any, the nodes left on the CPU: itself, or inner ones.
    left: Mapping[int, list[pb.NodeProto]]
    #: The same without those that the provider can run, but onnxruntime prefers on the CPU.
    refused: Mapping[int, list[pb.NodeProto]]
    takes_any: bool


def placement(runtime: Runtime, model: Model, provider: Provider) -> Placed:
    """Load the model on a provider other than the CPU. Raises `RunError` if it does not load."""
    progress.step(f"asking {provider.name} which nodes it takes")
    proto, originals = walk.copied(model.proto), list(walk.all_nodes(model.proto))
    store_control_edges(proto, [])
    for number, node in enumerate(walk.all_nodes(proto)):
        node.name = _NAME.format(number)
    with runtime.open(Model(proto), provider=provider, reasons=True) as session:
        found = session.assignment
    assert found
    left, taken = (_numbers(name for name, _ in nodes) for nodes in (found.left, found.taken))
    known = walk.functions(proto)
    # An op that ONNX defines by a function may be replaced by nodes with no name. If any of those
    # that is no shape arithmetic stays on the CPU, all the ops that were replaced count as left.
    nameless = (pb.NodeProto(op_type=op) for name, op in found.left if not _NUMBER.search(name))
    if not found.taken or (taken and not all(map(is_arithmetic, nameless))):
        left |= {
            number
            for number, node in enumerate(originals)
            if number not in taken and not op_of(node).constant and walk.callee(node) not in known
        }
    preferred = _numbers(found.preferred)
    inside = {
        top: sorted(left & _numbers(inner.name for inner in walk.inside(node, known)))
        for top, node in enumerate(proto.graph.node)
    }

    def nodes(wanted: set[int]) -> dict[int, list[pb.NodeProto]]:
        lists = {top: [originals[n] for n in ns if n in wanted] for top, ns in inside.items()}
        return {top: listed for top, listed in lists.items() if listed}

    return Placed(nodes(left), nodes(left - preferred), bool(found.taken))


def is_arithmetic(node: pb.NodeProto) -> bool:
    """Say whether models use this op to compute shapes."""
    op = op_of(node)
    return op.reads_shape or op.evaluates or op.constant or op.moves is not None


def _numbers(names: Iterable[str]) -> set[int]:
    return {int(number) for name in names for number in _NUMBER.findall(name)}

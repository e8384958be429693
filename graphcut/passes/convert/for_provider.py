"""Lowering what a provider leaves on the CPU, by asking it until it takes all that is new."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from graphcut.ir import walk
from graphcut.ir.index import node_label
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import UNKNOWN, type_name
from graphcut.passes.convert.legalise import Target
from graphcut.passes.convert.lower import Lowered, facts_by_graph, lowered
from graphcut.passes.convert.report import Refused
from graphcut.passes.convert.values import TEMPORARY
from graphcut.passes.pipeline import PassContext
from graphcut.passes.split.by_provider import refused_nodes

#: Each round loads the model once.
_MOST_ROUNDS = 8


def lowered_for_provider(model: Model, target: Target, context: PassContext) -> Lowered:
    """The provider's refusal of a node stands for the node itself and, among new nodes, for all
    of its op and types."""
    kind = context.probe.runtime.provider.kind
    refused = refused_nodes(model, context.probe)
    own = {(node.op_type, walk.first_output(node)) for node in refused}
    kinds = _kinds(model, refused)

    def unwanted(node: pb.NodeProto, types: Collection[int]) -> str:
        output = walk.first_output(node)
        is_new = output.startswith(TEMPORARY)
        if (node.op_type, frozenset(types)) in kinds if is_new else (node.op_type, output) in own:
            of = " and ".join(map(type_name, sorted(types)))
            return f"{kind} does not take {'' if is_new else 'this '}{node.op_type} of {of}"
        return ""

    target = replace(target, unwanted=unwanted, free_casts=False)
    done = Lowered(model, [], [])
    for _ in range(_MOST_ROUNDS):
        done = lowered(model, target, context)
        if not done.replaced:
            break
        refused = refused_nodes(done.model, context.probe)
        new = [node for node in refused if (node.op_type, walk.first_output(node)) not in own]
        if (more := _kinds(done.model, new)) <= kinds:
            break
        kinds |= more
    reasons = {each.node: each for each in done.left}
    left = [
        reasons.get(label := node_label(node))
        or Refused(label, node.op_type, f"{kind} does not take this {node.op_type}")
        for node in refused
    ]
    # No rewrite takes int64 out of a signature, and these few values cost little on the CPU.
    of_int64 = {
        label for label, _, types in _typed(done.model, refused) if pb.TensorProto.INT64 in types
    }
    return replace(
        done,
        left=[each for each in left if each.node not in of_int64],
        tolerated=[each for each in left if each.node in of_int64],
    )


def _kinds(model: Model, nodes: list[pb.NodeProto]) -> set[tuple[str, frozenset[int]]]:
    return {(op_type, types) for _, op_type, types in _typed(model, nodes)}


def _typed(model: Model, nodes: list[pb.NodeProto]) -> Iterator[tuple[str, str, frozenset[int]]]:
    """Yield each node's label and op, with the types of its first input and its outputs."""
    every = [facts for calls in facts_by_graph(model).values() for facts in calls]
    for node in nodes:
        for facts in every:
            if walk.first_output(node) in facts:
                types = {facts.get(n, UNKNOWN).element for n in (*node.input[:1], *node.output)}
                yield node_label(node), node.op_type, frozenset(types - {0})

"""The values that depend on random ops. Each provider draws its own numbers, whatever the seed."""

from __future__ import annotations

from graphcut.analysis.infer import symbolic_facts
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.ops import is_random, op_of
from graphcut.ir.proto import pb
from graphcut.plan.dag import reach

REASON = "random ops draw other numbers on each provider and runtime, whatever the seed"


def random_nodes(model: Model) -> list[int]:
    """Return the nodes of the main graph that draw random numbers, or hold a node that does."""
    known = walk.functions(model.proto)

    def is_off(node: pb.NodeProto) -> bool:
        flag = op_of(node).training_flag
        return flag is not None and symbolic_facts(model)[node.input[flag]].content == (False,)

    return [
        number
        for number, node in enumerate(model.index.nodes)
        if any(map(is_random, walk.inside(node, known))) and not is_off(node)
    ]


def random_values(model: Model) -> set[str]:
    index = model.index
    nodes = reach(random_nodes(model), index.dag.succs)
    return {name for node in nodes for name in index.nodes[node].output}

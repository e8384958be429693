"""A model as a chain, for the planners that cut or recompute by size."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from graphcut.analysis.footprint import footprint
from graphcut.analysis.order import default_peak, valid_default_order
from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.stored import tensor_bytes, weight_bytes
from graphcut.ir.values import UNKNOWN
from graphcut.plan.linearize import side_values
from graphcut.plan.liveness import build_problem
from graphcut.plan.order.schedule import schedule
from graphcut.plan.partition.balance import Chain

_SIDE_INPUT = re.compile("mask|position|length", re.IGNORECASE)
#: A rough order will do for choosing cuts, as each part is run in an order of its own.
_ORDER_EFFORT = 0.05


def side_of(model: Model, order: Sequence[int]) -> set[int]:
    """Return the masks, the shapes and what is computed from those alone."""
    index = model.index
    seeds = {
        index.ids[value.name]
        for value in model.inputs
        if _SIDE_INPUT.search(value.name) or value.type.tensor_type.elem_type == pb.TensorProto.BOOL
    }
    inputs = {index.ids[value.name] for value in model.inputs}
    if seeds == inputs:
        seeds = set()
    for node, values in zip(index.nodes, index.dag.writes, strict=True):
        if op_of(node).reads_shape:
            seeds.update(values)
    return side_values(index.dag, order, seeds, inputs)


def node_weights(model: Model, constant: Sequence[bool]) -> list[dict[int, int]]:
    """Return, for each node, the bytes of each weight that a part with that node must hold.

    A weight is known by its value's number; those inside a node, by a negative one.
    """
    index, graph, known = model.index, model.graph, walk.functions(model.proto)
    held = {index.ids[name]: weight_bytes(weight) for name, weight in walk.weights(graph).items()}
    weights: list[dict[int, int]] = [{} for _ in index.nodes]
    for number in index.order:
        node, own = index.nodes[number], weights[number]
        if node.attribute or known:
            tensors = (
                t
                for inner in walk.inside(node, known)
                for t, _ in walk.attribute_tensors(inner.attribute)
            )
            if size := sum(map(tensor_bytes, tensors)):
                own[-1 - number] = size
        for value in index.dag.reads[number]:
            producer = index.dag.producer[value]
            if value in held:
                own[value] = held[value]
            elif producer >= 0 and constant[producer]:
                own |= weights[producer]
    return weights


def build_chain(model: Model, constant: Sequence[bool], facts: Facts) -> Chain:
    index, buffers = model.index, footprint(model, facts)
    dag = index.dag
    fixed = {index.ids[name] for name in walk.weight_names(model.graph)}
    fixed.update(
        value for node, copied in enumerate(constant) if copied for value in dag.writes[node]
    )
    # A copied node is not in the chain. What it makes at run time, such as a dequantised weight,
    # counts as scratch of the nodes that read it.
    scratch = Counter(buffers.scratch())
    for value in fixed:
        for reader in dag.readers[value] if buffers.size[value] else ():
            scratch[reader] += buffers.size[value] * (not constant[reader])
    size = [0 if value in fixed else bytes_ for value, bytes_ in enumerate(buffers.size)]
    # For the order, unread values are freed at once, so that a dead node stays beside its input.
    problem, loose = (
        build_problem(dag, size, buffers.aliases, buffers.in_place, released, scratch)
        for released in ((), range(dag.values))
    )
    found = schedule(loose, [index.order, valid_default_order(model)], _ORDER_EFFORT)
    order = [node for node in found.order if not constant[node]]
    for value_info in model.inputs:
        size[index.ids[value_info.name]] = facts[value_info.name].size or 0
    # A sequence's shapes do not cross a cut, so a cut after it is joined is the better one.
    for value in buffers.collected:
        size[value] *= 2
    return Chain(dag, order, problem, size, node_weights(model, constant), frozenset(fixed))


def part_bytes(part: Model, facts: Facts) -> int:
    """Return the estimated memory of a part: its weights, its inputs and its peak."""
    inputs = sum(facts.get(value.name, UNKNOWN).size or 0 for value in part.inputs)
    return part.weight_bytes() + inputs + default_peak(part, facts)

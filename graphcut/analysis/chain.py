"""A model as a chain, for the planners that cut or recompute by size."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from graphcut.analysis.footprint import default_peak, memory_problem, sizes_of, valid_default_order
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.stored import tensor_bytes
from graphcut.ir.values import ValueFacts
from graphcut.plan.linearize import side_values
from graphcut.plan.order.schedule import schedule
from graphcut.plan.partition.balance import Chain

_SIDE_INPUT = re.compile("mask|position|length", re.IGNORECASE)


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
        if walk.is_op(node, "Shape", "Size"):
            seeds.update(values)
    return side_values(index.dag, order, seeds, inputs)


def node_weights(model: Model, constant: Sequence[bool]) -> list[dict[int, int]]:
    """Return, for each node, the bytes of each weight that a part with that node must hold.

    A weight is known by its value's number; those inside a node, by a negative one.
    """
    index, graph, known = model.index, model.graph, walk.functions(model.proto)
    held = {index.ids[t.name]: tensor_bytes(t) for t in graph.initializer}
    for sparse in graph.sparse_initializer:
        held[index.ids[sparse.values.name]] = tensor_bytes(sparse.values) + tensor_bytes(
            sparse.indices
        )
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


def build_chain(model: Model, constant: Sequence[bool], facts: Mapping[str, ValueFacts]) -> Chain:
    index = model.index
    dag = index.dag
    fixed = {index.ids[name] for name in walk.weight_names(model.graph)}
    fixed.update(
        value
        for values, copied in zip(dag.writes, constant, strict=True)
        if copied
        for value in values
    )
    sizes = sizes_of(index, facts)
    problem = memory_problem(
        index, [0 if value in fixed else size for value, size in enumerate(sizes)]
    )
    starts = [index.order, valid_default_order(model)]
    # Unread values are let go here, so that a dead node stays beside what it reads.
    loose = memory_problem(index, problem.size, range(dag.values))
    order = [node for node in schedule(loose, starts, effort=0.05).order if not constant[node]]
    size = list(problem.size)
    for value in model.inputs:
        size[index.ids[value.name]] = facts[value.name].size or 0
    return Chain(dag, order, problem, size, node_weights(model, constant), frozenset(fixed))


def part_bytes(part: Model, facts: Mapping[str, ValueFacts]) -> int:
    """Return the estimated memory of a part: its weights, its inputs and its peak.

    What follows from weights alone is computed when the part loads, and takes their place.
    """
    index = part.index
    folded = {
        n
        for node, fixed in zip(index.nodes, part.constant_nodes(), strict=True)
        if fixed
        for n in node.output
    }
    own = {
        name: ValueFacts(pb.TensorProto.BOOL, (0,))
        if name in folded
        else facts.get(name, ValueFacts())
        for name in index.names
    }
    inputs = sum(own[value.name].size or 0 for value in part.inputs)
    return part.weight_bytes() + inputs + default_peak(part, own)

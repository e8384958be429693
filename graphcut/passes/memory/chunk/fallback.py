"""Writing the If that chooses between a region's slices and its original nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from graphcut.analysis.chunk.fallback import Fallback, is_phased
from graphcut.analysis.chunk.region import planned_length
from graphcut.analysis.chunk.style import Slicing
from graphcut.analysis.chunk.terms import Source, express
from graphcut.ir import walk
from graphcut.ir.builder import Builder
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts
from graphcut.passes.memory.chunk.arithmetic import Int
from graphcut.passes.memory.chunk.trip import Outside


def condition(
    outside: Outside, slicing: Slicing, fallback: Fallback, least_length: float, least_size: float
) -> str:
    """Return whether to slice. Both limits are shares of the planned input's.

    Slices need a sliced axis of `least_length`, and an operand of more than `least_size`.
    """
    flow, region, arithmetic = outside.flow, outside.region, outside.math
    given = [
        (dim, Source(value, axis))
        for value in flow.graph_inputs
        for axis, dim in enumerate(flow.fact(value).dims or ())
    ]

    def size(value: int, axis: int) -> Int:
        """Prefer the graph's inputs, so that onnxruntime merges the conditions of equal layers."""
        term = express((flow.fact(value).dims or ())[axis], given)
        return outside.evaluate(term) if term else outside.size(Source(value, axis))

    lengths = [(tensor, size(tensor[0], tensor[1].axis)) for tensor in region.inputs]
    lengths += outside.lengths(())
    flags, large = list[Int](), list[Int]()
    for tensor, length in lengths:
        least = math.ceil(planned_length(flow, tensor) * least_length)
        flags.append(arithmetic.greater(length, least - 1))
    for value in fallback.dynamic:
        dims, shape = flow.fact(value).dims or (), flow.shape(value) or ()
        axes = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int)]
        now = arithmetic.product([size(value, axis) for axis in axes])
        large.append(arithmetic.greater(now, int(math.prod(shape[n] for n in axes) * least_size)))
    flags.append(functools.reduce(arithmetic.add, dict.fromkeys(large)))
    if is_phased(slicing):
        moved = []
        for tensor, length in lengths:
            change = arithmetic.subtract(length, planned_length(flow, tensor))
            moved.append(arithmetic.multiply(change, int(tensor[1].pitch)))
        whole = arithmetic.multiply(arithmetic.divide(moved[0], region.unit), region.unit)
        flags += (arithmetic.equal(ticks, whole) for ticks in moved)
    flag = arithmetic.name(arithmetic.product(list(dict.fromkeys(flags))))
    return arithmetic.builder.add("Greater", flag, arithmetic.name(0))


def with_dependents(
    nodes: Sequence[pb.NodeProto], side: Sequence[pb.NodeProto]
) -> list[pb.NodeProto]:
    """Return `nodes`, each after the shape arithmetic of `side` that it needs and that needs them."""
    inner = {name for node in nodes for name in node.output if name}
    writers = {}
    for node in side:
        if not inner.isdisjoint(node.input) and inner.isdisjoint(node.output):
            inner.update(filter(None, node.output))
            writers.update(dict.fromkeys(node.output, node))
    place, ordered = {id(node): at for at, node in enumerate(side)}, []
    for node in nodes:
        needed = [node]
        for reader in needed if writers else ():
            for name in reads([reader]):
                if writer := writers.get(name):
                    needed.append(writer)
                    for output in writer.output:
                        writers.pop(output, None)
        ordered += [*sorted(needed[1:], key=lambda writer: place[id(writer)]), node]
    return ordered


def reads(nodes: Iterable[pb.NodeProto]) -> Iterable[str]:
    for node in walk.nested(nodes):
        yield from node.input
        yield from (value.name for body in walk.bodies(node.attribute) for value in body.output)


def branch(
    outer: Builder,
    nodes: Sequence[pb.NodeProto],
    declared: Iterable[pb.ValueInfoProto],
    outputs: Mapping[str, ValueFacts],
    renamed: Iterable[str],
    suffix: str,
) -> pb.GraphProto:
    """Return a branch with copies of `nodes`. The values in `renamed` get new names in it."""
    body = outer.body()
    body.nodes += nodes
    types = (
        ValueFacts(fact.element, fact.dims and (None,) * len(fact.dims))
        for fact in outputs.values()
    )
    results = [
        pb.ValueInfoProto(name=name, type=kind.type_proto())
        for name, kind in zip(outputs, types, strict=True)
    ]
    graph = body.graph([], results)
    graph.value_info.extend(value for value in declared if value.name not in outputs)
    walk.rename_values(graph, {name: outer.fresh(name + suffix) for name in renamed if name})
    return graph

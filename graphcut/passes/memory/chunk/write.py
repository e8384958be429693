"""Replacing the chosen regions of one graph by their loops."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.region import Region
from graphcut.analysis.chunk.style import Forms
from graphcut.analysis.scopes import spelt_scope
from graphcut.analysis.shape_math import array
from graphcut.ir import walk
from graphcut.ir.builder import Builder
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.memory.chunk.arithmetic import Arithmetic
from graphcut.passes.memory.chunk.declare import declaration, works_in_place
from graphcut.passes.memory.chunk.loop import write_loop
from graphcut.passes.memory.chunk.trip import Outside
from graphcut.passes.memory.chunk.weights import copy_constants
from graphcut.plan.chunk.cover import Cover, Option


def scope_of(flow: Dataflow, region: Region) -> tuple[str, ...]:
    """Return the innermost module that holds all the region's nodes."""
    scopes = [scope for node in region.members if (scope := spelt_scope(flow.index.nodes[node]))]
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*scopes, strict=False))
    return tuple(level[0] for level in shared)


def write_cover(
    edit: Rewriter, flow: Dataflow, cover: Cover[Region], style: Forms
) -> dict[str, Option]:
    """Rewrite the twin of the flow's graph. Return each new Loop's option, by its first output.

    The nodes are left in the order wished for, which may not be topological.
    """
    graph, index = edit.twin(flow.index), flow.index
    assert isinstance(graph, pb.GraphProto)
    old = list(graph.node)  # bodies may have been edited already
    regions = [(span.region, options) for span, options in cover.chosen if span.region]
    shapes = {value: list(terms) for r, _ in regions for value, terms in r.shapes.items()}
    gone = {t[0] for r, _ in regions for own in r.members.values() for t in own.outputs.values()}
    gone -= {value for r, _ in regions for loop in r.loops for value, _ in loop.results}

    nodes: list[pb.NodeProto] = []
    loops: list[tuple[pb.NodeProto, Option]] = []
    outsides: dict[int, Outside] = {}
    done = 0
    for region, options in regions:
        prefix = "/".join(("", *scope, "")) if (scope := scope_of(flow, region)) else "slices_"
        builder = Builder(edit.fresh, flow.opset, prefix)
        outside = Outside(flow, region, Arithmetic(builder), shapes)
        outsides.update(dict.fromkeys(region.shapes, outside))
        builder.nodes += (old[node] for node in flow.order[done : region.start])
        for whole, loop, option in itertools.zip_longest(region.whole, region.loops, options):
            builder.nodes += (old[node] for node in whole)
            if loop:
                form = style.form(flow, region, loop)
                assert form
                written = write_loop(outside, loop, option.trips, form)
                graph.value_info.extend(written.value_info)
                loops += [(written.node, option)] if written.node else []
        for value in region.shapes:
            _rebuild_shape(outside, value)
        nodes += builder.nodes
        done = region.end
    nodes += (old[node] for node in flow.order[done:])

    side = _side_nodes(edit, flow, old, gone, set(shapes))
    writers = {name: node for node in side for name in node.output}
    constant = {index.names[value] for value in flow.constant}
    constant.update(name for name, node in writers.items() if walk.is_op(node, "Constant"))
    # Before IR 4, each weight must also be an input, which a body cannot add.
    movable = edit.proto.ir_version >= 4
    weights = {t.name: t for t in graph.initializer if movable and t.name in constant}
    for node, _ in loops:
        copy_constants(node.attribute[0].g, weights, writers, constant, edit.fresh)

    read = {value.name for value in graph.output}.union(_reads(nodes))
    was_read = {index.names[v] for v, readers in enumerate(index.dag.readers) if readers}
    kept = []
    for node in reversed(side):
        if not read.isdisjoint(node.output) or was_read.isdisjoint(node.output):
            kept.append(node)
            read.update(node.input)
    nodes = list(map(walk.copied, _just_in_time(kept[::-1], nodes, constant)))
    graph.ClearField("node")
    graph.node.extend(nodes)
    walk.drop(
        graph.initializer, lambda t: t.name in weights and t.name in was_read and t.name not in read
    )
    _update_value_info(edit, flow, graph, [region for region, _ in regions])
    return {node.output[0]: option for node, option in loops}


def _reads(nodes: Iterable[pb.NodeProto]) -> Iterable[str]:
    for node in walk.nested(nodes):
        yield from node.input
        yield from (value.name for body in walk.bodies(node.attribute) for value in body.output)


def _rebuild_shape(outside: Outside, value: int) -> None:
    """Write anew each Shape and Size of a value, from the sizes of other tensors."""
    flow, math = outside.flow, outside.math
    for reader in flow.index.dag.readers[value]:
        if reader not in flow.place:
            node = flow.index.nodes[reader]
            span = slice(walk.attribute(node, "start", 0), walk.attribute(node, "end"))
            sizes = list(map(outside.evaluate, outside.shapes[value][span]))
            if node.op_type == "Shape":
                shape = math.builder.vector(math.vector(sizes))
                math.builder.add("Identity", shape, output=node.output[0])
            else:
                count = math.name(math.product(sizes))
                math.builder.with_axes("Squeeze", count, [0], output=node.output[0])


def _side_nodes(
    edit: Rewriter, flow: Dataflow, old: Sequence[pb.NodeProto], gone: set[int], rebuilt: set[int]
) -> list[pb.NodeProto]:
    """Return the constants and the shape arithmetic, without what needs a value that is gone."""
    dag, builder = flow.index.dag, Builder(edit.fresh, flow.opset)
    lost, changed = gone - rebuilt, set(rebuilt)
    for node in flow.full_order:
        reads, writes = dag.reads[node], dag.writes[node]
        if node in flow.place:
            continue
        if lost.isdisjoint(reads) and changed.isdisjoint(reads):
            builder.nodes.append(old[node])
        elif not rebuilt.isdisjoint(reads):
            changed.update(writes)
        elif all(flow.fact(value).exact for value in writes):
            for value in writes:
                fact = flow.fact(value)
                builder.constant(array(fact), fact.element, output=flow.index.names[value])
        elif lost.isdisjoint(reads):
            builder.nodes.append(old[node])
            changed.update(writes)
        else:
            lost.update(writes)
    return builder.nodes


def _just_in_time(
    side: Sequence[pb.NodeProto], main: Sequence[pb.NodeProto], constant: set[str]
) -> list[pb.NodeProto]:
    """Put shape arithmetic first, so that it holds no tensor, and constants where they are read."""
    first_read: dict[str, int] = {}
    for at, node in reversed(list(enumerate(main))):
        first_read.update(dict.fromkeys(_reads([node]), at))
    before: list[list[pb.NodeProto]] = [[] for _ in range(len(main) + 1)]
    for node in reversed(side):
        reads = (first_read.get(name, len(main)) for name in node.output)
        at = min(reads, default=0) if constant.issuperset(node.output) else 0
        before[at].append(node)
        first_read.update((name, min(at, first_read.get(name, at))) for name in node.input)
    pairs = itertools.zip_longest(before, main)
    return [node for early, own in pairs for node in (*reversed(early), own) if node is not None]


def _update_value_info(
    edit: Rewriter, flow: Dataflow, graph: pb.GraphProto, regions: Sequence[Region]
) -> None:
    """Forget the values that are gone, and declare those that onnxruntime needs to know."""
    defined = {name for node in graph.node for name in node.output}
    written = {flow.index.names[value] for values in flow.dag.writes for value in values}
    walk.drop(graph.value_info, lambda value: value.name in written and value.name not in defined)
    declared = {value.name for value in (*graph.value_info, *graph.output)}
    joined = {value for region in regions for loop in region.loops for value, _ in loop.results}
    for name in sorted(written & defined - declared):
        value = flow.index.ids[name]
        named = works_in_place(flow, value)
        if (named or value in joined) and (
            info := declaration(name, flow.fact(value), edit.fresh, named)
        ):
            graph.value_info.append(info)

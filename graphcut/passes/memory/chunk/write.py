"""Replacing the chosen regions of one graph by their slices."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property

from graphcut.analysis.chunk.banded import Banded
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.fallback import Fallback, fallback_of
from graphcut.analysis.chunk.region import Region
from graphcut.analysis.chunk.style import Form, Forms, Slicing, unrolls
from graphcut.analysis.scopes import spelt_scope
from graphcut.analysis.shape_math import array
from graphcut.ir import walk
from graphcut.ir.builder import Builder
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.memory.chunk.arithmetic import Arithmetic
from graphcut.passes.memory.chunk.bands import band_writer
from graphcut.passes.memory.chunk.declare import declaration, works_in_place
from graphcut.passes.memory.chunk.fallback import branch, condition, reads, with_dependents
from graphcut.passes.memory.chunk.trip import Outside
from graphcut.passes.memory.chunk.weights import copy_constants
from graphcut.passes.memory.chunk.windows import write_windows
from graphcut.plan.chunk.cover import Cover, Option

#: The original nodes run on at most this share of the planned input, so that the sizes near it,
#: which the check tries, are sliced.
_MOST_UNSLICED = 0.6


def scope_of(flow: Dataflow, region: Region) -> tuple[str, ...]:
    """Return the innermost module that holds all the region's nodes."""
    scopes = [scope for node in region.members if (scope := spelt_scope(flow.index.nodes[node]))]
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*scopes, strict=False))
    return tuple(level[0] for level in shared)


class CoverWriter:
    """Rewrites the flow's graph. Its nodes are left in the order wished for, maybe not topological."""

    def __init__(
        self, edit: Rewriter, flow: Dataflow, cover: Cover[Slicing], style: Forms, pin: bool
    ) -> None:
        self._edit, self._flow, self._cover, self._style = edit, flow, cover, style
        self._pin = pin and "Size" not in style.forbidden
        self._chosen = [(span.region, options) for span, options in cover.chosen if span.region]
        self._regions = [slicing.region for slicing, _ in self._chosen]
        self._shapes = {v: terms for region in self._regions for v, terms in region.shapes.items()}
        self._pin_names = (f"graphcut.pin.{number}" for number in itertools.count())
        self._side, self._replaced = self._side_nodes()
        #: The option of each new Loop, by its first output, and the pins for the main graph.
        self.loops: dict[str, Option] = {}
        self.pins: list[str] = []

    def write(self) -> None:
        edit, flow, nodes = self._edit, self._flow, self._flow.index.nodes
        new: dict[int, Sequence[pb.NodeProto]] = {}
        order, done = list[int](), 0
        for slicing, options in self._chosen:
            region = slicing.region
            anchor = next(iter(region.members))
            order += [*flow.order[done : region.start], *region.whole[0], anchor, *region.whole[-1]]
            builder = edit.before(nodes[anchor], self._prefix(region))
            self._write_region(builder, slicing, options)
            new[anchor], done = builder.nodes, region.end
            edit.remove([nodes[anchor]])
        order += flow.order[done:]

        read_by = [set(reads(new.get(node) or [nodes[node]])) for node in order]
        read = {flow.index.names[value] for value in flow.returned}.union(*read_by)
        side = self._needed_side(read)
        edit.arrange(self._just_in_time(side, order, read_by), flow.index)
        was_read = {flow.index.names[v] for v, by in enumerate(flow.index.dag.readers) if by}
        edit.remove_weights(was_read.intersection(self._weights) - read, flow.index)
        self._declare_wholes(order)

    def _prefix(self, region: Region) -> str:
        return "/".join(("", *scope, "")) if (scope := scope_of(self._flow, region)) else "slices_"

    def _outside(self, region: Region, builder: Builder) -> Outside:
        may_block = not self._style.device and "AveragePool" not in self._style.forbidden
        return Outside(self._flow, region, Arithmetic(builder), self._shapes, may_block)

    def _write_region(self, builder: Builder, slicing: Slicing, options: Sequence[Option]) -> None:
        flow, region = self._flow, slicing.region
        forms = self._style.of(flow, slicing)
        assert forms
        outside = self._outside(region, builder)
        fallback = fallback_of(flow, slicing, forms, self._style)
        if fallback and (fallback.needed or options[-1].peak_in_branch <= self._cover.peak):
            self._write_if(outside, slicing, options, forms, fallback)
        else:
            self._write_turns(outside, slicing, options, forms, guarded=False)
            self._edit.declare(outside.value_info, flow.index)
            if flow.index is not self._edit.source.index:
                self._add_pins(builder, outside.pins)
            elif self._pin:
                self.pins += outside.pins
        for value in region.shapes:
            _rebuild_shape(outside, value)

    def _write_turns(
        self,
        outside: Outside,
        slicing: Slicing,
        options: Sequence[Option],
        forms: Sequence[Form],
        guarded: bool,
    ) -> None:
        region, builder = slicing.region, outside.math.builder
        if isinstance(slicing, Banded):
            layout = slicing.bands.layout(options[0].core)
            write_bands = band_writer(outside, slicing, layout, forms[0])
        for turn in range(region.turns):
            for node in region.whole[turn] if turn else ():
                builder.copy(self._flow.index.nodes[node])
            if isinstance(slicing, Banded):
                write_bands(turn)
            else:
                loop, trips = slicing.loops[turn], options[turn].trips
                write_windows(outside, loop, turn, trips, forms[turn], guarded)
        for turn, looped in outside.loops.items():
            self._own_constants(looped.attribute[0].g, builder, as_views=guarded)
            self.loops[looped.output[0]] = options[turn]

    def _write_if(
        self,
        outside: Outside,
        slicing: Slicing,
        options: Sequence[Option],
        forms: Sequence[Form],
        fallback: Fallback,
    ) -> None:
        flow, region, builder = self._flow, slicing.region, outside.math.builder
        names, nodes = flow.index.names, flow.index.nodes
        outputs = {names[value]: flow.fact(value) for value in fallback.outputs}
        inside = self._outside(region, builder.body())
        self._write_turns(inside, slicing, options, forms, guarded=True)
        self._add_pins(inside.math.builder, inside.pins)
        own = with_dependents(inside.math.builder.nodes, list(self._side.values()))
        known = [name for node in own for name in node.output if name in flow.index.ids]
        sliced = branch(builder, own, inside.value_info, outputs, known, "_sliced")

        inner = [nodes[node] for node in sorted(region.inner, key=flow.place.__getitem__)]
        own = with_dependents(inner, [nodes[n] for n in flow.full_order if n not in flow.place])
        known = [name for node in own for name in node.output]
        declared = self._declarations(known, set())
        plain = branch(builder, own, declared, outputs, known, "_whole")
        for node in plain.node:
            node.name = node.name and builder.fresh(f"{node.name}_whole")
        for graph in (sliced, plain):
            self._own_constants(graph, builder, as_views=True)

        # An input is sliced if the original nodes would exceed the plan's peak, and slices would not.
        whole = max(flow.during[region.start : region.end]) or 1
        peaks = max(option.peak for option in options), self._cover.peak
        least_length, least_size = (min(peak / whole, _MOST_UNSLICED) for peak in peaks)
        least_length = max(least_length, _shortest(slicing, options, forms))
        test = condition(outside, slicing, fallback, least_length, least_size)
        builder.node("If", [test], list(outputs), then_branch=sliced, else_branch=plain)

    def _add_pins(self, body: Builder, tensors: Sequence[str]) -> None:
        """Pin tensors in a body, where pins are nodes. Sorting the body puts them in their order."""
        if not self._pin or not tensors:
            return
        pinned, nodes = set(tensors), []
        for node in body.nodes:
            nodes.append(node)
            for tensor in filter(pinned.__contains__, node.output):
                name = next(name for name in self._pin_names if body.fresh(name) == name)
                nodes.append(pb.NodeProto(op_type="Size", name=name, input=[tensor], output=[name]))
        body.nodes[:] = nodes

    @cached_property
    def _weights(self) -> Mapping[str, pb.TensorProto]:
        """The weights that a body may copy. Before IR 4, each would also have to be its input."""
        graph = self._flow.index.owner
        if not isinstance(graph, pb.GraphProto) or self._edit.source.proto.ir_version < 4:
            return {}
        return {
            tensor.name: tensor for tensor in graph.initializer if tensor.name in self._constant
        }

    @cached_property
    def _constant(self) -> set[str]:
        constants = (node for node in self._side.values() if walk.is_op(node, "Constant"))
        names = self._flow.index.names
        return {*(names[v] for v in self._flow.constant), *(n.output[0] for n in constants)}

    @cached_property
    def _writers(self) -> Mapping[str, pb.NodeProto]:
        return {name: node for node in self._side.values() for name in node.output}

    def _own_constants(self, body: pb.GraphProto, outer: Builder, as_views: bool) -> None:
        copy_constants(body, self._weights, self._writers, self._constant, outer.body(), as_views)

    def _side_nodes(self) -> tuple[dict[object, pb.NodeProto], dict[int, list[pb.NodeProto]]]:
        """Return the constants and the shape arithmetic that need no value which is gone.

        Where a result is known, Constant nodes replace the node that computed it.
        """
        flow, dag = self._flow, self._flow.index.dag
        members = (own for region in self._regions for own in region.members.values())
        changed = {value for own in members for value, _ in own.outputs.values()}
        joined = {value for region in self._regions for value, _ in region.results}
        lost = changed - joined - self._shapes.keys()
        side: dict[object, pb.NodeProto] = {}
        replaced: dict[int, list[pb.NodeProto]] = {}
        for node in (node for node in flow.full_order if node not in flow.place):
            sources, writes = dag.reads[node], dag.writes[node]
            if lost.isdisjoint(sources) and changed.isdisjoint(sources):
                side[node] = flow.index.nodes[node]
            elif not self._shapes.keys().isdisjoint(sources):  # see `_rebuild_shape`
                changed.update(writes)
            elif all(flow.fact(value).exact for value in writes):
                builder = Builder(self._edit.fresh, flow.opset)
                for value in writes:
                    fact = flow.fact(value)
                    builder.constant(array(fact), fact.element, output=flow.index.names[value])
                    side[node, value] = builder.nodes[-1]
                replaced[node] = builder.nodes
            elif lost.isdisjoint(sources):
                side[node] = flow.index.nodes[node]
                changed.update(writes)
            else:
                lost.update(writes)
        return side, replaced

    def _needed_side(self, read: set[str]) -> list[int]:
        """Return the side nodes to keep, last first, and add what they read to `read`."""
        flow, dag, kept = self._flow, self._flow.index.dag, []
        inner = {v for region in self._regions for n in region.inner for v in dag.writes[n]}
        for number in reversed(flow.full_order):
            node = flow.index.nodes[number]
            was_unread = not any(dag.readers[value] for value in dag.writes[number])
            if read.isdisjoint(node.output) and not (
                was_unread and inner.isdisjoint(dag.reads[number])
            ):
                continue
            if number in self._replaced:
                self._edit.replace(node).nodes += self._replaced[number]
                kept.append(number)
            elif number in self._side:
                read.update(node.input)
                kept.append(number)
        return kept

    def _just_in_time(
        self, side: Sequence[int], main: Sequence[int], read_by: Sequence[set[str]]
    ) -> list[int]:
        """Put shape arithmetic first, so that it holds no tensor, and constants where they are read."""
        first_read: dict[str, int] = {}
        for at, names in reversed(list(enumerate(read_by))):
            first_read.update(dict.fromkeys(names, at))
        before: list[list[int]] = [[] for _ in range(len(main) + 1)]
        for number in side:
            node = self._flow.index.nodes[number]
            places = (first_read.get(name, len(main)) for name in node.output)
            at = min(places, default=0) if self._constant.issuperset(node.output) else 0
            before[at].append(number)
            first_read.update((name, min(at, first_read.get(name, at))) for name in node.input)
        pairs = itertools.zip_longest(before, main)
        return [
            node for early, own in pairs for node in (*reversed(early), own) if node is not None
        ]

    def _declarations(self, names: Sequence[str], joined: set[str]) -> list[pb.ValueInfoProto]:
        """Declare those of `names` that onnxruntime needs to know: see `declare.py`."""
        flow, declared = self._flow, []
        for name in filter(None, names):
            value = flow.index.ids[name]
            named = works_in_place(flow, value)
            if (named or name in joined) and (
                info := declaration(name, flow.fact(value), self._edit.fresh, named)
            ):
                declared.append(info)
        return declared

    def _declare_wholes(self, order: Sequence[int]) -> None:
        flow, names = self._flow, self._flow.index.names
        inner = {node for region in self._regions for node in region.inner}
        joined = [names[value] for region in self._regions for value, _ in region.results]
        kept = (names[v] for node in order if node not in inner for v in flow.dag.writes[node])
        # A joined value loses the names of its sizes, for which onnxruntime would hold buffers.
        wholes = [name for name in (*kept, *joined) if flow.index.ids[name] not in flow.returned]
        self._edit.declare(self._declarations(wholes, set(joined)), flow.index)
        # A Softmax works in place only if its output has the same names for its sizes.
        softmaxes = (node for node in flow.index.nodes if walk.is_op(node, "Softmax"))
        self._edit.undeclare({node.output[0] for node in softmaxes} - set(joined), flow.index)


def _shortest(slicing: Slicing, options: Sequence[Option], forms: Sequence[Form]) -> float:
    """Return the share of the planned length below which unrolled slices would be empty."""
    if isinstance(slicing, Banded):
        layout = slicing.bands.layout(options[0].core)
        least = layout.first + layout.last + options[0].trips - 2
        return least / slicing.units if unrolls(forms[0]) else 0
    loops = zip(slicing.loops, options, forms, strict=True)
    return max(
        (option.trips + loop.windows.spare) / (loop.units + loop.windows.spare) * unrolls(form)
        for loop, option, form in loops
    )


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

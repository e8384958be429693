"""Chunking a model: the plans for its main graph, and writing one, with the bodies that follow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from graphcut import progress
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.search import spans_of
from graphcut.analysis.chunk.style import Forms, Slicing, unrolls
from graphcut.analysis.footprint import Footprint, footprint
from graphcut.analysis.infer import symbolic_facts
from graphcut.ir import walk
from graphcut.ir.builder import opset_of
from graphcut.ir.facts import Facts
from graphcut.ir.inline import flattened
from graphcut.ir.model import Model
from graphcut.ir.pins import body_pins
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter, permuted
from graphcut.measure.probe import Probe
from graphcut.passes.memory.chunk.write import CoverWriter, scope_of
from graphcut.passes.memory.report import SlicedRegion
from graphcut.passes.pin import unpinned, without_copying_pins
from graphcut.passes.respell.respell import respell
from graphcut.plan.chunk.cover import Cover, Span, cheapest, front
from graphcut.plan.order.schedule import schedule
from graphcut.plan.order.steer import file_order

#: The exchange rate of time for memory: using all the time allowed must lower the peak this much.
_WORTH_ALL_TIME = 1.08
#: Unrolled nodes slow the loading of a session, so each must lower the peak by this many bytes.
_WORTH_A_NODE = 192
#: Slices that stay within numbered layers leave the model as easy to split and to bisect as it was.
#: If they lower the peak by the first factor, crossing layers must lower it by the second as well.
_GOOD_WITHIN_LAYERS, _WORTH_CROSSING = 2, 1.6
#: Functions are inlined, to be sliced, if one call takes this share of the peak.
_WORTH_INLINING = 0.1
#: The share of the effort for the initial order. Slicing changes that order anyway.
_ORDER_EFFORT = 0.1


@dataclass(frozen=True)
class GraphPlans:
    """The ways to chunk one graph or body."""

    flow: Dataflow
    spans: Sequence[Span[Slicing]]
    #: Whether long regions were not looked at, for lack of time.
    cut_short: bool
    style: Forms

    @cached_property
    def _fronts(self) -> list[list[Cover[Slicing]]]:
        """The covers from the quickest to the lowest: those that keep layers apart, and all."""
        apart = [span for span in self.spans if not span.crosses]
        return [list(front(spans)) for spans in (apart, self.spans)]

    def added_share(self, cover: Cover[Slicing]) -> float:
        return cover.added_time / self.flow.total_time

    @property
    def whole(self) -> Cover[Slicing]:
        return self._fronts[0][0]

    @property
    def front(self) -> list[Cover[Slicing]]:
        return self._fronts[1]

    def lowest(self, share: float) -> Cover[Slicing]:
        """Return the cover with the lowest peak that adds at most `share` of the time. A gain
        that is small for its time is left out: see `_WORTH_ALL_TIME`."""

        def merit(cover: Cover[Slicing]) -> float:
            nodes = sum(option.unrolled_nodes for _, own in cover.chosen for option in own)
            size = cover.peak + nodes * _WORTH_A_NODE
            return float(size * _WORTH_ALL_TIME ** (self.added_share(cover) / share))

        apart, crossing = (
            min((c for c in covers if self.added_share(c) <= share), key=merit)
            for covers in self._fronts
        )
        worth = _WORTH_CROSSING if apart.peak * _GOOD_WITHIN_LAYERS <= self.whole.peak else 1
        return crossing if merit(apart) > merit(crossing) * worth else apart

    def within(self, limit: float) -> Cover[Slicing] | None:
        """Return the quickest cover whose peak is within `limit`."""
        return cheapest(self.spans, limit)


@dataclass(frozen=True)
class Chunked:
    model: Model
    #: Estimates. The peak counts the bodies that were planned.
    peak: int
    added_share: float
    regions: Sequence[SlicedRegion]


@dataclass(frozen=True)
class _Graph:
    """A graph or body, with all that planning needs."""

    buffers: Footprint
    proved: Facts
    sized: Facts
    weights: frozenset[str]
    #: The label of the node that it is a body of, and the first output of that.
    owner: str = ""
    key: str = ""


class _Choice(NamedTuple):
    """A cover of one graph, with the bytes in use outside that graph and its owner's label."""

    plans: GraphPlans
    cover: Cover[Slicing]
    held: float
    owner: str


class _Body(NamedTuple):
    """A body to slice: the bytes in use outside it, and whether it is of a Loop that was added."""

    held: float
    is_new: bool


class Chunker:
    def __init__(
        self, model: Model, probe: Probe, style: Forms, reorder: bool, pin: bool, effort: float
    ) -> None:
        """With `pin`, the file is written for onnxruntime's order."""
        self._probe, self._reorder, self._pin, self._effort = probe, reorder, pin, effort
        self._style = style
        if body_pins(model.proto):  # they would hold values that no longer exist
            model = unpinned(model)
        if self._peaks_in_a_call(model) and not model.control_edges:
            model = flattened(model)
        self._respelt = respell(model, probe.sized(model), style.forbidden, not style.device)
        model = self._respelt.model
        self._model = permuted(model, model.index.order)
        self.plans = self._plans(next(self._graphs(self._model)), style)

    def _peaks_in_a_call(self, model: Model) -> bool:
        """Say whether a local function holds much of the peak. onnxruntime inlines it anyway."""
        if not model.proto.functions:
            return False
        buffers = footprint(model, self._probe.sized(model))
        least = buffers.default_peak() * _WORTH_INLINING
        calls = (
            bodies[0] for node, bodies in buffers.bodies.items() if node not in model.index.bodies
        )
        return any(call.default_peak() > least for call in calls)

    def _graphs(self, model: Model) -> Iterator[_Graph]:
        """Yield the main graph, then the bodies that run."""
        sized = self._probe.sized(model)
        weights = frozenset(walk.weight_names(model.graph)) - {v.name for v in model.feedable}
        queue = [_Graph(footprint(model, sized), symbolic_facts(model), sized, weights)]
        for graph in queue:
            yield graph
            index = graph.buffers.index
            constants = (node.output[0] for node in index.nodes if walk.is_op(node, "Constant"))
            weights = graph.weights.union(constants)
            for number, bodies in index.bodies.items():
                node, running = index.nodes[number], graph.buffers.bodies.get(number, ())
                facts = zip(
                    bodies, graph.proved.inside(node), graph.sized.inside(node), strict=False
                )
                for body, proved, sized_inside in facts:
                    buffers = next((each for each in running if each.index is body), None)
                    if buffers and proved is not None and sized_inside is not None:
                        own = weights.intersection(body.captured).union(
                            walk.weight_names(body.owner)
                        )
                        owner = index.label(number), walk.first_output(node)
                        queue.append(_Graph(buffers, proved, sized_inside, own, *owner))

    def _plans(self, graph: _Graph, style: Forms) -> GraphPlans:
        progress.step("finding regions to slice")
        order = graph.buffers.index.order
        if self._reorder:
            order = schedule(graph.buffers.problem(), [order], self._effort * _ORDER_EFFORT).order
        opset = opset_of(self._model.proto)
        flow = Dataflow(
            graph.buffers,
            order,
            graph.proved,
            graph.sized,
            opset,
            graph.weights,
            self._style.device,
        )
        return GraphPlans(flow, *spans_of(flow, style, self._effort), style)

    def write(self, cover: Cover[Slicing], limit: float, share: float) -> Chunked:
        """Write a cover of the main graph. Then chunk the bodies, level by level, to within `limit`
        or else as far as `share` of their time allows."""
        model, regions, pins = self._model, list[SlicedRegion](), list[str]()
        level = [_Choice(self.plans, cover, 0, "")]
        # Small inputs have been told apart before a new Loop, so its body needs no If.
        inner = replace(self._style, forbidden=self._style.forbidden | {"If"})
        peak, added = 0.0, self.plans.added_share(cover)
        while level:
            edit, bodies = Rewriter(model), dict[str, _Body]()
            for plans, chosen, held, owner in level:
                peak = max(peak, held + chosen.peak)
                for key, live in _around_bodies(plans.flow).items():
                    bodies[key] = _Body(held + live, is_new=False)
                if not chosen.chosen:
                    continue
                regions += _described(plans, chosen, owner)
                writer = CoverWriter(edit, plans.flow, chosen, plans.style, self._pin)
                writer.write()
                pins += writer.pins
                for key, option in writer.loops.items():
                    if option.body_limit:
                        bodies[key] = _Body(held + option.peak - option.body_limit, is_new=True)
            if (written := edit.finish()) is not model:
                model = _sorted(written, for_onnxruntime=False)
            level, shares = [], [0.0]
            for graph in self._graphs(model) if bodies else ():
                if body := bodies.get(graph.key):
                    plans = self._plans(graph, inner if body.is_new else self._style)
                    chosen = plans.within(limit - body.held) or plans.lowest(share)
                    level.append(_Choice(plans, chosen, body.held, graph.owner))
                    if not body.is_new:  # a new Loop's option has counted that time
                        shares.append(plans.added_share(chosen))
            added += max(shares)
        model = _sorted(model, self._pin) if regions else model
        model = self._respelt.restored(model.with_pins(pins) if pins else model)
        return Chunked(without_copying_pins(model, self._probe), int(peak), added, regions)


def _described(plans: GraphPlans, cover: Cover[Slicing], owner: str) -> Iterator[SlicedRegion]:
    flow = plans.flow
    for span, options in cover.chosen:
        assert span.region
        region, forms = span.region.region, plans.style.of(flow, span.region)
        nodes = list(region.members)
        tensors = (tensor for own in region.members.values() for tensor in own.outputs.values())
        value, label = max(tensors, key=lambda tensor: flow.bytes(tensor[0]))
        yield SlicedRegion(
            scope="/".join(scope_of(flow, region)),
            inside=owner or None,
            first_node=flow.index.label(nodes[0]),
            last_node=flow.index.label(nodes[-1]),
            nodes=len(nodes),
            tensor=flow.index.names[value],
            tensor_bytes=flow.bytes(value),
            axis=label.axis,
            slices=options[-1].trips,
            passes=region.turns,
            unrolled=any(map(unrolls, forms or ())),
        )


def _sorted(model: Model, for_onnxruntime: bool) -> Model:
    """Sort every graph, so that a runtime comes closest to the order that its nodes are in."""
    edit = Rewriter(model)
    for graph in model.index.graphs():
        edit.arrange(file_order(graph.dag, graph.order) if for_onnxruntime else graph.order, graph)
    return edit.finish()


def _around_bodies(flow: Dataflow) -> Mapping[str, int]:
    """Return the bytes in use around each node with bodies, by its first output."""
    nodes: Sequence[pb.NodeProto] = flow.index.nodes
    return {walk.first_output(nodes[n]): flow.live[flow.place[n]] for n in flow.index.bodies}

"""Writing a region in bands: as a Loop node that carries its halos, or unrolled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphcut.analysis.chunk.axes import Sliced
from graphcut.analysis.chunk.banded import Banded
from graphcut.analysis.chunk.region import in_order
from graphcut.analysis.chunk.style import Form, unrolls
from graphcut.analysis.chunk.targets import Target
from graphcut.ir import walk
from graphcut.ir.builder import set_attributes
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts
from graphcut.passes.memory.chunk import joins
from graphcut.passes.memory.chunk.arithmetic import Int
from graphcut.passes.memory.chunk.trip import BEYOND, Outside, Trip, join, stack_parts
from graphcut.passes.memory.clone import mark
from graphcut.plan.chunk.bands import Layout


class Cuts(NamedTuple):
    """The units at which a band starts and ends, and whether it is the first and the last."""

    start: Int
    end: Int
    is_first: Int
    is_last: Int


class Buffer(NamedTuple):
    """A line buffer: it gives its readers the elements from `start` to `stop` after the cuts."""

    tensor: Sliced
    start: int
    stop: int
    #: In a Loop, the zeros that it adds at the real borders.
    zeros: tuple[int, int] = (0, 0)


@dataclass
class Shared:
    """What the trips of a region share."""

    outside: Outside
    plan: Banded
    #: The latest version of each band of each value, by the band's number.
    bands: dict[tuple[int, int], str] = field(default_factory=dict)
    #: What each line buffer of this turn holds of the earlier bands, where trips are unrolled.
    carried: dict[Buffer, str] = field(default_factory=dict)
    #: The members that an earlier turn has computed.
    done: set[int] = field(default_factory=set)


def band_writer(
    outside: Outside, plan: Banded, layout: Layout, form: Form
) -> Callable[[int], None]:
    """Return a function that adds the nodes of one turn."""
    math, shared = outside.math, Shared(outside, plan)
    units = outside.units(outside.lengths(plan.region.inputs), plan.bands.unit)
    rest = math.subtract(units, layout.first + layout.last)

    def cuts(number: Int, count: Int, rest: Int) -> Cuts:
        """The bands between the first and the last share the `rest` of the units evenly."""
        middle, is_first = math.maximum(math.subtract(count, 2), 1), math.equal(number, 0)
        start, end = (
            math.add(math.divide(math.multiply(before, rest), middle), layout.first)
            for before in (math.maximum(math.subtract(number, 1), 0), number)
        )
        return Cuts(start, end, is_first, math.equal(math.add(number, 1), count))

    def unrolled(turn: int) -> None:
        count, suffix = layout.count(plan.units), f"_pass{turn + 1}" * (plan.region.turns > 1)
        shared.carried.clear()
        trips = [
            BandTrip(shared, turn, n, cuts(n, count, rest), None, f"{suffix}_band{n}")
            for n in range(count)
        ]
        shared.done.update(plan.sweeps[turn].nodes)
        outside.finish_reductions(join(outside, trips))

    def looped(turn: int) -> None:
        flow, spare = outside.flow, math.maximum(rest, 0)
        several = math.add(math.divide_up(spare, layout.core), 2)
        count = math.choose(math.greater(0, rest), 1, several)
        loop = joins.LoopNode(math.builder)
        trip = BandTrip(shared, turn, 0, cuts(math.trip_numbers(count), count, spare), loop, "")
        for (value, label), piece in zip(plan.region.results, trip.results, strict=True):
            name = flow.index.names[value]
            joins.in_sequence(loop, joins.Joined(name, flow.fact(value), label.axis, piece))
        stacked = stack_parts(trip, loop)
        outside.loops[turn] = loop.finish(math.name(count))
        outside.finish_reductions(stacked)

    return unrolled if unrolls(form) else looped


class BandTrip(Trip):
    """Computes one band of each member. In a Loop, the body stands for all and has the number 0."""

    def __init__(
        self,
        shared: Shared,
        turn: int,
        number: int,
        cuts: Cuts,
        loop: joins.LoopNode | None,
        suffix: str,
    ) -> None:
        super().__init__(shared.outside, loop, suffix)
        self._shared, self._plan, region = shared, shared.plan, shared.plan.region
        self._turn, self._number, self._cuts = turn, number, cuts
        self._windows: dict[Buffer, str] = {}
        #: The node that is being written.
        self._node = -1
        reductions = region.reductions[turn]
        for node in in_order(self.flow, region, self._plan.sweeps[turn].nodes, reductions):
            self._node = node
            if node in reductions:
                self.reduce(node, self._band(self.members[node].inputs[0]))
            else:
                self._compute(node)
        if turn == region.turns - 1:
            self.results = list(map(self._band, region.results))
        if not loop:
            self.outside.pins.extend(
                [*(p for parts in self.parts.values() for p in parts), *self.results]
            )

    def _band(self, tensor: Sliced) -> str:
        if tensor in self._plan.region.inputs:
            lead = self._plan.bands.leads[tensor]
            return self._window(Buffer(tensor, lead, lead))
        return self._shared.bands[tensor[0], self._number]

    def any_slice(self, value: int) -> str:
        inputs = (tensor for tensor in self._plan.region.inputs if tensor[0] == value)
        whole = next(inputs, None)
        return self.flow.index.names[value] if whole else self._shared.bands[value, 0]

    def start_of(self, tensor: Sliced) -> Int:
        return self._start(tensor, self._plan.lead(self._node))

    def generated_length(self, target: Target, result: Sliced) -> Int:
        lead = self._plan.lead(self._node)
        if target.like:
            return self.math.dim(self._window(Buffer(target.like, lead, lead)), target.like[1].axis)
        assert target.length
        stop = self._stop(result, lead, self.outside.evaluate(target.length))
        return self.now(self.bounds.subtract(stop, self._start(result, lead)))

    def _at(self, cut: Int, tensor: Sliced, offset: int) -> Int:
        scale = self._plan.bands.unit // int(tensor[1].pitch)
        return self.bounds.add(self.bounds.multiply(cut, scale), offset)

    def _start(self, tensor: Sliced, offset: int) -> Int:
        if self._cuts.is_first == 1:
            return 0
        return self.bounds.choose(
            self._cuts.is_first, 0, self._at(self._cuts.start, tensor, offset)
        )

    def _stop(self, tensor: Sliced, offset: int, end: Int = BEYOND) -> Int:
        if self._cuts.is_last == 1:
            return end
        return self.bounds.choose(self._cuts.is_last, end, self._at(self._cuts.end, tensor, offset))

    def _compute(self, number: int) -> None:
        own, reach = self.members[number], self._plan.reaches[number]
        pads = list(own.tiling.pads or ()) if not own.tiling.halo.exact else []
        front = own.inputs[0][1].axis - 2 if pads else 0
        back = front + len(pads) // 2
        zeros = (pads[front], pads[back]) if pads and self.loop else (0, 0)
        inputs = {
            position: self._window(Buffer(tensor, reach.start, reach.stop, zeros))
            for position, tensor in own.inputs.items()
        }
        written = len(self.builder.nodes)
        node = self.run(number, inputs)
        if pads:  # only a real border is padded
            pads[front] *= self._cuts.is_first == 1
            pads[back] *= self._cuts.is_last == 1
            set_attributes(node, pads=pads, auto_pad=None)
        if number in self._shared.done:  # onnxruntime would merge it with the first time
            for new in self.builder.nodes[written:]:
                if not walk.is_op(new, "Constant"):
                    mark(new, self._turn)
        for position, tensor in own.outputs.items():
            name = node.output[position]
            name = self._cropped(number, name, tensor) if reach.cropped else name
            self._shared.bands[tensor[0], self._number] = name

    def _cropped(self, number: int, name: str, tensor: Sliced) -> str:
        """Remove what a node has written outside its band, from its padding at a false border."""
        halo, lead = self.members[number].tiling.halo, self._plan.lead(number)
        window = self._plan.reaches[number].start * halo.up // halo.stride
        math, is_first = self.bounds, self._cuts.is_first
        stop = math.subtract(self._stop(tensor, lead), self._start(tensor, window))
        return self.cut(name, tensor, math.choose(is_first, 0, lead - window), stop)

    def _window(self, buffer: Buffer) -> str:
        if buffer not in self._windows:
            self._windows[buffer] = self._new_window(buffer)
        return self._windows[buffer]

    def _new_window(self, buffer: Buffer) -> str:
        tensor, start, stop, zeros = buffer
        if tensor not in self._plan.region.inputs:
            band, lead = self._band(tensor), self._plan.bands.leads[tensor]
        elif any(zeros):
            band, lead = self._window(Buffer(tensor, stop, stop)), stop
        else:
            whole = self.flow.index.names[tensor[0]]
            window = self.cut(whole, tensor, self._start(tensor, start), self._stop(tensor, stop))
            if self._turn:  # onnxruntime would merge it with an earlier turn's equal Slice
                mark(self.builder.nodes[-1], self._turn)
            return window
        if start == lead and not any(zeros):
            return band
        filled = self._looped if self.loop else self._unrolled
        rows = filled(buffer, band, lead - start)
        if stop == lead or self._cuts.is_last == 1:
            return rows
        return self.cut(
            rows, tensor, 0, self.bounds.choose(self._cuts.is_last, BEYOND, stop - lead)
        )

    def _joined(self, tensor: Sliced, *pieces: str) -> str:
        name = self.builder.add("Concat", *pieces, axis=tensor[1].axis)
        self.declare(name, tensor)
        return name

    def _unrolled(self, buffer: Buffer, band: str, depth: int) -> str:
        """Return a band with the `depth` elements before it, and keep its last for the next."""
        carried = self._shared.carried
        rows = self._joined(buffer.tensor, carried[buffer], band) if self._number else band
        if not self._cuts.is_last:
            carried[buffer] = self.cut(rows, buffer.tensor, -depth, BEYOND)
            self.outside.pins.append(carried[buffer])
        return rows

    def _looped(self, buffer: Buffer, band: str, depth: int) -> str:
        """Do the same in a Loop. The first trip is given zeros, and the last adds its own."""
        assert self.loop
        builder, math, outer = self.builder, self.math, self.loop.outer
        (value, label), (front, back) = buffer.tensor, buffer.zeros
        fact = self.flow.fact(value)
        axes = range(rank := len(fact.dims or ()))

        def zeros(length: int) -> np.ndarray:
            return np.zeros([length if axis == label.axis else 1 for axis in axes])

        def like_band(length: int) -> str:
            sliced = builder.constant([axis == label.axis for axis in axes], pb.TensorProto.BOOL)
            return builder.add("Where", sliced, math.name(length), math.shape_of(band))

        # The sizes of the band's other axes are not known before the Loop. So initial zeros are
        # broadcast to them, and an empty start is reshaped, where a 0 keeps the carried length.
        before = builder.fresh(f"{band}_carried")
        op_type, initial = ("Expand", zeros(front)) if front else ("Reshape", np.zeros([0] * rank))
        pieces = [builder.add(op_type, before, row := like_band(1 if front else 0)), band]
        if back:
            length = self.now(self.bounds.multiply(self._cuts.is_last, back))
            all_zeros = builder.constant(zeros(back), fact.element)
            some = builder.slice(all_zeros, [0], math.vector([length]), [label.axis])
            pieces.append(builder.add("Expand", some, row if front else like_band(1)))
        rows = self._joined(buffer.tensor, *pieces)
        start = self.bounds.choose(self._cuts.is_last, BEYOND, -depth or BEYOND)
        after = builder.slice(rows, math.vector([self.now(start)]), [BEYOND], [label.axis])
        kind = ValueFacts(fact.element, (None,) * rank).type_proto()
        self.loop.carry(outer.constant(initial, fact.element), before, after, kind)
        return rows

"""Writing one turn of a region in overlapping windows: as a Loop node, or unrolled."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from graphcut.analysis.chunk.axes import Sliced
from graphcut.analysis.chunk.region import in_order
from graphcut.analysis.chunk.style import Form, unrolls
from graphcut.analysis.chunk.targets import Target
from graphcut.analysis.chunk.windowed import LoopPlan
from graphcut.ir import walk
from graphcut.ir.proto import pb
from graphcut.passes.memory.chunk import joins
from graphcut.passes.memory.chunk.arithmetic import Int
from graphcut.passes.memory.chunk.trip import BEYOND, Outside, Trip, join, stack_parts
from graphcut.passes.memory.clone import mark
from graphcut.plan.chunk.windows import Margins

#: A window's margins. None is the core: the part that the trip keeps.
Extent = Margins | None
#: The channels in a block of onnxruntime's layout for convolutions, with the widest vectors.
_BLOCK = 16


@dataclass(frozen=True)
class Division:
    """How a loop divides its units among its trips: evenly, or `core` to each but the last."""

    units: Int
    trips: Int
    margins: list[Margins]
    #: For a loop that only gathers statistics, its number from 1.
    gathering: int
    #: Whether there may be more trips than units. Some then keep nothing.
    surplus_trips: bool = False
    core: Int | None = None


def write_windows(
    outside: Outside, plan: LoopPlan, turn: int, trips: int, form: Form, long_enough: bool
) -> None:
    """Add the nodes that compute a turn's results and reductions, in `trips` slices.

    With `long_enough`, they run only on inputs that have a unit for each of those.
    """
    math, spare = outside.math, plan.windows.spare
    units = outside.units(outside.lengths(plan.inputs, plan.nodes), plan.windows.unit)
    units = math.maximum(math.subtract(units, spare), 0) if spare else units
    core = -(-plan.units // trips)
    margins = plan.windows.margins(core)
    gathering = turn + 1 if turn < outside.region.turns - 1 else 0
    suffix = f"_pass{gathering}" if gathering else ""
    if unrolls(form):
        surplus = form == "unrolled" and not long_enough
        division = Division(units, trips, margins, gathering, surplus)
        declared = len(outside.value_info)
        written = [
            WindowTrip(outside, plan, division, None, number, f"{suffix}_slice{number}")
            for number in range(trips)
        ]
        if form == "static":  # onnxruntime infers those shapes
            del outside.value_info[declared:]
        stacked = join(outside, written)
    else:
        count = math.maximum(math.divide_up(units, core), 1)
        even = math.maximum(math.divide_up(units, count), 1)
        division = Division(units, count, margins, gathering, core=even)
        stacked = _looped(outside, plan, division, turn, suffix, form)
    outside.finish_reductions(stacked)


def _looped(
    outside: Outside, plan: LoopPlan, division: Division, turn: int, suffix: str, form: Form
) -> dict[int, list[str]]:
    flow, math = outside.flow, outside.math
    loop, numbers = joins.LoopNode(math.builder), math.trip_numbers(division.trips)
    trip = WindowTrip(outside, plan, division, loop, numbers, suffix)
    for (value, label), piece in zip(plan.results, trip.results, strict=True):
        result = joins.Joined(flow.index.names[value], flow.fact(value), label.axis, piece)
        if form == "sequence":
            joins.in_sequence(loop, result)
        else:
            assert division.core is not None
            length = math.multiply(division.core, plan.windows.unit // int(label.pitch))
            start = trip.now(math.multiply(numbers, length))
            joins.stacked(loop, result, trip.math, start, length)
    stacked = stack_parts(trip, loop)
    outside.loops[turn] = loop.finish(math.name(division.trips))
    return stacked


class WindowTrip(Trip):
    """Cuts windows, runs the region's own nodes on them, and keeps the core."""

    def __init__(
        self,
        outside: Outside,
        plan: LoopPlan,
        division: Division,
        loop: joins.LoopNode | None,
        number: Int,
        suffix: str,
    ) -> None:
        super().__init__(outside, loop, suffix)
        self._plan, self._division, math = plan, division, self.bounds
        units, trips, following = division.units, division.trips, math.add(number, 1)
        if division.core is None:
            self._first = math.divide(math.multiply(number, units), trips)
            self._end = math.divide(math.multiply(following, units), trips)
        else:
            self._first = math.multiply(number, division.core)
            self._end = math.minimum(math.add(self._first, division.core), units)
        self._is_last = math.divide(following, trips)
        #: The versions of each tensor. For one that a node writes, the widest comes first.
        self._names: dict[Sliced, dict[Extent, str]] = defaultdict(dict)
        self._latest: dict[int, str] = {}
        #: The window of the node that is being written.
        self._window: Extent = None
        windows = self._windows()
        for node in in_order(self.flow, outside.region, plan.nodes, plan.reductions):
            if node in plan.reductions:
                self.reduce(node, self._get(self.members[node].inputs[0], None))
            for window in windows.get(node, ()):
                self._window = window
                self._compute(node)
        self.results = [self._get(tensor, None) for tensor in plan.results]

    def _windows(self) -> dict[int, list[Extent]]:
        """Return the windows that each node runs on.

        A folded axis cannot be cropped, so a node that writes one runs on each window wanted.
        """
        plan, division = self._plan, self._division
        overlaps = not plan.windows.exact or division.surplus_trips
        wanted: dict[Sliced, dict[Extent, None]] = defaultdict(dict)
        for node in plan.reductions:
            wanted[self.members[node].inputs[0]][None] = None
        found: dict[int, list[Extent]] = {}
        for node, level in reversed(list(zip(plan.nodes, plan.windows.levels, strict=False))):
            own = self.members[node]
            folded = {w: None for t in own.outputs.values() if t[1].folded for w in wanted[t]}
            found[node] = [*folded] or [division.margins[level] if overlaps else None]
            for tensor in own.inputs.values():
                wanted[tensor].update(dict.fromkeys(found[node]))
        return found

    def _compute(self, number: int) -> None:
        own = self.members[number]
        inputs = {at: self._get(tensor, self._window) for at, tensor in own.inputs.items()}
        node = self.run(number, inputs)
        for position, tensor in own.outputs.items():
            self._names[tensor][self._window] = self._latest[tensor[0]] = node.output[position]

    def start_of(self, tensor: Sliced) -> Int:
        return self._front(tensor, self._window)

    def any_slice(self, value: int) -> str:
        return self._latest[value]

    def generated_length(self, target: Target, result: Sliced) -> Int:
        if target.like:
            return self.math.dim(self._get(target.like, self._window), target.like[1].axis)
        assert target.length
        stop = self._stop(result, self._window, self.outside.evaluate(target.length))
        return self.now(self.bounds.subtract(stop, self.start_of(result)))

    def _scale(self, tensor: Sliced) -> int:
        return self._plan.windows.unit // int(tensor[1].pitch)

    def _front(self, tensor: Sliced, window: Extent) -> Int:
        """Return how many elements of the whole come before a window."""
        math = self.bounds
        start = math.multiply(self._first, self._scale(tensor))
        before = window.before // int(tensor[1].pitch) if window else 0
        return math.maximum(math.subtract(start, before), 0) if before else start

    def _back(self, tensor: Sliced, window: Margins) -> Int:
        """Return how many come after it."""
        math, end = self.bounds, self._end
        if self._division.surplus_trips:  # an op may fail on an empty window
            end = math.maximum(end, math.add(self._first, 1))
        rest = math.multiply(math.subtract(self._division.units, end), self._scale(tensor))
        return math.maximum(math.subtract(rest, window.after // int(tensor[1].pitch)), 0)

    def _stop(self, tensor: Sliced, window: Extent, length: Int) -> Int:
        """Return where a window ends in a whole of `length` elements."""
        math = self.bounds
        if window is not None:
            return math.subtract(length, self._back(tensor, window))
        return math.choose(self._is_last, length, math.multiply(self._end, self._scale(tensor)))

    def _get(self, tensor: Sliced, window: Extent) -> str:
        value, versions = tensor[0], self._names[tensor]
        if window not in versions:
            start, data = self._front(tensor, window), self.flow.index.names[value]
            if tensor in self._plan.inputs:
                stop = self._stop(tensor, window, self.outside.length(tensor))
            else:
                widest, data = next(iter(versions.items()))
                assert widest is not None
                start, stop = self._within(tensor, widest, window)
            versions[window] = self.cut(data, tensor, start, stop)
            # Without a mark, onnxruntime merges it with the last loop's equal Slice.
            if self._division.gathering:
                mark(self.builder.nodes[-1], self._division.gathering)
            if tensor in self._plan.inputs and self._needs_blocking(value):
                name = self.builder.add("AveragePool", versions[window], kernel_shape=[1, 1])
                versions[window] = name
        self._latest[value] = versions[window]
        return versions[window]

    def _needs_blocking(self, value: int) -> bool:
        """Say whether to pass a window through a 1x1 pool, which changes only its layout.

        On the CPU, convolutions work in a blocked layout. A Concat or an Add stays in it only if all
        its operands are in it, which a Slice's result is not.
        """
        flow, fact = self.flow, self.flow.fact(value)
        channels = fact.dims[1] if fact.dims and len(fact.dims) == 4 else None
        if not self.outside.may_block or fact.element != pb.TensorProto.FLOAT:
            return False
        if not isinstance(channels, int) or channels % _BLOCK or self._plan.windows.exact:
            return False
        readers = (node for node in flow.dag.readers[value] if node in self._plan.nodes)
        return any(
            walk.is_op(flow.index.nodes[node], "Add", "Concat")
            and not self._convolved.isdisjoint(flow.dag.reads[node])
            for node in readers
        )

    @cached_property
    def _convolved(self) -> set[int]:
        """The values that follow from the loop's convolutions."""
        dag, found = self.flow.dag, set[int]()
        for node in self._plan.nodes:
            if walk.is_op(self.flow.index.nodes[node], "Conv") or found & set(dag.reads[node]):
                found.update(dag.writes[node])
        return found

    def _within(self, tensor: Sliced, wide: Margins, narrow: Extent) -> tuple[Int, Int]:
        """Return the bounds of one window in another."""
        math, offset = self.bounds, self._front(tensor, wide)
        start = math.subtract(self._front(tensor, narrow), offset)
        if narrow is None:
            return start, math.subtract(self._stop(tensor, None, BEYOND), offset)
        from_end = math.subtract(self._back(tensor, wide), self._back(tensor, narrow))
        return start, math.choose(math.equal(from_end, 0), BEYOND, from_end)

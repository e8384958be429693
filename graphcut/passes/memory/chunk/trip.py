"""One trip of a loop: cut the windows, run the region's own nodes on them, and keep the core."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from graphcut.analysis.chunk.axes import Sliced
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.region import LoopPlan, Region, Target
from graphcut.analysis.chunk.terms import Source, Term
from graphcut.ir import walk
from graphcut.ir.builder import Builder
from graphcut.ir.proto import pb
from graphcut.passes.memory.chunk import reduction
from graphcut.passes.memory.chunk.arithmetic import Arithmetic, Int
from graphcut.passes.memory.chunk.declare import declaration, works_in_place
from graphcut.passes.memory.clone import mark
from graphcut.plan.chunk.windows import Margins

#: The last trip's slice ends this far on, which is past the end of any tensor.
_BEYOND = 2**40

#: A window's margins. None is the core: the part that the trip keeps.
Window = Margins | None


@dataclass(frozen=True)
class Outside:
    """The graph around a region's loops."""

    flow: Dataflow
    region: Region
    math: Arithmetic
    #: For all regions of the graph, the shapes of values that no longer exist whole.
    shapes: Mapping[int, list[Term]]
    #: The scale and shift of each normalisation whose statistics have been gathered.
    normalisers: dict[int, tuple[str, str]] = field(default_factory=dict)

    def size(self, source: Source) -> Int:
        if isinstance(dim := (self.flow.fact(source.value).dims or ())[source.axis], int):
            return dim
        if source.value in self.shapes:
            return self.evaluate(self.shapes[source.value][source.axis])
        return self.math.dim(self.flow.index.names[source.value], source.axis)

    def evaluate(self, term: Term) -> Int:
        return _evaluate(self.math, term, list(map(self.size, term.sources)))


def _evaluate(math: Arithmetic, term: Term, sizes: list[Int]) -> Int:
    product = math.product([term.times, *sizes])
    return math.add(math.divide(product, term.over), term.plus)


@dataclass(frozen=True)
class Division:
    """How a loop divides its units among its trips: evenly, or `core` to each but the last."""

    units: Int
    trips: Int
    margins: list[Margins]
    #: For a loop that only gathers statistics, its number from 1.
    turn: int
    #: Whether there may be more trips than units. Some then keep nothing.
    surplus_trips: bool = False
    core: Int | None = None


class Trip:
    """Writes trip `number` with `builder`. Its nodes are named as the originals, with `suffix`."""

    def __init__(
        self,
        outside: Outside,
        loop: LoopPlan,
        division: Division,
        builder: Builder,
        number: Int,
        suffix: str,
    ) -> None:
        self._outside, self._flow, self._members = outside, outside.flow, outside.region.members
        self._loop, self._division, self._builder, self._suffix = loop, division, builder, suffix
        self.math = math = Arithmetic(builder)
        units, trips, following = division.units, division.trips, math.add(number, 1)
        if division.core is None:
            self._first = math.divide(math.multiply(number, units), trips)
            self._end = math.divide(math.multiply(following, units), trips)
        else:
            self._first = math.multiply(number, division.core)
            self._end = math.minimum(math.add(self._first, division.core), units)
        self._is_last = math.divide(following, trips)
        #: The versions of each tensor. One that a node writes starts with the widest.
        self._names: dict[Sliced, dict[Window, str]] = defaultdict(dict)
        self._latest: dict[int, str] = {}
        self.value_info: list[pb.ValueInfoProto] = []
        for node, windows in self._windows().items():
            for window in windows:
                self._compute(node, window)
        self.results = [self._get(tensor, None) for tensor in loop.results]
        self.parts = []
        for node in loop.reductions:
            own = self._members[node]
            assert own.tiling.reduction
            core, element = (
                self._get(own.inputs[0], None),
                self._flow.fact(own.inputs[0][0]).element,
            )
            self.parts.append(reduction.parts(builder, own.tiling.reduction, core, element))

    def _windows(self) -> dict[int, list[Window]]:
        """Return the windows that each node runs on.

        A folded axis cannot be cropped, so a node that writes one runs on each window wanted.
        """
        loop, division = self._loop, self._division
        overlaps = not loop.windows.exact or division.surplus_trips
        wanted: dict[Sliced, dict[Window, None]] = defaultdict(dict)
        for node in loop.reductions:
            wanted[self._members[node].inputs[0]][None] = None
        found: dict[int, list[Window]] = {}
        for node, level in reversed(list(zip(loop.nodes, loop.windows.levels, strict=False))):
            own = self._members[node]
            folded = {w: None for t in own.outputs.values() if t[1].folded for w in wanted[t]}
            found[node] = [*folded] or [division.margins[level] if overlaps else None]
            for tensor in own.inputs.values():
                wanted[tensor].update(dict.fromkeys(found[node]))
        return dict(reversed(found.items()))

    def _scale(self, tensor: Sliced) -> int:
        return self._loop.windows.unit // int(tensor[1].pitch)

    def _front(self, tensor: Sliced, window: Window) -> Int:
        """Return how many elements of the whole come before a window."""
        math = self.math
        start = math.multiply(self._first, self._scale(tensor))
        before = window.before // int(tensor[1].pitch) if window else 0
        return math.maximum(math.subtract(start, before), 0) if before else start

    def _back(self, tensor: Sliced, window: Margins) -> Int:
        """Return how many come after it."""
        math, end = self.math, self._end
        if self._division.surplus_trips:  # an op may fail on an empty window
            end = math.maximum(end, math.add(self._first, 1))
        rest = math.multiply(math.subtract(self._division.units, end), self._scale(tensor))
        return math.maximum(math.subtract(rest, window.after // int(tensor[1].pitch)), 0)

    def _stop(self, tensor: Sliced, window: Window, length: Int) -> Int:
        """Return where a window ends in a whole of `length` elements."""
        math, scale = self.math, self._scale(tensor)
        if window is not None:
            return math.subtract(length, self._back(tensor, window))
        rest = math.subtract(length, math.multiply(self._division.units, scale))
        return math.add(math.multiply(self._end, scale), math.multiply(self._is_last, rest))

    def _get(self, tensor: Sliced, window: Window) -> str:
        (value, label), versions, math = tensor, self._names[tensor], self.math
        if window not in versions:
            start, data = self._front(tensor, window), self._flow.index.names[value]
            if tensor in self._loop.inputs:
                stop = self._stop(tensor, window, self._outside.size(Source(value, label.axis)))
            else:
                widest, data = next(iter(versions.items()))
                assert widest is not None
                offset = self._front(tensor, widest)
                start = math.subtract(start, offset)
                if window is None:
                    stop = math.subtract(math.multiply(self._end, self._scale(tensor)), offset)
                    stop = math.add(stop, math.multiply(self._is_last, _BEYOND))
                elif isinstance(cut := self._cut(tensor, widest, window), int):
                    stop = -cut or _BEYOND
                else:
                    stop = math.subtract(math.dim(data, label.axis), cut)
            bounds = math.vector([start]), math.vector([stop])
            versions[window] = self._builder.slice(data, *bounds, [label.axis])
            # Without a mark, onnxruntime merges it with the last loop's equal Slice.
            if self._division.turn:
                mark(self._builder.nodes[-1], self._division.turn)
            self._declare(tensor, window)
        self._latest[value] = versions[window]
        return versions[window]

    def _cut(self, tensor: Sliced, wide: Margins, narrow: Margins) -> Int:
        return self.math.subtract(self._back(tensor, narrow), self._back(tensor, wide))

    def _declare(self, tensor: Sliced, window: Window, named: bool = False) -> None:
        name, fact = self._names[tensor][window], self._flow.fact(tensor[0])
        if info := declaration(name, fact, self._builder.fresh, named, tensor[1].axis):
            self.value_info.append(info)

    def _compute(self, number: int, window: Window) -> None:
        own, builder, index = self._members[number], self._builder, self._flow.index
        node = walk.copied(index.nodes[number])
        for position, tensor in own.inputs.items():
            node.input[position] = self._get(tensor, window)
        if own.tiling.reduction:
            element, factors = self._flow.fact(own.inputs[0][0]).element, self._outside.normalisers
            node.output[0] = reduction.normalised(builder, node.input[0], element, *factors[number])
        else:
            if own.tiling.causal:
                self._write_causal_mask(number, node, self._front(own.inputs[0], window))
            if own.tiling.target is not None:
                target = self._outside.region.targets[number]
                node.input[own.tiling.target] = self._shape(target, own.outputs[0], window)
                walk.drop(node.attribute, lambda attribute: attribute.name == "allowzero")
            node.output[:] = [
                n and builder.fresh(f"{n}{self._suffix or '_slice'}") for n in node.output
            ]
            again = own.outputs[0] in self._names and bool(self._names[own.outputs[0]])
            if self._suffix or again or not node.name:
                node.name = builder.fresh(index.label(number) + self._suffix)
            builder.nodes.append(node)
        for position, tensor in own.outputs.items():
            self._names[tensor][window] = self._latest[tensor[0]] = node.output[position]
            if works_in_place(self._flow, tensor[0]):
                self._declare(tensor, window, named=True)

    def _write_causal_mask(self, number: int, node: pb.NodeProto, offset: Int) -> None:
        """Give an Attention, whose queries start at `offset`, a mask in place of `is_causal`."""
        math, builder, axis = self.math, self._builder, self._members[number].tiling.outputs[0]
        sizes = math.vector([math.dim(name, axis) for name in node.input[:2]])
        everything = builder.add(
            "Expand", builder.constant(True, pb.TensorProto.BOOL), builder.vector(sizes)
        )
        diagonal = builder.with_axes("Squeeze", math.name(offset), [0])
        mask = builder.add("Trilu", everything, diagonal, upper=0)
        if walk.has_input(node, 3):
            element = self._flow.fact(self._flow.input(number, 3)).element
            if element == pb.TensorProto.BOOL:
                mask = builder.add("And", mask, node.input[3])
            else:
                mask = builder.add(
                    "Where", mask, node.input[3], builder.constant(float("-inf"), element)
                )
        node.input[3:] = [mask]
        walk.drop(node.attribute, lambda attribute: attribute.name == "is_causal")

    def _shape(self, target: Target, result: Sliced, window: Window) -> str:
        math, outside = self.math, self._outside
        sizes: list[Int] = []
        for term in target.terms:
            if term:
                factors = [
                    math.dim(self._latest[s.value], s.axis) if s.windowed else outside.size(s)
                    for s in term.sources
                ]
                sizes.append(_evaluate(math, term, factors))
            elif target.like:
                sizes.append(math.dim(self._get(target.like, window), target.like[1].axis))
            else:
                assert target.length
                stop = self._stop(result, window, outside.evaluate(target.length))
                sizes.append(math.subtract(stop, self._front(result, window)))
        computed = [at for at, size in enumerate(sizes) if isinstance(size, str)]
        if len(computed) != 1:
            return self._builder.vector(math.vector(sizes))
        # In a Concat, onnxruntime would turn a lone computed size into -1, which fails if empty.
        fixed = self._builder.vector([size if isinstance(size, int) else 0 for size in sizes])
        place = self._builder.vector([int(at in computed) for at in range(len(sizes))])
        return math.name(math.add(math.multiply(sizes[computed[0]], place), fixed))

"""One trip over a region: running its nodes on a slice. Subclasses say how slices are cut."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from graphcut.analysis.chunk.axes import Sliced
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.region import Region
from graphcut.analysis.chunk.targets import Target
from graphcut.analysis.chunk.terms import Source, Term
from graphcut.ir import walk
from graphcut.ir.builder import Builder, set_attributes
from graphcut.ir.proto import pb
from graphcut.passes.memory.chunk import reduction
from graphcut.passes.memory.chunk.arithmetic import Arithmetic, Int
from graphcut.passes.memory.chunk.declare import declaration, works_in_place
from graphcut.passes.memory.chunk.joins import LoopNode

#: A bound that is past the end of any tensor, and leaves room for arithmetic.
BEYOND = 2**40


@dataclass(frozen=True)
class Outside:
    """The graph around a region's loops."""

    flow: Dataflow
    region: Region
    math: Arithmetic
    #: For all regions of the graph, the shapes of values that no longer exist whole.
    shapes: Mapping[int, Sequence[Term]]
    #: Whether to steer windows into the CPU's blocked layout.
    may_block: bool
    #: The scale and shift of each normalisation whose statistics have been gathered.
    normalisers: dict[int, tuple[str, str]] = field(default_factory=dict)
    #: What the writers leave for the graph: declarations, the values to compute in this order, and
    #: the Loop of each turn that has one.
    value_info: list[pb.ValueInfoProto] = field(default_factory=list)
    pins: list[str] = field(default_factory=list)
    loops: dict[int, pb.NodeProto] = field(default_factory=dict)

    def size(self, source: Source) -> Int:
        if isinstance(dim := (self.flow.fact(source.value).dims or ())[source.axis], int):
            return dim
        if source.value in self.shapes:
            return self.evaluate(self.shapes[source.value][source.axis])
        return self.math.dim(self.flow.index.names[source.value], source.axis)

    def length(self, tensor: Sliced) -> Int:
        return self.size(Source(tensor[0], tensor[1].axis))

    def evaluate(self, term: Term) -> Int:
        return _evaluate(self.math, term, list(map(self.size, term.sources)))

    def lengths(
        self, inputs: Sequence[Sliced], nodes: Sequence[int] | None = None
    ) -> list[tuple[Sliced, Int]]:
        """Return the whole lengths of `inputs`, and of what `nodes` or all members generate."""
        generated = ((t, self.evaluate(term)) for t, term in self.region.generated(nodes))
        return [*((tensor, self.length(tensor)) for tensor in inputs), *generated]

    def units(self, lengths: Sequence[tuple[Sliced, Int]], unit: int) -> Int:
        """Return the whole units in the shortest. An operand that broadcasts has at most one."""
        math, least = self.math, None
        for (_, label), length in lengths:
            own = math.divide(length, unit // int(label.pitch))
            least = own if least is None else math.minimum(least, own)
        assert least is not None
        return least

    def finish_reductions(self, stacked: Mapping[int, Sequence[str]]) -> None:
        """Combine the stacked parts of each reduction."""
        builder = self.math.builder
        for number, parts in stacked.items():
            own, node = self.region.members[number], self.flow.index.nodes[number]
            data = self.flow.fact(own.inputs[0][0])
            assert own.tiling.reduction
            if own.outputs:
                self.normalisers[number] = reduction.scale_and_shift(builder, node, parts, data)
            else:
                reduction.combine(builder, own.tiling.reduction, parts, data, node.output[0])
                builder.nodes[-1].name = node.name


def _evaluate(math: Arithmetic, term: Term, sizes: list[Int]) -> Int:
    product = math.product([term.times, *sizes])
    return math.add(math.divide(product, term.over), term.plus)


class Trip(ABC):
    """Writes a trip into the body of `loop` or, without one, into the graph around the region.

    Its nodes are named as the originals, with `suffix`. Bounds are computed with `bounds`, outside
    any body, and `now` fetches this trip's.
    """

    def __init__(self, outside: Outside, loop: LoopNode | None, suffix: str) -> None:
        self.outside, self.flow, self.members = outside, outside.flow, outside.region.members
        self.loop, self.suffix, self.bounds = loop, suffix, outside.math
        self.math = Arithmetic(loop.body) if loop else outside.math
        self.builder: Builder = self.math.builder
        self.value_info = loop.value_info if loop else outside.value_info
        #: The slices of the results, and the parts of each reduction.
        self.results: list[str] = []
        self.parts: dict[int, list[str]] = {}
        self._named: set[int] = set()

    @abstractmethod
    def start_of(self, tensor: Sliced) -> Int:
        """Return where the slice that the current node works on starts in a whole tensor."""

    @abstractmethod
    def generated_length(self, target: Target, result: Sliced) -> Int:
        """Return the length of the current node's output, where it has no sliced input."""

    @abstractmethod
    def any_slice(self, value: int) -> str:
        """Return a slice of a value, for the sizes of its other axes."""

    def now(self, bound: Int) -> Int:
        if self.loop and isinstance(bound, str) and bound in self.bounds.columns:
            return self.math.row(bound, self.loop.number)
        return bound

    def cut(self, data: str, tensor: Sliced, start: Int, stop: Int) -> str:
        """Add a Slice of `data`, which holds some or all of `tensor`."""
        starts, stops = (self.math.vector([self.now(bound)]) for bound in (start, stop))
        name = self.builder.slice(data, starts, stops, [tensor[1].axis])
        self.declare(name, tensor)
        return name

    def declare(self, name: str, tensor: Sliced, named: bool = False) -> None:
        fact = self.flow.fact(tensor[0])
        if info := declaration(name, fact, self.builder.fresh, named, tensor[1].axis):
            self.value_info.append(info)

    def run(self, number: int, inputs: Mapping[int, str]) -> pb.NodeProto:
        """Add a member, which reads `inputs` in place of its sliced ones. Return the last node."""
        own, builder, index = self.members[number], self.builder, self.flow.index
        if own.tiling.reduction:
            element = self.flow.fact(own.inputs[0][0]).element
            reduction.normalised(builder, inputs[0], element, *self.outside.normalisers[number])
            node = builder.nodes[-1]
        else:
            node = walk.copied(index.nodes[number])
            for position, name in inputs.items():
                node.input[position] = name
            if own.tiling.causal:
                self._write_causal_mask(number, node, self.now(self.start_of(own.inputs[0])))
            if own.tiling.target is not None:
                node.input[own.tiling.target] = self._shape(number, inputs)
                set_attributes(node, allowzero=None)
            suffix = self.suffix or "_slice"
            node.output[:] = [name and builder.fresh(name + suffix) for name in node.output]
            if self.suffix or number in self._named or not node.name:
                node.name = builder.fresh(index.label(number) + self.suffix)
            self._named.add(number)
            builder.nodes.append(node)
        for position, tensor in own.outputs.items():
            if works_in_place(self.flow, tensor[0]):
                self.declare(node.output[position], tensor, named=True)
        return node

    def reduce(self, number: int, core: str) -> None:
        own = self.members[number]
        (value, label), how = own.inputs[0], own.tiling.reduction
        assert how
        element = self.flow.fact(value).element
        self.parts[number] = reduction.parts(self.builder, how, core, element, label.axis)

    def _write_causal_mask(self, number: int, node: pb.NodeProto, offset: Int) -> None:
        """Give an Attention, whose queries start at `offset`, a mask in place of `is_causal`."""
        math, builder, axis = self.math, self.builder, self.members[number].tiling.outputs[0]
        sizes = math.vector([math.dim(name, axis) for name in node.input[:2]])
        everything = builder.add(
            "Expand", builder.constant(True, pb.TensorProto.BOOL), builder.vector(sizes)
        )
        diagonal = builder.with_axes("Squeeze", math.name(offset), [0])
        mask = builder.add("Trilu", everything, diagonal, upper=0)
        if walk.has_input(node, 3):
            element = self.flow.fact(self.flow.input(number, 3)).element
            if element == pb.TensorProto.BOOL:
                mask = builder.add("And", mask, node.input[3])
            else:
                mask = builder.add(
                    "Where", mask, node.input[3], builder.constant(float("-inf"), element)
                )
        node.input[3:] = [mask]
        set_attributes(node, is_causal=None)

    def _shape(self, number: int, inputs: Mapping[int, str]) -> str:
        """Return the shape operand of a member."""
        own, target, math = self.members[number], self.outside.region.targets[number], self.math
        read = {own.inputs[position][0]: name for position, name in inputs.items()}

        def size(source: Source) -> Int:
            if not source.windowed:
                return self.outside.size(source)
            is_sliced = (source.value, source.axis) in ((v, s.axis) for v, s in own.inputs.values())
            return math.dim(
                read[source.value] if is_sliced else self.any_slice(source.value), source.axis
            )

        sizes: list[Int] = []
        for term in target.terms:
            if not term:
                sizes.append(self.generated_length(target, own.outputs[0]))
            elif any(source.windowed for source in term.sources):
                sizes.append(_evaluate(math, term, list(map(size, term.sources))))
            else:
                sizes.append(self.outside.evaluate(term))
        varies = any(not t or any(source.windowed for source in t.sources) for t in target.terms)
        is_constant = all(isinstance(size, int) for size in sizes)
        return (math if varies or is_constant else self.bounds).shape(sizes)


def join(outside: Outside, trips: Sequence[Trip]) -> dict[int, list[str]]:
    """Join the results of unrolled trips. Return the stacked parts of each reduction."""
    builder, names = outside.math.builder, outside.flow.index.names
    for at, (value, label) in enumerate(outside.region.results if trips[0].results else ()):
        pieces = (trip.results[at] for trip in trips)
        builder.add("Concat", *pieces, axis=label.axis, output=names[value])

    def stack(parts: Sequence[str]) -> str:
        rows = [builder.with_axes("Unsqueeze", part, [0]) for part in parts]
        return builder.add("Concat", *rows, axis=0)

    return {
        number: list(map(stack, zip(*(trip.parts[number] for trip in trips), strict=True)))
        for number in trips[0].parts
    }


def stack_parts(trip: Trip, loop: LoopNode) -> dict[int, list[str]]:
    """Return the parts of each reduction, which `loop` stacks."""
    flow, stacked = trip.flow, {}
    for number, parts in trip.parts.items():
        element = reduction.wide(flow.fact(flow.input(number, 0)).element)
        stacked[number] = [loop.stack(part, element) for part in parts]
    return stacked

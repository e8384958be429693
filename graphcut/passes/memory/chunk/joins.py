"""A Loop node, and the two ways to join the slices that its trips give."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphcut.ir.builder import END, Builder
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts
from graphcut.passes.memory.chunk.arithmetic import Arithmetic, Int

_T = pb.TensorProto


class LoopNode:
    """A Loop that is being built in `outer`. Nodes added to `after` will follow it."""

    def __init__(self, outer: Builder) -> None:
        self.outer, self.body, self.after = outer, outer.body(), outer.body()
        self.number, going = (outer.fresh(outer.prefix + name) for name in ("trip", "going"))
        flag = ValueFacts(_T.BOOL, ()).type_proto()
        self._inputs = [
            _value(self.number, ValueFacts(_T.INT64, ()).type_proto()),
            _value(going, flag),
        ]
        self._carried = [_value(self.body.add("Identity", going), flag)]
        self._stacked: list[pb.ValueInfoProto] = []
        self._initial: list[str] = []
        self._finals: list[str] = []
        self._stacks: list[str] = []
        self.value_info: list[pb.ValueInfoProto] = []

    def carry(self, initial: str, before: str, after: str, kind: pb.TypeProto) -> str:
        """Add a value that each trip reads as `before` and leaves as `after`; return the last."""
        self._initial.append(initial)
        self._inputs.append(_value(before, kind))
        self._carried.append(_value(after, kind))
        self._finals.append(self.outer.fresh(f"{after}_final"))
        return self._finals[-1]

    def stack(self, name: str, element: int) -> str:
        """Return the name of all trips' values of `name`, stacked along a new first axis."""
        self._stacked.append(_value(name, ValueFacts(element).type_proto()))
        self._stacks.append(self.outer.fresh(f"{name}_stacked"))
        return self._stacks[-1]

    def finish(self, trips: str) -> pb.NodeProto:
        graph = self.body.graph(self._inputs, [*self._carried, *self._stacked])
        graph.value_info.extend(self.value_info)
        count = self.outer.with_axes("Squeeze", trips, [0])
        self.outer.add("Loop", count, "", *self._initial, body=graph)
        node = self.outer.nodes[-1]
        node.output[:] = [*self._finals, *self._stacks]
        self.outer.nodes += self.after.nodes
        return node


def _value(name: str, kind: pb.TypeProto) -> pb.ValueInfoProto:
    return pb.ValueInfoProto(name=name, type=kind)


class Joined(NamedTuple):
    """A whole value, and the name of its slice in the body."""

    name: str
    fact: ValueFacts
    axis: int
    piece: str


def in_sequence(loop: LoopNode, result: Joined) -> None:
    element, so_far = result.fact.element, loop.outer.fresh(f"{result.name}_slices")
    kind = pb.TypeProto(sequence_type={"elem_type": ValueFacts(element).type_proto()})
    grown = loop.body.add("SequenceInsert", so_far, result.piece)
    pieces = loop.carry(loop.outer.add("SequenceEmpty", dtype=element), so_far, grown, kind)
    loop.after.add("ConcatFromSequence", pieces, axis=result.axis, output=result.name)


def stacked(loop: LoopNode, result: Joined, math: Arithmetic, start: Int, length: Int) -> None:
    """Join slices of `length` elements, where a Loop carries no sequence. This one is at `start`.

    Stacking needs equal shapes. So the last slice is padded or cropped to `length`, what is cropped
    is carried out by itself, and what is padded is cut off the joined whole.
    """
    body, outer, after, axis = loop.body, loop.outer, loop.after, result.axis
    element, rank = result.fact.element, len(result.fact.dims or ())
    own = math.dim(result.piece, axis)
    pads = [math.subtract(length, own) if n == rank + axis else 0 for n in range(2 * rank)]
    stack = loop.stack(body.add("Pad", result.piece, body.vector(math.vector(pads))), element)
    rest = loop.carry(
        outer.constant(np.zeros([0] * rank), element),
        outer.fresh(f"{result.name}_rest"),
        body.slice(result.piece, math.vector([length]), [END], [axis]),
        ValueFacts(element, (None,) * rank).type_proto(),
    )
    reached = math.name(math.add(start, own))
    total = loop.carry(
        outer.vector([0]),
        outer.fresh(f"{result.name}_length"),
        body.add("Identity", reached),
        ValueFacts(_T.INT64, (1,)).type_proto(),
    )
    pieces = after.add("SequenceInsert", after.add("SplitToSequence", stack, keepdims=0), rest)
    whole = after.add("ConcatFromSequence", pieces, axis=axis)
    after.slice(whole, [0], total, [axis], output=result.name)

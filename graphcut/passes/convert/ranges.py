"""Which int64 values fit in int32, by interval arithmetic.

Sizes and indices are taken to fit, and so are their sums and products with each other.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from graphcut.ir import walk
from graphcut.ir.arrays import Array
from graphcut.ir.index import Index
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.stored import BITS
from graphcut.ir.values import ValueFacts, type_name

#: What a size counts as where it meets a constant: it may be multiplied by 2,047 and still fit.
_NOMINAL_SIZE = 2**20
_COUNTS = "ArgMax ArgMin NonMaxSuppression NonZero SequenceLength Shape Size".split()
#: The elements of the result are among those of these inputs, or are 0.
_SELECTS = {
    **dict.fromkeys("Clip Max Min Pad".split(), (0, 1, 2)),
    **dict.fromkeys("ScatterElements ScatterND".split(), (0, 2)),
    **dict.fromkeys("Cast Compress GatherElements GatherND ReduceMax ReduceMin".split(), (0,)),
    **dict.fromkeys("Relu Tile Trilu".split(), (0,)),
    "Range": (0, 1),
}
#: The input that holds indices or a shape. The node fails unless they fit.
_INDEXED = {
    **dict.fromkeys("Expand Gather GatherElements GatherND Reshape Tile".split(), 1),
    **dict.fromkeys("ScatterElements ScatterND".split(), 1),
    "ConstantOfShape": 0,
}
_KEEPS_ALL = "Concat Flatten Identity Reshape Squeeze Transpose Unsqueeze".split()
#: The low 32 bits of the result follow from those of the inputs, so only the result must fit.
MODULAR = "Add CumSum MatMul Mul Neg ReduceProd ReduceSum Sub".split()


class Span(NamedTuple):
    low: float
    high: float
    #: Whether it depends on sizes, so that its ends are nominal.
    sized: bool = False

    @property
    def fits(self) -> bool:
        return self.low >= -(2**31) and self.high < 2**31

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)


_ANY, _INDEX = Span(-math.inf, math.inf), Span(-_NOMINAL_SIZE, _NOMINAL_SIZE, True)


class Ranges:
    def __init__(
        self,
        graph: Index,
        facts: Callable[[str], ValueFacts],
        array: Callable[[str], Array | None],
        outer: Ranges | None,
    ) -> None:
        self._facts, self._array = facts, array
        self._spans = {name: outer.span(name) for name in graph.captured} if outer else {}
        self._indices = set[str]()
        nodes = [graph.nodes[number] for number in graph.order]
        for node in reversed(nodes):
            if walk.is_op(node, *_INDEXED):
                self._indices.update(node.input[_INDEXED[node.op_type] :][:1])
            if walk.is_op(node, *_KEEPS_ALL) and walk.first_output(node) in self._indices:
                self._indices.update(node.input)
        for node in nodes:
            self.follow(node)

    def follow(self, node: pb.NodeProto) -> None:
        """Learn the range of a node's outputs from those of its inputs."""
        for position, name in enumerate(node.output):
            if name and self._facts(name).element == pb.TensorProto.INT64:
                is_count = walk.is_op(node, "TopK", "MaxPool") and position == 1
                self._spans[name] = _INDEX if is_count else self._of_result(node)

    def alias(self, name: str, same: str) -> None:
        self._spans.setdefault(name, self.span(same))

    def span(self, name: str) -> Span:
        fact, found = self._facts(name), self._spans.get(name, _ANY)
        kind = type_name(fact.element)
        if "int" not in kind and kind != "bool":
            return _ANY
        if (fact.exact or not found.fits) and (array := self._array(name)) is not None:
            return Span(int(array.min(initial=0)), int(array.max(initial=0)))
        if (bits := 1 if kind == "bool" else BITS[fact.element]) < 64:
            low = -(2 ** (bits - 1)) if kind.startswith("int") else 0
            found = Span(low, low + 2**bits - 1)
        return _INDEX if name in self._indices and found.reach > _NOMINAL_SIZE else found

    def _of_result(self, node: pb.NodeProto) -> Span:
        op = node.op_type if node.domain in walk.ONNX_DOMAINS else ""
        if op in _COUNTS:
            return Span(0, _NOMINAL_SIZE, True)
        if op == "ConstantOfShape" and node.attribute:
            from graphcut.ir.arrays import to_array

            value = int(to_array(node.attribute[0].t).item()) if node.attribute[0].t.dims else _ANY
            return Span(value, value) if isinstance(value, int) else value
        if moved := op_of(node).moves:
            return _hull([self.span(name) for name in node.input[moved]])
        if op in _SELECTS and walk.attribute(node, "reduction", "none") == "none":
            places = (0, 2) if op == "Pad" else _SELECTS[op]
            every = op in ("Max", "Min")
            names = [n for at, n in enumerate(node.input) if n and (every or at in places)]
            return _hull([Span(0, 0), *map(self.span, names)])
        if op not in (*MODULAR, "Abs", "Div", "Mod", "Sign") or op == "MatMul":
            return _ANY
        return _arithmetic(op, self.span(node.input[0]), self.span(node.input[-1]))


def _hull(spans: list[Span]) -> Span:
    lows, highs, sized = zip(*spans, strict=True)
    return Span(min(lows), max(highs), any(sized))


def _arithmetic(op: str, x: Span, y: Span) -> Span:
    sized = x.sized or y.sized
    if op in ("Add", "Sub"):
        low, high = (y.low, y.high) if op == "Add" else (-y.high, -y.low)
        return Span(x.low + low, x.high + high, sized)
    reach = x.reach  # of Abs, Div, Neg and Sign
    if op == "Mod":
        reach = y.reach
    elif op == "Mul":
        reach = max(x.reach, y.reach) if x.sized and y.sized else (x.reach or 1) * (y.reach or 1)
    elif op in ("CumSum", "ReduceSum"):
        reach, sized = x.reach if x.sized else x.reach * _NOMINAL_SIZE, True
    elif op == "ReduceProd" and not x.sized:
        return _ANY
    return Span(-reach, reach, sized)

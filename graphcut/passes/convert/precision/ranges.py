"""Calibration: the least and the largest element of many values, over many samples.

The model itself reduces each value as soon as it is made, so a run holds no more than a plain one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from graphcut.ir import walk
from graphcut.ir.arrays import Array
from graphcut.ir.builder import Builder
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import ValueFacts
from graphcut.passes.convert.precision.wiring import ScopedValue, Wiring

_FLOAT = pb.TensorProto.FLOAT
#: Runs a model on each sample, and yields the output of the given name.
SampleRunner = Callable[[Model, str], Iterable[Array]]


class Range(NamedTuple):
    low: float
    high: float

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


class _Vector(NamedTuple):
    """For each of `values`, its largest element and its least one negated."""

    name: str
    values: list[ScopedValue]


def measure_ranges(
    wiring: Wiring, wanted: Collection[ScopedValue], run: SampleRunner
) -> dict[ScopedValue, Range]:
    """Return the range of each of the float32 values `wanted` that any sample reaches."""
    edit, pins = Rewriter(wiring.model), list[str]()
    vectors: dict[int, _Vector] = {}
    for graph in reversed(wiring.graphs):
        own = _reduce_own(edit, graph, wanted)
        pins = [part.name for part in own]  # the main graph comes last
        end = edit.append("range_", graph)
        parts = [_joined(end, own, signs=True)] if own else []
        for number in graph.bodies:
            parts += _hand_out(edit, end, graph, number, vectors)
        if parts:
            vectors[id(graph)] = _joined(end, parts)
    if not (whole := vectors.get(id(wiring.model.index))):
        return {}
    edit.set_outputs([_declared(whole)])
    found = np.full(2 * len(whole.values), -np.inf, np.float32)
    for sample in run(edit.finish(pins), whole.name):
        found = np.maximum(found, np.where(np.isnan(sample), np.inf, sample))
    pairs = zip(whole.values, found.reshape(-1, 2).tolist(), strict=True)
    return {value: Range(-low, high) for value, (high, low) in pairs if -low <= high}


def _reduce_own(edit: Rewriter, graph: Index, wanted: Collection[ScopedValue]) -> list[_Vector]:
    """Put the reductions of each value right after the node that writes it."""
    parts = []
    for value in (ScopedValue(id(graph), name) for name in graph.names):
        if value in wanted:
            maker = graph.dag.producer[graph.ids[value.name]]
            new = edit.after(graph.nodes[maker]) if maker >= 0 else edit.prepend("range_", graph)
            flat = new.add("Reshape", value.name, new.constant([-1]))
            both = new.add("Concat", new.add("ReduceMax", flat), new.add("ReduceMin", flat), axis=0)
            parts.append((maker, _Vector(both, [value])))
    place = {node: at for at, node in enumerate(graph.order)}
    return [part for _, part in sorted(parts, key=lambda pair: place.get(pair[0], -1))]


def _joined(new: Builder, parts: list[_Vector], signs: bool = False) -> _Vector:
    name = new.add("Concat", *(part.name for part in parts), axis=0)
    if signs:
        name = new.add("Mul", name, new.constant([1, -1] * len(parts), _FLOAT))
    return _Vector(name, [value for part in parts for value in part.values])


def _declared(vector: _Vector) -> pb.ValueInfoProto:
    kind = ValueFacts(_FLOAT, (2 * len(vector.values),)).type_proto()
    return pb.ValueInfoProto(name=vector.name, type=kind)


def _hand_out(
    edit: Rewriter, end: Builder, graph: Index, number: int, vectors: dict[int, _Vector]
) -> list[_Vector]:
    """Make an If, a Loop or a Scan return the ranges in its bodies as one more output."""
    node, bodies = graph.nodes[number], graph.bodies[number]
    inner = [vectors.get(id(body), _Vector("", [])) for body in bodies]
    values = [value for vector in inner for value in vector.values]
    has_layout = any(attribute.name.startswith("scan_output") for attribute in node.attribute)
    if not values or not walk.is_op(node, "If", "Loop", "Scan") or has_layout:
        return []
    for body, own in zip(bodies, inner, strict=True):
        new = edit.append("range_", body)
        parts = [
            vector if vector is own else _unreached(new, vector)
            for vector in inner
            if vector.values
        ]
        assert isinstance(body.owner, pb.GraphProto)
        edit.set_outputs([*body.owner.output, _declared(_joined(new, parts))], body)
    edit.change(node).output.append(name := edit.fresh("range"))
    if not walk.is_op(node, "If"):  # one row for each trip
        name = end.with_axes("ReduceMax", name, [0], keepdims=0)
    return [_Vector(name, values)]


def _unreached(new: Builder, vector: _Vector) -> _Vector:
    return vector._replace(name=new.constant([-np.inf] * 2 * len(vector.values), _FLOAT))

"""Which tensors are alive when, for people to look at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphcut.analysis.footprint import Footprint, footprint
from graphcut.analysis.order import default_order
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.plan.liveness import live_ranges, timeline


@dataclass(frozen=True)
class Tensor:
    name: str
    #: None if the size is unknown.
    bytes: int | None
    #: The first and the last step at which it is alive.
    first: int
    last: int


@dataclass(frozen=True)
class Timeline:
    """The bytes of activations at each step: measured, or estimated for the graph as written."""

    nodes: list[str]
    bytes: list[int]
    #: Largest first; those of unknown size last.
    tensors: list[Tensor]
    measured: bool = False

    @property
    def peak(self) -> int:
        return max(self.bytes, default=0)

    def alive(self, step: int) -> list[Tensor]:
        """Return no more than a step held: a session may share a buffer that the estimate counts twice."""
        found, left = [], self.bytes[step]
        for tensor in self.tensors:
            if tensor.first <= step <= tensor.last and (tensor.bytes or 0) <= left:
                found.append(tensor)
                left -= tensor.bytes or 0
        return found


def highest_of(sizes: Sequence[int], points: int) -> list[int]:
    """Return the highest size in each of up to `points` even stretches."""
    stretch = max(-(-len(sizes) // points), 1)
    return [max(sizes[at : at + stretch]) for at in range(0, len(sizes), stretch)]


def build_timeline(model: Model, facts: Facts, order: Sequence[int] | None = None) -> Timeline:
    """Return the estimate for `order`, or else for the order in which onnxruntime runs the model."""
    order = default_order(model) if order is None else order
    buffers = footprint(model, facts)
    nodes = [model.index.label(node) for node in order]
    return Timeline(nodes, timeline(buffers.problem(), order), tensors_of(buffers, order))


def tensors_of(buffers: Footprint, order: Sequence[int]) -> list[Tensor]:
    index, problem, tensors = buffers.index, buffers.problem(), []
    for buffer, (first, last) in live_ranges(problem, order).items():
        if buffer >= index.dag.values:
            name, size = f"(inside {index.label(order[first])})", problem.size[buffer]
            tensors += [Tensor(name, size, first, last)] if size else []
        elif buffer in buffers.collected:
            name = f"(slices of {index.names[buffers.collected[buffer]]})"
            tensors.append(Tensor(name, buffers.known[buffer], first, last))
        elif buffers.known[buffer] != 0:
            tensors.append(Tensor(index.names[buffer], buffers.known[buffer], first, last))
    return sorted(tensors, key=lambda tensor: -(tensor.bytes or 0))

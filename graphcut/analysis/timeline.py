"""Which tensors are alive when, for people to look at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphcut.analysis.footprint import footprint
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
    """The estimate for the graph as written, step by step."""

    nodes: list[str]
    bytes: list[int]
    #: Largest first; those of unknown size last.
    tensors: list[Tensor]

    @property
    def peak(self) -> int:
        return max(self.bytes, default=0)

    def alive(self, step: int) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.first <= step <= tensor.last]


def build_timeline(model: Model, facts: Facts, order: Sequence[int] | None = None) -> Timeline:
    """Return the timeline of `order`, or else of the order in which onnxruntime runs the model."""
    index = model.index
    order = default_order(model) if order is None else order
    buffers = footprint(model, facts)
    problem = buffers.problem()
    tensors = []
    for buffer, (first, last) in live_ranges(problem, order).items():
        if buffer >= index.dag.values:
            name, size = f"(inside {index.label(order[first])})", problem.size[buffer]
            tensors += [Tensor(name, size, first, last)] if size else []
        elif buffers.known[buffer] != 0:
            tensors.append(Tensor(index.names[buffer], buffers.known[buffer], first, last))
    tensors.sort(key=lambda tensor: -(tensor.bytes or 0))
    return Timeline([index.label(node) for node in order], timeline(problem, order), tensors)

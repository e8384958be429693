"""Which tensors are alive when, for people to look at."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphcut.analysis.footprint import default_order, memory_problem, sizes_of
from graphcut.ir.model import Model
from graphcut.ir.values import ValueFacts
from graphcut.plan.dag import ranks
from graphcut.plan.liveness import timeline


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


def build_timeline(
    model: Model, facts: Mapping[str, ValueFacts], order: Sequence[int] | None = None
) -> Timeline:
    """Return the timeline of `order`, or else of the order in which onnxruntime runs the model."""
    index = model.index
    order = default_order(model) if order is None else order
    sizes, rank = sizes_of(index, facts), ranks(order)
    problem = memory_problem(index, sizes)
    tensors = []
    for node, buffers in enumerate(problem.makes):
        for buffer in buffers:
            last = max((rank[user] for user in problem.users[buffer]), default=len(order) - 1)
            last -= bool(problem.users[buffer]) and problem.in_place[order[last]] == buffer
            if sizes[buffer] != 0:
                tensors.append(Tensor(index.names[buffer], sizes[buffer], rank[node], last))
    tensors.sort(key=lambda tensor: -(tensor.bytes or 0))
    return Timeline([index.label(node) for node in order], timeline(problem, order), tensors)

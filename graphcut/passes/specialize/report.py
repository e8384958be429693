"""What `specialize` reports."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from graphcut.analysis.reachable import Branch
from graphcut.errors import some
from graphcut.shown import ROWS, Report, Section, sentence, show_dims, signature
from graphcut.units import count


@dataclass(frozen=True)
class Specialized(Report):
    key: ClassVar[str] = "specialized"

    #: The new type and shape of each, as text.
    inputs: dict[str, str]
    outputs: dict[str, str]
    #: The dimensions that were fixed, and those of the inputs that were not.
    dims: dict[str, int]
    dynamic_dims: list[str]
    removed_inputs: list[str]
    #: Inputs that were read before and are not now. They must still be fed.
    unread_inputs: list[str]
    branches: list[Branch]
    #: The functions whose calls were inlined.
    functions: list[str]
    ifs_left: int
    #: Shape and Size nodes.
    shape_nodes_left: int
    static_tensors: int
    dynamic_tensors: list[str]
    #: The nodes that compute only a slice, and the tensors that are sliced after being computed.
    sliced_nodes: int
    sliced_tensors: list[str]

    def finding(self) -> str:
        done = [
            f"fixed {show_dims(self.dims)}" * bool(self.dims),
            f"fixed the value of {count(len(self.removed_inputs), 'input')}"
            * bool(self.removed_inputs),
            f"resolved {count(len(self.branches), 'If')}" * bool(self.branches),
            f"inlined {count(len(self.functions), 'function')}" * bool(self.functions),
            "sliced the output" * bool(self.sliced_tensors),
        ]
        summary = sentence(", ".join(filter(None, done)) or "folded what is constant")
        return f"{summary} {self._static} now have a static shape."

    @property
    def _static(self) -> str:
        total = self.static_tensors + len(self.dynamic_tensors)
        return f"{self.static_tensors:,} of {count(total, 'tensor')}"

    def sections(self) -> Iterator[Section]:
        yield signature(self.inputs, self.outputs)
        yield Section("What was folded", list(self._lines()))

    def _lines(self) -> Iterator[str]:
        if removed := self.removed_inputs:
            yield f"fixed and removed {count(len(removed), 'input')}: {some(removed)}"
        if self.branches:
            taken = some((f"the {b.branch} branch of {b.node}" for b in self.branches), 3)
            yield f"took {taken}" + f"; {count(self.ifs_left, 'If')} left" * bool(self.ifs_left)
        elif self.ifs_left:
            yield f"{count(self.ifs_left, 'If')} left, as no condition became constant"
        if self.functions:
            yield f"inlined {count(len(self.functions), 'function')}: {some(self.functions)}"
        if unread := self.unread_inputs:
            yield f"nothing reads {count(len(unread), 'input')} any more: {some(unread, ROWS)}"
            yield "  they must still be fed; `extract` with --outputs '*' removes them"
        if self.sliced_nodes:
            nodes = count(self.sliced_nodes, "node")
            yield f"moved the slice back through {nodes}, to {some(self.sliced_tensors, 3)}"
        elif self.sliced_tensors:
            yield "the slice could not be moved back, so all of the output is still computed"
        shapes = count(self.shape_nodes_left, "Shape or Size node")
        yield f"{self._static} are static, with {shapes} left"
        if self.dynamic_dims:
            yield f"  still dynamic: {some(self.dynamic_dims)}"
        elif dynamic := self.dynamic_tensors:
            yield f"  the first whose shape depends on data, or is not proved: {dynamic[0]}"

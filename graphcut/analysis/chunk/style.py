"""The form that slices are written in, from the model's opset and the ops that are forbidden."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from graphcut.analysis.chunk.axes import Sliced
from graphcut.analysis.chunk.banded import Banded
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.region import Region
from graphcut.analysis.chunk.windowed import LoopPlan, Windowed
from graphcut.ir.proto import pb

_T = pb.TensorProto

#: A region, and the way in which it is sliced.
Slicing = Windowed | Banded
#: `static` and `unrolled` write every trip out, with bounds that are numbers or are computed.
#: The others are a Loop node, which carries its slices in a `sequence` or returns them `stacked`.
Form = Literal["static", "unrolled", "sequence", "stacked"]

#: The types that onnxruntime slices and joins, and those that it also pads and unstacks.
_SLICED = frozenset(range(_T.FLOAT, _T.UINT64 + 1))
_STACKED = frozenset({_T.FLOAT, _T.FLOAT16, _T.DOUBLE, _T.INT32, _T.INT64})
#: The ops that each form may write, besides the region's own and those of its reductions.
_COMPUTED_BOUNDS = "Add Concat Div Gather Less Max Min Mul Shape Slice Sub Where"
_LOOP = (
    f"{_COMPUTED_BOUNDS} Loop Identity Range Squeeze Unsqueeze SequenceInsert ConcatFromSequence"
)
_OPS: dict[Form, frozenset[str]] = {
    "static": frozenset({"Concat", "Slice"}),
    "unrolled": frozenset(_COMPUTED_BOUNDS.split()),
    "sequence": frozenset(f"{_LOOP} SequenceEmpty".split()),
    "stacked": frozenset(f"{_LOOP} Pad SplitToSequence".split()),
}
#: The first opset of each: Slice takes computed bounds from 10 on, and Loop carries sequences from 13.
_SINCE: dict[Form, int] = {"static": 7, "unrolled": 10, "stacked": 11, "sequence": 13}


def unrolls(form: Form) -> bool:
    return form in ("static", "unrolled")


@dataclass(frozen=True)
class Forms:
    #: The types of the ONNX ops that must not be added.
    forbidden: frozenset[str] = frozenset()
    #: The provider's name, unless it is the CPU's.
    device: str = ""
    #: Whether the memory of the whole process counts, to which each node of a session adds.
    lean: bool = False

    def of(self, flow: Dataflow, slicing: Slicing) -> list[Form] | None:
        """Return the best form for each loop, or the one for all bands, if there is any."""
        if isinstance(slicing, Banded):
            found = [self._of_bands(flow, slicing)]
        else:
            found = [self._of_windows(flow, slicing.region, loop) for loop in slicing.loops]
        return None if None in found else list(filter(None, found))

    def _of_windows(self, flow: Dataflow, region: Region, loop: LoopPlan) -> Form | None:
        if not _SLICED.issuperset(_elements(flow, (*loop.inputs, *loop.results))):
            return None
        tensors = [*loop.inputs, *(region.members[node].outputs[0] for node in loop.nodes)]
        stacks = _STACKED.issuperset(_elements(flow, loop.results))
        return self._first(flow, tensors, ["sequence", "stacked"] if stacks else ["sequence"])

    def _of_bands(self, flow: Dataflow, plan: Banded) -> Form | None:
        region = plan.region
        tensors = [
            *region.inputs,
            *(t for m in region.members.values() for t in m.outputs.values()),
        ]
        if not _SLICED.issuperset(_elements(flow, tensors)):
            return None
        # A Loop holds its inputs to the end, so it cannot free a map band by band.
        loops = region.turns == 1 and "Expand" not in self.forbidden
        return self._first(flow, tensors, ["sequence"] if loops else [])

    def _first(self, flow: Dataflow, tensors: list[Sliced], loops: list[Form]) -> Form | None:
        facts = [(flow.fact(value), label.axis) for value, label in tensors]
        ranked: list[Form]
        if all(fact.shape is not None for fact, _ in facts):
            ranked = ["static", *loops]
        elif all(isinstance((fact.dims or ())[axis], int) for fact, axis in facts):
            ranked = [*loops, "static"]
        else:
            ranked = [*loops, "unrolled"]
        allowed = (f for f in ranked if flow.opset >= _SINCE[f] and not _OPS[f] & self.forbidden)
        return next(allowed, None)


def _elements(flow: Dataflow, tensors: Iterable[Sliced]) -> Iterable[int]:
    return (flow.fact(value).element for value, _ in tensors)

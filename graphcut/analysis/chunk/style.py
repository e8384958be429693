"""The form that a loop is written in, from the model's opset and the ops that the user forbids."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.region import LoopPlan, Region
from graphcut.ir.proto import pb

_T = pb.TensorProto

#: `static` and `unrolled` write every trip out, with bounds that are numbers or are computed.
#: The others are a Loop node, which carries its slices in a `sequence` or returns them `stacked`.
Form = Literal["static", "unrolled", "sequence", "stacked"]

#: The types that onnxruntime slices and joins, and those that it also pads and unstacks.
_SLICED = frozenset(range(_T.FLOAT, _T.UINT64 + 1))
_STACKED = frozenset({_T.FLOAT, _T.FLOAT16, _T.DOUBLE, _T.INT32, _T.INT64})
#: The ops that each form may write, besides the region's own and those of its reductions.
_COMPUTED_BOUNDS = "Add Concat Div Gather Less Max Min Mul Shape Slice Sub Where"
_LOOP = f"{_COMPUTED_BOUNDS} Loop Identity Squeeze Unsqueeze SequenceInsert ConcatFromSequence"
_OPS: dict[Form, frozenset[str]] = {
    "static": frozenset({"Concat", "Slice"}),
    "unrolled": frozenset(_COMPUTED_BOUNDS.split()),
    "sequence": frozenset(f"{_LOOP} SequenceEmpty".split()),
    "stacked": frozenset(f"{_LOOP} Pad SplitToSequence".split()),
}
#: The first opset of each: Slice takes computed bounds from 10 on, and Loop carries sequences from 13.
_SINCE: dict[Form, int] = {"static": 7, "unrolled": 10, "stacked": 11, "sequence": 13}


@dataclass(frozen=True)
class Forms:
    #: The types of the ONNX ops that must not be added.
    forbidden: frozenset[str] = frozenset()

    def form(self, flow: Dataflow, region: Region, loop: LoopPlan) -> Form | None:
        """Return the best form that a loop can take, if any."""
        ends = [flow.fact(value).element for value, _ in (*loop.inputs, *loop.results)]
        if not _SLICED.issuperset(ends):
            return None
        written = (region.members[node].outputs[0] for node in loop.nodes)
        tensors = [(flow.fact(value), label) for value, label in (*loop.inputs, *written)]
        fixed = all(isinstance((fact.dims or ())[label.axis], int) for fact, label in tensors)
        possible: dict[Form, bool] = {
            "sequence": True,
            "stacked": _STACKED.issuperset(ends[len(loop.inputs) :]),
            "static": fixed,
            "unrolled": True,
        }
        if all(fact.shape is not None for fact, _ in tensors):
            possible = {"static": True, **possible}
        allowed = (f for f in possible if flow.opset >= _SINCE[f] and not _OPS[f] & self.forbidden)
        return next(filter(possible.__getitem__, allowed), None)

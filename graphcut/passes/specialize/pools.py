"""Respelling the pools whose size onnx infers wrongly, so that a static model loads.

With `ceil_mode`, a last window that would start in the padding is dropped. Before opset 22 onnx
counts it, and onnxruntime then refuses static shapes that do not fit the count.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphcut.analysis.reachable import Reached
from graphcut.ir import walk
from graphcut.ir.builder import set_attributes
from graphcut.ir.model import Model
from graphcut.ir.ops.shapes.windows import pads_to_same, pooled, windows_of
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import ValueFacts


def with_floor_pools(model: Model, graphs: Sequence[Reached]) -> Model:
    edit = Rewriter(model)
    for graph in graphs:
        for node in graph.index.nodes:
            is_pool = walk.is_op(node, "AveragePool", "LpPool", "MaxPool")
            if not is_pool or not walk.attribute(node, "ceil_mode") or pads_to_same(node):
                continue
            if pads := _pads(node, graph[node.input[0]], graph[node.output[0]]):
                respelt = edit.replace(node).copy(node)
                set_attributes(respelt, ceil_mode=None, auto_pad=None, pads=pads)
    return edit.finish()


def _pads(node: pb.NodeProto, given: ValueFacts, made: ValueFacts) -> list[int] | None:
    """Return pads that give the same windows without `ceil_mode`, if only the result's size is open."""
    sizes = ValueFacts(dims=(given.dims or ())[2:]).shape
    if not sizes or ValueFacts(dims=(made.dims or (None,) * 3)[2:]).shape:
        return None
    windows = list(windows_of(node, sizes, walk.attribute(node, "kernel_shape")))
    ends = []
    for window, count in zip(windows, pooled(node, given.dims)[2:], strict=True):
        if not isinstance(count, int) or not isinstance(travel := window.travel, int):
            return None
        overhang = max((count - 1) * window.stride - travel, 0)
        if overhang and walk.attribute(node, "count_include_pad"):  # it would join the divisor
            return None
        ends.append(window.after + overhang)
    return [*(window.before for window in windows), *ends]

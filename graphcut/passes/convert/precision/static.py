"""Static quantisation: Q and DQ nodes around ops, which a runtime fuses into integer kernels."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from graphcut.ir import walk
from graphcut.ir.arrays import Array, tensor_of
from graphcut.ir.builder import Builder, opset_of
from graphcut.ir.index import Index
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.convert.precision.integers import Channels, activation_grid
from graphcut.passes.convert.precision.matrices import Matrix, WeightUse
from graphcut.passes.convert.precision.ranges import SampleRunner, measure_ranges
from graphcut.passes.convert.precision.wiring import ScopedValue, Wiring

_T = pb.TensorProto
#: The first opsets with Q and DQ, and with a scale for each channel.
_QDQ_OPSET, PER_AXIS_OPSET = 10, 13
#: Ops without weights that stay in integers between quantised ones. The second kind only selects
#: elements, so its result keeps the scale of its input.
_COMPUTING = ("Add", "Concat", "AveragePool", "GlobalAveragePool")
_SELECTING = ("MaxPool",)
#: A runtime drops these before a Q whose range does the same.
_FOLDED = ("Relu", "Clip")


class Static:
    def __init__(self, wiring: Wiring, matrices: Sequence[Matrix], run: SampleRunner) -> None:
        """Calibrate every value that may be quantised."""
        self._wiring, self._opset = wiring, opset_of(wiring.model.proto)
        weighted = {id(u.node) for m in matrices for u in m.uses if u.role != "other"}
        wanted = set()
        for graph, node in wiring.nodes():
            if id(node) in weighted or walk.is_op(node, *_COMPUTING, *_SELECTING):
                wanted.update([*wiring.reads(graph, node), self._result(graph, node)])
        wanted = {value for value in wanted if wiring.is_float32(value)} - wiring.weights.keys()
        ranges = measure_ranges(wiring, wanted, run)
        self._grids = {v: activation_grid(*r) for v, r in ranges.items() if math.isfinite(r.peak)}
        for graph, node in wiring.nodes():
            if walk.is_op(node, *_SELECTING):
                source, result = wiring.value(graph, node.input[0]), self._result(graph, node)
                if source in self._grids and result.name == node.output[0]:
                    self._grids[result] = self._grids[source]

    def _result(self, graph: Index, node: pb.NodeProto) -> ScopedValue:
        """Return a node's result, after any activation that is folded into its Q."""
        result = ScopedValue(id(graph), node.output[0])
        reads = self._wiring.readers[result]
        if len(reads) == 1 and result not in self._wiring.returned:
            after, reader, position = reads[0]
            if after is graph and walk.is_op(reader, *_FOLDED) and not position:
                return ScopedValue(id(graph), reader.output[0])
        return result

    def takes(self, use: WeightUse) -> bool:
        """Say whether a reader of a weight can have its input quantised."""
        has_kernel = use.role in ("product", "convolution") and self._opset >= _QDQ_OPSET
        return has_kernel and self._wiring.value(use.graph, use.node.input[0]) in self._grids

    def read_weight(
        self, edit: Rewriter, use: WeightUse, matrix: Matrix, data: str, channels: Channels
    ) -> None:
        """Make a node read its weight, and its bias, through a DQ."""
        new, node, scales = edit.before(use.node), use.node, channels.scales.ravel()
        axis = 1 - matrix.axis if use.transposed else matrix.axis
        data = new.add("Transpose", data, perm=[1, 0]) if use.transposed else data
        changed = edit.change(node)
        changed.input[1] = _dequantised(edit, new, data, scales, _T.INT8, axis)
        value = self._wiring.value(use.graph, node.input[2]) if walk.has_input(node, 2) else None
        if not value or not (bias := self._wiring.weights.get(value)):
            return
        steps = scales * np.float32(self._grids[self._wiring.value(use.graph, node.input[0])][0])
        if len(bias.tensor.dims) != 1 or len(steps) not in (1, bias.size):
            return
        with np.errstate(all="ignore"):
            whole = np.rint(bias.array() / steps)
        if np.abs(whole).max() < 2**30:  # the kernel adds its sums to it
            stored = _stored(edit, new, whole.astype(np.int32), f"{bias.name}_quantized")
            changed.input[2] = _dequantised(edit, new, stored, steps, _T.INT32, 0)
            if len(self._wiring.readers[value]) == 1:
                bias.remove(edit)

    def quantise_activations(self, edit: Rewriter, converted: Mapping[int, object]) -> None:
        """Quantise what the nodes `converted` read, and what must be to stay in integers."""
        wiring = self._wiring
        # The values that are read quantised by some node, and those that all their readers get so.
        quantised, everywhere = set[ScopedValue](), set[ScopedValue]()
        for graph, node in wiring.nodes():
            if id(node) in converted:
                quantised.add(wiring.value(graph, node.input[0]))
        taking: dict[int, list[ScopedValue]] = {}
        for graph, node in wiring.nodes():
            reads = wiring.reads(graph, node)
            joins = walk.is_op(node, *_COMPUTING, *_SELECTING) and quantised.issuperset(reads)
            if joins or id(node) in converted:
                taking[id(node)] = reads if joins else reads[:1]
                result = self._result(graph, node)
                # Only a product has a kernel that returns floats.
                needs_q = not walk.is_op(node, "MatMul", "Gemm")
                if needs_q and result in self._grids and result not in wiring.returned:
                    quantised.add(result)
                    everywhere.add(result)

        rounded: dict[tuple[int, ScopedValue], str] = {}
        for graph, node in wiring.nodes():
            for at, value in enumerate(wiring.reads(graph, node)):
                is_shared = value in everywhere and value.graph == id(graph)
                if not (is_shared or value in taking.get(id(node), ())):
                    continue
                if (key := (id(graph), value)) not in rounded:
                    rounded[key] = self._rounded(edit.before(node), value)
                edit.change(node).input[at] = rounded[key]

    def _rounded(self, new: Builder, value: ScopedValue) -> str:
        scale, zero = self._grids[value]
        grid = new.constant(scale, _T.FLOAT), new.constant(zero, _T.UINT8)
        return new.add("DequantizeLinear", new.add("QuantizeLinear", value.name, *grid), *grid)


def _stored(edit: Rewriter, new: Builder, array: Array, name: str) -> str:
    tensor = tensor_of(array, edit.fresh(name))
    edit.add_weight(tensor, new.target)
    return tensor.name


def _dequantised(
    edit: Rewriter, new: Builder, data: str, scales: Array, element: int, axis: int
) -> str:
    scales = scales if len(scales) > 1 else scales.reshape(())
    zeros = np.zeros(scales.shape, np.int8 if element == _T.INT8 else np.int32)
    grid = (
        _stored(edit, new, a, f"{data}_{n}") for a, n in ((scales, "scale"), (zeros, "zero_point"))
    )
    return new.add("DequantizeLinear", data, *grid, axis=axis if scales.ndim else None)

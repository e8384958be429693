"""Dividing a product with a large weight by its columns, so that each piece is packed or widened alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphcut.ir import walk
from graphcut.ir.arrays import tensor_of, to_array
from graphcut.ir.builder import Builder, opset_of, set_attributes
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.stored import BITS, Stored, stored, tensor_bytes
from graphcut.passes.memory.weights.constants import Scope, scopes, without_unread
from graphcut.passes.memory.weights.share import bytes_of
from graphcut.storage.weight_file import WeightFile
from graphcut.storage.wire import LARGE

#: Pieces are a multiple of this many columns wide, which suits every kernel's blocks.
_COLUMNS = 64
#: The rows of a piece that are copied at once, and the most conversions before a product.
_ROWS, _MOST_CONVERSIONS = 4096, 4
#: The first opset in which `Concat` counts its axis from the end.
_NEGATIVE_AXIS = 11


@dataclass(frozen=True)
class Product:
    """A node whose result's columns each follow from one column of a weight."""

    #: The nodes that convert the weight and then the product, each with the axis of the columns in
    #: those of its inputs that have one.
    steps: Sequence[tuple[pb.NodeProto, Mapping[str, int]]]
    weight: pb.TensorProto
    columns: int

    @property
    def node(self) -> pb.NodeProto:
        return self.steps[-1][0]

    @property
    def looks_up(self) -> bool:
        """Whether it only takes rows of the weight as it is, which a session never copies."""
        return len(self.steps) == 1 and self.node.op_type == "Gather"

    @property
    def bytes(self) -> int:
        """What a session holds of the weight at once: packed, or widened to float32."""
        is_half = self.weight.data_type == self.weight.FLOAT16 and not self.looks_up
        widens = is_half or len(self.steps) > 1
        return max(tensor_bytes(self.weight), 4 * math.prod(self.weight.dims) * widens)


def product_at(node: pb.NodeProto, scope: Scope, opset: int) -> Product | None:
    """Return how a node can be divided, if it can."""
    quantised = node.domain == "com.microsoft" and node.op_type == "MatMulNBits"
    looks_up = walk.is_op(node, "Gather") and not walk.attribute(node, "axis")
    if not (quantised or looks_up or walk.is_op(node, "MatMul", "Gemm", "MatMulInteger")):
        return None
    first = None if looks_up else scope.writers.get(node.input[0])
    if opset < _NEGATIVE_AXIS or (first and first.op_type == "DequantizeLinear"):
        return None  # the second is fused with its quantisation
    name = node.input[0 if looks_up else 1]
    axis = 0 if quantised or walk.attribute(node, "transB") else 1
    path = [(node, name, axis)]
    while name not in scope.weights and len(path) <= _MOST_CONVERSIONS:
        writer = scope.writers.get(name)
        if not (writer and walk.is_op(writer, "Cast", "Transpose", "DequantizeLinear")):
            return None
        flips = writer.op_type == "Transpose" and walk.attribute(writer, "perm") != [0, 1]
        name, axis = writer.input[0], 1 - axis if flips else axis
        path.append((writer, name, axis))
    weight = scope.weights.get(name)
    if weight is None or not stored(weight) or len(weight.dims) != 2 + quantised:
        return None
    columns, steps = weight.dims[axis], []
    for step, source, along in reversed(path):
        if (others := _other_operands(step, along, columns, scope)) is None:
            return None
        steps.append((step, {source: along, **others}))
    tensors = ((scope.weights.get(n), at) for _, axes in steps for n, at in axes.items())
    if any(t and math.prod(t.dims[at:]) * BITS.get(t.data_type, 1) % 8 for t, at in tensors):
        return None
    return Product(steps, weight, columns) if columns > _COLUMNS else None


def _other_operands(
    node: pb.NodeProto, axis: int, columns: int, scope: Scope
) -> dict[str, int] | None:
    """Return the scales, zero points and biases that have columns too, with the axis of those."""
    positions = {
        "Gemm": [2],
        "MatMulInteger": [3],
        "MatMulNBits": [2, 3, 5],
        "DequantizeLinear": [1, 2],
    }.get(node.op_type, [])
    found = {}
    for name in (node.input[at] for at in positions if walk.has_input(node, at)):
        if (tensor := scope.weights.get(name)) is None:
            return None
        if math.prod(tensor.dims) == 1:
            continue
        if node.op_type == "DequantizeLinear":
            along = walk.attribute(node, "axis", 1) % 2 == axis
            if walk.attribute(node, "block_size") and along:
                return None
            if walk.attribute(node, "block_size") or along:
                found[name] = 0 if along else axis
        elif node.op_type == "MatMulNBits":
            found[name] = 0
        elif tensor.dims[-1] == columns:
            found[name] = len(tensor.dims) - 1
    return found


class Divider:
    """Keeps the pieces that it has written, for the next plan."""

    def __init__(self, file: WeightFile) -> None:
        self._file = file
        self._pieces: dict[object, pb.TensorProto] = {}
        #: The weight that each piece is from.
        self.wholes: dict[Stored, Stored] = {}

    def divided(self, model: Model, piece: float, wanted: Callable[[Product], bool]) -> Model:
        """Divide the products that are `wanted` and hold more than `piece` bytes of a weight."""
        edit, replaced, opset = Rewriter(model), set[str](), opset_of(model.proto)
        for scope in scopes(model):
            for node in scope.index.nodes:
                product = product_at(node, scope, opset)
                if product and product.bytes > piece and wanted(product):
                    self._divide(edit, product, scope, piece)
                    replaced.update(name for _, axes in product.steps for name in axes)
        return without_unread(edit.finish(), replaced)

    def _divide(self, edit: Rewriter, product: Product, scope: Scope, piece: float) -> None:
        new, columns = edit.replace(product.node), product.columns
        width = max(int(columns * piece / product.bytes) // _COLUMNS, 1) * _COLUMNS
        results = []
        for start in range(0, columns, width):
            part, names = range(start, min(start + width, columns)), dict[str, str]()
            for node, axes in product.steps:
                for name in (name for name in axes if name in scope.weights):
                    tensor = walk.copied(
                        self._piece(scope.weights[name], axes[name], part, columns)
                    )
                    tensor.name = names[name] = edit.fresh(f"{name}_from_{start}")
                    edit.add_weight(tensor)
                names[node.output[0]] = _copy(new, node, names, len(part))
            results.append(names[product.node.output[0]])
        new.add("Concat", *results, output=product.node.output[0], axis=-1)

    def _piece(
        self, tensor: pb.TensorProto, axis: int, part: range, columns: int
    ) -> pb.TensorProto:
        """Return some columns of a weight. Where they lie together, they stay in their file."""
        where, dims = stored(tensor), list(tensor.dims)
        key = where or tensor.SerializeToString(), *dims, axis, part
        if key in self._pieces:
            return self._pieces[key]
        rows, row = math.prod(dims[:axis]), tensor_bytes(tensor) // math.prod(dims[:axis])
        start, end = row * part.start // columns, row * part.stop // columns
        dims[axis] = dims[axis] * len(part) // columns
        raw = b"" if where else tensor.raw_data or tensor_of(to_array(tensor)).raw_data
        whole = bytes_of(where) if where else np.frombuffer(raw, np.uint8)
        kept = whole[: rows * row].reshape(rows, row)[:, start:end]
        if not where or kept.size < LARGE:
            piece = pb.TensorProto(data_type=tensor.data_type, dims=dims, raw_data=kept.tobytes())
        elif rows == 1:
            inside = replace(where, offset=where.offset + start, length=end - start)
            piece = pb.TensorProto(data_type=tensor.data_type, dims=dims, raw_data=inside.handle())
            piece.data_location = tensor.data_location
        else:
            blocks = (kept[at : at + _ROWS].tobytes() for at in range(0, rows, _ROWS))
            piece = self._file.store_blocks(blocks, tensor.data_type, dims, "", like=tensor)
        if where and (place := stored(piece)):
            self.wholes[place] = where
        self._pieces[key] = piece
        return piece


def _copy(new: Builder, node: pb.NodeProto, names: Mapping[str, str], columns: int) -> str:
    inputs = [names.get(name, name) for name in node.input]
    attributes = {attribute.name: attribute for attribute in node.attribute}
    copy = new.node(node.op_type, inputs, [None], node.domain, **attributes)
    if node.op_type == "MatMulNBits":
        set_attributes(copy, N=columns)
    return copy.output[0]

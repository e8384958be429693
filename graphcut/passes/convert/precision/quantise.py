"""Quantised weights, and the ops that read them. A layer is one weight with all its readers."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from graphcut.errors import some
from graphcut.ir import walk
from graphcut.ir.arrays import tensor_of
from graphcut.ir.builder import Builder, opset_of
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.convert.precision import integers
from graphcut.passes.convert.precision.halves import add_part, fits_float16, halved, store_halved
from graphcut.passes.convert.precision.integers import BLOCK, BlockQuantiser, Blocks, Channels
from graphcut.passes.convert.precision.matrices import Matrix, WeightUse, matrices
from graphcut.passes.convert.precision.static import PER_AXIS_OPSET, Static
from graphcut.passes.convert.precision.wiring import Convertible, ScopedValue, Wiring
from graphcut.storage.weight_file import WeightFile
from graphcut.units import count

_T = pb.TensorProto
#: How a layer is stored and computed. `int8 blocks` is `int4` with twice the bits.
LayerForm = Literal["int4", "int8 blocks", "int8", "qdq", "float16 storage", "float32"]
#: The bits of an element in each, with its share of the scales.
_BITS: dict[LayerForm, float] = {
    "int4": 4 + 36 / BLOCK,
    "int8 blocks": 8 + 40 / BLOCK,
    "int8": 8,
    "qdq": 8,
    "float16 storage": 16,
    "float32": 32,
}
#: The first opset with DynamicQuantizeLinear.
DYNAMIC_OPSET = 11


@dataclass
class Quantiser:
    """Converts each weight once, for all the mixes that a search builds."""

    wiring: Wiring
    #: The values that must not change.
    exact: set[ScopedValue]
    file: WeightFile
    quantise_blocks: BlockQuantiser
    _channels: dict[tuple[Matrix, int | None, bool], Channels] = field(default_factory=dict)
    _blocks: dict[tuple[Matrix, int], Blocks] = field(default_factory=dict)
    _halves: dict[Matrix, pb.TensorProto | None] = field(default_factory=dict)

    @cached_property
    def matrices(self) -> list[Matrix]:
        return [matrix for matrix in matrices(self.wiring) if matrix.weight.value not in self.exact]

    def channels(self, matrix: Matrix, axis: int | None, summed: bool) -> Channels:
        if (key := (matrix, axis, summed)) not in self._channels:
            self._channels[key] = integers.by_channel(matrix.weight, axis, summed, self.file)
        return self._channels[key]

    def blocks(self, matrix: Matrix, bits: int) -> Blocks:
        if (key := (matrix, bits)) not in self._blocks:
            self._blocks[key] = integers.by_block(
                matrix.weight, matrix.axis, bits, self.quantise_blocks, self.file
            )
        return self._blocks[key]

    def half(self, matrix: Matrix) -> pb.TensorProto | None:
        if matrix not in self._halves:
            weight = matrix.weight
            fits = weight.tensor.data_type == _T.FLOAT and fits_float16(weight)
            self._halves[matrix] = halved(weight, self.file) if fits else None
        return self._halves[matrix]


class Quantised:
    def __init__(
        self, quantiser: Quantiser, narrow: LayerForm, wide: LayerForm, static: Static | None = None
    ) -> None:
        self._quantiser, self.narrow, self.wide, self._static = quantiser, narrow, wide, static
        self.layers = [
            Convertible(matrix.uses[0].node, _bytes(matrix, wide) - _bytes(matrix, narrow))
            for matrix in quantiser.matrices
        ]

    def caveat(self) -> str:
        """Name the layers that have no op of the narrow form, and are only stored in 8 bits."""
        others = [matrix for matrix in self._quantiser.matrices if not self._has_op(matrix)]
        ops = some(dict.fromkeys(matrix.uses[0].node.op_type for matrix in others), 3)
        hint = self.narrow != "qdq" and any(matrix.has("convolution") for matrix in others)
        return (
            f"{len(others):,} of {count(len(self.layers), 'layer')} ({ops}) have no {self.narrow} op: "
            "their weights are stored in 8 bits, and they compute in floats"
            + "\n--precision qdq runs convolutions in integers"
            * hint
        ) * bool(others)

    def _has_op(self, matrix: Matrix) -> bool:
        if self.narrow == "int4":
            return _has_blocks(matrix)
        if self._static:
            return matrix.has("lookup") or any(map(self._static.takes, matrix.uses))
        return matrix.has("lookup", "product")

    def build(self, converted: Collection[int]) -> Model:
        writer, chosen = _Writer(self._quantiser, self._static), set(converted)
        for number, matrix in enumerate(self._quantiser.matrices):
            writer.write(matrix, self.narrow if number in chosen else self.wide)
        return writer.finish()


def _has_blocks(matrix: Matrix) -> bool:
    """Whether every reader has an op that takes blocks. A lookup takes only whole ones."""
    if matrix.has("convolution", "other"):
        return False
    length = matrix.weight.tensor.dims[1 - matrix.axis]
    return length >= BLOCK and not (matrix.has("lookup") and length % (2 * BLOCK))


def _bytes(matrix: Matrix, form: LayerForm) -> int:
    bits = 8 if form in ("int4", "int8 blocks") and not _has_blocks(matrix) else _BITS[form]
    return min(int(matrix.weight.size * bits / 8), matrix.weight.bytes)


class _Writer:
    """Builds one mix."""

    def __init__(self, quantiser: Quantiser, static: Static | None) -> None:
        self._quantiser, self._wiring, self._static = quantiser, quantiser.wiring, static
        self._edit = Rewriter(self._wiring.model)
        self._opset = opset_of(self._wiring.model.proto)
        #: The products whose input is quantised as they run, and those in QDQ form, by node.
        self._dynamic: dict[int, tuple[WeightUse, Matrix, str, str]] = {}
        self._in_qdq: dict[int, tuple[WeightUse, Channels]] = {}

    def write(self, matrix: Matrix, form: LayerForm) -> None:
        if form == "float16 storage" and (half := self._quantiser.half(matrix)):
            store_halved(self._edit, matrix.weight, half)
        elif form in ("int4", "int8 blocks") and _has_blocks(matrix):
            self._write_blocks(matrix, 4 if form == "int4" else 8)
        elif _BITS[form] < 16:
            self._write_channels(matrix, form)

    def finish(self) -> Model:
        self._multiply_dynamically()
        if self._static:
            self._static.quantise_activations(self._edit, self._in_qdq)
        return self._edit.finish()

    def _retire(self, matrix: Matrix, widened: Collection[WeightUse]) -> None:
        """Remove a weight, and the views of it that no use in `widened` reads."""
        matrix.weight.remove(self._edit)
        needed = {id(view) for use in widened for view in use.views}
        views = (view for use in matrix.uses for view in use.views)
        self._edit.remove(view for view in views if id(view) not in needed)

    def _write_blocks(self, matrix: Matrix, bits: int) -> None:
        edit, weight, blocks = self._edit, matrix.weight, self._quantiser.blocks(matrix, bits)
        channels, length = (weight.tensor.dims[at] for at in (matrix.axis, 1 - matrix.axis))
        data, scales, zeros = (
            add_part(edit, weight, tensor, suffix)
            for tensor, suffix in zip(blocks, ("quantized", "scales", "zero_points"), strict=True)
        )
        self._retire(matrix, ())
        common = {"bits": bits, "block_size": BLOCK}
        for use in matrix.uses:
            new, node = edit.replace(use.node), use.node
            if use.role == "lookup":
                table = new.add("Reshape", data, new.constant([channels, -1]))
                inputs = table, node.input[1], scales, zeros
                new.node("GatherBlockQuantized", inputs, node.output, "com.microsoft", **common)
            else:
                inputs = _left_operand(new, node), data, scales, zeros
                sizes = {"K": length, "N": channels}
                product = new.node(
                    "MatMulNBits", inputs, [None], "com.microsoft", **common, **sizes
                )
                _end_product(new, node, product.output[0], weight.tensor.data_type)

    def _write_channels(self, matrix: Matrix, form: LayerForm) -> None:
        edit, weight, static = self._edit, matrix.weight, self._static
        dynamic = [
            use
            for use in matrix.uses
            if use.role == "product" and form == "int8" and self._opset >= DYNAMIC_OPSET
        ]
        in_qdq = [use for use in matrix.uses if static and form == "qdq" and static.takes(use)]
        axis = None if in_qdq and self._opset < PER_AXIS_OPSET else matrix.axis
        channels = self._quantiser.channels(matrix, axis, summed=bool(dynamic or in_qdq))
        lookups = [use for use in matrix.uses if use.role == "lookup" and axis is not None]
        taken = set(map(id, (*dynamic, *in_qdq, *lookups)))
        widened = [use for use in matrix.uses if id(use) not in taken]
        self._retire(matrix, widened)

        data = add_part(edit, weight, channels.data, "quantized")
        flat = self._quantiser.file.store(channels.scales.ravel(), "", weight.tensor)
        scales = add_part(edit, weight, flat, "scales") if dynamic or lookups else ""
        element = weight.tensor.data_type
        self._dynamic |= {id(use.node): (use, matrix, data, scales) for use in dynamic}
        for use in in_qdq:
            assert static
            static.read_weight(edit, use, matrix, data, channels)
            self._in_qdq[id(use.node)] = use, channels
        for use in lookups:
            new, indices = edit.replace(use.node), use.node.input[1]
            rows = new.add("Gather", _as_read(new, data, use.transposed), indices)
            factors = new.with_axes("Unsqueeze", scales, [1])
            _scale(new, rows, new.add("Gather", factors, indices), element, use.node.output[0])
        if widened:  # onnxruntime folds this as it loads, so the readers run as fast as before
            factors = add_part(edit, weight, tensor_of(channels.scales), "factors")
            _scale(
                edit.prepend(f"{weight.name}_", weight.graph), data, factors, element, weight.name
            )

    def _multiply_dynamically(self) -> None:
        """Write the products in the form that onnxruntime fuses. One input is quantised once."""
        quantised: dict[tuple[int, ScopedValue, bool], list[str]] = {}
        for graph, node in self._wiring.all_nodes() if self._dynamic else ():
            if id(node) not in self._dynamic:
                continue
            _, matrix, data, scales = self._dynamic[id(node)]
            new, element = self._edit.replace(node), matrix.weight.tensor.data_type
            source = self._wiring.value(graph, node.input[0])
            if (key := (id(graph), source, bool(walk.attribute(node, "transA")))) not in quantised:
                left = _left_operand(new, node)
                left = left if element == _T.FLOAT else new.add("Cast", left, to=_T.FLOAT)
                quantised[key] = list(new.node("DynamicQuantizeLinear", [left], [None] * 3).output)
            left, scale, zero = quantised[key]
            right = _as_read(new, data, matrix.axis == 0)
            sums = new.add("MatMulInteger", left, right, zero, new.constant(0, _T.INT8))
            product = _scale(new, sums, new.add("Mul", scale, scales), element)
            _end_product(new, node, product, element)


def _as_read(new: Builder, data: str, transposed: bool) -> str:
    return new.add("Transpose", data, perm=[1, 0]) if transposed else data


def _scale(new: Builder, whole: str, factors: str, element: int, output: str = "") -> str:
    """Return integers times float32 factors, as `element`."""
    floats = new.add("Cast", whole, to=_T.FLOAT)
    if element == _T.FLOAT:
        return new.add("Mul", floats, factors, output=output)
    return new.add("Cast", new.add("Mul", floats, factors), output=output, to=element)


def _left_operand(new: Builder, node: pb.NodeProto) -> str:
    return _as_read(new, node.input[0], bool(walk.attribute(node, "transA")))


def _end_product(new: Builder, node: pb.NodeProto, product: str, element: int) -> None:
    """Add a Gemm's factors and bias to `product`, and give the result the node's name for it."""
    alpha, beta = (walk.attribute(node, name, 1.0) for name in ("alpha", "beta"))
    if alpha != 1:
        product = new.add("Mul", product, new.constant(alpha, element))
    if walk.has_input(node, 2) and beta:
        bias = node.input[2]
        new.add(
            "Add", product, bias if beta == 1 else new.add("Mul", bias, new.constant(beta, element))
        )
    new.nodes[-1].output[0] = node.output[0]

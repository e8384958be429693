"""What an entry of the op table can say."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from graphcut.ir.ops.operands import NO_OPERANDS, Operands
from graphcut.ir.ops.tiling import TileRule
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts

#: The multiply-adds for one element of a node's first output, from the shapes of its inputs.
CostRule = Callable[[pb.NodeProto, Sequence[tuple[int, ...]]], int]
#: The facts of a node's first outputs, from those of its inputs. Element types may be left at 0.
ShapeRule = Callable[[pb.NodeProto, Sequence[ValueFacts]], Sequence[ValueFacts]]


@dataclass(frozen=True)
class Op:
    """The traits of an op. The defaults claim nothing."""

    #: In onnxruntime its output is a view of its first input, and takes no buffer.
    view: bool = False
    #: The input whose buffer onnxruntime overwrites, if this is its last reader.
    in_place: int | None = None
    #: It draws random numbers.
    random: bool = False
    #: A dropout draws only in training mode, which is the input at this position.
    training_flag: int | None = None
    #: It reads its input's shape, and none of its elements.
    reads_shape: bool = False
    #: It is a weight in the form of a node.
    constant: bool = False
    #: It converts to or from a quantised type. onnxruntime never folds a dequantisation.
    quantisation: Literal["quantise", "dequantise"] | None = None
    #: It makes or computes on quantised values. With `static`, a scale and a zero point follow
    #: each quantised input, as in QLinearConv.
    quantised: Literal["static", "dynamic", "weights"] | None = None
    #: It reads only the elements that it returns, however large its input.
    lookup: bool = False
    #: The rule for an op that is bound by arithmetic; others cost what they read and write.
    cost: CostRule | None = None
    #: It takes about one pass over its operands, so it is cheap to recompute.
    cheap: bool = False
    #: The inputs whose elements it only moves. Inference follows symbolic sizes through those.
    moves: slice | None = None
    #: Inference evaluates it on small constants, as models use it in shape arithmetic.
    evaluates: bool = False
    #: The rule for its outputs' shapes, from `shapes/`. With none, onnx's inference is used.
    shape: ShapeRule | None = None
    #: The rule for computing it in slices, from `tiles/`. With none, it is always computed whole.
    tile: TileRule | None = None
    #: The rule for the elements that its CPU kernel holds besides its operands.
    scratch: CostRule | None = None
    #: What it does with the values of its operands, for choosing inputs.
    operands: Operands = NO_OPERANDS


OPAQUE = Op()

"""The weights that can be quantised, and how each reader uses them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from graphcut.ir import walk
from graphcut.ir.index import Index
from graphcut.ir.proto import pb
from graphcut.passes.convert.precision.halves import LARGE
from graphcut.passes.convert.precision.wiring import DenseWeight, Read, ScopedValue, Wiring

_T = pb.TensorProto
#: A weight that no product, convolution or lookup reads is quantised from this size on.
_LARGE_OTHER = 4096
ReadRole = Literal["product", "lookup", "convolution", "other"]


@dataclass(frozen=True)
class WeightUse:
    graph: Index
    node: pb.NodeProto
    role: ReadRole
    #: The weight's axis that has this reader's channels.
    axis: int
    #: The Identity and Transpose nodes on the way, and whether they transpose it.
    views: tuple[pb.NodeProto, ...]
    transposed: bool


@dataclass(frozen=True, eq=False)
class Matrix:
    weight: DenseWeight
    #: The first decides the axis. A reader with other channels has the role `other`.
    uses: list[WeightUse]

    @property
    def axis(self) -> int:
        return self.uses[0].axis

    def has(self, *roles: ReadRole) -> bool:
        return any(use.role in roles for use in self.uses)


def matrices(wiring: Wiring) -> Iterator[Matrix]:
    for weight in wiring.weights.values():
        tensor = weight.tensor
        if tensor.data_type not in (_T.FLOAT, _T.FLOAT16) or sum(n > 1 for n in tensor.dims) < 2:
            continue
        uses = sorted(_uses(wiring, weight), key=lambda use: use.role == "other")
        if not uses or weight.size < (_LARGE_OTHER if uses[0].role == "other" else LARGE // 4):
            continue
        if all(np.isfinite(block).all() for block in weight.blocks()):
            axis = uses[0].axis
            yield Matrix(weight, [u if u.axis == axis else replace(u, role="other") for u in uses])


def _uses(wiring: Wiring, weight: DenseWeight) -> Iterator[WeightUse]:
    dims = weight.tensor.dims
    queue: list[tuple[ScopedValue, tuple[pb.NodeProto, ...], bool]] = [(weight.value, (), False)]
    for value, views, transposed in queue:
        for read in wiring.readers[value]:
            node, result = read.node, ScopedValue(id(read.graph), walk.first_output(read.node))
            turns = walk.is_op(node, "Transpose") and walk.attribute(node, "perm") != [0, 1]
            is_view = walk.is_op(node, "Identity") or (turns and len(dims) == 2)
            if is_view and result not in wiring.returned and wiring.readers[result]:
                queue.append((result, (*views, node), transposed != turns))
            else:
                role, axis = _role(read, dims)
                yield WeightUse(
                    read.graph, node, role, 1 - axis if transposed else axis, views, transposed
                )


def _role(read: Read, dims: Sequence[int]) -> tuple[ReadRole, int]:
    node, is_matrix = read.node, len(dims) == 2
    if is_matrix and read.position == 1 and walk.is_op(node, "MatMul", "Gemm"):
        return "product", 0 if walk.attribute(node, "transB") else 1
    looks_up_rows = walk.is_op(node, "Gather") and walk.attribute(node, "axis", 0) in (0, -2)
    if is_matrix and read.position == 0 and looks_up_rows:
        return "lookup", 0
    if read.position == 1 and walk.is_op(node, "Conv", "ConvTranspose"):
        return "convolution", int(node.op_type == "ConvTranspose")
    # Rows are the last axis but one: a recurrent op's gates, or the positions of a table.
    return "other", [at for at, size in enumerate(dims) if size > 1][-2]

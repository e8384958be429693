"""Multiply-adds for each element of the output, for the ops that are bound by arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphcut.ir import walk
from graphcut.ir.proto import pb

Shapes = Sequence[tuple[int, ...]]


def convolution(_: pb.NodeProto, shapes: Shapes) -> int:
    return math.prod(max(shapes[1:], key=len, default=())[1:])


def matrix_product(node: pb.NodeProto, shapes: Shapes) -> int:
    if not shapes or not shapes[0]:
        return 0
    return shapes[0][-2 if walk.attribute(node, "transA") and len(shapes[0]) > 1 else -1]


def attention(_: pb.NodeProto, shapes: Shapes) -> int:
    """Scores and weighted sum each take one multiply-add for each position."""
    return 2 * shapes[0][-2] if shapes and len(shapes[0]) > 1 else 0


def column_buffer(node: pb.NodeProto, shapes: Shapes) -> int:
    """A transposed convolution spreads one image's products before it adds them up (col2im)."""
    return math.prod(shapes[1][1:]) * math.prod(shapes[0][2:]) if len(shapes) > 1 else 0


def scores(node: pb.NodeProto, shapes: Shapes) -> int:
    """A fused attention holds a score for each head, query and key."""
    if len(shapes) < 2 or len(query := shapes[0]) not in (3, 4):
        return 0
    keys = shapes[1][-2] if len(shapes[1]) > 2 else query[-2]
    heads = walk.attribute(node, "num_heads") or walk.attribute(node, "q_num_heads", 1)
    return math.prod(query[:-1]) * keys * (1 if len(query) == 4 else int(heads))


def recurrence(node: pb.NodeProto, shapes: Shapes) -> int:
    """Each gate multiplies the input, and the state of the step before."""
    count = {"RNN": 1, "GRU": 3, "LSTM": 4}[node.op_type]
    return count * sum(weights[-1] for weights in shapes[1:3] if weights)


def gates(_: pb.NodeProto, shapes: Shapes) -> int:
    """A recurrent op multiplies the inputs of all steps by its weights before the first step."""
    return math.prod(shapes[0][:2]) * math.prod(shapes[1][1:2]) if len(shapes) > 1 else 0


def kernel_matrix(node: pb.NodeProto, shapes: Shapes) -> int:
    """A support vector machine holds a product for each sample and support vector."""
    vectors = walk.attribute(node, "n_supports") or sum(
        walk.attribute(node, "vectors_per_class", ())
    )
    return math.prod(shapes[0][:-1]) * int(vectors) if shapes else 0

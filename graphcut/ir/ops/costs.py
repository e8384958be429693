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

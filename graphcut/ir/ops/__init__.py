"""All that graphcut knows of each op. `table.py` has the entries, and the other files their rules."""

from __future__ import annotations

from graphcut.ir.ops.op import OPAQUE, Op
from graphcut.ir.ops.table import TABLE
from graphcut.ir.proto import pb
from graphcut.ir.walk import has_input

__all__ = ["Op", "is_random", "op_of"]


def op_of(node: pb.NodeProto) -> Op:
    """Return the entry for a node's op. An op with none is opaque: nothing is assumed of it."""
    return TABLE.get((node.domain, node.op_type), OPAQUE)


def is_random(node: pb.NodeProto) -> bool:
    op = op_of(node)
    flag = op.training_flag
    return op.random or (flag is not None and has_input(node, flag))

"""How long each node takes, by a count of its operations."""

from __future__ import annotations

import math
from collections.abc import Mapping

from graphcut.ir.index import Index
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.values import UNKNOWN, ValueFacts

#: On a CPU, about this many multiply-adds take as long as reading or writing one element.
_MULTIPLY_ADDS_PER_ELEMENT = 24


def operation_count(node: pb.NodeProto, facts: Mapping[str, ValueFacts]) -> float:
    """Return a node's time, in units of reading or writing one element."""
    op = op_of(node)
    if op.view or op.reads_shape or op.constant or not any(node.output[:1]):
        return 0.0
    result, *operands = (
        facts.get(name, UNKNOWN).shape or () for name in (node.output[0], *node.input) if name
    )
    written = math.prod(result)
    read = written if op.lookup else sum(map(math.prod, operands))
    depth = op.cost(node, operands) if op.cost else 0
    return read + written + written * depth / _MULTIPLY_ADDS_PER_ELEMENT


def operation_counts(index: Index, facts: Mapping[str, ValueFacts]) -> list[float]:
    return [operation_count(node, facts) for node in index.nodes]

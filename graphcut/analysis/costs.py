"""How long each node takes, by a count of its operations."""

from __future__ import annotations

import math
from collections.abc import Mapping

from graphcut.analysis.footprint import ALIAS
from graphcut.ir.index import Index
from graphcut.ir.values import ValueFacts

#: About this many multiply-adds take as long as reading or writing one element.
_DENSE = 24


def operation_counts(index: Index, facts: Mapping[str, ValueFacts]) -> list[float]:
    def shape(name: str) -> tuple[int, ...]:
        return facts.get(name, ValueFacts()).shape or ()

    counts = []
    for node in index.nodes:
        op = node.op_type
        if op in ALIAS or op in ("Shape", "Size", "Constant") or not node.output:
            counts.append(0.0)
            continue
        written, depth = math.prod(shape(node.output[0])), 0
        operands = [shape(name) for name in node.input if name]
        if "Conv" in op and len(operands) > 1:
            depth = math.prod(max(operands[1:], key=len)[1:])
        elif ("MatMul" in op or op == "Gemm") and operands and operands[0]:
            transposed = any(a.name == "transA" and a.i for a in node.attribute)
            depth = operands[0][0 if transposed else -1]
        read = written if op.startswith("Gather") else sum(map(math.prod, operands))
        counts.append(read + written + written * depth / _DENSE)
    return counts

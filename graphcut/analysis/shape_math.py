"""The arithmetic that models do on their own shapes, which onnx's inference does not follow."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import helper
from onnx.reference import ReferenceEvaluator

from graphcut.ir import walk
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.values import Dim, ValueFacts, quotient, unexplained

#: The content of tensors of up to this many elements is followed.
SMALL = 128

_T = pb.TensorProto
_INTEGERS = (_T.INT64, _T.INT32)
FOLLOWED = (*_INTEGERS, _T.FLOAT, _T.DOUBLE, _T.FLOAT16, _T.BOOL)


def array(fact: ValueFacts) -> npt.NDArray[Any]:
    return np.array(fact.content, helper.tensor_dtype_to_np_dtype(fact.element)).reshape(fact.shape)


def broadcast(shapes: Sequence[Sequence[Dim]]) -> tuple[Dim, ...]:
    """Broadcast shapes. An unexplained dimension is taken to equal a named one that it meets."""
    dims: list[Dim] = []
    for axis in range(-max(map(len, shapes)), 0):
        met = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        best: Sequence[Dim] = (
            [dim for dim in met if isinstance(dim, int)]
            or [dim for dim in met if not unexplained(dim)]
            or list(met)
            or [1]
        )
        dims.append(best[0] if len(best) == 1 else None)
    return tuple(dims)


def better_dims(
    node: pb.NodeProto, given: Sequence[ValueFacts], inferred: ValueFacts
) -> tuple[Dim, ...] | None:
    """Return the first output's dimensions, where a partly known shape operand tells more."""
    op, shapes = node.op_type, [fact.dims for fact in given]
    contents = [fact.content for fact in given] + [None] * 5
    if op_of(node).broadcasts and None not in shapes and not node.attribute:
        return broadcast([shape for shape in shapes if shape is not None])
    if op == "Reshape" and (target := contents[1]) is not None:
        return _reshape(shapes[0], target, walk.attribute(node, "allowzero", 0))
    if op == "Expand" and shapes[0] is not None and contents[1] is not None:
        return broadcast([shapes[0], contents[1]])
    if op == "ConstantOfShape" and contents[0] is not None:
        return contents[0]
    if op == "Range" and contents[0] == (0,) and contents[2] == (1,) and contents[1]:
        return contents[1] if isinstance(contents[1][0], str) else inferred.dims
    if (source := shapes[0] if shapes else None) and inferred.dims is not None:
        rank = len(source)
        if op == "Slice" and len(given) > 3 and given[3].exact:
            touched = {axis % rank for axis in contents[3] or ()}
        elif op == "Pad" and (pads := contents[1]) and len(pads) == 2 * rank and len(given) < 4:
            touched = {axis for axis in range(rank) if (pads[axis], pads[axis + rank]) != (0, 0)}
        else:
            return inferred.dims
        return tuple(dim if i in touched else source[i] for i, dim in enumerate(inferred.dims))
    return inferred.dims


def _reshape(source: Sequence[Dim] | None, target: Sequence[Dim], zero: int) -> tuple[Dim, ...]:
    dims = list(target)
    for axis, dim in enumerate(dims):
        if dim == 0 and not zero:
            dims[axis] = source[axis] if source and axis < len(source) else None
    if -1 in dims:
        others = [dim for dim in dims if dim != -1]
        dims[dims.index(-1)] = None if source is None else quotient(source, others)
    return tuple(dims)


def contents(
    node: pb.NodeProto,
    given: Sequence[ValueFacts],
    results: Sequence[ValueFacts],
    opsets: Mapping[str, int],
) -> list[tuple[Any, ...]] | None:
    """Return the elements of the node's outputs, if they are few and follow from its inputs."""
    op = node.op_type
    if op in ("Shape", "Size") and (dims := given[0].dims) is not None:
        span = slice(walk.attribute(node, "start", 0), walk.attribute(node, "end"))
        return [dims[span] if op == "Shape" else (quotient(dims),)]
    present = [fact for name, fact in zip(node.input, given, strict=True) if name]
    if any(fact.content is None for fact in present) or any(
        fact.shape is None or math.prod(fact.shape) > SMALL or fact.element not in FOLLOWED
        for fact in results
    ):
        return None
    if op_of(node).moves:
        return _move(node, given, opsets)
    if op_of(node).evaluates and all(fact.exact for fact in present):
        outputs = _evaluate(node, [array(k) if k.exact else None for k in given], opsets)
        return [tuple(output.ravel().tolist()) for output in outputs]
    if op == "Cast" and results[0].element in _INTEGERS:
        return [given[0].content or ()]
    if op in ("Add", "Sub", "Mul", "Div", "Equal") and given[0].element in _INTEGERS:
        left, right = (np.array(k.content, object).reshape(k.shape) for k in given)
        return [tuple(_combine(op, a, b) for a, b in np.broadcast(left, right))]
    return None


def _combine(op: str, left: Any, right: Any) -> Any:
    numbers = isinstance(left, int) and isinstance(right, int)
    if op == "Equal":
        negative = any(isinstance(side, int) and side < 0 for side in (left, right))
        return left == right if numbers or negative or left == right else None
    if op in ("Add", "Sub"):
        if numbers:
            return left + right if op == "Add" else left - right
        return left if right == 0 else None
    return quotient([left, right]) if op == "Mul" else quotient([left], [right])


def _move(
    node: pb.NodeProto, given: Sequence[ValueFacts], opsets: Mapping[str, int]
) -> list[tuple[Any, ...]] | None:
    """Apply the op to the indices and gather, as the elements may be symbolic."""
    data = range(len(given))[op_of(node).moves or slice(0)]
    pool: list[Any] = []
    arrays: list[npt.NDArray[Any] | None] = []
    for position, fact in enumerate(given):
        if fact.content is None:
            arrays.append(None)
        elif position in data:
            arrays.append(np.arange(len(pool), len(pool) + len(fact.content)).reshape(fact.shape))
            pool += fact.content
        elif fact.exact:
            arrays.append(array(fact))
        else:
            return None
    outputs = _evaluate(node, arrays, opsets)
    return [tuple(pool[at] for at in output.ravel()) for output in outputs]


def _evaluate(
    node: pb.NodeProto, arrays: Sequence[npt.NDArray[Any] | None], opsets: Mapping[str, int]
) -> list[npt.NDArray[Any]]:
    names = [f"in{position}" if name else "" for position, name in enumerate(node.input)]
    feeds = {name: value for name, value in zip(names, arrays, strict=True) if name}
    graph = pb.GraphProto(  # a lone node would be taken to be of the newest opset
        node=[
            pb.NodeProto(
                op_type=node.op_type, input=names, output=node.output, attribute=node.attribute
            )
        ],
        output=[pb.ValueInfoProto(name=name) for name in node.output],
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            outputs = ReferenceEvaluator(graph, opsets={"": opsets[""]}).run(None, feeds)
        return [np.asarray(output) for output in outputs]
    except Exception:  # the evaluator raises anything on operands that make no sense
        return []

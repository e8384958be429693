"""The arithmetic that models do on their own shapes, which onnx's inference does not follow."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from graphcut.ir import dims, walk
from graphcut.ir.arrays import dtype_of
from graphcut.ir.ops import op_of
from graphcut.ir.ops.shapes.rule import elements
from graphcut.ir.proto import pb
from graphcut.ir.values import Dim, ValueFacts

#: The content of tensors of up to this many elements is followed.
SMALL = 128

_T = pb.TensorProto
_INTEGERS = (_T.INT64, _T.INT32)
FOLLOWED = (*_INTEGERS, _T.FLOAT, _T.DOUBLE, _T.FLOAT16, _T.BOOL)


def array(fact: ValueFacts) -> npt.NDArray[Any]:
    return np.array(fact.content, dtype_of(fact.element)).reshape(fact.shape)


def _compared(test: Callable[[float, float], bool | None]) -> Callable[[Dim, Dim], bool | None]:
    """Make a comparison of dims from a test of the bounds of their difference."""
    return lambda left, right: test(*dims.bounds(dims.subtract(left, right)))


def _remainder(dim: Dim, divisor: Dim) -> Dim:
    if not (isinstance(divisor, int) and divisor > 0 and dims.at_least(dim, 0)):
        return None
    return dims.subtract(dim, dims.multiply(divisor, dims.floor_divide(dim, divisor)))


def _choose(condition: Any, one: Any, other: Any) -> Any:
    if isinstance(condition, bool):
        return one if condition else other
    return one if one == other else None


_less = _compared(lambda low, high: True if high < 0 else False if low >= 0 else None)
_at_most = _compared(lambda low, high: True if high <= 0 else False if low > 0 else None)

#: Elementwise ops on integers that may be symbolic. None is a result that is not proved.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": dims.add,
    "Sub": dims.subtract,
    "Mul": dims.multiply,
    "Div": dims.divide,
    "Mod": _remainder,
    "Neg": lambda dim: dims.multiply(-1, dim),
    "Abs": lambda dim: dims.maximum(dim, dims.multiply(-1, dim)),
    "Min": lambda *items: functools.reduce(dims.minimum, items),
    "Max": lambda *items: functools.reduce(dims.maximum, items),
    "Equal": _compared(lambda low, high: None if low <= 0 <= high and low < high else low == 0),
    "Less": _less,
    "LessOrEqual": _at_most,
    "Greater": lambda left, right: _less(right, left),
    "GreaterOrEqual": lambda left, right: _at_most(right, left),
    "Where": _choose,
}


def contents(
    node: pb.NodeProto,
    given: Sequence[ValueFacts],
    results: Sequence[ValueFacts],
    opsets: Mapping[str, int],
) -> list[tuple[Any, ...]] | None:
    """Return the elements of the node's outputs, if they are few and follow from its inputs."""
    op = node.op_type
    if op in ("Shape", "Size") and (shape := given[0].dims) is not None:
        span = slice(walk.attribute(node, "start", 0), walk.attribute(node, "end"))
        return [shape[span] if op == "Shape" else (dims.multiply(*shape),)]
    present = [fact for name, fact in zip(node.input, given, strict=True) if name]
    if any(
        fact.shape is None or math.prod(fact.shape) > SMALL or fact.element not in FOLLOWED
        for fact in results
    ) or all(fact.content is None for fact in present):
        return None
    if op == "Concat" and results[0].element in _INTEGERS:  # one unknown size hides no other
        given = present = [fact._replace(content=elements(fact)) for fact in given]
    if any(fact.content is None for fact in present):
        return None
    exact, integers = all(fact.exact for fact in present), given[-1].element in _INTEGERS
    # Some releases of the reference evaluator round an integer quotient down.
    if op in _ELEMENTWISE and integers and (op == "Div" or not exact):
        operands = [np.array(fact.content, object).reshape(fact.shape) for fact in given]
        return [tuple(_ELEMENTWISE[op](*items) for items in np.broadcast(*operands))]
    if op_of(node).moves:
        return _move(node, given, opsets)
    if op_of(node).evaluates and exact:
        outputs = _evaluate(node, [array(k) if k.exact else None for k in given], opsets)
        return [tuple(output.ravel().tolist()) for output in outputs]
    if given[0].element in _INTEGERS and results[0].element in _INTEGERS:
        items = given[0].content or ()
        if op == "Cast" and all(abs(item) < 2**31 for item in items if isinstance(item, int)):
            return [items]
        if op == "ReduceProd" and results[0].shape in ((), (1,)):
            return [(dims.multiply(*items),)]
    return None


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
    from onnx.reference import ReferenceEvaluator  # slow to import, and many models do without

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

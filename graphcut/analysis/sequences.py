"""The shape of each tensor in a sequence. onnx's inference keeps only what all have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts
from graphcut.ir.walk import attribute, has_input

Given = Sequence[ValueFacts]
#: Longer sequences are not followed.
_MOST_ITEMS = 128


def _holding(result: ValueFacts, items: Sequence[Any] | None) -> ValueFacts:
    known = items is not None and None not in items and len(items) <= _MOST_ITEMS
    return result._replace(items=tuple(items or ()) if known else None)


def _split(node: pb.NodeProto, given: Given, result: ValueFacts) -> ValueFacts:
    dims = given[0].dims or ()
    axis, cut = attribute(node, "axis", 0) % len(dims), has_input(node, 1)
    if cut and not given[1].exact:
        return result
    sizes = given[1].content or () if cut else (1,)
    if not (cut and given[1].dims):  # one size for all pieces but the last
        if not isinstance(length := dims[axis], int) or length > _MOST_ITEMS * sizes[0]:
            return result
        sizes = tuple(min(sizes[0], length - start) for start in range(0, length, sizes[0]))
    keeps = cut or attribute(node, "keepdims", 1)
    return _holding(result, [(*dims[:axis], *[size] * keeps, *dims[axis + 1 :]) for size in sizes])


def _construct(_: pb.NodeProto, given: Given, result: ValueFacts) -> ValueFacts:
    return _holding(result, [fact.dims for fact in given])


def _at(_: pb.NodeProto, given: Given, result: ValueFacts) -> ValueFacts:
    if given[0].items is None or not given[1].exact:
        return result
    return result._replace(dims=given[0].items[(given[1].content or ())[0]])


def _length(_: pb.NodeProto, given: Given, result: ValueFacts) -> ValueFacts:
    return result if given[0].items is None else result._replace(content=(len(given[0].items),))


#: Each returns the facts of the node's output, given those that onnx inferred.
RULES: dict[str, Callable[[pb.NodeProto, Given, ValueFacts], ValueFacts]] = {
    "SplitToSequence": _split,
    "SequenceConstruct": _construct,
    "SequenceAt": _at,
    "SequenceLength": _length,
}

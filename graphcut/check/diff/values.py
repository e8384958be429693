"""How two weights, or two nodes' attributes, differ."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from graphcut.analysis.match import attributes
from graphcut.analysis.match.graph import DISTINCTIVE, FlatNode
from graphcut.analysis.match.weights import (
    Distance,
    distance,
    element_type,
    elements,
    is_equal,
    size_of,
)
from graphcut.check.diff.change import ROUNDED, Change
from graphcut.ir import walk
from graphcut.ir.proto import pb
from graphcut.ir.values import show_type, type_name

#: A longer value is cut short in a line of text; --json has all of an attribute.
_WIDEST = 48
#: Where less than this share of a weight's elements differs, they are counted.
_FEW = 0.25
#: Exporters that fold the same float32 weights end up this close, by rounding in another order.
_ROUNDING = 3e-7


def show_weight(weight: walk.Weight) -> str:
    """Return a small constant's value, or else its type and shape."""
    if isinstance(weight, pb.SparseTensorProto):
        return f"sparse {_type_and_shape(weight)}"
    if size_of(weight) >= DISTINCTIVE:
        return _type_and_shape(weight)
    items = ", ".join(walk.text(x) if isinstance(x, bytes) else str(x) for x in elements(weight))
    return "[" * len(weight.dims) + items + "]" * len(weight.dims)


def _type_and_shape(weight: walk.Weight) -> str:
    return f"{type_name(element_type(weight))}{list(weight.dims)}"


def weight_change(about: Change, one: walk.Weight, other: walk.Weight) -> Change | None:
    """Return `about` with what differs between two weights, if anything does."""
    if is_equal(one, other):
        return None
    found, words = distance(one, other), []
    if element_type(one) != element_type(other):
        words.append(f"{type_name(element_type(one))} -> {type_name(element_type(other))}")
    is_small = max(size_of(one), size_of(other)) < DISTINCTIVE
    if is_small or type(one) is not type(other):
        if (before := show_weight(one)) != (after := show_weight(other)):
            words.append(f"{_cut(before)} -> {_cut(after)}")
    elif found and found.transposed:
        words.append("transposed")
    elif list(one.dims) != list(other.dims):
        words.append(f"shape {list(one.dims)} -> {list(other.dims)}")
    elif found and found.changed and not words and _is_rounding(found, one):
        words.append(ROUNDED)
    elif found and 0 < found.changed < _FEW * size_of(one):
        words.append(f"{found.changed:,} of {size_of(one):,} elements")
    if not words:
        words.append("other values" if not found or found.changed else "other zeros or NaNs")
    about = replace(about, detail=", ".join(words))
    if not found or (is_small and element_type(one) == pb.TensorProto.INT64):  # a shape or an axis
        return about
    return replace(about, distance=found.relative, max_abs_difference=found.max_abs)


def _is_rounding(found: Distance, weight: walk.Weight) -> bool:
    return found.relative < _ROUNDING and element_type(weight) == pb.TensorProto.FLOAT


def attribute_changes(one: FlatNode, other: FlatNode) -> dict[str, list[Any]]:
    """Return the attributes that differ, also where that is by a default of another opset."""
    names = {*one.attributes, *other.attributes}
    if one.defaults is not other.defaults:
        names |= one.defaults.keys() & other.defaults.keys()
    found = {}
    for name in sorted(names):
        ours, theirs = (_attribute(node, name) for node in (one, other))
        if ours is None or theirs is None or not attributes.is_same(ours, theirs):
            found[name] = [None if each is None else _plain(each) for each in (ours, theirs)]
    return found


def _attribute(node: FlatNode, name: str) -> pb.AttributeProto | None:
    spelt = (each for each in node.proto.attribute if walk.text(each.name) == name)
    return next(spelt, node.defaults.get(name))


def _plain(attribute: pb.AttributeProto) -> Any:
    def item(value: Any) -> Any:
        if isinstance(value, float):  # the shortest decimal of a float32
            return float(str(np.float32(value))) if math.isfinite(value) else str(value)
        if isinstance(value, walk.Weight):
            return show_weight(value)
        if isinstance(value, pb.TypeProto):
            return show_type(value)
        if isinstance(value, pb.GraphProto):
            return "a graph"
        return walk.text(value) if isinstance(value, bytes) else value

    value = walk.attribute_value(attribute)
    return list(map(item, value)) if isinstance(value, list) else item(value)


def show_attribute(name: str, before: Any, after: Any) -> str:
    def show(value: Any) -> str:
        if name == "to" and isinstance(value, int):
            return type_name(value)
        return "not set" if value is None else _cut(str(value))

    if show(before) == show(after):
        return f"{name}: other values"
    return f"{name}: {show(before)} -> {show(after)}"


def _cut(text: str) -> str:
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST - 3]}..."

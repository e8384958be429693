"""The list of shape rules, and what they share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphcut.ir import dims as d
from graphcut.ir import walk
from graphcut.ir.dims import Dim
from graphcut.ir.ops.op import ShapeRule
from graphcut.ir.ops.registry import Registry
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts

Node = pb.NodeProto
Given = Sequence[ValueFacts]
Dims = tuple[Dim, ...]

RULES = Registry[ShapeRule]()
rule = RULES.enter


def shaped(dims: Sequence[Dim] | None, element: int = 0) -> ValueFacts:
    return ValueFacts(element, None if dims is None else tuple(dims))


def elements(fact: ValueFacts) -> tuple[Any, ...] | None:
    """Return the elements of a shape operand, each None if unknown, or None if their number is."""
    if fact.content is not None:
        return fact.content
    count = d.multiply(*fact.dims) if fact.dims is not None else None
    # No tensor has more axes than numpy allows.
    return (None,) * count if isinstance(count, int) and count <= 64 else None


def operand(node: Node, given: Given, position: int, name: str, default: Any = ()) -> Any:
    """Return a list that is an input in newer opsets and an attribute in older ones."""
    if walk.has_input(node, position):
        return elements(given[position])
    return walk.attribute(node, name, default)


def numbers(items: Sequence[Any] | None) -> bool:
    return items is not None and all(isinstance(item, int) for item in items)


def as_size(dim: Dim, least: int = 0) -> Dim:
    """Return `dim` in a form that is known not to be negative, as the op fails below `least`."""
    if isinstance(dim, int):
        return dim if dim >= least else None
    return dim if d.at_least(dim, 0) else d.maximum(dim, least)


def broadcast_shapes(*shapes: Sequence[Dim] | None) -> Dims | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    axes = range(-max(map(len, known)), 0)
    return tuple(d.broadcast(*(s[axis] for s in known if len(s) >= -axis)) for axis in axes)


def matrix_product(left: Dims | None, right: Dims | None) -> Dims | None:
    if not left or not right:
        return None
    batch = broadcast_shapes(left[:-2], right[:-2]) or ()
    return (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))

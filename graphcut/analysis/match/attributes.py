"""A node's attributes in a form that does not depend on which defaults were spelt out."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from graphcut.analysis.match.weights import fingerprint, is_equal
from graphcut.ir import walk
from graphcut.ir.proto import EXTENSION, pb

Attributes = Mapping[str, pb.AttributeProto]

_A = pb.AttributeProto
#: Lists whose default is one number for each axis, which a schema cannot state.
_FOR_EACH_AXIS = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}
_CONVOLUTIONS = ("Conv", "ConvTranspose", "ConvInteger")
_WINDOW_OPS = (*_CONVOLUTIONS, "QLinearConv", "AveragePool", "MaxPool", "LpPool")


@functools.cache
def defaults(domain: str, op: str, opset: int) -> Attributes:
    """Return the defaults in an op's schema. onnx has none for other domains' ops."""
    schemas = importlib.import_module(EXTENSION).defs
    opset = min(max(opset, 0), 2**31 - 1)  # the lookup takes a C int
    if not schemas.has_schema(op, opset, domain):
        return {}
    attributes = schemas.get_schema(op, opset, domain).attributes.items()
    parsed = {name: _A.FromString(attribute._default_value) for name, attribute in attributes}
    return {name: default for name, default in parsed.items() if default.type}


def stated(node: pb.NodeProto, default: Attributes, kernel: Sequence[int] | None) -> Attributes:
    """Return the attributes that are no bodies and no defaults. `kernel` is that of the weight."""
    found = {}
    for attribute in node.attribute:
        name = walk.text(attribute.name)
        is_default = name in default and key(attribute) == key(default[name])
        if name in _FOR_EACH_AXIS and walk.is_op(node, *_WINDOW_OPS):
            is_default = set(attribute.ints) == {_FOR_EACH_AXIS[name]}
        elif name == "kernel_shape" and walk.is_op(node, *_CONVOLUTIONS):
            is_default = list(attribute.ints) == kernel
        if not is_default and not walk.bodies([attribute]):
            found[name] = attribute
    return found


def _items(attribute: pb.AttributeProto) -> list[Any]:
    value = walk.attribute_value(attribute)
    return value if isinstance(value, list) else [value]


def key(attribute: pb.AttributeProto) -> Hashable:
    """Return what equal attributes share. Of a tensor, that is only its fingerprint."""
    match attribute.type:
        case _A.INT:
            return attribute.type, str(attribute.i)  # as -1 and -2 have one hash
        case _A.TENSOR | _A.TENSORS | _A.SPARSE_TENSOR | _A.SPARSE_TENSORS:
            return attribute.type, *map(fingerprint, _items(attribute))
        case _A.UNDEFINED:
            return attribute.SerializeToString()
    return attribute.type, repr(_items(attribute))


def is_same(one: pb.AttributeProto, other: pb.AttributeProto) -> bool:
    if key(one) != key(other):
        return False
    pairs = zip(_items(one), _items(other), strict=True)
    return all(is_equal(a, b) for a, b in pairs if isinstance(a, walk.Weight))

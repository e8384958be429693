"""Seeded, single faults to put into a model: the measure of `validate` and `bisect`."""

from __future__ import annotations

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

KINDS = ("zero", "transpose", "scale", "swap", "attribute")
_ORDERED = ("Sub", "Div", "Pow", "MatMul")
_ATTRIBUTES = {"epsilon": 0.05, "alpha": 0.3, "beta": 0.3}


@dataclass(frozen=True)
class Mutation:
    model: onnx.ModelProto
    what: str
    #: The nodes that `bisect` should name.
    nodes: frozenset[str]


def mutate(original: onnx.ModelProto, kind: str, seed: int) -> Mutation | None:
    """Return a copy with one fault of a kind, unless the model has no place for one."""
    rng = random.Random(f"{kind} {seed}")
    model = onnx.ModelProto()
    model.CopyFrom(original)
    nodes = model.graph.node
    if kind == "swap":
        able = [n for n in nodes if n.op_type in _ORDERED and n.input[0] != n.input[1]]
        if not able:
            return None
        node = rng.choice(able)
        node.input.reverse()
        return Mutation(model, f"swap {node.name}", frozenset([node.name]))
    if kind == "attribute":
        able = [
            (node, attribute)
            for node in nodes
            for attribute in node.attribute
            if attribute.name in (*_ATTRIBUTES, "perm")
            or (attribute.name, node.op_type) in (("axis", "Softmax"), ("axes", "ReduceMean"))
            or (attribute.name == "pads" and len(attribute.ints) > 1 and attribute.ints[0])
        ]
        if not able:
            return None
        node, attribute = rng.choice(able)
        if attribute.name in _ATTRIBUTES:
            attribute.f += _ATTRIBUTES[attribute.name]
        elif attribute.name == "axis":
            attribute.i = int(attribute.i != 1)
        elif attribute.name == "pads":  # the same size, shifted by one
            attribute.ints[0] -= 1
            attribute.ints[len(attribute.ints) // 2] += 1
        elif attribute.name == "axes":
            attribute.ints[0] = int(attribute.ints[0] != 1)
        else:
            attribute.ints[:2] = attribute.ints[1::-1]
        return Mutation(model, f"{attribute.name} of {node.name}", frozenset([node.name]))
    weights = [
        tensor
        for tensor in model.graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT
        and (
            kind != "transpose" or (len(tensor.dims) > 1 and tensor.dims[-1] == tensor.dims[-2] > 1)
        )
    ]
    if not weights:
        return None
    tensor = rng.choice(weights)
    array = numpy_helper.to_array(tensor)
    changed = (
        array.swapaxes(-1, -2)
        if kind == "transpose"
        else array * np.float32(1.02 * (kind == "scale"))
    )
    tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    readers = frozenset(node.name for node in nodes if tensor.name in node.input)
    return Mutation(model, f"{kind} {tensor.name}", readers)

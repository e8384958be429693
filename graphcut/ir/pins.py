"""Pins as a file holds them: unread nodes that decide the order in which onnxruntime runs.

In memory a model has no pin nodes, only the list of pinned tensors, so that no pass has to step
around them. onnxruntime starts from the unread node that is last in the file.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from graphcut.ir import walk
from graphcut.ir.proto import pb

_NAME = re.compile(r"graphcut\.pin\.\d+")
_DOMAIN = "graphcut.pins"
#: The constant that the bounds of an empty slice are read from.
_ZERO = "graphcut.pin.zero"
#: The first opset in which `Slice` takes its bounds as inputs.
_SLICE_INPUTS = 10


class SlicePin(str):
    """The name of a tensor whose pin is an empty `Slice`, as a `Size` would make a copy of it."""


class ScalarPin(str):
    """The name of a scalar whose pin is a `Flatten`, which is a view. A scalar cannot be sliced."""


_OPS = "Size", "Slice", "Flatten"


def take_pins(proto: pb.ModelProto) -> list[str]:
    """Remove the pin nodes; return the pinned tensors, the first to run first."""
    graph = proto.graph
    named = [node for node in graph.node if _NAME.fullmatch(walk.text(node.name))]
    if not named:
        return []
    read = {name for node in walk.nested(graph.node) for name in node.input}
    read.update(value.name for value in graph.output)
    pins = [
        node
        for node in named
        if (walk.is_op(node, *_OPS) or node.domain == _DOMAIN) and read.isdisjoint(node.output)
    ]
    inner = (
        node for function in proto.functions if function.domain == _DOMAIN for node in function.node
    )
    classes = {"Slice": SlicePin, "Flatten": ScalarPin}
    kinds = {
        n.input[0]: classes[n.op_type] for n in (*pins, *inner) if n.op_type in classes and n.input
    }
    read_by_pins = (
        name
        for node in reversed(pins)
        for name in node.input[: None if node.domain == _DOMAIN else 1]
    )
    tensors = [kinds[name](name) if name in kinds else name for name in read_by_pins]
    results = {name for node in pins for name in node.output}
    gone = {id(node) for node in pins}
    walk.drop(graph.node, lambda node: id(node) in gone)
    _drop_zeros(graph)
    walk.drop(graph.value_info, lambda value: value.name in results)
    if any(node.domain == _DOMAIN for node in pins):
        walk.drop(proto.functions, lambda function: function.domain == _DOMAIN)
        walk.drop(proto.opset_import, lambda opset: opset.domain == _DOMAIN)
    return tensors


def _drop_zeros(graph: pb.GraphProto) -> None:
    """Remove the pins' constant, unless an optimiser has made other nodes read it too."""
    read = {name for node in walk.nested(graph.node) for name in node.input}

    def is_idle(name: str) -> bool:
        return walk.text(name).startswith(_ZERO) and name not in read

    walk.drop(graph.node, lambda node: is_idle(walk.first_output(node)))
    walk.drop(graph.initializer, lambda tensor: is_idle(tensor.name))
    walk.drop(graph.value_info, lambda value: is_idle(value.name))


def body_pins(proto: pb.ModelProto) -> int:
    """Count the pins inside branches. Unlike those of the main graph, they stay nodes in memory."""
    return sum(map(is_body_pin, _in_bodies(proto)))


def is_body_pin(node: pb.NodeProto) -> bool:
    return walk.is_op(node, *_OPS) and bool(_NAME.fullmatch(walk.text(node.name)))


def _in_bodies(proto: pb.ModelProto) -> Iterator[pb.NodeProto]:
    holders = (node for node in proto.graph.node if node.op_type == "If")
    return walk.nested(
        n for node in holders for body in walk.bodies(node.attribute) for n in body.node
    )


def add_pins(proto: pb.ModelProto, tensors: Sequence[str]) -> None:
    """Append the nodes that make onnxruntime compute `tensors` in that order."""
    if not any(opset.domain in walk.ONNX_DOMAINS for opset in proto.opset_import):
        proto.opset_import.add(domain="", version=13)
    taken = {name for node in walk.nested(proto.graph.node) for name in (node.name, *node.output)}
    numbers = (n for n in range(len(taken) + len(tensors)) if f"graphcut.pin.{n}" not in taken)
    names = [f"graphcut.pin.{next(numbers)}" for _ in tensors]
    opsets = [opset for opset in proto.opset_import if opset.domain in walk.ONNX_DOMAINS]
    bound = walk.fresh(_ZERO, taken.union(walk.weight_names(proto.graph)))
    pairs = zip(names[::-1], tensors[::-1], strict=True)
    nodes = [_pin(name, tensor, bound, opsets[0].version) for name, tensor in pairs]
    if any(bound in node.input for node in nodes):
        nodes.insert(0, pb.NodeProto(op_type="Constant", name=bound, output=[bound]))
        zero = pb.TensorProto(data_type=pb.TensorProto.INT64, dims=[1], int64_data=[0])
        nodes[0].attribute.add(name="value", type=pb.AttributeProto.TENSOR, t=zero)
    # onnxruntime numbers inlined nodes after all others, level by level. Unread ones would
    # outrank the pins, so the pins go as many calls deep as any of them.
    for level in range(_depth_of_unread(proto, set(tensors))):
        if level == 0:
            opsets.append(proto.opset_import.add(domain=_DOMAIN, version=1))
        name = f"pins_{level}"
        proto.functions.add(
            name=name, domain=_DOMAIN, input=tensors, output=names, node=nodes, opset_import=opsets
        )
        nodes = [
            pb.NodeProto(op_type=name, domain=_DOMAIN, name=names[0], input=tensors, output=names)
        ]
    proto.graph.node.extend(nodes)


def _pin(name: str, tensor: str, zero: str, opset: int) -> pb.NodeProto:
    node = pb.NodeProto(op_type="Size", name=name, input=[tensor], output=[name])
    if isinstance(tensor, ScalarPin):
        node.op_type = "Flatten"
        node.attribute.add(name="axis", type=pb.AttributeProto.INT, i=0)
    elif isinstance(tensor, SlicePin):
        node.op_type = "Slice"
        node.input.extend([zero, zero] if opset >= _SLICE_INPUTS else [])
        for bound in () if opset >= _SLICE_INPUTS else ("starts", "ends"):
            node.attribute.add(name=bound, type=pb.AttributeProto.INTS, ints=[0])
    return node


def _depth_of_unread(proto: pb.ModelProto, pinned: set[str]) -> int:
    """Return how deep calls nest if inlining them may leave a node unread, or else 0."""
    known = walk.functions(proto)
    level: list[pb.NodeProto] = list(proto.graph.node) if known else []
    read = pinned.union(name for node in walk.nested(level) for name in node.input)
    unread = any(walk.callee(node) in known and not read.issuperset(node.output) for node in level)
    depth = 0
    while calls := {key for node in level if (key := walk.callee(node)) in known}:
        depth += 1
        level = []
        for function in map(known.__getitem__, calls):
            level += function.node
            read = {name for node in walk.nested(function.node) for name in node.input}
            read.update(function.output)
            unread |= any(
                not read.issuperset(node.output)
                if walk.callee(node) in known
                else read.isdisjoint(node.output)
                for node in function.node
            )
    return depth if unread else 0

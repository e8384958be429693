"""Traversals of a model's protobuf, bodies and functions included, and small accessors."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from graphcut.ir.proto import pb

FunctionKey = tuple[str, str, str]
Weight = pb.TensorProto | pb.SparseTensorProto
ONNX_DOMAINS = ("", "ai.onnx")
_SINGLE_FIELDS = {
    "float": "f",
    "int": "i",
    "string": "s",
    "tensor": "t",
    "graph": "g",
    "type_proto": "tp",
}
M = TypeVar("M", bound=Message)


def is_text(name: str | bytes) -> bool:
    return isinstance(name, str)


def text(name: str | bytes) -> str:
    """Return a name as text; protobuf hands over bytes where a file's string is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def bodies(attributes: Iterable[pb.AttributeProto]) -> list[pb.GraphProto]:
    """Return the graphs in a node's attributes."""
    found = []
    for item in attributes:
        if item.HasField("g"):
            found.append(item.g)
        elif item.type == pb.AttributeProto.GRAPHS:
            found += item.graphs
    return found


def nested(nodes: Iterable[pb.NodeProto]) -> Iterator[pb.NodeProto]:
    """Yield `nodes` and the nodes of their bodies."""
    queue = [nodes]
    for level in queue:
        for node in level:
            yield node
            if attributes := node.attribute:
                queue += [body.node for body in bodies(attributes)]


def nested_bodies(nodes: Iterable[pb.NodeProto]) -> list[pb.GraphProto]:
    """Return the bodies of `nodes`, at any depth."""
    return [body for node in nested(nodes) for body in bodies(node.attribute)]


def function_nodes(function: pb.FunctionProto) -> Iterator[pb.NodeProto]:
    defaults = (node for body in bodies(function.attribute_proto) for node in body.node)
    return nested([*function.node, *defaults])


def _top_graphs(model: pb.ModelProto) -> list[pb.GraphProto]:
    training = [g for info in model.training_info for g in (info.initialization, info.algorithm)]
    return [model.graph, *training]


def all_nodes(model: pb.ModelProto) -> Iterator[pb.NodeProto]:
    for graph in _top_graphs(model):
        yield from nested(graph.node)
    for function in model.functions:
        yield from function_nodes(function)


def _own_tensors(graph: pb.GraphProto) -> Iterator[tuple[pb.TensorProto, bool]]:
    for tensor in graph.initializer:
        yield tensor, True
    for sparse in graph.sparse_initializer:
        yield from ((sparse.values, False), (sparse.indices, False))


def attribute_tensors(
    attributes: Iterable[pb.AttributeProto], constant: bool = False
) -> Iterator[tuple[pb.TensorProto, bool]]:
    """Yield the tensors in attributes and their bodies' weights, as `all_tensors` does."""
    for item in attributes:
        if item.HasField("t"):
            yield item.t, constant
        for tensor in item.tensors:
            yield tensor, False
        single = [item.sparse_tensor] if item.HasField("sparse_tensor") else []
        for sparse in (*single, *item.sparse_tensors):
            yield from ((sparse.values, False), (sparse.indices, False))
        for body in bodies([item]):
            yield from _own_tensors(body)


def all_tensors(model: pb.ModelProto) -> Iterator[tuple[pb.TensorProto, bool]]:
    """Yield every tensor, and whether it is of a kind that runtimes read from a data file."""
    for graph in _top_graphs(model):
        yield from _own_tensors(graph)
    for function in model.functions:
        yield from attribute_tensors(function.attribute_proto)
    for node in all_nodes(model):
        if attributes := node.attribute:
            yield from attribute_tensors(attributes, node.op_type == "Constant")


def first_output(node: pb.NodeProto) -> str:
    return next(filter(None, node.output), "")


def has_input(node: pb.NodeProto, position: int) -> bool:
    return any(node.input[position : position + 1])


def callee(node: pb.NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def function_key(function: pb.FunctionProto) -> FunctionKey:
    return function.domain, function.name, function.overload


def functions(model: pb.ModelProto) -> dict[FunctionKey, pb.FunctionProto]:
    return {function_key(function): function for function in model.functions}


def called(
    nodes: Iterable[pb.NodeProto], known: dict[FunctionKey, pb.FunctionProto]
) -> set[FunctionKey]:
    """Return the functions that `nodes` call, directly or not."""
    found: set[FunctionKey] = set()
    queue = [nested(nodes)] if known else []
    for level in queue:
        for node in level:
            if (key := callee(node)) in known and key not in found:
                found.add(key)
                queue.append(function_nodes(known[key]))
    return found


def inside(
    node: pb.NodeProto, known: dict[FunctionKey, pb.FunctionProto]
) -> Iterator[pb.NodeProto]:
    """Yield a node and all that runs on its behalf, in bodies and functions."""
    yield from nested([node])
    for key in sorted(called([node], known)):
        yield from function_nodes(known[key])


def is_op(node: pb.NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in ONNX_DOMAINS


def domain(name: str) -> str:
    """Return a domain's name, with one spelling for ONNX's own."""
    return "" if name in ONNX_DOMAINS else name


def copied(message: M) -> M:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def attribute(node: pb.NodeProto, name: str, default: Any = None) -> Any:
    """Return the value of an attribute that is a number, a string or a list of numbers."""
    for found in node.attribute:
        if found.name == name:
            match found.type:
                case found.INT:
                    return found.i
                case found.FLOAT:
                    return found.f
                case found.STRING:
                    return text(found.s)
                case found.INTS | found.FLOATS:
                    return [*found.ints, *found.floats]
    return default


def attribute_value(found: pb.AttributeProto) -> Any:
    """Return an attribute's value of any type, with strings as bytes."""
    kind = found.AttributeType.Name(found.type).lower()
    if kind.endswith("s"):
        return list(getattr(found, kind))
    return None if kind == "undefined" else getattr(found, _SINGLE_FIELDS.get(kind, kind))


def constant_tensor(node: pb.NodeProto) -> pb.TensorProto | None:
    """Return the value of a Constant, if that is given as a dense tensor."""
    holds = is_op(node, "Constant") and node.attribute and node.attribute[0].HasField("t")
    return node.attribute[0].t if holds else None


def weight_name(weight: Weight) -> str:
    return weight.name if isinstance(weight, pb.TensorProto) else weight.values.name


def weight_names(graph: pb.GraphProto | pb.FunctionProto) -> list[str]:
    if isinstance(graph, pb.FunctionProto):
        return []
    return [t.name for t in graph.initializer] + [s.values.name for s in graph.sparse_initializer]


def weights(graph: pb.GraphProto) -> dict[str, Weight]:
    listed: list[Weight] = [*graph.initializer, *graph.sparse_initializer]
    return dict(zip(weight_names(graph), listed, strict=True))


def fresh(name: str, taken: Container[str]) -> str:
    """Return `name`, with a number after it if it is taken."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def drop(field: Any, unwanted: Callable[[Any], bool]) -> int:
    """Remove items from a repeated field in linear time; return how many went."""
    items = list(field)
    gone = {id(item) for item in items if unwanted(item)}
    if gone:
        field.sort(key=lambda item: id(item) in gone)
        del field[len(items) - len(gone) :]
    return len(gone)


def keep(field: Any, order: Sequence[int]) -> None:
    """Leave only the items in `order` in a repeated field, in that order, without copying them."""
    rank = [len(order)] * len(field)
    for position, item in enumerate(order):
        rank[item] = position
    keys = iter(rank)  # a sort asks for each key once, in the list's order
    field.sort(key=lambda _: next(keys))
    del field[len(order) :]


def metadata(message: pb.NodeProto | pb.ModelProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in message.metadata_props}


def rename_reads(nodes: Iterable[pb.NodeProto], new_names: Mapping[str, str]) -> None:
    """Make `nodes` read other values, also in bodies that do not define the name themselves."""
    queue = [(nodes, new_names)] if new_names else []
    for level, names in queue:
        for node in level:
            if not names.keys().isdisjoint(node.input):
                node.input[:] = [names.get(name, name) for name in node.input]
            for body in bodies(node.attribute):
                own = {value.name for value in body.input}.union(weight_names(body))
                own.update(name for inner in body.node for name in inner.output)
                outer = {old: new for old, new in names.items() if old not in own}
                for value in (*body.output, *body.value_info):
                    value.name = outer.get(value.name, value.name)
                queue.append((body.node, outer))


def rename_values(graph: pb.GraphProto, new_names: Mapping[str, str]) -> None:
    """Rename values wherever the graph defines, reads or describes them."""
    rename_in_nodes(graph.node, new_names)
    rename_in_notes(graph, new_names, (*graph.input, *graph.output, *graph.value_info))


def rename_in_nodes(nodes: Sequence[pb.NodeProto], new_names: Mapping[str, str]) -> None:
    rename_reads(nodes, new_names)
    for node in nodes:
        if not new_names.keys().isdisjoint(node.output):
            node.output[:] = [new_names.get(name, name) for name in node.output]


def rename_in_notes(
    graph: pb.GraphProto, new_names: Mapping[str, str], declared: Iterable[pb.ValueInfoProto]
) -> None:
    """Rename a graph's weights, its quantisation notes, and the `declared` values."""
    for value in declared:
        value.name = new_names.get(value.name, value.name)
    for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
        tensor.name = new_names.get(tensor.name, tensor.name)
    for note in graph.quantization_annotation:
        note.tensor_name = new_names.get(note.tensor_name, note.tensor_name)
        for entry in note.quant_parameter_tensor_names:
            entry.value = new_names.get(entry.value, entry.value)

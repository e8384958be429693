"""What ONNX's schemas say of an op in each opset."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from onnx import defs

from graphcut.ir import walk
from graphcut.ir.inline import bind_attributes
from graphcut.ir.ops.lower.site import Refusal, require
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts, show_type

OLDEST = 11
#: The newest opset whose changes `ir/ops/lower/steps/` covers.
REVIEWED = 29
NEWEST = min(REVIEWED, defs.onnx_opset_version())

FactsOf = Callable[[str], ValueFacts]
P = TypeVar("P")


class Formal(NamedTuple):
    """An input or an output of a schema."""

    type_str: str
    types: frozenset[str]
    is_homogeneous: bool


@functools.cache
def history() -> dict[str, dict[int, defs.OpSchema]]:
    """Return each standard op's schemas, by the opset that brought them, oldest first."""
    found: dict[str, dict[int, defs.OpSchema]] = {}
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        if not schema.domain:
            found.setdefault(schema.name, {})[schema.since_version] = schema
    return found


@functools.cache
def schema_at(op_type: str, opset: int) -> defs.OpSchema | None:
    schemas = history().get(op_type, {})
    return next((schemas[since] for since in reversed(schemas) if since <= opset), None)


def changes(op_type: str, low: int, high: int) -> list[int]:
    """Return the opsets after `low`, up to `high`, that changed an op."""
    return [since for since in history().get(op_type, ()) if low < since <= high]


def formals(names: Sequence[str], parameters: Sequence[P]) -> Iterator[tuple[str, P]]:
    """Pair a node's inputs or outputs with the schema's, the last of which may be variadic."""
    for position, name in enumerate(names):
        if name and parameters:
            yield name, parameters[min(position, len(parameters) - 1)]


def fitted(node: pb.NodeProto, written: int, opset: int, facts: FactsOf) -> pb.NodeProto:
    """Return a node of opset `written` without the default attributes that `opset` lacks.

    Raises `Refusal` if that opset has no such op, attribute, input or type.
    """
    op, schema, own = node.op_type, schema_at(node.op_type, opset), schema_at(node.op_type, written)
    if schema is None or schema.deprecated:
        raise Refusal(f"opset {opset} has no {op}")
    attributes, inputs, outputs = _signature(op, opset)
    if extra := [a for a in node.attribute if a.name not in attributes and a.name[:2] != "__"]:
        for attribute in extra:
            require(is_default(attribute, own), f"opset {opset} has no {op} with {attribute.name}")
        node = walk.copied(node)
        walk.drop(node.attribute, lambda attribute: attribute in extra)
    if len(node.input) > schema.max_input or len(node.output) > schema.max_output:
        beyond = [*node.input[schema.max_input :], *node.output[schema.max_output :]]
        require(not any(beyond), f"opset {opset} has no {op} with so many inputs or outputs")
        node = walk.copied(node)
        del node.input[schema.max_input :], node.output[schema.max_output :]
    bound: dict[str, str] = {}
    for name, formal in (*formals(node.input, inputs), *formals(node.output, outputs)):
        if (fact := facts(name)).typed:
            kind, shown = _type_names(fact.element, fact.other)
            require(kind in formal.types, f"opset {opset} has no {op} of {shown}")
            mixed = formal.is_homogeneous and bound.setdefault(formal.type_str, kind) != kind
            require(not mixed, f"opset {opset} has no {op} of mixed types")
    return node


@functools.cache
def _signature(op_type: str, opset: int) -> tuple[set[str], list[Formal], list[Formal]]:
    """Return an op's attributes, inputs and outputs. The schema builds them anew at each use."""
    schema = schema_at(op_type, opset)
    assert schema
    inputs, outputs = (
        [Formal(each.type_str, frozenset(each.types), each.is_homogeneous) for each in parameters]
        for parameters in (schema.inputs, schema.outputs)
    )
    return set(schema.attributes), inputs, outputs


@functools.lru_cache(256)
def _type_names(element: int, other: bytes) -> tuple[str, str]:
    proto = ValueFacts(element, other=other).type_proto()
    return type_text(proto), show_type(proto, shapes=False)


def is_default(attribute: pb.AttributeProto, schema: defs.OpSchema | None) -> bool:
    known = schema.attributes.get(attribute.name) if schema else None
    return (
        known is not None
        and not attribute.ref_attr_name
        and walk.attribute_value(known.default_value) == walk.attribute_value(attribute)
    )


def type_text(proto: pb.TypeProto) -> str:
    """Return a type as schemas spell it."""
    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_text(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_text(proto.optional_type.elem_type)})"
        case "tensor_type":
            return f"tensor({pb.TensorProto.DataType.Name(proto.tensor_type.elem_type).lower()})"
    return "other"


def function_body(node: pb.NodeProto, opset: int, facts: FactsOf) -> pb.FunctionProto | None:
    """Return ONNX's definition of a node by other ops, with the node's attributes filled in."""
    schema: Any = schema_at(node.op_type, opset)  # the type stubs lack these methods
    if schema is None or not (schema.has_function or schema.has_context_dependent_function):
        return None
    require(not any(a.ref_attr_name for a in node.attribute), "an attribute comes from a call")
    if schema.has_function:
        text = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    else:
        require(all(facts(n).typed for n in node.input if n), "the type of an input is not known")
        types = [facts(name).type_proto().SerializeToString() for name in node.input]
        oldest = min(schema.context_dependent_function_opset_versions)
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                oldest, node.SerializeToString(), types
            )
        except Exception:  # onnx's C++ errors arrive as many types
            return None
    body = pb.FunctionProto.FromString(text)
    defaults = {n: a.default_value for n, a in schema.attributes.items() if a.default_value.type}
    for inner in list(walk.nested(body.node)):
        bind_attributes(
            inner, defaults | {attribute.name: attribute for attribute in node.attribute}
        )
    return body if body.node else None

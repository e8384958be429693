"""The facts of one node's outputs: types from onnx, shapes from the op's rule if it has one."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from graphcut.analysis import sequences, shape_math
from graphcut.ir import walk
from graphcut.ir.arrays import to_array, to_tensor
from graphcut.ir.ops import op_of
from graphcut.ir.ops.reviewed import is_reviewed
from graphcut.ir.proto import EXTENSION, pb
from graphcut.ir.stored import loaded
from graphcut.ir.values import Dim, ValueFacts, facts_of, innermost

if TYPE_CHECKING:
    from onnx.defs import OpSchema

_T = pb.TensorProto
#: What rules and shape arithmetic raise on operands that make no sense.
_NONSENSE = (ArithmeticError, AttributeError, IndexError, TypeError, ValueError)

Opsets = tuple[tuple[str, int], ...]


def _with_content(fact: ValueFacts, content: tuple[Any, ...]) -> ValueFacts:
    """Elements are not followed if one is -0.0, as facts that hold it would equal those with 0.0."""
    signed_zero = any(isinstance(x, float) and not x and math.copysign(1, x) < 0 for x in content)
    return fact if signed_zero else fact._replace(content=content)


def tensor_facts(tensor: pb.TensorProto) -> ValueFacts:
    fact = ValueFacts(tensor.data_type, tuple(tensor.dims))
    if tensor.data_type in shape_math.FOLLOWED and math.prod(tensor.dims) <= shape_math.SMALL:
        with suppress(ValueError):
            return _with_content(fact, tuple(to_array(loaded(tensor)).ravel().tolist()))
    return fact


@functools.cache
def _schema(op_type: str, version: int, domain: str) -> OpSchema | None:
    defs = importlib.import_module(EXTENSION).defs
    with suppress(defs.SchemaError, TypeError):
        schema: OpSchema = defs.get_schema(op_type, version, domain)
        return schema
    return None


def constant_facts(attribute: pb.AttributeProto) -> ValueFacts:
    value = walk.attribute_value(attribute)
    if isinstance(value, pb.TensorProto):
        return tensor_facts(value)
    if isinstance(value, pb.SparseTensorProto):
        return ValueFacts(value.values.data_type, tuple(value.dims))
    element = (
        _T.INT64
        if "int" in attribute.name
        else _T.FLOAT
        if "float" in attribute.name
        else _T.STRING
    )
    dims, content = ((len(value),), tuple(value)) if isinstance(value, list) else ((), (value,))
    followed = element != _T.STRING and len(content) <= shape_math.SMALL
    fact = ValueFacts(element, dims)
    return _with_content(fact, content) if followed else fact


def schema_of(node: pb.NodeProto, opsets: Opsets) -> OpSchema | None:
    domain = walk.domain(node.domain)
    version = dict(opsets).get(domain, 0)
    if walk.is_op(node, "LayerNormalization"):  # onnxruntime's fusions write it into any opset
        version = max(version, 17)
    return _schema(node.op_type, version, domain)


def by_onnx(
    node: pb.NodeProto, known: Mapping[str, ValueFacts], opsets: Opsets
) -> tuple[list[ValueFacts], bool]:
    """Return what onnx infers from the values that a node reads, and whether their shapes clash."""
    schema, results = schema_of(node, opsets), [ValueFacts()] * len(node.output)
    if schema is None or not all(fact.typed for fact in known.values()):
        return results, False
    # What onnx.shape_inference.infer_node_outputs calls, which would need the whole package.
    infer: Callable[..., dict[str, bytes]] = schema._infer_node_outputs
    data = {
        name: to_tensor(shape_math.array(fact), fact.element).SerializeToString()
        for name, fact in known.items()
        if fact.exact
    }
    symbols = {
        dim for fact in known.values() for dim in fact.dims or () if not isinstance(dim, int)
    }
    tokens: dict[Dim, Dim] = {dim: f"graphcut#{n}" for n, dim in enumerate(symbols - {None})}
    back = {token: dim for dim, token in tokens.items()}
    for shapes in (True, False):  # where shapes clash, element types may still follow
        types = {
            name: (_renamed(fact, tokens) if shapes else without_shape(fact))
            .type_proto()
            .SerializeToString()
            for name, fact in known.items()
        }
        with suppress(Exception):  # onnx's C++ errors arrive as many types
            found = infer(
                node.SerializeToString(),
                types,
                data if shapes else {},
                {},
                dict(opsets),
                pb.IR_VERSION,
            )
            protos = (pb.TypeProto.FromString(found.get(name, b"")) for name in node.output)
            return [_renamed(facts_of(proto), back) for proto in protos], not shapes
    return results, True


def _renamed(fact: ValueFacts, names: Mapping[Dim, Dim]) -> ValueFacts:
    """Replace symbolic dims by `names`. Those inside a sequence or optional become unknown."""
    if fact.other:
        proto = fact.type_proto()
        for dim in innermost(proto).tensor_type.shape.dim:
            dim.ClearField("dim_param")
        return facts_of(proto)
    dims = fact.dims and tuple(dim if isinstance(dim, int) else names.get(dim) for dim in fact.dims)
    return fact._replace(dims=dims)


def without_shape(fact: ValueFacts) -> ValueFacts:
    """Return only the type, also of the tensors inside a sequence or optional."""
    if not fact.other:
        return ValueFacts(fact.element)
    proto = fact.type_proto()
    if (inner := innermost(proto)).HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")
    return facts_of(proto)


def node_facts(
    node: pb.NodeProto, given: Sequence[ValueFacts], opsets: Opsets, concrete: bool
) -> tuple[list[ValueFacts], bool]:
    """Return the facts of a node that has no body, and whether its operands' shapes clash."""
    known = {name: fact for name, fact in zip(node.input, given, strict=True) if name}
    if walk.is_op(node, "SequenceInsert") and len(given) > 1 and given[0].empty:
        inserted = pb.TypeProto(sequence_type={"elem_type": given[1].type_proto()})
        known[node.input[0]] = _renamed(facts_of(inserted), {}) if given[1].element else given[0]
    results, conflict = by_onnx(node, known, opsets)
    if walk.is_op(node, "SequenceEmpty"):
        return [fact._replace(empty=fact.typed) for fact in results], conflict
    if results and node.domain in walk.ONNX_DOMAINS and node.op_type in sequences.RULES:
        with suppress(*_NONSENSE):
            results[0] = sequences.RULES[node.op_type](node, given, results[0])
    if rule := op_of(node).shape:
        try:
            ruled = rule(node, given) if is_reviewed(node) else list(map(without_shape, results))
        except _NONSENSE:
            ruled = [ValueFacts()] * len(results)
        for at, (inferred, fact) in enumerate(zip(results, ruled, strict=False)):
            dims = fact.dims if concrete else _undisputed(fact.dims, inferred.dims)
            results[at] = ValueFacts(inferred.element or fact.element, dims)
        conflict |= concrete and _window_too_large(node, list(known.values()), results)
    if node.domain in walk.ONNX_DOMAINS and results and results[0].element:
        with suppress(*_NONSENSE):
            found = shape_math.contents(node, given, results, dict(opsets)) or ()
            for at, content in enumerate(found):
                if (shape := results[at].shape) is not None and math.prod(shape) == len(content):
                    results[at] = _with_content(results[at], content)
    return results, conflict


def _window_too_large(
    node: pb.NodeProto, operands: Sequence[ValueFacts], results: Sequence[ValueFacts]
) -> bool:
    """Say whether a convolution or pooling leaves nothing of its input, which onnx lets pass."""
    slides = node.op_type == "Conv" or walk.attribute(node, "kernel_shape")
    return bool(slides and results and all(f.size for f in operands) and not results[0].size)


def _undisputed(
    dims: tuple[Dim, ...] | None, inferred: tuple[Dim, ...] | None
) -> tuple[Dim, ...] | None:
    """Forget sizes on which onnx and onnxruntime's CPU kernel differ: a runtime may use either."""
    if dims is None or inferred is None:
        return dims
    if len(dims) != len(inferred):
        return None
    return tuple(
        None if isinstance(ours, int) and isinstance(theirs, int) and ours != theirs else ours
        for ours, theirs in zip(dims, inferred, strict=True)
    )

"""Bringing a model to another opset, and to another IR version."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.builder import opset_of
from graphcut.ir.functions import FUNCTION_INFO_IR, FUNCTIONS_IR
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import ELEMENT_TYPES, element_of, type_name
from graphcut.passes.convert.report import Refused, refusal_lines
from graphcut.passes.pipeline import PassContext
from graphcut.units import count

#: The most nodes that a refusal names for one reason.
MOST_NAMED = 1000
#: The IR version that brought each element type that came late.
_TYPE_IR = {
    ELEMENT_TYPES[name]: version
    for version, names in {
        4: "bfloat16",
        9: "float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz",
        10: "int4 uint4",
        11: "float4e2m1",
        12: "float8e8m0",
        13: "int2 uint2",
        14: "float6e2m3 float6e3m2",
    }.items()
    for name in names.split()
    if name in ELEMENT_TYPES
}
#: Steps between opsets start here. onnx's converter brings older models this far.
_FIRST_STEP = 7


def at_opset(model: Model, opset: int, context: PassContext) -> Model:
    """Return the model at `opset`, with its signature and names, or raise `InputError`.

    The IR version rises if the opset needs that, and never falls.
    """
    if opset_of(model.proto) == opset:
        return model
    from graphcut.passes.convert.legalise import Target
    from graphcut.passes.convert.lower import lowered
    from graphcut.passes.sort import Sort

    model = modernised(Sort().apply(model, context).model)
    done = lowered(model, Target(opset), context)
    if done.left:
        raise InputError(opset_refusal(done.left, opset))
    return at_ir_version(done.model, max(model.proto.ir_version, usual_ir_version(done.model)))


def modernised(model: Model) -> Model:
    """Bring a model of a very old opset to one from which steps lead on."""
    if not 0 < opset_of(model.proto) < _FIRST_STEP:
        return at_ir_version(model, max(model.proto.ir_version, 4))
    from onnx import version_converter

    try:
        proto = version_converter.convert_version(model.proto, _FIRST_STEP)
    except Exception as error:  # onnx's C++ errors arrive as many types
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f"onnx cannot convert opset {opset_of(model.proto)}: {cause}") from None
    return at_ir_version(Model(proto), max(proto.ir_version, 4))


def opset_refusal(left: Sequence[Refused], opset: int) -> str:
    lines = [f"{count(len(left), 'node')} cannot be written in opset {opset}"]
    lines += refusal_lines(left, MOST_NAMED)
    if all(each.lowest_opset for each in left):
        lowest = max(each.lowest_opset or 0 for each in left)
        lines.append(f"the lowest opset that would work is {lowest}")
    return "\n".join(lines)


def usual_ir_version(model: Model) -> int:
    """Return the IR version that came with the model's opsets."""
    from onnx import helper

    used = {walk.domain(node.domain) for node in walk.all_nodes(model.proto)} | {""}
    opsets = [opset for opset in model.proto.opset_import if walk.domain(opset.domain) in used]
    return helper.find_min_ir_version_for(opsets, ignore_unknown=True)


def ir_needs(model: Model) -> Iterator[tuple[int, str]]:
    """Yield what the model has that an older IR version lacks, with the version that it needs."""
    proto = model.proto
    graphs = [g.owner for g in model.graphs() if isinstance(g.owner, pb.GraphProto)]
    types = [value.type for graph in graphs for value in (*graph.input, *graph.output)]
    elements = {tensor.data_type for tensor, _ in walk.all_tensors(proto)}
    elements.update(map(element_of, types))
    nodes = list(walk.all_nodes(proto))
    elements.update(walk.attribute(node, "to") for node in nodes if walk.is_op(node, "Cast"))
    for element in sorted(elements & _TYPE_IR.keys()):
        yield _TYPE_IR[element], f"it has {type_name(element)} tensors"
    features = [
        (4, "it has weights that are no inputs", any(graph.initializer for graph in graphs)),
        (5, "it has quantisation annotations", any(g.quantization_annotation for g in graphs)),
        (6, "it has sparse weights", any(graph.sparse_initializer for graph in graphs)),
        (7, "it has training_info", proto.training_info),
        (8, "it has optional values", any(kind.HasField("optional_type") for kind in types)),
        (11, "it has device configurations", proto.configuration),
    ]
    yield from ((version, reason) for version, reason, present in features if present)


def functions_ir_version(model: Model) -> int:
    """Return the IR version that the model's functions need; 0 if it has none."""
    functions = model.proto.functions
    if any(function.overload or function.value_info for function in functions):
        return FUNCTION_INFO_IR
    has_defaults = any(function.attribute_proto for function in functions)
    return FUNCTIONS_IR + has_defaults if functions else 0


def at_ir_version(model: Model, version: int) -> Model:
    if model.proto.ir_version == version:
        return model
    edit = Rewriter(model)
    edit.set_ir_version(version)
    return edit.finish()

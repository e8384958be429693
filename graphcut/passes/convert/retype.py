"""Computing a node in another type, between casts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphcut.ir.ops import op_of
from graphcut.ir.ops.lower.site import HALVES, Refusal, Site, T, Value, require
from graphcut.passes.convert.ranges import MODULAR, Ranges
from graphcut.passes.convert.schemas import formals

if TYPE_CHECKING:
    from onnx.defs import OpSchema

NARROWED = "narrowed to int32"
_SMALL_INTEGERS = (T.BOOL, T.INT8, T.UINT8, T.INT16, T.UINT16)
#: On small integers, these give the same in int32 and, but for the modular ones, in float32.
_EXACT = """Abs ArgMax ArgMin Clip Equal GatherElements GatherND Greater GreaterOrEqual Less
    LessOrEqual Max MaxPool Min Pad ReduceMax ReduceMin Relu Tile TopK Trilu""".split()


def narrowed(site: Site, schema: OpSchema | None, ranges: Ranges) -> list[Value | None]:
    """Compute in int32 what is in int64."""
    node, (inputs, outputs) = site.node, _of_type(site, schema, T.INT64)
    if node.op_type == "Cast" and site.result.element == T.INT64:
        require(ranges.span(node.input[0]).fits, "its values may not fit in int32")
        site.emitter.note(NARROWED)
        return [site.same_one(to=T.INT32).cast(T.INT64)]
    require(inputs, "")
    only_results = outputs and (node.op_type in MODULAR or op_of(node).moves)
    names = outputs if only_results else [*inputs, *outputs]
    require(all(ranges.span(name).fits for name in names), "its values may not fit in int32")
    site.emitter.note(NARROWED)
    return _between_casts(site, inputs, outputs, T.INT32)


def widened(site: Site, schema: OpSchema | None) -> list[Value | None]:
    """Compute in 32 bits what is in fewer."""
    node = site.node
    require(node.input and node.op_type not in ("Cast", "CastLike", "BitCast"), "")
    element = site.emitter.facts(node.input[node.op_type == "Where"]).element
    inputs, outputs = _of_type(site, schema, element)
    require(inputs and not op_of(node).quantisation, "")
    if element in HALVES:
        return _between_casts(site, inputs, outputs, T.FLOAT)
    exact = node.op_type in _EXACT or op_of(node).moves
    require(element in _SMALL_INTEGERS and (exact or node.op_type in (*MODULAR, "Div")), "")
    require(element == T.BOOL or 0 not in (site[0].facts.dims or ()), "")
    require(schema, "")
    floats_only = node.op_type in ("Clip", "MaxPool", "Relu")
    return _between_casts(site, inputs, outputs, T.FLOAT if floats_only else T.INT32)


def _of_type(site: Site, schema: OpSchema | None, element: int) -> tuple[list[str], list[str]]:
    """Return the inputs and outputs of `element` that share a type variable with the first input
    or an output."""
    if schema is None:
        raise Refusal("")
    node, facts = site.node, site.emitter.facts
    inputs = [
        pair for pair in formals(node.input, schema.inputs) if facts(pair[0]).element == element
    ]
    outputs = [p for p in formals(node.output, schema.outputs) if facts(p[0]).element == element]
    leading = [pair for pair in inputs[:1] if pair[0] == node.input[0]]
    variables = {formal.type_str for _, formal in (*leading, *outputs) if len(formal.types) > 1}
    if element in HALVES:
        variables = {formal.type_str for _, formal in inputs}
    variables &= {formal.type_str for _, formal in inputs}
    changed = [[n for n, f in pairs if f.type_str in variables] for pairs in (inputs, outputs)]
    return changed[0], changed[1]


def _between_casts(
    site: Site, inputs: list[str], outputs: list[str], element: int
) -> list[Value | None]:
    operands = [x.cast(element) if x and x.name in inputs else x for x in site.inputs]
    results = site.same(*operands)
    for position, name in enumerate(site.node.output):
        if name in outputs and (result := results[position]):
            original = site.emitter.facts(name).element
            # The maximum of no elements is the lowest int32, which must become false.
            results[position] = result > 0 if original == T.BOOL else result.cast(original)
    return results

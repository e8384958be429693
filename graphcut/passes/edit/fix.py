"""`--fix`: mending the faults that have only one cure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from graphcut.analysis.faults import is_incomplete, is_stale, is_unsorted
from graphcut.analysis.infer import ANONYMOUS, symbolic_facts
from graphcut.analysis.reachable import Reached, reachable
from graphcut.errors import some
from graphcut.ir import walk
from graphcut.ir.contents import Contents
from graphcut.ir.model import Model
from graphcut.ir.node_names import with_unique_node_names
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.stored import loaded, make_inline, stored, tensor_bytes
from graphcut.ir.values import ValueFacts, facts_of
from graphcut.passes.pipeline import PassContext
from graphcut.passes.sort import Sort
from graphcut.units import count

#: onnx's inference reads the elements of shapes and axes, which are no larger than this.
_SHAPE_BYTES = 1024


def drop_duplicates(proto: pb.ModelProto) -> list[str]:
    """Remove what is defined twice alike, from a protobuf that cannot be indexed until then."""
    contents, found = Contents(), dict[str, list[str]]()

    def drop(
        noun: str, items: Any, name: Callable[[Any], str], content: Callable[[Any], object]
    ) -> None:
        uses, seen = Counter(map(name, items)), set[object]()

        def is_repeat(item: Any) -> bool:
            if uses[name(item)] < 2 or not name(item):
                return False
            if repeated := (key := (name(item), content(item))) in seen:
                found.setdefault(noun, []).append(name(item))
            seen.add(key)
            return repeated

        walk.drop(items, is_repeat)

    for graph in reversed([proto.graph, *walk.nested_bodies(proto.graph.node)]):
        drop("weight", graph.initializer, walk.weight_name, contents.of_weight)
        drop("weight", graph.sparse_initializer, walk.weight_name, contents.of_weight)
        drop("node", graph.node, walk.first_output, contents.of_node)
    drop("input", proto.graph.input, lambda v: v.name, lambda v: v.type.SerializeToString())
    return [_listed(names, f"identical duplicate {noun}") for noun, names in found.items()]


def _listed(names: list[str], noun: str) -> str:
    return f"{count(len(names), noun)}: {some(names, 3)}"


def fixed(model: Model, context: PassContext) -> tuple[Model, list[str]]:
    """Return the mended model, and what was wrong with it."""
    found = ["the order of the nodes"] * any(map(is_unsorted, model.graphs()))
    model, renamed = with_unique_node_names(model, ())
    found += [_listed(renamed, "duplicate node name")] * bool(renamed)
    edit = Rewriter(model)
    edit.unshadow()
    found += ["values in bodies that had the name of an outer one"] * (edit.finish() is not model)
    model = Sort().apply(edit.finish(), context).model
    model, declarations = _redeclared(model, context)
    edit = Rewriter(model)
    graphs = [graph for graph in model.graphs() if isinstance(graph.owner, pb.GraphProto)]
    if nameless := [graph for graph in graphs if not graph.owner.name]:
        found.append(count(len(nameless), "empty graph name"))
        for graph in nameless:
            edit.name_graph("main" if graph is model.index else edit.fresh("body"), graph)
    if (needed := _ir_version(model)) != (stated := model.proto.ir_version):
        edit.set_ir_version(needed)
        found.append(f"the IR version, which was {stated} and needs to be {needed}")
    return edit.finish(), found + declarations


def _ir_version(model: Model) -> int:
    """Return the lowest IR version that will do. Below 4, a weight must be an input too."""
    from graphcut.passes.convert.opset import functions_ir_version, ir_needs, usual_ir_version

    stated = model.proto.ir_version
    if stated < 4:
        listed = {value.name for value in model.graph.input}
        return stated if stated and listed.issuperset(walk.weight_names(model.graph)) else 4
    needs = (version for version, _ in ir_needs(model))
    return min(stated, max(4, usual_ir_version(model), functions_ir_version(model), *needs))


def _redeclared(model: Model, context: PassContext) -> tuple[Model, list[str]]:
    untyped = [value.name for value in model.graph.output if not value.type.ByteSize()]
    facts = context.probe.types.typed(model, untyped) if untyped else symbolic_facts(model)
    dims = (dim for value in model.feedable for dim in facts_of(value.type).dims or ())
    names = {dim for dim in dims if isinstance(dim, str) and dim not in ANONYMOUS}
    edit, found = Rewriter(model), dict[str, list[str]]()
    for graph in reachable(model, facts):
        for kind, name in _redeclare(edit, graph, names):
            found.setdefault(kind, []).append(name)
    return edit.finish(), [_listed(each, f"{kind} declaration") for kind, each in found.items()]


def _redeclare(edit: Rewriter, graph: Reached, names: set[str]) -> list[tuple[str, str]]:
    """Mend one graph's declarations. Return the kind of each fault, with its value."""
    index, found = graph.index, []
    owner, uses = index.owner, Counter(value.name for value in index.owner.value_info)
    outputs = list(owner.output) if isinstance(owner, pb.GraphProto) else []
    restated: dict[str, pb.ValueInfoProto | None] = {}
    for value in owner.value_info:
        if value.name not in index.ids:
            found.append(("unused", value.name))
            restated[value.name] = None
        elif (stale := is_stale(value, graph[value.name])) or uses[value.name] > 1:
            found.append(("stale" if stale else "duplicate", value.name))
            restated[value.name] = _restated(value, graph[value.name], names)
    if restated:
        edit.undeclare(restated.keys(), index)
        returned = {value.name for value in outputs}
        edit.declare((v for name, v in restated.items() if v and name not in returned), index)
    for at, value in enumerate(outputs):
        missing = index is edit.source.index and is_incomplete(value)
        if missing or is_stale(value, graph[value.name]):
            outputs[at] = _restated(value, graph[value.name], names)
            found += [("missing" if missing else "stale", value.name)] * (outputs[at] != value)
    if found and outputs:
        edit.set_outputs(outputs, index)
    return list(dict.fromkeys(found))


def _restated(value: pb.ValueInfoProto, proved: ValueFacts, names: set[str]) -> pb.ValueInfoProto:
    """Return a declaration with what is proved, and with the names that it has for the rest."""
    old, value = facts_of(value.type), walk.copied(value)
    if proved.dims is not None:
        stated = old.dims if len(old.dims or ()) == len(proved.dims) else None
        pairs = zip(proved.dims, stated or [None] * len(proved.dims), strict=True)
        dims = (
            d if isinstance(d, int) or d in names else s if isinstance(s, str) else None
            for d, s in pairs
        )
        proved = proved._replace(dims=tuple(dims))
    if proved.typed:
        value.type.CopyFrom(proved.type_proto())
    return value


def checker_errors(model: Model) -> list[str]:
    """Return what onnx's full checker objects to. It stops at the first fault that it finds."""
    import onnx

    proto = model.as_written()
    for tensor, _ in walk.all_tensors(proto):
        if stored(tensor) and tensor_bytes(tensor) <= _SHAPE_BYTES:
            tensor.raw_data = loaded(tensor).raw_data
            make_inline(tensor)
        elif stored(tensor):  # to onnx, a location that starts with # is in memory
            make_inline(tensor)
            tensor.ClearField("raw_data")
            tensor.data_location = tensor.EXTERNAL
            tensor.external_data.add(key="location", value="#weights")
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return [" ".join(str(error).split())]
    return []

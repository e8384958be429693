"""What the steps share: reading and changing the signature, and removing what they leave unread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphcut.analysis.infer import symbolic_facts
from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.builder import opset_of
from graphcut.ir.dims import Dim
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import ValueFacts, facts_of, type_name

_INTEGER_CONSTANTS_OPSET = 9


def without_leftovers(before: Model, model: Model) -> Model:
    """What was dead before stays: removing that is `prune`'s job."""
    old, index = before.index, model.index
    live = old.dag.live()
    used = {old.names[v] for node in live for v in (*old.dag.reads[node], *old.dag.writes[node])}
    spared = [index.ids[name] for name in (old.ids.keys() - used) & index.ids.keys()]
    ordered = (value for node in index.dag.ordered for value in index.dag.writes[node])
    kept = index.dag.live([*spared, *ordered])
    needed = {index.names[value] for node in kept for value in index.dag.reads[node]}
    needed.update(model.output_names, (value.name for value in model.feedable))
    idle = {name for name in walk.weight_names(model.graph) if name in used and name not in needed}
    edit = Rewriter(model)
    edit.remove(node for number, node in enumerate(index.nodes) if number not in kept)
    edit.remove_weights(() if model.proto.training_info else idle)
    return edit.finish()


def signature_of(model: Model) -> dict[str, ValueFacts]:
    """Return the types of the inputs and outputs. An output's are inferred if it states none."""
    found = {value.name: facts_of(value.type) for value in (*model.graph.output, *model.inputs)}
    for name in model.output_names:
        if not (stated := found[name]).other and (not stated.element or stated.dims is None):
            proved = symbolic_facts(model)[name]
            found[name] = ValueFacts(stated.element or proved.element, proved.dims)
    return found


def declaration(
    old: pb.ValueInfoProto, element: int, dims: Sequence[Dim] | None
) -> pb.ValueInfoProto:
    """Return an input or an output with another type, and its name and notes."""
    value = walk.copied(old)
    value.type.CopyFrom(ValueFacts(element, None if dims is None else tuple(dims)).type_proto())
    return value


def stated_dims(value: pb.ValueInfoProto, fact: ValueFacts) -> tuple[Dim, ...] | None:
    """Return a value's dimensions under the names that the file has, placeholders included."""
    dims = value.type.tensor_type.shape.dim
    if fact.dims is None or len(dims) != len(fact.dims):
        return fact.dims
    return tuple(stated.dim_param or dim for stated, dim in zip(dims, fact.dims, strict=True))


def output_named(model: Model, name: str) -> pb.ValueInfoProto:
    for value in model.graph.output:
        if value.name == name:
            return value
    raise InputError(f"the model has no output '{name}'")


class Change(NamedTuple):
    """New values in place of an output. The first takes its name, and the old value is `source`."""

    output: str
    source: str
    values: Sequence[pb.ValueInfoProto]


def put_outputs(edit: Rewriter, changes: Sequence[Change]) -> None:
    graph, by_name = edit.source.graph, {change.output: change.values for change in changes}
    if both := [value.name for value in graph.input if value.name in by_name]:
        raise InputError(f"the output '{both[0]}' is an input too, so it cannot change")
    edit.set_outputs(value for old in graph.output for value in by_name.get(old.name, [old]))
    sources = {change.output: change.source for change in changes}
    edit.rename(sources | {change.values[0].name: change.output for change in changes})


def with_valid_constants(before: Model, model: Model) -> Model:
    """Before opset 9, a Constant holds only floats, so new integers become weights."""
    if opset_of(model.proto) >= _INTEGER_CONSTANTS_OPSET:
        return model
    edit = Rewriter(model)
    for node in model.index.nodes:
        tensor = walk.constant_tensor(node)
        if (
            tensor
            and "float" not in type_name(tensor.data_type)
            and node.output[0] not in before.index.ids
        ):
            edit.set_ir_version(max(model.proto.ir_version, 4))
            weight = walk.copied(tensor)
            weight.name = node.output[0]
            edit.remove([node])
            edit.add_weight(weight)
    return edit.finish()

"""One flat model from the parts of a split, with the original's signature and control edges."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.contract import Contract, Stage
from graphcut.ir.inline import PARTS_DOMAIN, end_nodes
from graphcut.ir.model import Model, store_control_edges
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import ValueFacts, facts_of
from graphcut.passes.merge.agreement import agreed_opsets, check_interfaces
from graphcut.passes.merge.report import Merged
from graphcut.passes.merge.union import Piece, Union
from graphcut.passes.pipeline import Outcome, PassContext, verify
from graphcut.storage.split_folder import SplitFolder

Warn = Callable[[str], None]
Edge = tuple[str, str]
_UNRECORDED = "is left out: no part reads it, and the folder has no parent to give its"


@dataclass(frozen=True)
class Merge:
    """Reports on a model that `merged` made, and promises that it computes what its parts do."""

    name: ClassVar[str] = "merge"
    report: Merged
    stages: tuple[Stage, ...]

    def apply(self, model: Model, context: PassContext) -> Outcome[Merged]:
        return Outcome(model, self.report, Contract(stages=self.stages))


def merged(split: SplitFolder, warn: Warn) -> Outcome[Merged]:
    proto = _shell(split, warn)
    graph = proto.graph
    check_interfaces(split, graph)
    _import_opsets(proto, agreed_opsets(split))
    proto.ir_version = max(part.proto.ir_version for part in split.parts)
    optional = {name for entry in split.manifest.parts for name in entry.optional_inputs}
    offered = {value.name for part in split.parts for value in part.feedable}
    if lost := sorted(optional - offered):
        warn(f"no part takes the optional input {some(map(repr, lost))} any more")
    inputs = {*split.manifest.inputs, *split.manifest.unread_inputs, *(optional & offered)}
    union = Union(split, inputs)
    edges = list(_control_edges(split, union, warn))
    union.add_to(proto)
    _settle_inputs(proto, split, inputs, warn)
    _describe(graph, split, union)
    store_control_edges(proto, edges)
    pins = (
        type(pin)(piece.new_values.get(pin, pin))
        for piece in union.pieces
        for pin in piece.model.pins
    )
    model = Model(proto, tuple(dict.fromkeys(pins)))
    verify(model, "merge")
    edit = Rewriter(model)
    edit.unshadow()  # a body may use a name that another part has
    report = Merged(
        parts=[entry.name for entry in split.manifest.parts],
        edited=split.edited,
        renamed=union.renamed,
        shared_nodes=union.shared_nodes,
        shared_weights=union.shared_weights,
        shared_bytes=union.shared_bytes,
    )
    return Outcome(edit.finish(), report)


def _shell(split: SplitFolder, warn: Warn) -> pb.ModelProto:
    """Return the original's metadata, inputs and outputs, from the best record that there is."""
    unedited = (
        p
        for e, p in zip(split.manifest.parts, split.parts, strict=True)
        if e.name not in split.edited
    )
    source = split.signature or split.parent or next(unedited, split.parts[0])
    proto = walk.copied(source.proto)
    graph = proto.graph
    for field in ("node", "initializer", "sparse_initializer", "quantization_annotation"):
        graph.ClearField(field)
    proto.ClearField("functions")
    if split.signature and split.parent:
        proto.training_info.extend(split.parent.proto.training_info)
    if split.signature:
        return proto
    graph.ClearField("value_info")
    walk.drop(proto.opset_import, lambda opset: opset.domain == PARTS_DOMAIN)
    if split.parent:
        return proto
    inputs = {value.name: value for part in reversed(split.parts) for value in part.graph.input}
    outputs = inputs | {value.name: value for part in split.parts for value in part.graph.output}
    if unknown := [name for name in split.manifest.outputs if name not in outputs]:
        raise InputError(f"the folder has no parent, and no part says what '{unknown[0]}' is")
    if unread := [name for name in split.manifest.inputs if name not in inputs]:
        warn(f"the input {some(map(repr, unread))} {_UNRECORDED} type")
    graph.ClearField("input")
    names = dict.fromkeys([*split.manifest.inputs, *inputs])
    graph.input.extend(
        inputs[name] for name in names if name in inputs and not _crosses(split, name)
    )
    graph.ClearField("output")
    graph.output.extend(outputs[name] for name in split.manifest.outputs)
    return proto


def _crosses(split: SplitFolder, name: str) -> bool:
    return any(name in entry.outputs and name not in entry.inputs for entry in split.manifest.parts)


def _import_opsets(proto: pb.ModelProto, versions: dict[str, int]) -> None:
    for opset in proto.opset_import:
        opset.version = versions.get(walk.domain(opset.domain), opset.version)
    have = {walk.domain(opset.domain) for opset in proto.opset_import}
    for domain, version in versions.items():
        if domain not in have:
            proto.opset_import.add(domain=domain, version=version)


def _settle_inputs(proto: pb.ModelProto, split: SplitFolder, inputs: set[str], warn: Warn) -> None:
    """Give unread inputs their defaults back. Before IR 4, list every weight as an input."""
    graph, unread = proto.graph, set(split.manifest.unread_inputs)
    for source in filter(None, (split.signature, split.parent)):
        unread.difference_update(walk.weight_names(graph))
        graph.initializer.extend(t for t in source.graph.initializer if t.name in unread)
    if lost := sorted(unread.difference(walk.weight_names(graph))):
        warn(f"the optional input {some(map(repr, lost))} {_UNRECORDED} default")
    weights = {t.name: t for t in graph.initializer} if proto.ir_version < 4 else {}
    walk.drop(graph.input, lambda v: v.name in lost or not (v.name in inputs or v.name in weights))
    listed = {value.name: value for value in graph.input}
    for name, tensor in weights.items():
        kind = ValueFacts(tensor.data_type, tuple(tensor.dims)).type_proto()
        (listed.get(name) or graph.input.add(name=name)).type.CopyFrom(kind)


def _describe(graph: pb.GraphProto, split: SplitFolder, union: Union) -> None:
    """Add the parts' value_info. Tools number the dimensions of each part from 0, and onnxruntime
    takes those of one name to be equal, so an edited part keeps only the inputs' names."""
    shared = {dim for value in graph.input for dim in facts_of(value.type).dims or ()}
    described = {value.name for value in (*graph.input, *graph.output, *graph.value_info)}
    defined = {name for node in graph.node for name in node.output}.union(walk.weight_names(graph))
    for piece in union.pieces:
        trusted = piece.entry.name not in split.edited and (split.parent or piece.entry.crc32)
        for value in piece.proto.graph.value_info:
            if value.name in defined and value.name not in described:
                described.add(value.name)
                for dim in () if trusted else value.type.tensor_type.shape.dim:
                    if dim.HasField("dim_param") and dim.dim_param not in shared:
                        dim.ClearField("dim_param")
                graph.value_info.append(value)


def _control_edges(split: SplitFolder, union: Union, warn: Warn) -> Iterator[Edge]:
    """Yield the edges within parts and between them, in the original's order."""
    recorded = split.signature.control_edges if split.signature else []
    pieces = {piece.entry.name: piece for piece in union.pieces}
    nodes = {name: {node.name for node in p.model.graph.node} for name, p in pieces.items()}
    found: list[tuple[Edge, Edge]] = []

    def add(edge: Edge, before: Piece, after: Piece) -> None:
        pairs = zip((before, after), edge, strict=True)
        first, second = (piece.new_nodes.get(name, name) for piece, name in pairs)
        found.append((edge, (first, second)))

    for name, piece in pieces.items():
        for edge in piece.model.control_edges:
            add(edge, piece, piece)
        for earlier in piece.entry.after:
            exact = [(a, b) for a, b in recorded if a in nodes[earlier] and b in nodes[name]]
            for edge in exact:
                add(edge, pieces[earlier], piece)
            lost = (
                (a, b)
                for a, b in recorded
                if (a in nodes[earlier] or b in nodes[name])
                and not all(any(end in have for have in nodes.values()) for end in (a, b))
            )
            if not exact or any(lost):
                warn(
                    f"the nodes of the control edge from part '{earlier}' to part '{name}' are "
                    "not on record, so all of the one runs before all of the other"
                )
                found += [(edge, edge) for edge in _between(pieces[earlier], piece, union)]
    rank = {edge: at for at, edge in enumerate(recorded)}
    return (edge for _, edge in sorted(found, key=lambda pair: rank.get(pair[0], len(rank))))


def _between(before: Piece, after: Piece, union: Union) -> list[Edge]:
    """Return edges from the last nodes of one part to the first of another."""
    ends = []
    for piece, side in ((before, 1), (after, 0)):
        constant = piece.model.constant_nodes()
        numbers = [node for node in piece.nodes if not constant[node]] or piece.nodes
        nodes = end_nodes([piece.proto.graph.node[number] for number in numbers])[side]
        for node in nodes:
            node.name = node.name or union.fresh(f"{piece.entry.name}/{node.op_type}")
        ends.append([node.name for node in nodes])
    return [(first, second) for first in ends[0] for second in ends[1]]

"""One flat model from the parts of a split, with the original's signature and control edges."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from graphcut.analysis.order import default_order
from graphcut.errors import some
from graphcut.ir import walk
from graphcut.ir.contract import Contract, Stage
from graphcut.ir.draft import end_nodes
from graphcut.ir.model import Model, store_control_edges
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter, permuted
from graphcut.ir.values import ValueFacts
from graphcut.passes.merge.agreement import check_interfaces, check_opsets, used_opsets
from graphcut.passes.merge.report import Merged
from graphcut.passes.merge.union import Piece, Union
from graphcut.passes.pipeline import Outcome, PassContext, verify
from graphcut.storage.split_folder import SplitFolder

Warn = Callable[[str], None]
Edge = tuple[str, str]
#: From this IR version on, a weight need not be listed as an input.
_FREE_WEIGHTS_IR = 4


@dataclass(frozen=True)
class Merge:
    """Reports on a model that `merged` made, and promises that it computes what its parts do."""

    name: ClassVar[str] = "merge"
    report: Merged
    stages: tuple[Stage, ...]

    def apply(self, model: Model, context: PassContext) -> Outcome[Merged]:
        return Outcome(model, self.report, Contract(stages=self.stages))


def merged(split: SplitFolder, warn: Warn, by_content: bool = False) -> Outcome[Merged]:
    """With `by_content`, equal weights of different parts are shared whatever their names."""
    check_interfaces(split)
    check_opsets(split)
    for loss in split.losses:
        warn(loss)
    model, union = _united(split, warn, by_content)
    report = Merged(
        parts=[entry.name for entry in split.manifest.parts],
        edited=split.edited,
        renamed=union.renamed,
        shared_nodes=union.shared_nodes,
        shared_weights=union.shared_weights,
        shared_bytes=union.shared_bytes,
    )
    return Outcome(model, report)


def as_they_run(split: SplitFolder) -> tuple[Model, list[Model]]:
    """Return one graph for figures of the whole, and the parts under the names that it gives."""
    in_order = [permuted(part, default_order(part)).with_pins(part.pins) for part in split.parts]
    model, union = _united(replace(split, parts=in_order), lambda _: None, by_content=False)
    parts = []
    for part, piece in zip(split.parts, union.pieces, strict=True):
        edit = Rewriter(part)
        if piece.new_values:
            edit.rename(piece.new_values)
        parts.append(edit.finish())
    return model, parts


def _united(split: SplitFolder, warn: Warn, by_content: bool) -> tuple[Model, Union]:
    signature, ir_version = split.signature, max(part.proto.ir_version for part in split.parts)
    edit = Rewriter(_blank(signature, max(ir_version, _FREE_WEIGHTS_IR)))
    for domain, version in used_opsets(split.parts).items():
        edit.set_opset(version, domain)
    inputs = _input_names(split, warn)
    union = Union(split, inputs, edit, by_content)
    edit.set_control_edges(_control_edges(split, union, warn))
    union.import_all()
    for default in signature.graph.initializer:
        edit.add_weight(default)
    edit.set_inputs(value for value in signature.graph.input if value.name in inputs)
    edit.set_outputs(signature.graph.output)
    edit.declare(signature.graph.value_info)
    pins = (
        type(pin)(piece.new_values.get(pin, pin))
        for piece in union.pieces
        for pin in piece.model.pins
    )
    model = edit.finish(dict.fromkeys(pins))
    verify(model, "merge")
    edit = Rewriter(model)
    edit.unshadow()  # a body may use a name that a later part has
    if ir_version < _FREE_WEIGHTS_IR:
        edit.set_ir_version(ir_version)
        edit.set_inputs(_with_weights(model, signature))
    return edit.finish(), union


def _blank(signature: Model, ir_version: int) -> Model:
    """Return a model with the signature's metadata, and an empty graph."""
    proto = walk.copied(signature.proto)
    for field in ("input", "output", "initializer", "value_info"):
        proto.graph.ClearField(field)
    proto.ir_version = ir_version
    store_control_edges(proto, [])
    return Model(proto)


def _input_names(split: SplitFolder, warn: Warn) -> set[str]:
    optional = {name for entry in split.manifest.parts for name in entry.optional_inputs}
    offered = {value.name for part in split.parts for value in part.feedable}
    if lost := sorted(optional - offered):
        warn(f"no part takes the optional input {some(map(repr, lost))} any more")
    return {*split.manifest.inputs, *split.manifest.unread_inputs, *(optional & offered)}


def _with_weights(model: Model, signature: Model) -> list[pb.ValueInfoProto]:
    """Return the inputs and all weights, as old IR versions list them, in the original's order."""
    values = {value.name: value for value in model.graph.input}
    for tensor in model.graph.initializer:
        kind = ValueFacts(tensor.data_type, tuple(tensor.dims)).type_proto()
        values[tensor.name] = pb.ValueInfoProto(name=tensor.name, type=kind)
    names = dict.fromkeys([*(value.name for value in signature.graph.input), *values])
    return [values[name] for name in names if name in values]


def _control_edges(split: SplitFolder, union: Union, warn: Warn) -> Iterator[Edge]:
    """Yield the edges within parts and between them, in the original's order."""
    recorded = split.signature.control_edges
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
        nodes = end_nodes([piece.graph.node[number] for number in numbers])[side]
        for node in nodes:
            node.name = node.name or union.fresh(f"{piece.entry.name}/{node.op_type}")
        ends.append([node.name for node in nodes])
    return [(first, second) for first in ends[0] for second in ends[1]]

"""The parent of a split: the original's signature, and one function call for each part."""

from __future__ import annotations

from collections.abc import Sequence

from graphcut.analysis.footprint import default_order, pin_for, pinned_nodes
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.passes.pin import make_loadable, warn_unenforced
from graphcut.passes.pipeline import Piece, Work, verify
from graphcut.storage.manifest import file_stems

DOMAIN = "graphcut.parts"
_FUNCTIONS_IR, _FUNCTION_INFO_IR = 8, 10


def build_parent(work: Work, pin: bool) -> Model:
    assert work.whole
    parent = Model(work.whole.copy().proto)
    proto, graph = parent.proto, parent.graph
    graph.ClearField("node")
    if proto.ir_version >= 4:  # raising IR 3 would make its weights overridable inputs
        proto.ir_version = max(proto.ir_version, _FUNCTIONS_IR)
    opsets = list(proto.opset_import)
    if all(opset.domain != DOMAIN for opset in opsets):
        proto.opset_import.add(domain=DOMAIN, version=1)

    edges = [(before, piece.name) for piece in work.pieces for before in piece.after]
    ordered = pin and bool(edges or any(piece.model.pins for piece in work.pieces))
    pins = _hoisted_pins(work) if ordered else [[] for _ in work.pieces]
    taken = {function.name for function in proto.functions}
    defined = set(walk.weight_names(graph)).union(value.name for value in graph.input)
    stems = file_stems(piece.name for piece in work.pieces)
    for piece, stem, pinned in zip(work.pieces, stems, pins, strict=True):
        name = walk.fresh(stem, taken)
        taken.add(name)
        index = piece.model.index
        dag = index.dag
        inputs = [
            index.names[v]
            for v in dict.fromkeys(v for vs in dag.reads for v in vs)
            if dag.producer[v] < 0
        ]
        results = dict.fromkeys([*piece.model.output_names, *pinned])
        outputs = [n for n in results if dag.producer[index.ids[n]] >= 0 and n not in defined]
        defined.update(outputs)
        function = proto.functions.add(
            name=name,
            domain=DOMAIN,
            input=inputs,
            output=outputs,
            node=index.nodes,
            opset_import=opsets,
        )
        if proto.ir_version >= _FUNCTION_INFO_IR:
            function.value_info.extend(
                v for v in piece.model.graph.value_info if v.name not in defined
            )
        call = graph.node.add(
            name=piece.name, op_type=name, domain=DOMAIN, input=inputs, output=outputs
        )
        call.metadata_props.extend(_agreed(index.nodes))
    walk.drop(graph.value_info, lambda value: value.name not in defined)
    # onnx cannot infer a cut value's type after a contrib op, so the parent states it too.
    stated = {value.name for value in (*graph.value_info, *graph.input, *graph.output)}
    cuts = {value.name: value for piece in work.pieces for value in piece.model.inputs}
    graph.value_info.extend(value for name, value in cuts.items() if name not in stated)
    _rename_overloads(proto)
    parent.set_control_edges(edges)
    parent.set_pins(dict.fromkeys(name for pinned in pins for name in pinned))
    verify(parent, "parent")
    parent.forget()
    if ordered:
        make_loadable(parent, work)
        kept = set(parent.pins)
        loose = {
            piece.name
            for piece, pinned in zip(work.pieces, pins, strict=True)
            if _loose(piece, kept)
        }
        warn_unenforced(work, [edge for edge in edges if edge[0] in loose])
    return parent


def _hoisted_pins(work: Work) -> list[list[str]]:
    """Return, for each part, the tensors whose pins make all of it run, in its own order.

    Pins inside the functions would not do: onnxruntime would start with the last part's.
    """
    assert work.whole
    copied = {
        work.whole.index.names[value]
        for values, fixed in zip(
            work.whole.index.dag.writes, work.whole.constant_nodes(), strict=True
        )
        for value in values
        if fixed
    }
    wanted = []
    for piece in work.pieces:
        ends = {*pinned_nodes(piece.model), *piece.model.index.dag.leaves()}
        wanted.append([node for node in default_order(piece.model) if node in ends])
    pairs = list(zip((piece.model.index for piece in work.pieces), wanted, strict=True))
    facts = work.probe.typed(
        [n for index, nodes in pairs for node in nodes for n in index.nodes[node].output]
    )
    return [
        [name for node in nodes if (name := pin_for(index, node, facts)) and name not in copied]
        for index, nodes in pairs
    ]


def _loose(piece: Piece, pinned: set[str]) -> bool:
    """Say whether some node of a part is held by no pin."""
    index = piece.model.index
    ends = (leaf for leaf in index.dag.leaves() if index.dag.reads[leaf])
    return any(pinned.isdisjoint(index.nodes[leaf].output) for leaf in ends)


def _agreed(nodes: Sequence[pb.NodeProto]) -> list[pb.StringStringEntryProto]:
    """Return the metadata that all of a part's nodes have in common."""
    shared = list(nodes[0].metadata_props)
    for node in nodes[1:] if shared else ():
        shared = [entry for entry in shared if entry in node.metadata_props]
    return shared


def _rename_overloads(proto: pb.ModelProto) -> None:
    """onnxruntime does not find an overload from inside a function, so give each its own name."""
    taken = {function.name for function in proto.functions}
    new_names = {}
    for function in proto.functions:
        if function.overload:
            name = walk.fresh(f"{function.name}_{function.overload}", taken)
            taken.add(name)
            new_names[walk.function_key(function)] = name
            function.name = name
            function.ClearField("overload")
    for node in walk.all_nodes(proto) if new_names else ():
        if walk.callee(node) in new_names:
            node.op_type = new_names[walk.callee(node)]
            node.ClearField("overload")

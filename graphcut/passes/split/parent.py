"""The parent of a split: the original's signature, and one function call for each part."""

from __future__ import annotations

from collections.abc import Sequence

from graphcut.analysis.order import default_order, pin_for, pinned_nodes
from graphcut.ir import walk
from graphcut.ir.facts import FactStore
from graphcut.ir.functions import FUNCTION_INFO_IR, FUNCTIONS_IR, rename_functions
from graphcut.ir.inline import PARTS_DOMAIN
from graphcut.ir.model import Model, store_control_edges
from graphcut.ir.proto import pb
from graphcut.passes.pin import UnenforcedError, made_loadable, warn_across
from graphcut.passes.pipeline import PassContext, verify
from graphcut.passes.split.cut import PartModel, Split
from graphcut.storage.manifest import file_stems


def build_parent(split: Split, context: PassContext, pin: bool) -> Model:
    proto = walk.copied(split.whole.proto)
    graph = proto.graph
    graph.ClearField("node")
    if proto.ir_version >= 4:  # raising IR 3 would make its weights overridable inputs
        proto.ir_version = max(proto.ir_version, FUNCTIONS_IR)
    opsets = list(proto.opset_import)
    if all(opset.domain != PARTS_DOMAIN for opset in opsets):
        proto.opset_import.add(domain=PARTS_DOMAIN, version=1)

    edges = [(before, part.name) for part in split.parts for before in part.after]
    device = {part.name: part.device for part in split.parts}
    warn_across(context, [(a, b) for a, b in edges if device[a] != device[b]])
    ordered = pin and bool(edges or any(part.model.pins for part in split.parts))
    pins = _hoisted_pins(split, context) if ordered else [[] for _ in split.parts]
    taken = {function.name for function in proto.functions}
    defined = set(walk.weight_names(graph)).union(value.name for value in graph.input)
    stems = file_stems(part.name for part in split.parts)
    for part, stem, pinned in zip(split.parts, stems, pins, strict=True):
        name = walk.fresh(stem, taken)
        taken.add(name)
        index = part.model.index
        dag = index.dag
        inputs = [
            index.names[v]
            for v in dict.fromkeys(v for vs in dag.reads for v in vs)
            if dag.producer[v] < 0
        ]
        results = dict.fromkeys([*part.model.output_names, *pinned])
        outputs = [n for n in results if dag.producer[index.ids[n]] >= 0 and n not in defined]
        defined.update(outputs)
        function = proto.functions.add(
            name=name,
            domain=PARTS_DOMAIN,
            input=inputs,
            output=outputs,
            node=index.nodes,
            opset_import=opsets,
        )
        if proto.ir_version >= FUNCTION_INFO_IR:
            function.value_info.extend(
                v for v in part.model.graph.value_info if v.name not in defined
            )
        call = graph.node.add(
            name=part.name, op_type=name, domain=PARTS_DOMAIN, input=inputs, output=outputs
        )
        call.metadata_props.extend(_agreed(index.nodes))
    walk.drop(graph.value_info, lambda value: value.name not in defined)
    # onnx cannot infer a cut value's type after a contrib op, so the parent states it too.
    stated = {value.name for value in (*graph.value_info, *graph.input, *graph.output)}
    cuts = {value.name: value for part in split.parts for value in part.model.inputs}
    graph.value_info.extend(value for name, value in cuts.items() if name not in stated)
    _rename_overloads(proto)
    store_control_edges(proto, edges)
    all_pins = tuple(dict.fromkeys(name for pinned in pins for name in pinned))
    parent = Model(proto, all_pins, facts=FactStore(split.whole.facts))
    verify(parent.unindexed(), "parent")
    if ordered:
        parent, _ = made_loadable(parent, context)
        kept = set(parent.pins)
        loose = {part.name for part in split.parts if _loose(part, kept)}
        if unheld := [edge for edge in edges if edge[0] in loose]:
            raise UnenforcedError(unheld)
    return parent


def _hoisted_pins(split: Split, context: PassContext) -> list[list[str]]:
    """Return, for each part, the tensors whose pins make all of it run, in its own order.

    Pins inside the functions would not do: onnxruntime would start with the last part's.
    """
    whole = split.whole.unindexed()
    copied = {
        whole.index.names[value]
        for values, fixed in zip(whole.index.dag.writes, whole.constant_nodes(), strict=True)
        for value in values
        if fixed
    }
    wanted = []
    for part in split.parts:
        ends = {*pinned_nodes(part.model), *part.model.index.dag.leaves()}
        wanted.append([node for node in default_order(part.model) if node in ends])
    pairs = list(zip((part.model.index for part in split.parts), wanted, strict=True))
    facts = context.probe.types.typed(
        whole, [n for index, nodes in pairs for node in nodes for n in index.nodes[node].output]
    )
    rule = context.probe.pin_rule(whole)
    return [
        [
            name
            for node in nodes
            if (name := pin_for(index, node, facts, rule)) and name not in copied
        ]
        for index, nodes in pairs
    ]


def _loose(part: PartModel, pinned: set[str]) -> bool:
    """Say whether some node of a part is held by no pin."""
    index = part.model.index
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
    rename_functions(proto, new_names)

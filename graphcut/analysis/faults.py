"""Faults of a file that have only one cure. `edit --fix` mends them, and other commands warn."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator

from graphcut.ir import walk
from graphcut.ir.dims import unexplained
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts, facts_of

#: Larger graphs are searched for stale declarations only if their shapes are inferred anyway.
_INFERRED_NODES = 200


def is_unsorted(graph: Index) -> bool:
    return any(
        source > node for node, sources in enumerate(graph.dag.sources) for source in sources
    )


def is_incomplete(value: pb.ValueInfoProto) -> bool:
    """Say whether an input or an output lacks the type or the rank that ONNX demands."""
    tensor = value.type.tensor_type
    is_tensor = value.type.WhichOneof("value") in (None, "tensor_type")
    return is_tensor and not (tensor.elem_type and tensor.HasField("shape"))


def is_stale(value: pb.ValueInfoProto, proved: ValueFacts) -> bool:
    """Say whether a declaration contradicts what is proved."""
    stated = facts_of(value.type)
    if stated.element and proved.element not in (0, stated.element):
        return True
    if stated.dims is None or proved.dims is None:
        return False
    return len(stated.dims) != len(proved.dims) or any(
        isinstance(ours, int) and ours != theirs and not unexplained(theirs)
        for ours, theirs in zip(stated.dims, proved.dims, strict=True)
    )


def passed_on(model: Model, may_infer: bool = True) -> Iterator[str]:
    """Yield the faults that are quick to find, in words. Inferring shapes imports numpy."""
    graph = model.graph
    if any(map(is_unsorted, model.graphs())):
        yield "its nodes are out of order"
    if not all(each.name for each in (graph, *walk.nested_bodies(graph.node))):
        yield "a graph has no name"
    if model.proto.ir_version > pb.IR_VERSION:
        yield f"its IR version is {model.proto.ir_version}, which is above any that exists"
    if untyped := [value.name for value in graph.output if not value.type.ByteSize()]:
        yield f"the output '{untyped[0]}' has no type"
    if twice := [name for name, n in Counter(v.name for v in graph.value_info).items() if n > 1]:
        yield f"'{twice[0]}' is declared twice"
    if None in model.facts.own or (may_infer and len(graph.node) <= _INFERRED_NODES):
        from graphcut.analysis.infer import symbolic_facts

        facts = symbolic_facts(model)
        declared = (value for value in (*graph.output, *graph.value_info) if value.name in facts)
        if stale := next((v.name for v in declared if is_stale(v, facts[v.name])), None):
            yield f"the declaration of '{stale}' is stale"
        shapeless = (v.name for v in graph.output if v.type.ByteSize() and is_incomplete(v))
        if known := [name for name in shapeless if facts[name].dims is not None]:
            yield f"the output '{known[0]}' has no shape"


def fault_warning(faults: list[str], file: str) -> str:
    command = shlex.join(["graphcut", "edit", file, "--fix"])
    return f"the model keeps a fault of its input: {'; '.join(faults)}. This mends it: {command}"

"""Comparing two models: their signatures and opsets here, and their graphs in `nodes`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from graphcut import progress
from graphcut.analysis.match.ends import Ends, by_name, by_place, check_names, match_from
from graphcut.analysis.match.graph import NONE, FlatGraph
from graphcut.check.diff.change import Change, Changes, Kind
from graphcut.check.diff.nodes import GraphDiff
from graphcut.check.diff.result import DiffResult
from graphcut.errors import InputError, some
from graphcut.ir import edits, walk
from graphcut.ir.contents import Contents
from graphcut.ir.functions import redefined
from graphcut.ir.inline import flattened
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import show_type

_ONNX = "ai.onnx"


def compare_models(
    first: Model, second: Model, names: Mapping[str, str], warnings: list[str]
) -> DiffResult:
    """`names` pairs tensors of the first model with those of the second."""
    progress.step("matching nodes")
    ours, theirs = (FlatGraph(flattened(model)) for model in (first, second))
    check_names(names, ours.model, theirs.model, ("first model", "second model"))
    changes, recorded = Changes(), _recorded_names(first, second)
    ends = Ends(
        _signature("input", first.feedable, second.feedable, names, recorded, changes),
        _signature("output", first.graph.output, second.graph.output, names, recorded, changes),
    )
    changes.changed.extend(_default_changes(ours, theirs, ends.inputs))
    notes = [*_opsets(ours, theirs, changes), *_notes(first, second)]
    inner = {one: other for one, other in names.items() if ours.producer[ours.ids[one]] != NONE}
    matching = match_from(ours, theirs, ends.inputs | inner, ends.outputs)
    graphs = GraphDiff(matching, ends, changes)
    graphs.run()
    changes.changed.extend(_other_changes(ours, theirs, graphs.twins))
    _unused_functions(first, second, changes)
    order: list[Kind] = ["input", "output", "opset", "model", "node", "weight"]
    added, removed, changed = (
        sorted(listed, key=lambda change: order.index(change.kind))
        for listed in (changes.added, changes.removed, changes.changed)
    )
    return DiffResult(
        same=not (added or removed or changed),
        added=added,
        removed=removed,
        changed=changed,
        nodes=[sum(not node.is_entry for node in graph.nodes) for graph in (ours, theirs)],
        weight_bytes=[first.weight_bytes(), second.weight_bytes()],
        notes=notes,
        warnings=warnings,
    )


def _recorded_names(first: Model, second: Model) -> dict[str, str]:
    """Return what `graphcut edit` renamed. Damaged metadata only costs this hint."""
    with suppress(InputError):
        return edits.renamed(edits.edits_between(first, second))
    return {}


def _signature(
    kind: Kind,
    ours: Sequence[pb.ValueInfoProto],
    theirs: Sequence[pb.ValueInfoProto],
    names: Mapping[str, str],
    recorded: Mapping[str, str],
    changes: Changes,
) -> dict[str, str]:
    """List the inputs or outputs that differ, and return those that correspond.

    A pair in `names` is no difference, and one in `recorded` is a renaming.
    """
    pairs = by_name(ours, theirs, names)
    lone = [value for value in ours if value.name not in pairs]
    taken = set(pairs.values())
    others = [value for value in theirs if value.name not in taken]
    renamed = by_name(lone, others, recorded)
    if len(lone) == len(others) == 1:
        renamed = {lone[0].name: others[0].name}
    renamed |= by_place(ours, theirs, pairs | renamed)
    pairs |= renamed
    back = {other: one for one, other in pairs.items()}
    for side, (values, known) in enumerate(((ours, pairs), (theirs, back))):
        unpaired = (value for value in values if value.name not in known)
        changes.only_in(side).extend(Change(kind, v.name, show_type(v.type)) for v in unpaired)
    types = {value.name: show_type(value.type) for value in theirs}
    for value in (value for value in ours if value.name in pairs):
        new_name, before = pairs[value.name], show_type(value.type)
        words = [f"renamed to '{new_name}'"] * (value.name in renamed)
        words += [f"{before} -> {types[new_name]}"] * (before != types[new_name])
        if words:
            changes.changed.append(Change(kind, value.name, "; ".join(words), new_name))
    order = [pairs[value.name] for value in ours if value.name in pairs]
    if order != (new_order := [value.name for value in theirs if value.name in back]):
        changes.changed.append(Change(kind, "(order)", f"{some(order, 4)} -> {some(new_order, 4)}"))
    return pairs


def _default_changes(
    ours: FlatGraph, theirs: FlatGraph, inputs: Mapping[str, str]
) -> Iterator[Change]:
    for name, new_name in inputs.items():
        had, has = ours.ids[name] in ours.weights, theirs.ids[new_name] in theirs.weights
        if had != has:
            yield Change(
                "input", name, "has a default now" if has else "has no default now", new_name
            )


def _opsets(ours: FlatGraph, theirs: FlatGraph, changes: Changes) -> Iterator[str]:
    """List the opsets that differ. Yield a note on those that no node uses."""
    before, after = (
        {walk.text(o.domain) or _ONNX: o.version for o in graph.model.proto.opset_import}
        for graph in (ours, theirs)
    )
    used = {_ONNX} | {node.proto.domain for graph in (ours, theirs) for node in graph.nodes}
    differing = [name for name in before | after if before.get(name) != after.get(name)]
    for name in filter(used.__contains__, differing):
        if name in before and name in after:
            changes.changed.append(Change("opset", name, f"{before[name]} -> {after[name]}", name))
        else:
            version = (before | after)[name]
            changes.only_in(name in after).append(Change("opset", name, str(version)))
    if unused := [name for name in differing if name not in used]:
        yield f"opsets that no node uses: {some(unused, 3)}"


def _other_changes(
    ours: FlatGraph, theirs: FlatGraph, twins: Mapping[int, int]
) -> Iterator[Change]:
    pins = [twins.get(ours.ids[name]) for name in ours.model.pins]
    if pins != [theirs.ids[name] for name in theirs.model.pins]:
        before, after = len(pins), len(theirs.model.pins)
        yield Change(
            "model", "pins", f"{before} -> {after}" if before != after else "another order"
        )
    training = [_training(graph.model) for graph in (ours, theirs)]
    if training[0] != training[1]:
        yield Change("model", "training_info", "differs, if only in its names")


def _unused_functions(first: Model, second: Model, changes: Changes) -> None:
    """List the functions that no node calls, and that were therefore not compared inlined."""
    known = [walk.functions(model.proto) for model in (first, second)]
    ours, theirs = (
        functions.keys() - walk.called(model.graph.node, functions)
        for model, functions in zip((first, second), known, strict=True)
    )
    differing = ours & theirs & set(redefined(known[0], known[1])) if ours & theirs else set()
    for listed, keys in (
        (changes.removed, ours - theirs),
        (changes.added, theirs - ours),
        (changes.changed, differing),
    ):
        listed += [
            Change("model", f"function {name}", "never called") for _, name, _ in sorted(keys)
        ]


def _training(model: Model) -> list[object]:
    found: list[object] = []
    for info in model.proto.training_info:
        holder = pb.NodeProto()
        holder.attribute.add(
            type=pb.AttributeProto.GRAPHS, graphs=[info.initialization, info.algorithm]
        )
        found += [Contents().of_node(holder), *info.initialization_binding, *info.update_binding]
    return found


def _notes(first: Model, second: Model) -> Iterator[str]:
    """Yield what differs in the files, but is no part of the graph or its weights."""
    protos = first.proto, second.proto
    facts = {
        "IR version": [str(proto.ir_version) for proto in protos],
        "producer": [
            f"{walk.text(p.producer_name)} {walk.text(p.producer_version)}".strip() or "none"
            for p in protos
        ],
        "functions, compared inlined:": [str(len(proto.functions)) for proto in protos],
    }
    for label, (before, after) in facts.items():
        if before != after:
            yield f"{label} {before} -> {after}"
    ours, theirs = map(walk.metadata, protos)
    if keys := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        yield f"metadata: {some(keys, 3)}"

"""Separate models as one. They are renamed to fit together, and merged as the parts of a split."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from graphcut.ir import ops, walk
from graphcut.ir.builder import opset_of
from graphcut.ir.contents import Contents
from graphcut.ir.contract import Contract, Stage
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import ValueFacts, facts_of, show_type
from graphcut.passes.merge.links import End, Links, NamedModel, find_links, running_order
from graphcut.passes.merge.merge import merged
from graphcut.passes.merge.opsets import at_one_opset
from graphcut.passes.merge.report import Connection, Merged
from graphcut.passes.merge.sizes import agree
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.storage.manifest import Manifest
from graphcut.storage.split_folder import SplitFolder, entry_of

#: The name in the result of each `input` and `output`.
Names = dict[tuple[str, End], str]


def joined(
    members: Sequence[NamedModel],
    connect: Iterable[tuple[str, str]],
    contexts: Sequence[PassContext],
) -> Outcome[Merged]:
    """Return one model, whose contract is to compute what the members do in turn."""
    warn = contexts[0].warn
    links = find_links(members, connect)
    order = running_order(len(members), links)
    if not links:
        warn(
            "no output has the name of another model's input, so the models run side by side; "
            "--connect OUTPUT=INPUT feeds one from another"
        )
    names = _result_names(members, order, links)
    members = agree(members, order, names, warn)
    wired = [
        m._replace(model=_wired(members, place, names, links)) for place, m in enumerate(members)
    ]
    converted = at_one_opset(wired, contexts)
    parts = [converted[place] for place in order]
    entries = [entry_of(members[place].name, "", converted[place]) for place in order]
    inner = {names["input", end] for end in links}
    signature = _signature([members[place].name for place in order], parts, inner)
    optional = {name for entry in entries for name in entry.optional_inputs}
    inputs = [value.name for value in signature.graph.input if value.name not in optional]
    manifest = Manifest(inputs, signature.output_names, None, entries)
    done = merged(SplitFolder(manifest, parts, signature), warn, by_content=True)
    report = replace(
        done.report,
        connections=[
            Connection(members[source.place].name, source.name, members[end.place].name, end.name)
            for end, source in links.items()
        ],
        converted=[m.name for m, new in zip(wired, converted, strict=True) if new is not m.model],
        inputs={value.name: show_type(value.type) for value in done.model.inputs},
        outputs={value.name: show_type(value.type) for value in done.model.graph.output},
    )
    stages = tuple(Stage(wired[place].model, role=members[place].label) for place in order)
    return Outcome(done.model, report, Contract(stages=stages))


def _result_names(members: Sequence[NamedModel], order: Sequence[int], links: Links) -> Names:
    """Inputs of one name are shared. Any other end whose name is in use gets its model's too."""
    names: Names = {}
    taken: set[str] = set()

    def claim(kind: str, end: End, is_ambiguous: bool = False) -> None:
        own = f"{end.name}_{members[end.place].name}"
        name = walk.fresh(own, taken) if is_ambiguous or end.name in taken else end.name
        taken.add(names.setdefault((kind, end), name))

    for place in order:
        for value in members[place].model.inputs:
            if (end := End(place, value.name)) not in links:
                taken.add(names.setdefault(("input", end), end.name))
    outputs = [End(p, name) for p in order for name in dict.fromkeys(members[p].model.output_names)]
    finals = [end for end in outputs if end not in links.values()]
    counts = Counter(end.name for end in finals)
    for end in finals:
        claim("output", end, counts[end.name] > 1)
    for end in outputs:
        if ("output", end) not in names:
            claim("output", end)
    names |= {("input", end): names["output", source] for end, source in links.items()}
    # Inputs with a default are shared only if the default is, as some exporters list all weights.
    contents, defaults = Contents(), dict[object, str]()
    for place in order:
        weights = walk.weights(members[place].model.graph)
        for value in members[place].model.feedable:
            if ("input", end := End(place, value.name)) not in names:
                key = value.name, contents.of_weight(weights[value.name])
                if key not in defaults:
                    claim("input", end)
                names["input", end] = defaults.setdefault(key, names.get(("input", end), ""))
    return names


def _wired(members: Sequence[NamedModel], place: int, names: Names, links: Links) -> Model:
    """Return a model whose ends have their names in the result, and whose inner values none."""
    member, others = members[place], [*members[:place], *members[place + 1 :]]
    model, edit = member.model, Rewriter(member.model)
    new_names, readers = dict[str, str](), dict[str, str]()
    inputs = {value.name: value for value in model.graph.input}
    for value in model.feedable:
        name = names["input", End(place, value.name)]
        if readers.setdefault(name, value.name) == value.name:
            new_names[value.name] = name
        else:  # one output feeds two of its inputs
            edit.replace_uses({value.name: readers[name]})
            del inputs[value.name]
    edit.remove_weights({end.name for end in links if end.place == place})
    edit.set_inputs(inputs.values())
    outputs = {value.name: walk.copied(value) for value in model.graph.output}
    for name, value in outputs.items():
        if ("input", End(place, name)) in names:  # it is handed through, and needs a second name
            source = readers[names["input", End(place, name)]]
            value.name = edit.append().add("Identity", source)
        new_names[value.name] = names["output", End(place, name)]
    edit.set_outputs(outputs.values())
    model = edit.finish()
    edit = Rewriter(model)
    clashing = set(names.values()).intersection(model.index.ids)
    # A check seeds a random op by its output's name, so both sides need the new one.
    drawn = (name for node in model.graph.node if ops.is_random(node) for name in node.output)
    clashing.update(n for n in drawn if any(n in other.model.index.ids for other in others))
    for name in sorted(clashing.difference(new_names)):
        new_names[name] = edit.fresh(f"{name}_{member.name}")
    edit.rename({old: new for old, new in new_names.items() if old != new})
    return edit.finish()


def _signature(names: Sequence[str], parts: Sequence[Model], inner: set[str]) -> Model:
    """Return the ends that are not connected, and the metadata of all models."""
    proto = pb.ModelProto(producer_name="graphcut")
    proto.doc_string = "\n".join(dict.fromkeys(filter(None, (p.proto.doc_string for p in parts))))
    proto.opset_import.add(domain="", version=max(opset_of(part.proto) for part in parts))
    graph, inputs, metadata = proto.graph, dict[str, pb.ValueInfoProto](), dict[str, str]()
    graph.name = "_".join(names)
    for name, part in zip(names, parts, strict=True):
        for value in part.feedable:
            if value.name not in inner:
                _narrow(inputs.setdefault(value.name, walk.copied(value)), value)
        for value in part.graph.output:
            if value.name not in inner:
                graph.output.append(value)
            elif element := facts_of(value.type).element:
                # A stale shape would mislead the next model's nodes.
                graph.value_info.add(name=value.name, type=ValueFacts(element).type_proto())
        for key, text in walk.metadata(part.proto).items():
            # What graphcut recorded of one model is not true of the whole.
            if not key.startswith("graphcut.") and metadata.setdefault(key, text) != text:
                metadata[f"{name}.{key}"] = text
    graph.input.extend(inputs.values())
    for key, text in metadata.items():
        proto.metadata_props.add(key=key, value=text)
    return Model(proto)


def _narrow(shared: pb.ValueInfoProto, other: pb.ValueInfoProto) -> None:
    """Add to a shared input what another model states of its shape."""
    ours, theirs = facts_of(shared.type), facts_of(other.type)
    if theirs.dims is not None and ours.dims != theirs.dims:
        pairs = zip(ours.dims or theirs.dims, theirs.dims, strict=True)
        dims = tuple(second if first is None else first for first, second in pairs)
        shared.type.CopyFrom(ours._replace(dims=dims).type_proto())

"""Respelling large ops before chunking, and putting back those that chunking left whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from graphcut.analysis.infer import symbolic_facts
from graphcut.analysis.tilings import tilings_of
from graphcut.ir import walk
from graphcut.ir.builder import Builder, opset_of
from graphcut.ir.facts import Facts
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.ops.reviewed import is_reviewed
from graphcut.ir.ops.tiling import Site
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import UNKNOWN
from graphcut.passes.respell import spellings
from graphcut.passes.respell.scales import with_own_scales

_T = pb.TensorProto
#: The ops that may have another spelling.
RESPELT = "DynamicQuantizeLinear", "GRU", "LSTM", "Resize", "RNN"
#: An op is respelt if it reads or writes this share of its graph's largest tensor.
_WORTH_RESPELLING = 1 / 8
#: The doc string of a spelling's last node. Copies of the node keep it, whatever their names.
_MARK = "graphcut.respelt {}"

Write = Callable[[Builder], None]


@dataclass(frozen=True)
class _Spelling:
    original: pb.NodeProto
    nodes: Sequence[pb.NodeProto]
    mark: str


@dataclass(frozen=True)
class Respelt:
    """A model in which more can be sliced."""

    model: Model
    _spellings: Sequence[_Spelling] = ()

    def restored(self, chunked: Model) -> Model:
        """Put the original op back wherever a graph holds all its spelling: it is quicker."""
        by_mark = {spelling.mark: spelling for spelling in self._spellings}
        edit = Rewriter(chunked)
        for graph in chunked.index.graphs() if by_mark else ():
            released, kept = list[pb.NodeProto](), {graph.names[v] for v in graph.dag.outputs}
            for node in graph.nodes:
                if not (spelling := by_mark.get(node.doc_string)):
                    continue
                if found := _match(spelling, graph, node):
                    kept.update(_put_back(edit, spelling.original, *found).input)
                    released += found[1]
                else:
                    edit.replace(node).copy(node).ClearField("doc_string")
            unread = _unread_constants(graph, released)
            edit.remove(node for node in unread if node.output[0] not in kept)
        return with_own_scales(edit.finish())


def respell(model: Model, sized: Facts, forbidden: frozenset[str], on_host: bool) -> Respelt:
    """`sized` are the facts at the sizes planned for. No op in `forbidden` is added."""
    edit, done = Rewriter(model), list[_Spelling]()
    ordered = {name for edge in model.control_edges for name in edge}
    if not edit.find(*RESPELT):
        return Respelt(model)
    opset = opset_of(model.proto)
    for graph, proved, planned in _graphs(model, sized):
        for node, write in _candidates(graph, proved, planned, opset, on_host):
            write(draft := Builder(str, opset))
            added = {each.op_type for each in draft.nodes} - {node.op_type}
            if node.name not in ordered and forbidden.isdisjoint(added):
                write(new := edit.replace(node))
                new.nodes[-1].doc_string = mark = _MARK.format(len(done))
                done.append(_Spelling(node, list(map(walk.copied, new.nodes)), mark))
    return Respelt(edit.finish(), done)


def _graphs(model: Model, sized: Facts) -> Iterator[tuple[Index, Facts, Facts]]:
    """Yield the main graph and the bodies that run, with their facts for all sizes and for these."""
    queue = [(model.index, symbolic_facts(model), sized)]
    for graph, proved, planned in queue:
        yield graph, proved, planned
        for number, bodies in graph.bodies.items():
            node = graph.nodes[number]
            inside = zip(bodies, proved.inside(node), planned.inside(node), strict=False)
            queue += [(b, p, s) for b, p, s in inside if p is not None and s is not None]


def _candidates(
    graph: Index, proved: Facts, planned: Facts, opset: int, on_host: bool
) -> Iterator[tuple[pb.NodeProto, Write]]:
    def size(name: str) -> int:
        return planned.get(name, UNKNOWN).size or 0

    def site_of(node: pb.NodeProto) -> Site:
        given, results = ([proved.get(n, UNKNOWN) for n in ns] for ns in (node.input, node.output))
        return Site(node, given, results, opset)

    written = (name for node in graph.nodes for name in node.output)
    least = max(map(size, written), default=0) * _WORTH_RESPELLING
    resizes = []
    for node in filter(is_reviewed, graph.nodes):
        if walk.is_op(node, "GRU", "LSTM", "RNN") and not node.output[0]:
            yield node, partial(spellings.with_all_steps, site=site_of(node))
        elif walk.is_op(node, "DynamicQuantizeLinear") and on_host:  # no GPU has the op
            if size(node.input[0]) >= least and node.output[0]:
                yield node, partial(spellings.quantise_by_range, site=site_of(node))
        elif walk.is_op(node, "Resize") and size(node.output[0]) > max(size(node.input[0]), least):
            resizes.append(site_of(node))
    yield from _resizes(resizes, proved, planned)


def _resizes(
    sites: Sequence[Site], proved: Facts, planned: Facts
) -> Iterator[tuple[pb.NodeProto, Write]]:
    """Yield the Resizes that have no tiling along the first axis that they enlarge.

    A tiling that assumes a whole scale serves while all scales are whole at the sizes planned for.
    Otherwise the model is evidently used at odd sizes, and none is relied on.
    """
    untiled, all_whole = [], True
    for site in filter(_has_tables, sites):
        old, new = (planned[name].shape or () for name in (site.node.input[0], site.node.output[0]))
        axis = next((n for n, (a, b) in enumerate(zip(old, new, strict=True)) if b > a), None)
        if axis is None:
            continue
        tilings = tilings_of(site.node, proved, site.opset, guarded=True)
        tilings = [tiling for tiling in tilings if tiling.outputs[0] == axis]
        if all(tiling.guarded for tiling in tilings):
            untiled.append((site, axis, bool(tilings)))
        if tilings and all(t.guarded and old[axis] * t.halo.up != new[axis] for t in tilings):
            all_whole = False
    for site, axis, guarded in untiled:
        if not (guarded and all_whole):
            yield site.node, partial(spellings.resize_by_tables, site=site, axis=axis)


def _has_tables(site: Site) -> bool:
    """Say whether a Resize treats each axis alone, by a fixed number of neighbours."""
    node, data = site.node, site.given[0]
    mode = walk.attribute(node, "mode", "nearest")
    return (
        site.opset >= 11
        and bool(data.dims and site.rank)
        and mode in spellings.TAPS
        and (mode == "nearest" or data.element in (_T.FLOAT, _T.FLOAT16))
        and not walk.attribute(node, "antialias")
        and walk.attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
        and not walk.attribute(node, "coordinate_transformation_mode", "").startswith("tf_")
        and not (spellings.is_sized(site) and walk.attribute(node, "axes"))
    )


def _match(
    spelling: _Spelling, graph: Index, last: pb.NodeProto
) -> tuple[dict[str, str], list[pb.NodeProto]] | None:
    """Return the graph's name for each value of a spelling that ends in `last`, and its nodes there."""
    writers = {name: node for node in spelling.nodes for name in node.output}
    names: dict[str, str] = {}
    pairs, numbers = [(spelling.nodes[-1], last)], set[int]()
    for ours, theirs in pairs:
        arity = len(theirs.input), len(theirs.output)
        if ours.op_type != theirs.op_type or (len(ours.input), len(ours.output)) != arity:
            return None
        names.update(zip(ours.output, theirs.output, strict=True))
        numbers.add(graph.dag.producer[graph.ids[walk.first_output(theirs)]])
        for name, found in zip(ours.input, theirs.input, strict=True):
            writer = writers.get(name) if name else None
            if writer and writer.op_type == "Constant":
                continue
            is_new = name not in names
            if names.setdefault(name, found) != found:
                return None
            if writer and is_new:
                if (number := graph.dag.producer[graph.ids[found]]) < 0:
                    return None
                names.update(zip(writer.output, graph.nodes[number].output, strict=False))
                pairs.append((writer, graph.nodes[number]))
    inner = (names[name] for name in writers.keys() & names.keys() - set(spelling.original.output))
    values = [graph.ids[name] for name in inner if name]
    if all(numbers.issuperset(graph.dag.readers[v]) and v not in graph.dag.outputs for v in values):
        return names, [theirs for _, theirs in pairs]
    return None


def _put_back(
    edit: Rewriter, original: pb.NodeProto, names: Mapping[str, str], nodes: Sequence[pb.NodeProto]
) -> pb.NodeProto:
    """Replace `nodes` by the original, where the first of its outputs was written."""
    outputs = [name and names[name] for name in original.output]
    first = next(node for node in reversed(nodes) if set(filter(None, node.output)) & set(outputs))
    edit.remove(node for node in nodes if node is not first)
    node = edit.replace(first).copy(original)
    node.input[:] = [name and names[name] for name in original.input]
    node.output[:] = outputs
    if outputs != original.output:  # it is a copy, as in the branch for small inputs
        node.name = node.name and edit.fresh(node.name)
    return node


def _unread_constants(graph: Index, gone: Sequence[pb.NodeProto]) -> Iterator[pb.NodeProto]:
    """Yield the Constant nodes that only `gone` read."""
    reads = Counter(name for node in gone for name in set(node.input) if name)
    for name, count in reads.items():
        value = graph.ids[name]
        writer, unread = graph.dag.producer[value], count == len(graph.dag.readers[value])
        if unread and writer >= 0 and walk.is_op(graph.nodes[writer], "Constant"):
            yield graph.nodes[writer]

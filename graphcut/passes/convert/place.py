"""Putting the nodes that stand for another into the model, and removing what then goes unread."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from graphcut.ir import walk
from graphcut.ir.builder import Builder
from graphcut.ir.draft import constant_node
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.ops import is_random
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.convert.legalise import Legaliser, Spelt, Target
from graphcut.passes.convert.values import TEMPORARY
from graphcut.storage.weight_file import WeightFile

#: Equal constants of up to this many bytes are stored once in a graph.
_SHARED = 1 << 20


class Placer:
    """For one graph, whose nodes must come in order. Equal new values are computed once."""

    def __init__(self, edit: Rewriter, weights: WeightFile, legaliser: Legaliser) -> None:
        self._edit, self._weights, self._legaliser = edit, weights, legaliser
        self._graph = graph = legaliser.graph
        self._returned = {graph.names[value] for value in graph.dag.outputs}
        self._made: dict[object, list[str]] = {}

    def completed(self, node: pb.NodeProto, spelt: Spelt, target: Target) -> Spelt:
        """Give each output of the graph a node of its own. Raises `Refusal` if there is none."""
        nodes, results = list(spelt.nodes), list(spelt.results)
        written = {name for made in nodes for name in made.output}
        for position, (name, result) in enumerate(zip(node.output, results, strict=False)):
            is_own = result in written or result in self._legaliser.arrays
            if name in self._returned and (not is_own or result in results[:position]):
                copy = self._legaliser.copy_of(result, target)
                nodes += copy.nodes
                results[position] = copy.results[0]
        return Spelt(nodes, results, spelt.notes)

    def place(self, node: pb.NodeProto, spelt: Spelt) -> bool:
        """Replace a node. Return False if it stands for itself."""
        nodes = list(_live(spelt))[::-1]
        pairs = [
            (name, r) for name, r in zip(node.output, spelt.results, strict=False) if name and r
        ]
        written = {name for made in nodes for name in made.output}
        names = {result: name for name, result in reversed(pairs) if result in written}
        if len(nodes) == 1 and _is_same(node, nodes[0], names):
            return False
        new, legaliser = self._edit.replace(node), self._legaliser
        for made in nodes:
            self._add(new, made, names, node)
        for name, result in pairs:
            if result in legaliser.arrays:
                tensor = self._weights.store(legaliser.arrays[result], name)
                if name in self._returned:
                    new.copy(constant_node(tensor))
                else:
                    self._edit.add_weight(tensor, self._graph)
            elif (equal := names.get(result, result)) != name:
                self._edit.replace_uses({name: equal}, self._graph)
            narrow = legaliser.narrow.get(result, TEMPORARY)
            if not (placed := names.get(narrow, narrow)).startswith(TEMPORARY):
                legaliser.narrow[name] = placed
        legaliser.forget(names)
        if not new.nodes:
            self._edit.remove([node])
        return True

    def _add(
        self, new: Builder, made: pb.NodeProto, names: dict[str, str], old: pb.NodeProto
    ) -> None:
        inputs = [self._name(new, name, names) for name in made.input]
        attributes = tuple(attribute.SerializeToString() for attribute in made.attribute)
        key = made.op_type, tuple(inputs), attributes, tuple(map(bool, made.output))
        is_final = any(name in names for name in made.output)
        if key in self._made and not is_final and not is_random(made):
            names.update(zip(made.output, self._made[key], strict=True))
            return
        outputs = [names.get(name) if name else "" for name in made.output]
        added = new.node(made.op_type, inputs, outputs, made.domain)
        added.attribute.extend(made.attribute)
        if is_final and old.doc_string:
            added.doc_string = old.doc_string
        names.update(zip(made.output, added.output, strict=True))
        self._made[key] = list(added.output)

    def _name(self, new: Builder, value: str, names: dict[str, str]) -> str:
        if (array := self._legaliser.arrays.get(value)) is None:
            return names.get(value, value)
        key = array.dtype.name, array.shape, array.tobytes() if array.nbytes <= _SHARED else value
        if key not in self._made:
            self._made[key] = [name := new.fresh(f"{new.prefix}constant")]
            self._edit.add_weight(self._weights.store(array, name), self._graph)
        return self._made[key][0]


def _live(spelt: Spelt) -> Iterator[pb.NodeProto]:
    read = set(spelt.results)
    for node in reversed(spelt.nodes):
        if not read.isdisjoint(filter(None, node.output)):
            read.update(node.input)
            yield node


def _is_same(old: pb.NodeProto, new: pb.NodeProto, names: dict[str, str]) -> bool:
    def key(node: pb.NodeProto) -> object:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        outputs = [names.get(name, name) for name in node.output]
        return node.op_type, node.domain, list(node.input), outputs, attributes

    return old is new or key(old) == key(new)


def _reads(model: Model) -> Counter[str]:
    reads = Counter[str]()
    for graph in model.graphs():
        reads.update(name for node in graph.nodes for name in node.input)
        reads.update(graph.names[value] for value in graph.dag.outputs)
    return reads


def without_orphans(model: Model, source: Model) -> Model:
    """Remove the nodes and weights that only replaced nodes read. What was dead before stays."""
    reads, before, edit = _reads(model), _reads(source), Rewriter(model)
    old = {name for graph in source.graphs() for name in graph.ids}
    kept = {name for name in old if not before[name]}
    kept.update(value.name for value in model.feedable)
    kept.update(
        n for info in model.proto.training_info for m in info.algorithm.node for n in m.input
    )
    for graph in reversed(list(model.graphs())):
        for node in _unread(graph, reads, kept):
            edit.remove([node])
        weights = walk.weight_names(graph.owner)
        edit.remove_weights(
            {name for name in weights if not reads[name] and name not in kept}, graph
        )
    return edit.finish()


def _unread(graph: Index, reads: Counter[str], kept: set[str]) -> Iterator[pb.NodeProto]:
    for number in reversed(graph.order):
        outputs = [name for name in graph.nodes[number].output if name]
        is_read = any(reads[name] for name in outputs)
        if not (is_read or kept.issuperset(outputs) or number in graph.bodies):
            reads.subtract(graph.nodes[number].input)
            yield graph.nodes[number]

"""A model as one dataflow graph, in a form that its names and the order of its file do not affect.

Constant nodes become weights. The nodes of a body join the graph: an *entry* node writes the body's
inputs, and the If, Loop or Scan reads that entry and the body's outputs after its own inputs.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import cached_property

from graphcut.analysis.match import attributes
from graphcut.analysis.match.attributes import Attributes
from graphcut.analysis.match.weights import constant_value, fingerprint, size_of
from graphcut.ir import ops, walk
from graphcut.ir.index import Index, node_label
from graphcut.ir.model import Model
from graphcut.ir.proto import pb

#: Stands for an omitted input or output, for no producer, and for the main graph as a node's home.
NONE = -1
#: Smaller constants, such as shapes and scalars, recur too often to tell a node by.
DISTINCTIVE = 8


@dataclass(slots=True, eq=False)
class FlatNode:
    #: For an entry, the node that has the body.
    proto: pb.NodeProto
    op: str
    inputs: list[int]
    outputs: list[int]
    #: The entry of the body that it is in.
    home: int
    #: Those that are no defaults, and the defaults at the model's opset.
    attributes: Attributes = field(default_factory=dict)
    defaults: Attributes = field(default_factory=dict)
    #: The entries of its bodies, by the name of the attribute.
    entries: dict[str, int] = field(default_factory=dict)
    is_entry: bool = False

    @property
    def name(self) -> str:
        return node_label(self.proto)


class FlatGraph:
    """Nodes are numbered in topological order. Calls of functions are ordinary nodes."""

    def __init__(
        self,
        model: Model,
        aliases: Mapping[str, str] | None = None,
        spelling: Callable[[pb.NodeProto], str] | None = None,
    ) -> None:
        """A tensor in `aliases` is taken for the one that it names, and its node is left out.

        `spelling` gives the op to compare a node by.
        """
        self.model, self._aliases, self._spelling = model, aliases or {}, spelling or op_name
        self._opsets = {walk.domain(o.domain): o.version for o in model.proto.opset_import}
        self.nodes: list[FlatNode] = []
        #: The name and the producer of each value.
        self.names: list[str] = []
        self.producer: list[int] = []
        self.weights: dict[int, walk.Weight] = {}
        #: The values of the main graph.
        self.ids = {value.name: self._new_value(value.name) for value in model.inputs}
        self.ids[""] = NONE
        self._add_weights(model.graph, self.ids)
        self._add_nodes(model.index, self.ids, NONE)

    def _new_value(self, name: str, producer: int = NONE) -> int:
        self.names.append(name)
        self.producer.append(producer)
        return len(self.names) - 1

    def _add_weight(self, name: str, weight: walk.Weight) -> int:
        self.weights[value := self._new_value(name)] = weight
        return value

    def _add_weights(self, graph: pb.GraphProto, ids: MutableMapping[str, int]) -> None:
        for name, weight in walk.weights(graph).items():
            ids[name] = self._add_weight(name, weight)

    def _add_nodes(self, index: Index, ids: MutableMapping[str, int], home: int) -> None:
        for number in index.order:
            proto = index.nodes[number]
            first = walk.first_output(proto)
            if (weight := constant_value(proto)) is not None:
                ids[first] = self._add_weight(first, weight)
                continue
            if home == NONE and first in self._aliases:
                ids[first] = ids[self._aliases[first]]
                continue
            inputs = _trimmed([ids[name] if name else NONE for name in proto.input])
            node = FlatNode(proto, self._spelling(proto), inputs, [], home)
            self._describe(node)
            if number in index.bodies:
                for name, body in sorted(_named_bodies(proto, index.bodies[number]).items()):
                    self._add_body(node, name, body, ids)
            for name in proto.output:
                node.outputs.append(self._new_value(name, len(self.nodes)) if name else NONE)
                ids[name] = node.outputs[-1]
            if not walk.is_op(proto, "Split"):  # whose parts depend on the number of its outputs
                _trimmed(node.outputs)
            self.nodes.append(node)

    def _describe(self, node: FlatNode) -> None:
        proto, domain = node.proto, walk.domain(node.proto.domain)
        node.defaults = attributes.defaults(domain, proto.op_type, self._opsets.get(domain, 1))
        if proto.attribute:
            second = self.weights.get(node.inputs[1]) if len(node.inputs) > 1 else None
            kernel = list(second.dims[2:]) if second else None
            node.attributes = attributes.stated(proto, node.defaults, kernel)

    def _add_body(
        self, owner: FlatNode, name: str, body: Index, outer: MutableMapping[str, int]
    ) -> None:
        graph, ids = body.owner, ChainMap({}, outer)
        assert isinstance(graph, pb.GraphProto)
        self._add_weights(graph, ids)
        number = owner.entries[name] = len(self.nodes)
        fallbacks = [ids[value.name] for value in graph.input if value.name in ids.maps[0]]
        entry = FlatNode(owner.proto, name, fallbacks, [], owner.home, is_entry=True)
        entry.outputs.append(self._new_value(name, number))
        for value in graph.input:
            ids[value.name] = self._new_value(value.name, number)
            entry.outputs.append(ids[value.name])
        self.nodes.append(entry)
        self._add_nodes(body, ids, number)
        owner.inputs += [entry.outputs[0], *(ids.get(value.name, NONE) for value in graph.output)]

    @cached_property
    def readers(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.names]
        for number, node in enumerate(self.nodes):
            for value in set(node.inputs) - {NONE}:
                found[value].append(number)
        return found

    @cached_property
    def constant(self) -> set[int]:
        """The values that follow from weights alone, and `NONE`."""
        found = {NONE, *self.weights}
        for node in self.nodes:
            if node.inputs and found.issuperset(node.inputs) and not node.is_entry:
                found.update(() if ops.is_random(node.proto) else node.outputs)
        return found

    @cached_property
    def kinds(self) -> list[int]:
        """A hash of each node's op and attributes."""
        return [
            hash((n.op, *sorted((name, attributes.key(a)) for name, a in n.attributes.items())))
            for n in self.nodes
        ]

    @cached_property
    def contents(self) -> dict[int, int]:
        """A hash of how each value is computed from weights and inputs, all inputs being alike."""
        found = {value: fingerprint(weight) for value, weight in self.weights.items()}
        for node, kind in zip(self.nodes, self.kinds, strict=True):
            reads = [found.get(value, 0) for value in node.inputs]
            for place, value in enumerate(node.outputs):
                is_copy = node.op == "Identity" and reads
                found[value] = reads[0] if is_copy else hash((kind, place, *reads))
            found.pop(NONE, None)
        return found

    @cached_property
    def labels(self) -> list[int]:
        """A hash of each node's op, attributes and constant inputs."""
        constant, contents = self.constant, self.contents
        return [
            hash((kind, *(contents.get(v, 0) if v in constant else 1 for v in node.inputs)))
            for node, kind in zip(self.nodes, self.kinds, strict=True)
        ]

    @cached_property
    def futures(self) -> list[int]:
        """A hash of the ops after each node, and of where they read it."""
        found, read_by = [0] * len(self.nodes), [0] * (len(self.names) + 1)
        for number, node in reversed(list(enumerate(self.nodes))):
            found[number] = hash((node.op, *(read_by[v] for v in node.outputs if v != NONE)))
            for place, value in enumerate(node.inputs):
                read_by[value] += hash((found[number], place))
        return found

    @cached_property
    def depths(self) -> list[int]:
        """The length of the longest path to each node."""
        found: list[int] = []
        for node in self.nodes:
            found.append(1 + max((found[source] for source in self.sources(node)), default=0))
        return found

    def sources(self, node: FlatNode) -> list[int]:
        return [self.producer[v] for v in node.inputs if v != NONE and self.producer[v] != NONE]

    @cached_property
    def node_weights(self) -> dict[int, list[walk.Weight]]:
        """The distinctive weights of each node, also those that are converted or transposed first."""
        behind = {v: weight for v, weight in self.weights.items() if size_of(weight) >= DISTINCTIVE}
        found = {}
        for number, node in enumerate(self.nodes):
            if read := [behind[value] for value in node.inputs if value in behind]:
                if not self.constant.issuperset(node.inputs):
                    found[number] = read
                elif node.outputs and node.outputs[0] != NONE:
                    behind[node.outputs[0]] = max(read, key=size_of)
        return found

    @cached_property
    def main_weights(self) -> dict[int, walk.Weight]:
        return {number: max(read, key=size_of) for number, read in self.node_weights.items()}


def op_name(node: pb.NodeProto) -> str:
    return ".".join(filter(None, (walk.domain(node.domain), node.op_type, node.overload)))


def _trimmed(values: list[int]) -> list[int]:
    while values and values[-1] == NONE:
        values.pop()
    return values


def _named_bodies(node: pb.NodeProto, indexes: list[Index]) -> dict[str, Index]:
    names = [
        walk.text(attribute.name) + (f"[{place}]" if place else "")
        for attribute in node.attribute
        for place in range(len(walk.bodies([attribute])))
    ]
    return dict(zip(names, indexes, strict=True))

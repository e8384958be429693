"""The edits that a `Rewriter` has collected for one graph, and carrying them out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from graphcut.ir import walk
from graphcut.ir.index import Index
from graphcut.ir.proto import pb

if TYPE_CHECKING:
    from graphcut.ir.builder import Builder

Graph = pb.GraphProto | pb.FunctionProto
Node = pb.NodeProto


class Draft:
    """`twin` is the copy of the graph. Its nodes keep their numbers until `apply`."""

    def __init__(self, index: Index, twin: Graph, fresh: Callable[[str], str]) -> None:
        self.index, self.twin, self._fresh = index, twin, fresh
        self.order: Sequence[int] = range(len(index.nodes))
        #: What takes the place of a node; None removes it.
        self.replacements: dict[int, Builder | None] = {}
        #: Builders before or after a node or, for None, all nodes.
        self._inserted: dict[tuple[int | None, bool], list[Builder]] = defaultdict(list)
        #: New names: for reads, for all but the signature and inserted nodes, and for all.
        self.uses: dict[str, str] = {}
        self.detached: dict[str, str] = {}
        self.names: dict[str, str] = {}
        #: The weights that were removed, and declarations that hold unless there are others.
        self.dropped = set[str]()
        self.described: list[pb.ValueInfoProto] = []
        #: The values that are computed in another way, and those that no node writes any more.
        self.rewritten, self.unwritten = set[str](), set[str]()
        #: The nodes that stand for each of the source's that is gone, and the domains of new nodes.
        self.heirs: dict[int, list[Node]] = {}
        self.domains: dict[str, None] = {}
        self.applied = False

    def insert(self, builder: Builder, number: int | None, after: bool) -> Builder:
        self._inserted[number, after].append(builder)
        return builder

    def new_name(self, value: str) -> str:
        value = self.detached.get(value, value)
        return self.names.get(value, value)

    def apply(self, stored: Collection[str]) -> None:
        """`stored` are the names of new weights."""
        self.applied, twin, index = True, self.twin, self.index
        first_new = len(twin.node)
        order, inserted = self._add_nodes()
        new = twin.node[first_new:]
        gone = set(range(len(index.nodes))).difference(order)
        self.heirs = {number: self.heirs.get(number, []) for number in gone}
        old_values = {index.names[value] for number in gone for value in index.dag.writes[number]}
        written = {name for node in new for name in node.output}
        self.unwritten = old_values - written
        self.rewritten |= old_values | written
        lost = (self.unwritten | self.dropped).difference(written, stored)
        lost.difference_update(_input_names(twin))
        if new:
            self._name_nodes([twin.node[at] for at in order if at < first_new], new)
            self.domains = {node.domain: None for node in walk.nested(new) if node.domain}
        if self.uses or self.detached:
            own = [twin.node[at] for at in order if at not in inserted]
            order += self._reconnect(own, [twin.node[at] for at in inserted], lost)
        walk.keep(twin.node, order)
        self._update_notes(lost)
        if self.names and isinstance(twin, pb.GraphProto):
            walk.rename_values(twin, self.names)

    def _add_nodes(self) -> tuple[list[int], set[int]]:
        """Append the new nodes. Return the order of all that stay, and which are inserted."""
        if not self.replacements and not self._inserted:
            return list(self.order), set()
        nodes, order, inserted = self.twin.node, list[int](), set[int]()

        def add(builders: Iterable[Builder], beside: int | None) -> range:
            start = len(nodes)
            nodes.extend(node for builder in builders for node in builder.nodes)
            for node in nodes[start:] if beside is not None else ():
                own = {entry.key for entry in node.metadata_props}
                inherited = self.index.nodes[beside or 0].metadata_props
                node.metadata_props.extend(entry for entry in inherited if entry.key not in own)
            order.extend(range(start, len(nodes)))
            return range(start, len(nodes))

        def insert(number: int | None, after: bool) -> None:
            if builders := self._inserted.get((number, after)):
                inserted.update(add(builders, number))

        insert(None, after=False)
        for number in self.order:
            insert(number, after=False)
            if number not in self.replacements:
                order.append(number)
            elif builder := self.replacements[number]:
                self.heirs[number] = heirs = [nodes[at] for at in add([builder], number)]
                _pass_on_name(self.index.nodes[number], heirs, builder.prefix)
            insert(number, after=True)
        insert(None, after=True)
        return order, inserted

    def _name_nodes(self, kept: Iterable[Node], new: Iterable[Node]) -> None:
        """onnxruntime loads no graph in which two nodes share a name."""
        taken = {node.name for node in kept}
        for node in new:
            while node.name and node.name in taken:
                node.name = self._fresh(node.name)
            taken.add(node.name)

    def _reconnect(self, own: list[Node], inserted: list[Node], lost: set[str]) -> list[int]:
        """Apply `uses` and `detached`. Return the nodes that were added to keep outputs' names."""
        twin, uses = self.twin, dict(self.uses)
        for name in uses:
            while uses[name] in lost and uses[name] in uses:
                uses[name] = uses[uses[name]]
        for node in own if uses else ():
            if not uses.keys().isdisjoint(node.input):
                self.rewritten.update(node.output)
        walk.rename_reads(own, uses)
        walk.rename_reads(inserted, {old: new for old, new in uses.items() if old in lost})
        start = len(twin.node)
        for name in dict.fromkeys(v if isinstance(v, str) else v.name for v in twin.output):
            if name in lost and name in uses:
                label = self._fresh(f"{name}_Identity")
                own.append(
                    twin.node.add(op_type="Identity", name=label, input=[uses[name]], output=[name])
                )
        if self.detached and isinstance(twin, pb.GraphProto):
            walk.rename_in_nodes(own, self.detached)
            walk.rename_in_notes(twin, self.detached, twin.value_info)
        return list(range(start, len(twin.node)))

    def _update_notes(self, lost: Collection[str]) -> None:
        twin = self.twin
        if self.described:
            stated = {value.name for value in twin.value_info}
            if isinstance(twin, pb.GraphProto):
                stated.update(value.name for value in (*twin.input, *twin.output))
            by_name = {value.name: value for value in self.described if value.name not in stated}
            twin.value_info.extend(by_name.values())
        if lost:
            walk.drop(twin.value_info, lambda value: value.name in lost)
            if isinstance(twin, pb.GraphProto):
                walk.drop(twin.quantization_annotation, lambda note: note.tensor_name in lost)


def _pass_on_name(old: Node, heirs: Sequence[Node], prefix: str) -> None:
    """Give the node that writes the first output the old one's name, if a builder named it."""
    first = walk.first_output(old)
    for node in heirs if old.name else ():
        if first in node.output and node.name.startswith(prefix + node.op_type):
            node.name = old.name


def _input_names(graph: Graph) -> list[str]:
    return [value if isinstance(value, str) else value.name for value in graph.input]


def defined(graph: Graph) -> list[str]:
    """Return the names that a graph itself defines."""
    written = (name for node in graph.node for name in node.output if name)
    return list(dict.fromkeys([*_input_names(graph), *walk.weight_names(graph), *written]))


def constant_node(weight: walk.Weight) -> Node:
    node = Node(op_type="Constant", output=[walk.weight_name(weight)])
    if isinstance(weight, pb.TensorProto):
        node.attribute.add(name="value", type=pb.AttributeProto.TENSOR, t=weight)
    else:
        kind = pb.AttributeProto.SPARSE_TENSOR
        node.attribute.add(name="sparse_value", type=kind, sparse_tensor=weight)
    return node


def end_nodes(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """Return the nodes that read none of the others, and those that none of the others read."""
    reads = [{name for inner in walk.nested([node]) for name in inner.input} for node in nodes]
    written = {name for node in nodes for name in node.output if name}
    read = set[str]().union(*reads) - {""}
    first = [node for node, names in zip(nodes, reads, strict=True) if written.isdisjoint(names)]
    return first, [node for node in nodes if read.isdisjoint(node.output)]


def moved_edges(edges: Sequence[tuple[str, str]], draft: Draft) -> list[tuple[str, str]]:
    """Return control edges for an applied draft of the main graph.

    The first nodes of a replacement wait where the old node did, and others wait for its last.
    An order that held by way of a removed node still holds.
    """
    named = {name for edge in edges for name in edge}
    first: dict[str, list[str]] = {}
    last: dict[str, list[str]] = {}
    for number, heirs in draft.heirs.items() if named else ():
        if (name := draft.index.nodes[number].name) in named:
            ends = end_nodes([node for node in heirs if not walk.is_op(node, "Constant")] or heirs)
            for node in (*ends[0], *ends[1]):
                node.name = node.name or f"{name}/{walk.first_output(node)}"
            first[name], last[name] = ([node.name for node in nodes] for nodes in ends)
    # A node that was removed and added again under its name keeps its edges.
    present = {node.name for node in draft.twin.node} if first else ()
    removed = {name for name, nodes in first.items() if not nodes and name not in present}
    return [
        (a, b)
        for before, after in _bridged(edges, removed)
        for a in last.get(before) or [before]
        for b in first.get(after) or [after]
    ]


def _bridged(edges: Sequence[tuple[str, str]], removed: Collection[str]) -> list[tuple[str, str]]:
    onward: Mapping[str, list[str]] = defaultdict(list)
    for before, after in edges:
        if before in removed:
            onward[before].append(after)
    kept = []
    for before, after in edges:
        queue, seen = [] if before in removed else [after], {after}
        for name in queue:
            if name not in removed:
                kept.append((before, name))
            queue += [later for later in onward.get(name, ()) if later not in seen]
            seen.update(onward.get(name, ()))
    return kept

"""From a graph to a `Dag`. Only this module knows about captured values and empty names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from graphcut.errors import GraphError, InputError, NoMatchError, nearest, some
from graphcut.ir import walk
from graphcut.ir.proto import pb
from graphcut.plan.dag import CycleError, Dag, stable_order


@dataclass(frozen=True)
class Index:
    """A graph, body or function, with numbers for its nodes and values."""

    owner: pb.GraphProto | pb.FunctionProto
    nodes: list[pb.NodeProto]
    ids: dict[str, int]
    dag: Dag
    #: The bodies of the nodes that have any.
    bodies: dict[int, list[Index]]
    #: Values read here and defined in no scope up to and including this one.
    captured: list[str]

    @cached_property
    def names(self) -> list[str]:
        """The name of each value."""
        return list(self.ids)

    @cached_property
    def order(self) -> list[int]:
        """The nodes, stably sorted."""
        try:
            return stable_order(self.dag.preds)
        except CycleError as cycle:
            ring = cycle.nodes
        steps = list(zip(ring, ring[1:] + ring[:1], strict=True))
        by_control = any(before not in self.dag.sources[after] for before, after in steps)
        names = [self.label(node) for node in (*ring, ring[0])]
        if len(names) > 24:
            names[12:-12] = [f"({len(names) - 24:,} more)"]
        what = "the control edges make a cycle" if by_control else "the graph has a cycle"
        raise GraphError(f"{what}\n{' -> '.join(names)}")

    def label(self, node: int) -> str:
        """Return a node's name or, if it has none, its op and first value."""
        return node_label(self.nodes[node])

    def value(self, name: str) -> int:
        """Return the number of a value that a user named."""
        if name not in self.ids:
            hint = nearest(name, self.ids)
            raise NoMatchError(f"the model has no tensor '{name}'{hint}", tensor=name)
        return self.ids[name]

    def graphs(self) -> Iterator[Index]:
        """Yield this index and those of all bodies within it, outermost first."""
        queue = [self]
        for graph in queue:
            yield graph
            queue += [body for bodies in graph.bodies.values() for body in bodies]


def node_label(node: pb.NodeProto) -> str:
    first = walk.first_output(node)
    return node.name or f"{node.op_type}({walk.text(first)})"


def build_index(
    owner: pb.GraphProto | pb.FunctionProto, control: Sequence[tuple[str, str]] = ()
) -> Index:
    """Index a main graph or a function. Every value that it reads must be defined."""
    index = _index_graph(owner)
    if index.captured:
        name = index.captured[0]
        readers = index.dag.readers[index.ids[name]]
        who = f"read by {index.label(readers[0])}" if readers else "an output"
        raise GraphError(f"the value '{name}' is {who}, but nothing defines it")
    if not control:
        return index
    by_name: dict[str, list[int]] = {}
    for number, node in enumerate(index.nodes):
        by_name.setdefault(node.name, []).append(number)
    by_name.pop("", None)

    def find(name: str) -> int:
        if name not in by_name:
            raise InputError(f"a control edge names no node: '{name}'{nearest(name, by_name)}")
        if len(by_name[name]) > 1:
            raise InputError(f"a control edge names '{name}', and several nodes have that name")
        return by_name[name][0]

    return replace(index, dag=replace(index.dag, control=[(find(a), find(b)) for a, b in control]))


def _index_graph(owner: pb.GraphProto | pb.FunctionProto) -> Index:
    if isinstance(owner, pb.GraphProto):
        groups = [[value.name for value in owner.input], walk.weight_names(owner)]
        outputs = [value.name for value in owner.output]
    else:
        groups, outputs = [list(owner.input)], list(owner.output)
    ids: dict[str, int] = {}
    for group in groups:  # a weight may also be an input: it is that input's default
        if len(set(group)) < len(group):
            twice = Counter(group).most_common(1)[0][0]
            raise GraphError(f"the value '{twice}' is defined twice, as an input or a weight")
        for name in group:
            ids.setdefault(name, len(ids))

    nodes = list(owner.node)
    writes = []
    for node in nodes:
        first = len(ids)
        for name in node.output[:]:
            if name in ids and name:
                makers = some(node_label(other) for other in nodes if name in other.output)
                raise GraphError(f"the value '{name}' is defined twice; it is written by {makers}")
            if name:
                ids[name] = len(ids)
        writes.append(range(first, len(ids)))
    defined = len(ids)

    reads = []
    inner: dict[int, list[Index]] = {}
    for number, node in enumerate(nodes):
        names = node.input[:]
        if (attributes := node.attribute) and (graphs := walk.bodies(attributes)):
            inner[number] = [_index_graph(graph) for graph in graphs]
            names += [name for body in inner[number] for name in body.captured]
        values = [ids.setdefault(name, len(ids)) for name in names if name]
        reads.append(tuple(values if len(set(values)) == len(values) else dict.fromkeys(values)))
    returned = [ids.setdefault(name, len(ids)) for name in outputs if name]
    if bytes in set(map(type, ids)):
        name = next(walk.text(name) for name in ids if not isinstance(name, str))
        raise InputError(f"the name of the value '{name}' is not UTF-8")
    dag = Dag(reads, writes, len(ids), returned)
    return Index(owner, nodes, ids, dag, inner, list(ids)[defined:])

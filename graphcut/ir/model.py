"""A model in memory: its protobuf without weights, its pins and its control edges."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from graphcut.errors import InputError
from graphcut.ir import ops, walk
from graphcut.ir.facts import Facts, FactStore
from graphcut.ir.index import Index, build_index
from graphcut.ir.mapped import add_views
from graphcut.ir.pins import add_pins
from graphcut.ir.proto import pb
from graphcut.ir.stored import tensor_bytes

CONTROL_EDGES = "graphcut.control_edges"


@dataclass(frozen=True, eq=False)
class Model:
    """A model never changes, so its indexes and facts never go stale. A `Rewriter` makes new ones."""

    proto: pb.ModelProto
    #: The tensors that onnxruntime is made to compute in this order.
    pins: Sequence[str] = ()
    #: A file that holds exactly this model, if there is one.
    path: Path | None = None
    facts: FactStore = field(default_factory=FactStore)

    @property
    def graph(self) -> pb.GraphProto:
        return self.proto.graph

    @cached_property
    def index(self) -> Index:
        return build_index(self.graph, self.control_edges)

    @cached_property
    def function_indexes(self) -> list[Index]:
        return [build_index(function) for function in self.proto.functions]

    @cached_property
    def callees(self) -> dict[walk.FunctionKey, Index]:
        keys = map(walk.function_key, self.proto.functions)
        return dict(zip(keys, self.function_indexes, strict=True))

    def inside(self, graph: Index, node: int, facts: Facts) -> list[tuple[Index, Facts]]:
        """Return the bodies of a node that may run, or the function that it calls, with facts."""
        callee = self.callees.get(walk.callee(graph.nodes[node]))
        inner = graph.bodies.get(node) or ([callee] if callee else [])
        pairs = zip(inner, facts.inside(graph.nodes[node]), strict=False)
        return [(index, known) for index, known in pairs if known is not None]

    def graphs(self) -> Iterator[Index]:
        """Yield the index of the graph, and of every function and body."""
        for top in (self.index, *self.function_indexes):
            yield from top.graphs()

    def with_pins(self, tensors: Iterable[str]) -> Model:
        return replace(self, pins=tuple(tensors), path=None)

    def with_storage(self, change: Callable[[pb.TensorProto], None]) -> Model:
        """Return the same model after `change` has set how each of its weights is stored."""
        proto = walk.copied(self.proto)
        for tensor, movable in walk.all_tensors(proto):
            if movable:
                change(tensor)
        return self if proto == self.proto else replace(self, proto=proto, path=None)

    def unindexed(self) -> Model:
        """Return the same model for keeping: an index takes several times the graph's memory."""
        return replace(self)

    def as_written(self) -> pb.ModelProto:
        """Return a copy of the protobuf, with its pins and the views of its mapped weights."""
        proto = walk.copied(self.proto)
        add_views(proto)
        if self.pins:
            add_pins(proto, self.pins)
        return proto

    @property
    def control_edges(self) -> list[tuple[str, str]]:
        stored = [entry.value for entry in self.proto.metadata_props if entry.key == CONTROL_EDGES]
        try:
            pairs = json.loads(stored[-1]) if stored else []
        except (ValueError, RecursionError):
            pairs = None
        if not isinstance(pairs, list) or not all(
            isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs
        ):
            raise InputError(f'the metadata {CONTROL_EDGES} is not JSON like [["A", "B"], ...]')
        return [(before, after) for before, after in pairs]

    @property
    def inputs(self) -> list[pb.ValueInfoProto]:
        """The inputs that must be fed."""
        weights = set(walk.weight_names(self.graph))
        return [value for value in self.graph.input if value.name not in weights]

    @property
    def feedable(self) -> list[pb.ValueInfoProto]:
        """The inputs that may be fed. Before IR 4, a weight is listed as one but is constant."""
        return list(self.graph.input) if self.proto.ir_version >= 4 else self.inputs

    @property
    def output_names(self) -> list[str]:
        return [value.name for value in self.graph.output]

    def weight_bytes(self) -> int:
        return sum(tensor_bytes(tensor) for tensor, _ in walk.all_tensors(self.proto))

    def constant_nodes(self, ordered_too: bool = False) -> list[bool]:
        """Say of each node whether it follows from weights alone, and so may be copied.

        A node with a control edge has a place in time, and counts only with `ordered_too`.
        """
        index, known = self.index, walk.functions(self.proto)
        fixed = bytearray(index.dag.values)
        for name in walk.weight_names(self.graph):
            fixed[index.ids[name]] = 1
        ordered = () if ordered_too else index.dag.ordered
        constant = [False] * len(index.nodes)
        for node in index.order:
            if (
                all(fixed[value] for value in index.dag.reads[node])
                and node not in ordered
                and not any(map(ops.is_random, walk.inside(index.nodes[node], known)))
            ):
                constant[node] = True
                for value in index.dag.writes[node]:
                    fixed[value] = 1
        return constant


def store_control_edges(proto: pb.ModelProto, edges: Iterable[tuple[str, str]]) -> None:
    """Put `edges` in the metadata of a protobuf that is still being built."""
    edges = list(dict.fromkeys(edges))
    if edges != Model(proto).control_edges:
        walk.drop(proto.metadata_props, lambda entry: entry.key == CONTROL_EDGES)
        if edges:
            proto.metadata_props.add(key=CONTROL_EDGES, value=json.dumps(edges))

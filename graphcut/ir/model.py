"""A model in memory: its protobuf without weights, its pins and its control edges."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.index import Index, build_index
from graphcut.ir.pins import add_pins
from graphcut.ir.proto import pb
from graphcut.ir.stored import tensor_bytes

CONTROL_EDGES = "graphcut.control_edges"


@dataclass
class Model:
    """Whoever edits `proto` calls `changed` afterwards."""

    proto: pb.ModelProto
    #: The tensors that onnxruntime is made to compute in this order.
    pins: list[str] = field(default_factory=list)
    #: A file that holds exactly this model, if there is one.
    path: Path | None = None

    @property
    def graph(self) -> pb.GraphProto:
        return self.proto.graph

    @cached_property
    def index(self) -> Index:
        return build_index(self.graph, self.control_edges)

    @cached_property
    def function_indexes(self) -> list[Index]:
        return [build_index(function) for function in self.proto.functions]

    def graphs(self) -> Iterator[Index]:
        """Yield the index of the graph, and of every function and body."""
        for top in (self.index, *self.function_indexes):
            yield from top.graphs()

    def changed(self) -> None:
        self.path = None
        self.forget()

    def forget(self) -> None:
        """Free the indexes, which take several times the graph's own memory."""
        for cached in ("index", "function_indexes"):
            vars(self).pop(cached, None)

    def set_pins(self, tensors: Iterable[str]) -> None:
        self.pins, self.path = list(tensors), None

    def copy(self) -> Model:
        proto = pb.ModelProto()
        proto.CopyFrom(self.proto)
        return Model(proto, list(self.pins))

    def as_written(self) -> pb.ModelProto:
        """Return a copy of the protobuf, with its pin nodes."""
        proto = self.copy().proto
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

    def set_control_edges(self, edges: Iterable[tuple[str, str]]) -> None:
        edges = list(dict.fromkeys(edges))
        if edges != self.control_edges:
            walk.drop(self.proto.metadata_props, lambda entry: entry.key == CONTROL_EDGES)
            if edges:
                self.proto.metadata_props.add(key=CONTROL_EDGES, value=json.dumps(edges))
            self.changed()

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
        ordered = {node for edge in index.dag.control for node in edge if not ordered_too}
        constant = [False] * len(index.nodes)
        for node in index.order:
            if (
                all(fixed[value] for value in index.dag.reads[node])
                and node not in ordered
                and not any(map(walk.is_random, walk.inside(index.nodes[node], known)))
            ):
                constant[node] = True
                for value in index.dag.writes[node]:
                    fixed[value] = 1
        return constant

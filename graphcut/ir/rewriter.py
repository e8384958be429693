"""The one way to edit a model: on a copy, which becomes a new model when it is finished."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from graphcut.ir import walk
from graphcut.ir.facts import FactStore
from graphcut.ir.index import Index
from graphcut.ir.model import Model, store_control_edges
from graphcut.ir.proto import pb

Graph = pb.GraphProto | pb.FunctionProto


class Rewriter:
    """Edits a copy of `source`. The copy is made at the first edit, and holds no weights."""

    def __init__(self, source: Model) -> None:
        self.source = source
        #: The last number put after each name.
        self._numbers: dict[str, int] = {}

    @cached_property
    def _copy(self) -> tuple[pb.ModelProto, dict[int, Graph]]:
        """The new protobuf, and its twin of each indexed body and function, by the index's id."""
        source, proto = self.source, walk.copied(self.source.proto)
        pairs: list[tuple[Index, Graph]] = [
            *zip(source.function_indexes, proto.functions, strict=True)
        ]
        if any(node.attribute and walk.bodies(node.attribute) for node in source.graph.node):
            pairs.append((source.index, proto.graph))
        for index, twin in pairs:
            for node, bodies in index.bodies.items():
                pairs += zip(bodies, walk.bodies(twin.node[node].attribute), strict=True)
        return proto, {id(index): twin for index, twin in pairs}

    @property
    def proto(self) -> pb.ModelProto:
        return self._copy[0]

    @property
    def graph(self) -> pb.GraphProto:
        return self.proto.graph

    def twin(self, index: Index) -> Graph:
        """Return the copy of the source's graph, body or function that `index` is of."""
        return self.graph if index is self.source.index else self._copy[1][id(index)]

    @cached_property
    def _taken(self) -> set[str]:
        graphs = list(self.source.graphs())
        names = {name for graph in graphs for name in graph.ids}
        names.update(walk.text(node.name) for graph in graphs for node in graph.nodes)
        names.update(v.name for graph in graphs for v in graph.owner.value_info)
        return names

    def fresh(self, name: str) -> str:
        """Reserve a name like `name` that no value or node has, at any depth."""
        candidate = name
        while candidate in self._taken:
            self._numbers[name] = number = self._numbers.get(name, 1) + 1
            candidate = f"{name}_{number}"
        self._taken.add(candidate)
        return candidate

    def redeclare(self, value: pb.ValueInfoProto, graph: Index) -> None:
        twin = self.twin(graph)
        for old in (*twin.value_info, *(twin.output if isinstance(twin, pb.GraphProto) else ())):
            if old.name == value.name:
                old.CopyFrom(value)

    def set_control_edges(self, edges: Iterable[tuple[str, str]]) -> None:
        store_control_edges(self.proto, edges)

    def keep_nodes(self, index: Index, order: Sequence[int]) -> None:
        """Leave only the nodes in `order` in one graph, in that order. Once for each graph."""
        field = self.twin(index).node
        rank = [len(order)] * len(field)
        for position, node in enumerate(order):
            rank[node] = position
        keys = iter(rank)  # a sort asks for each key once, in the list's order
        field.sort(key=lambda _: next(keys))
        del field[len(order) :]

    def unshadow(self) -> None:
        """Rename each value in a body that shadows an outer one. Do this before moving nodes.

        Shadowing is valid only while the outer value is defined later in the file.
        """
        tops = (self.source.index, *self.source.function_indexes)
        queue: list[tuple[Index, list[Index]]] = [(top, []) for top in tops if top.bodies]
        for graph, outer in queue:
            queue += [(b, [*outer, graph]) for bodies in graph.bodies.values() for b in bodies]
            written = (graph.names[value] for values in graph.dag.writes for value in values)
            new_names = {
                name: self.fresh(name)
                for name in (written if outer else ())
                if any(name in scope.ids and name not in scope.captured for scope in outer)
            }
            if new_names and isinstance(body := self.twin(graph), pb.GraphProto):
                walk.rename_values(body, new_names)

    def finish(self, pins: Iterable[str] | None = None, same_values: bool = True) -> Model:
        """Return the new model, with the source's pins unless others are given.

        With `same_values`, each name that was kept must stand for a value of the same type and
        shape as before. Its facts are then inherited, and only new values need inference.
        """
        source = self.source
        if "_copy" not in vars(self):
            return source if pins is None else source.with_pins(pins)
        facts = FactStore(source.facts if same_values else None)
        return Model(self.proto, source.pins if pins is None else tuple(pins), facts=facts)


def permuted(model: Model, order: Sequence[int]) -> Model:
    """Return the model, without pins, with its nodes in `order`."""
    edit = Rewriter(model)
    edit.unshadow()
    edit.keep_nodes(model.index, order)
    return edit.finish(pins=())

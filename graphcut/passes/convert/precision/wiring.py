"""The values, weights and readers of a model without functions, across all its bodies."""

from __future__ import annotations

import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphcut.ir import walk
from graphcut.ir.arrays import Array, dtype_of, to_array
from graphcut.ir.facts import Facts
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.stored import stored, tensor_bytes

#: A large weight is converted in blocks of about this many elements.
_BLOCK = 1 << 22


class ScopedValue(NamedTuple):
    """Two bodies may use one name, so a value is known by the id of its graph too."""

    graph: int
    name: str


class Read(NamedTuple):
    graph: Index
    node: pb.NodeProto
    position: int


@dataclass(frozen=True, eq=False)
class DenseWeight:
    graph: Index
    name: str
    tensor: pb.TensorProto
    #: The Constant that holds it, if it is no initializer.
    node: pb.NodeProto | None

    @property
    def value(self) -> ScopedValue:
        return ScopedValue(id(self.graph), self.name)

    @property
    def size(self) -> int:
        return math.prod(self.tensor.dims)

    @property
    def bytes(self) -> int:
        return tensor_bytes(self.tensor)

    def array(self) -> Array:
        """Return its elements, mapped from their file if they are in one."""
        if not (where := stored(self.tensor)):
            return to_array(self.tensor)
        dtype = dtype_of(self.tensor.data_type).newbyteorder("<")
        return np.asarray(np.memmap(where.file, dtype, "r", where.offset, tuple(self.tensor.dims)))

    def blocks(self) -> Iterator[Array]:
        flat = self.array().reshape(-1)
        return (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))

    def remove(self, edit: Rewriter) -> None:
        if self.node:
            edit.remove([self.node])
        else:
            edit.remove_weights({self.name}, self.graph)


@dataclass(frozen=True)
class Convertible:
    """The least that a scheme converts or leaves wider."""

    node: pb.NodeProto
    #: The bytes that converting it saves.
    saving: int


def row_ranges(array: Array, multiple: int = 1) -> Iterator[slice]:
    """Yield ranges of the first axis that are small enough to convert at once."""
    step = max(_BLOCK * len(array) // max(array.size, 1) // multiple, 1) * multiple
    return (slice(start, start + step) for start in range(0, len(array), step))


class Wiring:
    def __init__(self, model: Model, facts: Facts) -> None:
        self.model = model
        #: The graphs that may run, outermost first.
        self.graphs = [model.index]
        self._facts = {id(model.index): facts}
        self._owners = {id(model.index): ChainMap(_own_names(model.index))}
        for graph in self.graphs:
            for number in graph.bodies:
                for body, known in model.inside(graph, number, self._facts[id(graph)]):
                    self.graphs.append(body)
                    self._facts[id(body)] = known
        for graph in model.index.graphs():
            for body in (body for bodies in graph.bodies.values() for body in bodies):
                self._owners[id(body)] = self._owners[id(graph)].new_child(_own_names(body))

    def value(self, graph: Index, name: str) -> ScopedValue:
        return ScopedValue(self._owners[id(graph)].get(name, 0), name)

    def element(self, value: ScopedValue) -> int:
        facts = self._facts.get(value.graph)
        return facts[value.name].element if facts and value.name in facts else 0

    def is_float32(self, value: ScopedValue) -> bool:
        return self.element(value) == pb.TensorProto.FLOAT

    def reads(self, graph: Index, node: pb.NodeProto) -> list[ScopedValue]:
        return [self.value(graph, name) for name in node.input]

    def writes(self, graph: Index, node: pb.NodeProto) -> list[ScopedValue]:
        return [ScopedValue(id(graph), name) for name in node.output]

    def nodes(self) -> Iterator[tuple[Index, pb.NodeProto]]:
        """Yield the nodes that may run, each after those whose results it reads."""
        return ((graph, graph.nodes[number]) for graph in self.graphs for number in graph.order)

    def all_nodes(self) -> Iterator[tuple[Index, pb.NodeProto]]:
        """Likewise with the nodes of branches that never run."""
        graphs = self.model.index.graphs()
        return ((graph, graph.nodes[number]) for graph in graphs for number in graph.order)

    @cached_property
    def readers(self) -> dict[ScopedValue, list[Read]]:
        found = defaultdict(list)
        for graph, node in self.all_nodes():
            for position, value in enumerate(self.reads(graph, node)):
                found[value].append(Read(graph, node, position))
        return found

    @cached_property
    def returned(self) -> set[ScopedValue]:
        """The outputs of all graphs."""
        graphs = self.model.index.graphs()
        return {self.value(g, g.names[value]) for g in graphs for value in g.dag.outputs}

    @cached_property
    def weights(self) -> dict[ScopedValue, DenseWeight]:
        """The dense weights that only nodes see: none that a caller may override or fetch."""
        found = []
        for graph in self.graphs:
            assert isinstance(graph.owner, pb.GraphProto)
            is_main = graph is self.model.index
            fed = {value.name for value in (self.model.feedable if is_main else graph.owner.input)}
            tensors = (tensor for tensor in graph.owner.initializer if tensor.name not in fed)
            found += [DenseWeight(graph, tensor.name, tensor, None) for tensor in tensors]
            held = ((node, walk.constant_tensor(node)) for node in graph.nodes)
            found += [
                DenseWeight(graph, node.output[0], tensor, node) for node, tensor in held if tensor
            ]
        return {weight.value: weight for weight in found if weight.value not in self.returned}


def _own_names(graph: Index) -> dict[str, int]:
    return dict.fromkeys(graph.ids.keys() - set(graph.captured), id(graph))

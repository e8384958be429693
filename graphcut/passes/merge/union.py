"""One graph with the nodes and weights of several models: copies once, other clashes renamed."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from graphcut.errors import InputError
from graphcut.ir import ops, walk
from graphcut.ir.contents import Contents
from graphcut.ir.functions import rename_calls
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.stored import is_external, weight_bytes
from graphcut.ir.values import facts_of
from graphcut.storage.manifest import PartEntry
from graphcut.storage.split_folder import SplitFolder


@dataclass
class Piece:
    """A part, and what becomes of its names."""

    entry: PartEntry
    model: Model
    #: A copy of the part's graph, to edit.
    graph: pb.GraphProto
    #: A number for each value. Two values with one number are equal in every run.
    numbers: dict[str, int] = field(default_factory=dict)
    #: The nodes and weights that no earlier part has.
    nodes: list[int] = field(default_factory=list)
    weights: set[str] = field(default_factory=set)
    new_values: dict[str, str] = field(default_factory=dict)
    new_nodes: dict[str, str] = field(default_factory=dict)


class Union:
    """Numbers the values of all parts (value numbering), then names each number."""

    def __init__(
        self, split: SplitFolder, inputs: Collection[str], edit: Rewriter, by_content: bool
    ) -> None:
        """`inputs` are the model's own, those with defaults included. `edit` gets the parts.

        With `by_content`, a weight is shared with an earlier part whatever its name.
        """
        self._split, self._edit, self._by_content = split, edit, by_content
        self._contents = Contents()
        self._numbers: dict[Hashable, int] = {}
        #: The number of each of the model's inputs, and of each value that a part returns.
        self._ends = {name: self._number(("input", name)) for name in inputs}
        self._defaults: dict[str, object] = {}
        #: The number of the first weight with each content, among the parts that are done.
        self._weights: dict[object, int] = {}
        self.renamed: list[str] = []
        self.shared_nodes = self.shared_weights = self.shared_bytes = 0
        graphs = [graph for part in split.parts for graph in part.graphs()]
        self._taken = {*inputs, *(name for graph in graphs for name in graph.ids)}
        self._taken.update(node.name for graph in graphs for node in graph.nodes)
        self.pieces = [
            Piece(entry, part, walk.copied(part.graph))
            for entry, part in zip(split.manifest.parts, split.parts, strict=True)
        ]
        for piece in self.pieces:
            self._import_functions(piece)
            self._number_weights(piece)
            self._number_nodes(piece)
        needed = {*inputs, *split.manifest.outputs}
        needed.update(name for entry in split.manifest.parts for name in entry.inputs)
        self._name({name: number for name, number in self._ends.items() if name in needed})

    def fresh(self, name: str) -> str:
        self._taken.add(name := walk.fresh(name, self._taken))
        return name

    def _rename(self, name: str, piece: Piece) -> str:
        self.renamed.append(name)
        return self.fresh(f"{name}_{piece.entry.name}")

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _import_functions(self, piece: Piece) -> None:
        """This comes first, so that calls of two functions of one name do not look alike."""
        functions = pb.ModelProto(functions=piece.model.proto.functions)
        new_names = self._edit.import_definitions(functions)
        rename_calls(walk.nested(piece.graph.node), new_names)
        self.renamed += [name for _, name, _ in new_names]

    def _number_weights(self, piece: Piece) -> None:
        part, numbers = piece.model, piece.numbers
        feedable = {value.name for value in part.feedable}.intersection(piece.entry.inputs)
        numbers |= {name: self._ends[name] for name in feedable if name in self._ends}
        returned, own = set(piece.entry.outputs), {}
        for name, weight in walk.weights(part.graph).items():
            content = self._contents.of_weight(weight)
            if name in numbers and self._defaults.setdefault(name, content) != content:
                raise InputError(
                    f"part '{piece.entry.name}' gives the input '{name}' another default than "
                    "an earlier part does"
                )
            key = "default" if name in numbers else "weight", name, content
            is_inner = name not in numbers and name not in returned
            if self._by_content and is_inner and content in self._weights:
                self._numbers.setdefault(key, self._weights[content])
            if key in self._numbers:
                self.shared_weights += 1
                self.shared_bytes += weight_bytes(weight)
            else:
                piece.weights.add(name)
            numbers.setdefault(name, self._number(key))
            if is_inner:
                own[content] = numbers[name]
        self._weights = own | self._weights

    def _number_nodes(self, piece: Piece) -> None:
        numbers, index = piece.numbers, piece.model.index
        known = walk.functions(piece.model.proto)
        for number in index.order:
            node = piece.graph.node[number]
            reads = tuple(numbers[index.names[value]] for value in index.dag.reads[number])
            random = any(map(ops.is_random, walk.inside(index.nodes[number], known)))
            alone = (piece.entry.name, number) if random or not index.dag.writes[number] else None
            if (computed := (self._contents.of_node(node), reads, alone)) in self._numbers:
                self.shared_nodes += 1
            else:
                piece.nodes.append(number)
            maker = self._number(computed)
            numbers |= {name: self._number((maker, name)) for name in node.output if name}
        self._ends |= {name: numbers[name] for name in piece.entry.outputs if name in numbers}

    def _name(self, ends: dict[str, int]) -> None:
        """The values that cross keep their names; of others with one name, the first does."""
        names = {number: name for name, number in ends.items()}
        values, nodes = set(ends), set[str]()
        for piece in self.pieces:
            for name, number in piece.numbers.items():
                if number not in names:
                    names[number] = self._rename(name, piece) if name in values else name
                    values.add(name)
                if names[number] != name:
                    piece.new_values[name] = names[number]
            own = [piece.graph.node[number] for number in piece.nodes]
            for node in own:
                if (name := node.name) in nodes and name:
                    node.name = piece.new_nodes[name] = self._rename(name, piece)
            nodes.update(node.name for node in own)

    def import_all(self) -> None:
        """Give the rewriter what each part adds to the earlier ones."""
        places: dict[int, bytes] = {}
        for piece in self.pieces:
            graph = _own_graph(piece)
            # Tied weights have several names and one place in a data file.
            for tensor in filter(is_external, graph.initializer):
                number = self._contents.number(walk.copied(tensor))
                tensor.raw_data = places.setdefault(number, tensor.raw_data)
            if piece.entry.name in (*self._split.edited, *self._split.unverified):
                self._forget_dimension_names(graph)
            names = {name: piece.new_values.get(name, name) for name in piece.numbers}
            self._edit.import_graph(self._edit.append(), graph, names)

    def _forget_dimension_names(self, graph: pb.GraphProto) -> None:
        """Tools number each part's dimensions from 0, and onnxruntime takes those of one name to
        be equal. So an edited part keeps only the names that the model's inputs have."""
        inputs = self._split.signature.graph.input
        shared = {dim for value in inputs for dim in facts_of(value.type).dims or ()}
        for value in graph.value_info:
            for dim in value.type.tensor_type.shape.dim:
                if dim.HasField("dim_param") and dim.dim_param not in shared:
                    dim.ClearField("dim_param")


def _own_graph(piece: Piece) -> pb.GraphProto:
    """Return the part's graph without what earlier parts have."""
    graph = piece.graph
    graph.ClearField("input")
    walk.keep(graph.node, piece.nodes)
    walk.drop(graph.initializer, lambda tensor: tensor.name not in piece.weights)
    walk.drop(graph.sparse_initializer, lambda sparse: sparse.values.name not in piece.weights)
    return graph

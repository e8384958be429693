"""One graph with the nodes and weights of all parts: copies once, and other clashes renamed."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from graphcut.errors import InputError
from graphcut.ir import ops, walk
from graphcut.ir.contents import Contents
from graphcut.ir.functions import Functions, redefined, rename_functions
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.stored import is_external, weight_bytes
from graphcut.storage.manifest import PartEntry
from graphcut.storage.split_folder import SplitFolder


@dataclass
class Piece:
    """A part, and what becomes of its names."""

    entry: PartEntry
    model: Model
    #: A copy of the part's protobuf, to edit.
    proto: pb.ModelProto
    #: A number for each value. Two values with one number are equal in every run.
    numbers: dict[str, int] = field(default_factory=dict)
    #: The nodes and weights that no earlier part has.
    nodes: list[int] = field(default_factory=list)
    weights: set[str] = field(default_factory=set)
    new_values: dict[str, str] = field(default_factory=dict)
    new_nodes: dict[str, str] = field(default_factory=dict)


class Union:
    """Numbers the values of all parts (value numbering), then names each number."""

    def __init__(self, split: SplitFolder, inputs: Collection[str]) -> None:
        """`inputs` are the model's own, those with defaults included."""
        self._contents = Contents()
        self._numbers: dict[Hashable, int] = {}
        #: The number of each of the model's inputs, and of each value that a part returns.
        self._ends = {name: self._number(("input", name)) for name in inputs}
        self._defaults: dict[str, object] = {}
        self._functions: Functions = {}
        self.renamed: list[str] = []
        self.shared_nodes = self.shared_weights = self.shared_bytes = 0
        graphs = [graph for part in split.parts for graph in part.graphs()]
        self.taken = {*inputs, *(name for graph in graphs for name in graph.ids)}
        self.taken.update(walk.text(node.name) for graph in graphs for node in graph.nodes)
        self.taken.update(f.name for part in split.parts for f in part.proto.functions)
        self.pieces = [
            Piece(entry, part, walk.copied(part.proto))
            for entry, part in zip(split.manifest.parts, split.parts, strict=True)
        ]
        for piece in self.pieces:
            self._separate_functions(piece)
            self._number_values(piece)
        needed = {*inputs, *split.manifest.outputs}
        needed.update(name for entry in split.manifest.parts for name in entry.inputs)
        self._name({name: number for name, number in self._ends.items() if name in needed})

    def fresh(self, name: str) -> str:
        self.taken.add(name := walk.fresh(name, self.taken))
        return name

    def _rename(self, name: str, piece: Piece) -> str:
        self.renamed.append(name)
        return self.fresh(f"{name}_{piece.entry.name}")

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _separate_functions(self, piece: Piece) -> None:
        """Rename the functions that an earlier part defines otherwise, and their callers."""
        proto, earlier = piece.proto, self._functions
        known = walk.functions(proto)
        rename_functions(
            proto, {key: self._rename(known[key].name, piece) for key in redefined(known, earlier)}
        )
        walk.drop(proto.functions, lambda function: walk.function_key(function) in earlier)
        earlier |= walk.functions(proto)

    def _number_values(self, piece: Piece) -> None:
        part, numbers = piece.model, piece.numbers
        index, known = part.index, walk.functions(part.proto)
        feedable = {value.name for value in part.feedable}.intersection(piece.entry.inputs)
        numbers |= {name: self._ends[name] for name in feedable if name in self._ends}
        for name, weight in walk.weights(part.graph).items():
            content = self._contents.of_weight(weight)
            if name in numbers and self._defaults.setdefault(name, content) != content:
                raise InputError(
                    f"part '{piece.entry.name}' gives the input '{name}' another default than "
                    "an earlier part does"
                )
            key = "default" if name in numbers else "weight", name, content
            if key in self._numbers:
                self.shared_weights += 1
                self.shared_bytes += weight_bytes(weight)
            else:
                piece.weights.add(name)
            numbers.setdefault(name, self._number(key))
        for number in index.order:
            node = piece.proto.graph.node[number]
            reads = tuple(numbers[index.names[value]] for value in index.dag.reads[number])
            random = any(map(ops.is_random, walk.inside(index.nodes[number], known)))
            alone = (piece.entry.name, number) if random or not index.dag.writes[number] else None
            if (computed := (self._contents.of_node(node), reads, alone)) in self._numbers:
                self.shared_nodes += 1
            else:
                piece.nodes.append(number)
            maker = self._number(computed)
            numbers |= {name: self._number((maker, name)) for name in node.output if name}
        self._ends |= {name: numbers[name] for name in piece.entry.outputs}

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
            own = [piece.proto.graph.node[number] for number in piece.nodes]
            for node in own:
                if (name := walk.text(node.name)) in nodes and name:
                    node.name = piece.new_nodes[name] = self._rename(name, piece)
            nodes.update(walk.text(node.name) for node in own)

    def add_to(self, proto: pb.ModelProto) -> None:
        graph, noted = proto.graph, set[str]()
        for piece in self.pieces:
            own = piece.proto.graph
            walk.drop(own.initializer, lambda t: t.name not in piece.weights)  # noqa: B023
            walk.drop(own.sparse_initializer, lambda s: s.values.name not in piece.weights)  # noqa: B023
            walk.rename_values(own, piece.new_values)
            graph.node.extend(own.node[number] for number in piece.nodes)
            graph.initializer.extend(own.initializer)
            graph.sparse_initializer.extend(own.sparse_initializer)
            notes = [note for note in own.quantization_annotation if note.tensor_name not in noted]
            graph.quantization_annotation.extend(notes)
            noted.update(note.tensor_name for note in notes)
            proto.functions.extend(piece.proto.functions)
        # Tied weights have several names and one place in a data file.
        places: dict[int, bytes] = {}
        for tensor in filter(is_external, graph.initializer):
            number = self._contents.number(walk.copied(tensor))
            tensor.raw_data = places.setdefault(number, tensor.raw_data)

"""Making a self-contained model from some of another's nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from graphcut.ir import walk
from graphcut.ir.facts import FactStore
from graphcut.ir.model import Model, store_control_edges
from graphcut.ir.proto import pb

_LISTS = (
    "node",
    "input",
    "output",
    "value_info",
    "initializer",
    "sparse_initializer",
    "quantization_annotation",
)


class Carver:
    """Indexes a model once, so that each subgraph costs only its own size."""

    def __init__(self, model: Model) -> None:
        self._model = model
        graph = model.graph
        shell = walk.copied(model.proto)
        store_control_edges(shell, [])
        for name in _LISTS:
            shell.graph.ClearField(name)
        shell.ClearField("functions")
        shell.ClearField("training_info")
        self._shell = shell.SerializeToString()
        self._functions = walk.functions(model.proto)
        self._dense = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        self._inputs = {value.name: value for value in graph.input}
        self._info = {value.name: value for value in graph.value_info}
        self._notes = defaultdict(list)
        for note in graph.quantization_annotation:
            self._notes[note.tensor_name].append(note)
        self._pin_rank = {name: rank for rank, name in enumerate(model.pins)}
        self._waits = defaultdict(list)
        for (before, after), names in zip(
            model.index.dag.control, model.control_edges, strict=True
        ):
            self._waits[after].append((before, names))

    def is_weight(self, name: str) -> bool:
        return name in self._dense or name in self._sparse

    def needs(self, nodes: Sequence[int]) -> list[str]:
        """Return what `nodes` read and do not write, weights included, in first-use order."""
        index = self._model.index
        dag, inside = index.dag, set(nodes)
        values = (v for node in nodes for v in dag.reads[node] if dag.producer[v] not in inside)
        return [index.names[value] for value in dict.fromkeys(values)]

    def carve(
        self,
        nodes: Sequence[int],
        inputs: Iterable[pb.ValueInfoProto],
        outputs: Iterable[pb.ValueInfoProto],
        without_weights: Collection[str] = (),
    ) -> Model:
        """Return a model of `nodes` and the weights, functions and notes that they need."""
        index = self._model.index
        proto = pb.ModelProto.FromString(self._shell)
        graph = proto.graph
        graph.node.extend(index.nodes[node] for node in nodes)
        graph.input.extend(inputs)
        graph.output.extend(outputs)
        given = {value.name for value in graph.input}
        ends = given.union(value.name for value in graph.output)
        written = [index.names[value] for node in nodes for value in index.dag.writes[node]]
        # A node with several outputs may write an input again, beside a value that is needed.
        for node in () if given.isdisjoint(written) else graph.node:
            node.output[:] = [walk.fresh(n, index.ids) if n in given else n for n in node.output]
        names = dict.fromkeys([*self.needs(nodes), *written, *(v.name for v in graph.output)])
        for name in list(names):
            for note in self._notes.get(name, ()):
                graph.quantization_annotation.append(note)
                names |= dict.fromkeys(entry.value for entry in note.quant_parameter_tensor_names)
        for name in names:
            if name in self._info and name not in ends:
                graph.value_info.append(self._info[name])
            if name in without_weights or not self.is_weight(name):
                continue
            if name in self._dense:
                graph.initializer.append(self._dense[name])
            else:
                graph.sparse_initializer.append(self._sparse[name])
            if name in self._inputs and name not in given:
                graph.input.append(self._inputs[name])
        used = walk.called(graph.node, self._functions)
        proto.functions.extend(f for key, f in self._functions.items() if key in used)
        ranks = sorted(self._pin_rank[name] for name in written if name in self._pin_rank)
        pins = [self._model.pins[rank] for rank in ranks]
        inside = set(nodes)
        edges = (e for node in nodes for before, e in self._waits.get(node, ()) if before in inside)
        store_control_edges(proto, edges)
        return Model(proto, pins, facts=FactStore(self._model.facts))


def drop_declared_shapes(proto: pb.ModelProto) -> None:
    """Clear the shapes that a model declares for anything but its inputs. Types stay."""
    graphs = [body for node in walk.all_nodes(proto) for body in walk.bodies(node.attribute)]
    values = [value for body in graphs for value in body.input]
    values += [v for graph in (proto.graph, *graphs) for v in (*graph.value_info, *graph.output)]
    values += [value for function in proto.functions for value in function.value_info]
    for value in values:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")

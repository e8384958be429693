"""The one way to edit a model: operations on a copy, which becomes a new model when finished.

Operations name the source's nodes and graphs, and a graph of None is the main one. Each keeps
names, opsets, declarations, pins, control edges and facts right.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.draft import Draft, Graph, constant_node, defined, moved_edges
from graphcut.ir.facts import FactStore
from graphcut.ir.functions import redefined, rename_functions
from graphcut.ir.index import Index
from graphcut.ir.model import Model, store_control_edges
from graphcut.ir.proto import pb
from graphcut.ir.stale import dependents, drop_declarations, refines

if TYPE_CHECKING:
    from graphcut.ir.builder import Builder

Node = pb.NodeProto


class Rewriter:
    """Edits a copy of `source`. The copy is made at the first edit, and holds no weights."""

    def __init__(self, source: Model) -> None:
        self.source = source
        #: The last number put after each name.
        self._numbers: dict[str, int] = {}
        self._drafts: dict[int, Draft] = {}
        self._edges: list[tuple[str, str]] | None = None
        #: Names that are new, that stand for other values now, and of which more is known now.
        self._new, self._changed, self._refined = set[str](), set[str](), set[str]()
        #: The values that `declare` has described, or `add_weight` has stored.
        self._declared, self._stored = set[str](), set[str]()
        #: The names that only bodies of imported graphs define.
        self._in_bodies = set[str]()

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
    def _proto(self) -> pb.ModelProto:
        return self._copy[0]

    @property
    def _graph(self) -> pb.GraphProto:
        return self._proto.graph

    def _twin(self, index: Index | None) -> Graph:
        is_main = index is None or index is self.source.index
        return self._graph if is_main else self._copy[1][id(index)]

    def _draft(self, graph: Index | None) -> Draft:
        graph = graph or self.source.index
        if id(graph) not in self._drafts:
            self._drafts[id(graph)] = Draft(graph, self._twin(graph), self.fresh)
        return self._drafts[id(graph)]

    @cached_property
    def _sites(self) -> dict[int, tuple[Index, int]]:
        graphs = self.source.graphs()
        return {id(node): (graph, at) for graph in graphs for at, node in enumerate(graph.nodes)}

    def _site(self, node: Node) -> tuple[Draft, int]:
        graph, number = self._sites[id(node)]
        return self._draft(graph), number

    @cached_property
    def _functions(self) -> dict[int, pb.FunctionProto]:
        """The copy of the function that each graph is, or lies in."""
        pairs = zip(self.source.function_indexes, self._proto.functions, strict=False)
        return {id(graph): function for top, function in pairs for graph in top.graphs()}

    def _top(self, graph: Index | None) -> pb.ModelProto | pb.FunctionProto:
        return self._functions.get(id(graph), self._proto)

    @cached_property
    def _taken(self) -> set[str]:
        graphs = list(self.source.graphs())
        names = {name for graph in graphs for name in graph.ids}
        names.update(node.name for graph in graphs for node in graph.nodes)
        names.update(v.name for graph in graphs for v in graph.owner.value_info)
        return names

    def fresh(self, name: str) -> str:
        """Reserve a name like `name` that no value or node has, at any depth."""
        candidate = name
        while candidate in self._taken:
            self._numbers[name] = number = self._numbers.get(name, 1) + 1
            candidate = f"{name}_{number}"
        self._taken.add(candidate)
        self._new.add(candidate)
        return candidate

    # Nodes

    def find(self, *op_types: str) -> list[Node]:
        """Return the source's nodes of these ONNX ops, in bodies and functions too."""
        return [
            n for graph in self.source.graphs() for n in graph.nodes if walk.is_op(n, *op_types)
        ]

    def replace(self, node: Node) -> Builder:
        """Return a builder for nodes that write the same values under the same names.

        They take over the node's place, scope, metadata, name and control edges. If inference
        finds that a value is another after all, no fact of the source is inherited.
        """
        draft, number = self._site(node)
        builder = draft.replacements[number] = self._builder(draft.index, node)
        return builder

    def before(self, node: Node, prefix: str = "") -> Builder:
        """Return a builder for new nodes just before `node`, in its scope."""
        draft, number = self._site(node)
        return draft.insert(self._builder(draft.index, prefix or node), number, after=False)

    def after(self, node: Node) -> Builder:
        draft, number = self._site(node)
        return draft.insert(self._builder(draft.index, node), number, after=True)

    def prepend(self, prefix: str = "", graph: Index | None = None) -> Builder:
        """Return a builder for new nodes at the start of a graph. `prefix` starts their names."""
        return self._draft(graph).insert(self._builder(graph, prefix), None, after=False)

    def append(self, prefix: str = "", graph: Index | None = None) -> Builder:
        return self._draft(graph).insert(self._builder(graph, prefix), None, after=True)

    def _builder(self, graph: Index | None, near: Node | str) -> Builder:
        from graphcut.ir.builder import Builder, opset_of  # imports numpy

        prefix = near if isinstance(near, str) else f"{near.name or near.op_type}_"
        return Builder(self.fresh, opset_of(self._top(graph)), prefix, graph or self.source.index)

    def remove(self, nodes: Iterable[Node]) -> None:
        """Remove nodes. Their values must be unread by then, or have other writers."""
        for draft, number in map(self._site, nodes):
            draft.replacements[number] = None

    def change(self, node: Node) -> Node:
        """Return the node's copy to edit at will. What was known downstream of it is dropped."""
        draft, number = self._site(node)
        self._changed.update(filter(None, node.output))
        return draft.twin.node[number]

    def redirect(self, node: Node, equal: Mapping[str, str]) -> None:
        """Make one node, and its bodies, read equal values of other names."""
        draft, number = self._site(node)
        if number in draft.index.bodies or not equal.keys().isdisjoint(node.input):
            walk.rename_reads([draft.twin.node[number]], equal)
            draft.rewritten.update(node.output)

    def rename_node(self, node: Node, name: str) -> None:
        draft, number = self._site(node)
        draft.twin.node[number].name = name

    def arrange(self, order: Sequence[int], graph: Index | None = None) -> None:
        """Leave only the source's nodes in `order`, in that order, each with what is inserted at it."""
        self._draft(graph).order = order

    def edited(self, graph: Index) -> Graph:
        """Return a copy of a body or function as it is now. It takes no edits after this."""
        self._apply(list(graph.graphs()))
        return walk.copied(self._twin(graph))

    def copy_of(self, node: Node) -> Node:
        """Return a copy of a node with the edits to it and to its bodies, which then take no more."""
        draft, number = self._site(node)
        self._apply([g for body in draft.index.bodies.get(number, ()) for g in body.graphs()])
        return walk.copied(draft.twin.node[number])

    # Values

    def replace_uses(self, equal: Mapping[str, str], graph: Index | None = None) -> None:
        """Make the source's nodes and their replacements read equal values of other names.

        Inserted nodes follow only where the old value is gone. Outputs keep their names.
        """
        self._draft(graph).uses.update(equal)

    def detach(self, name: str, suffix: str = "_inner") -> str:
        """Give a value of the main graph a new name everywhere but in the signature; return that.

        Inserted nodes then join the two: they write the old name of an output, or the new name of
        an input, which keeps its type and shape.
        """
        self._draft(None).detached[name] = inner = self.fresh(name + suffix)
        self._refined.add(name)
        return inner

    def rename(self, new_names: Mapping[str, str]) -> None:
        """Rename values of the main graph, after all other edits. An inner value makes way."""
        source, main = self.source, self._draft(None)
        signature = {value.name for value in (*source.graph.input, *source.graph.output)}
        wanted = set(new_names.values())
        if clashes := sorted(wanted & signature - set(new_names)):
            raise InputError(f"the model has an input or an output '{clashes[0]}' already")
        self._taken.update(wanted)
        self._new.update(wanted)
        self._refined.update(value.name for value in source.graph.input if value.name in new_names)
        for graph in source.index.graphs():
            held = wanted.intersection(graph.ids).difference(graph.captured)
            self._draft(graph).names.update({name: self.fresh(name) for name in sorted(held)})
        main.names.update(new_names)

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
            if new_names and isinstance(body := self._twin(graph), pb.GraphProto):
                walk.rename_values(body, new_names)

    def add_weight(self, weight: walk.Weight, graph: Index | None = None) -> None:
        """Store a weight under its name: a fresh one, or that of a removed node's output."""
        twin, name = self._twin(graph), walk.weight_name(weight)
        self._stored.add(name)
        # A function has no weights, and before IR 4 each would have to be an input.
        if isinstance(twin, pb.FunctionProto) or self._proto.ir_version < 4:
            self.prepend(graph=graph).nodes.append(constant_node(weight))
        elif isinstance(weight, pb.TensorProto):
            twin.initializer.append(weight)
        else:
            twin.sparse_initializer.append(weight)

    def change_weights(self, weights: Iterable[pb.TensorProto], graph: Index | None = None) -> None:
        """Put other tensors in place of the dense weights of their names."""
        twin, by_name = self._twin(graph), {tensor.name: tensor for tensor in weights}
        for old in twin.initializer if isinstance(twin, pb.GraphProto) else ():
            if new := by_name.get(old.name):
                alike = (old.data_type, old.dims) == (new.data_type, new.dims)
                is_shape = not alike or new.data_type == new.INT64
                (self._changed if is_shape else self._refined).add(old.name)
                old.CopyFrom(new)

    def remove_weights(self, names: Collection[str], graph: Index | None = None) -> None:
        if names and isinstance(twin := self._twin(graph), pb.GraphProto):
            walk.drop(twin.initializer, lambda tensor: tensor.name in names)
            walk.drop(twin.sparse_initializer, lambda sparse: sparse.values.name in names)
            self._draft(graph).dropped.update(names)
            if self.source.proto.ir_version < 4 and twin is self._graph:
                walk.drop(twin.input, lambda value: value.name in names)

    # The signature and declarations

    def set_inputs(self, values: Iterable[pb.ValueInfoProto], graph: Index | None = None) -> None:
        """What was known downstream of an input whose type changes is dropped."""
        twin, values = self._twin(graph), list(map(walk.copied, values))
        assert isinstance(twin, pb.GraphProto)
        old = {value.name: value.type for value in twin.input}
        self._refined.update(old.keys() - {value.name for value in values})
        for value in values:
            if old.get(value.name) != value.type:
                narrower = value.name in old and refines(value.type, old[value.name])
                (self._refined if narrower else self._changed).add(value.name)
        del twin.input[:]
        twin.input.extend(values)

    def set_outputs(self, values: Iterable[pb.ValueInfoProto], graph: Index | None = None) -> None:
        twin, values = self._twin(graph), list(map(walk.copied, values))
        assert isinstance(twin, pb.GraphProto)
        del twin.output[:]
        twin.output.extend(values)

    def declare(self, values: Iterable[pb.ValueInfoProto], graph: Index | None = None) -> None:
        """State the types of inner values and outputs, in place of what was stated."""
        twin, by_name = self._twin(graph), {value.name: value for value in values}
        self._declared.update(by_name)
        stated = [*twin.value_info, *(twin.output if isinstance(twin, pb.GraphProto) else ())]
        for old in stated:
            if old.name in by_name:
                old.CopyFrom(by_name[old.name])
        have = {value.name for value in stated}
        twin.value_info.extend(value for name, value in by_name.items() if name not in have)

    def undeclare(self, names: Collection[str], graph: Index | None = None) -> None:
        walk.drop(self._twin(graph).value_info, lambda value: value.name in names)

    # The model

    def set_control_edges(self, edges: Iterable[tuple[str, str]]) -> None:
        """Use these in place of the source's. They name the source's nodes, or new ones."""
        self._edges = list(edges)
        store_control_edges(self._proto, self._edges)

    def set_metadata(self, key: str, value: str | None) -> None:
        walk.drop(self._proto.metadata_props, lambda entry: entry.key == key)
        if value is not None:
            self._proto.metadata_props.add(key=key, value=value)

    def name_graph(self, name: str, graph: Index | None = None) -> None:
        self._twin(graph).name = name

    def set_ir_version(self, version: int) -> None:
        """Before IR 4 a weight is listed as an input; later that would let it be overridden."""
        if self._proto.ir_version < 4 <= version:
            weights = set(walk.weight_names(self._graph))
            walk.drop(self._graph.input, lambda value: value.name in weights)
        self._proto.ir_version = version

    def set_opset(self, version: int | None, domain: str = "") -> None:
        """Set a domain's version, in functions too, or remove it. Later builders spell for it."""
        for imports in (self._proto.opset_import, *(f.opset_import for f in self._proto.functions)):
            if version is None:
                walk.drop(imports, lambda opset: walk.domain(opset.domain) == domain)
                continue
            for opset in imports:
                if walk.domain(opset.domain) == domain:
                    opset.version = version
        if version is not None:
            self.import_opsets([pb.OperatorSetIdProto(domain=domain, version=version)])

    def remove_functions(self, keys: Collection[walk.FunctionKey]) -> None:
        _ = self._functions  # pairs them with their indexes while none is missing
        walk.drop(self._proto.functions, lambda function: walk.function_key(function) in keys)

    # Other graphs

    def import_opsets(
        self, opsets: Iterable[pb.OperatorSetIdProto], graph: Index | None = None
    ) -> dict[str, tuple[int, int]]:
        """Add the domains that are missing. Return both versions, ours first, of those that differ."""
        differing = {}
        for opset in opsets:
            domain = walk.domain(opset.domain)
            for imports in (self._proto.opset_import, self._top(graph).opset_import):
                ours = [o.version for o in imports if walk.domain(o.domain) == domain]
                if not ours:
                    imports.append(opset)
            if ours and ours[0] != opset.version:
                differing[domain] = ours[0], opset.version
        return differing

    def import_definitions(self, other: pb.ModelProto) -> dict[walk.FunctionKey, str]:
        """Add another model's domains and functions, and raise the IR version to its own.

        Return the new names of the functions that this model defines otherwise, for
        `functions.rename_calls`. A domain that both have keeps this model's version.
        """
        self.set_ir_version(max(self._proto.ir_version, other.ir_version))
        self.import_opsets(other.opset_import)
        ours, theirs = walk.functions(self._proto), pb.ModelProto(functions=other.functions)
        taken, new_names = {name for _, name, _ in (*ours, *walk.functions(other))}, {}
        for key in redefined(walk.functions(theirs), ours):
            new_names[key] = walk.fresh(key[1], taken)
            taken.add(new_names[key])
        rename_functions(theirs, new_names)
        self._proto.functions.extend(
            f for f in theirs.functions if walk.function_key(f) not in ours
        )
        return new_names

    def import_graph(
        self, at: Builder, other: pb.GraphProto, names: Mapping[str, str]
    ) -> dict[str, str]:
        """Graft a copy of another graph, with `names` for its values; return the name of each.

        The others keep their names where those are free here.
        """
        other = walk.copied(other)
        self._taken.update(names.values())
        new_names = {name: names.get(name) or self.fresh(name) for name in defined(other)}
        bodies = walk.nested_bodies(other.node)
        # Sibling bodies may share a name, those of earlier imports too.
        inner = dict.fromkeys(name for body in bodies for name in defined(body))
        self._in_bodies.difference_update(names.values())
        free = {name: name if name in self._in_bodies else self.fresh(name) for name in inner}
        self._in_bodies.update(free.values())
        for body in reversed(bodies):
            walk.rename_values(body, {name: free[name] for name in defined(body)})
        walk.rename_values(other, {**names, **new_names})
        self.graft(at, other)
        return new_names

    def graft(self, at: Builder, other: pb.GraphProto) -> None:
        """Add a graph's nodes, weights and notes to a builder of this rewriter, names unchanged."""
        graph, own = at.target, set(defined(other))
        at.nodes += other.node
        self._taken.update(own)
        for weight in walk.weights(other).values():
            self.add_weight(weight, graph)
        self._draft(graph).described += [value for value in other.value_info if value.name in own]
        if isinstance(twin := self._twin(graph), pb.GraphProto):
            notes = other.quantization_annotation
            twin.quantization_annotation.extend(n for n in notes if n.tensor_name in own)

    # Finishing

    def _apply(self, graphs: Sequence[Index]) -> None:
        """Carry out what is pending in `graphs`, which are listed outermost first."""
        for graph in reversed(graphs):
            if (draft := self._drafts.get(id(graph))) and not draft.applied:
                draft.apply(self._stored)
                missing = (pb.OperatorSetIdProto(domain=d, version=1) for d in draft.domains)
                self.import_opsets(missing, graph)

    def finish(self, pins: Iterable[str] | None = None) -> Model:
        """Return the new model, with the source's pins unless others are given."""
        source = self.source
        if "_copy" not in vars(self):
            return source if pins is None else source.with_pins(pins)
        pins = list(source.pins if pins is None else pins)
        changed, refined = self._changed, self._refined
        if self._drafts:
            self._apply(list(source.graphs()))
        if main := self._drafts and self._drafts.get(id(source.index)):
            edges = source.control_edges if self._edges is None else self._edges
            store_control_edges(self._proto, moved_edges(edges, main))
            pins = [type(pin)(main.new_name(pin)) for pin in pins if pin not in main.unwritten]
            # The nodes behind a detached input still get the type and shape that they did.
            behind = {value.name for value in source.graph.input if value.name in main.detached}
            changed = set(map(main.new_name, changed - behind))
            refined = {main.names.get(name, name) for name in refined}
        model = Model(self._proto, tuple(pins), facts=FactStore(source.facts))
        outdated = dependents(model, changed)
        drop_declarations(model, outdated - self._declared)
        model.facts.stale.update(self._new, outdated, dependents(model, refined - outdated))
        model.facts.rewritten.update(self._stored, *(d.rewritten for d in self._drafts.values()))
        self._drafts.clear()  # they refer to this rewriter, and the cycle would keep the source's index
        return model


def permuted(model: Model, order: Sequence[int]) -> Model:
    """Return the model, without pins, with its nodes in `order`."""
    edit = Rewriter(model)
    edit.unshadow()
    edit.arrange(order)
    return edit.finish(pins=())

"""Putting a branch of an If, or the body of a function, in place of its node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.index import Index, node_label
from graphcut.ir.model import Model
from graphcut.ir.pins import take_pins
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Graph, Rewriter

#: A node: the `id` of its graph's index, and its number there.
Site = tuple[int, int]
#: The domain of the functions in a split's parent. Their nodes have the original's names.
PARTS_DOMAIN = "graphcut.parts"
#: Nested calls can multiply without end. A graph of this many nodes takes gigabytes.
MOST_NODES = 2_000_000


def inlined(model: Model, chosen: Mapping[Site, Index]) -> Model:
    """Return the model with each chosen node replaced by one of its branches, or by its function.

    Names are kept unless they collide. Choices within a chosen branch are made too; a function
    is copied as it is in `model`.
    """
    if not chosen:
        return model
    inliner = _Inliner(model, chosen)
    for top in (model.index, *model.function_indexes):
        inliner.inline_within(top)
    return inliner.finish()


def flattened(model: Model) -> Model:
    """Return the model with every call inlined, and without functions."""
    if not model.proto.functions:
        return model
    _check_growth(model)
    while chosen := {
        (id(graph), number): model.callees[walk.callee(node)]
        for graph in model.index.graphs()
        for number, node in enumerate(graph.nodes)
        if walk.callee(node) in model.callees
    }:
        model = inlined(model, chosen)
    edit = Rewriter(model)
    local = {function.domain for function in model.proto.functions}
    local -= {*walk.ONNX_DOMAINS, *(node.domain for node in walk.nested(model.graph.node))}
    edit.proto.ClearField("functions")
    walk.drop(edit.proto.opset_import, lambda opset: opset.domain in local)
    return edit.finish()


def _check_growth(model: Model) -> None:
    known, total = walk.functions(model.proto), 0
    level = Counter(map(walk.callee, walk.nested(model.graph.node)))
    while level:
        total += level.total()
        calls, level = [(known[key], n) for key, n in level.items() if key in known], Counter()
        for function, times in calls:
            for node in walk.function_nodes(function):
                level[walk.callee(node)] += times
    if total > MOST_NODES:
        raise InputError(f"inlining would make {total:,} nodes, and the limit is {MOST_NODES:,}")


def defined(graph: Graph) -> list[str]:
    """Return the names that a graph itself defines."""
    inputs = [value if isinstance(value, str) else value.name for value in graph.input]
    written = (name for node in graph.node for name in node.output if name)
    return list(dict.fromkeys([*inputs, *walk.weight_names(graph), *written]))


def bind_attributes(node: pb.NodeProto, bound: Mapping[str, pb.AttributeProto]) -> None:
    """Give a copy of a function's node the attributes that a call passes."""
    walk.drop(node.attribute, lambda a: a.ref_attr_name and a.ref_attr_name not in bound)
    for attribute in node.attribute:
        if attribute.ref_attr_name:
            name = attribute.name
            attribute.CopyFrom(bound[attribute.ref_attr_name])
            attribute.name = name


def constant_node(weight: walk.Weight) -> pb.NodeProto:
    node = pb.NodeProto(op_type="Constant")
    if isinstance(weight, pb.TensorProto):
        node.output.append(weight.name)
        node.attribute.add(name="value", type=pb.AttributeProto.TENSOR, t=weight)
    else:
        node.output.append(weight.values.name)
        kind = pb.AttributeProto.SPARSE_TENSOR
        node.attribute.add(name="sparse_value", type=kind, sparse_tensor=weight)
    return node


class _Inliner:
    def __init__(self, model: Model, chosen: Mapping[Site, Index]) -> None:
        self._model, self._chosen, self._edit = model, chosen, Rewriter(model)
        self._edges = model.control_edges
        #: How many of the graphs that remain define each name.
        self._definitions = Counter[str]()

    @cached_property
    def _calls(self) -> Counter[walk.FunctionKey]:
        return Counter(map(walk.callee, walk.all_nodes(self._model.proto)))

    def finish(self) -> Model:
        edit = self._edit
        edit.set_control_edges(self._edges)
        return edit.finish([*self._model.pins, *take_pins(edit.proto)], same_values=False)

    def inline_within(self, top: Index) -> None:
        graphs = [top]
        for graph in graphs:
            for number, bodies in graph.bodies.items():
                choice = self._chosen.get((id(graph), number))
                graphs += [body for body in bodies if body is choice] or bodies
        self._definitions = Counter(name for graph in graphs for name in defined(graph.owner))
        for graph in reversed(graphs):  # a branch is complete before it is copied
            sites = [n for n in range(len(graph.nodes)) if (id(graph), n) in self._chosen]
            if sites:
                self._replace(top, graph, sites)

    def _replace(self, top: Index, graph: Index, sites: Sequence[int]) -> None:
        host = self._edit.twin(graph)
        places: list[Sequence[int]] = [[number] for number in range(len(graph.nodes))]
        node_names = {node.name for node in host.node}
        described = {value.name for value in host.value_info}
        if isinstance(host, pb.GraphProto):
            described.update(value.name for value in host.output)
        for number in sites:
            node, inner = walk.copied(host.node[number]), self._chosen[id(graph), number]
            if isinstance(inner.owner, pb.FunctionProto):
                self._import_opsets(inner.owner, top)
                body = self._call(node, inner.owner)
            else:
                body = self._branch(node, inner)
            self._move_weights(body, host)
            for made in body.node:
                if made.name in node_names and made.name:
                    made.name = self._edit.fresh(walk.text(made.name))
                node_names.add(made.name)
                own = {entry.key for entry in made.metadata_props}
                made.metadata_props.extend(e for e in node.metadata_props if e.key not in own)
            if graph is self._model.index:
                self._move_edges(node.name, body)
            written = set(defined(body)) - described
            host.value_info.extend(value for value in body.value_info if value.name in written)
            places[number] = range(len(host.node), len(host.node) + len(body.node))
            host.node.extend(body.node)
        self._edit.keep_nodes(graph, [at for place in places for at in place])

    def _branch(self, node: pb.NodeProto, branch: Index) -> pb.GraphProto:
        body = walk.copied(self._edit.twin(branch))
        assert isinstance(body, pb.GraphProto)
        own = defined(body)
        self._definitions.subtract(own)
        new_names = self._results(node, body)
        for name in own:
            if name not in new_names:
                new_names[name] = self._claim(name)
        return self._connected(node, body, new_names)

    def _call(self, node: pb.NodeProto, function: pb.FunctionProto) -> pb.GraphProto:
        body = pb.GraphProto(node=function.node, value_info=function.value_info)
        body.output.extend(pb.ValueInfoProto(name=name) for name in function.output)
        only = self._calls[walk.callee(node)] == 1
        scope = walk.text(node.name) or f"{node.op_type}_{walk.first_output(node)}"
        for made in walk.nested(body.node):
            name = walk.text(made.name)
            if not (only and (name.startswith("/") or node.domain == PARTS_DOMAIN)):
                made.name = f"{scope}/{name.lstrip('/') or made.op_type}"

        def claim(name: str) -> str:
            return self._claim(name) if only else self._edit.fresh(f"{scope}/{name.lstrip('/')}")

        for nested in walk.nested_bodies(body.node):  # or they might hide an argument
            walk.rename_values(nested, {name: claim(name) for name in defined(nested)})
        new_names = self._results(node, body)
        new_names |= {name: claim(name) for name in defined(body) if name not in new_names}
        arguments = [*node.input, *[""] * len(function.input)]
        self._connected(node, body, new_names | dict(zip(function.input, arguments, strict=False)))
        bound = {a.name: a for a in (*function.attribute_proto, *node.attribute)}
        for made in list(walk.nested(body.node)):
            bind_attributes(made, bound)
        return body

    def _claim(self, name: str) -> str:
        """Return `name` if no other graph defines it, or else a new name."""
        name = self._edit.fresh(name) if self._definitions[name] > 0 else name
        self._definitions[name] += 1
        return name

    def _results(self, node: pb.NodeProto, body: pb.GraphProto) -> dict[str, str]:
        """Return the values in `body` that can simply take the names of the node's outputs."""
        written = {name for made in body.node for name in made.output}
        inner = {name for nested in walk.nested_bodies(body.node) for name in defined(nested)}
        pairs = zip(body.output, node.output, strict=False)
        return {
            value.name: name
            for value, name in reversed(list(pairs))
            if name and value.name in written and name not in inner
        }

    def _connected(
        self, node: pb.NodeProto, body: pb.GraphProto, new_names: Mapping[str, str]
    ) -> pb.GraphProto:
        walk.rename_values(body, {old: new for old, new in new_names.items() if old != new})
        for value, name in zip(body.output, node.output, strict=False):
            if name and value.name != name:
                label = self._edit.fresh(f"{node_label(node)}_output")
                body.node.add(op_type="Identity", name=label, input=[value.name], output=[name])
        return body

    def _move_weights(self, body: pb.GraphProto, host: Graph) -> None:
        """A function has no weights, and before IR 4 each would have to be an input."""
        if isinstance(host, pb.GraphProto):
            host.quantization_annotation.extend(body.quantization_annotation)
        if isinstance(host, pb.GraphProto) and self._model.proto.ir_version >= 4:
            host.initializer.extend(body.initializer)
            host.sparse_initializer.extend(body.sparse_initializer)
            return
        for position, weight in enumerate(walk.weights(body).values()):
            body.node.insert(position, constant_node(weight))

    def _import_opsets(self, function: pb.FunctionProto, top: Index) -> None:
        twin = self._edit.twin(top)
        imports = (twin if isinstance(twin, pb.FunctionProto) else self._edit.proto).opset_import
        have = {walk.domain(opset.domain): opset.version for opset in imports}
        for opset in function.opset_import:
            version = have.get(walk.domain(opset.domain))
            if version is None:
                imports.append(opset)
            elif version != opset.version and (op := next(_changed(function, opset, version), "")):
                raise InputError(
                    f"the function {function.name} cannot be inlined: it has opset {opset.version}, "
                    f"its caller has {version}, and {op} differs between them"
                )

    def _move_edges(self, name: str, body: pb.GraphProto) -> None:
        """Make the body's first nodes wait where its node did, and let others wait for its last."""
        if not any(name in edge for edge in self._edges):
            return
        nodes = [node for node in body.node if not walk.is_op(node, "Constant")] or list(body.node)
        first, last = end_nodes(nodes)
        for node in (*first, *last):
            node.name = node.name or self._edit.fresh(f"{name}/{node.op_type}")
        self._edges = [
            (a, b)
            for before, after in self._edges
            for a in ([node.name for node in last] if before == name else [before])
            for b in ([node.name for node in first] if after == name else [after])
        ]


def end_nodes(nodes: Sequence[pb.NodeProto]) -> tuple[list[pb.NodeProto], list[pb.NodeProto]]:
    """Return the nodes that read none of the others, and those that none of the others read."""
    reads = [{name for inner in walk.nested([node]) for name in inner.input} for node in nodes]
    written = {name for node in nodes for name in node.output if name}
    read = set[str]().union(*reads) - {""}
    first = [node for node, names in zip(nodes, reads, strict=True) if written.isdisjoint(names)]
    return first, [node for node in nodes if read.isdisjoint(node.output)]


def _changed(
    function: pb.FunctionProto, opset: pb.OperatorSetIdProto, version: int
) -> Iterator[str]:
    """Yield the function's ops whose definition is another in `version` of `opset`."""
    from onnx import defs

    domain = walk.domain(opset.domain)
    for node in walk.function_nodes(function):
        if walk.domain(node.domain) == domain and defs.has(node.op_type, domain):
            since = {
                defs.has(node.op_type, v, domain)
                and defs.get_schema(node.op_type, v, domain).since_version
                for v in (opset.version, version)
            }
            if len(since) > 1:
                yield node.op_type

"""Putting a branch of an If, or the body of a function, in place of its node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.draft import defined
from graphcut.ir.index import Index, node_label
from graphcut.ir.model import Model
from graphcut.ir.pins import take_pins
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter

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


def flattened(model: Model, most_nodes: int = MOST_NODES) -> Model:
    """Return the model with every call inlined, and without functions."""
    if not model.proto.functions:
        return model
    _check_growth(model, most_nodes)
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
    edit.remove_functions(model.callees)
    for domain in local:
        edit.set_opset(None, domain)
    return edit.finish()


def _check_growth(model: Model, most: int) -> None:
    known, total = walk.functions(model.proto), 0
    level = Counter(map(walk.callee, walk.nested(model.graph.node)))
    while level:
        total += level.total()
        calls, level = [(known[key], n) for key, n in level.items() if key in known], Counter()
        for function, times in calls:
            for node in walk.function_nodes(function):
                level[walk.callee(node)] += times
    if total > most:
        raise InputError(f"inlining would make {total:,} nodes, and the limit is {most:,}")


def bind_attributes(node: pb.NodeProto, bound: Mapping[str, pb.AttributeProto]) -> None:
    """Give a copy of a function's node the attributes that a call passes."""
    walk.drop(node.attribute, lambda a: a.ref_attr_name and a.ref_attr_name not in bound)
    for attribute in node.attribute:
        if attribute.ref_attr_name:
            name = attribute.name
            attribute.CopyFrom(bound[attribute.ref_attr_name])
            attribute.name = name


class _Inliner:
    def __init__(self, model: Model, chosen: Mapping[Site, Index]) -> None:
        self._model, self._chosen, self._edit = model, chosen, Rewriter(model)
        #: How many of the graphs that remain define each name.
        self._definitions = Counter[str]()

    @cached_property
    def _calls(self) -> Counter[walk.FunctionKey]:
        return Counter(map(walk.callee, walk.all_nodes(self._model.proto)))

    def finish(self) -> Model:
        proto = (model := self._edit.finish()).proto
        # The pins of a branch become those of the main graph. No fact of a body is inherited.
        return Model(proto, (*model.pins, *take_pins(proto)))

    def inline_within(self, top: Index) -> None:
        graphs = [top]
        for graph in graphs:
            for number, bodies in graph.bodies.items():
                choice = self._chosen.get((id(graph), number))
                graphs += [body for body in bodies if body is choice] or bodies
        self._definitions = Counter(name for graph in graphs for name in defined(graph.owner))
        for graph in reversed(graphs):  # a branch is complete before it is copied
            for number, node in enumerate(graph.nodes):
                if inner := self._chosen.get((id(graph), number)):
                    self._replace(graph, node, inner)

    def _replace(self, graph: Index, node: pb.NodeProto, inner: Index) -> None:
        if isinstance(inner.owner, pb.FunctionProto):
            self._import_opsets(inner.owner, graph)
            body = self._call(node, inner.owner)
        else:
            body = self._branch(node, inner)
        self._edit.graft(self._edit.replace(node), body)

    def _branch(self, node: pb.NodeProto, branch: Index) -> pb.GraphProto:
        body = self._edit.edited(branch)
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
        scope = node.name or f"{node.op_type}_{walk.first_output(node)}"
        for made in walk.nested(body.node):
            name = made.name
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

    def _import_opsets(self, function: pb.FunctionProto, graph: Index) -> None:
        for domain, versions in self._edit.import_opsets(function.opset_import, graph).items():
            if op := next(_changed(function, domain, versions), ""):
                raise InputError(
                    f"the function {function.name} cannot be inlined: it has opset {versions[1]}, "
                    f"its caller has {versions[0]}, and {op} differs between them"
                )


def _changed(function: pb.FunctionProto, domain: str, versions: Sequence[int]) -> Iterator[str]:
    """Yield the function's ops whose definition differs between `versions` of a domain."""
    from onnx import defs

    for node in walk.function_nodes(function):
        if walk.domain(node.domain) == domain and defs.has(node.op_type, domain):
            since = {
                defs.has(node.op_type, v, domain)
                and defs.get_schema(node.op_type, v, domain).since_version
                for v in versions
            }
            if len(since) > 1:
                yield node.op_type

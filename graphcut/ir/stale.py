"""What an edit outdates: the facts and declarations downstream of a changed value."""

from __future__ import annotations

from collections.abc import Collection

from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts, facts_of


def dependents(model: Model, names: Collection[str]) -> set[str]:
    """Return `names` and all that is computed from them, in any graph of the model."""
    found, count = set(names), 0
    while len(found) > count:  # a further round crosses one more border of a body or a function
        count = len(found)
        for graph in model.graphs():
            dag, own = graph.dag, graph.names
            for number in graph.order:
                callee = model.callees.get(walk.callee(graph.nodes[number]))
                inner = graph.bodies.get(number) or ([callee] if callee else [])
                read = [own[value] for value in dag.reads[number]]
                read += [body.names[value] for body in inner for value in body.dag.outputs]
                if not found.isdisjoint(read):
                    found.update(own[value] for value in dag.writes[number])
                    for value in (value for body in inner for value in body.owner.input):
                        found.add(value if isinstance(value, str) else value.name)
    return found


def drop_declarations(model: Model, names: Collection[str]) -> None:
    """Remove value_info from a model that is being finished. A plugin's op has nothing else."""
    for graph in model.graphs() if names else ():
        plugins = (n for n in graph.nodes if walk.callee(n) not in model.callees and _is_custom(n))
        stale = {value.name for value in graph.owner.value_info if value.name in names}
        stale.difference_update(name for node in plugins for name in node.output)
        walk.drop(graph.owner.value_info, lambda value: value.name in stale)  # noqa: B023


def _is_custom(node: pb.NodeProto) -> bool:
    return bool(node.domain) and not node.domain.startswith(("ai.onnx", "com.microsoft"))


def refines(new: pb.TypeProto, old: pb.TypeProto) -> bool:
    """Say whether a type only fixes sizes that another leaves open."""
    ours, theirs = facts_of(new), facts_of(old)
    if ours.element != theirs.element or theirs.dims is None:
        return ours.element == theirs.element
    if ours.dims is None or len(ours.dims) != len(theirs.dims):
        return False
    pairs = zip(ours.dims, theirs.dims, strict=True)
    return all(a == b or b is None or (isinstance(a, int) and isinstance(b, str)) for a, b in pairs)


def outdates(new: ValueFacts, old: ValueFacts) -> bool:
    """Say whether what is inferred now contradicts an inherited fact, or adds numbers to it."""
    if new.element and new.element != old.element:
        return True
    if new.dims is None:
        return False
    if old.dims is None or len(old.dims) != len(new.dims):
        return True
    pairs = zip(new.dims, old.dims, strict=True)
    resized = any(isinstance(ours, int) and ours != theirs for ours, theirs in pairs)
    return resized or (new.exact and new.content != old.content)

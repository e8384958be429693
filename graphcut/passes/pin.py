"""Making control edges real: pins that hold onnxruntime to them."""

from __future__ import annotations

import itertools
from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar

from graphcut.analysis.infer import symbolic_facts
from graphcut.analysis.order import pin_for, pin_on, pinned_nodes, valid_default_order
from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.builder import Builder
from graphcut.ir.model import Model
from graphcut.ir.pins import ScalarPin, SlicePin, body_pins, is_body_pin
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import UNKNOWN
from graphcut.measure.probe import Probe
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.plan.dag import reach

#: How many nodes are searched for the end of a fusion.
_FUSION = 32


@dataclass(frozen=True)
class Pin:
    name: ClassVar[str] = "pin"
    #: False removes all pins, for runtimes that follow the file's order.
    enabled: bool = True

    def apply(self, model: Model, context: PassContext) -> Outcome[None]:
        return Outcome(enforced(model, context) if self.enabled else unpinned(model), None)


def repinned(model: Model, context: PassContext) -> Model:
    """Replace pins that were written for the CPU, if they would copy a tensor on this provider."""
    if not model.pins or (rule := context.probe.pin_rule(model)) is pin_on:
        return model
    facts = context.probe.types.typed(model, model.pins)
    return model.with_pins(filter(None, (rule(name, facts[name]) for name in model.pins)))


def without_copying_pins(model: Model, probe: Probe) -> Model:
    """Replace each `Size` pin that would copy its tensor on this provider, in bodies too."""
    if not (model.pins or body_pins(model.proto)):
        return model
    rule = probe.pin_rule(model)
    weights = (tensor.data_type for tensor, _ in walk.all_tensors(model.proto))
    inputs = (value.type.tensor_type.elem_type for value in model.inputs)
    if rule is pin_on and pb.TensorProto.FLOAT16 not in {*weights, *inputs}:
        return model
    edit, facts = Rewriter(model), symbolic_facts(model)
    queue = [(model.index, facts)]
    for graph, known in queue:
        for number, bodies in graph.bodies.items():
            inside = zip(bodies, known.inside(graph.nodes[number]), strict=False)
            queue += [(body, found) for body, found in inside if found is not None]
        for node in filter(is_body_pin, graph.nodes):
            pin = rule(node.input[0], known.get(node.input[0], UNKNOWN))
            if pin is None:
                edit.remove([node])
            elif node.op_type == "Size" and isinstance(pin, SlicePin | ScalarPin):
                _write_pin(edit.replace(node), pin, node.name, edit.fresh(node.output[0]))
    return edit.finish(filter(None, (rule(name, facts[name]) for name in model.pins)))


def _write_pin(new: Builder, pin: str, name: str, output: str) -> None:
    if isinstance(pin, SlicePin):
        new.slice(pin, [0], [0], [0], output=output)
    else:
        new.add("Flatten", pin, output=output, axis=0)
    new.nodes[-1].name = name


def enforced(model: Model, context: PassContext) -> Model:
    """Pin the source of each control edge, and each unread node, which could outrank the pins."""
    if not model.control_edges:
        return model
    model, rule = repinned(model, context), context.probe.pin_rule(model)
    index = model.index
    dag = index.dag
    sources = {before for before, _ in dag.control}
    pinned = {*pinned_nodes(model), *sources, *dag.leaves()}
    order = [node for node in valid_default_order(model) if node in pinned]
    facts = context.probe.types.typed(model, [index.names[v] for n in order for v in dag.writes[n]])
    constant = model.constant_nodes(ordered_too=True)
    known = {dag.producer[index.ids[name]]: name for name in model.pins}
    tensors = {node: known.get(node) or pin_for(index, node, facts, rule) for node in order}
    result, ran = made_loadable(model.with_pins(filter(None, tensors.values())), context)
    place = {
        name: at for at, node in enumerate(ran.graph.node if ran else ()) for name in node.output
    }

    def obeyed(before: int, after: int) -> bool:
        if before in reach([after], dag.sources):
            return True
        if not tensors[before] or (constant[after] and not constant[before]):
            return False
        first, second = (_survivor(model, node, place) for node in (before, after))
        # onnxruntime's own order decides, where both nodes can be found in it.
        return constant[before] or not (first and second) or place[first] < place[second]

    edges = list(zip(dag.control, model.control_edges, strict=True))
    left = context.probe.left_on_cpu(model)
    on_cpu = [not left.isdisjoint(node.output) for node in index.nodes]
    if loose := [names for edge, names in edges if not obeyed(*edge)]:
        raise UnenforcedError(loose)
    waits = (
        names
        for (a, b), names in edges
        if on_cpu[a] != on_cpu[b] and a not in reach([b], dag.sources)
    )
    if across := list(waits):
        raise UnenforcedError(across, ": it joins two providers, which wait only for data")
    return result


def unpinned(model: Model) -> Model:
    edit = Rewriter(model)
    for body in model.index.graphs() if body_pins(model.proto) else ():
        if pins := [node for node in body.nodes if is_body_pin(node)]:
            # The bounds of an empty Slice, which nothing else reads.
            read = {name for node in body.nodes if not is_body_pin(node) for name in node.input}
            bounds = {name for node in pins for name in node.input[1:]} - read
            edit.remove([*pins, *(n for n in body.nodes if walk.first_output(n) in bounds)])
    return edit.finish(pins=())


def _survivor(model: Model, node: int, surviving: Container[str]) -> str | None:
    """Return a node's output or, if a fusion takes that in, the fusion's."""
    index = model.index
    queue = [node]
    for near in itertools.islice(queue, _FUSION):
        for value in index.dag.writes[near]:
            if index.names[value] in surviving:
                return index.names[value]
            queue += index.dag.readers[value]
    return None


def made_loadable(model: Model, context: PassContext) -> tuple[Model, Model | None]:
    """Move pins out of fusions if one of those overlooks its pin; return that, and it optimised."""
    seen = context.probe.observe(model)
    if not seen and (plain := context.probe.observe(model.with_pins(()), "extended")):
        moved = (_survivor(model, node, plain.ran.index.ids) for node in pinned_nodes(model))
        names = list(dict.fromkeys(filter(None, moved)))
        facts = context.probe.types.typed(model, names)
        rule = context.probe.pin_rule(model)
        model = model.with_pins(filter(None, (rule(name, facts[name]) for name in names)))
        seen = context.probe.observe(model)
    return model, seen.ran if seen else None


def warn_across(context: PassContext, edges: list[tuple[str, str]]) -> None:
    if edges:
        context.warn(
            f"the control edge {some(f'{a} -> {b}' for a, b in edges)} joins two providers; "
            "in one session they wait for each other's data only, so the two may overlap"
        )


class UnenforcedError(InputError):
    """No pin holds onnxruntime to a control edge."""

    def __init__(self, edges: list[tuple[str, str]], why: str = "") -> None:
        super().__init__(
            f"pins cannot enforce the control edge {some(f'{a} -> {b}' for a, b in edges)}{why}\n"
            "order other nodes, or store the edge without enforcing it: --no-pin"
        )

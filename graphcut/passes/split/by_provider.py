"""What a provider supports, from its own answer and not from a list of ops."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from graphcut.errors import CheckError
from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.index import node_label
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.values import UNKNOWN, type_name
from graphcut.measure.placement import Placed, is_arithmetic, placement
from graphcut.measure.probe import Probe
from graphcut.ort.worker import RunError
from graphcut.passes.memory.devices import fitted_for
from graphcut.passes.memory.weights.plain import with_constant_weights
from graphcut.passes.pipeline import Outcome, PassContext

#: The most elements of a tensor that describes a shape. onnxruntime's own limit is the same.
_SMALL = 100
#: Arithmetic ops whose output is as large as their inputs' values say.
_GENERATORS = "ConstantOfShape", "Expand", "Range", "Tile"


@dataclass(frozen=True)
class Support:
    """By the number of a node of the main graph."""

    #: Why each node that the accelerator cannot run needs the host.
    refusals: dict[int, str]
    #: Shape arithmetic. It runs on the CPU or costs nothing, so it may be in any part.
    anywhere: set[int] = field(default_factory=set)
    #: What to say of other nodes that stay on the accelerator, in place of "supported".
    notes: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ConstantWeights:
    """Mapped weights suit only the CPU. Another provider folds and packs only constant ones."""

    name: ClassVar[str] = "constant-weights"

    def apply(self, model: Model, context: PassContext) -> Outcome[None]:
        return Outcome(with_constant_weights(model), None)


def ask_provider(model: Model, probe: Probe) -> Support:
    provider, index = probe.runtime.provider, model.index
    if (fitted := fitted_for(model)) not in (None, provider.kind):
        probe.warn(
            f"the model was fitted for {fitted}, so what fit added may not run on {provider.kind}\n"
            f"fit the original with --for {provider.kind}, and split that"
        )
    placed = _placed(model, probe)
    if not placed.takes_any:
        raise CheckError(provider.took_nothing("the model"))
    facts, constant = probe.types.typed(model, index.names), model.constant_nodes()
    shapes = _shape_values(model, facts, constant)
    refusals = {}
    for top, nodes in placed.refused.items():
        outer = index.nodes[top]
        culprit = next((node for node in nodes if walk.first_output(node) not in shapes), None)
        if culprit and not constant[top]:  # onnxruntime folds constants before it assigns nodes
            first = facts.get(next(iter(culprit.input), ""), UNKNOWN).element
            what = f"{provider.kind} does not take this {culprit.op_type}"
            what += f" of {type_name(first)}" if first else ""
            refusals[top] = what if culprit == outer else f"it holds {node_label(culprit)}: {what}"
    anywhere = {
        number
        for number, node in enumerate(index.nodes)
        if walk.first_output(node) in shapes and not constant[number]
    }
    note = "onnxruntime runs it, or shape arithmetic in it, on the CPU by choice"
    return Support(refusals, anywhere, dict.fromkeys(placed.left, note))


def refused_nodes(model: Model, probe: Probe) -> list[pb.NodeProto]:
    """Return the nodes, at any depth, that the provider cannot run and that are worth running there."""
    placed, constant = _placed(model, probe), model.constant_nodes()
    shapes = _shape_values(model, probe.types.typed(model, model.index.names), constant)
    nodes = (node for top, inner in placed.refused.items() if not constant[top] for node in inner)
    return [node for node in nodes if walk.first_output(node) not in shapes]


def _placed(model: Model, probe: Probe) -> Placed:
    provider = probe.runtime.provider
    try:
        return placement(probe.runtime, model, provider)
    except RunError as error:
        raise CheckError(f"the model does not load on {provider.name}: {error}") from None


def _shape_values(model: Model, facts: Facts, constant: list[bool]) -> set[str]:
    """Return the small tensors that follow from shapes and constants alone, in all graphs."""

    def size(name: str) -> int | None:
        shape = facts.get(name, UNKNOWN).shape
        return None if shape is None else math.prod(shape)

    weights = {t.name: math.prod(t.dims) for t, _ in walk.all_tensors(model.proto) if t.name}
    small = {name for name, elements in weights.items() if elements <= _SMALL}
    small.update(
        name
        for node, fixed in zip(model.index.nodes, constant, strict=True)
        for name in node.output
        if fixed and (size(name) or 0) <= _SMALL
    )
    #: Values that a shape rule makes from a rank, and that cannot be large.
    ranks: set[str] = set()

    def is_small(node: pb.NodeProto) -> bool:
        inputs, known = list(filter(None, node.input)), size(walk.first_output(node))
        if op_of(node).reads_shape:
            ranks.update(node.output if small.issuperset(inputs) else ())
            return True
        if op_of(node).constant:
            return all(math.prod(attribute.t.dims) <= _SMALL for attribute in node.attribute)
        if not (is_arithmetic(node) and small.issuperset(inputs)):
            return False
        if known is not None:
            return known <= _SMALL
        return not walk.is_op(node, *_GENERATORS) or ranks.issuperset(inputs)

    for graph in model.graphs():
        for number in graph.order:
            if is_small(node := graph.nodes[number]):
                small.update(node.output)
    return small

"""Sizes that a model cannot take, and the node at which that shows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from graphcut.analysis.infer import opsets_of, symbolic_facts
from graphcut.analysis.node_facts import node_facts
from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.values import UNKNOWN, ValueFacts, show_type

_WINDOWED = ("Conv", "ConvInteger", "QLinearConv")


def refuse_misfit(model: Model, original: Model) -> None:
    """Raise if a node of the main graph is sure to fail, and was not before sizes were fixed."""
    before: set[str] | None = None
    for node, problem in _misfits(model):
        if before is None:
            before = {walk.first_output(other) for other, _ in _misfits(original)}
        if walk.first_output(node) not in before:
            name = f" '{node.name}'" if node.name else f" that writes '{node.output[0]}'"
            raise InputError(
                f"the model cannot take these sizes or values: the {node.op_type}{name} {problem}"
            )


def _misfits(model: Model) -> Iterator[tuple[pb.NodeProto, str]]:
    facts, index = symbolic_facts(model), model.index
    opsets = opsets_of(model.proto.opset_import)
    for number in index.order:
        node = index.nodes[number]
        if node.domain not in walk.ONNX_DOMAINS or number in index.bodies or not node.output:
            continue
        given = [facts.get(name, UNKNOWN) for name in node.input]
        if problem := _problem(node, given):
            yield node, problem
        elif facts.conflict and given and node_facts(node, given, opsets, False)[1]:
            yield node, f"would get {_listed(given)}"


def _listed(given: Sequence[ValueFacts]) -> str:
    return " and ".join(show_type(fact.type_proto()) for fact in given if fact.typed)


def _problem(node: pb.NodeProto, given: Sequence[ValueFacts]) -> str | None:
    """Find what onnx's inference lets pass."""
    if len(given) < 2 or (shape := given[0].shape) is None:
        return None
    second = given[1].content if given[1].exact else None
    if node.op_type == "Reshape" and second is not None:
        copies = not walk.attribute(node, "allowzero")
        kept = [*shape, *[0] * len(second)]
        target = [kept[at] if size == 0 and copies else size for at, size in enumerate(second)]
        have, stated = math.prod(shape), math.prod(size for size in target if size != -1)
        if (stated and have % stated) if -1 in target else have != stated:
            return f"would have to make {list(second)} of {list(shape)}"
    elif node.op_type == "Gather" and second and shape:
        size = shape[walk.attribute(node, "axis", 0) % len(shape)]
        if outside := [at for at in second if not -size <= at < size]:
            return f"would read index {outside[0]} of an axis of {size}"
    elif node.op_type in _WINDOWED and all(fact.shape is not None for fact in given):
        with suppress(ArithmeticError, LookupError):
            if (rule := op_of(node).shape) and rule(node, given)[0].shape is None:
                return f"would get {list(shape)}, which is smaller than its kernel"
    return None

"""A graph as a memory problem, by what onnxruntime does with each op's buffers."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from graphcut.ir import walk
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts
from graphcut.plan.dag import stable_order
from graphcut.plan.liveness import Problem, build_problem, peak
from graphcut.plan.order.bound import lower_bound
from graphcut.plan.order.schedule import Schedule, schedule
from graphcut.plan.order.steer import DepthFirstOrder

ALIAS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_IN_PLACE = set(
    """Cast Celu Clip Elu HardSigmoid LeakyRelu Relu Selu Sigmoid Softmax Softplus Softsign
    Tanh ThresholdedRelu""".split()
)
_T = pb.TensorProto
#: The element types that onnxruntime's `Size` takes.
PINNABLE = frozenset(range(_T.FLOAT, _T.UINT64 + 1))


def sizes_of(index: Index, facts: Mapping[str, ValueFacts]) -> list[int | None]:
    """Return the bytes that each value takes in a run; None where that is unknown."""
    sizes: list[int | None] = [0] * index.dag.values
    for node, values in zip(index.nodes, index.dag.writes, strict=True):
        if not walk.is_op(node, "Constant"):
            for value in values:
                sizes[value] = facts.get(index.names[value], ValueFacts()).size
    return sizes


def guessed(index: Index, sizes: Sequence[int | None]) -> list[int]:
    """Return the sizes, with an unknown one taken to be that of the largest value it came from."""
    dag, known = index.dag, [size or 0 for size in sizes]
    for node in index.order if None in sizes else ():
        for value in dag.writes[node]:
            if sizes[value] is None:
                known[value] = max((known[read] for read in dag.reads[node]), default=0) or 1
    return known


def buffer_rules(index: Index) -> tuple[dict[int, int], dict[int, int]]:
    """Return the value that each node's output is a view of, and the one that it may overwrite."""
    aliases, in_place = {}, {}
    for number, (node, reads) in enumerate(zip(index.nodes, index.dag.reads, strict=True)):
        if not reads or not index.dag.writes[number]:
            continue
        if (op := node.op_type) in ALIAS and node.domain in walk.ONNX_DOMAINS:
            aliases[number] = reads[0]
        elif op in _IN_PLACE and node.domain in walk.ONNX_DOMAINS:
            in_place[number] = reads[0]
        elif op in ("Conv", "FusedConv") and any(node.input[3:4]):
            in_place[number] = index.ids[node.input[3]]  # a fused sum is added to where it lies
    return aliases, in_place


def memory_problem(
    index: Index, sizes: Sequence[int | None], released: Collection[int] = ()
) -> Problem:
    return build_problem(index.dag, guessed(index, sizes), *buffer_rules(index), released)


def reuse_shapes(
    index: Index, facts: Mapping[str, ValueFacts], static: bool
) -> list[Hashable | None]:
    """Return a key for each value; onnxruntime passes buffers on between those of one key.

    It needs to see that shapes are equal: in a `static` model always, or else from value_info.
    """
    declared = {value.name: value.type.tensor_type for value in index.owner.value_info}
    keys: list[Hashable | None] = []
    for name in index.names:
        fact, tensor = facts.get(name, ValueFacts()), declared.get(name)
        shape: tuple[int | str, ...] | None = fact.shape if static else None
        if not static and tensor is not None and tensor.HasField("shape"):
            shape = tuple(dim.dim_param or dim.dim_value for dim in tensor.shape.dim)
        keys.append((shape, fact.size) if shape is not None and all(shape) else None)
    for value in index.dag.outputs:
        keys[value] = None
    return keys


def pinned_nodes(model: Model) -> list[int]:
    nodes = (model.index.dag.producer[model.index.ids[name]] for name in model.pins)
    return [node for node in nodes if node >= 0]


def default_order(model: Model) -> list[int]:
    """Return the order in which onnxruntime runs the graph as written."""
    return DepthFirstOrder(model.index.dag).order(pinned_nodes(model))


def valid_default_order(model: Model) -> list[int]:
    """Return the order nearest to that one which also obeys the control edges."""
    return stable_order(model.index.dag.preds, default_order(model))


def best_order(model: Model, facts: Mapping[str, ValueFacts], effort: float) -> Schedule:
    """Return the best schedule found for the graph as written."""
    index = model.index
    sizes = sizes_of(index, facts)
    problem = memory_problem(index, sizes)
    best = schedule(problem, [index.order, valid_default_order(model)], effort)
    if None not in sizes:
        return best
    known = memory_problem(index, [size or 0 for size in sizes])  # a bound may rest on no guess
    return replace(best, bound=lower_bound(known, best.order, 8))


def default_peak(
    model: Model, facts: Mapping[str, ValueFacts], order: Sequence[int] | None = None
) -> int:
    """Return the estimated peak of `order`, or else of onnxruntime's."""
    order = default_order(model) if order is None else order
    return peak(memory_problem(model.index, sizes_of(model.index, facts)), order)


def pin_for(index: Index, node: int, facts: Mapping[str, ValueFacts]) -> str | None:
    """Return an output of `node` that a pin can read."""
    names = (index.names[value] for value in index.dag.writes[node])
    return next((name for name in names if facts.get(name, ValueFacts()).element in PINNABLE), None)

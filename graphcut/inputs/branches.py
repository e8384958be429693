"""Branch coverage: a copy of a model with one more output, which counts each branch's runs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from graphcut.ir import walk
from graphcut.ir.index import node_label
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ort.sessions import Values

COUNTS = "graphcut.branch_counts"
#: Each branch holds a constant with a count for every other, so more are not tracked.
_MOST_BRANCHES = 2000
#: Calls and bodies are followed this deep.
_DEEPEST = 100


@dataclass
class Branches:
    """The branches of a model's `If` nodes, at any depth, and which of them have run."""

    #: The model to run in place of the original.
    model: Model
    labels: list[str] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)
    #: The further outputs to fetch; none if the branches are not tracked.
    outputs: list[str] = field(default_factory=list)

    def take(self, results: Values) -> set[int]:
        """Remove the counts from a run's results, and return the branches that ran."""
        return set(np.flatnonzero(results.pop(COUNTS, ())).tolist())

    def unseen(self) -> list[str]:
        return [label for number, label in enumerate(self.labels) if number not in self.seen]


def track_branches(model: Model) -> Branches:
    known = walk.functions(model.proto)
    total = 2 * sum(walk.is_op(node, "If") for node in walk.all_nodes(model.proto))
    if not total:
        return Branches(model)
    copy = walk.copied(model.proto)
    counter = _Counter(copy, total)
    counts = counter.count(copy.graph, 0) if total <= _MOST_BRANCHES else None
    if counts is None:
        inside = (inner for node in model.graph.node for inner in walk.inside(node, known))
        ifs = [node for node in inside if walk.is_op(node, "If")]
        return Branches(model, [_label(node, a) for node in ifs for a in node.attribute])
    copy.graph.node.add(name=COUNTS, op_type="Identity", input=[counts], output=[COUNTS])
    copy.graph.output.append(counter.declared(COUNTS))
    return Branches(Model(copy, model.pins), counter.labels, outputs=[COUNTS])


def _label(node: pb.NodeProto, branch: pb.AttributeProto) -> str:
    return f"{branch.name.removesuffix('_branch')} of {node_label(node)}"


class _Counter:
    """Makes each graph and function return a vector with the runs of the branches inside it."""

    def __init__(self, proto: pb.ModelProto, total: int) -> None:
        self.labels: list[str] = []
        self._total, self._functions = total, walk.functions(proto)
        self._opsets = [o for o in proto.opset_import if o.domain in walk.ONNX_DOMAINS]
        self._counting: dict[walk.FunctionKey, bool] = {}
        self._names = (f"{COUNTS}.{number}" for number in itertools.count())

    def declared(self, name: str) -> pb.ValueInfoProto:
        value = pb.ValueInfoProto(name=name)
        value.type.tensor_type.elem_type = pb.TensorProto.FLOAT
        value.type.tensor_type.shape.dim.add(dim_value=self._total)
        return value

    def count(
        self, owner: pb.GraphProto | pb.FunctionProto, depth: int, terms: Sequence[str] = ()
    ) -> str | None:
        """Return the name of the sum of `terms` and of the counts of `owner`'s nodes, if any."""
        nodes = list(owner.node) if depth < _DEEPEST else []
        found = [*terms, *filter(None, (self._node(owner, node, depth + 1) for node in nodes))]
        return self._sum(owner, found) if found else None

    def _sum(self, owner: pb.GraphProto | pb.FunctionProto, terms: Sequence[str]) -> str:
        name = next(self._names)
        owner.node.add(name=name, op_type="Sum", input=terms, output=[name])
        return name

    def _constant(self, owner: pb.GraphProto | pb.FunctionProto, branch: int = -1) -> str:
        node = owner.node.add(op_type="Constant", output=[next(self._names)])
        tensor = node.attribute.add(name="value", type=pb.AttributeProto.TENSOR).t
        tensor.data_type = pb.TensorProto.FLOAT
        tensor.dims.append(self._total)
        tensor.raw_data = (np.arange(self._total) == branch).astype("<f4").tobytes()
        return node.output[0]

    def _node(
        self, owner: pb.GraphProto | pb.FunctionProto, node: pb.NodeProto, depth: int
    ) -> str | None:
        if function := self._functions.get(walk.callee(node)):
            if not self._function(function, depth):
                return None
            node.output.extend([""] * (len(function.output) - 1 - len(node.output)))
            position = len(node.output)
        elif walk.is_op(node, "If") and len(walk.bodies(node.attribute)) == 2:
            for branch in node.attribute:
                self.labels.append(_label(node, branch))
                own = self._constant(branch.g, len(self.labels) - 1)
                branch.g.output.append(self.declared(self.count(branch.g, depth, [own]) or own))
            position = len(node.output)
        elif walk.is_op(node, "Loop", "Scan") and (bodies := walk.bodies(node.attribute)):
            if (inner := self.count(body := bodies[0], depth)) is None:
                return None
            # The counts become the first carried value; a Loop has two operands before those.
            before = 2 * (node.op_type == "Loop")
            node.input.extend([""] * (before - len(node.input)))
            node.input.insert(before, self._constant(owner))
            body.input.insert(before, self.declared(so_far := next(self._names)))
            body.output.insert(before // 2, self.declared(self._sum(body, [so_far, inner])))
            position = 0
        else:
            return None
        node.output.insert(position, name := next(self._names))
        return name

    def _function(self, function: pb.FunctionProto, depth: int) -> bool:
        if (key := walk.function_key(function)) not in self._counting:
            self._counting[key] = False
            if counts := self.count(function, depth):
                self._counting[key] = True
                function.output.append(counts)
                if not any(o.domain in walk.ONNX_DOMAINS for o in function.opset_import):
                    function.opset_import.extend(self._opsets)
        return self._counting[key]

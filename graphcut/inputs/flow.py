"""The data flow of models as one flat graph, with bodies opened and functions inlined."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from graphcut.analysis.infer import symbolic_facts
from graphcut.inputs.sizes import input_dims
from graphcut.ir import walk
from graphcut.ir.arrays import to_array
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.ops import operands
from graphcut.ir.proto import pb
from graphcut.ir.stored import loaded
from graphcut.ir.values import Dim

#: Larger constants are weights, and are not read.
_LARGEST_CONSTANT = 1 << 16
#: Calls stop being inlined after this many nodes, as nested calls can multiply without end.
_MOST_INLINED = 500_000
#: How many ops back a constant or a shape is looked for.
_LOOK_BACK = 16

Attributes = Mapping[str, pb.AttributeProto]
Array = npt.NDArray[Any]


class Op(NamedTuple):
    """A node, with names that are unique across scopes. A link between scopes has no `node`."""

    type: str
    inputs: list[str]
    outputs: list[str]
    node: pb.NodeProto | None = None
    #: The attributes of the call that it is inside.
    bound: Attributes | None = None

    def operand(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""

    def find(self, name: str) -> pb.AttributeProto | None:
        for attribute in self.node.attribute if self.node else ():
            if attribute.name == name:
                reference = attribute.ref_attr_name
                return (self.bound or {}).get(reference) if reference else attribute
        return None

    def integer(self, name: str, default: int = 0) -> int:
        return found.i if (found := self.find(name)) else default

    def array(self, name: str) -> Array | None:
        """Return an attribute's numbers or strings, flat."""
        found = self.find(name)
        value = found and walk.attribute_value(found)
        if isinstance(value, pb.TensorProto):
            return small_array(value)
        items = value if isinstance(value, list) else [] if value is None else [value]
        if items and isinstance(items[0], bytes):
            return np.array([walk.text(item) for item in items if isinstance(item, bytes)], object)
        return np.array(items) if items and isinstance(items[0], int | float) else None


def small_array(tensor: pb.TensorProto, most: int = _LARGEST_CONSTANT) -> Array | None:
    """Return a tensor's elements, flat, unless it is large or cannot be read."""
    if math.prod(tensor.dims) <= most:
        with suppress(ValueError, TypeError, KeyError):
            array = to_array(loaded(tensor)).ravel()
            return array if array.dtype.kind in "biuO" else array.real.astype(np.float64)
    return None


class Flow:
    """`models` share the names of their main graphs, as the parts of a split do."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models
        self.ops: list[Op] = []
        self.readers: dict[str, list[tuple[Op, int]]] = defaultdict(list)
        self.makers: dict[str, list[Op]] = defaultdict(list)
        self.weights: dict[str, pb.TensorProto] = {}
        #: The conditions of loops that have no trip count.
        self.stop_conditions: list[str] = []
        self._inputs = {v.name: v for model in reversed(models) for v in model.inputs}
        self._scopes = itertools.count()
        self._pending: list[tuple[Iterable[pb.NodeProto], Mapping[str, str], Attributes]] = []
        self._inlined = 0
        for model in models:
            self.weights.update((tensor.name, tensor) for tensor in model.graph.initializer)
            self._functions = walk.functions(model.proto)
            self._pending.append((model.graph.node, {}, {}))
            while self._pending:
                self._read(*self._pending.pop())

    def _add(self, op: Op) -> None:
        self.ops.append(op)
        for position, name in enumerate(op.inputs):
            if name:
                self.readers[name].append((op, position))
        for name in op.outputs:
            self.makers[name].append(op)

    def _link(self, sources: Iterable[str], targets: Iterable[str], op: str = "Identity") -> None:
        for source, target in zip(sources, targets, strict=False):
            if source and target:
                self._add(Op(op, [source], [target]))

    def _scope(self, names: Iterable[str], nodes: Iterable[pb.NodeProto]) -> dict[str, str]:
        number = next(self._scopes)
        local = itertools.chain(names, (name for node in nodes for name in node.output))
        return {name: f"{name}\0{number}" for name in local if name}

    def _read(
        self, nodes: Iterable[pb.NodeProto], names: Mapping[str, str], bound: Attributes
    ) -> None:
        for node in nodes:
            inputs, outputs = node.input[:], node.output[:]
            if names:
                inputs, outputs = ([names.get(n, n) for n in side] for side in (inputs, outputs))
            op = Op(node.op_type, inputs, outputs, node, bound)
            function = self._functions and self._functions.get(walk.callee(node))
            if function and self._inlined < _MOST_INLINED:
                self._inline(op, node, function)
            elif node.attribute and (bodies := walk.bodies(node.attribute)):
                self._add(op._replace(inputs=inputs[: op.type in ("If", "Loop")], outputs=[]))
                for body in bodies:
                    self._open(op, body, names, bound)
            else:
                self._add(op)

    def _inline(self, call: Op, node: pb.NodeProto, function: pb.FunctionProto) -> None:
        self._inlined += len(function.node) + 1
        names = self._scope(function.input, function.node)
        self._link(call.inputs, (names.get(name, "") for name in function.input))
        self._link((names.get(name, "") for name in function.output), call.outputs)
        bound = {attribute.name: attribute for attribute in function.attribute_proto}
        bound |= {a.name: found for a in node.attribute if (found := call.find(a.name))}
        self._pending.append((function.node, names, bound))

    def _open(
        self, op: Op, body: pb.GraphProto, outer: Mapping[str, str], bound: Attributes
    ) -> None:
        own = self._scope([*(v.name for v in body.input), *walk.weight_names(body)], body.node)
        names = ChainMap(own, outer)  # type: ignore[arg-type]
        self.weights.update((names.get(t.name, ""), t) for t in body.initializer)
        inputs, outputs = (
            [names.get(v.name, v.name) for v in side] for side in (body.input, body.output)
        )
        if op.type == "Loop":
            self._link(op.inputs[:1], inputs[:1], "Range")  # the trip count bounds the counter
            self._link(op.inputs[1:], inputs[1:])
            self._link(outputs, inputs[1:])
            self._link(outputs[1:], op.outputs)
            if not op.operand(0):
                self.stop_conditions += outputs[:1]
        else:
            self._link(op.inputs, inputs)
            self._link(outputs, op.outputs)
        self._pending.append((body.node, names, bound))

    def maker(self, name: str) -> Op | None:
        makers = self.makers.get(name, ())
        return makers[0] if len(makers) == 1 else None

    def origin(self, name: str, through: frozenset[str]) -> str:
        """Return the value that `name` comes from by the first operands of such ops."""
        for _ in range(_LOOK_BACK):
            maker = self.maker(name)
            if not maker or maker.type not in through:
                break
            name = maker.operand(0)
        return name

    def constant(self, name: str) -> Array | None:
        """Return the elements of a small constant, flat."""
        name = self.origin(name, operands.KEEPS_ELEMENTS)
        if name in self.weights:
            return small_array(self.weights[name])
        maker = self.maker(name)
        if maker and maker.node and maker.type in ("Constant", "ConstantOfShape"):
            return next((maker.array(attribute.name) for attribute in maker.node.attribute), None)
        return None

    def scalar(self, name: str) -> float | None:
        """Return the number that a constant holds in all its elements."""
        array = self.constant(name)
        if array is None or not array.size or array.dtype.kind == "O":
            return None
        return float(array[0]) if (array == array[0]).all() else None

    def extent(self, name: str, axis: int) -> Dim:
        """Return one dimension of a value, where a weight or an input shows it."""
        name = self.origin(name, operands.KEEPS_SHAPE)
        maker = self.maker(name)
        dims: Sequence[Dim] = ()
        if name in self.weights:
            dims = self.weights[name].dims
        elif maker is None:
            dims = input_dims(self._inputs[name]) if name in self._inputs else ()
        elif maker.type == "Constant" and (value := maker.find("value")):
            dims = value.t.dims
        elif maker.type == "Reshape" and (shape := self.constant(maker.operand(1))) is not None:
            dims = [int(size) if size > 0 else None for size in shape]
        elif maker.type == "MatMulNBits" and axis == -1:
            dims = [maker.integer("N") or None]
        return dims[axis] if -len(dims) <= axis < len(dims) else None

    def inferred_extents(self, op: Op, position: int, axis: int) -> list[Dim]:
        """Return one dimension of an operand, once for each call. May infer all shapes first."""
        if (known := self.extent(op.operand(position), axis)) is not None or op.node is None:
            return [known]
        shapes = self._inferred.get((op.type, op.node.input[position], *op.node.output), [])
        return [dims[axis] if -len(dims) <= axis < len(dims) else None for dims in shapes] or [None]

    @cached_property
    def _inferred(self) -> dict[tuple[str, ...], list[tuple[Dim, ...]]]:
        """The shapes of the lookups' operands, by op type, operand and outputs."""
        found: dict[tuple[str, ...], list[tuple[Dim, ...]]] = defaultdict(list)
        for model in (model.unindexed() for model in self._models):
            for node, facts in nodes_with_facts(model, symbolic_facts(model)):
                for name in node.input if node.op_type in operands.LOOKUPS else ():
                    dims = facts[name].dims if name in facts else None
                    found[node.op_type, name, *node.output].append(dims or ())
        return found


def nodes_with_facts(model: Model, facts: Facts) -> Iterator[tuple[pb.NodeProto, Facts]]:
    """Yield each node that may run, at any depth, with the facts of its scope."""
    queue = [(model.index, facts)]
    for index, known in queue:
        for number, node in enumerate(index.nodes):
            yield node, known
            if known.inner:
                queue += model.inside(index, number, known)

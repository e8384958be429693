"""Def-use chains of flattened models, across the borders of their bodies."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphcut.analysis.infer import symbolic_facts
from graphcut.analysis.reachable import Reached, reachable
from graphcut.errors import InputError
from graphcut.inputs.sizes import input_dims
from graphcut.ir import walk
from graphcut.ir.arrays import Array, to_array
from graphcut.ir.index import Index
from graphcut.ir.inline import flattened
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.ops.operands import Operands
from graphcut.ir.proto import pb
from graphcut.ir.stored import loaded
from graphcut.ir.values import Dim

#: Larger constants are weights, and are not read.
_LARGEST_CONSTANT = 1 << 16
#: Calls stay opaque if inlining would make more nodes, as that takes several seconds.
_MOST_INLINED = 200_000
#: How many ops back a constant or a shape is looked for.
_LOOK_BACK = 16
#: They stand for a value that enters or leaves a body, and for the bound on a Loop's counter.
_CROSSING, _COUNTER = pb.NodeProto(op_type="Identity"), pb.NodeProto(op_type="Range")


class Use(NamedTuple):
    """A node, with its values' keys. Those are the names in the main graph, and unique in bodies."""

    node: pb.NodeProto
    inputs: Sequence[str]
    outputs: Sequence[str]
    graph: Index

    @property
    def traits(self) -> Operands:
        return op_of(self.node).operands

    def operand(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""


def attribute_array(node: pb.NodeProto, name: str) -> Array | None:
    """Return an attribute's numbers or strings, flat."""
    value = next((walk.attribute_value(a) for a in node.attribute if a.name == name), None)
    if isinstance(value, pb.TensorProto):
        return small_array(value)
    items = value if isinstance(value, list) else [] if value is None else [value]
    if items and isinstance(items[0], bytes):
        return np.array([walk.text(item) for item in items], object)
    return np.array(items) if items and isinstance(items[0], int | float) else None


def small_array(tensor: pb.TensorProto, most: int = _LARGEST_CONSTANT) -> Array | None:
    """Return a tensor's elements, flat, unless it is large or cannot be read."""
    if math.prod(tensor.dims) <= most:
        with suppress(ValueError, TypeError, KeyError):
            array = to_array(loaded(tensor)).ravel()
            return array if array.dtype.kind in "biuO" else array.real.astype(np.float64)
    return None


class Uses:
    """`models` share the names of their main graphs, as the parts of a split do."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = [model.unindexed() for model in models]
        self.all: list[Use] = []
        self.readers: dict[str, list[tuple[Use, int]]] = defaultdict(list)
        self.makers: dict[str, list[Use]] = defaultdict(list)
        self._weights: dict[str, pb.TensorProto] = {}
        #: The conditions of loops that have no trip count.
        self.stop_conditions: list[str] = []
        self._inputs = {v.name: v for model in reversed(models) for v in model.inputs}
        for at, model in enumerate(self._models):
            with suppress(InputError):
                self._models[at] = flattened(model, _MOST_INLINED)
            queue = [(self._models[at].index, dict[str, str]())]
            for graph, keys in queue:
                queue += self._read(graph, keys)

    def _read(self, graph: Index, keys: dict[str, str]) -> list[tuple[Index, dict[str, str]]]:
        """Add a graph's nodes. Return its bodies, each with the keys of its values."""
        assert isinstance(graph.owner, pb.GraphProto)
        self._weights |= {keys.get(t.name, t.name): t for t in graph.owner.initializer}
        bodies = []
        for number, node in enumerate(graph.nodes):
            inputs, outputs = ([keys.get(n, n) for n in side] for side in (node.input, node.output))
            use = Use(node, inputs, outputs, graph)
            if number not in graph.bodies:
                self._add(use)
                continue
            self._add(use._replace(inputs=inputs[: node.op_type in ("If", "Loop")], outputs=[]))
            for body in graph.bodies[number]:
                inner = {name: f"{name}\0{id(body)}" for name in body.ids}
                inner |= {name: keys.get(name, name) for name in body.captured}
                self._connect(use, body, inner)
                bodies.append((body, inner))
        return bodies

    def _connect(self, holder: Use, body: Index, keys: dict[str, str]) -> None:
        def link(
            sources: Iterable[str], targets: Iterable[str], by: pb.NodeProto = _CROSSING
        ) -> None:
            for source, target in zip(sources, targets, strict=False):
                if source and target:
                    self._add(Use(by, [source], [target], body))

        owner = body.owner
        assert isinstance(owner, pb.GraphProto)
        inputs, outputs = (
            [keys.get(v.name, "") for v in side] for side in (owner.input, owner.output)
        )
        if holder.node.op_type != "Loop":
            link(holder.inputs, inputs)
            link(outputs, holder.outputs)
            return
        link(holder.inputs[:1], inputs[:1], _COUNTER)
        link(holder.inputs[1:], inputs[1:])
        link(outputs, inputs[1:])
        link(outputs[1:], holder.outputs)
        if not holder.operand(0):
            self.stop_conditions += outputs[:1]

    def _add(self, use: Use) -> None:
        self.all.append(use)
        for position, key in enumerate(use.inputs):
            if key:
                self.readers[key].append((use, position))
        for key in use.outputs:
            self.makers[key].append(use)

    def source(self, key: str, through: Callable[[Operands], bool]) -> tuple[str, Use | None]:
        """Return the value that `key` comes from by the first operands of such ops, and its maker."""
        for _ in range(_LOOK_BACK):
            makers = self.makers.get(key, ())
            if len(makers) != 1 or not through(makers[0].traits):
                return key, makers[0] if len(makers) == 1 else None
            key = makers[0].operand(0)
        return key, None

    def constant(self, key: str) -> Array | None:
        """Return the elements of a small constant, flat."""
        key, maker = self.source(key, lambda traits: traits.keeps_elements)
        if key in self._weights:
            return small_array(self._weights[key])
        if maker and walk.is_op(maker.node, "Constant", "ConstantOfShape") and maker.node.attribute:
            return attribute_array(maker.node, maker.node.attribute[0].name)
        return None

    def scalar(self, key: str) -> float | None:
        """Return the number that a constant holds in all its elements."""
        array = self.constant(key)
        if array is None or not array.size or array.dtype.kind == "O":
            return None
        return float(array[0]) if (array == array[0]).all() else None

    def extent(self, use: Use, position: int, axis: int, infer: bool = False) -> Dim:
        """Return one dimension of an operand that is a weight or an input or, with `infer`, any."""
        key, maker = self.source(use.operand(position), lambda traits: traits.keeps_shape)
        dims: Sequence[Dim] = ()
        if tensor := self._weights.get(key) or (maker and walk.constant_tensor(maker.node)):
            dims = tensor.dims
        elif key in self._inputs and not maker:
            dims = input_dims(self._inputs[key])
        elif infer and key and (graph := self._inferred.get(id(use.graph))):
            dims = graph[use.node.input[position]].dims or ()
        return dims[axis] if -len(dims) <= axis < len(dims) else None

    @cached_property
    def _inferred(self) -> dict[int, Reached]:
        graphs = (graph for m in self._models for graph in reachable(m, symbolic_facts(m)))
        return {id(graph.index): graph for graph in graphs}

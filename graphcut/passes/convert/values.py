"""What is known of the values of one graph, and of those that lowering adds to it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import cached_property

from graphcut.analysis import shape_math
from graphcut.analysis.infer import named
from graphcut.analysis.node_facts import constant_facts, node_facts, tensor_facts
from graphcut.ir import walk
from graphcut.ir.arrays import Array, dtype_of, tensor_of
from graphcut.ir.index import Index
from graphcut.ir.proto import pb
from graphcut.ir.values import UNKNOWN, ValueFacts
from graphcut.passes.convert.constants import SMALL, Constants, evaluated, is_foldable
from graphcut.passes.convert.ranges import Ranges

#: Starts the name of each new value until it is placed. No tool writes this into a model.
TEMPORARY = "\0"
#: Folding a new node may make a constant of this size, or of that of its inputs.
_FREE = 4096

Node = pb.NodeProto


class GraphValues:
    def __init__(
        self,
        graph: Index,
        opset: int,
        known: Mapping[str, ValueFacts],
        fed: set[str],
        outer: GraphValues | None,
    ) -> None:
        """`fed` are the graph's inputs, and `outer` is for the graph around a body."""
        self.graph, self.opset = graph, opset
        self._known, self._fed, self._outer = known, fed, outer
        self.new_facts: dict[str, ValueFacts] = {}
        self._placed: dict[str, ValueFacts] = {}
        #: The new constants.
        self.arrays: dict[str, Array] = {}
        self._numbers = itertools.count()
        self._inferred: dict[object, list[ValueFacts]] = {}

    @cached_property
    def constants(self) -> Constants:
        outer = self._outer.constants if self._outer else None
        return Constants(self.graph, self.opset, self.facts, self._fed, outer)

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(
            self.graph, self.facts, self.array, self._outer.ranges if self._outer else None
        )

    def temporary(self) -> str:
        return f"{TEMPORARY}{next(self._numbers)}"

    def facts(self, name: str) -> ValueFacts:
        return self.new_facts.get(name) or self._placed.get(name) or self._known.get(name, UNKNOWN)

    def array(self, name: str, limit: int = SMALL) -> Array | None:
        if name in self.arrays:
            return self.arrays[name]
        return self.constants.array(name, limit) if name in self.constants else None

    def constant(self, array: Array) -> str:
        name = self.temporary()
        self.arrays[name], self.new_facts[name] = array, tensor_facts(tensor_of(array))
        return name

    def forget(self, placed: Mapping[str, str]) -> None:
        """Drop the temporary values of a node that is done. `placed` gives those that stay."""
        for temporary, name in placed.items():
            if name not in self.graph.ids:
                self._placed.setdefault(name, self.facts(temporary))
        self.new_facts.clear()
        self.arrays.clear()

    def _infer(self, node: Node, opset: int) -> None:
        given = tuple(map(self.facts, node.input))
        attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
        slots = tuple(map(bool, node.input)), tuple(map(bool, node.output))
        key = node.op_type, opset, attributes, given, slots
        if node.op_type == "Constant":
            self._inferred[key] = [constant_facts(node.attribute[0])]
        elif key not in self._inferred:
            self._inferred[key] = node_facts(node, given, (("", opset),), concrete=False)[0]
        for name, fact in zip(node.output, self._inferred[key], strict=False):
            if name:
                self.new_facts[name] = named(fact)
        if "ranges" in vars(self):
            self.ranges.follow(node)

    def _described(self, node: Node, results: list[str]) -> list[str]:
        """Give new values what is known of the outputs that they stand for."""
        for name, result in zip(node.output, results, strict=False):
            if name and result.startswith(TEMPORARY) and result not in self.arrays:
                if self.facts(name).dims is not None and self.facts(result).shape is None:
                    self.new_facts[result] = self.facts(name)
                if "ranges" in vars(self):
                    self.ranges.alias(result, name)
        return results

    def _folded(self, node: Node, opset: int, limit: int, grows: bool) -> list[str]:
        """Return the outputs as constants, or nothing. Without `grows`, they take no more room."""
        results = [self.facts(name) for name in node.output]
        if all(fact.exact and fact.shape is not None for fact in results):
            return [self.constant(shape_math.array(fact)) for fact in results]
        if walk.constant_tensor(node) and (array := self.array(node.output[0], limit)) is not None:
            return [self.constant(array)]
        inputs = [name for name in node.input if name]
        if not is_foldable(node) or not all(
            n in self.arrays or n in self.constants for n in inputs
        ):
            return []
        room = limit if grows else max(_FREE, sum(self.facts(n).size or 0 for n in inputs))
        if any(fact.size is None or fact.size > min(room, limit) for fact in results):
            return []
        arrays = {name: self.array(name, limit) for name in inputs}
        if any(array is None for array in arrays.values()):
            return []
        outputs = evaluated(node, opset, [arrays.get(name) for name in node.input]) or []
        if [output.shape for output in outputs] != [fact.shape for fact in results]:
            return []
        pairs = zip(outputs, results, strict=True)
        return [self.constant(x.astype(dtype_of(fact.element), copy=False)) for x, fact in pairs]

"""Integer arithmetic that is done now where its operands are known, and otherwise in the graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from graphcut.ir.builder import Builder, Vector
from graphcut.ir.proto import pb

#: A number, or the name of an int64 vector of one element.
Int = int | str


class Arithmetic:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._done: dict[tuple[object, ...], str] = {}

    def name(self, number: Int) -> str:
        return number if isinstance(number, str) else self.builder.vector([number])

    def _node(self, op_type: str, *operands: Int) -> str:
        if (key := (op_type, *operands)) not in self._done:
            self._done[key] = self.builder.add(op_type, *map(self.name, operands))
        return self._done[key]

    def _apply(self, op_type: str, now: Callable[[int, int], int], left: Int, right: Int) -> Int:
        if isinstance(left, int) and isinstance(right, int):
            return now(left, right)
        return self._node(op_type, left, right)

    def add(self, left: Int, right: Int) -> Int:
        if 0 in (left, right):
            return left or right
        return self._apply("Add", operator.add, left, right)

    def subtract(self, left: Int, right: Int) -> Int:
        if left == right:
            return 0
        return left if right == 0 else self._apply("Sub", operator.sub, left, right)

    def multiply(self, left: Int, right: Int) -> Int:
        if 0 in (left, right):
            return 0
        if 1 in (left, right):
            return right if left == 1 else left
        return self._apply("Mul", operator.mul, left, right)

    def product(self, numbers: Sequence[Int]) -> Int:
        return functools.reduce(self.multiply, numbers) if numbers else 1

    def divide(self, left: Int, right: Int) -> Int:
        """Round down. Neither operand is negative."""
        if right == 1 or left == 0:
            return left
        return self._apply("Div", operator.floordiv, left, right)

    def equal(self, left: Int, right: Int) -> Int:
        """Return 1 or 0."""
        if isinstance(left, int) and isinstance(right, int):
            return int(left == right)
        return self.builder.add("Cast", self._node("Equal", left, right), to=pb.TensorProto.INT64)

    def minimum(self, left: Int, right: Int) -> Int:
        return self._extreme(min, left, right)

    def maximum(self, left: Int, right: Int) -> Int:
        return self._extreme(max, left, right)

    def _extreme(self, pick: Callable[[int, int], int], left: Int, right: Int) -> Int:
        if left == right:
            return left
        if self.builder.opset >= 12 or (isinstance(left, int) and isinstance(right, int)):
            return self._apply(pick.__name__.title(), pick, left, right)
        # Before opset 12, Min and Max take no integers.
        sides = (left, right) if pick is min else (right, left)
        return self._node("Where", self._node("Less", left, right), *sides)

    def dim(self, tensor: str, axis: int) -> str:
        return self._node("Gather", self._node("Shape", tensor), axis)

    def vector(self, numbers: Sequence[Int]) -> Vector:
        known = [number for number in numbers if isinstance(number, int)]
        if len(known) == len(numbers):
            return known
        names = list(map(self.name, numbers))
        return names[0] if len(names) == 1 else self.builder.add("Concat", *names, axis=0)

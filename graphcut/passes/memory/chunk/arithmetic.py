"""Integer arithmetic that is done now where its operands are known, and otherwise in the graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from graphcut.ir.builder import Builder, Vector

#: A number, or the name of an int64 vector of one element.
Int = int | str


class Arithmetic:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._done: dict[tuple[object, ...], str] = {}
        #: The results that follow from `trip_numbers`. Each is a column, with a row for each trip.
        self.columns: set[str] = set()

    def trip_numbers(self, trips: Int) -> str:
        """Return the numbers of all trips at once, so that a loop's bounds are computed before it."""
        builder = self.builder
        count = builder.with_axes("Squeeze", self.name(trips), [0])
        numbers = builder.add("Range", builder.constant(0), count, builder.constant(1))
        self.columns.add(column := builder.with_axes("Unsqueeze", numbers, [1]))
        return column

    def name(self, number: Int) -> str:
        return number if isinstance(number, str) else self.builder.vector([number])

    def _node(self, op_type: str, *operands: Int, to: int | None = None) -> str:
        if (key := (op_type, *operands)) not in self._done:
            self._done[key] = self.builder.add(op_type, *map(self.name, operands), to=to)
            if not self.columns.isdisjoint(operands):
                self.columns.add(self._done[key])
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

    def divide_up(self, left: Int, right: Int) -> Int:
        return self.divide(self.add(left, self.subtract(right, 1)), right)

    def equal(self, left: Int, right: Int) -> Int:
        """Return 1 or 0, as `greater` does."""
        return 1 if left == right else self._flag("Equal", operator.eq, left, right)

    def greater(self, left: Int, right: Int) -> Int:
        return self._flag("Less", operator.lt, right, left)

    def _flag(self, op_type: str, now: Callable[[int, int], bool], left: Int, right: Int) -> Int:
        if isinstance(left, int) and isinstance(right, int):
            return int(now(left, right))
        # WebGPU would take a Cast, and its result would have to be downloaded.
        return self._node("Where", self._node(op_type, left, right), 1, 0)

    def choose(self, flag: Int, chosen: Int, other: Int) -> Int:
        """Return `chosen` where `flag` is 1, and `other` where it is 0."""
        if isinstance(flag, int) or chosen == other:
            return chosen if flag else other
        return self.add(other, self.multiply(flag, self.subtract(chosen, other)))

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
        return self._node("Gather", self.shape_of(tensor), axis)

    def shape_of(self, tensor: str) -> str:
        return self._node("Shape", tensor)

    def row(self, column: str, trip: str) -> str:
        return self._node("Gather", column, trip)

    def vector(self, numbers: Sequence[Int]) -> Vector:
        known = [number for number in numbers if isinstance(number, int)]
        if len(known) == len(numbers):
            return known
        names = list(map(self.name, numbers))
        return names[0] if len(names) == 1 else self.builder.add("Concat", *names, axis=0)

    def shape(self, sizes: Sequence[Int]) -> str:
        """Return the shape operand of a Reshape or its kin."""
        computed = [at for at, size in enumerate(sizes) if isinstance(size, str)]
        if (key := ("shape", *sizes)) in self._done:
            return self._done[key]
        if len(computed) != 1:
            self._done[key] = self.builder.vector(self.vector(sizes))
            return self._done[key]
        # In a Concat, onnxruntime would turn a lone computed size into -1, which fails if empty.
        fixed = self.builder.vector([size if isinstance(size, int) else 0 for size in sizes])
        place = self.builder.vector([int(at in computed) for at in range(len(sizes))])
        return self.name(self.add(self.multiply(sizes[computed[0]], place), fixed))

"""What a lowering rule works with: the node to replace, and values that build new nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from graphcut.ir import walk
from graphcut.ir.arrays import Array, dtype_of
from graphcut.ir.builder import END
from graphcut.ir.proto import pb
from graphcut.ir.values import Dim, ValueFacts

T = pb.TensorProto
HALVES = (T.FLOAT16, T.BFLOAT16)
FLOATS = (*HALVES, T.FLOAT, T.DOUBLE)
#: Rules write their nodes in this opset, and each is then brought to the target's.
RULE_OPSET = 23

#: A number takes the type of the node's first value, and a list is an int64 vector.
Operand: TypeAlias = "Value | float | Sequence[Size] | Array | None"
#: A length: a number, or an int64 vector of one element.
Size: TypeAlias = "int | Value"


class Refusal(Exception):
    """A rule does not apply. The text says why, as a clause about the node."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


class Emitter(Protocol):
    """Where a rule's nodes go. It makes each one legal as it comes, or raises `Refusal`."""

    def emit(self, node: pb.NodeProto, opset: int) -> list[str]:
        """Return the values that stand for the node's outputs."""

    def temporary(self) -> str: ...
    def constant(self, array: Array) -> str: ...
    def facts(self, name: str) -> ValueFacts: ...
    def array(self, name: str) -> Array | None: ...
    def note(self, text: str) -> None: ...


def _operator(op_type: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        return self.site.op(op_type, *((other, self) if swapped else (self, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the graph. Its operators and methods add nodes."""

    site: Site
    name: str

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    #: For integers that are not negative.
    __floordiv__ = _operator("Div")
    __lt__, __gt__ = _operator("Less"), _operator("Greater")
    __and__, __or__ = _operator("And"), _operator("Or")

    def __neg__(self) -> Value:
        return self.op("Neg")

    def __invert__(self) -> Value:
        return self.op("Not")

    def op(self, op_type: str, *others: Operand, **attributes: Any) -> Value:
        return self.site.op(op_type, self, *others, **attributes)

    @property
    def facts(self) -> ValueFacts:
        return self.site.emitter.facts(self.name)

    @property
    def element(self) -> int:
        require(self.facts.element, "the type of an input is not known")
        return self.facts.element

    @property
    def dims(self) -> tuple[Dim, ...]:
        if (dims := self.facts.dims) is None:
            raise Refusal("the rank of an input is not known")
        return dims

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def known(self) -> Array | None:
        """The elements, if they are constant."""
        return self.site.emitter.array(self.name)

    def numbers(self, role: str) -> list[Any]:
        """Return the elements of a constant, flat. `role` is the input's name in the op."""
        if (array := self.known) is None:
            raise Refusal(f"its input '{role}' is not constant")
        return list(array.ravel().tolist())

    def fixed(self, axis: int) -> int:
        if not isinstance(dim := self.dims[axis], int):
            raise Refusal(f"axis {axis} of an input has no fixed size")
        return dim

    def size(self, axis: int) -> Size:
        dims = self.facts.dims
        if dims is not None and isinstance(dim := dims[axis], int):
            return dim
        return self.op("Shape").op("Gather", [axis % len(dims) if dims else axis])

    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def like(self, numbers: Any) -> Value:
        """Return a constant of this value's type."""
        return self.site.constant(numbers, self.element)

    def cast(self, element: int) -> Value:
        return self.op("Cast", to=element)

    def wide(self) -> Value:
        """Return the value in float32 if it has 16 bits, as kernels compute."""
        return self.cast(T.FLOAT) if self.element in HALVES else self

    def reshape(self, *sizes: Size) -> Value:
        """A size of 0 is 0, and -1 is what remains."""
        return self.op("Reshape", sizes, allowzero=1)

    def transpose(self, *order: int) -> Value:
        return self.op("Transpose", perm=list(order))

    def swap(self, one: int, other: int) -> Value:
        order = list(range(self.rank))
        order[one], order[other] = order[other], order[one]
        return self.transpose(*order)

    def unsqueeze(self, *axes: int) -> Value:
        return self.op("Unsqueeze", axes) if axes else self

    def slice(self, axis: int, start: Size, end: Size = END, stride: int = 1) -> Value:
        return self.op("Slice", [start], [end], [axis], None if stride == 1 else [stride])

    def reduce(self, op_type: str, axes: Sequence[int], keep: bool = True) -> Value:
        return self.op(op_type, axes, keepdims=int(keep)) if axes else self


class Site:
    """The node that a rule replaces."""

    def __init__(
        self,
        node: pb.NodeProto,
        emitter: Emitter,
        then: Callable[[pb.NodeProto], list[str]] | None = None,
    ) -> None:
        self.node, self.emitter = node, emitter
        #: For a step between opsets, what takes the node as the other opset has it.
        self._then = then
        #: What the rule has looked at. It does not apply to a node that has anything else.
        self.attributes_read: set[str] = set()
        self.inputs_read: set[int] = set()

    def optional(self, position: int) -> Value | None:
        self.inputs_read.add(position)
        present = walk.has_input(self.node, position)
        return Value(self, self.node.input[position]) if present else None

    def __getitem__(self, position: int) -> Value:
        if (value := self.optional(position)) is None:
            raise Refusal(f"it lacks input {position}")
        return value

    @property
    def inputs(self) -> list[Value | None]:
        return [self.optional(position) for position in range(len(self.node.input))]

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value]

    @property
    def result(self) -> ValueFacts:
        return self.emitter.facts(self.node.output[0])

    def wants(self, position: int) -> bool:
        """Say whether the node has this output."""
        return any(self.node.output[position : position + 1])

    def attribute(self, name: str, default: Any = None) -> Any:
        self.attributes_read.add(name)
        for found in self.node.attribute:
            if found.name == name:
                require(not found.ref_attr_name, f"its attribute '{name}' comes from a call")
                value = walk.attribute_value(found)
                return walk.text(value) if isinstance(value, bytes) else value
        return default

    def ignore(self, *attributes: str) -> None:
        self.attributes_read.update(attributes)

    def constant(self, numbers: Any, element: int = T.INT64) -> Value:
        with np.errstate(over="ignore"):
            return Value(self, self.emitter.constant(np.asarray(numbers).astype(dtype_of(element))))

    def vector(self, sizes: Sequence[Size]) -> Value:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        parts = [self.constant([size]) if isinstance(size, int) else size for size in sizes]
        return self.op("Concat", *parts, axis=0)

    def scalar(self, size: Size) -> Value:
        return self.constant(size) if isinstance(size, int) else size.op("Squeeze", [0])

    def positions(self, count: Size) -> Value:
        """Return 0, 1, ... up to `count`, in int64."""
        return self.op("Range", 0, self.scalar(count), 1)

    def where(self, condition: Value, one: Value | float, other: Value | float) -> Value:
        typed = one if isinstance(one, Value) else other
        assert isinstance(typed, Value)
        sides = (side if isinstance(side, Value) else typed.like(side) for side in (one, other))
        return self.op("Where", condition, *sides)

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> Value:
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def ops(self, op_type: str, outputs: int, *inputs: Operand, **attributes: Any) -> list[Value]:
        """Add a node with several outputs. An attribute that is None is left out."""
        node = pb.NodeProto(op_type=op_type, input=self._names(inputs))
        node.output.extend(self.emitter.temporary() for _ in range(outputs))
        _set_attributes(node, attributes)
        return [Value(self, name) for name in self.emitter.emit(node, RULE_OPSET)]

    def same(self, *inputs: Operand, op_type: Any = "", **attributes: Any) -> list[Value | None]:
        """In a step, add the node as the other opset has it: with these inputs, if any are
        given, and with these attributes changed."""
        assert self._then
        node = walk.copied(self.node)
        node.op_type = op_type or node.op_type
        if inputs:
            node.input[:] = self._names(inputs)
        node.output[:] = [name and self.emitter.temporary() for name in node.output]
        _set_attributes(node, attributes)
        return [Value(self, name) if name else None for name in self._then(node)]

    def same_one(self, *inputs: Operand, **attributes: Any) -> Value:
        first = self.same(*inputs, **attributes)[0]
        assert first
        return first

    def _names(self, inputs: Sequence[Operand]) -> list[str]:
        names = []
        for item in inputs:
            if isinstance(item, int | float):
                item = next(other for other in inputs if isinstance(other, Value)).like(item)
            elif isinstance(item, np.ndarray):
                item = Value(self, self.emitter.constant(item))
            elif isinstance(item, Sequence):
                item = self.vector(item)
            names.append(item.name if item else "")
        while names and not names[-1]:
            names.pop()
        return names


def _set_attributes(node: pb.NodeProto, attributes: dict[str, Any]) -> None:
    from onnx import helper

    walk.drop(node.attribute, lambda attribute: attribute.name in attributes)
    for name, value in sorted(attributes.items()):
        if isinstance(value, list | tuple) and not value:
            node.attribute.add(name=name, type=pb.AttributeProto.INTS)
        elif value is not None:
            node.attribute.append(helper.make_attribute(name, value))


def product(sizes: Sequence[Size]) -> Size:
    """Multiply sizes, the fixed ones without a node."""
    total: Size = int(np.prod([size for size in sizes if isinstance(size, int)], dtype=np.int64))
    for size in sizes:
        if isinstance(size, Value):
            total = size if total == 1 else size * total
    return total

"""New nodes and constants, spelt as the model's opset needs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphcut.ir import walk
from graphcut.ir.arrays import dtype_of, tensor_of
from graphcut.ir.proto import pb

#: A slice that ends here runs to the end of its axis.
END = 2**63 - 1

#: The name of an int64 vector, or its elements.
Vector = str | Sequence[int]


def opset_of(owner: pb.ModelProto | pb.FunctionProto) -> int:
    return max((o.version for o in owner.opset_import if o.domain in walk.ONNX_DOMAINS), default=0)


def _attribute(name: str, value: Any) -> pb.AttributeProto:
    """`value` is a number, a string, a list of integers, a tensor or a graph."""
    kind = pb.AttributeProto
    match value:
        case pb.TensorProto():
            return kind(name=name, type=kind.TENSOR, t=value)
        case pb.GraphProto():
            return kind(name=name, type=kind.GRAPH, g=value)
        case str():
            return kind(name=name, type=kind.STRING, s=value.encode())
        case float():
            return kind(name=name, type=kind.FLOAT, f=value)
        case int():
            return kind(name=name, type=kind.INT, i=value)
    return kind(name=name, type=kind.INTS, ints=value)


class Builder:
    """Collects nodes, in order, for one graph or body. `fresh` is a `Rewriter`'s.

    Constants are Constant nodes, which are valid in bodies, in functions and at any IR version.
    """

    def __init__(self, fresh: Callable[[str], str], opset: int, prefix: str = "") -> None:
        self.fresh, self.opset = fresh, opset
        #: The start of each new name. It places the nodes in a scope.
        self.prefix = prefix
        self.nodes: list[pb.NodeProto] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def body(self) -> Builder:
        """Return a builder for a body of a node that is yet to be added here."""
        return Builder(self.fresh, self.opset, self.prefix)

    def add(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Add a node with one output, and return the name of that."""
        name = self.fresh(f"{self.prefix}{op_type}")
        node = pb.NodeProto(op_type=op_type, name=name, input=inputs, output=[output or name])
        node.attribute.extend(_attribute(key, attributes[key]) for key in sorted(attributes))
        self.nodes.append(node)
        return output or name

    def constant(self, value: Any, element: int = pb.TensorProto.INT64, output: str = "") -> str:
        array = np.asarray(value, dtype_of(element))
        key = array.dtype.name, array.shape, array.tobytes()
        if output or key not in self._constants:
            tensor = tensor_of(array)
            self._constants[key] = self.add("Constant", output=output, value=tensor)
        return self._constants[key]

    def vector(self, given: Vector) -> str:
        return given if isinstance(given, str) else self.constant(list(given))

    def slice(
        self, data: str, starts: Vector, ends: Vector, axes: Sequence[int], output: str = ""
    ) -> str:
        """Before opset 10, the bounds must be numbers."""
        if self.opset < 10:
            return self.add("Slice", data, output=output, starts=starts, ends=ends, axes=axes)
        return self.add("Slice", data, *map(self.vector, (starts, ends, axes)), output=output)

    def with_axes(
        self, op_type: str, data: str, axes: Sequence[int], output: str = "", **attributes: Any
    ) -> str:
        """Add a Squeeze, an Unsqueeze or a reduction. Newer opsets take `axes` as an input."""
        if self.opset < (13 if op_type in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.add(op_type, data, output=output, axes=list(axes), **attributes)
        return self.add(op_type, data, self.vector(axes), output=output, **attributes)

    def dim(self, data: str, axis: int) -> str:
        """Return the size of one axis, as a vector of one element."""
        return self.add("Gather", self.add("Shape", data), self.vector([axis]))

    def graph(
        self, inputs: Sequence[pb.ValueInfoProto], outputs: Sequence[pb.ValueInfoProto]
    ) -> pb.GraphProto:
        """Return the nodes as a body."""
        name = self.fresh(f"{self.prefix}body")
        return pb.GraphProto(name=name, node=self.nodes, input=inputs, output=outputs)

"""New nodes and constants, spelt as the model's opset needs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphcut.ir import walk
from graphcut.ir.arrays import dtype_of, tensor_of
from graphcut.ir.index import Index
from graphcut.ir.proto import pb

#: A slice that ends here runs to the end of its axis.
END = 2**63 - 1

#: The name of an int64 vector, or its elements.
Vector = str | Sequence[int]


def opset_of(owner: pb.ModelProto | pb.FunctionProto) -> int:
    return max((o.version for o in owner.opset_import if o.domain in walk.ONNX_DOMAINS), default=0)


def _attribute(name: str, value: Any) -> pb.AttributeProto:
    """`value` is a number, a string, a list of either, a tensor, a graph or another attribute."""
    kind = pb.AttributeProto
    match value:
        case pb.AttributeProto():
            named = walk.copied(value)
            named.name = name
            return named
        case pb.TensorProto():
            return kind(name=name, type=kind.TENSOR, t=value)
        case pb.GraphProto():
            return kind(name=name, type=kind.GRAPH, g=value)
        case str():
            return kind(name=name, type=kind.STRING, s=value.encode())
        case float() | np.floating():
            return kind(name=name, type=kind.FLOAT, f=float(value))
        case int() | np.integer():
            return kind(name=name, type=kind.INT, i=int(value))
        case [float(), *_]:
            return kind(name=name, type=kind.FLOATS, floats=value)
        case [str(), *_]:
            return kind(name=name, type=kind.STRINGS, strings=[text.encode() for text in value])
    return kind(name=name, type=kind.INTS, ints=value)


def set_attributes(node: pb.NodeProto, **attributes: Any) -> None:
    """Set attributes of a node that is being built or changed. None removes one."""
    walk.drop(node.attribute, lambda attribute: attribute.name in attributes)
    given = sorted(key for key, value in attributes.items() if value is not None)
    node.attribute.extend(_attribute(key, attributes[key]) for key in given)


class Builder:
    """Collects nodes, in order, for one graph or body. `fresh` is a `Rewriter`'s.

    Constants are Constant nodes, which are valid in bodies, in functions and at any IR version.
    """

    def __init__(
        self, fresh: Callable[[str], str], opset: int, prefix: str = "", target: Index | None = None
    ) -> None:
        self.fresh, self.opset = fresh, opset
        #: The graph that a `Rewriter` will put the nodes in.
        self.target = target
        #: The start of each new name. It places the nodes in a scope.
        self.prefix = prefix
        self.nodes: list[pb.NodeProto] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def body(self) -> Builder:
        """Return a builder for a body of a node that is yet to be added here."""
        return Builder(self.fresh, self.opset, self.prefix)

    def add(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Add a node with one output, and return the name of that."""
        return self.node(op_type, inputs, [output or None], **attributes).output[0]

    def node(
        self,
        op_type: str,
        inputs: Sequence[str],
        outputs: Sequence[str | None],
        domain: str = "",
        **attributes: Any,
    ) -> pb.NodeProto:
        """Add a node. An output of None gets a new name, and an attribute of None is left out."""
        name = self.fresh(f"{self.prefix}{op_type}")
        names = (
            given if given is not None else self.fresh(f"{name}_{at}") if at else name
            for at, given in enumerate(outputs)
        )
        node = pb.NodeProto(
            op_type=op_type, name=name, input=inputs, output=names, domain=domain or None
        )
        set_attributes(node, **attributes)
        self.nodes.append(node)
        return node

    def copy(self, node: pb.NodeProto) -> pb.NodeProto:
        """Add a copy of a node, and return it to be edited."""
        self.nodes.append(walk.copied(node))
        return self.nodes[-1]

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

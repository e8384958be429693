"""What is known of one value without running the model: type, shape and, if small, content."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from graphcut.ir.dims import Dim as Dim
from graphcut.ir.dims import Symbolic
from graphcut.ir.dims import quotient as quotient
from graphcut.ir.proto import pb
from graphcut.ir.stored import packed_bytes

_PLACEHOLDER = re.compile(r"unk__\d+|\?|")


class ValueFacts(NamedTuple):
    #: The element type of a tensor; 0 if it is unknown or the value is no tensor.
    element: int = 0
    dims: tuple[Dim, ...] | None = None
    #: The elements of a small tensor, flat. Those of a shape may be `Dim`s.
    content: tuple[Any, ...] | None = None
    #: The serialised type of a sequence, map, optional or sparse tensor.
    other: bytes = b""
    #: Whether it is a sequence with no tensor yet, which therefore may take tensors of any shape.
    empty: bool = False
    #: The shape of each tensor in a sequence, where their number is known.
    items: tuple[tuple[Dim, ...], ...] | None = None

    @property
    def typed(self) -> bool:
        return bool(self.element or self.other)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The dimensions, if all are numbers."""
        if self.dims is None:
            return None
        numbers = tuple(dim for dim in self.dims if isinstance(dim, int))
        return numbers if len(numbers) == len(self.dims) else None

    @property
    def size(self) -> int | None:
        """The bytes, if they are known."""
        shape = self.shape
        return None if shape is None else packed_bytes(self.element, math.prod(shape))

    @property
    def exact(self) -> bool:
        """Whether every element is a known number."""
        return self.content is not None and not any(
            item is None or isinstance(item, str | Symbolic) for item in self.content
        )

    def type_proto(self) -> pb.TypeProto:
        proto = pb.TypeProto.FromString(self.other)
        if self.element:
            proto.tensor_type.elem_type = self.element
            if self.dims is not None:
                shape = proto.tensor_type.shape
                shape.SetInParent()
                for dim in self.dims:
                    if isinstance(dim, int):
                        shape.dim.add(dim_value=dim)
                    else:
                        shape.dim.add(dim_param=dim if isinstance(dim, str) else None)
        return proto


UNKNOWN = ValueFacts()


def facts_of(proto: pb.TypeProto) -> ValueFacts:
    which = proto.WhichOneof("value")
    if which != "tensor_type":
        return ValueFacts(other=proto.SerializeToString() if which else b"")
    tensor = proto.tensor_type
    if not tensor.HasField("shape"):
        return ValueFacts(tensor.elem_type)
    return ValueFacts(tensor.elem_type, tuple(map(_dim, tensor.shape.dim)))


def _dim(dim: pb.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    name = dim.dim_param
    return name if isinstance(name, str) and not _PLACEHOLDER.fullmatch(name) else None


def axis_name(tensor: str, axis: int) -> str:
    """Return a readable name for a dimension that the model does not name."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', tensor).strip('_')}_dim{axis}"


def type_name(element: int) -> str:
    """Return an element type's name, as numpy would spell it."""
    known = pb.TensorProto.DataType.values()
    name = pb.TensorProto.DataType.Name(element).lower() if element in known else str(element)
    return {"float": "float32", "double": "float64"}.get(name, name)


#: Element types by the names that users give them.
ELEMENT_TYPES = {
    spelling: element
    for name, element in pb.TensorProto.DataType.items()
    for spelling in (name.lower(), type_name(element), type_name(element).replace("float", "fp"))
    if element
} | {"half": pb.TensorProto.FLOAT16, "bf16": pb.TensorProto.BFLOAT16}


def show_type(proto: pb.TypeProto, shapes: bool = True) -> str:
    """Return a type as `float32[batch, 384]` or `sequence(int64)`."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            fact = facts_of(proto)
            dims = ", ".join("?" if dim is None else str(dim) for dim in fact.dims or ())
            return type_name(fact.element) + (
                f"[{dims}]" if shapes and fact.dims is not None else ""
            )
        case "sequence_type":
            return f"sequence({show_type(proto.sequence_type.elem_type, shapes)})"
        case "optional_type":
            return f"optional({show_type(proto.optional_type.elem_type, shapes)})"
        case "map_type":
            value = show_type(proto.map_type.value_type, shapes)
            return f"map({type_name(proto.map_type.key_type)}, {value})"
        case "sparse_tensor_type":
            return f"sparse({type_name(proto.sparse_tensor_type.elem_type)})"
    return "unknown"


def innermost(proto: pb.TypeProto) -> pb.TypeProto:
    """Return the type inside any sequences and optionals."""
    while (which := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, which).elem_type
    return proto


def element_of(proto: pb.TypeProto) -> int:
    """Return the type of the numbers inside a value, however they are wrapped."""
    while (which := proto.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        inner = getattr(proto, which)
        proto = inner.value_type if which == "map_type" else inner.elem_type
    return proto.tensor_type.elem_type

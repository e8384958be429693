"""Telling which tensors hold the same elements, without loading large ones."""

from __future__ import annotations

import io
import struct
from contextlib import suppress
from typing import BinaryIO

from graphcut.ir import walk
from graphcut.ir.proto import pb
from graphcut.ir.stored import stored

#: Tensors are grouped by their first bytes, and then compared in blocks.
_HEAD, _BLOCK = 1024, 1 << 20


class Contents:
    """Numbers tensors so that two have one number only if type, shape and elements are equal."""

    def __init__(self) -> None:
        self._groups: dict[object, list[int]] = {}
        #: The first tensor that got each number.
        self.first: list[pb.TensorProto] = []

    def number(self, tensor: pb.TensorProto) -> int:
        stream, length = _open(tensor)
        with stream:
            key = tensor.data_type, tuple(tensor.dims), length, stream.read(min(length, _HEAD))
        group = self._groups.setdefault(key, [])
        for number in group:
            if length <= _HEAD or _same(tensor, self.first[number]):
                return number
        group.append(len(self.first))
        self.first.append(tensor)
        return group[-1]

    def of_weight(self, weight: walk.Weight) -> object:
        if isinstance(weight, pb.TensorProto):
            return self.number(weight)
        return tuple(weight.dims), self.number(weight.values), self.number(weight.indices)

    def of_node(self, node: pb.NodeProto) -> bytes:
        """Return what a node computes: all but its name and notes, with tensors as numbers."""
        copy = walk.copied(node)
        for field in ("name", "doc_string", "metadata_props"):
            copy.ClearField(field)
        copy.attribute.sort(key=lambda attribute: attribute.name)
        for inner in walk.nested([copy]) if copy.attribute else ():
            for tensor, _ in walk.attribute_tensors(inner.attribute):
                number = self.number(walk.copied(tensor))
                tensor.CopyFrom(pb.TensorProto(name=tensor.name, dims=[number]))
        return copy.SerializeToString()


def _open(tensor: pb.TensorProto) -> tuple[BinaryIO, int]:
    """Return a stream at the start of the tensor's bytes, and their number."""
    if where := stored(tensor):
        stream = open(where.file, "rb")  # noqa: SIM115
        stream.seek(where.offset)
        return stream, where.length
    data = tensor.raw_data or _unpacked(tensor)
    return io.BytesIO(data), len(data)


def _unpacked(tensor: pb.TensorProto) -> bytes:
    """Return the elements of a tensor that lists them, as `raw_data` would hold them."""
    if tensor.string_data:
        return b"".join(struct.pack("<Q", len(item)) + item for item in tensor.string_data)
    from onnx import numpy_helper

    with suppress(ValueError, TypeError, KeyError):
        return numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    return tensor.SerializeToString()


def _same(one: pb.TensorProto, other: pb.TensorProto) -> bool:
    (first, length), (second, _) = _open(one), _open(other)
    with first, second:
        sizes = (min(_BLOCK, length - at) for at in range(0, length, _BLOCK))
        return all(first.read(size) == second.read(size) for size in sizes)

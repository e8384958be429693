"""Weights that stay on disk.

In memory, such a tensor's `raw_data` holds a short handle that says where its bytes are. Handles
survive any copy between messages, and the writer swaps them for the bytes. They start with a
number drawn for this process, so a file cannot forge one.
"""

from __future__ import annotations

import math
import os
import struct
import sys
from dataclasses import dataclass
from typing import BinaryIO

from graphcut.errors import InputError
from graphcut.ir.proto import pb
from graphcut.ir.walk import Weight

MARK = os.urandom(16)
RAW_DATA = pb.TensorProto.RAW_DATA_FIELD_NUMBER
_HEADER = struct.Struct("<BQQ")
_CHUNK = 1 << 20

_BITS_BY_NAME = {
    2: "INT2 UINT2",
    4: "INT4 UINT4 FLOAT4E2M1",
    6: "FLOAT6E2M3 FLOAT6E3M2",
    8: "BOOL INT8 UINT8 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ FLOAT8E8M0",
    16: "INT16 UINT16 FLOAT16 BFLOAT16",
    32: "INT32 UINT32 FLOAT",
    64: "INT64 UINT64 DOUBLE COMPLEX64",
    128: "COMPLEX128",
}
#: The width of each element type that has one.
BITS: dict[int, int] = {
    number: bits
    for bits, names in _BITS_BY_NAME.items()
    for name, number in pb.TensorProto.DataType.items()
    if name in names.split()
}


@dataclass(frozen=True)
class Stored:
    """A range of a file, and the field of TensorProto that it is the content of."""

    file: str
    offset: int
    length: int
    field: int = RAW_DATA

    def handle(self) -> bytes:
        return MARK + _HEADER.pack(self.field, self.offset, self.length) + os.fsencode(self.file)

    @staticmethod
    def parse(handle: bytes) -> Stored:
        field, offset, length = _HEADER.unpack_from(handle, len(MARK))
        return Stored(os.fsdecode(handle[len(MARK) + _HEADER.size :]), offset, length, field)

    def read(self) -> bytes:
        with open(self.file, "rb") as source:
            source.seek(self.offset)
            return source.read(self.length)

    def copy(self, source: BinaryIO, target: BinaryIO) -> None:
        """Append the range to `target`. On Linux, large ones never leave the kernel."""
        at, end = self.offset, self.offset + self.length
        while at < end:
            if sys.platform == "linux" and self.length >= _CHUNK:
                target.flush()
                copied = os.sendfile(target.fileno(), source.fileno(), at, end - at)
            else:
                source.seek(at)
                copied = target.write(source.read(min(end - at, _CHUNK)))
            if not copied:
                raise InputError(f"{self.file} became shorter while it was being read")
            at += copied


def stored(tensor: pb.TensorProto) -> Stored | None:
    """Return where the tensor's bytes are, unless they are in the message."""
    raw = tensor.raw_data
    return Stored.parse(raw) if raw.startswith(MARK) else None


def is_external(tensor: pb.TensorProto) -> bool:
    return tensor.data_location == pb.TensorProto.EXTERNAL


def make_inline(tensor: pb.TensorProto) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def loaded(tensor: pb.TensorProto) -> pb.TensorProto:
    """Return the tensor with its bytes in memory."""
    where = stored(tensor)
    if where is None:
        return tensor
    return pb.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=where.read())


def packed_bytes(element_type: int, elements: int) -> int | None:
    """Return the bytes that `elements` of a type take, unless the type has no fixed width."""
    bits = BITS.get(element_type)
    return None if bits is None else (elements * bits + 7) // 8


def tensor_bytes(tensor: pb.TensorProto) -> int:
    size = packed_bytes(tensor.data_type, math.prod(tensor.dims))
    return sum(map(len, tensor.string_data)) if size is None else size


def weight_bytes(weight: Weight) -> int:
    if isinstance(weight, pb.TensorProto):
        return tensor_bytes(weight)
    return tensor_bytes(weight.values) + tensor_bytes(weight.indices)

"""The protobuf wire format, walked only as far as it takes to step over large weights.

`skeleton` turns a file into the bytes of the same model with handles in place of weights, for
protobuf to parse. `fragments` is its inverse.
"""

from __future__ import annotations

import bisect
import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from graphcut.ir.proto import pb
from graphcut.ir.stored import MARK, RAW_DATA, Stored

#: Weights of at least this many bytes stay on disk.
LARGE = 1024
#: protobuf's own limit on messages inside messages; each body takes three levels.
MAX_DEPTH = 100

#: protobuf's wire types.
_VARINT, _FIXED64, _BYTES, _GROUP, _GROUP_END, _FIXED32 = range(6)
#: The most bytes in a varint of 32 bits, as tags and lengths are, and in one of 64.
_VARINT32, _VARINT64 = 5, 10
_TENSOR = pb.TensorProto.DESCRIPTOR.full_name
#: Packed floats and doubles have the same bytes as raw_data, so they can stay on disk too.
_BULK = (RAW_DATA, pb.TensorProto.FLOAT_DATA_FIELD_NUMBER, pb.TensorProto.DOUBLE_DATA_FIELD_NUMBER)
_WIDTH = dict(zip(_BULK, (1, 4, 8), strict=True))

Fragment = bytes | memoryview | Stored


class WireError(Exception):
    """The bytes are no protobuf message."""


class TruncatedError(WireError):
    """A field runs past the end of the file."""


class TooDeepError(WireError):
    """Messages nest deeper than protobuf parses."""


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def _read_varint(data: bytes, at: int, most: int) -> tuple[int, int]:
    number = 0
    for place, byte in enumerate(data[at : at + most]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, at + place + 1
    raise TruncatedError if len(data) < at + most else WireError


def _fields(stream: BinaryIO, at: int, end: int, least: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield (number, start, payload start, end) of each field with at least `least` bytes."""
    groups = 0
    seek, read = stream.seek, stream.read
    while at < end:
        seek(at)
        head = read(_VARINT32 + _VARINT64)
        tag, used = (head[0], 1) if head and head[0] < 0x80 else _read_varint(head, 0, _VARINT32)
        kind, length = tag & 7, 0
        if kind == _BYTES:
            if len(head) > used and head[used] < 0x80:
                length, used = head[used], used + 1
            else:
                length, used = _read_varint(head, used, _VARINT32)
        elif kind == _VARINT:
            used = _read_varint(head, used, _VARINT64)[1]
        elif kind in (_FIXED64, _FIXED32):
            used += 8 if kind == _FIXED64 else 4
        elif kind in (_GROUP, _GROUP_END):
            groups += 1 if kind == _GROUP else -1
        if kind > _FIXED32 or tag < 8 or not 0 <= groups <= MAX_DEPTH:
            raise WireError
        start, at = at, at + used + length
        if at > end:
            raise TruncatedError
        if length >= least and kind == _BYTES and not groups:
            yield tag >> 3, start, start + used, at


def header(number: int, length: int) -> bytes:
    return varint(number << 3 | _BYTES) + varint(length)


def skeleton(stream: BinaryIO, size: int, file: str) -> bytes:
    """Return the model in `stream`, with a handle to `file` in place of each large weight."""

    def span(start: int, end: int) -> bytes:
        stream.seek(start)
        return stream.read(end - start)

    def tensor(start: int, end: int) -> list[bytes]:
        bulk = [field for field in _fields(stream, start, end, 0) if field[0] in _BULK]
        if len(bulk) == 1:
            number, first, payload, last = bulk[0]
            if last - payload >= LARGE and (last - payload) % _WIDTH[number] == 0:
                handle = Stored(file, payload, last - payload, number).handle()
                before, after = span(start, first), span(last, end)
                rest = before + after
                # Unpacked numbers beside the packed ones would lose their place in the list.
                if number == RAW_DATA or not _has_numbers(rest):
                    return [before, header(RAW_DATA, len(handle)), handle, after]
        return [span(start, end)]

    def message(descriptor: Any, start: int, end: int, depth: int) -> list[bytes]:
        if depth > MAX_DEPTH:
            raise TooDeepError
        if descriptor.full_name == _TENSOR:
            return tensor(start, end)
        out = []
        for number, first, payload, last in _fields(stream, start, end, LARGE):
            field = descriptor.fields_by_number.get(number)
            if field is not None and field.message_type is not None:
                inner = message(field.message_type, payload, last, depth + 1)
                out += [span(start, first), header(number, sum(map(len, inner))), *inner]
                start = last
        return [*out, span(start, end)]

    return b"".join(message(pb.ModelProto.DESCRIPTOR, 0, size, 0))


def _has_numbers(tensor: bytes) -> bool:
    rest = pb.TensorProto.FromString(tensor)
    return bool(rest.float_data or rest.double_data)


def too_deep(data: bytes) -> bool:
    """Say whether nesting is why protobuf refuses `data`."""
    stream = io.BytesIO(data)
    stack: list[tuple[Any, int, int, int]] = [(pb.ModelProto.DESCRIPTOR, 0, len(data), 0)]
    while stack:
        descriptor, start, end, depth = stack.pop()
        if depth > MAX_DEPTH:
            return True
        for number, _, payload, last in _fields(stream, start, end, 0):
            field = descriptor.fields_by_number.get(number)
            if field is not None and field.message_type is not None:
                stack.append((field.message_type, payload, last, depth + 1))
    return False


def fragments(data: bytes) -> list[Fragment]:
    """Return what to write, in turn, for a serialised model that may hold handles."""
    marks = [match.start() for match in re.finditer(re.escape(MARK), data)]
    stream, view = io.BytesIO(data), memoryview(data)

    def message(start: int, end: int) -> list[Fragment]:
        out: list[Fragment] = []
        following = bisect.bisect_left(marks, start)
        for number, first, payload, last in _fields(stream, start, end, len(MARK)):
            if marks[following] >= last:
                continue
            inner: list[Fragment]
            if marks[following] == payload:
                where = Stored.parse(data[payload:last])
                number, inner = where.field, [where]
            else:
                inner = message(payload, last)
            out += [view[start:first], header(number, total(inner)), *inner]
            start = last
            following = bisect.bisect_left(marks, last)
            if following == len(marks) or marks[following] >= end:
                break
        return [*out, view[start:end]]

    return message(0, len(data)) if marks else [data]


def total(parts: list[Fragment]) -> int:
    return sum(part.length if isinstance(part, Stored) else len(part) for part in parts)

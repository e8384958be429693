"""Weights that a data file also holds in a kernel's packed layout, as onnxruntime writes them.

Beside `location`, a tensor then has keys `prepacked_N`, whose value is
`KERNEL+HASH|offset;length;checksum|...`. A session maps those ranges if the hash is that of its own
packing, and otherwise packs a private copy.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from graphcut.ir import walk
from graphcut.ir.proto import pb
from graphcut.ir.stored import MARK, Stored, stored

_RANGE = re.compile(r"(?<=\|)(\d+);(\d+)(?=;)")
#: In memory only: the key under which a copy has the handle of the bytes that it was made from.
ORIGIN = "graphcut.origin"


def adopt(tensor: pb.TensorProto, packed: pb.TensorProto) -> None:
    """Point a weight at a copy of it that has packed forms beside it."""
    source = tensor.raw_data.hex()
    del tensor.external_data[:]
    tensor.external_data.extend(packed.external_data)
    tensor.external_data.add(key=ORIGIN, value=source)
    tensor.raw_data = packed.raw_data


def origin(tensor: pb.TensorProto) -> Stored | None:
    """Return where a weight's bytes first came from, as other weights may share those."""
    for entry in tensor.external_data:
        if entry.key == ORIGIN and walk.text(entry.value).startswith(MARK.hex()):
            return Stored.parse(bytes.fromhex(entry.value))
    return stored(tensor)


def _entries(tensor: pb.TensorProto) -> list[pb.StringStringEntryProto]:
    return [e for e in tensor.external_data if walk.text(e.key).startswith("prepacked_")]


def has_any(tensor: pb.TensorProto) -> bool:
    return bool(_entries(tensor))


def ranges(tensor: pb.TensorProto, file: str) -> list[Stored]:
    found = (
        match for entry in _entries(tensor) for match in _RANGE.finditer(walk.text(entry.value))
    )
    return [Stored(file, int(match[1]), int(match[2])) for match in found]


def forget(tensor: pb.TensorProto) -> None:
    keys = {entry.key for entry in _entries(tensor)}
    walk.drop(tensor.external_data, lambda entry: entry.key in keys)


def forget_if_damaged(tensor: pb.TensorProto, file: str) -> None:
    """The packed form only saves memory, so one that lies outside its file is left out."""
    if any(where.offset + where.length > os.path.getsize(file) for where in ranges(tensor, file)):
        forget(tensor)


def relocate(tensor: pb.TensorProto, file: str, place: Callable[[Stored], int]) -> None:
    """Give each range, which lies in `file`, the offset that `place` returns for it."""
    for entry in _entries(tensor):
        entry.value = _RANGE.sub(
            lambda match: f"{place(Stored(file, int(match[1]), int(match[2])))};{match[2]}",
            walk.text(entry.value),
        )

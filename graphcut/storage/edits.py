"""Noticing that a part of a split was changed, which leaves the parent stale."""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from graphcut.ir import walk
from graphcut.ir.contents import Contents
from graphcut.ir.inline import PARTS_DOMAIN
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.stored import stored
from graphcut.storage.manifest import Manifest, PartEntry

_BLOCK = 1 << 20
#: A data file that all parts share is read once, if it has this many bytes.
_WORTH_REMEMBERING = 1 << 24


def checksum(files: Iterable[Path | str]) -> str:
    """Return the CRC-32 of files, one after another. It is to catch edits, not forgeries."""
    total = 0
    for file in files:
        status = os.stat(file)
        state = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        crc32 = _remembered_crc32 if status.st_size >= _WORTH_REMEMBERING else _crc32
        total = crc32(os.fspath(file), state, total)
    return f"{total:08x}"


def _crc32(file: str, _state: object, total: int) -> int:
    with open(file, "rb") as stream:
        while block := stream.read(_BLOCK):
            total = zlib.crc32(block, total)
    return total


_remembered_crc32 = lru_cache(_crc32)


def is_as_written(path: Path, model: Model, crc32: str | None) -> bool:
    places = (stored(tensor) for tensor, _ in walk.all_tensors(model.proto))
    data = sorted({where.file for where in places if where} - {str(path.resolve())})
    return crc32 is not None and crc32 == checksum([*data, path])


def edited_parts(
    folder: Path, manifest: Manifest, parts: Sequence[Model], parent: Model | None
) -> list[str]:
    """Return the parts that are not as `split` wrote them.

    A checksum clears a part. Otherwise the parent, which holds a copy of it, decides: a part that
    was only saved again has not changed.
    """
    return [
        entry.name
        for entry, part in zip(manifest.parts, parts, strict=True)
        if not is_as_written(folder / entry.file, part, entry.crc32)
        and (_differs(entry, part, parent) if parent else entry.crc32)
    ]


def _differs(entry: PartEntry, part: Model, parent: Model) -> bool:
    calls = (n for n in parent.graph.node if n.domain == PARTS_DOMAIN and n.name == entry.name)
    function = next(
        filter(None, map(walk.functions(parent.proto).get, map(walk.callee, calls))), None
    )
    if function is None:
        return True
    contents, theirs = Contents(), walk.weights(parent.graph)
    versions = {opset.domain: opset.version for opset in function.opset_import}
    return (
        _computation(part, part.graph.node, contents)
        != _computation(parent, function.node, contents)
        or any(versions.get(o.domain, o.version) != o.version for o in part.proto.opset_import)
        or any(
            name not in theirs or contents.of_weight(weight) != contents.of_weight(theirs[name])
            for name, weight in walk.weights(part.graph).items()
        )
    )


def _computation(model: Model, nodes: Iterable[pb.NodeProto], contents: Contents) -> Counter[bytes]:
    """Return the nodes, and those of the functions that they call."""
    known = walk.functions(model.proto)
    own = [walk.copied(node) for node in nodes]
    own += [walk.copied(node) for key in walk.called(own, known) for node in known[key].node]
    for node in walk.nested(own) if known else ():
        if walk.callee(node) in known:  # the parent renames overloads
            node.ClearField("op_type")
            node.ClearField("overload")
    return Counter(map(contents.of_node, own))

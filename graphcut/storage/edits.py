"""Noticing that a part of a split was changed, which leaves the parent stale."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from graphcut.ir import walk
from graphcut.ir.contents import Contents
from graphcut.ir.inline import PARTS_DOMAIN
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.stored import stored
from graphcut.storage.manifest import Manifest, PartEntry

_BLOCK = 1 << 20


def checksum(files: Iterable[Path | str]) -> str:
    """Return the CRC-32 of files, one after another. It is to catch edits, not forgeries."""
    total = 0
    for file in files:
        with open(file, "rb") as stream:
            while block := stream.read(_BLOCK):
                total = zlib.crc32(block, total)
    return f"{total:08x}"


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
        if not (entry.crc32 and entry.crc32 == checksum(files_of(folder / entry.file, part)))
        and (_differs(entry, part, parent) if parent else entry.crc32)
    ]


def files_of(path: Path, part: Model) -> list[Path | str]:
    places = (stored(tensor) for tensor, _ in walk.all_tensors(part.proto))
    return [*sorted({where.file for where in places if where} - {str(path.resolve())}), path]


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

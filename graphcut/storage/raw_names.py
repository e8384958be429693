"""Names that are not UTF-8, which protobuf hands over as bytes.

All other code sees text. A node's name is escaped on reading and restored on writing. Values,
ops, functions and opsets with such names are refused, as other things refer to them.
"""

from __future__ import annotations

from contextlib import suppress

from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.proto import pb
from graphcut.storage import wire

#: A node's metadata holds the bytes of its name under this key, in memory only.
_KEY = "graphcut.raw_name"


def escape_names(proto: pb.ModelProto) -> None:
    owners: list[pb.ModelProto | pb.FunctionProto] = [proto, *proto.functions]
    if not all(walk.is_text(opset.domain) for owner in owners for opset in owner.opset_import):
        raise InputError("an opset has a name that is not UTF-8")
    if not all(walk.is_text(function.name) for function in proto.functions):
        raise InputError("a function has a name that is not UTF-8")
    for node in walk.all_nodes(proto):
        name: str | bytes = node.name
        if isinstance(name, bytes):
            node.metadata_props.add(key=_KEY, value=name.hex())
            node.name = walk.text(name)
        if not (walk.is_text(node.op_type) and walk.is_text(node.domain)):
            raise InputError(f"the op of '{node.name}' has a name that is not UTF-8")


def serialised(proto: pb.ModelProto) -> bytes:
    """Return a copy that is about to be written, with its nodes' names as they were."""
    if _KEY.encode() not in (data := proto.SerializeToString()):
        return data
    for node in walk.all_nodes(proto):
        if kept := walk.metadata(node).get(_KEY):
            walk.drop(node.metadata_props, lambda entry: entry.key == _KEY)
            with suppress(ValueError):
                name = bytes.fromhex(kept)
                if walk.text(name) == node.name:  # the setter takes only UTF-8
                    node.MergeFromString(wire.header(node.NAME_FIELD_NUMBER, len(name)) + name)
    return proto.SerializeToString()

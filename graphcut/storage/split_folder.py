"""A split folder as it is now, with whatever other tools have done to its parts."""

from __future__ import annotations

import base64
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.stored import stored
from graphcut.storage.edits import edited_parts
from graphcut.storage.manifest import MANIFEST, Manifest, PartEntry, read_runnable_manifest
from graphcut.storage.read import read_model


@dataclass(frozen=True)
class SplitFolder:
    manifest: Manifest
    parts: list[Model]
    parent: Model | None
    #: The original without its nodes and weights; None in a folder from before that was recorded.
    signature: Model | None
    edited: list[str]


def read_split(folder: Path, warn: Callable[[str], None]) -> SplitFolder:
    if folder.is_file():
        raise InputError(f"{folder} is a file; give the folder that `split` wrote")
    manifest = read_runnable_manifest(folder)
    parts = [read_model(folder / entry.file, lost_edge=warn) for entry in manifest.parts]
    has_parent = manifest.parent and (folder / manifest.parent).exists()
    parent = read_model(folder / (manifest.parent or "")) if has_parent else None
    signature = None
    if manifest.signature is not None:
        try:
            signature = Model(pb.ModelProto.FromString(base64.b64decode(manifest.signature)))
        except (ValueError, DecodeError):
            raise InputError(f"{folder / MANIFEST}: 'signature' is damaged") from None
    edited = edited_parts(folder, manifest, parts, parent)
    return SplitFolder(manifest, parts, parent, signature, edited)


def entry_of(name: str, file: str, model: Model) -> PartEntry:
    inputs, required = [value.name for value in model.feedable], {v.name for v in model.inputs}
    optional = [name for name in inputs if name not in required]
    return PartEntry(name, file, inputs, model.output_names, [], optional)


def signature_of(whole: Model, crossing: Collection[str], unread: Collection[str]) -> str:
    """Return, as text, what of a model is in none of its parts."""
    proto = walk.copied(whole.proto)
    graph = proto.graph
    for field in ("node", "sparse_initializer", "quantization_annotation"):
        graph.ClearField(field)
    proto.ClearField("functions")
    proto.ClearField("training_info")
    walk.drop(graph.initializer, lambda tensor: tensor.name not in unread or bool(stored(tensor)))
    walk.drop(graph.value_info, lambda value: value.name not in crossing)
    return base64.b64encode(proto.SerializeToString()).decode()

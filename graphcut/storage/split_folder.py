"""A split folder as it is now, with whatever other tools have done to its parts.

What an old or a hand-written manifest does not record is worked out here, once.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.message import DecodeError

from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.inline import PARTS_DOMAIN
from graphcut.ir.model import Model, store_control_edges
from graphcut.ir.proto import pb
from graphcut.ir.stored import stored
from graphcut.storage.edits import edited_parts, is_as_written
from graphcut.storage.manifest import MANIFEST, Manifest, PartEntry, read_runnable_manifest
from graphcut.storage.read import read_model

_UNRECORDED = "is left out: no part reads it, and the folder has no parent to give its"


@dataclass(frozen=True)
class SplitFolder:
    manifest: Manifest
    parts: list[Model]
    #: The original without its nodes, and with no weights but the defaults of unread inputs.
    signature: Model
    has_parent: bool = False
    #: The parts that changed after the split, and those of which nothing can tell.
    edited: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)
    #: What the original had and the signature lacks, as warnings.
    losses: list[str] = field(default_factory=list)


def read_split(folder: Path, warn: Callable[[str], None]) -> SplitFolder:
    manifest = read_runnable_manifest(folder)
    parts = [read_model(folder / entry.file, lost_edge=warn) for entry in manifest.parts]
    has_parent = manifest.parent and (folder / manifest.parent).exists()
    parent = read_model(folder / (manifest.parent or "")) if has_parent else None
    edited = edited_parts(folder, manifest, parts, parent)
    unverified = [entry.name for entry in manifest.parts if not parent and not entry.crc32]
    losses: list[str] = []
    if manifest.signature is not None:
        try:
            signature = decoded(manifest.signature)
        except (ValueError, DecodeError):
            raise InputError(f"{folder / MANIFEST}: 'signature' is damaged") from None
    elif parent:
        signature = _emptied(parent)
    else:
        pairs = zip(manifest.parts, parts, strict=True)
        signature = _emptied(next((p for e, p in pairs if e.name not in edited), parts[0]))
        losses += _take_ends_from_parts(signature.graph, manifest, parts)
    losses += _complete(signature, manifest, parent)
    return SplitFolder(manifest, parts, Model(signature), bool(parent), edited, unverified, losses)


def decoded(signature: str) -> pb.ModelProto:
    return pb.ModelProto.FromString(base64.b64decode(signature))


def _emptied(model: Model) -> pb.ModelProto:
    """Return a parent's or a part's metadata, inputs and outputs."""
    proto = _without_nodes(model)
    proto.graph.ClearField("initializer")
    proto.graph.ClearField("value_info")
    walk.drop(proto.opset_import, lambda opset: opset.domain == PARTS_DOMAIN)
    store_control_edges(proto, [])  # a parent's are between parts
    return proto


def _without_nodes(model: Model) -> pb.ModelProto:
    proto = walk.copied(model.proto)
    for name in ("node", "sparse_initializer", "quantization_annotation"):
        proto.graph.ClearField(name)
    proto.ClearField("functions")
    proto.ClearField("training_info")
    return proto


def _take_ends_from_parts(
    graph: pb.GraphProto, manifest: Manifest, parts: Sequence[Model]
) -> list[str]:
    inputs = {value.name: value for part in reversed(parts) for value in part.graph.input}
    outputs = inputs | {value.name: value for part in parts for value in part.graph.output}
    if unknown := [name for name in manifest.outputs if name not in outputs]:
        raise InputError(f"the folder has no parent, and no part says what '{unknown[0]}' is")
    made = {name for entry in manifest.parts for name in entry.outputs if name not in entry.inputs}
    names = dict.fromkeys([*manifest.inputs, *inputs])
    graph.ClearField("input")
    graph.input.extend(inputs[name] for name in names if name in inputs and name not in made)
    graph.ClearField("output")
    graph.output.extend(outputs[name] for name in manifest.outputs)
    unread = [name for name in manifest.inputs if name not in inputs]
    return [f"the input {some(map(repr, unread))} {_UNRECORDED} type"] if unread else []


def _complete(signature: pb.ModelProto, manifest: Manifest, parent: Model | None) -> list[str]:
    """Add what is too large for a manifest, and so only in the parent."""
    graph = signature.graph
    unread = set(manifest.unread_inputs).difference(walk.weight_names(graph))
    if parent:
        signature.training_info.extend(parent.proto.training_info)
        graph.initializer.extend(t for t in parent.graph.initializer if t.name in unread)
    lost = sorted(unread.difference(walk.weight_names(graph)))
    walk.drop(graph.input, lambda value: value.name in lost)
    return [f"the optional input {some(map(repr, lost))} {_UNRECORDED} default"] if lost else []


def changed_files(folder: Path, manifest: Manifest) -> list[str]:
    """Return the models of a split that cannot be shown to be as they were written."""
    sums = {part.file: part.crc32 for part in manifest.parts}
    if not all(sums.values()):  # without checksums, only the parent can tell
        with suppress(InputError):
            if (split := read_split(folder, lambda _: None)).has_parent:
                return [part.file for part in manifest.parts if part.name in split.edited]
    elif manifest.parent and manifest.parent_crc32:
        sums[manifest.parent] = manifest.parent_crc32

    def is_intact(file: Path, crc32: str | None) -> bool:
        with suppress(InputError):
            return not file.exists() or is_as_written(file, read_model(file), crc32)
        return False

    return [name for name, crc32 in sums.items() if not is_intact(folder / name, crc32)]


def entry_of(name: str, file: str, model: Model) -> PartEntry:
    inputs, required = [value.name for value in model.feedable], {v.name for v in model.inputs}
    optional = [name for name in inputs if name not in required]
    return PartEntry(name, file, inputs, model.output_names, [], optional)


def signature_of(whole: Model, crossing: Collection[str], unread: Collection[str]) -> str:
    """Return, as text, what of a model is in none of its parts."""
    proto = _without_nodes(whole)
    graph = proto.graph
    walk.drop(graph.initializer, lambda tensor: tensor.name not in unread or bool(stored(tensor)))
    walk.drop(graph.value_info, lambda value: value.name not in crossing)
    return base64.b64encode(proto.SerializeToString()).decode()

"""Opening a model, and saying what is wrong with one that does not open."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from google.protobuf.message import DecodeError

from graphcut import progress
from graphcut.errors import GraphError, InputError, some
from graphcut.ir import mapped, walk
from graphcut.ir.model import Model, store_control_edges
from graphcut.ir.pins import take_pins
from graphcut.ir.proto import pb
from graphcut.ir.stored import Stored, is_external, packed_bytes
from graphcut.plan.dag import CycleError, stable_order
from graphcut.storage import prepacked, raw_names, textual, wire
from graphcut.storage.manifest import MANIFEST

#: The most that one protobuf holds.
MAX_FILE = 2**31 - 1
#: Real models nest a few calls deep, and onnxruntime inlines them by recursion.
MAX_CALL_DEPTH = 32
#: The first bytes of a file, which are enough to recognise another format.
_HEAD = 64
#: The tag of ir_version, which writers put first. No text starts with it.
_BINARY_START = b"\x08"
_LFS = b"version https://git-lfs"


def read_model(
    path: str | os.PathLike[str],
    lost_edge: Callable[[str], None] | None = None,
    mend: Callable[[pb.ModelProto], bool] | None = None,
) -> Model:
    """Open and check a model. Its large weights stay on disk.

    With `lost_edge`, a control edge whose node is gone is reported there, and is no error.
    `mend` may change the protobuf before it is checked, and returns whether it did.
    """
    path = Path(path)
    progress.step(f"reading {path.name}")
    try:
        proto, data = read_proto(path)
        raw_names.escape_names(proto)
        loadable = None if _is_text(path) else path  # onnxruntime reads only binary files
        if b"location" in data or b"\x70\x01" in data:  # a key, or data_location = EXTERNAL
            _find_external_data(proto, path)
        if mend and mend(proto):
            loadable = None
        if lost_edge:
            _drop_lost_edges(proto, path, lost_edge)
        pins = take_pins(proto) if b"graphcut.pin." in data else []
        if mapped.PREFIX.encode() in data:
            mapped.take_views(proto)
        model = Model(proto, pins, loadable)
        del data
        _check_calls(proto)
        for graph in model.graphs():
            _ = graph.order
        if lost := [name for name in model.pins if name not in model.index.ids]:
            raise InputError(f"the value '{lost[0]}' is read by a pin, but nothing defines it")
    except InputError as error:
        hint = ""
        if isinstance(error, GraphError) and "defined twice" in str(error) and not mend:
            hint = f"\nif both are the same, this mends it: graphcut edit {shlex.quote(str(path))} --fix"
        raise type(error)(f"{path}: {error}{hint}") from None
    return model


def read_optimised(path: Path, to_run: bool = False) -> pb.ModelProto:
    """Return a model that onnxruntime wrote. It may list a body's weight twice, or beside the
    Constant node that it was made from."""
    proto, _ = read_proto(path)
    for node in walk.all_nodes(proto):
        for body in walk.bodies(node.attribute):
            last = {tensor.name: at for at, tensor in enumerate(body.initializer)}
            for at in sorted(set(range(len(body.initializer))) - set(last.values()), reverse=True):
                del body.initializer[at]
            walk.drop(body.node, lambda n: n.op_type == "Constant" and n.output[0] in last)  # noqa: B023
    if to_run:
        _find_external_data(proto, path)
    return proto


def _drop_lost_edges(proto: pb.ModelProto, path: Path, warn: Callable[[str], None]) -> None:
    edges, names = Model(proto).control_edges, {node.name for node in proto.graph.node}
    if lost := [f"{a} -> {b}" for a, b in edges if not names.issuperset((a, b))]:
        warn(f"the control edge {some(lost)} is left out, as {path.name} no longer has its node")
        store_control_edges(proto, filter(names.issuperset, edges))


def _is_text(path: Path) -> bool:
    """Go by the suffix, as onnx does, unless the file is plainly a binary model."""
    if not textual.text_format(path):
        return False
    with open(path, "rb") as stream:
        return stream.read(1) != _BINARY_START


def _text_as_binary(path: Path, size: int) -> bytes:
    """Return a text model in the wire format, so that the same checks and limits apply."""
    if size > textual.MAX_TEXT_MODEL:
        raise InputError(f"{textual.TOO_LARGE}\nsave it as .onnx, or with external data")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("the text is not UTF-8\nsave it as UTF-8") from None
    return textual.parse(text, textual.FORMATS[path.suffix.lower()]).SerializeToString()


def read_proto(path: Path) -> tuple[pb.ModelProto, bytes]:
    """Return a file's model, and its bytes, with handles in place of large weights."""
    try:
        if (path / MANIFEST).is_file():
            raise InputError(
                "this is a split folder, not a model\n"
                f"merge it first: graphcut merge {shlex.quote(str(path))}"
            )
        if path.exists() and not path.is_file():
            raise InputError(
                f"this is {'a folder' if path.is_dir() else 'no plain file'}, not a model"
            )
        with open(path, "rb") as stream:
            head, size = stream.read(_HEAD), os.fstat(stream.fileno()).st_size
            if kind := _other_format(head):
                raise InputError(kind)
            if size > MAX_FILE:
                raise InputError(
                    "an ONNX file holds at most 2 GiB; larger models need external data"
                )
            if _is_text(path):
                data = _text_as_binary(path, size)
            else:
                data = wire.skeleton(stream, size, os.path.realpath(path))
        try:
            proto = pb.ModelProto.FromString(data)
        except DecodeError:
            raise wire.TooDeepError if wire.too_deep(data) else wire.WireError from None
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None
    except wire.TooDeepError:
        raise InputError("its bodies are nested too deep: the limit is 31 levels") from None
    except (wire.WireError, DecodeError) as error:
        if not head.startswith(_BINARY_START):
            hint = "\na model in text needs the suffix .onnxtxt, .textproto or .json"
            raise InputError("this is not an ONNX model" + hint * (b"ir_version" in head)) from None
        cut = isinstance(error, wire.TruncatedError)
        raise InputError(
            f"the file is {'truncated or ' if cut else ''}damaged ({size:,} bytes)\n"
            "download or export it again"
        ) from None
    if not proto.HasField("graph"):
        raise InputError("the file holds no graph: it is truncated, or not an ONNX model")
    if not proto.opset_import and proto.ir_version >= 3:
        raise InputError("the file names no opset: it is truncated or damaged")
    return proto, data


def _other_format(head: bytes) -> str | None:
    """Name the kinds of file that get mistaken for a model."""
    if not head:
        return "the file is empty"
    if head.startswith(_LFS):
        return "this is a Git LFS pointer, not the model\nfetch the model with `git lfs pull`"
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return (
            "this is a zip or pickle file, such as a PyTorch checkpoint, not an ONNX model\n"
            "export it with torch.onnx.export"
        )
    if head[4:10] == b'\0\0\0\0{"':
        return "this is a safetensors file: weights without a graph\nexport the model to ONNX"
    if head[4:8] == b"ORTM":
        return "this is onnxruntime's .ort format\nuse the .onnx file that it was made from"
    if head.startswith(b"GGUF"):
        return "this is a GGUF file, not an ONNX model"
    return None


def _check_calls(proto: pb.ModelProto) -> None:
    """Refuse functions that call themselves, or that nest past the limit."""
    known = walk.functions(proto)
    number = {key: position for position, key in enumerate(known)}
    calls = [
        [number[key] for key in map(walk.callee, walk.function_nodes(function)) if key in known]
        for function in known.values()
    ]
    try:
        order = stable_order(calls)
    except CycleError as cycle:
        names = " -> ".join(list(known)[member][1] for member in cycle.nodes[::-1])
        raise InputError(f"its functions call each other in a cycle: {names}") from None
    depth = [0] * len(calls)
    for function in order:
        depth[function] = 1 + max((depth[other] for other in calls[function]), default=0)
    if max(depth, default=0) > MAX_CALL_DEPTH:
        raise InputError(f"its functions are nested too deep: the limit is {MAX_CALL_DEPTH} levels")


def data_entries(tensor: pb.TensorProto) -> dict[str, str]:
    return {walk.text(entry.key): walk.text(entry.value) for entry in tensor.external_data}


def data_location(tensor: pb.TensorProto) -> str:
    """Return the name of a tensor's data file. A location's bytes are the name in any locale."""
    values = [entry.value for entry in tensor.external_data if entry.key == "location"]
    name: str | bytes = values[-1] if values else ""  # protobuf gives bytes if it is not UTF-8
    return os.fsdecode(name.encode() if isinstance(name, str) else name)


def _find_external_data(proto: pb.ModelProto, path: Path) -> None:
    """Give each external tensor a handle, once its file is known to hold it."""
    files: dict[str, tuple[str, int]] = {}
    for tensor, _ in walk.all_tensors(proto):
        if not is_external(tensor):
            continue
        entries = data_entries(tensor)
        location = data_location(tensor)
        if location not in files:
            files[location] = data_file(path, location)
        file, size = files[location]
        needed = packed_bytes(tensor.data_type, math.prod(tensor.dims))
        try:
            offset = int(entries.get("offset") or 0)
            length = int(entries.get("length") or 0) or needed or 0
        except ValueError:
            offset = length = -1
        if offset < 0 or length < max(needed or 0, 0):
            raise InputError(f"the weight '{tensor.name}' has a bad offset or length in {location}")
        if offset + length > size:
            raise InputError(
                f"the data file {location} is too short: it has {size:,} bytes, and the weight "
                f"'{tensor.name}' ends at {offset + length:,}\ndownload or export it again"
            )
        tensor.raw_data = Stored(file, offset, length).handle()
        prepacked.forget_if_damaged(tensor, file)


def data_file(model: Path, location: str) -> tuple[str, int]:
    """Return the real path and size of a data file that lies in the model's folder."""
    if not location or "\0" in location:
        raise InputError("an external weight names no data file")
    spelt = PureWindowsPath(location)  # knows both separators, roots and drives
    real = Path(os.path.realpath(model.parent / location))
    home, target = model.parent.resolve(), model.resolve().parent
    # In the Hugging Face cache, model and data are both links into one folder of blobs.
    cached = model.is_symlink() and real.parent == target and (home / location).is_symlink()
    if spelt.anchor or ".." in spelt.parts or not (real.is_relative_to(home) or cached):
        raise InputError(f"the data location '{location}' leaves the model's folder")
    try:
        if real.is_file():
            with open(real, "rb") as stream:
                if stream.read(len(_LFS)) == _LFS:
                    raise InputError(f"the data file {location} is a Git LFS pointer")
            return str(real), real.stat().st_size
    except OSError as error:
        raise InputError(f"cannot read the data file {location}: {error.strerror}") from None
    raise InputError(f"the data file {location} is missing\nit belongs in {model.parent}/")

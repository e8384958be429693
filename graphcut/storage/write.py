"""Writing a model, with its weights copied from file to file."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Literal

from graphcut import progress
from graphcut.errors import InputError
from graphcut.ir import mapped, walk
from graphcut.ir.contents import Contents
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.stored import Stored, is_external, make_inline, stored
from graphcut.storage import prepacked, raw_names, textual, wire
from graphcut.storage.read import MAX_FILE, data_entries

Storage = Literal["keep", "external", "inline"]

#: A model that would be larger than this gets a data file, unless the user asks for inline.
MAX_INLINE = 2**31 - 2**24
#: The last bytes of each data file that graphcut writes. Only such a file is ever deleted.
DATA_MARK = b"graphcut data 1\n"
#: Weights start on a cache line, and large ones on a page, so that they can be memory-mapped.
_SMALL_ALIGN, _PAGE = 64, 4096


def write_model(
    model: Model,
    path: Path,
    storage: Storage = "keep",
    data: str = "",
    data_exists: bool = False,
    warn: Callable[[str], None] = lambda _: None,
) -> list[Path]:
    """Write `path` and, if needed, a data file called `data` beside it; return both.

    The suffix of `path` picks the format. `warn` is told what a text format leaves out.
    """
    data_path = path.with_name(data or f"{data_stem(path)}.data")
    if storage == "inline":  # such weights are private in any case, and may as well be packed
        model = model.with_storage(hold_inline)
    proto = model.as_written()
    blocks = _lay_out([proto], storage, data_path.name)
    fragments = wire.fragments(raw_names.serialised(proto))
    size = wire.total(fragments)
    if textual.text_format(path):
        fragments = [_as_text(fragments, path, warn)]
    elif storage == "keep" and size > MAX_INLINE:
        return write_model(model, path, "external", data, data_exists)
    if size > MAX_FILE:
        hint = "\nleave out --inline" if storage == "inline" else ""
        raise InputError(f"{path.name} would have {size:,} bytes, and a file holds 2 GiB{hint}")
    if blocks and not data_exists:
        _write(data_path, blocks)
    _write(path, fragments)
    return [data_path, path] if blocks else [path]


def hold_inline(tensor: pb.TensorProto) -> None:
    mapped.unmark(tensor)
    make_inline(tensor)


def file_bytes(model: Model) -> int:
    """Return the size of the files that hold a model, with its weights stored as they are."""
    proto = model.as_written()
    blocks = _lay_out([proto], "keep", "model.onnx.data")
    return wire.total(blocks) + wire.total(wire.fragments(proto.SerializeToString()))


def write_together(models: Mapping[Path, Model], data: Path) -> list[list[Path]]:
    """Write models that share one data file, with equal weights once; return the files of each."""
    protos, contents = [model.as_written() for model in models.values()], Contents()
    for tensor, _ in (pair for proto in protos for pair in walk.all_tensors(proto)):
        if stored(tensor) and data_entries(tensor).keys() <= {"location", "offset", "length"}:
            tensor.raw_data = contents.first[contents.number(walk.copied(tensor))].raw_data
    if blocks := _lay_out(protos, "external", data.name):
        _write(data, blocks)
    written = []
    for path, proto in zip(models, protos, strict=True):
        _write(path, wire.fragments(raw_names.serialised(proto)))
        has_data = any(is_external(tensor) for tensor, _ in walk.all_tensors(proto))
        written.append([data, path] if has_data else [path])
    return written


def data_stem(model: Path) -> str:
    """Return how the names of a model's data files start. onnx needs them to be UTF-8."""
    return os.fsdecode(os.fsencode(model.name).decode(errors="replace").encode())


def _as_text(fragments: list[wire.Fragment], path: Path, warn: Callable[[str], None]) -> bytes:
    textual.check_size(wire.total(fragments), path)
    data = b"".join(part.read() if isinstance(part, Stored) else part for part in fragments)
    return textual.serialise(pb.ModelProto.FromString(data), path, warn)


def write_view(proto: pb.ModelProto, path: Path) -> str:
    """Write a model whose external weights stay where they are; return their folder, if any."""
    external = [
        (tensor, where)
        for tensor, _ in walk.all_tensors(proto)
        if is_external(tensor) and (where := stored(tensor))
    ]
    folders = {os.path.dirname(where.file) for _, where in external}
    folder = os.path.commonpath(folders) if folders else ""
    for tensor, where in external:
        if where.length < wire.LARGE:  # onnxruntime wants shapes and axes inline
            make_inline(tensor)
        else:
            _point(tensor, os.path.relpath(where.file, folder), where.offset, where.length)
    with progress.muted():
        _write(path, wire.fragments(proto.SerializeToString()))
    return folder


def _lay_out(
    protos: Sequence[pb.ModelProto], storage: Storage, location: str
) -> list[wire.Fragment]:
    """Point the external tensors at a new data file; return that file's content."""
    blocks: list[wire.Fragment] = []
    end = 0
    offsets: dict[Stored | bytes, int] = {}

    tensors = [pair for proto in protos for pair in walk.all_tensors(proto)]
    wholes = _containing(where for tensor, _ in tensors if (where := prepacked.origin(tensor)))

    def place(content: Stored | bytes) -> int:
        nonlocal end
        if isinstance(content, Stored) and (whole := wholes.get(content, content)) != content:
            return place(whole) + content.offset - whole.offset
        if content not in offsets:
            length = wire.total([content])
            offsets[content] = end + -end % (_PAGE if length >= _PAGE else _SMALL_ALIGN)
            blocks.extend([bytes(offsets[content] - end), content])
            end = offsets[content] + length
        return offsets[content]

    for tensor, movable in tensors:
        if storage == "inline" and is_external(tensor):
            make_inline(tensor)
        elif is_external(tensor) or (storage == "external" and movable):
            content = stored(tensor) or tensor.raw_data or _packed_floats(tensor)
            length = wire.total([content])
            if not is_external(tensor) and length < wire.LARGE:
                continue
            offset = place(prepacked.origin(tensor) or content)
            if isinstance(content, Stored):
                prepacked.relocate(tensor, content.file, place)
            _point(tensor, location, offset, length)
    return [*blocks, DATA_MARK] if offsets else []


def _containing(ranges: Iterable[Stored]) -> dict[Stored, Stored]:
    """Return the outermost range that holds each: pieces of a weight are stored with it, once."""
    found: dict[Stored, Stored] = {}
    whole = Stored("", 0, 0)
    for part in sorted(ranges, key=lambda where: (where.file, where.offset, -where.length)):
        if part.file != whole.file or part.offset + part.length > whole.offset + whole.length:
            whole = part
        found[part] = whole
    return found


def _packed_floats(tensor: pb.TensorProto) -> bytes:
    """Return float_data or double_data as raw bytes. Only a text model has large ones in memory."""
    code, numbers = ("f", tensor.float_data) if tensor.float_data else ("d", tensor.double_data)
    return struct.pack(f"<{len(numbers)}{code}", *numbers)


def _point(tensor: pb.TensorProto, location: str, offset: int, length: int) -> None:
    entries = data_entries(tensor) | {"location": "", "offset": offset, "length": length}
    entries.pop("checksum", None)  # it covers the whole old file
    entries.pop("basepath", None)
    entries.pop(prepacked.ORIGIN, None)
    for field in ("raw_data", "float_data", "double_data", "external_data"):
        tensor.ClearField(field)
    tensor.data_location = pb.TensorProto.EXTERNAL
    for key, value in entries.items():
        entry = tensor.external_data.add(key=key, value=str(value))
        if key == "location":  # a file name is bytes, and the setter takes only UTF-8
            name = os.fsencode(location)
            entry.MergeFromString(wire.header(entry.VALUE_FIELD_NUMBER, len(name)) + name)


def _write(path: Path, fragments: list[wire.Fragment]) -> None:
    size, done = wire.total(fragments), 0
    with open(path, "wb") as target, ExitStack() as opened:
        name = ""
        source: BinaryIO
        for fragment in fragments:
            if not isinstance(fragment, Stored):
                target.write(fragment)
                continue
            if fragment.file != name:  # one at a time: a model may have thousands of data files
                opened.close()
                name, source = fragment.file, opened.enter_context(open(fragment.file, "rb", 0))
            fragment.copy(source, target)
            done += fragment.length
            progress.step(f"writing {path.name}", done, size)

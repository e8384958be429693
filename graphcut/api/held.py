"""The model of a result: in memory, or in a file that is read at first use."""

from __future__ import annotations

import os
import shutil
import weakref
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from graphcut.errors import InputError
from graphcut.ir.proto import pb
from graphcut.storage.guard import data_files, writing
from graphcut.storage.temporary import temporary_folder


class HeldModel:
    def __init__(self, source: pb.ModelProto | Path) -> None:
        self.path = source.absolute() if isinstance(source, Path) else None
        self._proto = None if isinstance(source, Path) else source
        #: The checksum of the model as it was read, and the state of its file then.
        self._as_read: tuple[int, object] | None = None
        _LIVE.add(self)

    @property
    def proto(self) -> pb.ModelProto:
        if self._proto is None:
            import onnx

            assert self.path
            self._proto = onnx.load(self.path)
            self._as_read = _checksum(self._proto), _state(self.path)
        return self._proto

    def current(self) -> pb.ModelProto | Path:
        """Return the model as it is now: its file, unless it was edited in memory."""
        if self.path is None:
            return self.proto
        if self._as_read is None or self._as_read[0] == _checksum(self.proto):
            return self.path
        if self._as_read[1] != _state(self.path):
            raise InputError(
                f"{self.path} was changed on disk, and its .model in memory\n"
                "pass the one that you mean"
            )
        return self.proto

    def move_aside(self) -> None:
        """Take a copy of the files, as another result is about to replace them."""
        assert self.path
        if self._proto is not None or not self.path.exists():
            self.path = self.path if self._proto is None else None
            return
        weakref.finalize(self, (stack := ExitStack()).close)
        folder = stack.enter_context(temporary_folder())
        with writing(folder):
            for file in (self.path, *data_files(self.path)):
                shutil.copyfile(file, folder / file.name)
        self.path = folder / self.path.name


_LIVE = weakref.WeakSet[HeldModel]()


def release(files: Iterable[Path]) -> None:
    """Let earlier results keep their models, though `files` are about to be replaced."""
    real = set(map(os.path.realpath, files))
    for held in list(_LIVE):
        if held.path and os.path.realpath(held.path) in real:
            held.move_aside()


def built(held: HeldModel | None) -> HeldModel:
    if held is None:
        raise InputError("this result has no model: nothing was built")
    return held


def model_of(held: HeldModel | None) -> pb.ModelProto:
    return built(held).proto


def in_memory(file: Path) -> HeldModel:
    """Hold a model whose file will not last. Weights in a data file stay on disk, in a copy."""
    held = HeldModel(file)
    if not data_files(file):
        return HeldModel(held.proto)
    held.move_aside()
    return held


def _checksum(proto: pb.ModelProto) -> int:
    """Node by node and weight by weight, as the whole may be too large to serialise."""
    total, graph = 0, proto.graph
    for message in (proto, graph):
        for field, value in message.ListFields():
            if field.name != "graph":
                listed = field.message_type and not hasattr(value, "DESCRIPTOR")
                for item in value if listed else [value]:
                    data = item.SerializeToString() if field.message_type else repr(item).encode()
                    total = zlib.crc32(data, total)
    return total


def _state(path: Path) -> object:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None

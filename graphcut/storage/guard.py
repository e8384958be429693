"""What a command may replace or delete. Every file that graphcut writes is cleared here first.

It replaces only a file that the user named as an output, that is of the kind being written, and
that the command does not read. It deletes only what it can prove unused.
"""

from __future__ import annotations

import os
import shlex
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.stored import is_external
from graphcut.storage.manifest import MANIFEST, read_manifest
from graphcut.storage.read import data_location, read_proto
from graphcut.storage.split_folder import changed_files
from graphcut.storage.textual import MAX_TEXT_MODEL

Kind = Literal["model", "page", "JUnit report", ".npz"]
#: The bytes at the start of a file that tell its kind.
_HEAD = 512
#: How gzip, bzip2, xz and zstd files start. A model inside one cannot be seen.
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn the system's refusal to write into a message."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from None


def _head(file: Path) -> bytes:
    with open(file, "rb") as stream:
        return stream.read(_HEAD)


def _is_model(file: Path) -> bool:
    """A damaged `.onnx` file counts, so that it can be written again."""
    with suppress(InputError):
        return file.suffix.lower() == ".onnx" or bool(read_proto(file))
    return False


_IS_KIND: dict[Kind, Callable[[Path], bool]] = {
    "model": _is_model,
    "page": lambda file: (
        b"<!doctype html" in _head(file).lower() or b"<html" in _head(file).lower()
    ),
    "JUnit report": lambda file: b"<testsuite" in _head(file),
    ".npz": lambda file: file.suffix.lower() == ".npz" and zipfile.is_zipfile(file),
}


def data_files(model: Path) -> set[Path]:
    """Return the data files that a model names; none if it is no model."""
    try:
        tensors = walk.all_tensors(read_proto(model)[0])
    except InputError:
        return set()
    return {model.parent / data_location(t) for t, _ in tensors if is_external(t)}


def _files_read(source: Path) -> Iterator[Path]:
    """Yield the files of a model, of a split folder or of a folder of feeds."""
    files = [source]
    if (source / MANIFEST).is_file():
        manifest = read_manifest(source)
        files = [source / name for name in (MANIFEST, *manifest.models(), *manifest.files)]
    elif source.is_dir():
        files = [*source.glob("*.np[yz]"), *source.glob("**/*.pb")]
    for file in files:
        yield file
        yield from data_files(file)


def same_file(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and os.path.samefile(one, other)


def check_output(target: Path, kind: Kind, flag: str, inputs: Iterable[Path] = ()) -> None:
    """Raise unless `target`, which `flag` named, may be written. Creates nothing that lasts."""
    with writing(target):
        nearest = next(folder for folder in target.absolute().parents if os.path.lexists(folder))
        tempfile.TemporaryFile(dir=nearest).close()
        with suppress(FileNotFoundError):  # but not a name that is too long
            target.lstat()
        if not target.exists():
            return
        if not target.is_file():
            raise InputError(f"cannot write {target}: it is a folder or a device")
        for source in inputs:
            if any(same_file(target, file) for file in _files_read(source)):
                role = "is an input" if same_file(target, source) else f"belongs to {source}"
                raise InputError(
                    f"{target} {role}, and would be overwritten; choose another {flag}"
                )
        if target.stat().st_size and not _IS_KIND[kind](target):
            raise InputError(f"{target} exists and is no {kind}; choose another {flag}")


def check_distinct(outputs: Mapping[str, str | os.PathLike[str] | None]) -> None:
    """Refuse two flags that name one file."""
    flags: dict[str, str] = {}
    for flag, path in outputs.items():
        if path is not None and (other := flags.setdefault(os.path.realpath(path), flag)) != flag:
            raise InputError(f"{other} and {flag} name the same file")


def unread(data: set[Path], readers: Iterable[Path]) -> set[Path]:
    """Return those of the `data` files that none of `readers` can need, whatever its suffix."""
    for file in readers:
        if not data or not file.is_file() or file in data:
            continue
        head = _head(file)
        if head.startswith(_COMPRESSED) or (head.startswith(b"PK") and file.suffix != ".npz"):
            # An archive is taken for a backup of the model whose name it starts with.
            data = {each for each in data if not each.name.startswith(file.name.split(".")[0])}
        elif b"\0" not in head and file.stat().st_size <= MAX_TEXT_MODEL:
            text = file.read_bytes()  # a model in text is not worth parsing
            data = {each for each in data if os.fsencode(each.name) not in text}
        else:
            data = data - data_files(file)
    return data


def owned_files(folder: Path, inputs: Iterable[Path] = ()) -> list[str]:
    """Return the files of an earlier split that a new one may replace; raise if it may not."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"cannot write {folder}: it is a file, and a split needs a folder")
    if not os.path.lexists(folder / MANIFEST):
        return []
    try:
        old = read_manifest(folder)
    except InputError as error:
        raise InputError(f"will not write over a manifest that cannot be read\n{error}") from None
    names = [name for name in dict.fromkeys(old.files) if Path(name).name == name]
    owned = {folder / name for name in names}
    for source in inputs:
        if any(same_file(read, file) for read in _files_read(source) for file in owned):
            raise InputError(f"{source} belongs to the split in {folder}; choose another -o")
    if edited := changed_files(folder, old):
        raise InputError(
            f"{some(edited)} in {folder} is not as split wrote it, and would be overwritten\n"
            "choose another -o, or delete the folder; to keep the edits in one model: "
            f"graphcut merge {shlex.quote(str(folder))}"
        )
    data = {file for file in owned if file.name not in old.models()}
    with writing(folder):
        others = set(folder.iterdir()) - owned - {folder / MANIFEST}
        if needed := data - unread(data, others):
            raise InputError(
                f"another model in {folder} reads {min(needed).name}, which would be overwritten\n"
                "choose another -o, or move that model away with its data"
            )
    return names

"""Write beside, check, then rename: at any moment the old result or the new one is whole."""

from __future__ import annotations

import filecmp
import glob
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from graphcut.errors import InputError
from graphcut.ir.model import Model
from graphcut.storage.edits import checksum
from graphcut.storage.guard import check_output, owned_files, unread, writing
from graphcut.storage.manifest import MANIFEST, Manifest, read_manifest
from graphcut.storage.temporary import Watchdog
from graphcut.storage.write import DATA_MARK, Storage, data_stem, write_model, write_together

#: How much of a target's name its hidden folder repeats: at 4 bytes each, a name still fits in 255.
_NAME_CHARACTERS = 50
SHARED_DATA = "weights.data"


def write_text(path: Path, text: str) -> None:
    with staged_file(path) as staged:
        staged.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Give a path to write to, and put that file in place of `path`, whole or not at all."""
    with _scratch(path.parent, path) as (folder, _):
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {path}: it is a folder or a device")
        yield folder / "new"
        _put(folder / "new", path)


def put_model(model: Model, path: Path) -> None:
    """Write a model that needs no check."""
    with staged_model(model, path, "keep") as staged:
        staged.commit(path)


@contextmanager
def _scratch(where: Path, target: Path) -> Iterator[tuple[Path, Watchdog]]:
    """Give a hidden folder in `where`, and remove any that killed runs left there."""
    prefix = f".graphcut-{target.resolve().name[:_NAME_CHARACTERS]}-"
    with writing(target):
        where.mkdir(parents=True, exist_ok=True)
        # On Windows, a folder of mode 0o700 leaves its files private after they are moved out.
        folder = where.absolute() / f"{prefix}{os.urandom(4).hex()}.tmp"
        folder.mkdir(0o777 if os.name == "nt" else 0o700)
        watchdog = Watchdog(folder)
        try:
            with _locked(folder):
                yield folder, watchdog
                for stale in where.glob(f"{glob.escape(prefix)}{'?' * 8}.tmp"):
                    with _locked(stale) as abandoned:
                        if abandoned and not _in_use(stale):
                            shutil.rmtree(stale, ignore_errors=True)
        finally:
            if not _in_use(folder):
                shutil.rmtree(folder, ignore_errors=True)
            watchdog.stop()


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Hold a folder's lock, and say whether it was free. A command holds that of its own folder."""
    with ExitStack() as stack:
        taken = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                taken = True
        yield taken


def _in_use(scratch: Path) -> bool:
    """Say whether an interrupted replacement left the manifest pointing into `scratch`."""
    with suppress(InputError):
        return any(f.startswith(scratch.name) for f in read_manifest(scratch.parent).models())
    return False


def _sync(path: Path) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def _put(source: Path, target: Path) -> None:
    _sync(source)
    if target.is_file() and not target.is_symlink():
        shutil.copymode(target, source)
    os.replace(source, target)


def _is_ours(data: Path) -> bool:
    with suppress(OSError), open(data, "rb") as file:
        file.seek(-len(DATA_MARK), os.SEEK_END)
        return not data.is_symlink() and file.read() == DATA_MARK
    return False


class StagedModel:
    """A model written beside its target, and not yet in place."""

    def __init__(self, model: Model, target: Path, storage: Storage, folder: Path) -> None:
        self.target = target
        self.path = folder / target.name
        #: What the target's format leaves out of the model.
        self.warnings: list[str] = []
        stem = data_stem(target)
        self._family = re.compile(rf"{re.escape(stem)}(\.\d+)?\.data")
        numbered = (f"{stem}.{number}.data" for number in itertools.count(1))
        names = itertools.chain([f"{stem}.data"], numbered)
        free = next(name for name in names if not os.path.lexists(target.with_name(name)))
        self._data = write_model(model, self.path, storage, free, warn=self.warnings.append)[:-1]
        # Reuse an identical data file, so that repeating a command gives the same bytes.
        for new, old in itertools.product(self._data, self._own_data()):
            if filecmp.cmp(new, old, shallow=False):
                new.rename(folder / old.name)
                write_model(model, self.path, storage, old.name, data_exists=True)
                self._data = [folder / old.name]
                break

    def models(self, at: Path) -> list[Path]:
        """Return the model files of the result, if it is at `at`."""
        return [at]

    def _own_data(self) -> list[Path]:
        files = sorted(self.target.parent.iterdir())
        return [file for file in files if self._family.fullmatch(file.name) and _is_ours(file)]

    def commit(self, path: Path) -> None:
        """Move the model to `path`, in the target's folder: data first, the model last."""
        new = [data for data in self._data if not path.with_name(data.name).exists()]
        try:
            for data in new:
                _put(data, path.with_name(data.name))
            _put(self.path, path)
        finally:
            if self.path.exists():
                for data in new:
                    path.with_name(data.name).unlink(missing_ok=True)
        with suppress(OSError):  # the result is in place; what is left is only tidying
            own = set(self._own_data())
            for data in unread(own, path.parent.iterdir()):
                data.unlink()


@contextmanager
def staged_model(model: Model, target: Path, storage: Storage) -> Iterator[StagedModel]:
    check_output(target, "model", "-o")
    with _scratch(target.parent, target) as (folder, _):
        yield StagedModel(model, target, storage, folder)


class StagedFolder:
    """A split folder written inside or beside its target, and not yet in place."""

    def __init__(
        self,
        manifest: Manifest,
        models: list[Model],
        target: Path,
        storage: Storage | Literal["shared"],
        folder: Path,
        watchdog: Watchdog,
    ) -> None:
        self._watchdog, self.warnings = watchdog, list[str]()
        self.target, self.path = target, folder / "new"
        self.path.mkdir()
        self._old = owned_files(target)
        paths = dict(zip((self.path / name for name in manifest.models()), models, strict=True))
        if storage == "shared":
            written = write_together(paths, self.path / SHARED_DATA)
        else:
            written = [write_model(model, path, storage) for path, model in paths.items()]
        files = list(dict.fromkeys(path.name for own in written for path in own))
        sums = dict(zip(manifest.models(), map(checksum, written), strict=True))
        for name in files:
            if name not in self._old and os.path.lexists(target / name):
                raise InputError(
                    f"{target / name} exists, and is not from an earlier split\n"
                    "move it, or choose another -o"
                )
        parts = [replace(part, crc32=sums[part.file]) for part in manifest.parts]
        self._manifest = replace(
            manifest, parts=parts, files=files, parent_crc32=sums.get(manifest.parent or "")
        )
        self._manifest.dump(self.path / MANIFEST)

    def models(self, at: Path) -> list[Path]:
        return [at / name for name in self._manifest.models()]

    def commit(self, target: Path) -> None:
        new = self._manifest
        for name in (*new.files, MANIFEST):
            _sync(self.path / name)
        if not target.exists():
            os.rename(self.path, target)
            return
        # Several files cannot be renamed at once. So the manifest first points at the staged
        # files, which makes the new result whole; then they take their real names.
        inner = f"{self.path.parent.name}/{self.path.name}/"
        spare = self.path.with_name("spare")
        replace(
            new,
            parent=new.parent and inner + new.parent,
            parts=[replace(part, file=inner + part.file) for part in new.parts],
            files=list(dict.fromkeys(self._old + new.files)),
        ).dump(spare)
        links = [self.path.with_name(f"link{number}") for number in range(len(new.files))]
        for name, link in zip(new.files, links, strict=True):
            try:
                os.link(self.path / name, link)
            except OSError:  # a file system without hard links
                shutil.copyfile(self.path / name, link)
        self._watchdog.stop()  # from here on, a kill must leave the staged files in place
        _put(spare, target / MANIFEST)
        try:
            self._settle(links)
        except BaseException:  # the old result is gone, so try to finish even after Ctrl-C
            self._settle(links)
            raise

    def _settle(self, links: list[Path]) -> None:
        for name in set(self._old) - set(self._manifest.files):
            (self.target / name).unlink(missing_ok=True)
        staged = [*links, self.path / MANIFEST]
        for name, file in zip([*self._manifest.files, MANIFEST], staged, strict=True):
            if file.exists():
                _put(file, self.target / name)


@contextmanager
def staged_folder(
    manifest: Manifest, models: list[Model], target: Path, storage: Storage | Literal["shared"]
) -> Iterator[StagedFolder]:
    """With `shared`, all models have their weights in one data file."""
    with _scratch(target if target.is_dir() else target.parent, target) as scratch:
        yield StagedFolder(manifest, models, target, storage, *scratch)

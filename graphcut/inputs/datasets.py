"""Where samples come from: files, folders, patterns, and whatever Python can iterate over."""

from __future__ import annotations

import glob
import os
import pickle
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphcut import progress
from graphcut.errors import InputError

#: One sample or a place that holds some: a path, a pattern, or values by input name. For a model
#: with one input, an array will do too.
Feed = str | os.PathLike[str] | Mapping[str, Any]
Feeds = Feed | Iterable[Any]

_KINDS = "feeds are a path, a dict of arrays, or a list or other iterable of either"


class _Spool:
    """A nameless temporary file for the samples of an iterator, which can be read only once."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(prefix="graphcut-")  # noqa: SIM115
        weakref.finalize(self, self.file.close)


@dataclass(frozen=True)
class Spooled:
    spool: _Spool
    offset: int

    def read(self) -> Any:
        self.spool.file.seek(self.offset)
        return pickle.load(self.spool.file)


def sources(feeds: Feeds) -> list[Any]:
    """Return a list that can be read many times, with patterns expanded and nothing loaded."""
    if _is_source(feeds):
        feeds = [feeds]
    if isinstance(feeds, bytes) or not isinstance(feeds, Iterable):
        raise InputError(_KINDS)
    found: list[Any] = []
    for item in feeds if isinstance(feeds, list | tuple) else _spooled(feeds):
        if not _is_source(item):
            raise InputError(_KINDS)
        found += _expanded(Path(item)) if isinstance(item, str | os.PathLike) else [item]
    return found


def _is_source(item: object) -> bool:
    return isinstance(item, str | os.PathLike | Mapping | Spooled) or hasattr(item, "__array__")


def _spooled(items: Iterable[Any]) -> Iterator[Any]:
    spool, number = None, 0
    for number, item in enumerate(items, 1):
        progress.step(f"reading the feeds: {number:,}")
        if isinstance(item, str | os.PathLike) or not _is_source(item):
            yield item
            continue
        try:
            spool = spool or _Spool()
            offset = spool.file.seek(0, os.SEEK_END)
            pickle.dump(dict(item) if isinstance(item, Mapping) else item, spool.file, protocol=5)
            spool.file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep feeds {number} in a temporary file: {error.strerror}\n"
                "set TMPDIR to a folder with more room, or give fewer"
            ) from None
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(f"feeds {number}: a value is no array or list: {error}") from None
        yield Spooled(spool, offset)
    if not number:
        raise InputError("the feeds hold no sample\nan iterator is empty once it has been used")


def _expanded(path: Path) -> list[Path]:
    """Return the files that a pattern matches. A name that exists is never a pattern."""
    if os.path.exists(path) or not re.search(r"[*?[]", str(path)):
        return [path]
    if not (found := glob.glob(os.path.expanduser(path), recursive=True)):
        raise InputError(f"--feeds matches no file: {path}")
    return naturally_sorted(map(Path, found))


def naturally_sorted(paths: Iterable[Path]) -> list[Path]:
    """Sort by name, with 2 before 10."""

    def key(path: Path) -> list[Any]:
        parts = re.split(r"(\d+)", str(path))
        return [(int(part), part) if at % 2 else part for at, part in enumerate(parts)]

    return sorted(paths, key=key)


def samples_in(folder: Path) -> list[Path]:
    """Return the `test_data_set` folders in a folder, or else its `.npz` or its `.npy` files."""
    try:
        entries = naturally_sorted(p for p in folder.iterdir() if not p.name.startswith("."))
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror or error}") from None
    if any(re.fullmatch(r"input_\d+\.pb", entry.name) for entry in entries):
        return [folder]
    return (
        [entry for entry in entries if entry.name.startswith("test_data_set") and entry.is_dir()]
        or [entry for entry in entries if entry.suffix.lower() == ".npz"]
        or [entry for entry in entries if entry.suffix.lower() == ".npy"]
        or [folder]
    )

"""`graphcut diff`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from graphcut.api.sources import FolderSource, ModelSource, on_disk
from graphcut.check.diff.models import compare_models
from graphcut.check.diff.result import DiffResult as DiffResult
from graphcut.ir.model import Model
from graphcut.storage.read import read_model


def diff(
    first: ModelSource | FolderSource,
    second: ModelSource | FolderSource,
    *,
    map: Mapping[str, str] | None = None,
) -> DiffResult:
    """Say what differs between two models, without running them. Inner names do not count.

    `map` pairs inputs and outputs of `first` with those that `second` calls otherwise.
    """
    warnings: list[str] = []
    with (
        whole_model(first, "first", warnings.append) as (_, ours),
        whole_model(second, "second", warnings.append) as (_, theirs),
    ):
        return compare_models(ours, theirs, map or {}, warnings)


@contextmanager
def whole_model(
    source: ModelSource | FolderSource, name: str, warn: Callable[[str], None]
) -> Iterator[tuple[Path, Model]]:
    """Give the path of `source` and its model, which is merged if it is a split."""
    with on_disk(source, name) as path:
        if path.is_dir():
            from graphcut.passes.merge.merge import merged
            from graphcut.storage.split_folder import read_split

            yield path, merged(read_split(path, warn), warn).model
        else:
            yield path, read_model(path)

"""Files besides weights that a model names: the compiled graphs of EPContext nodes."""

from __future__ import annotations

import filecmp
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.storage.guard import writing
from graphcut.storage.read import data_file
from graphcut.storage.staging import staged_file


def companions(models: Iterable[Model], source: Path) -> dict[str, Path]:
    """Return the files that `models` name, by their path from the model's folder."""
    found = {}
    for model in models:
        if all(opset.domain != "com.microsoft" for opset in model.proto.opset_import):
            continue
        for node in walk.all_nodes(model.proto):
            if node.op_type != "EPContext" or walk.attribute(node, "embed_mode", 1):
                continue
            if location := walk.attribute(node, "ep_cache_context"):
                try:
                    found[location] = Path(data_file(source, location)[0])
                except InputError as error:
                    raise InputError(
                        f"cannot copy the compiled graph '{location}': {error}"
                    ) from None
    return found


def _missing(files: Mapping[str, Path], folder: Path) -> Iterator[tuple[Path, Path]]:
    for name, file in files.items():
        target = folder / name
        if not os.path.lexists(target):
            yield file, target
        elif not (target.is_file() and filecmp.cmp(file, target, shallow=False)):
            raise InputError(f"{target} exists, and differs from {file}\nchoose another -o")


@contextmanager
def copied_into(folder: Path, files: Mapping[str, Path]) -> Iterator[None]:
    """Copy files that `folder` lacks, and take them away again if the block fails."""
    with writing(folder):
        copies = list(_missing(files, folder))
    try:
        for file, target in copies:
            with staged_file(target) as staged:
                shutil.copyfile(file, staged)
        yield
    except BaseException:
        for _, target in copies:
            with suppress(OSError):
                target.unlink()
        raise

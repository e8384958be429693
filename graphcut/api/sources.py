"""Models and splits that are given, or returned, in memory.

onnxruntime runs in another process and weights are copied from file to file, so a model in
memory is written to a temporary folder first.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphcut.api.held import HeldModel, built
from graphcut.api.options import PathLike
from graphcut.errors import GraphcutError, InputError
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.stored import is_external
from graphcut.shown import Result
from graphcut.storage.guard import writing
from graphcut.storage.temporary import temporary_folder
from graphcut.storage.write import MAX_INLINE, write_model

#: With more bytes of weights than this, the graph itself may not fit beside them in one protobuf.
_MOST_INLINE = MAX_INLINE - 2**27


class ModelResult(Result, shown_by="rewrite"):
    """A result that stands for one model."""

    _model: HeldModel | None


class SplitSource(Result, shown_by="split"):
    """A result that stands for a split folder."""

    def _folder(self, scratch: Path) -> Path:
        """Return a folder with the parts as they are now. It may be written into `scratch`."""
        raise NotImplementedError


ModelSource = PathLike | pb.ModelProto | Result
FolderSource = PathLike | SplitSource


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


@contextmanager
def on_disk(source: ModelSource, name: str = "model", whole: bool = False) -> Iterator[Path]:
    """Give the path of `source`. Errors call a temporary one `name`.

    With `whole`, the result of `split` is merged into one model.
    """
    if isinstance(source, Result) and not isinstance(source, SplitSource):
        source = _model_of(source)
    if isinstance(source, str | os.PathLike):
        yield Path(source)
        return
    if not isinstance(source, pb.ModelProto | SplitSource):
        raise TypeError(
            f"a model is a result, a path or an onnx.ModelProto, not {type(source).__name__}"
        )
    with temporary_folder() as scratch:
        try:
            with writing(path := scratch / name):
                if not isinstance(source, SplitSource):
                    save(source, path)
                elif whole:
                    _save_merged(source._folder(scratch / "parts"), path)
                else:
                    path = source._folder(path)
            yield path
        except GraphcutError as error:
            error.args = (str(error).replace(f"{scratch}{os.sep}", ""),)
            raise


def _model_of(result: Result) -> pb.ModelProto | Path:
    if isinstance(result, ModelResult):
        return built(result._model).current()
    if repaired := getattr(getattr(result, "repair", None), "output", None):  # from `bisect`
        return Path(repaired)
    raise TypeError(f"this {type(result).__name__} holds no model")


def _save_merged(folder: Path, path: Path) -> None:
    from graphcut.passes.merge.merge import merged
    from graphcut.storage.split_folder import read_split

    write_model(merged(read_split(folder, warnings.warn), warnings.warn).model, path)


def save(proto: pb.ModelProto, path: Path) -> None:
    """Write a caller's model without changing it."""
    for tensor, _ in walk.all_tensors(proto):
        if is_external(tensor):
            raise InputError(
                f"the weight '{tensor.name}' is in a data file, whose folder a ModelProto does not "
                "know\npass the model's path, or load it with its external data"
            )
    if Model(proto).weight_bytes() > _MOST_INLINE:
        write_model(Model(proto), path, "external")
    else:
        path.write_bytes(proto.SerializeToString())

"""New weights, written straight to a temporary file so that memory does not hold them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from graphcut.errors import InputError
from graphcut.ir.proto import pb
from graphcut.ir.stored import Stored, is_external
from graphcut.storage.temporary import temporary_folder

if TYPE_CHECKING:
    from graphcut.ir.arrays import Array

#: A smaller tensor stays in its message, where shape inference reads it.
_SMALLEST = 1024


class WeightFile(ExitStack):
    """The tensors that it returns are valid until it is closed, at the end of the command."""

    @cached_property
    def folder(self) -> Path:
        """Holds the file, and any other that new weights are read from."""
        return self.enter_context(temporary_folder())

    def store(self, array: Array, name: str, like: pb.TensorProto | None = None) -> pb.TensorProto:
        """Return an array as a weight. It goes to a data file if `like` is in one."""
        from graphcut.ir.arrays import tensor_of

        tensor = tensor_of(array, name)
        if array.nbytes < _SMALLEST or not tensor.HasField("raw_data"):
            return tensor
        return self.store_blocks([tensor.raw_data], tensor.data_type, array.shape, name, like)

    def store_blocks(
        self,
        blocks: Iterable[bytes],
        element: int,
        dims: Sequence[int],
        name: str,
        like: pb.TensorProto | None = None,
    ) -> pb.TensorProto:
        """Likewise for a tensor's raw data in pieces. Making a piece must not store another."""
        path = self.folder / "weights"
        try:
            with path.open("ab") as file:
                start = file.tell()
                file.writelines(blocks)
                where = Stored(str(path), start, file.tell() - start)
        except OSError as error:
            raise InputError(
                f"cannot write new weights to {self.folder}: {error.strerror}\n"
                "set TMPDIR to a folder with more room"
            ) from None
        tensor = pb.TensorProto(name=name, data_type=element, dims=dims, raw_data=where.handle())
        if like is not None and is_external(like):
            tensor.data_location = pb.TensorProto.EXTERNAL
        return tensor

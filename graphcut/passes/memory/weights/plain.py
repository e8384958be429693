"""The forms of a model's weights from which a plan starts."""

from __future__ import annotations

from graphcut.ir import mapped, walk
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.stored import is_external, stored
from graphcut.storage import prepacked
from graphcut.storage.write import Storage, hold_inline


def with_constant_weights(model: Model) -> Model:
    """Return the model without views and packed forms. Its weights stay in their data file."""

    def unmap(tensor: pb.TensorProto) -> None:
        mapped.unmark(tensor)
        prepacked.forget(tensor)

    return model.with_storage(unmap)


def stored_as(model: Model, storage: Storage) -> Model:
    """Return the model with its weights where they will be written, as that decides its memory."""

    def move(tensor: pb.TensorProto) -> None:
        if storage == "inline":
            hold_inline(tensor)
        elif stored(tensor):
            tensor.data_location = tensor.EXTERNAL

    return model if storage == "keep" else model.with_storage(move)


def has_data_file(model: Model) -> bool:
    return any(is_external(tensor) for tensor, _ in walk.all_tensors(model.proto))

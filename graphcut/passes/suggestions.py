"""The `edit` and `convert` commands that `inspect` suggests, each with a comment that says why."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from graphcut.analysis.faults import passed_on
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.stored import tensor_bytes
from graphcut.passes.edit.batch.free import can_free_batch
from graphcut.units import show_size

#: A smaller type is suggested for float32 weights of this many bytes, if they are most weights.
_WORTH_CONVERTING = 1 << 20


def to_edit(model: Model, file: str) -> Iterator[str]:
    command = shlex.join(["graphcut", "edit", file])
    if fault := next(passed_on(model), None):
        yield f"{command} --fix  # {fault}"
    has_rows = any(len(value.type.tensor_type.shape.dim) > 1 for value in model.inputs)
    if has_rows and can_free_batch(model):
        yield f"{command} --dynamic-batch  # the batch is fixed; this makes it take any"


def to_convert(model: Model, file: str, size_flags: Sequence[str]) -> Iterator[str]:
    tensors = (tensor for tensor, _ in walk.all_tensors(model.proto))
    floats = sum(tensor_bytes(t) for t in tensors if t.data_type == pb.TensorProto.FLOAT)
    if floats >= _WORTH_CONVERTING and 2 * floats > model.weight_bytes():
        command = shlex.join(["graphcut", "convert", file, "--precision", "float16", *size_flags])
        yield f"{command}  # a file up to {show_size(floats // 2)} smaller, checked for accuracy"

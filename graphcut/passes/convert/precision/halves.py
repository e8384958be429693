"""Float32 weights that are stored in 16 bits."""

from __future__ import annotations

import numpy as np

from graphcut.ir.arrays import Array
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.convert.precision.wiring import DenseWeight
from graphcut.storage.weight_file import WeightFile

_T = pb.TensorProto
#: A smaller weight is not worth a Cast, and may be a constant that shape inference reads.
LARGE = 256
#: Rounding a normal number errs by a 2,048th at most. More than this share is underflow.
_UNDERFLOW = 0.01


def _halved(block: Array, element: int) -> Array:
    if element == _T.BFLOAT16:  # only for numbers that are exact there
        return np.asarray(block.view("<u4") >> 16, "<u2")
    with np.errstate(over="ignore"):
        return block.astype("<f2")


def fits_float16(weight: DenseWeight) -> bool:
    """Say whether a weight neither overflows nor underflows as a whole."""
    error = length = 0.0
    for block in weight.blocks():
        finite = block[np.isfinite(block)].astype(np.float64)
        error += np.square(_halved(finite, _T.FLOAT16) - finite).sum()
        length += np.square(finite).sum()
    return error <= _UNDERFLOW**2 * length


def exact_type(weight: DenseWeight, choices: list[int]) -> int | None:
    """Return the first of some 16-bit types that holds every bit of a weight."""

    def is_exact(block: Array, element: int) -> bool:
        if element == _T.BFLOAT16:
            return not (block.view("<u4") & 0xFFFF).any()
        back = _halved(block, element).astype("<f4")
        return np.array_equal(back.view("<u4"), block.view("<u4"))

    exact = (e for e in choices if all(is_exact(block, e) for block in weight.blocks()))
    return next(exact, None)


def halved(weight: DenseWeight, file: WeightFile, element: int = _T.FLOAT16) -> pb.TensorProto:
    """Return the weight in a 16-bit type, under its own name."""
    data = (_halved(block, element).tobytes() for block in weight.blocks())
    dims = weight.tensor.dims
    if weight.size >= LARGE:
        return file.store_blocks(data, element, dims, weight.name, weight.tensor)
    return _T(name=weight.name, data_type=element, dims=dims, raw_data=b"".join(data))


def add_part(edit: Rewriter, weight: DenseWeight, tensor: pb.TensorProto, suffix: str) -> str:
    """Store a tensor beside a weight, and return its new name."""
    part = _T()
    part.CopyFrom(tensor)
    part.name = edit.fresh(f"{weight.name}_{suffix}")
    edit.add_weight(part, weight.graph)
    return part.name


def store_halved(edit: Rewriter, weight: DenseWeight, half: pb.TensorProto) -> None:
    """Store `half` in place of a weight, and widen it for its readers."""
    weight.remove(edit)
    stored = add_part(edit, weight, half, "half")
    edit.prepend(f"{weight.name}_", weight.graph).add(
        "Cast", stored, output=weight.name, to=_T.FLOAT
    )

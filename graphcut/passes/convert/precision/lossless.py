"""Weights in fewer bytes, with every bit of every result unchanged."""

from __future__ import annotations

from collections.abc import Mapping

from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.convert.precision.halves import LARGE, exact_type, halved, store_halved
from graphcut.passes.convert.precision.wiring import Weight, Wiring
from graphcut.storage.weight_file import WeightFile

_T = pb.TensorProto
#: The first opset in which Cast reads bfloat16.
BFLOAT16_OPSET = 13


def exact_types(wiring: Wiring) -> dict[Weight, int]:
    """Return the weights that are exact in 16 bits. More runtimes have float16, so it goes first."""
    floats = (w for w in wiring.weights.values() if w.tensor.data_type == _T.FLOAT)
    found = {w: exact_type(w, [_T.FLOAT16, _T.BFLOAT16]) for w in floats if w.size >= LARGE}
    return {weight: element for weight, element in found.items() if element}


def stored_in(model: Model, types: Mapping[Weight, int], file: WeightFile) -> Model:
    edit = Rewriter(model)
    for weight, element in types.items():
        store_halved(edit, weight, halved(weight, file, element))
    return edit.finish()

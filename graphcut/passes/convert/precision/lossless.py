"""Weights in fewer bytes, with every bit of every result unchanged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.stored import stored
from graphcut.passes.convert.precision.halves import (
    LARGE,
    add_part,
    exact_type,
    halved,
    store_halved,
)
from graphcut.passes.convert.precision.wiring import DenseWeight, Wiring
from graphcut.storage.weight_file import WeightFile

_T = pb.TensorProto
#: The first opset in which Cast reads bfloat16.
BFLOAT16_OPSET = 13


def exact_types(wiring: Wiring) -> dict[DenseWeight, int]:
    """Return the weights that are exact in 16 bits. More runtimes have float16, so it goes first."""
    floats = (w for w in wiring.weights.values() if w.tensor.data_type == _T.FLOAT)
    found = {w: exact_type(w, [_T.FLOAT16, _T.BFLOAT16]) for w in floats if w.size >= LARGE}
    return {weight: element for weight, element in found.items() if element}


def stored_in(model: Model, types: Mapping[DenseWeight, int], file: WeightFile) -> Model:
    edit = Rewriter(model)
    for weight, element in types.items():
        store_halved(edit, weight, halved(weight, file, element))
    return edit.finish()


def without_duplicates(wiring: Wiring) -> tuple[Model, int]:
    """Return the model with one copy of weights that have the same bytes, and how many are gone.

    The copy lies in the main graph, where every body can read it.
    """
    groups: dict[object, list[DenseWeight]] = {}
    for weight in wiring.weights.values():
        if where := stored(weight.tensor):
            groups.setdefault((where, weight.tensor.data_type, *weight.tensor.dims), []).append(
                weight
            )
    edit, main, dropped = Rewriter(wiring.model), wiring.model.index, 0
    for group in (group for group in groups.values() if len(group) > 1):
        kept = next((w for w in group if w.graph is main and not w.node), None)
        name = (
            kept.name
            if kept
            else add_part(edit, replace(group[0], graph=main), group[0].tensor, "shared")
        )
        for weight in (weight for weight in group if weight is not kept):
            weight.remove(edit)
            edit.replace_uses({weight.name: name}, weight.graph)
        dropped += len(group) - 1
    return edit.finish(), dropped

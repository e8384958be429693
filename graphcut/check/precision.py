"""Whether a model is a conversion of another to a lower precision, and floats of other widths."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphcut.ir import walk
from graphcut.ir.arrays import dtype_of
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.stored import BITS
from graphcut.ir.values import type_name
from graphcut.ort.adapt import NARROW

_T = pb.TensorProto
#: The role of a candidate's copy that rounds as a GPU does. Optimisations would undo that.
ROUNDED = "model with float16 rounding"
_HALVES = (_T.FLOAT16, _T.BFLOAT16)
#: A model that had some low precision already is converted further if its weights lose this
#: share of their bits. Folding constants changes less.
_SHRINKS = 0.1


def is_float(element: int) -> bool:
    return "float" in type_name(element)


def _is_integer(element: int) -> bool:
    return "int" in type_name(element) and element not in NARROW


def is_castable(one: int, other: int) -> bool:
    """Say whether two types hold the same kind of number, in different widths."""
    return one != other and any(kind(one) and kind(other) for kind in (is_float, _is_integer))


def is_quantised(node: pb.NodeProto) -> bool:
    op = op_of(node)
    return bool(op.quantisation or op.quantised)


def conversion(reference: Model, candidates: Sequence[Model]) -> str | None:
    """Return `quantised`, `float16` or `bfloat16` if the candidate is that, and the reference less so."""
    ours, theirs = _kinds([reference]), _kinds(candidates)
    if new := [kind for kind in theirs if kind not in ours]:
        return new[0]
    shrinks = _mean_bits(candidates) < (1 - _SHRINKS) * _mean_bits([reference])
    return theirs[0] if theirs and shrinks else None


def _kinds(models: Sequence[Model]) -> list[str]:
    nodes = [node for model in models for node in walk.all_nodes(model.proto)]
    elements = {walk.attribute(node, "to") for node in nodes if walk.is_op(node, "Cast")}
    for model in models:
        elements.update(tensor.data_type for tensor, _ in walk.all_tensors(model.proto))
        elements.update(value.type.tensor_type.elem_type for value in model.graph.input)
    halves = [type_name(element) for element in _HALVES if element in elements]
    return ["quantised"] * any(map(is_quantised, nodes)) + halves


def _mean_bits(models: Sequence[Model]) -> float:
    """Return the mean width of the weights, indices and shapes aside."""
    counts = Counter[int]()
    for model in models:
        for tensor, _ in walk.all_tensors(model.proto):
            if tensor.data_type in BITS and tensor.data_type not in (_T.INT64, _T.BOOL):
                counts[BITS[tensor.data_type]] += math.prod(tensor.dims)
    return sum(bits * number for bits, number in counts.items()) / (counts.total() or 1)


def as_type(value: Any, element: int) -> Any:
    """Return floats in the width of `element`, and integers if they all fit; else `value`."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and is_float(element):
        dtype = np.float32 if element in NARROW else dtype_of(element)
        with np.errstate(over="ignore"):
            return value.astype(dtype, copy=False)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and _is_integer(element):
        cast = value.astype(dtype_of(element), copy=False)
        return cast if cast is value or np.array_equal(cast, value) else value
    return value


def fed(model: Model, values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with each number in the width that the model takes it in."""
    elements = {value.name: value.type.tensor_type.elem_type for value in model.feedable}
    return {name: as_type(value, elements.get(name, 0)) for name, value in values.items()}


def default_cosine(kind: str) -> float:
    """Return the cosine that a conversion must keep if the user gives no tolerance."""
    return 0.999 if kind == "float16" else 0.99

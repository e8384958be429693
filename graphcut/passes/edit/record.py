"""Keeping the record of a model's edits, also through the commands that follow `edit`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np

from graphcut.errors import InputError
from graphcut.ir import edits
from graphcut.ir.contract import Contract
from graphcut.ir.model import Model
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.pipeline import PassContext

#: The most elements of fixed inputs that are copied into the metadata.
_MOST_ELEMENTS = 4096


def recorded(model: Model, steps: Sequence[edits.Step], warn: Callable[[str], None]) -> Model:
    """Return the model with `steps` after those that it records."""
    if not steps:
        return model
    try:
        earlier = edits.recorded_edits(model)
    except InputError as error:
        earlier = []
        warn(f"{error}, so the record of edits starts anew")
    edit = Rewriter(model)
    edit.set_metadata(edits.EDITS, edits.to_json([*earlier, *steps]))
    return edit.finish()


def continued(model: Model, contract: Contract, warn: Callable[[str], None]) -> Model:
    """Add to an edited model's record how another command has changed its signature."""
    steps: list[edits.Step] = [edits.KeepOutputs(model.output_names)] * contract.subgraph
    arrays = {name: np.asarray(value) for name, value in contract.values.items()}
    if sum(array.size for array in arrays.values()) > _MOST_ELEMENTS or any(
        array.dtype.name not in get_args(edits.Number) or np.isnan(array).any()
        for array in arrays.values()
    ):
        warn(
            "the fixed values are not recorded, so this cannot be compared with the unedited model"
        )
    elif contract.narrows or contract.subscripts:
        values: Any = {n: (a.dtype.name, a.shape, a.ravel().tolist()) for n, a in arrays.items()}
        subscripts: Any = {
            name: [i if isinstance(i, int) else (i.start, i.stop, i.step) for i in items]
            for name, items in contract.subscripts.items()
        }
        dims = {name: int(size) for name, size in contract.dims.items()}
        shapes = {name: list(map(int, shape)) for name, shape in contract.shapes.items()}
        steps.append(edits.Specialization(dims, shapes, values, subscripts))
    return recorded(model, steps, warn)


def respecialized(model: Model, step: edits.Specialization, context: PassContext) -> Model:
    from graphcut.passes.specialize.narrow import Narrow
    from graphcut.passes.specialize.slice import parse_slices
    from graphcut.passes.specialize.specialize import Specialize

    def spelt(item: Any) -> str:
        bounds = [item] if isinstance(item, int) else item
        return ":".join("" if bound is None else str(bound) for bound in bounds)

    try:
        values = {n: np.array(v, t).reshape(shape) for n, (t, shape, v) in step.values.items()}
    except (ValueError, OverflowError):
        raise InputError(f"the metadata {edits.EDITS} is damaged") from None
    texts = [f"{name}[{','.join(map(spelt, items))}]" for name, items in step.subscripts.items()]
    narrow = Narrow.of(model, step.dims, step.shapes, values, context.warn)
    return Specialize(narrow, parse_slices(model, texts), False).apply(model, context).model

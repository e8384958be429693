"""Bringing a model to another opset."""

from __future__ import annotations

from graphcut.errors import InputError
from graphcut.ir.builder import opset_of
from graphcut.ir.model import Model
from graphcut.passes.pipeline import PassContext


def at_opset(model: Model, opset: int, context: PassContext) -> Model:
    """Return the model at `opset`, with its signature and names, or raise `InputError`."""
    if opset_of(model.proto) != opset:
        raise InputError(f"the model has opset {opset_of(model.proto)}, and {opset} is needed")
    return model

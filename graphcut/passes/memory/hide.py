"""Hiding shapes as one more candidate, where onnxruntime's buffer pools raise the peak."""

from __future__ import annotations

from graphcut.ir.hidden import can_hide, with_hidden_shapes
from graphcut.passes.memory.steer import Measured, costs_little_more, try_model
from graphcut.passes.pipeline import PassContext

#: Hidden shapes cost fusions and static sizes, so the peak must fall below this share.
WORTH_HIDING = 0.95


def may_hide(context: PassContext) -> bool:
    """Say whether the provider plans buffers as onnxruntime does. One that compiles needs shapes."""
    probe = context.probe
    return bool(probe.provider and probe.provider.writes_graph and probe.device != "accelerator")


def hidden_if_lower(trial: Measured, context: PassContext) -> Measured:
    """Return the model with its shapes hidden, in the same order, if that lowers its peak."""
    if trial.pooled <= trial.peak * (1 - WORTH_HIDING) or not may_hide(context):
        return trial
    hidden = can_hide(trial.model) and try_model(with_hidden_shapes(trial.model), context)
    if hidden and hidden.peak < trial.peak * WORTH_HIDING and costs_little_more(trial, hidden):
        return hidden
    return trial

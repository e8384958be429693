"""Hiding shapes as one more candidate, where onnxruntime's buffer pools raise the peak."""

from __future__ import annotations

import itertools

from graphcut.ir.hidden import can_hide, with_hidden_shapes
from graphcut.passes.memory.steer import Measured, costs_little_more, try_model
from graphcut.passes.pipeline import PassContext

#: Hidden shapes cost fusions and static sizes, so the peak must fall below this share.
WORTH_HIDING = 0.95
#: The least by which they must lower the peak before large outputs.
_NOTABLE = 1 << 20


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


def inner_peak(trial: Measured) -> int | None:
    """Return the measured peak without the outputs, if those make most of it.

    A process keeps the memory of both, though they never coincide.
    """
    if not (line := trial.timeline):
        return None
    returned = set(trial.model.output_names)
    outputs = [tensor for tensor in line.tensors if tensor.name in returned]
    if 2 * sum(tensor.bytes or 0 for tensor in outputs) < line.peak:
        return None
    made = [0] * len(line.bytes)
    for tensor in outputs:
        made[tensor.first] += tensor.bytes or 0
    return max(
        size - held for size, held in zip(line.bytes, itertools.accumulate(made), strict=True)
    )


def hidden_if_lower_inside(trial: Measured, context: PassContext) -> Measured:
    """Likewise, if that lowers the peak before large outputs."""
    before = inner_peak(trial)
    if not (before and before > _NOTABLE and may_hide(context) and can_hide(trial.model)):
        return trial
    hidden = try_model(with_hidden_shapes(trial.model), context)
    if not (hidden and hidden.peak <= trial.peak and costs_little_more(trial, hidden)):
        return trial
    after = inner_peak(hidden)
    return hidden if after is not None and after < before - _NOTABLE else trial

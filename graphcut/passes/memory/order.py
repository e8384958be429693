"""Ordering nodes for a low peak, and keeping the order only if onnxruntime shows the gain."""

from __future__ import annotations

from dataclasses import dataclass

from graphcut.analysis.footprint import Footprint, footprint
from graphcut.analysis.order import best_order
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.rewriter import permuted
from graphcut.passes.memory.branches import within_branches
from graphcut.passes.memory.hide import hidden_if_lower
from graphcut.passes.memory.steer import Measured, steered, trial_of
from graphcut.passes.pipeline import PassContext


@dataclass(frozen=True)
class Reorder:
    #: False gives a pure permutation, for runtimes that follow the file's order.
    pin: bool = True
    effort: float = 1.0
    hide: bool = True

    def trials(self, model: Model, context: PassContext) -> tuple[Measured, Measured]:
        """Return the model as it is and in its best order."""
        inside = within_branches(model, context, self._of_branch)
        if self.pin:
            return self._steered(model, inside, context)
        old, new = (self._footprint(m, context.probe.sized(m)) for m in (model, inside))
        best = best_order(inside, new, self.effort)
        given = Measured(model.with_pins(()), old.default_peak(), None)
        return given, Measured(permuted(inside, best.order), best.peak, None)

    def _steered(
        self, given: Model, model: Model, context: PassContext
    ) -> tuple[Measured, Measured]:
        """`model` is `given` with its branches ordered."""
        before, after = steered(model, context, self.effort)
        if model is not given:  # the branches were planned alone, and the whole decides
            before = trial_of(given, context)
            if after.peak > before.peak or (before.measured and not after.measured):
                after = before
        return before, hidden_if_lower(after, context) if self.hide else after

    def _footprint(self, model: Model, facts: Facts) -> Footprint:
        buffers = footprint(model, facts)
        return buffers if self.pin else buffers.following_file()

    def _of_branch(self, branch: Model, context: PassContext) -> Model:
        before, after = self.trials(branch, context)
        return after.model if after.peak < before.peak else branch

"""Ordering nodes for a low peak, and keeping the order only if onnxruntime shows the gain."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphcut.analysis.footprint import Footprint, footprint
from graphcut.analysis.order import best_order, default_order, default_peak
from graphcut.ir.facts import Facts
from graphcut.ir.hidden import is_hidden
from graphcut.ir.model import Model
from graphcut.ir.pins import body_pins
from graphcut.ir.rewriter import permuted
from graphcut.measure.process import process_costs
from graphcut.passes.memory.branches import within_branches
from graphcut.passes.memory.hide import hidden_if_lower
from graphcut.passes.memory.steer import Trial, steered, trial_of
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.passes.reports import MemoryReport
from graphcut.plan.liveness import peak

#: With pins the plan is made on the fused graph. The search on the graph as written then only
#: serves the report, and gets this share of the effort.
_REPORT_EFFORT = 1 / 3


@dataclass(frozen=True)
class Reorder:
    name: ClassVar[str] = "reorder"
    #: False gives a pure permutation, for runtimes that follow the file's order.
    pin: bool = True
    effort: float = 1.0
    #: Whether shapes may be hidden, and whether to measure what a process grows by.
    hide: bool = True
    growth: bool = False

    def apply(self, model: Model, context: PassContext) -> Outcome[MemoryReport]:
        probe = context.probe
        buffers = self._footprint(model, probe.sized(model))
        before = peak(buffers.problem(), default_order(model) if self.pin else model.index.order)
        given, model = model, within_branches(model, context, self._of_branch)
        if model is not given:
            buffers = self._footprint(model, probe.sized(model))
        best = best_order(model, buffers, self.effort * (_REPORT_EFFORT if self.pin else 1))
        fused: list[int | None] = [None, None]
        measured: list[int | None] = [None, None]
        growth: list[int | None] = [None, None]
        if self.pin:
            trials = self._steered(given, model, context)
            result, reordered = trials[1].model, trials[1] is not trials[0]
            # A permutation has the facts of `model`, and a large graph is spared their inference.
            facts = probe.sized(result if is_hidden(result) or model is not given else model)
            after = default_peak(result, facts) if reordered or model.control_edges else before
            if not probe.provider or probe.provider.writes_graph:
                fused = [trial.estimated for trial in trials]
            measured = [trial.measured.peak if trial.measured else None for trial in trials]
            if self.growth and None not in measured:
                growth = [
                    cost and cost.growth for cost in process_costs(probe, trials[0].model, result)
                ]
        else:
            after, reordered = best.peak, best.peak < before
            result = permuted(model, best.order) if reordered else given.with_pins(())
        report = MemoryReport(
            part=None,
            dims=probe.dims,
            estimated_before=before,
            estimated_after=after,
            best_found=min(best.peak, after),
            lower_bound=best.bound,
            optimal=after <= best.bound and not buffers.unknown,
            fused_before=fused[0],
            fused_after=fused[1],
            measured_before=measured[0],
            measured_after=measured[1],
            reordered=reordered,
            pins=len(result.pins) + body_pins(result.proto),
            unknown_sizes=buffers.unknown,
            growth_before=growth[0],
            growth_after=growth[1],
            hidden_shapes=is_hidden(result) and not is_hidden(given),
        )
        return Outcome(result, report)

    def trials(self, model: Model, context: PassContext) -> tuple[Trial, Trial]:
        """Return the model as it is and in its best order, with no report."""
        inside = within_branches(model, context, self._of_branch)
        if self.pin:
            return self._steered(model, inside, context)
        old, new = (self._footprint(m, context.probe.sized(m)) for m in (model, inside))
        best = best_order(inside, new, self.effort)
        given = Trial(model.with_pins(()), old.default_peak(), None)
        return given, Trial(permuted(inside, best.order), best.peak, None)

    def _steered(self, given: Model, model: Model, context: PassContext) -> tuple[Trial, Trial]:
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

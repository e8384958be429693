"""Ordering nodes for a low peak, and keeping the order only if onnxruntime shows the gain."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphcut.analysis.footprint import Footprint, footprint
from graphcut.analysis.order import best_order, default_order, default_peak
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.pins import body_pins
from graphcut.ir.rewriter import permuted
from graphcut.passes.branches import within_branches
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.passes.reports import MemoryReport
from graphcut.passes.steer import steered, trial_of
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

    def apply(self, model: Model, context: PassContext) -> Outcome[MemoryReport]:
        probe = context.probe
        facts = probe.sized(model)
        buffers = self._footprint(model, facts)
        before = peak(buffers.problem(), default_order(model) if self.pin else model.index.order)
        given, model = model, within_branches(model, context, self._of_branch)
        if model is not given:
            facts = probe.sized(model)
            buffers = self._footprint(model, facts)
        best = best_order(model, buffers, self.effort * (_REPORT_EFFORT if self.pin else 1))
        fused: list[int | None] = [None, None]
        measured: list[int | None] = [None, None]
        if self.pin:
            trials = steered(model, context, self.effort)
            if model is not given:  # the branches were planned alone, and the whole decides
                whole = trial_of(given, context)
                worse = trials[1].peak > whole.peak or (whole.measured and not trials[1].measured)
                trials = whole, whole if worse else trials[1]
                facts = probe.sized(trials[1].model)
            result, reordered = trials[1].model, trials[1] is not trials[0]
            after = default_peak(result, facts) if reordered or model.control_edges else before
            fused = [trial.estimated for trial in trials]
            measured = [trial.measured.peak if trial.measured else None for trial in trials]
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
        )
        return Outcome(result, report)

    def _footprint(self, model: Model, facts: Facts) -> Footprint:
        buffers = footprint(model, facts)
        return buffers if self.pin else buffers.following_file()

    def _of_branch(self, branch: Model, context: PassContext) -> Model:
        done = self.apply(branch, context)
        return done.model if done.report.reordered else branch

"""The pass that lowers memory. `topo --mem-efficient` and `recompute` are presets of `fit`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from graphcut.analysis.order import best_order, default_peak
from graphcut.analysis.timeline import Timeline, build_timeline
from graphcut.errors import InputError
from graphcut.ir.contract import Contract
from graphcut.ir.hidden import is_hidden
from graphcut.ir.model import Model
from graphcut.ir.pins import body_pins
from graphcut.measure.process import process_costs
from graphcut.passes.memory import obstacle
from graphcut.passes.memory.methods import METHODS, Goal, Limits, Solution
from graphcut.passes.memory.recompute import Costs
from graphcut.passes.memory.report import MemoryReport
from graphcut.passes.memory.search import Search
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.units import show_size

#: A process's growth comes in steps, so only this much more is worth a warning.
_GROWS_MORE, _GROWTH_STEP = 1.1, 8 << 20
#: The share of the effort for the search on the graph as written, which only serves the report.
_REPORT_EFFORT = 1 / 3
#: A slower plan is named if its estimate is below this share of the peak, and it adds at most this
#: share of the time.
_MUCH_LOWER, _WORTH_NAMING = 0.75, 2.0


@dataclass(frozen=True)
class LowerMemory:
    #: The key of its report.
    key: str
    limits: Limits
    goal: Goal
    #: Whether a process with default options is measured, besides the peak.
    whole_process: bool = True
    #: Why slices are not used, if a sliced result has failed its check.
    inexact: str | None = None

    @property
    def name(self) -> str:
        return {"memory": "reorder", "recomputed": "recompute"}.get(self.key, self.key)

    @classmethod
    def ordering(cls, pin: bool, effort: float, whole_process: bool = True) -> LowerMemory:
        return cls("memory", Limits(frozenset({"order"}), pin, effort), Goal(), whole_process)

    @classmethod
    def recomputing(
        cls, budget: int | None, forward_output: str | None, costs: Costs, pin: bool, effort: float
    ) -> LowerMemory:
        limits = Limits(
            frozenset({"recompute"}), pin, effort, forward_output=forward_output, costs=costs
        )
        return cls("recomputed", limits, Goal(budget))

    def apply(self, model: Model, context: PassContext) -> Outcome[MemoryReport]:
        budget, orders_only = self.goal.budget, self.limits.use == {"order"}
        if not orders_only:  # a stale declaration would steer the nodes that are added
            model = context.probe.types.restated(model)
        search = Search(model, context, self.limits, self.goal)
        if search.recomputing and self.key == "recomputed":
            _ = search.recomputing.front  # a wrong --forward-output should show in any case
        best = search.lowest() if budget is None else search.within(budget)
        report = self._report(model, context, search, best)
        if self.key == "memory":
            report = self._with_bounds(report, model, context, search, best)
        elif line := self._timeline(best, context):
            report = self._with_obstacle(report, model, search, best, line)
        if budget is not None and best.peak > budget:
            raise self._refusal(report, best)
        if self.whole_process and search.original.trial.measured and best.trial.measured:
            report = self._with_process(report, context, search.original, best)
        contract = Contract(slice_counts=frozenset(region.slices for region in best.regions))
        fallback = partial(self._without_slices, model, context) if best.regions else None
        return Outcome(
            best.trial.model, report, contract, fallback if len(self.limits.use) > 1 else None
        )

    def _without_slices(
        self, model: Model, context: PassContext, difference: str
    ) -> Outcome[MemoryReport]:
        """Slices sum in another order, which an ill-conditioned or quantised model amplifies."""
        cause = f"in slices, the result differs by more than the tolerance: {difference}"
        context.warn(
            f"{cause}\nso nothing is sliced; --rtol, --atol or --min-cosine can allow that"
        )
        limits = replace(self.limits, use=self.limits.use - {"chunk"})
        return replace(self, limits=limits, inexact=cause).apply(model, context)

    def _report(
        self, model: Model, context: PassContext, search: Search, best: Solution
    ) -> MemoryReport:
        probe, before, after = context.probe, search.original.trial, best.trial
        fuses = self.limits.pin and (not probe.provider or probe.provider.writes_graph)
        estimates = before.estimated, after.estimated
        if self.key == "recomputed":
            as_written = search.buffers.default_peak()
            estimates = as_written, best.as_written or as_written
        lines = {"before": before.timeline, "after": after.timeline}
        on_target = after.measured and not probe.target
        recomputes = search.recomputing and (best.copies or self.key == "recomputed")
        return MemoryReport(
            _key=self.key,
            dims=probe.dims,
            provider=self.limits.device.name if self.key == "fit" else None,
            measured_on=probe.provider.kind if probe.provider and after.measured else None,
            budget=self.goal.budget,
            within_budget=True if self.goal.budget is not None and on_target else None,
            max_slowdown=self.goal.max_slowdown,
            used=[method for method in METHODS if method in best.used],
            reordered=bool(best.used),
            pins=len(after.model.pins) + body_pins(after.model.proto),
            regions=list(best.regions),
            copies=best.copies,
            blocks=search.recomputing.front.blocks if recomputes and search.recomputing else 0,
            costs=self.limits.costs,
            hidden_shapes=is_hidden(after.model) and not is_hidden(model),
            estimated_before=estimates[0],
            estimated_after=estimates[1],
            added_time=best.added_time,
            fused_before=before.estimated if fuses else None,
            fused_after=after.estimated if fuses else None,
            unknown_sizes=search.buffers.unknown,
            measured_before=before.peak if before.measured else None,
            measured_after=after.peak if after.measured else None,
            slowdown=best.slowdown,
            weight_bytes_before=model.weight_bytes(),
            weight_bytes_after=after.model.weight_bytes(),
            cut_short=bool(search.chunking and search.chunking.cut_short),
            curve=search.recomputing.curve()
            if self.key == "recomputed" and search.recomputing
            else search.curve(),
            _timelines={name: line for name, line in lines.items() if line},
        )

    def _with_bounds(
        self,
        report: MemoryReport,
        model: Model,
        context: PassContext,
        search: Search,
        best: Solution,
    ) -> MemoryReport:
        """Add the estimates of the graph as written, on which orders can be proved optimal."""
        before, after, result = report.estimated_before, report.estimated_after, best.trial.model
        found = best_order(model, search.buffers, self.limits.effort * _REPORT_EFFORT)
        if self.limits.pin:
            before = after = default_peak(model, context.probe.sized(model))
            if best.used or model.control_edges:
                # A permutation has the facts of `model`, and a large graph is spared their inference.
                permutes = not (is_hidden(result) or model.index.bodies)
                after = default_peak(result, context.probe.sized(model if permutes else result))
        return replace(
            report,
            estimated_before=before,
            estimated_after=after,
            best_found=min(found.peak, after),
            lower_bound=min(found.bound, after),
            optimal=after <= found.bound and not report.unknown_sizes,
        )

    def _timeline(self, best: Solution, context: PassContext) -> Timeline:
        result = best.trial.model
        order = None if self.limits.pin else result.index.order
        return best.trial.timeline or build_timeline(result, context.probe.sized(result), order)

    def _with_obstacle(
        self, report: MemoryReport, model: Model, search: Search, best: Solution, line: Timeline
    ) -> MemoryReport:
        largest, slow = obstacle.largest_at_peak(model, line), search.too_slow
        spent = max(best.added_time, (best.slowdown or 1) - 1, (self.goal.max_slowdown or 1) - 1)
        slower = (p for p in report.curve if spent < p.added_time <= _WORTH_NAMING)
        lower = next((p for p in slower if p.peak_bytes < best.peak * _MUCH_LOWER), None)
        if self.inexact:
            reason: str | None = f"accuracy: {self.inexact}"
        elif slow and slow.peak < best.peak:
            reason = (
                f"time: a plan of {show_size(slow.peak)} took {slow.slowdown:.2f} times as long; "
                "raise --max-slowdown to allow it"
            )
        elif lower and self.goal.budget is None:
            reason = (
                f"time: an estimated {show_size(lower.peak_bytes)} would take "
                f"{1 + lower.added_time:.2f} times as long; --budget asks for it"
            )
        else:
            reason = obstacle.in_the_graph(model, line) if self.key == "fit" else None
        if largest and not reason:
            reason = f"'{largest.name}' ({show_size(largest.bytes)}) is still whole at the peak"
        name, size = (largest.name, largest.bytes) if largest else (None, None)
        return replace(report, largest_tensor=name, largest_tensor_bytes=size, obstacle=reason)

    def _with_process(
        self, report: MemoryReport, context: PassContext, original: Solution, best: Solution
    ) -> MemoryReport:
        old, new = process_costs(context.probe, original.trial.model, best.trial.model)
        if not (old and new):
            return report
        if old.growth and (new.growth or 0) > old.growth * _GROWS_MORE + _GROWTH_STEP:
            context.warn("the peak is lower, but a process with default options grew by more")
        return replace(
            report,
            growth_before=old.growth,
            growth_after=new.growth,
            seconds_before=old.seconds,
            seconds_after=new.seconds,
        )

    def _refusal(self, report: MemoryReport, best: Solution) -> InputError:
        how = "measured" if best.trial.measured else "estimated"
        lines = [
            f"no plan fits the budget of {show_size(self.goal.budget)}",
            f"the lowest found is {best.peak} bytes ({show_size(best.peak)}), as {how}",
            f"what stops it: {report.obstacle}" * bool(report.obstacle),
            "the search was cut short; --effort 4 looks further" * report.cut_short,
        ]
        return InputError("\n".join(filter(None, lines)))

"""The pass that lowers memory. `topo --mem-efficient` and `recompute` are presets of `fit`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from graphcut.analysis.order import best_order, default_peak
from graphcut.analysis.timeline import Timeline, build_timeline
from graphcut.errors import InputError
from graphcut.ir.contract import Contract
from graphcut.ir.hidden import is_hidden
from graphcut.ir.model import Model
from graphcut.ir.pins import body_pins
from graphcut.measure.timing import Comparison, in_turn
from graphcut.passes.memory import obstacle
from graphcut.passes.memory.methods import METHODS, Goal, Limits, Solution
from graphcut.passes.memory.process_figures import (
    TIMEABLE,
    with_other_sizes,
    with_process,
    with_times,
)
from graphcut.passes.memory.recompute import Costs
from graphcut.passes.memory.report import MemoryReport
from graphcut.passes.memory.search import Search
from graphcut.passes.memory.weights.method import Weights
from graphcut.passes.memory.weights.plain import has_data_file, stored_as, with_constant_weights
from graphcut.passes.memory.whole import WholeProcess
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.storage.write import Storage
from graphcut.units import show_size

#: The share of the effort for the search on the graph as written, which only serves the report.
_REPORT_EFFORT = 1 / 3
#: A slower plan is named if its estimate is below this share of the peak, and it adds at most this
#: share of the time.
_MUCH_LOWER, _WORTH_NAMING = 0.75, 2.0
#: The share of the added time allowed that an estimate may take.
_TIME_MARGIN = 0.85
#: A measured time this far above the limit is no noise, but a wrong estimate.
_NOISE = 1.1
#: After a wrong estimate, the next plans may add these shares of its time.
_QUICKER = (0.4, 0.0)


@dataclass(frozen=True)
class LowerMemory:
    #: The key of its report.
    key: str
    limits: Limits
    goal: Goal
    #: Whether a process with default options is measured, besides the peak.
    whole_process: bool = True
    #: How the result's weights will be written.
    storage: Storage = "keep"
    #: The command that fits this model at these sizes, to which advice adds its flags.
    command: str = ""
    #: Why a method is not used, if an earlier result has failed its check.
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
        given = model
        if self.limits.use != {"order"}:  # a stale declaration would steer the nodes that are added
            model = context.probe.types.restated(model)
        maps, as_given = self._maps_weights(model), model
        if maps or not self.limits.device.is_host:
            model = with_constant_weights(model)
        model = stored_as(model, self.storage)
        # Without a limit on memory, short inputs must stay quick, which takes more nodes.
        forms = replace(self.limits.forms, lean=self.goal.max_memory is not None)
        search = Search(model, context, replace(self.limits, forms=forms))
        if search.recomputing and self.key == "recomputed":
            _ = search.recomputing.front  # a wrong --forward-output should show in any case
        short = self.goal.max_memory is None
        weights = Weights(model, context, self.limits, short) if maps else None
        whole = WholeProcess(search, weights, context, model is as_given, self.goal.max_memory)
        best, times, too_slow = self._confirmed(search, whole, maps, context)
        report = self._report(model, context, search, best)
        if self.whole_process:
            report = with_times(report, best, times, context)
            if self.limits.device.is_host:
                report = with_process(report, whole, best, self.command * self._can_map(), context)
        if self.key == "memory":
            report = self._with_bounds(report, model, context, search, best)
        elif line := self._timeline(report, best, context):
            report = self._with_obstacle(report, model, best, too_slow, line)
        self._refuse_if_over(report, best)
        if self.key == "fit" and best.used and best.cost:
            report = with_other_sizes(report, whole.given, best, context)
        contract = Contract(slice_counts=frozenset(region.slices for region in best.regions))
        fallback = None
        if best.regions and len(self.limits.use) > 1:
            fallback = partial(self._without_slices, given, context)
        elif best.weights and (best.weights.unpacked_bytes or best.weights.divided):
            fallback = partial(self._packed_only, given, context)
        return Outcome(best.trial.model, report, contract, fallback)

    def _can_map(self) -> bool:
        return "weights" in self.limits.use and self.limits.device.is_host and self.limits.pin

    def _maps_weights(self, model: Model) -> bool:
        """An inline model stays one file, unless a flag asks for more."""
        if not self._can_map() or self.storage == "inline":
            return False
        asked = self.storage == "external" or self.goal.max_memory is not None
        return asked or has_data_file(model)

    def _confirmed(
        self, search: Search, whole: WholeProcess, maps: bool, context: PassContext
    ) -> tuple[Solution, Comparison | None, Comparison | None]:
        """Return the plan that the estimates choose, its times, and those of any that was too slow.

        The clock overrules the estimates only where it is far from them on a quiet machine.
        """
        limit = self.goal.max_slowdown or math.inf
        spare, too_slow = (limit - 1) * _TIME_MARGIN, None
        for quicker in (*_QUICKER, None):
            best = self._best(search, whole, maps, spare)
            if not self.whole_process:
                return best, None, None
            best = whole.original if best is search.original else whole.measured(best)
            if not (best.cost and (before := whole.given.cost)):
                return best, None, too_slow
            times = Comparison(before.time, best.cost.time)
            if times.after.seconds < TIMEABLE or not best.used:
                break
            if times.ratio > limit and not (times.disturbed and times.is_long):
                times = in_turn(
                    context.probe, whole.given.trial.model, best.trial.model, times, limit
                )
            if times.ratio <= limit * _NOISE or times.disturbed or quicker is None:
                break
            spare, too_slow = min(spare, best.added_time) * quicker, times
        return best, times, too_slow

    def _best(self, search: Search, whole: WholeProcess, maps: bool, spare: float) -> Solution:
        goal = self.goal
        if goal.max_memory is not None:
            return whole.within(spare, goal.budget)
        if maps:
            return whole.lowest(spare, goal.budget)
        return search.lowest(spare) if goal.budget is None else search.within(goal.budget, spare)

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

    def _packed_only(
        self, model: Model, context: PassContext, difference: str
    ) -> Outcome[MemoryReport]:
        """Unpacked and divided weights lose fusions, and are read by other kernels."""
        cause = (
            f"with unpacked weights, the result differs by more than the tolerance: {difference}"
        )
        context.warn(
            f"{cause}\nso they stay constant; --rtol, --atol or --min-cosine can allow that"
        )
        limits = replace(self.limits, packed_only=True)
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
            reordered=bool(set(best.used) - {"weights"}),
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
            max_memory=self.goal.max_memory,
            weights=best.weights,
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

    def _timeline(self, report: MemoryReport, best: Solution, context: PassContext) -> Timeline:
        """Return the result's timeline as a page draws it: measured only if the original's is too."""
        if len(report._timelines) == 2:
            return report._timelines["after"]
        result = best.trial.model
        order = None if self.limits.pin else result.index.order
        return build_timeline(result, context.probe.sized(result), order)

    def _with_obstacle(
        self,
        report: MemoryReport,
        model: Model,
        best: Solution,
        too_slow: Comparison | None,
        line: Timeline,
    ) -> MemoryReport:
        largest = obstacle.largest_at_peak(model, line)
        spent = max(best.added_time, (report.slowdown or 1) - 1, (self.goal.max_slowdown or 1) - 1)
        slower = (p for p in report.curve if spent < p.added_time <= _WORTH_NAMING)
        lower = next((p for p in slower if p.peak_bytes < best.peak * _MUCH_LOWER), None)
        if self.inexact:
            reason: str | None = f"accuracy: {self.inexact}"
        elif too_slow:
            reason = (
                f"time: a lower plan took {too_slow.ratio:.2f} times as long; "
                "raise --max-slowdown to allow it"
            )
        elif lower and self.goal.budget is None and self.goal.max_slowdown:
            reason = (
                f"time: a peak of about {show_size(lower.peak_bytes)} is estimated to take "
                f"{1 + lower.added_time:.2f} times as long; raise --max-slowdown to allow it"
            )
        else:
            device = self.limits.forms.device
            reason = obstacle.in_the_graph(model, line, device) if self.key == "fit" else None
        if largest and not reason:
            reason = (
                f"'{largest.name}' ({show_size(largest.bytes)}) is still whole at the result's peak"
            )
        name, size = (largest.name, largest.bytes) if largest else (None, None)
        return replace(report, largest_tensor=name, largest_tensor_bytes=size, obstacle=reason)

    def _refuse_if_over(self, report: MemoryReport, best: Solution) -> None:
        budget, limit, process = self.goal.budget, self.goal.max_memory, report.process_after
        if budget is not None and best.peak > budget:
            wanted, lowest, measured = (
                f"the budget of {show_size(budget)}",
                best.peak,
                bool(best.trial.measured),
            )
            cause = report.obstacle
        elif limit is not None and process and process.private_bytes + best.varies_by > limit:
            wanted, lowest, measured = (
                f"in {show_size(limit)}",
                process.private_bytes + best.varies_by,
                process.measured,
            )
            cause = obstacle.in_the_process(report, process, self._why_unmapped())
        else:
            return
        how = "measured" if measured else "estimated"
        lines = [
            f"no plan fits {wanted}",
            f"the lowest found is {lowest} bytes ({show_size(lowest)}), as {how}",
            f"what stops it: {cause}" * bool(cause),
            "the search was cut short; --effort 4 looks further" * report.cut_short,
        ]
        raise InputError("\n".join(filter(None, lines)))

    def _why_unmapped(self) -> str | None:
        if "weights" not in self.limits.use:
            return "--use leaves out weights"
        if self.storage == "inline":
            return "--inline keeps them from being mapped"
        return None if self.limits.pin else "--no-pin keeps them from being mapped"

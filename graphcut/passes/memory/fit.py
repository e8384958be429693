"""Fitting a model into less memory, by ordering, chunking and recomputing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphcut.analysis.chunk.style import Style
from graphcut.analysis.timeline import Tensor, build_timeline
from graphcut.errors import InputError
from graphcut.ir import hidden
from graphcut.ir.model import Model
from graphcut.measure.process import process_costs
from graphcut.passes.memory.methods import Candidate, Limits
from graphcut.passes.memory.report import FitReport
from graphcut.passes.memory.search import Search
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.units import show_size

METHODS = ("order", "chunk", "recompute")
#: A process's growth comes in steps, so only this much more is worth a warning.
_GROWS_MORE, _GROWTH_STEP = 1.1, 8 << 20

#: A Loop's result gets its own name within this many nodes, which join its slices.
_JOIN_STEPS = 4


@dataclass(frozen=True)
class Fit:
    name: ClassVar[str] = "fit"
    budget: int | None = None
    #: Only a budget goes without.
    max_slowdown: float | None = None
    use: frozenset[str] = frozenset(METHODS)
    #: The types of the ops that must not be added.
    forbidden: frozenset[str] = frozenset()
    pin: bool = True
    effort: float = 1.0

    def apply(self, model: Model, context: PassContext) -> Outcome[FitReport]:
        probe, budget = context.probe, self.budget
        model = probe.types.restated(model)
        order = "order" in self.use and not (self.pin and "Size" in self.forbidden)
        hide = self.pin and not self.forbidden & hidden.OPS
        limits = Limits(order, hide, self.pin, Style(self.forbidden), self.effort)
        search = Search(model, context, limits, self.use, self.max_slowdown)
        before, best = search.original, search.lowest() if budget is None else search.within(budget)
        result, largest = (
            best.trial.model,
            _largest_at_peak(model, best.trial.model, context, self.pin),
        )
        if budget is not None and best.peak > budget:
            raise self._refusal(budget, best, search.too_slow, largest)
        slow = search.too_slow if search.too_slow and search.too_slow.peak < best.peak else None
        if slow and budget is None:
            context.warn(
                f"a plan of {show_size(slow.peak)} took {slow.slowdown:.2f} times as long, which is "
                "over --max-slowdown or too near it; raise that to allow the plan"
            )
        ran = before.trial.measured and best.trial.measured
        old, new = process_costs(probe, before.trial.model, result) if ran else (None, None)
        if (
            old
            and new
            and old.growth
            and (new.growth or 0) > old.growth * _GROWS_MORE + _GROWTH_STEP
        ):
            context.warn("the peak is lower, but a process with default options grew by more")
        report = FitReport(
            dims=probe.dims,
            budget=budget,
            within_budget=True if budget is not None and best.trial.measured else None,
            max_slowdown=self.max_slowdown,
            used=[method for method in METHODS if method in best.used],
            regions=list(best.regions),
            copies=best.copies,
            hidden_shapes=hidden.is_hidden(result) and not hidden.is_hidden(model),
            estimated_before=before.trial.estimated,
            estimated_after=best.trial.estimated,
            added_time=best.added_time,
            measured_before=before.peak if before.trial.measured else None,
            measured_after=best.peak if best.trial.measured else None,
            slowdown=best.slowdown,
            growth_before=old and old.growth,
            growth_after=new and new.growth,
            seconds_before=old and old.seconds,
            seconds_after=new and new.seconds,
            weight_bytes_before=model.weight_bytes(),
            weight_bytes_after=result.weight_bytes(),
            largest_tensor=largest.name if largest else None,
            largest_tensor_bytes=largest.bytes if largest else None,
            curve=search.curve(),
            _vetoed=slow is not None,
        )
        return Outcome(result, report)

    def _refusal(
        self, budget: int, best: Candidate, slow: Candidate | None, largest: Tensor | None
    ) -> InputError:
        how = "measured" if best.trial.measured else "estimated"
        limited = f" within --max-slowdown {self.max_slowdown:g}" if slow else ""
        lines = [
            f"no plan fits the budget of {show_size(budget)}{limited}",
            f"the least possible is {best.peak} bytes ({show_size(best.peak)}), as {how}",
        ]
        if slow and slow.peak <= budget:
            lines.append(f"a plan that fits took {slow.slowdown:.2f} times as long")
        elif largest:
            lines[-1] += f"; the tensor in the way is '{largest.name}' ({show_size(largest.bytes)})"
        return InputError("\n".join(lines))


def _largest_at_peak(
    source: Model, result: Model, context: PassContext, pin: bool
) -> Tensor | None:
    """Return the largest of the source's tensors that is whole at the result's estimated peak."""
    line = build_timeline(result, context.probe.sized(result), None if pin else result.index.order)
    step = line.bytes.index(line.peak) if line.bytes else 0
    near = (t for t in line.tensors if t.first <= step + _JOIN_STEPS and step <= t.last and t.bytes)
    return next((t for t in near if t.name.partition(".recompute")[0] in source.index.ids), None)

"""The memory search: for the lowest peak in a given time, and the quickest within a budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from graphcut.analysis.footprint import Footprint, footprint
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.passes.keep_best import History, keep_best, pareto_front
from graphcut.passes.memory.chunk.method import Chunking
from graphcut.passes.memory.hide import hidden_if_lower_inside
from graphcut.passes.memory.methods import (
    Limits,
    Method,
    Proposal,
    Recomputing,
    Solution,
)
from graphcut.passes.memory.order import Reorder
from graphcut.passes.memory.report import TradeOff
from graphcut.passes.memory.steer import Measured, trial_of
from graphcut.passes.pin import UnenforcedError
from graphcut.passes.pipeline import PassContext

#: Makes a candidate when it is called, as that takes sessions.
Attempt = Callable[[], Solution | None]

#: The shares of the best peak so far that a plan's estimate, and then its measurement, must beat.
_PROMISING, _WORTH = 0.85, 0.95
#: Skip reordering once the peak is halved.
_BEYOND_ORDERING = 0.5
#: The plans written for one method. Each takes several sessions.
_TRIES = 3
#: A plan that fills less than this share of the budget has more slices or copies than it needs.
_LOOSE = 0.8


class Search:
    """Lowers the peak of activations. Times are estimates, so the same input gives the same plan.

    `spare` is the share of a run's time that a plan may add.
    """

    def __init__(self, model: Model, context: PassContext, limits: Limits) -> None:
        self.model, self._context, self._limits = model, context, limits
        self.chunking = Chunking(model, context, limits) if "chunk" in limits.use else None
        self.recomputing = (
            Recomputing(model, context, limits) if "recompute" in limits.use else None
        )
        #: Where only one method is asked for, smaller gains are worth having.
        self._promising = _PROMISING if len(limits.use - {"weights"}) > 1 else _WORTH
        self._curve: list[TradeOff] = []
        self._written: dict[object, Solution | None] = {}

    @cached_property
    def buffers(self) -> Footprint:
        buffers = footprint(self.model, self._context.probe.sized(self.model))
        return buffers if self._limits.pin else buffers.following_file()

    @cached_property
    def _orders(self) -> tuple[Measured, Measured]:
        limits = self._limits
        return Reorder(limits.pin, limits.effort, limits.hide).trials(self.model, self._context)

    @cached_property
    def original(self) -> Solution:
        if not self._limits.pin:
            return Solution(Measured(self.model.with_pins(()), self.buffers.default_peak(), None))
        if self._limits.use == {"order"} and self._limits.order:  # which measures it anyway
            return Solution(self._orders[0])
        return Solution(trial_of(self.model, self._context))

    def curve(self) -> list[TradeOff]:
        """Return the Pareto front of the estimates of all plans found."""
        points = sorted(self._curve, key=lambda point: (point.added_time, point.peak_bytes))
        return pareto_front(points, lambda new, last: new.peak_bytes < last.peak_bytes)

    def lowest(self, spare: float) -> Solution:
        """Return the lowest peak within the slowdown allowed."""

        def propose(history: History[Solution]) -> Iterator[Attempt]:
            as_written = math.inf
            if self.chunking:
                yield from self._lowest_of(self.chunking, spare, history)
                as_written = self.chunking.curve()[0].peak_bytes
            if self.recomputing and self._largest_step < history.best.peak * self._promising:
                yield from self._lowest_of(self.recomputing, spare, history)
                if (
                    history.best.copies
                    and self._largest_step > history.best.peak * _BEYOND_ORDERING
                ):
                    yield partial(self._both, spare, history.best.peak * self._promising)
            if history.best.peak > min(self.original.peak, as_written) * _BEYOND_ORDERING:
                yield self._ordered

        def better(new: Solution, best: Solution) -> bool:
            if best.added_time and not new.added_time:  # an order alone is worth a little more
                return new.peak * _WORTH <= best.peak
            return new.peak < best.peak * (_WORTH if new.added_time else 1)

        return keep_best(self.original, propose, self._checked, better)

    def _lowest_of(
        self, method: Method[Any], spare: float, history: History[Solution]
    ) -> Iterator[Attempt]:
        """Propose the lowest plan that should be quick enough, if it promises a gain."""
        if isinstance(method, Recomputing) and spare == math.inf:
            spare = method.one_more_sweep
        self._curve += method.curve()
        if spare <= 0 or not (proposal := method.lowest(spare)):
            return
        # The estimate of the original is on the plan's scale, and its measurement may not be.
        unchanged = method.curve()[0].peak_bytes
        known = unchanged if history.best is self.original else min(history.best.peak, unchanged)
        if proposal.estimate.peak_bytes <= known * self._promising or self.model.index.bodies:
            yield partial(self._write, method, proposal)

    def _write(self, method: Method[Any], proposal: Proposal[Any]) -> Solution | None:
        """Write a plan, once. Only in a model with bodies does its limit say more than its estimate."""
        if self.model.index.bodies:
            return method.write(proposal)
        if (key := (type(method), proposal.estimate)) not in self._written:
            self._written[key] = method.write(proposal)
        return self._written[key]

    def options(self) -> list[TradeOff]:
        """Return peaks that `within` should reach, the quickest first and the original's at their head."""
        peak = self.original.peak
        found = [TradeOff(peak, 0)]
        methods: list[Method[Any]] = [self.chunking] if self.chunking else []
        if self._largest_step < self.buffers.default_peak() * _BEYOND_ORDERING:
            methods += [self.recomputing] if self.recomputing else []
            if ordered := self._checked(self._ordered):
                found.append(TradeOff(ordered.peak, 0))
        for method in methods:
            self._curve += method.curve()
            found += [point for point in method.curve()[1:] if point.peak_bytes < peak]
        found.sort(key=lambda point: (point.added_time, -point.peak_bytes))
        return pareto_front(found, lambda new, last: new.peak_bytes < last.peak_bytes)

    def within(self, budget: int, spare: float = math.inf) -> Solution:
        """Return the quickest candidate that fits or, if none does, the lowest."""

        def propose(history: History[Solution]) -> Iterator[Attempt]:
            if history.best.peak <= budget:
                return
            # Fusions can halve the estimate of one node, but not much more.
            ordering_may_do = self._largest_step * _BEYOND_ORDERING <= budget
            if ordering_may_do:
                yield self._ordered
                if history.best.peak <= budget:
                    return
            methods: list[Method[Any]] = [self.chunking] if self.chunking else []
            if self.recomputing and (ordering_may_do or not methods):
                methods.append(self.recomputing)
            for method in sorted(methods, key=partial(_time_to_fit, budget)):
                self._curve += method.curve()
                yield from self._within_of(method, budget, spare, history)
                if history.best.peak <= budget:
                    return
            yield partial(self._both, spare, budget)
            if history.best is self.original and not ordering_may_do:
                yield self._ordered

        def better(new: Solution, best: Solution) -> bool:
            if new.added_time > spare:
                return False
            if best.peak <= budget:
                return new.peak <= budget and new.added_time < best.added_time
            return new.peak < best.peak

        return keep_best(self.original, propose, self._checked, better)

    def _within_of(
        self, method: Method[Any], budget: int, spare: float, history: History[Solution]
    ) -> Iterator[Attempt]:
        """Aim at the budget, and correct the aim by each measurement. The lowest plan comes last."""
        quick = [point for point in method.curve() if point.added_time <= spare] or method.curve()[
            :1
        ]
        least, aim = quick[-1].peak_bytes, float(budget)
        tried: list[Proposal[Any]] = []
        for left in reversed(range(_TRIES + 1)):
            fits = history.best.peak <= budget
            proposal = method.within(max(aim, least) if left or fits else least)
            if not proposal or (proposal.estimate in (p.estimate for p in tried) and aim <= least):
                return
            tried.append(proposal)
            yield partial(self._write, method, proposal)
            if not (last := history.last):
                aim = least
            elif last.peak > budget and not fits:
                planned = max(proposal.estimate.peak_bytes, min(aim, last.trial.estimated))
                aim = min(aim, planned) * budget / last.peak * _WORTH
            elif not fits and last.peak < budget * _LOOSE:
                aim = last.trial.estimated * budget / last.peak * _WORTH
            else:
                return

    @cached_property
    def _largest_step(self) -> int:
        """The bytes that one node reads and writes at most, which only slices can lower."""
        problem = self.buffers.problem()
        return max(
            (
                sum(problem.size[b] for b in {*made, *used} if b != overwritten)
                for made, used, overwritten in zip(
                    problem.makes, problem.uses, problem.in_place, strict=True
                )
            ),
            default=0,
        )

    def unpooled(self, solution: Solution) -> Solution:
        """Return it with hidden shapes, if its outputs make the peak and the rest then takes less."""
        if not (self._limits.hide and self._limits.order):
            return solution
        if (key := solution.trial.model) not in self._written:
            trial = hidden_if_lower_inside(solution.trial, self._context)
            hidden = replace(solution, trial=trial, used=(*solution.used, "order"))
            self._written[key] = solution if trial is solution.trial else hidden
        return self._written[key] or solution

    def _ordered(self) -> Solution | None:
        if not self._limits.order:
            return None
        before, after = self._orders
        return Solution(after, ("order",)) if after.peak < before.peak else None

    def _both(self, allowed: float, goal: float) -> Solution | None:
        """Return the lowest plan of recomputing, chunked in the time left, if that nears `goal`."""
        if not (self.chunking and self.recomputing and (first := self.recomputing.lowest(allowed))):
            return None
        chunking = Chunking(self.recomputing.plain(first), self._context, self._limits)
        if allowed == math.inf:
            second = chunking.within(max(goal, chunking.curve()[-1].peak_bytes))
        else:
            second = chunking.lowest(allowed - first.estimate.added_time)
            second = second if second and second.estimate.peak_bytes < goal else None
        if not second or not (found := chunking.write(second)):
            return None
        added, copies = (
            found.added_time + first.estimate.added_time,
            self.recomputing.copies(first),
        )
        return replace(found, used=(*found.used, "recompute"), added_time=added, copies=copies)

    def _checked(self, attempt: Attempt) -> Solution | None:
        """Make a candidate, unless it does not run or adds an op that is forbidden."""
        before, found = self.original.trial, None
        with suppress(UnenforcedError):
            found = attempt()
        if not found or (before.measured and not found.trial.measured):
            return None
        old, new = (
            {n.op_type for n in walk.all_nodes(t.model.as_written())} for t in (before, found.trial)
        )
        return None if (new - old) & self._limits.forms.forbidden else found


def _time_to_fit(budget: int, method: Method[Any]) -> float:
    proposal = method.within(budget)
    return proposal.estimate.added_time if proposal else math.inf

"""The two searches of `fit`: the lowest peak in a given time, and the quickest within a budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from graphcut.analysis.footprint import footprint
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.measure.process import slowdown
from graphcut.passes.keep_best import History, keep_best
from graphcut.passes.memory.methods import (
    Candidate,
    Chunking,
    Limits,
    Method,
    Proposal,
    Recomputing,
)
from graphcut.passes.memory.order import Reorder
from graphcut.passes.memory.steer import Trial, trial_of
from graphcut.passes.pin import UnenforcedError
from graphcut.passes.pipeline import PassContext
from graphcut.passes.reports import TradeOff

#: Makes a candidate when it is called, as that takes sessions.
Attempt = Callable[[], Candidate | None]

#: A plan is written only if its estimate is below this share of the best so far, and is kept only
#: if its measurement is below the next. Slices and copies are not worth less.
_PROMISING, _WORTH = 0.85, 0.95
#: No order gains as much as a plan that has halved the estimate of the best one.
_BEYOND_ORDERING = 0.5
#: The plans written for one method. Each takes several sessions.
_TRIES = 3
#: The share of the added time allowed that a measurement may show.
_TIME_MARGIN = 0.85
#: After a miss, the next plan aims this far inside the limit.
_CAUTION = 0.85
#: A plan that fills less than this share of the budget has more slices or copies than it needs.
_LOOSE = 0.8


class Search:
    def __init__(
        self,
        model: Model,
        context: PassContext,
        limits: Limits,
        use: Collection[str],
        max_slowdown: float | None,
    ) -> None:
        self._model, self._context, self._limits = model, context, limits
        self._max_slowdown = max_slowdown or math.inf
        self._chunking = Chunking(model, context, limits) if "chunk" in use else None
        self._recomputing = Recomputing(model, context, limits) if "recompute" in use else None
        self._buffers = footprint(model, context.probe.sized(model))
        if limits.pin:
            self.original = Candidate(trial_of(model, context))
        else:
            in_file = self._buffers.following_file().default_peak()
            self.original = Candidate(Trial(model.with_pins(()), in_file, None))
        self._curve: list[TradeOff] = []
        #: The lowest of the candidates that were turned down for their time alone.
        self.too_slow: Candidate | None = None

    def curve(self) -> list[TradeOff]:
        """Return the Pareto front of the estimates of all plans found."""
        front: list[TradeOff] = []
        for point in sorted(self._curve, key=lambda point: (point.added_time, point.peak_bytes)):
            if not front or point.peak_bytes < front[-1].peak_bytes:
                front.append(point)
        return front

    def lowest(self) -> Candidate:
        """Return the lowest peak within the slowdown allowed."""

        def propose(history: History[Candidate]) -> Iterator[Attempt]:
            as_written = math.inf
            if self._chunking:
                yield from self._lowest_of(self._chunking, history)
                as_written = self._chunking.curve()[0].peak_bytes
            if self._recomputing and self._largest_step < history.best.peak * _PROMISING:
                yield from self._lowest_of(self._recomputing, history)
                if (
                    history.best.copies
                    and self._largest_step > history.best.peak * _BEYOND_ORDERING
                ):
                    yield partial(
                        self._both, self._max_slowdown - 1, history.best.peak * _PROMISING
                    )
            if history.best.peak > min(self.original.peak, as_written) * _BEYOND_ORDERING:
                yield self._ordered

        def better(new: Candidate, best: Candidate) -> bool:
            if self._is_slow(new):
                return False
            if best.added_time and not new.added_time:  # an order alone is worth a little more
                return new.peak * _WORTH <= best.peak
            return new.peak < best.peak * (_WORTH if new.added_time else 1)

        return keep_best(self.original, propose, self._checked, better)

    def _lowest_of(self, method: Method[Any], history: History[Candidate]) -> Iterator[Attempt]:
        """Propose the lowest plan that should be quick enough, then quicker ones until one is."""
        allowed = spare = self._max_slowdown - 1
        self._curve += method.curve()
        for _ in range(_TRIES):
            if allowed <= 0 or not (proposal := method.lowest(allowed)):
                return
            # The estimate of the original is on the plan's scale, and its measurement may not be.
            unchanged = method.curve()[0].peak_bytes
            known = (
                unchanged if history.best is self.original else min(history.best.peak, unchanged)
            )
            if proposal.estimate.peak_bytes > known * _PROMISING and not self._model.index.bodies:
                return
            yield partial(method.write, proposal)
            if not (last := history.last) or not last.slowdown or not self._is_slow(last):
                return
            allowed = min(allowed, last.added_time) * _CAUTION * spare / (last.slowdown - 1)

    def within(self, budget: int) -> Candidate:
        """Return the quickest candidate that fits or, if none does, the lowest."""

        def propose(history: History[Candidate]) -> Iterator[Attempt]:
            if history.best.peak <= budget:
                return
            # Fusions can halve the estimate of one node, but not much more.
            ordering_may_do = self._largest_step * _BEYOND_ORDERING <= budget
            if ordering_may_do:
                yield self._ordered
                if history.best.peak <= budget:
                    return
            methods: list[Method[Any]] = [self._chunking] if self._chunking else []
            if self._recomputing and (ordering_may_do or not methods):
                methods.append(self._recomputing)
            for method in sorted(methods, key=partial(_time_to_fit, budget)):
                self._curve += method.curve()
                yield from self._within_of(method, budget, history)
                if history.best.peak <= budget:
                    return
            yield partial(self._both, math.inf, budget)
            if history.best is self.original and not ordering_may_do:
                yield self._ordered

        def better(new: Candidate, best: Candidate) -> bool:
            if self._is_slow(new):
                return False
            if best.peak <= budget:
                return new.peak <= budget and new.added_time < best.added_time
            return new.peak < best.peak

        return keep_best(self.original, propose, self._checked, better)

    def _within_of(
        self, method: Method[Any], budget: int, history: History[Candidate]
    ) -> Iterator[Attempt]:
        """Aim at the budget, and correct the aim by each measurement. The lowest plan comes last."""
        least, aim = method.curve()[-1].peak_bytes, float(budget)
        tried: list[Proposal[Any]] = []
        for left in reversed(range(_TRIES + 1)):
            fits = history.best.peak <= budget
            proposal = method.within(max(aim, least) if left or fits else least)
            if not proposal or (proposal.estimate in (p.estimate for p in tried) and aim <= least):
                return
            tried.append(proposal)
            yield partial(method.write, proposal)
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
        problem = self._buffers.problem()
        return max(
            (
                sum(problem.size[b] for b in {*made, *used} if b != overwritten)
                for made, used, overwritten in zip(
                    problem.makes, problem.uses, problem.in_place, strict=True
                )
            ),
            default=0,
        )

    def _ordered(self) -> Candidate | None:
        limits = self._limits
        if not limits.order:
            return None
        before, after = Reorder(limits.pin, limits.effort, limits.hide).trials(
            self._model, self._context
        )
        return Candidate(after, ("order",)) if after.peak < before.peak else None

    def _both(self, allowed: float, goal: float) -> Candidate | None:
        """Return the lowest plan of recomputing, chunked in the time left, if that nears `goal`."""
        if not (
            self._chunking and self._recomputing and (first := self._recomputing.lowest(allowed))
        ):
            return None
        chunking = Chunking(self._recomputing.plain(first), self._context, self._limits)
        if allowed == math.inf:
            second = chunking.within(max(goal, chunking.curve()[-1].peak_bytes))
        else:
            second = chunking.lowest(allowed - first.estimate.added_time)
            second = second if second and second.estimate.peak_bytes < goal else None
        if not second or not (found := chunking.write(second)):
            return None
        added, copies = (
            found.added_time + first.estimate.added_time,
            self._recomputing.copies(first),
        )
        return replace(found, used=(*found.used, "recompute"), added_time=added, copies=copies)

    def _checked(self, attempt: Attempt) -> Candidate | None:
        """Make a candidate, and time it if it lowers the peak and there is a limit to its time."""
        before, found = self.original.trial, None
        with suppress(UnenforcedError):
            found = attempt()
        if not found or (before.measured and not found.trial.measured):
            return None
        old, new = (
            {n.op_type for n in walk.all_nodes(t.model.as_written())} for t in (before, found.trial)
        )
        if (new - old) & self._limits.style.forbidden:
            return None
        if before.measured and found.peak < before.peak and self._max_slowdown < math.inf:
            limit = self._time_limit(found)
            ratio = slowdown(self._context.probe, before.model, found.trial.model, limit)
            found = replace(found, slowdown=ratio)
        if self._is_slow(found) and found.peak < (self.too_slow or self.original).peak:
            self.too_slow = found
        return found

    def _is_slow(self, candidate: Candidate) -> bool:
        return (candidate.slowdown or 0) > self._time_limit(candidate)

    def _time_limit(self, candidate: Candidate) -> float:
        """Slices and copies must keep a margin, so that the next measurement agrees."""
        margin = _TIME_MARGIN if candidate.added_time else 1
        return 1 + (self._max_slowdown - 1) * margin


def _time_to_fit(budget: int, method: Method[Any]) -> float:
    proposal = method.within(budget)
    return proposal.estimate.added_time if proposal else math.inf

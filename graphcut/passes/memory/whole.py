"""The memory search for a whole process: which activations to slice, and which weights to map."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from graphcut.measure.process import ProcessMemory, process_cost
from graphcut.measure.process_estimate import (
    estimated_process,
    output_bytes,
    run_bytes,
    session_bytes,
)
from graphcut.ort.machine import is_large, machine_memory
from graphcut.passes.keep_best import History, keep_best
from graphcut.passes.memory.methods import Solution
from graphcut.passes.memory.report import TradeOff
from graphcut.passes.memory.search import Attempt, Search
from graphcut.passes.memory.steer import try_model
from graphcut.passes.memory.weights.method import Weights
from graphcut.passes.pipeline import PassContext
from graphcut.plan.weights import Plan

#: The plans that are measured for one limit, before the lowest.
_TRIES = 3
#: A measurement must stay below this share of the limit, so that the next one agrees.
_MARGIN = 0.98
#: The first plan aims at this share of the limit, and each later one at that of the last aim.
_AIM = 0.95
#: A plan that fills less than this share of the limit, and adds more than this share of the time,
#: may be slower than it needs to be.
_LOOSE, _NOTICEABLE = 0.8, 0.03
#: Measurements are rounded up to steps of this factor, so that their noise changes no plan.
_STEP = 1.04
#: A measured run is believed if it is within these factors of its estimate. It can hide in memory
#: that loading has freed.
_RUN_FACTORS = 0.6, 2.5
#: Plans within this factor of the lowest estimate are equal, and the quickest of them is taken.
_EQUAL = 1.03
#: Mapping must save this much to be worth a file in another form, unless a limit asks for it.
_WORTH_MAPPING = 1 << 20


@dataclass(frozen=True)
class _Estimator:
    """The private memory of a plan, corrected by the last measurement."""

    session: float
    outputs: int
    run_factor: float = 1

    def run(self, peak: float, plan: Plan) -> float:
        peak = max(peak + plan.widened, 2 * plan.joined)
        return run_bytes(peak, self.outputs) * self.run_factor

    def total(self, peak: float, plan: Plan) -> float:
        return self.session + plan.private + max(plan.loading, self.run(peak, plan))

    def corrected(self, peak: int, plan: Plan, measured: ProcessMemory) -> _Estimator:
        plain = replace(self, run_factor=1).run(peak, plan)
        least, most = _RUN_FACTORS
        scaled = replace(
            self, run_factor=min(max(_rounded(measured.run_bytes) / (plain or 1), least), most)
        )
        missing = _rounded(measured.private_bytes) - scaled.total(peak, plan)
        return replace(scaled, session=self.session + missing)


def _rounded(size: int) -> float:
    return float(_STEP ** math.ceil(math.log(max(size, 1), _STEP)))


class WholeProcess:
    """Combines the plans of `search` with those for the weights, and measures their processes."""

    def __init__(
        self,
        search: Search,
        weights: Weights | None,
        context: PassContext,
        as_given: bool,
        limit: int | None,
    ) -> None:
        """`as_given` says that the model of `search` stores its weights as the user's file does."""
        self._search, self._weights, self._context = search, weights, context
        self._as_given, self._limit = as_given, limit or math.inf
        self._outputs = output_bytes(search.model, context.probe.sized(search.model))

    def measured(self, solution: Solution) -> Solution:
        """Add the cost of its process, unless that would take more memory than graphcut allows itself."""
        model = solution.trial.model
        if solution.cost:
            return solution
        held = self.memory(solution).weights_bytes
        if is_large(held) and not held <= self._limit <= machine_memory() / 2:
            return solution
        cold = self._limit if solution.weights else 0
        return replace(solution, cost=process_cost(self._context.probe, model, cold))

    def memory(self, solution: Solution) -> ProcessMemory:
        """Return its measured memory, or else an estimate."""
        if solution.cost and solution.cost.memory:
            return solution.cost.memory
        return estimated_process(solution.trial.model, solution.peak, self._outputs)

    def _private(self, solution: Solution) -> int:
        return self.memory(solution).private_bytes

    @cached_property
    def given(self) -> Solution:
        """The user's own file."""
        trial = replace(self._search.original.trial, model=self._context.probe.inputs.model)
        return self.measured(Solution(trial))

    @cached_property
    def original(self) -> Solution:
        """The model that is written if no plan is."""
        original = self._search.original
        return (
            replace(original, cost=self.given.cost) if self._as_given else self.measured(original)
        )

    @cached_property
    def _plans(self) -> Sequence[Plan]:
        return self._weights.plans if self._weights else [Plan(0)]

    @cached_property
    def _estimator(self) -> _Estimator:
        model = self._search.model
        held = session_bytes(model) if self._weights else self.memory(self.original).weights_bytes
        return _Estimator(held, self._outputs)

    def lowest(self, spare: float, budget: int | None) -> Solution:
        """Return the lowest private memory in the time allowed or, with `budget`, at no cost in time."""
        estimate, plans = self._estimator.total, self._plans
        if budget is not None:
            sliced = self._search.within(budget, spare)
            plans = [
                p for p in plans if not (p.time > _NOTICEABLE or p.joined or p.widened)
            ] or plans[:1]
        else:
            pairs = [(p, plan) for p in self._search.options() for plan in plans]
            quick = (pair for pair in pairs if pair[0].added_time + pair[1].time <= spare)
            _, first = _lowest(self._estimator, list(quick) or pairs[:1])
            sliced = self._search.lowest(spare - first.time)
            left = max(spare - sliced.added_time, first.time)
            plans = [plan for plan in plans if plan.time <= left]
        _, plan = _lowest(self._estimator, [(TradeOff(sliced.peak, 0), plan) for plan in plans])
        saved = estimate(sliced.peak, self._plans[0]) - estimate(sliced.peak, plan)
        mapped = self._combined(sliced, plan) if saved >= _WORTH_MAPPING else None
        if mapped and self._private(mapped) < self._private(self.given) * _STEP:
            return mapped
        return self.original if sliced is self._search.original else self.measured(sliced)

    def within(self, spare: float, budget: int | None) -> Solution:
        """Return the quickest candidate that fits or, if none does, the lowest."""
        limit = self._limit

        def fits(solution: Solution) -> bool:
            small = solution.peak <= (math.inf if budget is None else budget)
            return small and self._private(solution) <= limit * _MARGIN

        def propose(history: History[Solution]) -> Iterator[Attempt]:
            estimator, aim, tried = self._estimator, float(limit), set[object]()
            for left in reversed(range(_TRIES + 1)):
                if fits(best := history.best) and not (
                    best.added_time > _NOTICEABLE and self._private(best) < limit * _LOOSE and left
                ):
                    return
                aim = aim * _AIM if left else 0
                sliced, plan = self._chosen(estimator, aim, spare, budget)
                if (key := (id(sliced.trial), plan)) in tried:
                    continue
                tried.add(key)
                yield partial(self._combined, sliced, plan)
                if last := history.last:
                    estimator = estimator.corrected(sliced.peak, plan, self.memory(last))

        def better(new: Solution, best: Solution) -> bool:
            if fits(best):
                return fits(new) and new.added_time < best.added_time
            return fits(new) or self._private(new) < self._private(best)

        start = self.original
        if self._as_given and fits(start):  # sorted and pinned, it is not quite the user's file
            start = self.measured(self._search.original)
        return keep_best(start, propose, lambda attempt: attempt(), better)

    def _chosen(
        self, estimator: _Estimator, aim: float, spare: float, budget: int | None
    ) -> tuple[Solution, Plan]:
        """Return the activations and the weights that should reach `aim` in the least time."""

        def choose(points: Sequence[TradeOff]) -> tuple[TradeOff, Plan]:
            pairs = [(point, plan) for point in points for plan in self._plans]
            quick = [(p, plan) for p, plan in pairs if p.added_time + plan.time <= spare] or pairs[
                :1
            ]
            fitting = [(p, plan) for p, plan in quick if estimator.total(p.peak_bytes, plan) <= aim]
            if not fitting:
                return _lowest(estimator, quick)
            return min(fitting, key=lambda pair: pair[0].added_time + pair[1].cost)

        search, most = self._search, math.inf if budget is None else budget
        point, plan = choose([TradeOff(search.original.peak, 0)])
        if (
            estimator.total(point.peak_bytes, plan) > aim
            or plan.time > _NOTICEABLE
            or point.peak_bytes > most
        ):
            options = search.options()
            point, plan = choose([p for p in options if p.peak_bytes <= most] or options[-1:])
        peak = point.peak_bytes
        while peak < search.original.peak and estimator.total(peak * _STEP + 1, plan) <= aim:
            peak = int(peak * _STEP + 1)  # all the room that the weights leave
        if estimator.total(peak, plan) > aim:  # an order may still gain, which no estimate shows
            peak = min(peak, int(search.original.peak * _LOOSE))
        sliced = search.within(int(min(peak, most)), spare - plan.time)
        reached = TradeOff(sliced.peak, sliced.added_time)
        return sliced, self._with_room(estimator, reached, choose([reached])[1], aim * _LOOSE)

    def _with_room(self, estimator: _Estimator, point: TradeOff, plan: Plan, aim: float) -> Plan:
        """Map more than `plan` does while that costs no time, in case its estimate is too low."""
        as_quick = [other for other in self._plans if other.time <= plan.time]
        roomy = [other for other in as_quick if estimator.total(point.peak_bytes, other) <= aim]
        if roomy:
            return min(roomy, key=lambda other: other.cost)
        return _lowest(estimator, [(point, other) for other in as_quick])[1]

    def _combined(self, sliced: Solution, plan: Plan) -> Solution | None:
        if not self._weights:
            return self.measured(sliced)
        if not (written := self._weights.write(sliced.trial.model, plan)):
            return None
        model, summary = written
        trial = replace(sliced.trial, model=model)
        if plan.widened or plan.joined:  # either changes the activations
            if not (seen := try_model(model, self._context)):
                return None
            trial = (
                seen if seen.measured else replace(trial, estimated=trial.estimated + plan.widened)
            )
        time = sliced.added_time + plan.time
        found = replace(
            sliced, trial=trial, used=(*sliced.used, "weights"), added_time=time, weights=summary
        )
        found = self.measured(replace(found, cost=None))
        return None if self.given.cost and not found.cost else found


def _lowest(estimator: _Estimator, pairs: Sequence[tuple[TradeOff, Plan]]) -> tuple[TradeOff, Plan]:
    totals = [estimator.total(point.peak_bytes, plan) for point, plan in pairs]
    enough = min(totals) * _EQUAL
    equal = (pair for pair, total in zip(pairs, totals, strict=True) if total <= enough)
    return min(equal, key=lambda pair: pair[0].added_time + pair[1].cost)

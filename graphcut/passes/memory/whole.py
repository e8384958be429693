"""The memory search for a whole process: which activations to slice, and which weights to map."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.measure.process import ProcessMemory, process_cost
from graphcut.measure.process_estimate import (
    estimated_process,
    output_bytes,
    run_bytes,
    session_bytes,
)
from graphcut.ort.machine import is_large, machine_memory
from graphcut.passes.keep_best import History, keep_best
from graphcut.passes.memory.hide import inner_peak
from graphcut.passes.memory.methods import Solution
from graphcut.passes.memory.report import TradeOff
from graphcut.passes.memory.search import Attempt, Search
from graphcut.passes.memory.steer import try_model
from graphcut.passes.memory.weights.method import Weights
from graphcut.passes.pipeline import PassContext
from graphcut.plan.weights import Plan

#: A measurement must stay below this share of the limit, so that the next one agrees.
_MARGIN = 0.98
#: The share of the limit that each try aims at. The second has a measurement to go by, and the
#: last is the lowest plan.
_AIMS = (0.94, 0.98, 0.92, 0.0)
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
#: Where a limit is at stake, only those within this one are.
_EQUAL_AT_LIMIT = 1.005
#: Primers leave about this many holes where bodies read packed weights, more or fewer in each process.
_HOLES = 2
#: What the primers of one body take.
_PRIMING = 96 << 10
#: A product is taken to be cut into as many slices as the peak falls by, up to this many.
_MOST_SLICES = 6
#: A plan whose estimate is this far above the limit is not measured, while other tries are left.
_HOPELESS = 1.15
#: The share of the time that slices may add beyond their plan, before the weights are asked.
_DETOUR = 0.1
#: Mapping must save this much to be worth a file in another form, unless a limit asks for it.
_WORTH_MAPPING = 1 << 20


Pair = tuple[TradeOff, Plan]


@dataclass(frozen=True)
class _Estimator:
    """The private memory and the time of a pair of plans, corrected by the last measurement."""

    #: The peak of the original, and the bytes of its outputs.
    whole: int
    outputs: int
    #: What a session takes for the graph, and what was measured beyond all estimates.
    session: float
    missing: float = 0
    run_factor: float = 1
    #: The bodies with matrix products.
    bodies: int = 0

    def run(self, peak: float, plan: Plan) -> float:
        peak = max(peak, plan.joined) + plan.widened + plan.joined
        return run_bytes(peak, self.outputs) * self.run_factor

    def total(self, peak: float, plan: Plan) -> float:
        held = self.session + self.missing + plan.private
        if plan.loading and self.bodies:
            held += _HOLES * plan.loading + _PRIMING * self.bodies
        return held + max(plan.loading, self.run(peak, plan))

    def time(self, point: TradeOff, plan: Plan) -> float:
        slices = min(max(self.whole / (point.peak_bytes or 1), 1), _MOST_SLICES)
        return point.added_time + plan.time + plan.per_slice * (slices - 1)

    def cost(self, pair: Pair) -> float:
        return self.time(*pair) + pair[1].cost - pair[1].time

    def lowest(self, pairs: Sequence[Pair], equal: float = _EQUAL) -> Pair:
        totals = [self.total(point.peak_bytes, plan) for point, plan in pairs]
        enough = min(totals) * equal
        return min(
            (p for p, total in zip(pairs, totals, strict=True) if total <= enough), key=self.cost
        )

    def quickest(self, pairs: Sequence[Pair], aim: float) -> Pair:
        """Return the quickest within `aim` or, if there is none, the lowest."""
        fitting = [pair for pair in pairs if self.total(pair[0].peak_bytes, pair[1]) <= aim]
        return min(fitting, key=self.cost) if fitting else self.lowest(pairs, _EQUAL_AT_LIMIT)

    def pairs(self, points: Sequence[TradeOff], plans: Sequence[Plan], spare: float) -> list[Pair]:
        quick = [
            (point, plan) for point in points for plan in plans if self.time(point, plan) <= spare
        ]
        return quick or [(points[0], plans[0])]

    def of_graph(self, model: Model) -> _Estimator:
        inner = walk.nested_bodies(model.graph.node)
        bodies = sum(any(op_of(node).cost for node in body.node) for body in inner)
        return replace(self, session=session_bytes(model), bodies=bodies)

    def corrected(self, peak: int, plan: Plan, measured: ProcessMemory) -> _Estimator:
        factor = _rounded(measured.run_bytes) / (replace(self, run_factor=1).run(peak, plan) or 1)
        least, most = _RUN_FACTORS
        scaled = replace(self, run_factor=min(max(factor, least), most), missing=0)
        return replace(scaled, missing=_rounded(measured.private_bytes) - scaled.total(peak, plan))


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
        #: The search's result for each peak and time that it was asked for.
        self._within: dict[tuple[int, float], Solution] = {}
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

    def _point(self, solution: Solution) -> TradeOff:
        """Return the peak that a process pays for, which may exceed any one moment's."""
        inner = inner_peak(solution.trial)
        peak = solution.peak if inner is None else max(solution.peak, self._outputs + inner)
        return TradeOff(peak, solution.added_time)

    def _private(self, solution: Solution) -> int:
        return self.memory(solution).private_bytes + solution.varies_by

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
        estimator = _Estimator(self._search.original.peak, self._outputs, 0).of_graph(
            self._search.model
        )
        held = 0 if self._weights else self.memory(self.original).weights_bytes - estimator.session
        return replace(estimator, missing=held)

    def lowest(self, spare: float, budget: int | None) -> Solution:
        """Return the lowest private memory in the time allowed or, with `budget`, at no cost in time."""
        estimator, plans = self._estimator, self._plans
        if budget is None:
            point, plan = estimator.lowest(estimator.pairs(self._search.options(), plans, spare))
            sliced = self._search.lowest(spare - estimator.time(point, plan) + point.added_time)
        else:
            sliced = self._search.within(budget, spare)
            plans = [p for p in plans if not (p.joined or p.widened)] or plans[:1]
            spare = min(spare, sliced.added_time + _NOTICEABLE)
        sliced = self._search.unpooled(sliced) if budget is None else sliced
        estimator, reached = estimator.of_graph(sliced.trial.model), self._point(sliced)
        _, plan = estimator.lowest(estimator.pairs([reached], plans, max(spare, sliced.added_time)))
        saved = estimator.total(reached.peak_bytes, self._plans[0])
        saved -= estimator.total(reached.peak_bytes, plan)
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
            estimator, tried = self._estimator, set[object]()
            for number, share in enumerate(_AIMS, 1):
                aim, left = limit * share, len(_AIMS) - number
                best = history.best
                is_loose = best.added_time > _NOTICEABLE and self._private(best) < limit * _LOOSE
                if fits(best) and not (is_loose and left):
                    return
                sliced = self._sliced(estimator, aim, spare, budget)
                estimator = estimator.of_graph(sliced.trial.model)
                plan = self._mapping(estimator, sliced, aim, spare)
                if estimator.total(self._point(sliced).peak_bytes, plan) > aim:
                    sliced = self._search.unpooled(sliced)
                    plan = self._mapping(estimator, sliced, aim, spare)
                peak = self._point(sliced).peak_bytes
                is_hopeless = left > 1 and estimator.total(peak, plan) > limit * _HOPELESS
                if is_hopeless or (key := (id(sliced.trial), plan)) in tried:
                    continue
                tried.add(key)
                yield partial(self._combined, sliced, plan)
                if (last := history.last) and last.cost and last.cost.memory:
                    estimator = estimator.corrected(peak, plan, last.cost.memory)

        def better(new: Solution, best: Solution) -> bool:
            if fits(best):
                return fits(new) and new.added_time < best.added_time
            return fits(new) or self._private(new) < self._private(best)

        start = self.original
        if self._as_given and fits(start):  # sorted and pinned, it is not quite the user's file
            start = self.measured(self._search.original)
        return keep_best(start, propose, lambda attempt: attempt(), better)

    def _sliced(
        self, estimator: _Estimator, aim: float, spare: float, budget: int | None
    ) -> Solution:
        """Return the activations of the pair of plans that should reach `aim` in the least time."""
        search, most = self._search, math.inf if budget is None else budget
        whole = search.original.peak
        point, plan = estimator.quickest(
            estimator.pairs([TradeOff(whole, 0)], self._plans, spare), aim
        )
        if estimator.total(whole, plan) > aim or plan.time > _NOTICEABLE or whole > most:
            options = search.options()
            points = [point for point in options if point.peak_bytes <= most] or options[-1:]
            point, plan = estimator.quickest(estimator.pairs(points, self._plans, spare), aim)
        peak = point.peak_bytes
        while peak < whole and estimator.total(peak * _STEP + 1, plan) <= aim:
            peak = int(peak * _STEP + 1)  # all the room that the weights leave
        if estimator.total(peak, plan) > aim:  # an order may still gain, which no estimate shows
            peak = min(peak, int(whole * _LOOSE))
        doubt = _HOPELESS if estimator == self._estimator else 1  # until a process is measured
        # If the slices miss that peak, mapping more weights may be quicker than slicing more finely.
        for allowed in (point.added_time + _DETOUR, math.inf):
            if (key := (int(min(peak, most)), min(allowed, spare - plan.time))) not in self._within:
                self._within[key] = search.within(*key)
            sliced = self._within[key]
            if sliced.peak <= key[0]:
                break
            measured, reached = estimator.of_graph(sliced.trial.model), self._point(sliced)
            _, lowest = measured.lowest(measured.pairs([reached], self._plans, spare))
            if sliced.peak <= most and measured.total(reached.peak_bytes, lowest) <= aim * doubt:
                break
        return sliced

    def _mapping(self, estimator: _Estimator, sliced: Solution, aim: float, spare: float) -> Plan:
        """Return the quickest plan for the weights, with room for error where that costs no time."""
        pairs = estimator.pairs([self._point(sliced)], self._plans, spare)
        time = estimator.time(*estimator.quickest(pairs, aim))
        return estimator.quickest([p for p in pairs if estimator.time(*p) <= time], aim * _LOOSE)[1]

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
        found = replace(
            sliced,
            trial=trial,
            used=(*sliced.used, "weights"),
            added_time=self._estimator.time(TradeOff(sliced.peak, sliced.added_time), plan),
            weights=summary,
            varies_by=plan.loading * bool(model.index.bodies),
            cost=None,
        )
        found = self.measured(found)
        return None if self.given.cost and not found.cost else found

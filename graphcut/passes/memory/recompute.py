"""Trading time for memory: choosing what to compute twice, and checking what that gains."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

from graphcut import progress
from graphcut.analysis.chain import side_of
from graphcut.analysis.costs import operation_counts
from graphcut.analysis.footprint import buffer_pools, footprint
from graphcut.analysis.order import PINNABLE, valid_default_order
from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.hidden import can_hide, is_hidden, with_hidden_shapes
from graphcut.ir.model import Model
from graphcut.ir.ops import is_random, op_of
from graphcut.measure.probe import Probe
from graphcut.measure.process import process_costs
from graphcut.passes.keep_best import History, keep_best
from graphcut.passes.memory.clone import cloned
from graphcut.passes.memory.hide import may_hide
from graphcut.passes.memory.steer import Trial, steered, trial_of
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.passes.reports import RecomputeReport, TradeOff
from graphcut.plan.order.schedule import schedule
from graphcut.plan.recompute.repeat import Graph, Plan, cheap_plans, make_plan
from graphcut.plan.recompute.sweep import (
    along_critical_path,
    find_sweep,
    rotor_plans,
    turning_point,
)
from graphcut.units import show_size

Costs = Literal["count", "profile"]
Tried = tuple[Plan, Trial]

#: Recomputing must bring the peak below this share of what ordering alone reaches.
_WORTH = 0.97
#: Peaks within this factor are equal to the estimate, and plans within the next to the search.
_SAME_PEAK, _SAME_MERIT = 1.005, 1.01
#: Without a budget, the added time may be this many forward sweeps, or this share of the run.
_ADDED_SWEEPS, _ADDED_SHARE = 1.05, 0.25
#: Nodes unrolled in all when plans are compared, and the most plans of cheap values.
_WORK, _MOST_CHEAP_PLANS = 400_000, 200
#: Plans written and measured for a budget. Each takes several sessions.
_TRIES = 4
#: Hiding shapes costs some fusions, so the estimate must fall below this share without pools.
_WORTH_UNPOOLING = 0.8
#: A peak this far above the plan's shows that onnxruntime merged the copies again.
_MERGED = 1.25


@dataclass(frozen=True)
class ParetoFront:
    """The plans that no other beats in both peak and time, the quickest first."""

    plans: list[Plan]
    blocks: int
    total_time: float
    allowed_time: float


@dataclass(frozen=True)
class Recompute:
    name: ClassVar[str] = "recompute"
    budget: int | None = None
    forward_output: str | None = None
    costs: Costs = "count"
    pin: bool = True
    effort: float = 1.0
    #: Whether shapes may be hidden, to turn off onnxruntime's buffer pools.
    hide: bool = True

    def apply(self, model: Model, context: PassContext) -> Outcome[RecomputeReport]:
        budget, probe = self.budget, context.probe
        graph, front = self.plans(model, context)
        unchanged = make_plan(graph, valid_default_order(model) if self.pin else model.index.order)
        before = trial_of(model, context) if self.pin else Trial(model, unchanged.peak, None)
        plan, after = keep_best(
            (unchanged, before),
            partial(_lowest, front) if budget is None else partial(_within, budget, front),
            partial(self.written, model, context),
            lambda new, old: new[1].peak < old[1].peak * self._worth(old[1] is before),
        )
        if budget is not None and after.peak > budget:
            how, size = "measured" if after.measured else "estimated", show_size(after.peak)
            raise InputError(
                f"no plan fits the budget of {show_size(budget)}\n"
                f"the lowest found is {after.peak} bytes ({size}), as {how}"
            )
        copies = len(plan.sequence) - len(graph.dag)
        ran = before.measured and after.measured
        old, new = process_costs(probe, before.model, after.model) if ran else (None, None)
        report = RecomputeReport(
            dims=probe.dims,
            budget=budget,
            within_budget=None if budget is None else after.peak <= budget,
            blocks=front.blocks,
            copies=copies,
            costs=self.costs,
            added_time=plan.added_time / front.total_time,
            estimated_before=unchanged.peak,
            estimated_after=plan.peak,
            measured_before=before.measured.peak if before.measured else None,
            measured_after=after.measured.peak if after.measured else None,
            seconds_before=old and old.seconds,
            seconds_after=new and new.seconds,
            curve=[TradeOff(p.peak, p.added_time / front.total_time) for p in front.plans],
            growth_before=old and old.growth,
            growth_after=new and new.growth,
            hidden_shapes=is_hidden(after.model) and not is_hidden(model),
        )
        return Outcome(after.model, report)

    def plans(self, model: Model, context: PassContext) -> tuple[Graph, ParetoFront]:
        graph = self._graph(model, context.probe)
        hide = self.hide and self.pin and may_hide(context) and can_hide(model)
        return graph, self._pareto_front(model, graph, hide)

    def _worth(self, first: bool) -> float:
        """Return the share of the best peak so far that a plan must stay below to be taken."""
        return 1 if self.budget is not None else _WORTH if first else 1 / _SAME_PEAK

    def _graph(self, model: Model, probe: Probe) -> Graph:
        index, known, facts = model.index, walk.functions(model.proto), probe.sized(model)
        buffers = footprint(model, facts)
        times = probe.times(model) if self.costs == "profile" else operation_counts(index, facts)
        once = {*index.dag.ordered, *buffers.folded}
        once.update(
            n for n, node in enumerate(index.nodes) if any(map(is_random, walk.inside(node, known)))
        )
        for node in buffers.folded:
            times[node] = 0
        pools = buffer_pools(index, facts, not (probe.dims or is_hidden(model))) if self.pin else {}
        return Graph(
            index.dag,
            buffers.size,
            buffers.aliases,
            buffers.in_place,
            times,
            once,
            pools,
            buffers.scratch(),
        )

    def _pareto_front(self, model: Model, graph: Graph, hide: bool) -> ParetoFront:
        progress.step("solving")
        index, dag = model.index, graph.dag
        if not len(dag):
            raise InputError("the model has no nodes")
        order, path = along_critical_path(dag)
        turn = turning_point(graph, order, path)
        if (
            self.forward_output is not None
            and (turn := dag.producer[index.value(self.forward_output)]) < 0
        ):
            raise InputError(
                f"'{self.forward_output}' is an input or a weight, and ends no forward sweep"
            )
        side, inputs = side_of(model, order), {index.ids[value.name] for value in model.inputs}
        sweep = find_sweep(graph, order, turn, side, inputs)
        tries = max(int(_WORK * self.effort) // len(dag), 4)
        problem = graph.problem(graph.size)
        ordered = schedule(problem, [index.order, order], self.effort / 4).order
        cheap = {
            n for n, node in enumerate(index.nodes) if n not in graph.once and op_of(node).cheap
        }
        found = cheap_plans(
            graph, ordered, cheap, min(tries // 4, _MOST_CHEAP_PLANS)
        ) + rotor_plans(graph, sweep, tries)
        found += [
            replace(plan, peak=plan.bare_peak, unpooled=True)
            for plan in found
            if hide and plan.bare_peak < plan.peak * _WORTH_UNPOOLING
        ]
        plans: list[Plan] = []
        for plan in sorted(
            found, key=lambda plan: (plan.added_time, plan.merit, len(plan.sequence))
        ):
            if not plans or (
                plan.merit < plans[-1].merit and plan.peak <= plans[-1].peak * _SAME_PEAK
            ):
                plans.append(plan)
        total = sum(graph.time) or 1.0
        forward = sum(block.time for block in sweep.blocks)
        return ParetoFront(
            plans, len(sweep.blocks), total, max(forward * _ADDED_SWEEPS, total * _ADDED_SHARE)
        )

    def written(self, model: Model, context: PassContext, plan: Plan) -> Tried:
        """Return the plan as a model, steered and measured."""
        if not self.pin:
            return plan, Trial(cloned(model, plan.sequence), plan.peak, None)

        def attempt(shielded: Container[str] = ()) -> Trial:
            written = cloned(model, plan.sequence, shielded)
            return steered(
                with_hidden_shapes(written) if plan.unpooled else written, context, self.effort
            )[1]

        trial = attempt()
        if trial.peak > plan.peak * _MERGED and len(plan.sequence) > len(model.index.nodes):
            facts, weights = context.probe.sized(model), set(walk.weight_names(model.graph))
            tensors = {
                name
                for name in model.index.ids.keys() - weights
                if facts[name].element in PINNABLE and facts[name].content is None
            }
            trial = min(trial, attempt(tensors), key=lambda each: each.peak)
        return plan, trial


def _lowest(front: ParetoFront, _: History[Tried]) -> Iterator[Plan]:
    """Propose the lowest peak in the time allowed, unless that gains nothing on ordering."""
    affordable = [plan for plan in front.plans if plan.added_time <= front.allowed_time]
    best = next(plan for plan in affordable if plan.merit <= affordable[-1].merit * _SAME_MERIT)
    if best.merit < front.plans[0].merit * _WORTH:
        # The estimate cannot tell close plans apart, so a session decides.
        yield from [best] if best is affordable[-1] else [best, affordable[-1]]


def _within(budget: int, front: ParetoFront, history: History[Tried]) -> Iterator[Plan]:
    """Propose the quickest plan that should fit, then tighter ones, until a session shows one to."""
    aim: float = budget
    for left in reversed(range(_TRIES)):
        if history.best[1].peak <= budget:
            return
        fitting = (plan for plan in front.plans if left and plan.peak <= aim)
        yield (plan := next(fitting, front.plans[-1]))
        if plan is front.plans[-1] or not history.last:
            return
        aim = plan.peak * min(budget / history.last[1].peak, 1 / _SAME_MERIT)

"""Trading time for memory: choosing what to compute twice, and checking what that gains."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

from graphcut import progress
from graphcut.analysis.chain import side_of
from graphcut.analysis.costs import operation_counts
from graphcut.analysis.footprint import (
    PINNABLE,
    buffer_rules,
    guessed,
    reuse_shapes,
    sizes_of,
    valid_default_order,
)
from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.values import ValueFacts
from graphcut.passes.clone import cloned
from graphcut.passes.pipeline import Work
from graphcut.passes.reports import RecomputeReport, TradeOff
from graphcut.passes.steer import Steerer, Trial
from graphcut.plan.dag import reach
from graphcut.plan.liveness import build_problem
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
#: Without a budget, one forward sweep may be added and this much more, or this share of the run.
_SWEEP, _SHARE = 1.05, 0.25
#: Nodes unrolled in all when plans are compared.
_WORK = 400_000
_TRIES = 4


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

    def apply(self, work: Work) -> None:
        model, budget = work.model, self.budget
        facts = work.probe.sized(model.index.names)
        graph = self._graph(model, work, facts)
        front = self._pareto_front(model, graph)
        own_order = valid_default_order(model) if self.pin else model.index.order
        unchanged = make_plan(graph, own_order)
        before = (
            Steerer(model, work, self.effort).look()
            if self.pin
            else Trial(model, unchanged.peak, None)
        )
        write = partial(self._write, model, work, facts=facts)
        plan, after = unchanged, before
        if budget is None:
            plan, after = _lowest(front, write, (plan, after))
        elif before.peak > budget:
            plan, after = _within(budget, front, write, (plan, after))
            if after.peak > budget:
                how, size = "measured" if after.measured else "estimated", show_size(after.peak)
                if front.plans[-1].peak > budget:
                    raise InputError(
                        f"no plan fits the budget of {show_size(budget)}\n"
                        f"the least possible is {after.peak} bytes ({size}), as {how}"
                    )
                work.warn(f"could not meet the budget: the lowest peak {how} is {size}")
        work.pieces[0].model = after.model
        copies = len(plan.sequence) - len(graph.dag)
        seconds = [
            work.probe.seconds(trial.model) if trial.measured else None for trial in (before, after)
        ]
        work.recomputed = RecomputeReport(
            dims=work.probe.dims,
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
            seconds_before=seconds[0],
            seconds_after=seconds[1],
            curve=[TradeOff(p.peak, p.added_time / front.total_time) for p in front.plans],
        )

    def _graph(self, model: Model, work: Work, facts: Mapping[str, ValueFacts]) -> Graph:
        index, known = model.index, walk.functions(model.proto)
        dag, size = index.dag, guessed(index, sizes_of(index, facts))
        times = operation_counts(index, facts)
        if self.costs == "profile":
            times = work.probe.times([walk.first_output(node) for node in index.nodes])
        once = {node for edge in dag.control for node in edge}
        once.update(
            n
            for n, node in enumerate(index.nodes)
            if any(map(walk.is_random, walk.inside(node, known)))
        )
        # onnxruntime computes what follows from weights alone when it loads, dequantising aside.
        running = reach(
            (n for n, node in enumerate(index.nodes) if node.op_type == "DequantizeLinear"),
            dag.succs,
        )
        for node, constant in enumerate(model.constant_nodes()):
            if constant and node not in running:
                once.add(node)
                times[node] = 0
                for value in dag.writes[node]:
                    size[value] = 0
        shapes = reuse_shapes(index, facts, not work.probe.dims) if self.pin else None
        return Graph(dag, size, *buffer_rules(index), times, once, shapes)

    def _pareto_front(self, model: Model, graph: Graph) -> ParetoFront:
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
        problem = build_problem(dag, graph.size, graph.aliases, graph.in_place, range(dag.values))
        ordered = schedule(problem, [index.order, order], self.effort / 4).order
        cheap = {
            n
            for n, node in enumerate(index.nodes)
            if n not in graph.once and n not in index.bodies and not _is_dense(node.op_type)
        }
        found = cheap_plans(graph, ordered, cheap, min(tries // 4, 200)) + rotor_plans(
            graph, sweep, tries
        )
        plans: list[Plan] = []
        for plan in sorted(
            found, key=lambda plan: (plan.added_time, plan.merit, len(plan.sequence))
        ):
            if not plans or (plan.merit < plans[-1].merit and plan.peak <= plans[-1].peak * 1.005):
                plans.append(plan)
        total = sum(graph.time) or 1.0
        forward = sum(block.time for block in sweep.blocks)
        return ParetoFront(plans, len(sweep.blocks), total, max(forward * _SWEEP, total * _SHARE))

    def _write(
        self, model: Model, work: Work, plan: Plan, facts: Mapping[str, ValueFacts]
    ) -> Trial:
        """Return the plan as a model, steered and measured."""
        weights = set(walk.weight_names(model.graph))
        tensors = {
            n
            for n in model.index.names
            if n not in weights and facts[n].element in PINNABLE and facts[n].content is None
        }
        trials = []
        for shielded in ((), tensors):
            written, meanings = cloned(model, plan.sequence, shielded)
            if not self.pin:
                return Trial(written, plan.peak, None)
            work.probe.extend(meanings)
            steerer = Steerer(written, work, self.effort)
            steerer.search()
            trials.append(steerer.best)
            if steerer.best.peak <= plan.peak * 1.25 or not meanings:
                break
        return min(trials, key=lambda trial: trial.peak)


def _lowest(front: ParetoFront, write: Callable[[Plan], Trial], found: Tried) -> Tried:
    """Return the lowest peak in the time allowed, unless that gains nothing on `found`."""
    affordable = [plan for plan in front.plans if plan.added_time <= front.allowed_time]
    best = next(plan for plan in affordable if plan.merit <= affordable[-1].merit * 1.01)
    if best.merit < front.plans[0].merit * _WORTH:
        aim = found[1].peak * _WORTH
        # The estimate cannot tell close plans apart, so a session decides.
        for plan in [best] if best is affordable[-1] else [best, affordable[-1]]:
            if (trial := write(plan)).peak < aim:
                found, aim = (plan, trial), trial.peak * 0.995
    return found


def _within(budget: int, front: ParetoFront, write: Callable[[Plan], Trial], found: Tried) -> Tried:
    """Return the quickest plan that a session shows to fit, or else the lowest one tried."""
    aim: float = budget
    for _ in range(_TRIES):
        plan = next((plan for plan in front.plans if plan.peak <= aim), front.plans[-1])
        if (trial := write(plan)).peak < found[1].peak:
            found = plan, trial
        if trial.peak <= budget or plan is front.plans[-1]:
            break
        aim = min(plan.peak * budget / trial.peak, plan.peak * 0.99)
    return found


def _is_dense(op: str) -> bool:
    return any(
        word in op
        for word in ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN", "FT")
    )

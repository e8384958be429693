"""Trading time for memory: the plans that compute some values twice, and writing one."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Literal

from graphcut import progress
from graphcut.analysis.chain import side_of
from graphcut.analysis.costs import operation_counts
from graphcut.analysis.footprint import buffer_pools, footprint
from graphcut.analysis.order import PINNABLE
from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.hidden import can_hide, is_hidden, with_hidden_shapes
from graphcut.ir.model import Model
from graphcut.ir.ops import is_random, op_of
from graphcut.measure.probe import Probe
from graphcut.passes.keep_best import pareto_front
from graphcut.passes.memory.clone import cloned
from graphcut.passes.memory.hide import may_hide
from graphcut.passes.memory.steer import Measured, steered
from graphcut.passes.pipeline import PassContext
from graphcut.plan.order.schedule import schedule
from graphcut.plan.recompute.repeat import Graph, Plan, cheap_plans
from graphcut.plan.recompute.sweep import (
    along_critical_path,
    find_sweep,
    rotor_plans,
    turning_point,
)

Costs = Literal["count", "profile"]
#: Estimated peaks within this factor count as equal.
_SAME_PEAK = 1.005
#: Without a budget, the added time may be this many forward sweeps, or this share of the run.
_ADDED_SWEEPS, _ADDED_SHARE = 1.05, 0.25
#: Nodes unrolled in all when plans are compared, and the most plans of cheap values.
_WORK, _MOST_CHEAP_PLANS = 400_000, 200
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
    forward_output: str | None = None
    costs: Costs = "count"
    pin: bool = True
    effort: float = 1.0
    #: Whether shapes may be hidden, to turn off onnxruntime's buffer pools.
    hide: bool = True

    def plans(self, model: Model, context: PassContext) -> ParetoFront:
        hide = self.hide and self.pin and may_hide(context) and can_hide(model)
        return self._pareto_front(model, self._graph(model, context.probe), hide)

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
        found.sort(key=lambda plan: (plan.added_time, plan.merit, len(plan.sequence)))
        plans = pareto_front(
            found, lambda new, last: new.merit < last.merit and new.peak <= last.peak * _SAME_PEAK
        )
        total = sum(graph.time) or 1.0
        forward = sum(block.time for block in sweep.blocks)
        return ParetoFront(
            plans, len(sweep.blocks), total, max(forward * _ADDED_SWEEPS, total * _ADDED_SHARE)
        )

    def written(self, model: Model, context: PassContext, plan: Plan) -> Measured:
        """Return the plan as a model, steered and measured."""
        if not self.pin:
            return Measured(cloned(model, plan.sequence), plan.peak, None)

        def attempt(shielded: Container[str] = ()) -> Measured:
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
        return trial

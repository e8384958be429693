"""From a good order to a file that onnxruntime runs in it, with its fusions kept.

The plan is made on the graph that onnxruntime really runs, which it writes out on request.
Only tensors that are still there are pinned. Each way to write the plan is then tried.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphcut.model.core import Model
from graphcut.model.kinds import Kind, kind_of
from graphcut.model.memory import memory_problem, pin_for, sizes_of
from graphcut.passes.pin import enforce
from graphcut.passes.pipeline import Work
from graphcut.passes.sort import permute
from graphcut.plan.dag import post_order, stable_order
from graphcut.plan.memory import timeline_with_reuse
from graphcut.plan.schedule import Schedule, schedule
from graphcut.plan.steer import Runner, fewest_pins, file_order, numberings

#: A gain smaller than this is within the error of the measurement, and not worth a change.
_WORTH = 0.98
#: Pins may cost this much more memory traffic, which stands in for time.
_TRAFFIC = 1.15
_PIN_WORK = 1_500_000


@dataclass(frozen=True)
class Outcome:
    model: Model
    reordered: bool
    #: Measured peaks.
    before: int | None
    after: int | None


class Fused:
    """An optimised graph as a memory problem."""

    def __init__(self, ran: Model, kinds: Mapping[str, Kind]) -> None:
        self.model = ran
        self.index = index = ran.index
        declared = {value.name: kind_of(value.type) for value in ran.graph.value_info}
        known = {n: kinds[n] if n in kinds else declared.get(n, Kind()) for n in index.names}
        returned = set(index.dag.outputs)
        unread = {v for v, readers in enumerate(index.dag.readers) if not readers}
        sizes = sizes_of(index, known)
        self.as_run = memory_problem(index, sizes, {index.ids[name] for name in ran.pins})
        self.problem = memory_problem(index, sizes, unread)
        self.shapes: list[Hashable | None] = [
            kind
            if value not in returned and kind and kind.dims is not None and None not in kind.dims
            else None
            for value, kind in enumerate(map(declared.get, index.names))
        ]

    def peak(self, order: Sequence[int]) -> int:
        return max(timeline_with_reuse(self.problem, order, self.shapes), default=0)

    def own_peak(self) -> int:
        return max(timeline_with_reuse(self.as_run, self.index.order, self.shapes), default=0)


def steer(model: Model, work: Work, as_written: Schedule, effort: float) -> Outcome:
    probe = work.probe
    kinds = probe.sized(())
    plain = Model(model.proto)
    measured = probe.measure(model)
    ran = probe.optimised(plain)
    print("orig", measured, Fused(ran, kinds).own_peak(), as_written.peak, as_written.bound)
    best = Outcome(model, False, measured and measured.peak, measured and measured.peak)
    for level in ("default", "extended"):
        view = Fused(ran if level == "default" else probe.optimised(plain, level), kinds)
        for label, candidate in _candidates(plain, view, ran, kinds, effort):
            got = probe.measure(candidate)
            print(
                level,
                label,
                len(candidate.pins),
                got
                and (round(got.peak / measured.peak, 3), round(got.traffic / measured.traffic, 3)),
                Fused(probe.optimised(candidate), kinds).own_peak(),
                got and got.peak,
            )
            if got and got.peak < best.after:
                best = Outcome(candidate, True, best.before, got.peak)
    return best


def _candidates(
    model: Model, view: Fused, ran: Model, kinds: Mapping[str, Kind], effort: float
) -> Iterator[tuple[str, Model]]:
    index, dag = view.index, view.index.dag
    plan = schedule(view.problem, [index.order], effort)
    print("plan", plan.peak, plan.bound, view.peak(plan.order), len(dag))
    same = {(n.op_type, n.domain, *n.output) for n in model.index.nodes} & {
        (n.op_type, n.domain, *n.output) for n in ran.index.nodes
    }
    made = {i for i, n in enumerate(index.nodes) if (n.op_type, n.domain, *n.output) not in same}
    tensor = {node: name for node in plan.order if (name := pin_for(index, node, kinds))}
    runners = [Runner(dag, number) for number in numberings(dag, plan.order, made)]

    def cost(pins: list[int]) -> int:
        return max(view.peak(runner.order(pins)) for runner in runners)

    every = list(tensor)
    target = cost(every)
    pins = fewest_pins(
        every, lambda pins: cost(pins) <= target * 1.005, int(_PIN_WORK * effort) // len(dag)
    )
    print("target", target, "nopin", cost([]))
    own = model.index
    roots = [
        own.dag.producer[own.ids[name]]
        for node in plan.order
        for name in index.nodes[node].output
        if name in own.ids
    ]
    wanted = post_order([*(r for r in roots if r >= 0), *own.order], own.dag.preds)
    for label, chosen in (("none", []), ("few", pins), ("all", every)):
        candidate = model.copy()
        permute(candidate, file_order(own.dag, wanted))
        candidate.set_pins(tensor[node] for node in chosen)
        yield label, candidate

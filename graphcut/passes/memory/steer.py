"""From a good order to a file that onnxruntime runs in it, with its fusions kept.

The plan is made on the graph that onnxruntime really runs, which it writes out on request, so
only tensors that outlast its fusions are pinned. A session of each result then decides.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from graphcut.analysis.order import in_default_order
from graphcut.analysis.timeline import Timeline
from graphcut.ir.hidden import is_hidden
from graphcut.ir.model import Model
from graphcut.ir.rewriter import permuted
from graphcut.measure.fused import FusedGraph
from graphcut.measure.observed import Measurement, Observation
from graphcut.measure.timeline import measured_timeline
from graphcut.passes.keep_best import History, keep_best
from graphcut.passes.pin import UnenforcedError, enforced, repinned
from graphcut.passes.pipeline import PassContext
from graphcut.plan.dag import post_order
from graphcut.plan.liveness import peak
from graphcut.plan.order.schedule import schedule
from graphcut.plan.order.steer import file_order, steer

#: A peak must fall below this share of the original's: less is within the measurement's error.
_WORTH = 0.98
#: Once the order has changed anyway, a smaller gain is taken.
_WORTH_FURTHER = 0.997
#: A peak within this factor of the plan's leaves too little for another round.
_NEAR = 1.05
#: Pins may raise the work by this factor, plus these bytes, so that a tiny model can have some.
_MORE_WORK, _FREE_WORK = 1.10, 1 << 20
#: A longer run keeps no timeline, which would take as much memory as its graph.
_MOST_STEPS = 20_000


@dataclass(frozen=True)
class Measured:
    """A model, and its peak in onnxruntime."""

    model: Model
    estimated: int
    measured: Measurement | None
    #: The bytes of the estimate that are freed buffers, held for reuse.
    pooled: int = 0
    timeline: Timeline | None = None

    @property
    def peak(self) -> int:
        return self.measured.peak if self.measured else self.estimated


@dataclass(frozen=True)
class _Seen:
    trial: Measured
    fused: FusedGraph


def trial_of(model: Model, context: PassContext) -> Measured:
    """Return the model as it is, with its control edges enforced."""
    return _first_look(model, context)[0].trial


def try_model(model: Model, context: PassContext) -> Measured | None:
    """Return a rewritten model with its pins as they are, if onnxruntime loads it."""
    untraced = replace(context.probe, may_run=False)  # the measured run tells the sizes
    seen = _look(model, context.with_probe(untraced), True, model)
    return seen.trial if seen else None


def costs_little_more(old: Measured, new: Measured) -> bool:
    """Say whether `new` does about the work of `old`, if that was measured."""
    before, after = old.measured, new.measured
    return not before or bool(after and after.work <= before.work * _MORE_WORK + _FREE_WORK)


def steered(
    model: Model, context: PassContext, effort: float, enough: float = -1
) -> tuple[Measured, Measured]:
    """Return the model as it is, and in the order with the lowest peak found, unless its own peak
    is already within `enough`."""
    given, loads = _first_look(model, context)
    if given.trial.peak <= enough:
        return given.trial, given.trial
    look, plain = partial(_look, model, context, loads), given
    if model.pins and not model.control_edges:
        plain = look(model.with_pins(())) or given
    start = min(plain, given, key=lambda seen: seen.trial.peak)

    def worth(best: _Seen) -> float:
        return _WORTH if best is start else _WORTH_FURTHER

    def better(new: _Seen, best: _Seen) -> bool:
        lower = new.trial.peak < best.trial.peak * worth(best)
        return lower and costs_little_more(plain.trial, new.trial)

    def follow(fused: FusedGraph, history: History[_Seen]) -> Generator[Model, None, list[int]]:
        """Propose files for the best order of one fused graph, fewest pins first; return it."""
        pinning, aim = fused.pinning, fused.peak * worth(history.best)
        plan = schedule(pinning.problem, [range(len(pinning.dag)), fused.in_file], effort / 2)
        if plan.peak < aim and (found := steer(pinning, plan.order, plan.peak, effort)).peak < aim:
            for pins in found.pins:
                with suppress(UnenforcedError):
                    yield _written(model, fused, found.order, pins, context)
                if history.last and (
                    history.last.trial.estimated * _WORTH <= found.peak or fused.level != "default"
                ):
                    break
        return plan.order

    def propose(history: History[_Seen]) -> Iterator[Model]:
        pinning = plain.fused.pinning
        order = yield from follow(plain.fused, history)
        reachable = max(pinning.steps(order, pinning.pinnable), default=0)
        # A change of layout renames tensors. A pin on one costs a copy, which may still pay.
        missed = plain.fused.renamed and history.best.trial.peak * _WORTH > reachable
        if missed and (named := look(model.with_pins(()), "extended")):
            yield from follow(named.fused, history)
        # The result is fused in its own way and holds those copies, so plan once more on it.
        floor = peak(pinning.problem, order)
        if history.best is not start and history.best.trial.peak > floor * _NEAR:
            yield from follow(history.best.fused, history)

    return given.trial, keep_best(start, propose, look, better).trial


def _first_look(model: Model, context: PassContext) -> tuple[_Seen, bool]:
    """Return what onnxruntime makes of the model, and whether it loads it."""
    pinned = enforced(repinned(model, context), context)
    if seen := _look(model, context, True, pinned):
        return seen, True
    context.warn("onnxruntime does not load the model, so its fusions are not allowed for")
    seen = _look(model, context, False, pinned)
    assert seen
    return seen, False


def _look(
    source: Model, context: PassContext, loads: bool, model: Model, level: str = "default"
) -> _Seen | None:
    """Return what onnxruntime makes of a permutation of `source`, or else what it would make."""
    probe = context.probe
    run = level == "default"
    seen = probe.observe(model, level, run) if loads else Observation(in_default_order(model))
    if seen is None:
        return None
    rule, static = probe.pin_rule(source, needed=False), not (probe.dims or is_hidden(source))
    fused = FusedGraph(source, seen, probe.sized(source), static, level, rule)
    line = None
    if seen.in_use and len(seen.in_use) <= _MOST_STEPS:
        line = measured_timeline(model, seen, probe.sized(source))
    return _Seen(Measured(model.unindexed(), fused.peak, seen.measured, fused.pooled, line), fused)


def _written(
    source: Model, fused: FusedGraph, order: list[int], pins: tuple[int, ...], context: PassContext
) -> Model:
    """Return the file under which onnxruntime runs the fused graph in `order`."""
    own = source.index
    names = (name for node in order for name in fused.origins[node] if name in own.ids)
    roots = [node for name in names if (node := own.dag.producer[own.ids[name]]) >= 0]
    wanted = post_order([*roots, *own.order], own.dag.preds)
    model = permuted(source, file_order(own.dag, wanted))
    return enforced(model.with_pins(fused.tensors[node] for node in pins), context).unindexed()

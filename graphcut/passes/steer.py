"""From a good order to a file that onnxruntime runs in it, with its fusions kept.

The plan is made on the graph that onnxruntime really runs, which it writes out on request, so
only tensors that outlast its fusions are pinned. A session of each result then has the last word.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from graphcut.analysis.footprint import default_order
from graphcut.ir.model import Model
from graphcut.measure.fused import FusedGraph
from graphcut.measure.observed import Measurement, Observation
from graphcut.passes.pin import enforce
from graphcut.passes.pipeline import Work
from graphcut.passes.sort import permuted
from graphcut.plan.dag import post_order
from graphcut.plan.order.schedule import schedule
from graphcut.plan.order.steer import file_order, steer

#: A smaller gain is within the error of the measurement, and not worth a change.
_WORTH = 0.98
#: Once the order changes anyway, a smaller one will do; but not this near to the least possible.
_FURTHER, _NEAR = 0.997, 1.05
#: Pins may add this much work, and a little more, so that a tiny model can have some.
_MORE_WORK, _FREE_WORK = 1.10, 1 << 20


@dataclass(frozen=True)
class Trial:
    """A model, and what onnxruntime made of it."""

    model: Model
    estimated: int
    measured: Measurement | None

    @property
    def peak(self) -> int:
        return self.measured.peak if self.measured else self.estimated


class Round(NamedTuple):
    #: The plan's peak with no buffer reuse, and its peak if every tensor could be pinned.
    floor: int
    with_any_pins: int
    #: What onnxruntime made of the result, if that was a gain.
    gain: FusedGraph | None


class Steerer:
    """After `search`, `given` is the model as it came and `best` has the lowest peak."""

    given: Trial
    best: Trial
    _plain: Trial

    def __init__(self, model: Model, work: Work, effort: float) -> None:
        self._model, self._work, self._effort = model, work, effort
        self._facts = work.probe.sized(())
        self._loads = True

    def look(self) -> Trial:
        """Return the model as it is."""
        return self._first()[0]

    def _first(self) -> tuple[Trial, FusedGraph]:
        model = self._model
        if model.control_edges:
            enforce(model, self._work)
        tried = self._try(model)
        if tried is None:
            self._work.warn(
                "onnxruntime does not load the model, so its fusions are not allowed for"
            )
            self._loads = False
            tried = self._try(model)
        assert tried
        return tried

    def search(self) -> None:
        model, tried = self._model, self._first()
        self.given = self.best = tried[0]
        if model.pins and not model.control_edges:
            tried = self._try(Model(model.proto)) or tried
            self.best = min(tried[0], self.best, key=lambda trial: trial.peak)
        self._plain, fused = tried
        first = self._follow(fused)
        gain = first.gain
        # A change of layout renames tensors. A pin on one costs a copy, which may still pay.
        if fused.renamed and self.best.peak * _WORTH > first.with_any_pins:
            named = self._try(Model(model.proto), "extended")
            gain = (self._follow(named[1]).gain if named else None) or gain
        # The result is fused in its own way and holds those copies, so plan once more on it.
        if gain and self.best.peak > first.floor * _NEAR:
            del tried, fused
            self._follow(gain)

    def _follow(self, fused: FusedGraph) -> Round:
        """Plan on one view of the model, and try the plan."""
        pinning = fused.pinning
        plan = schedule(pinning.problem, [range(len(pinning.dag)), fused.in_file], self._effort / 2)
        with_any_pins = max(pinning.steps(plan.order, pinning.pinnable), default=0)
        aim, gain = fused.peak * self._worth, None
        steering = steer(pinning, plan.order, plan.peak, self._effort) if plan.peak < aim else None
        if steering and steering.peak < aim:
            for pins in steering.pins:
                if tried := self._try(self._written(fused, steering.order, pins)):
                    if self._better(tried[0]):
                        self.best, gain = tried
                    if tried[0].estimated * _WORTH <= steering.peak or fused.level != "default":
                        break
        return Round(plan.peak, with_any_pins, gain)

    def _written(self, fused: FusedGraph, order: list[int], pins: tuple[int, ...]) -> Model:
        own = self._model.index
        names = (name for node in order for name in fused.origins[node] if name in own.ids)
        roots = [node for name in names if (node := own.dag.producer[own.ids[name]]) >= 0]
        wanted = post_order([*roots, *own.order], own.dag.preds)
        model = permuted(self._model, file_order(own.dag, wanted))
        model.set_pins(fused.tensors[node] for node in pins)
        if model.control_edges:
            enforce(model, self._work)
        return model

    @property
    def _worth(self) -> float:
        return _WORTH if self.best is self.given or self.best is self._plain else _FURTHER

    def _better(self, trial: Trial) -> bool:
        before, after = self._plain.measured, trial.measured
        if before and not (after and after.work <= before.work * _MORE_WORK + _FREE_WORK):
            return False
        return trial.peak < self.best.peak * self._worth

    def _try(self, model: Model, level: str = "default") -> tuple[Trial, FusedGraph] | None:
        probe = self._work.probe
        self._model.forget()
        if self._loads:
            seen = probe.observe(model, level, run=level == "default")
        else:
            seen = Observation(permuted(model, default_order(model)), None, {})
            seen.ran.set_control_edges([])
            seen.ran.set_pins(model.pins)
        if seen is None:
            return None
        model.forget()
        fused = FusedGraph(self._model, seen, self._facts, not probe.dims, level)
        return Trial(model, fused.peak, seen.measured), fused

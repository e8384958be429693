"""From a good order to a file that onnxruntime runs in it, with its fusions kept.

The plan is made on the graph that onnxruntime really runs, which it writes out on request, so
only tensors that outlast its fusions are pinned. A session of each result then has the last word.
"""

from __future__ import annotations

from dataclasses import dataclass

from graphcut.model.core import Model
from graphcut.model.fused import Fused
from graphcut.model.memory import default_order
from graphcut.model.observed import Measurement, Observation
from graphcut.passes.pin import enforce
from graphcut.passes.pipeline import Work
from graphcut.passes.sort import permute
from graphcut.plan.dag import post_order
from graphcut.plan.schedule import schedule
from graphcut.plan.steer import file_order, steer

#: A smaller gain is within the error of the measurement, and not worth a change.
_WORTH = 0.98
#: Pins may add this much work, and a little more, so that a tiny model can have some.
_MORE_WORK, _FREE_WORK = 1.10, 1 << 20


@dataclass(frozen=True)
class Trial:
    """A model, and what onnxruntime made of it."""

    model: Model
    fused: Fused
    measured: Measurement | None

    @property
    def peak(self) -> int:
        return self.measured.peak if self.measured else self.fused.peak


class Steerer:
    """`given` is the model as it came, and `best` the lowest peak so far."""

    def __init__(self, model: Model, work: Work, effort: float) -> None:
        self._work, self._effort = work, effort
        self._kinds = work.probe.sized(())
        self._loads = True
        if model.control_edges:
            enforce(model, work)
        given = self._try(model)
        if given is None:
            work.warn("onnxruntime does not load the model, so its fusions are not allowed for")
            self._loads = False
            given = self._try(model)
        assert given
        self.given = self.best = self._plain = given

    def search(self) -> None:
        model = self.given.model
        if model.pins and not model.control_edges and (plain := self._try(Model(model.proto))):
            self._plain = plain
            if plain.peak <= self.best.peak:
                self.best = plain
        floor = self._follow(self._plain.fused)
        # A change of layout renames tensors. A pin on one costs a copy, which may still pay.
        if self._plain.fused.renamed and self.best.peak * _WORTH > floor:
            earlier = self.best
            if named := self._try(Model(model.proto), "extended"):
                self._follow(named.fused)
            if self.best is not earlier:  # those copies are now in the graph: plan with them
                self._follow(self.best.fused)

    def _follow(self, fused: Fused) -> int:
        """Plan on one view of the model, and try the plan; return the view's lowest peak."""
        if not len(fused.terrain.dag):
            return 0
        plan = schedule(fused.terrain.problem, [fused.index.order], self._effort / 2)
        if plan.peak >= fused.peak * _WORTH:
            return plan.peak
        steering = steer(fused.terrain, plan.order, plan.peak, self._effort)
        if steering.peak >= fused.peak * _WORTH:
            return plan.peak
        for pins in dict.fromkeys(map(tuple, (steering.few, steering.many))):
            trial = self._try(self._written(fused, steering.order, pins))
            if trial and self._better(trial):
                self.best = trial
            if trial and (trial.fused.peak * _WORTH <= steering.peak or fused.level != "default"):
                break
        return plan.peak

    def _written(self, fused: Fused, order: list[int], pins: tuple[int, ...]) -> Model:
        model = self.given.model.copy()
        own = model.index
        names = (name for node in order for name in fused.origins[node] if name in own.ids)
        roots = [node for name in names if (node := own.dag.producer[own.ids[name]]) >= 0]
        permute(model, file_order(own.dag, post_order([*roots, *own.order], own.dag.preds)))
        model.set_pins(fused.tensors[node] for node in pins)
        if model.control_edges:
            enforce(model, self._work)
        return model

    def _better(self, trial: Trial) -> bool:
        before, after = self._plain.measured, trial.measured
        if before and not (after and after.work <= before.work * _MORE_WORK + _FREE_WORK):
            return False
        return trial.peak < self.best.peak * _WORTH

    def _try(self, model: Model, level: str = "default") -> Trial | None:
        probe = self._work.probe
        if self._loads:
            seen = probe.observe(model, level, run=level == "default")
        else:
            seen = Observation(model.copy(), None, {})
            seen.ran.set_control_edges([])
            permute(seen.ran, default_order(model))
        if seen is None:
            return None
        return Trial(model, Fused(model, seen, self._kinds, not probe.dims, level), seen.measured)

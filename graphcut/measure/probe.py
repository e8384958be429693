"""Answers to the passes' questions about a model: by inference where it can tell, or by a run."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from graphcut import progress
from graphcut.analysis.order import default_peak
from graphcut.errors import CheckError, InputError
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model, store_control_edges
from graphcut.ir.pins import take_pins
from graphcut.measure.describe import Describer
from graphcut.measure.observed import Measurement, Observation
from graphcut.measure.planning import PlanningInputs
from graphcut.measure.trace import Trace, output_facts, trace
from graphcut.ort import child
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError
from graphcut.storage.read import read_proto

#: Starting a node takes about as long as writing this many bytes.
_NODE_WORK = 4096


@dataclass(frozen=True, eq=False)
class Probe:
    """Every question names its model: the command's own, or one that a pass made from it."""

    runtime: Runtime
    inputs: PlanningInputs
    #: What holds for all inputs.
    types: Describer
    warn: Callable[[str], None]
    #: Whether sizes that inference leaves open are found by a run, and whether peaks are measured.
    may_run: bool = True
    may_measure: bool = True
    #: What earlier parts of a split returned.
    upstream: Mapping[str, Any] = field(default_factory=dict)

    @property
    def dims(self) -> dict[str, int]:
        """The sizes of dynamic dimensions that all figures assume."""
        return self.inputs.dims

    @property
    def feeds(self) -> Values:
        return {**self.inputs.feeds, **self.upstream}

    def after(self, outputs: Mapping[str, Any]) -> Probe:
        """Return the probe for the parts that read `outputs`."""
        return replace(self, upstream={**self.upstream, **outputs})

    def sized(self, model: Model, names: Collection[str] | None = None) -> Facts:
        """Return concrete shapes. The model runs if one of `names`, or of all, is unknown."""
        facts = self.inputs.facts(model)
        if self.may_run and not facts.traced and _has_unknown(facts, names):
            found = self._trace(model)
            facts = found.complete(facts) if found else replace(facts, traced=True)
            model.facts.own[self.inputs] = facts
        return facts

    def times(self, model: Model) -> list[float]:
        """Return the profiled seconds of each node."""
        if not (found := self._trace(model)):
            raise InputError("times come from a profile, and the model does not run here")
        return found.seconds()

    def _trace(self, model: Model) -> Trace | None:
        if self._can_run(model):
            progress.step("tracing the model")
            try:
                return trace(self.runtime, model, self.feeds)
            except RunError as error:
                self._failed("some sizes are unknown", error)
        return None

    def seconds(self, model: Model) -> float | None:
        """Return the time of the quickest of a few runs in a default session."""
        progress.step("measuring time")
        with (
            suppress(RunError),
            self.runtime.open(model, "default", provider=self._provider) as session,
        ):
            return session.seconds(self.feeds)
        return None

    def runtime_ops(self) -> list[str]:
        """Return the names of the ops that onnxruntime knows."""
        with suppress(RunError):
            return self.runtime.worker.call(child.op_names)
        return []

    @cached_property
    def _provider(self) -> str | None:
        """The provider that the user asked for, or None if it does not work."""
        with suppress(CheckError):
            return self.runtime.provider
        return None

    def observe(
        self, model: Model, level: str = "default", run: bool = False
    ) -> Observation | None:
        """Load a model, if it loads. With `run`, measure it, unless that is off or fails."""
        provider = self._provider  # without it, no CPU figure may stand in for the device's
        run = run and self.may_measure and provider is not None and self._can_run(model)
        progress.step("measuring memory" if run else "asking onnxruntime what it fuses")
        ran = None
        try:
            with self.runtime.open(
                model, level, profile=run, save=True, provider=provider or "cpu"
            ) as session:
                proto, _ = read_proto(session.folder / "optimised.onnx")
                store_control_edges(proto, [])
                ran = Model(proto, take_pins(proto))
                if not run:
                    return Observation(ran)
                outputs, steps = session.run(self.feeds), session.profile()
        except (RunError, InputError) as error:
            if ran is None and isinstance(error, InputError):  # a scratch file, not the model
                raise
            if ran is None:
                return None
            self._failed("memory was not measured", RunError(str(error)))
            return Observation(ran)
        on_device = [s for s in steps if (s.provider == child.CPU) == (provider == "cpu")]
        if steps and not any(step.after for step in on_device):  # a profile without memory figures
            return Observation(ran, outputs=outputs)
        peak = max((step.after - on_device[0].before for step in on_device), default=0)
        work = sum(step.output_bytes + _NODE_WORK for step in steps)
        named = {step.name: step for step in steps}
        facts = {
            name: fact
            for node in ran.graph.node
            if node.name in named
            for name, fact in output_facts(node, named[node.name]).items()
        }
        return Observation(ran, Measurement(peak, work), facts, outputs)

    def outputs(self, model: Model) -> Mapping[str, Any]:
        """Return what a part gives to later ones, if those are to be measured."""
        if self.may_measure and self._provider and self._can_run(model):
            with suppress(RunError), self.runtime.open(model) as session:
                return session.run(self.feeds)
        return {}

    def too_large(self, model: Model) -> bool:
        """Say whether a run needs more memory than the machine has, by the estimate."""
        facts = self.inputs.facts(model)
        inputs = sum(facts[value.name].size or 0 for value in model.inputs)
        return inputs + default_peak(model.unindexed(), facts) > machine_memory()

    def _can_run(self, model: Model) -> bool:
        if self.too_large(model):
            self._failed("", RunError("out of memory"))
            return False
        feeds = self.feeds
        return all(value.name in feeds for value in model.inputs)

    def _failed(self, what: str, error: RunError) -> None:
        if error.out_of_memory:
            self.warn("the original is too large to run here at these sizes, so they are inferred")
        else:
            self.warn(f"{what}, as the model does not run at the sizes assumed: {error}")


def _has_unknown(facts: Facts, names: Collection[str] | None) -> bool:
    """Say whether a run could tell more of `names`, or of any value or branch."""
    queue = [facts]
    for graph in queue if names is None else ():
        for bodies in graph.inner.values():
            if len(possible := [body for body in bodies if body is not None]) > 1:
                return True
            queue += possible
    wanted = (g[n] for g in queue for n in (g if names is None else names) if n in g)
    return any(fact.shape is None and not fact.other for fact in wanted)


def machine_memory() -> float:
    """Return the bytes that this machine, or this container, has."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)

"""Answers to the passes' questions: by inference where it can tell, or else by a run."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from graphcut import progress
from graphcut.analysis.footprint import default_peak
from graphcut.analysis.infer import infer_for
from graphcut.errors import CheckError, InputError
from graphcut.inputs.generate import PLANNING, dims_of
from graphcut.inputs.samples import Samples
from graphcut.ir.model import Model
from graphcut.ir.pins import take_pins
from graphcut.ir.values import ValueFacts
from graphcut.measure.describe import Describer
from graphcut.measure.observed import Measurement, Observation
from graphcut.ort import child
from graphcut.ort.sessions import Runtime, Values, element_named
from graphcut.ort.worker import RunError
from graphcut.storage.read import read_proto


class RuntimeProbe(Describer):
    """The `Probe` of a command. Its figures are for one set of inputs, `feeds`."""

    def __init__(
        self, runtime: Runtime, samples: Samples, measuring: bool, warn: Callable[[str], None]
    ) -> None:
        super().__init__(runtime, samples, warn)
        self._measuring = measuring
        #: What parts have returned, for the parts after them.
        self._passed: Values = {}
        #: Whether the model needs more memory at these sizes than the machine has.
        self.too_large = False
        #: Whether sizes that inference leaves open are found by a run.
        self.may_run = True

    @cached_property
    def _concrete(self) -> tuple[dict[str, int], dict[str, ValueFacts]]:
        """Return the first sizes that fit the model, and each value's shape at them."""
        first = None
        for dims, values in self._candidates():
            inference = infer_for(self._model, values)
            if first is None or not inference.conflict:
                first = dims, inference.facts
            if not inference.conflict:
                break
        assert first
        self._model.forget()
        return first

    def _candidates(self) -> Iterator[tuple[dict[str, int], Values]]:
        if given := self._samples.given:
            yield dims_of(self._model, given[0]), given[0]
            return
        generator = self._samples.generator
        for _, sizes in generator.candidates(PLANNING):
            try:
                yield sizes, generator.values(sizes, PLANNING, hollow=True)
            except CheckError:
                yield sizes, {}

    @cached_property
    def feeds(self) -> Values:
        if self._samples.given:
            return self._samples.given[0]
        with suppress(CheckError):
            return self._samples.generator.values(self.dims, PLANNING)
        return {}

    @property
    def dims(self) -> dict[str, int]:
        return self._concrete[0]

    def sized(self, names: Collection[str]) -> Mapping[str, ValueFacts]:
        facts = self._concrete[1]
        unknown = (facts[name] for name in names if name in facts)
        if self.may_run and any(fact.shape is None and not fact.other for fact in unknown):
            for name, (step, position) in self._trace.items():
                if facts[name].shape is None and position < len(step.outputs):
                    element, shape = step.outputs[position]
                    facts[name] = ValueFacts(
                        facts[name].element or element_named(element), tuple(shape)
                    )
        return facts

    @cached_property
    def _trace(self) -> dict[str, tuple[child.Step, int]]:
        """One profiled run: for each value, its node's step and its place among the outputs."""
        if not self._fits(self._model):
            return {}
        progress.step("tracing the model")
        model = self._model.copy()
        for number, node in enumerate(model.graph.node):
            node.name = f"graphcut.node.{number}"
        try:
            with self._runtime.open(model, profile=True, provider="cpu") as session:
                session.run(self.feeds)
                steps = {step.name: step for step in session.profile()}
        except RunError as error:
            self._failed("some sizes are unknown", error)
            return {}
        return {
            name: (steps[node.name], position)
            for node in model.graph.node
            if node.name in steps
            for position, name in enumerate(filter(None, node.output))
        }

    def times(self, names: Sequence[str]) -> list[float]:
        if not (trace := self._trace):
            raise InputError("times come from a profile, and the model does not run here")
        return [trace[name][0].microseconds / 1e6 if name in trace else 0.0 for name in names]

    def extend(self, meanings: Mapping[str, str]) -> None:
        for facts in (self._concrete[1], self._symbolic):
            facts |= {new: facts[old] for new, old in meanings.items()}

    def seconds(self, model: Model) -> float | None:
        progress.step("measuring time")
        with (
            suppress(RunError),
            self._runtime.open(model, "default", provider=self._provider) as session,
        ):
            return session.seconds(self.feeds)
        return None

    def runtime_ops(self) -> list[str]:
        with suppress(RunError):
            return self._runtime.worker.call(child.op_names)
        return []

    @cached_property
    def _provider(self) -> str:
        with suppress(CheckError):
            return self._runtime.provider
        self._measuring = False  # never a CPU figure where a GPU was asked for
        return "cpu"

    def observe(
        self, model: Model, level: str = "default", run: bool = False
    ) -> Observation | None:
        provider = self._provider
        run = run and self._measuring and self._fits(model)
        values = self.feeds | self._passed if run else {}
        run = run and all(value.name in values for value in model.inputs)
        progress.step("measuring memory" if run else "asking onnxruntime what it fuses")
        ran, steps = None, []
        try:
            with self._runtime.open(
                model, level, profile=run, save=True, provider=provider
            ) as session:
                proto, _ = read_proto(session.folder / "optimised.onnx")
                ran = Model(proto, take_pins(proto))
                ran.set_control_edges([])
                if run:
                    self._passed |= session.run(values)
                    steps = session.profile()
        except (RunError, InputError) as error:
            if ran is None:
                return None
            self._failed("memory was not measured", RunError(str(error)))
        if not steps:
            return Observation(ran, None, {})
        on_device = [s for s in steps if (s.provider == child.CPU) == (provider == "cpu")]
        peak = max((step.after - on_device[0].before for step in on_device), default=0)
        named = {step.name: step for step in steps}
        facts = {
            name: ValueFacts(element_named(element), tuple(shape))
            for node in ran.graph.node
            if node.name in named
            for name, (element, shape) in zip(
                filter(None, node.output), named[node.name].outputs, strict=False
            )
        }
        return Observation(ran, Measurement(peak, sum(s.output_bytes + 4096 for s in steps)), facts)

    def _fits(self, model: Model) -> bool:
        """Say whether a run is worth trying, by the estimate."""
        facts = self._concrete[1]
        inputs = sum(facts[value.name].size or 0 for value in self._model.inputs)
        if inputs + default_peak(model, facts) <= machine_memory():
            return True
        self._failed("", RunError("out of memory"))
        return False

    def _failed(self, what: str, error: RunError) -> None:
        if error.out_of_memory:
            self.too_large = True
            self._warn("the original is too large to run here at these sizes, so they are inferred")
        else:
            self._warn(f"{what}, as the model does not run at the sizes assumed: {error}")


def machine_memory() -> float:
    """Return the bytes that this machine, or this container, has."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)

"""Answers to the passes' questions about a model: by inference where it can tell, or by a run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from graphcut import progress
from graphcut.analysis.order import (
    PinRule,
    default_peak,
    in_default_order,
    no_pin,
    pin_on,
    slice_pin_on,
)
from graphcut.errors import CheckError, InputError
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model, store_control_edges
from graphcut.ir.pins import take_pins
from graphcut.measure.describe import Describer
from graphcut.measure.observed import Measurement, Observation
from graphcut.measure.placement import placement
from graphcut.measure.planning import PlanningInputs
from graphcut.measure.trace import Trace, output_facts, trace
from graphcut.ort import child
from graphcut.ort.devices import HOST
from graphcut.ort.machine import machine_memory
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError
from graphcut.storage.read import read_optimised

#: Starting a node takes about as long as writing this many bytes.
_NODE_WORK = 4096
#: The arena rounds each buffer up, so its mark may be this far above the bytes asked for.
_ROUNDING, _ROUNDING_BYTES = 1.01, 64 * 1024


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
    #: `accelerator` or `host`, if it is a part of a split by device.
    device: str | None = None
    #: The provider that the result is written for, if that is not the one that runs it here.
    target: str = ""
    #: For each tensor asked about so far, whether the provider leaves its node to the CPU.
    _left: dict[str, bool] = field(default_factory=dict, repr=False)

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
        if self.can_run(model):
            progress.step("tracing the model")
            try:
                return trace(self.runtime, model, self.feeds)
            except RunError as error:
                self._failed("some sizes are unknown", error)
        return None

    def runtime_ops(self) -> list[str]:
        """Return the names of the ops that onnxruntime knows."""
        with suppress(RunError):
            return self.runtime.worker.call(child.op_names)
        return []

    @cached_property
    def provider(self) -> Provider | None:
        """The provider that runs the model, or None if the one asked for does not work."""
        with suppress(CheckError):
            return self.runtime.host if self.device == "host" else self.runtime.provider
        return None

    def left_on_cpu(self, model: Model) -> set[str]:
        """Return the tensors that the CPU computes in a session of another provider."""
        if self.target or not self.provider or self.provider.is_host:
            return set()
        outputs = [list(filter(None, node.output)) for node in model.graph.node]
        if not all(name in self._left for names in outputs for name in names):
            left: Collection[int] = ()
            with suppress(RunError):
                found = placement(self.runtime, model, self.provider).left
                left = {top for top, nodes in found.items() if model.graph.node[top] in nodes}
            for top, names in enumerate(outputs):
                self._left.update(dict.fromkeys(names, top in left))
        return {name for names in outputs for name in names if self._left[name]}

    def pin_rule(self, model: Model, needed: bool = True) -> PinRule:
        """Return the pins that copy nothing on the provider. An accelerator gets only `needed` ones."""
        here = None if self.target else self.provider
        kind = (here or Provider(self.target or self.runtime.requested)).traits.pin
        if not kind or (self.device == "accelerator" and not needed):
            return no_pin
        return pin_on if kind == "Size" else partial(slice_pin_on, self.left_on_cpu(model))

    def _can_measure(self) -> bool:
        """Say whether peaks can be measured, and warn if the provider is why they cannot."""
        provider = self.provider  # without it, no CPU figure may stand in for the device's
        if (
            self.may_measure
            and provider
            and not (provider.reports_memory and provider.writes_graph)
        ):
            self._warn_unmeasurable(provider)
            return False
        return self.may_measure and provider is not None

    def _warn_unmeasurable(self, provider: Provider) -> None:
        why = "before onnxruntime 1.28" if provider.is_host else f"on {provider.name}"
        own = "" if provider.writes_graph else "; it compiles its nodes, and chooses their order"
        self.warn(f"memory cannot be measured {why}, so every figure is an estimate{own}")

    def observe(
        self, model: Model, level: str = "default", run: bool = False
    ) -> Observation | None:
        """Load a model, if it loads. With `run`, measure it, unless that is off or fails."""
        provider = self.provider or self.runtime.host
        run = run and self._can_measure() and self.can_run(model)
        if not provider.writes_graph:
            return self._as_written(model, provider)
        progress.step("measuring memory" if run else "asking onnxruntime what it fuses")
        ran = None
        saved: child.Saved = "places" if provider.is_host else "weights"
        try:
            with self.runtime.open(
                model, level, profile=run, save=True, saved=saved, packs=run, provider=provider
            ) as session:
                proto = read_optimised(session.folder / "optimised.onnx")
                store_control_edges(proto, [])
                ran = _in_running_order(Model(proto, take_pins(proto)), model)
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
        on_device = [s for s in steps if (s.provider == HOST) == provider.is_host]
        if steps and not any(step.after for step in on_device):  # a profile without memory figures
            if on_device:
                self._warn_unmeasurable(provider)
            else:
                self.warn(f"memory was not measured, as {provider.name} takes no node")
            return Observation(ran, outputs=outputs)
        peak = _peak(on_device, scratch=not self.target)  # the target has other kernels
        work = sum(step.output_bytes + _NODE_WORK for step in steps)
        named = {step.name: step for step in steps}
        facts = {
            name: fact
            for node in ran.graph.node
            if node.name in named
            for name, fact in output_facts(node, named[node.name]).items()
        }
        in_use = _in_use(ran, steps, on_device, peak)
        return Observation(ran, Measurement(peak, work), facts, outputs, in_use)

    def _as_written(self, model: Model, provider: Provider) -> Observation | None:
        """Stand in for the graph of a provider that compiles its nodes, and shows none of them."""
        with suppress(RunError), self.runtime.open(model, "default", provider=provider):
            return Observation(in_default_order(model))
        return None

    def outputs(self, model: Model) -> Mapping[str, Any]:
        """Return what a part gives to later ones, if those are to be measured."""
        if self.may_measure and self.provider and self.can_run(model):
            with suppress(RunError), self.runtime.open(model, provider=self.provider) as session:
                return session.run(self.feeds)
        return {}

    def too_large(self, model: Model) -> bool:
        """Say whether a run needs more memory than the machine has, by the estimate."""
        facts = self.inputs.facts(model)
        inputs = sum(facts[value.name].size or 0 for value in model.inputs)
        return inputs + default_peak(model.unindexed(), facts) > machine_memory()

    def can_run(self, model: Model) -> bool:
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


def _in_running_order(ran: Model, source: Model) -> Model:
    """A session saves a graph in the order that it runs, but one that it left alone as it was."""
    saved, given = ([node.output for node in each.graph.node] for each in (ran, source))
    return in_default_order(ran) if saved == given else ran


def _peak(steps: Sequence[child.Step], scratch: bool = True) -> int:
    """Return the most bytes in use above those of the loaded session."""
    if not steps:
        return 0
    between_nodes = max(step.after for step in steps) - steps[0].before
    if not scratch:
        return between_nodes
    inside = steps[-1].high_water - steps[0].rounded_before  # this sees a kernel's scratch too
    return inside if inside > between_nodes * _ROUNDING + _ROUNDING_BYTES else between_nodes


def _in_use(
    ran: Model, steps: Sequence[child.Step], on_device: Sequence[child.Step], peak: int
) -> list[int]:
    """Return the most bytes in use during each node. The steps of a body precede their node's."""
    if not on_device:
        return []
    sizes = {id(step): step.after - on_device[0].before for step in on_device}
    if peak > max(sizes.values()):  # inside the kernel that last raised the high-water mark
        sizes[id(max(on_device, key=lambda step: step.high_water))] = peak
    nodes, found, size, most = ran.graph.node, list[int](), 0, 0
    for step in steps:
        size = sizes.get(id(step), size)
        most = max(most, size)
        if len(found) < len(nodes):
            node = nodes[len(found)]
            if step.name == node.name if node.name else step.op == node.op_type:
                found.append(most)
                most = 0
    return found if len(found) == len(nodes) and max(found, default=0) == peak else []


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

"""Answers to the passes' questions: by inference where it can tell, or else by a run."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from graphcut import progress
from graphcut.errors import CheckError, InputError, some
from graphcut.model import walk
from graphcut.model.core import Model
from graphcut.model.infer import Inference, fill, infer_for
from graphcut.model.kinds import Dim, Kind, axis_name, kind_of, unexplained
from graphcut.model.memory import default_peak
from graphcut.model.observed import Measurement, Observation
from graphcut.model.pins import take_pins
from graphcut.model.proto import pb
from graphcut.model.read import read_proto
from graphcut.runtime import child
from graphcut.runtime.generate import PLANNING, dims_of
from graphcut.runtime.samples import Samples
from graphcut.runtime.sessions import Runtime, Values, element_named, parse_type
from graphcut.runtime.worker import RunError


class RuntimeProbe:
    """The `Probe` of a command. Its figures are for one set of inputs, `feeds`."""

    def __init__(
        self, runtime: Runtime, samples: Samples, measuring: bool, warn: Callable[[str], None]
    ) -> None:
        self._runtime, self._samples, self._warn = runtime, samples, warn
        self._model = samples.model
        self._measuring = measuring
        self._readable: dict[object, str] = {}
        self._taken: set[str] = set()
        #: What parts have returned, for the parts after them.
        self._passed: Values = {}
        #: Whether the model needs more memory at these sizes than the machine has.
        self.too_large = False
        #: Whether sizes that inference leaves open are found by a run.
        self.may_run = True

    # Types

    @cached_property
    def _symbolic(self) -> dict[str, Kind]:
        return Inference(self._model).kinds

    def typed(self, names: Collection[str]) -> Mapping[str, Kind]:
        kinds = self._symbolic
        if unknown := [name for name in names if name in kinds and not kinds[name].typed]:
            self._ask_runtime(unknown)
        return kinds

    def _ask_runtime(self, names: list[str]) -> None:
        """onnxruntime infers past its own contrib ops when it loads a model."""
        own = {dim for value in self._model.inputs for dim in kind_of(value.type).dims or ()}
        with (
            suppress(RunError),
            self._runtime.open(self._model, expose=names, provider="cpu") as session,
        ):
            for name in names:
                words, shape = session.declared[name]
                kind = kind_of(parse_type(words))
                dims = tuple(dim if isinstance(dim, int) or dim in own else None for dim in shape)
                found = kind._replace(dims=dims) if dims and kind.element else kind
                self._symbolic[name] = fill(self._symbolic[name], found)

    def describe(self, names: Collection[str]) -> dict[str, pb.ValueInfoProto]:
        kinds, graph = self._symbolic, self._model.graph

        def rankless() -> list[str]:
            wanted = ((name, kinds[name]) for name in names)
            return [
                n
                for n, k in wanted
                if k.dims is None and not k.other and not (k.typed and k.rank_varies)
            ]

        if missing := rankless():
            self._ask_runtime(missing)
        if untyped := [f"'{name}'" for name in names if not kinds[name].typed]:
            raise InputError(
                f"the type of {some(untyped)} cannot be inferred, and the cut needs it\n"
                "add value_info for it to the model, or cut elsewhere"
            )
        if missing := [name for name in rankless() if not kinds[name].rank_varies]:
            self._trace_ranks(missing)
        if open_rank := [f"'{n}'" for n in names if kinds[n].element and kinds[n].dims is None]:
            self._warn(
                f"the rank of {some(open_rank)} is left open, as it can vary or is unknown; "
                "onnxruntime accepts that, and onnx's checker does not"
            )
        declared = {value.name: value for value in (*graph.value_info, *graph.output)}
        inputs = {value.name: value for value in graph.input}
        return {
            name: inputs.get(name) or self._value_info(name, kinds[name], declared.get(name))
            for name in names
        }

    def _trace_ranks(self, names: list[str]) -> None:
        try:
            feeds, results = self._samples.run(self._runtime, names, "cpu")
        except CheckError:
            return
        sizes = [dims_of(self._model, values) for values in feeds]
        for name in names:
            shapes = [np.shape(values[name]) for values in results]
            if len(set(map(len, shapes))) == 1:
                # A run never fixes a dimension. It only shows one that follows an input's.
                dims = tuple(
                    next(
                        (
                            d
                            for d in sizes[0]
                            if len(set(seen)) > 1 and seen == tuple(s.get(d) for s in sizes)
                        ),
                        None,
                    )
                    for seen in zip(*shapes, strict=True)
                )
                self._symbolic[name] = self._symbolic[name]._replace(dims=dims)

    def _value_info(
        self, name: str, kind: Kind, declared: pb.ValueInfoProto | None
    ) -> pb.ValueInfoProto:
        dims = kind.dims and tuple(
            self._dim_name(dim, name, axis) if unexplained(dim) else dim
            for axis, dim in enumerate(kind.dims)
        )
        info = pb.ValueInfoProto(name=name)
        if declared:
            info.CopyFrom(declared)
        info.type.CopyFrom(kind._replace(dims=dims).type_proto())
        if declared and declared.type.denotation:
            info.type.denotation = declared.type.denotation
        old = declared.type.tensor_type.shape.dim if declared else []
        for before, dim in zip(old, info.type.tensor_type.shape.dim, strict=False):
            if before.denotation:
                dim.denotation = before.denotation
        return info

    def _dim_name(self, dim: Dim, tensor: str, axis: int) -> str:
        key = dim or (tensor, axis)
        if key not in self._readable:
            # Dimensions of one name are equal to onnxruntime, so two unknowns may not share one.
            self._readable[key] = walk.fresh(axis_name(tensor, axis), self._taken)
            self._taken.add(self._readable[key])
        return self._readable[key]

    # Sizes

    @cached_property
    def _concrete(self) -> tuple[dict[str, int], dict[str, Kind]]:
        """Return the first sizes that fit the model, and each value's shape at them."""
        first = None
        for dims, values in self._candidates():
            inference = infer_for(self._model, values)
            if first is None or not inference.conflict:
                first = dims, inference.kinds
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

    def sized(self, names: Collection[str]) -> Mapping[str, Kind]:
        kinds = self._concrete[1]
        unknown = (kinds[name] for name in names if name in kinds)
        if self.may_run and any(kind.shape is None and not kind.other for kind in unknown):
            for name, (step, position) in self._trace.items():
                if kinds[name].shape is None and position < len(step.outputs):
                    element, shape = step.outputs[position]
                    kinds[name] = Kind(kinds[name].element or element_named(element), tuple(shape))
        return kinds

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

    # The runtime's own view

    def extend(self, meanings: Mapping[str, str]) -> None:
        for kinds in (self._concrete[1], self._symbolic):
            kinds |= {new: kinds[old] for new, old in meanings.items()}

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
        seconds = sum(step.microseconds for step in steps) / 1e6
        named = {step.name: step for step in steps}
        kinds = {
            name: Kind(element_named(element), tuple(shape))
            for node in ran.graph.node
            if node.name in named
            for name, (element, shape) in zip(
                filter(None, node.output), named[node.name].outputs, strict=False
            )
        }
        return Observation(
            ran, Measurement(peak, sum(s.output_bytes + 4096 for s in steps), seconds), kinds
        )

    def _fits(self, model: Model) -> bool:
        """Say whether a run is worth trying, by the estimate."""
        kinds = self._concrete[1]
        inputs = sum(kinds[value.name].size or 0 for value in self._model.inputs)
        if inputs + default_peak(model, kinds) <= machine_memory():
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

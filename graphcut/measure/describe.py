"""The types of values that become inputs or outputs: by inference, by loading, or by a run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from graphcut.analysis.infer import fill, symbolic_facts
from graphcut.errors import CheckError, InputError, some
from graphcut.inputs.generate import dims_of
from graphcut.inputs.samples import Samples
from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import Dim, ValueFacts, axis_name, facts_of, unexplained
from graphcut.ort.sessions import Runtime, parse_type
from graphcut.ort.worker import RunError

ValueInfos = dict[str, pb.ValueInfoProto]


class Describer:
    """Answers that hold for any inputs."""

    def __init__(self, runtime: Runtime, samples: Samples, warn: Callable[[str], None]) -> None:
        self._runtime, self._samples, self._warn = runtime, samples, warn
        self._readable: dict[object, str] = {}
        self._taken: set[str] = set()

    def typed(self, model: Model, names: Collection[str]) -> Facts:
        """Return what is known of the model's values, with the types of `names` if at all possible."""
        facts = symbolic_facts(model)
        if unknown := [name for name in names if name in facts and not facts[name].typed]:
            return self._ask_runtime(model, unknown)
        return facts

    def _ask_runtime(self, model: Model, names: list[str]) -> Facts:
        """onnxruntime infers past its own contrib ops when it loads a model."""
        facts, learnt = symbolic_facts(model), {}
        own = {dim for value in model.inputs for dim in facts_of(value.type).dims or ()}
        with suppress(RunError), self._runtime.open(model, expose=names, provider="cpu") as session:
            for name in names:
                words, shape = session.declared[name]
                fact = facts_of(parse_type(words))
                dims = tuple(dim if isinstance(dim, int) or dim in own else None for dim in shape)
                found = fact._replace(dims=dims) if dims and fact.element else fact
                learnt[name] = fill(facts[name], found)
        return _learn(model, learnt)

    def interface(
        self, model: Model, inputs: Collection[str], outputs: Collection[str]
    ) -> tuple[ValueInfos, ValueInfos]:
        """Describe values that become inputs and outputs. The model's own keep their declarations."""
        declared = {value.name: value for value in model.graph.output if value.type.ByteSize()}
        wanted = [*inputs, *(name for name in outputs if name not in declared)]
        described = self._describe(model, list(dict.fromkeys(wanted))) if wanted else {}
        return described, described | declared

    def _describe(self, model: Model, names: Collection[str]) -> ValueInfos:
        facts, graph = symbolic_facts(model), model.graph

        def rankless() -> list[str]:
            wanted = ((name, facts[name]) for name in names)
            return [
                n
                for n, k in wanted
                if k.dims is None and not k.other and not (k.typed and k.rank_varies)
            ]

        if missing := rankless():
            facts = self._ask_runtime(model, missing)
        if untyped := [f"'{name}'" for name in names if not facts[name].typed]:
            raise InputError(
                f"the type of {some(untyped)} cannot be inferred, and the cut needs it\n"
                "add value_info for it to the model, or cut elsewhere"
            )
        if missing := [name for name in rankless() if not facts[name].rank_varies]:
            facts = _learn(model, self._traced_ranks(facts, missing))
        if open_rank := [f"'{n}'" for n in names if facts[n].element and facts[n].dims is None]:
            self._warn(
                f"the rank of {some(open_rank)} is left open, as it can vary or is unknown; "
                "onnxruntime accepts that, and onnx's checker does not"
            )
        declared = {value.name: value for value in (*graph.value_info, *graph.output)}
        inputs = {value.name: value for value in graph.input}
        return {
            name: inputs.get(name) or self._value_info(name, facts[name], declared.get(name))
            for name in names
        }

    def _traced_ranks(self, facts: Facts, names: list[str]) -> dict[str, ValueFacts]:
        try:
            feeds, results = self._samples.run(self._runtime, names, "cpu")
        except CheckError:
            return {}
        sizes = [dims_of(self._samples.model, values) for values in feeds]
        courses = {dim: tuple(sample.get(dim) for sample in sizes) for dim in reversed(sizes[0])}
        followed = {course: dim for dim, course in courses.items() if len(set(course)) > 1}
        found = {}
        for name in names:
            shapes = [np.shape(values[name]) for values in results]
            if len(set(map(len, shapes))) == 1:
                # A run never fixes a dimension. It only shows one that follows an input's.
                dims = tuple(followed.get(seen) for seen in zip(*shapes, strict=True))
                found[name] = facts[name]._replace(dims=dims)
        return found

    def _value_info(
        self, name: str, fact: ValueFacts, declared: pb.ValueInfoProto | None
    ) -> pb.ValueInfoProto:
        dims = fact.dims and tuple(
            self._dim_name(dim, name, axis) if unexplained(dim) else dim
            for axis, dim in enumerate(fact.dims)
        )
        info = pb.ValueInfoProto(name=name)
        if declared:
            info.CopyFrom(declared)
        info.type.CopyFrom(fact._replace(dims=dims).type_proto())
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


def _learn(model: Model, more: Mapping[str, ValueFacts]) -> Facts:
    facts = symbolic_facts(model)
    model.facts.own[None] = facts = replace(facts, by_name={**facts.by_name, **more})
    return facts

"""The types of values that become inputs or outputs. They state only what is proved."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection
from contextlib import suppress

from graphcut.analysis.infer import assume, symbolic_facts
from graphcut.analysis.value_info import proved_value_info
from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.carve import drop_declared_shapes
from graphcut.ir.dims import unexplained
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.values import Dim, ValueFacts, axis_name, facts_of
from graphcut.ort.sessions import Runtime, parse_type
from graphcut.ort.worker import RunError

ValueInfos = dict[str, pb.ValueInfoProto]


class Describer:
    """Answers that hold for any inputs."""

    def __init__(self, runtime: Runtime, warn: Callable[[str], None]) -> None:
        self._runtime, self._warn = runtime, warn
        self._readable: dict[Dim, str] = {}
        self._taken: set[str] = set()

    def typed(self, model: Model, names: Collection[str]) -> Facts:
        """Return what is known of the model's values, with the types of `names` if at all possible."""
        facts = symbolic_facts(model)
        if any(name in facts and not facts[name].typed for name in names):
            return self._ask_runtime(model)
        return facts

    def restated(self, model: Model) -> Model:
        """Return the model with only proved sizes in its value_info."""
        model, meanings = proved_value_info(model, symbolic_facts(model))
        self._taken.update(meanings)
        self._readable |= {
            dim: name for name, dim in meanings.items() if name == str(dim) and not unexplained(dim)
        }
        return model

    def _ask_runtime(self, model: Model) -> Facts:
        """Learn types and ranks from onnxruntime, which infers them for its own ops on loading."""
        facts, learnt = symbolic_facts(model), {}
        names = [
            name
            for node in model.graph.node
            for name in filter(None, node.output)
            if not facts[name].typed or (_rankless(facts[name]) and _is_foreign(node))
        ]
        if not names:
            return facts
        bare = Model(walk.copied(model.proto))
        drop_declared_shapes(bare.proto)
        with suppress(RunError), self._runtime.open_for_facts(bare, expose=names) as session:
            for name in names:
                words, shape = session.declared[name]
                fact = facts_of(parse_type(words))
                # A session reports a scalar and an unknown rank alike.
                dims = (None,) * len(shape) if shape and fact.element else None
                learnt[name] = fact._replace(dims=dims)
        # What follows from the outputs of other domains' ops is better inferred than asked for.
        foreign = {name for node in model.graph.node if _is_foreign(node) for name in node.output}
        facts = assume(model, {name: learnt[name] for name in learnt if name in foreign})
        rest = {name: learnt[name] for name in learnt if not facts[name].typed}
        return assume(model, rest) if rest else facts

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
        if any(_rankless(facts[name]) for name in names):
            facts = self._ask_runtime(model)
        if untyped := [name for name in names if not facts[name].typed]:
            raise InputError(
                f"the type of {some(map(repr, untyped))} cannot be inferred, and the cut needs it\n"
                "cut elsewhere, or state it to split or extract, as in --type "
                + shlex.quote(f"{untyped[0]}=float32[batch,8]")
            )
        if open_rank := [f"'{n}'" for n in names if facts[n].element and facts[n].dims is None]:
            self._warn(
                f"the rank of {some(open_rank)} is left open, as it can vary or is unknown; "
                "onnxruntime accepts that, and onnx's checker does not; --type can state it"
            )
        declared = {value.name: value for value in (*graph.value_info, *graph.output)}
        inputs = {value.name: value for value in graph.input}
        self._taken.update(str(dim) for name in inputs for dim in facts[name].dims or ())
        return {
            name: inputs.get(name) or self._value_info(name, facts[name], declared.get(name))
            for name in names
        }

    def _value_info(
        self, name: str, fact: ValueFacts, declared: pb.ValueInfoProto | None
    ) -> pb.ValueInfoProto:
        dims = fact.dims and tuple(
            dim if isinstance(dim, int | str) else self._dim_name(dim, name, axis)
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
        """Name an expression. onnxruntime takes dims of one name to be equal, so each has its own."""
        if dim not in self._readable:
            name = axis_name(tensor, axis) if unexplained(dim) else str(dim)
            self._readable[dim] = walk.fresh(name, self._taken)
            self._taken.add(self._readable[dim])
        return self._readable[dim]


def _rankless(fact: ValueFacts) -> bool:
    return fact.dims is None and not fact.other


def _is_foreign(node: pb.NodeProto) -> bool:
    """Say whether a node's op is neither ONNX's nor one with a shape rule."""
    return node.domain not in walk.ONNX_DOMAINS and not op_of(node).shape

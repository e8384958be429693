"""The flags of `specialize` that make an If take a branch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphcut.analysis.infer import concrete_facts
from graphcut.ir import walk
from graphcut.ir.arrays import dtype_of
from graphcut.ir.carve import Carver
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.values import facts_of
from graphcut.plan.dag import reach

#: How many combinations of values are tried.
_TRIES = 64


def selecting_flags(
    model: Model, node: int, branch: str, feeds: Mapping[str, Any] | None = None
) -> list[str] | None:
    """Return flags under which an If of the main graph takes `branch`, if some are found.

    The sizes and values in `feeds` are tried first; no other sizes are.
    """
    index, feeds = model.index, feeds or {}
    dag, condition = index.dag, index.nodes[node].input[0]
    maker = dag.producer[index.ids[condition]]
    cone = sorted(reach([maker] if maker >= 0 else [], dag.sources))
    carver = Carver(model)
    read = {condition, *carver.needs(cone)}
    by_value = {condition}.union(
        index.names[value]
        for number in cone
        for value in dag.reads[number]
        if not op_of(index.nodes[number]).reads_shape
    )
    inputs = [value for value in model.feedable if value.name in read]
    flags = [v for v in inputs if v.name in by_value and _is_one_number(v)]
    sized = [v for v in inputs if v not in flags and facts_of(v.type).shape is None]
    shapes = {v.name: feeds[v.name].shape for v in sized if hasattr(feeds.get(v.name), "shape")}
    small = carver.carve(cone, inputs, [pb.ValueInfoProto(name=condition)])
    blind = concrete_facts(small, {})
    choices = (list(dict.fromkeys(_guesses(value, blind, feeds))) for value in flags)
    for numbers in itertools.islice(itertools.product(*choices), _TRIES):
        chosen = {
            value.name: np.full(facts_of(value.type).shape or (), number)
            for value, number in zip(flags, numbers, strict=True)
        }
        for known in ({}, shapes):
            found = _facts_given(small, chosen, known)[condition]
            if found.exact and any(found.content or ()) == (branch == "then"):
                values = (f"{v.name}={str(n).lower()}" for v, n in zip(flags, numbers, strict=True))
                sizes = (f"{name}={','.join(map(str, shapes[name]))}" for name in known)
                words = [*(("--value", v) for v in values), *(("--shape", s) for s in sizes)]
                return [word for pair in words for word in pair]
    return None


def _facts_given(model: Model, values: Mapping[str, Any], shapes: Mapping[str, Any]) -> Facts:
    """Return the facts given `values`, and only the `shapes` of other inputs."""
    proto = walk.copied(model.proto)
    for value in proto.graph.input:
        if value.name in shapes:
            fact = facts_of(value.type)._replace(dims=shapes[value.name])
            value.type.CopyFrom(fact.type_proto())
    return concrete_facts(Model(proto), values)


def _is_one_number(value: pb.ValueInfoProto) -> bool:
    fact = facts_of(value.type)
    return fact.shape is not None and set(fact.shape) <= {1} and fact.size is not None


def _guesses(value: pb.ValueInfoProto, facts: Facts, feeds: Mapping[str, Any]) -> Iterator[Any]:
    """Yield values for an input: the one fed, then numbers on either side of the constants near."""
    dtype = dtype_of(facts_of(value.type).element)
    if value.name in feeds:
        yield np.asarray(feeds[value.name]).astype(dtype).item()
    if dtype.kind == "b":
        yield from (False, True)
        return
    kind = int if dtype.kind in "iu" else float
    constants = (n for fact in facts.values() if fact.exact for n in fact.content or ())
    for constant in (*constants, 1):
        if abs(constant) < 2**31:
            yield from map(kind, (constant, constant / 2, constant * 2, constant - 1))

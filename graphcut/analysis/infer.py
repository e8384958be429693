"""Types and shapes of a model's values, inferred node by node. See docs/shapes.md.

The same walk proves symbolic shapes from the declared inputs, and finds sizes from concrete ones.
"""

from __future__ import annotations

import importlib
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from graphcut import progress
from graphcut.analysis import shape_math
from graphcut.analysis.control_flow import Iteration, either
from graphcut.analysis.node_facts import (
    Opsets,
    by_onnx,
    constant_facts,
    node_facts,
    schema_of,
    tensor_facts,
    without_shape,
)
from graphcut.ir import walk
from graphcut.ir.dims import unexplained, unknown
from graphcut.ir.facts import Facts
from graphcut.ir.index import Index, build_index
from graphcut.ir.inline import bind_attributes
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.stale import outdates
from graphcut.ir.values import UNKNOWN, Dim, ValueFacts, axis_name, facts_of

#: Calls stop being followed after this many nodes, as nested calls can multiply without end.
_CALL_BUDGET = 2_000_000
#: Likewise for walking the bodies of nested loops again in search of an invariant.
_LOOP_BUDGET = 50_000
#: Progress is reported once in this many nodes, as a report costs more than most nodes do.
_PROGRESS_NODES = 4096
#: The key under which a model keeps the facts that `assume` was given.
_ASSUMED = "assumed"
#: Exporters give these names to any dynamic dimension, so two that share one may differ.
ANONYMOUS = ("-1", "*", "None", "none", "dynamic", "unk")

#: Walks a body with these inputs and inherited facts; returns its facts and its outputs'.
_BodyWalk = Callable[[Index, Sequence[ValueFacts], Facts | None], tuple[Facts, list[ValueFacts]]]


def opsets_of(imports: Sequence[pb.OperatorSetIdProto]) -> Opsets:
    return tuple((walk.domain(o.domain), o.version) for o in imports)


class _Inference:
    def __init__(self, model: Model, concrete: bool) -> None:
        self._functions = model.callees
        self._memo: dict[object, tuple[list[ValueFacts], bool]] = {}
        self._budget, self._loop_budget = _CALL_BUDGET, _LOOP_BUDGET
        self._concrete = concrete
        #: The sizes of named dimensions, as far as the concrete inputs give them.
        self._sizes: dict[Dim, Dim] = {}
        self._input_dims: set[str] = set()
        #: Whether onnx found shapes that cannot go together, and whether a new value has no shape.
        self._conflict = self._open = False
        #: Whether an inherited fact has proved wrong.
        self._outdated = False

    def run(self, model: Model, inputs: Mapping[str, ValueFacts], old: Facts | None) -> Facts:
        facts: dict[str, ValueFacts] = {}
        self._weights(model.graph, facts, old)
        taken = {str(dim) for value in model.feedable for dim in facts_of(value.type).dims or ()}
        for value in model.feedable:
            declared = facts_of(value.type)
            if value.name in inputs:
                facts[value.name] = given = inputs[value.name]
                self._sizes.update(zip(declared.dims or (), given.dims or (), strict=False))
            elif old and value.name in old:
                facts[value.name] = old[value.name]
            elif not self._concrete or value.name not in facts:
                dims = list(declared.dims or ())
                for axis, dim in enumerate(dims):
                    if dim is None or dim in ANONYMOUS:
                        dims[axis] = name = walk.fresh(axis_name(value.name, axis), taken)
                        taken.add(name)
                facts[value.name] = declared._replace(dims=declared.dims and tuple(dims))
        self._input_dims = taken.difference(ANONYMOUS)
        found = self._walk(model.index, facts, opsets_of(model.proto.opset_import), old, top=True)
        if self._outdated:
            return _Inference(model, self._concrete).run(model, inputs, None)
        traced = bool(old and old.traced and not self._open)
        return replace(found, conflict=self._conflict, traced=traced)

    def _weights(
        self, graph: pb.GraphProto, facts: MutableMapping[str, ValueFacts], old: Facts | None
    ) -> None:
        for tensor in graph.initializer:
            facts[tensor.name] = fact = (old and old.get(tensor.name)) or tensor_facts(tensor)
            if old and tensor.name in old.rewritten:
                self._outdated |= outdates(tensor_facts(tensor), fact)
        for sparse in graph.sparse_initializer:
            facts[sparse.values.name] = ValueFacts(sparse.values.data_type, tuple(sparse.dims))

    def _walk(
        self,
        index: Index,
        facts: dict[str, ValueFacts],
        opsets: Opsets,
        old: Facts | None,
        bound: Mapping[str, pb.AttributeProto] | None = None,
        top: bool = False,
    ) -> Facts:
        """Add the facts of the graph's nodes to `facts`; those in `old` still hold."""
        owner, inherited = index.owner, old.by_name if old else {}
        rewritten = old.rewritten if old else frozenset()
        declared = {value.name: value for value in owner.value_info}
        if isinstance(owner, pb.GraphProto):
            declared |= {value.name: value for value in owner.output}
        inner: dict[str, Sequence[Facts | None]] = {}
        for done, number in enumerate(index.order):
            if top and not done % _PROGRESS_NODES:
                progress.step("inferring shapes", done, len(index.nodes))
            node = index.nodes[number]
            function = self._functions.get(walk.callee(node)) if self._functions else None
            outputs = node.output[:]
            if old and not function and number not in index.bodies:
                kept = {name: inherited[name] for name in outputs if name in inherited}
                if len(kept) == len(index.dag.writes[number]) and rewritten.isdisjoint(kept):
                    facts |= kept
                    continue
            node = node if bound is None else _bind(node, bound)
            given = [facts.get(name, UNKNOWN) for name in node.input[:]]
            if function:
                results, called = self._call(function, node, given)
                inner[walk.first_output(node)] = [called]
            elif number in index.bodies:
                bodies, before = index.bodies[number], old.inside(node) if old else ()
                results, inner[walk.first_output(node)] = self._bodies(
                    node, given, bodies, facts, opsets, bound, before
                )
            else:
                results = self._plain(node, given, opsets)
            for name, fact in zip(
                outputs, itertools.chain(results, itertools.repeat(UNKNOWN)), strict=False
            ):
                if name in declared and fact.shape is None:
                    stated = facts_of(declared[name].type)
                    if not self._concrete and not function and _is_plugin(node, opsets):
                        fact = self._plugin_output(stated, given)
                    else:
                        fact = self._with_declared(fact, stated)
                if name in inherited:
                    self._outdated |= name in rewritten and outdates(fact, inherited[name])
                    facts[name] = inherited[name]
                elif name:
                    facts[name] = named(fact)
                    self._open |= bool(old) and fact.shape is None and not fact.other
        return Facts(facts, inner)

    def _with_declared(self, fact: ValueFacts, declared: ValueFacts) -> ValueFacts:
        """Fill gaps from value_info. Its shapes may be stale, so they serve only for planning."""
        if not self._concrete:
            return fact if fact.typed else without_shape(declared)._replace(dims=fact.dims)
        if declared.dims:
            dims = (
                dim if isinstance(dim, int) else self._sizes.get(dim) if dim else None
                for dim in declared.dims
            )
            declared = declared._replace(dims=tuple(dims))
        return _fill(fact, declared)

    def _plugin_output(self, declared: ValueFacts, given: list[ValueFacts]) -> ValueFacts:
        """Believe value_info, the only specification that a plugin's op has. Fixed sizes after
        dynamic inputs were most likely left by an export at one size, so those are not believed."""
        stale = declared.shape is not None and any(f.typed and f.shape is None for f in given)
        dims = declared.dims and tuple(
            dim if not stale and (isinstance(dim, int) or dim in self._input_dims) else None
            for dim in declared.dims
        )
        return declared._replace(dims=dims)

    def _plain(
        self, node: pb.NodeProto, given: list[ValueFacts], opsets: Opsets
    ) -> list[ValueFacts]:
        if walk.is_op(node, "Constant") and node.attribute:
            return [constant_facts(node.attribute[0])]
        attributes = tuple([attribute.SerializeToString() for attribute in node.attribute[:]])
        slots = tuple(map(bool, node.input[:])), tuple(map(bool, node.output[:]))
        key = (node.domain, node.op_type, attributes, tuple(given), slots, opsets)
        if (found := self._memo.get(key)) is None:
            schema = None if op_of(node).shape else schema_of(node, opsets)
            if schema and not schema.has_type_and_shape_inference_function and schema.has_function:  # type: ignore[attr-defined]
                importlib.import_module("onnx.defs")  # which gives schemas their function_body
                body = schema.function_body
                return self._call(build_index(body), node, given, opsets)[0]
            self._memo[key] = found = node_facts(node, given, opsets, self._concrete)
        self._conflict |= found[1]
        return found[0]

    def _call(
        self, function: Index, node: pb.NodeProto, given: list[ValueFacts], opsets: Opsets = ()
    ) -> tuple[list[ValueFacts], Facts | None]:
        proto = function.owner
        self._budget -= len(function.nodes)
        if self._budget < 0 or not isinstance(proto, pb.FunctionProto):
            return [], None
        facts = dict(
            zip(proto.input, itertools.chain(given, itertools.repeat(UNKNOWN)), strict=False)
        )
        bound = {
            attribute.name: attribute for attribute in (*proto.attribute_proto, *node.attribute)
        }
        found = self._walk(function, facts, opsets_of(proto.opset_import) or opsets, None, bound)
        return [facts[name] for name in proto.output], found

    def _bodies(
        self,
        node: pb.NodeProto,
        given: list[ValueFacts],
        bodies: list[Index],
        outer: Mapping[str, ValueFacts],
        opsets: Opsets,
        bound: Mapping[str, pb.AttributeProto] | None,
        before: Sequence[Facts | None],
    ) -> tuple[list[ValueFacts], list[Facts | None]]:
        """Return the outputs of a node with bodies, and the facts in each body that may run."""
        captured = {name: outer[name] for body in bodies for name in body.captured}

        def enter(
            body: Index, inputs: Sequence[ValueFacts], old: Facts | None
        ) -> tuple[Facts, list[ValueFacts]]:
            graph, facts, conflict = body.owner, dict(captured), self._conflict
            assert isinstance(graph, pb.GraphProto)
            self._weights(graph, facts, old)
            for value, fact in zip(
                graph.input, itertools.chain(inputs, itertools.repeat(UNKNOWN)), strict=False
            ):
                if not fact.typed or (self._concrete and fact.dims is None):
                    fact = self._with_declared(fact, facts_of(value.type))
                facts[value.name] = (old and old.get(value.name)) or named(fact)
            found = self._walk(body, facts, opsets, old, bound)
            self._conflict = conflict  # these inputs may never run the body
            return found, [facts.get(value.name, UNKNOWN) for value in graph.output]

        olds = list(before) or [None] * len(bodies)
        if walk.is_op(node, "If") and given and len(node.attribute) == len(bodies) == len(olds):
            taken = any(given[0].content or ()) if given[0].exact else None
            found: list[Facts | None] = []
            returned = []
            for body, attribute, old in zip(bodies, node.attribute, olds, strict=True):
                skipped = taken == (attribute.name != "then_branch")
                if (skipped and self._concrete) or (before and old is None):
                    found.append(None)
                    continue
                inside, outputs = enter(body, (), old)
                found.append(inside)
                returned += [] if skipped else [outputs]
            return [either(sides[0], sides[-1]) for sides in zip(*returned, strict=False)], found
        graph = bodies[0].owner
        assert isinstance(graph, pb.GraphProto)
        # Opset 8's Scan, which has one input more than its body, is left to onnx.
        if walk.is_op(node, "Loop", "Scan") and len(graph.input) == len(given) > (
            node.op_type == "Loop"
        ):
            if before and olds[0] is None:
                return [], [None]
            return self._iterate(Iteration(node, given, graph), bodies[0], olds[0], enter)
        known = {name: fact for name, fact in zip(node.input, given, strict=True) if name}
        results = by_onnx(node, known | captured, opsets)[0]
        inner = [enter(body, (), old)[0] for body, old in zip(bodies, olds, strict=False)]
        return results if self._concrete else list(map(without_shape, results)), list(inner)

    def _iterate(
        self, loop: Iteration, body: Index, old: Facts | None, enter: _BodyWalk
    ) -> tuple[list[ValueFacts], list[Facts | None]]:
        """Widen the loop's state until a trip preserves it. At concrete sizes, the facts in the
        body are those of the first trip."""
        state = [fact._replace(content=None) for fact in loop.initial]
        was_open = self._open
        while True:
            self._loop_budget -= len(body.nodes)
            if spent := self._loop_budget < 0:
                state = list(map(without_shape, state))
            inputs = loop.first_trip() if spent and self._concrete else loop.any_trip(state)
            inner, returned = enter(body, inputs, old if spent else None)
            if spent or (wider := loop.widened(state, returned)) == state:
                break
            state = wider
        if not spent and (old or self._concrete):
            self._open = was_open
            inputs = loop.first_trip() if self._concrete else inputs
            inner = enter(body, inputs, old)[0]
        return loop.outputs(state, returned) if returned else [], [inner]


def _is_plugin(node: pb.NodeProto, opsets: Opsets) -> bool:
    """Say whether a node's op is defined by neither ONNX nor onnxruntime."""
    if node.domain in walk.ONNX_DOMAINS or node.domain.startswith("com.microsoft"):
        return node.op_type == "EPContext"
    return schema_of(node, opsets) is None


def named(fact: ValueFacts) -> ValueFacts:
    """Give each unknown a variable of its own, so that it is recognised where it reappears."""
    if fact.dims and None in fact.dims:
        fact = fact._replace(dims=tuple(unknown() if n is None else n for n in fact.dims))
    if fact.content and None in fact.content:
        items = (unknown(-math.inf) if item is None else item for item in fact.content)
        fact = fact._replace(content=tuple(items))
    return fact


def symbolic_facts(model: Model) -> Facts:
    """Return what holds for all inputs."""
    store = model.facts
    if None not in store.own:
        store.own[None] = _Inference(model, False).run(model, {}, store.inherited(None))
    return store.own[None]


def assume(model: Model, given: Mapping[str, ValueFacts]) -> Facts:
    """Infer the model's symbolic facts again, with those of some values taken as given."""
    store = model.facts
    before = store.own.get(_ASSUMED) or store.inherited(_ASSUMED) or Facts({})
    store.own[_ASSUMED] = assumed = Facts({**before, **{n: named(f) for n, f in given.items()}})
    store.own[None] = _Inference(model, False).run(model, {}, assumed)
    return store.own[None]


def concrete_facts(
    model: Model, values: Mapping[str, Any], key: Hashable = None, shape_only: Collection[str] = ()
) -> Facts:
    """Return the shapes that a set of inputs leads to. With `key`, the model keeps them.

    The elements of the inputs in `shape_only` are not followed.
    """
    store = model.facts
    if key is not None and key in store.own:
        return store.own[key]
    inputs = {}
    for declared in model.feedable:
        if declared.name in values:
            inputs[declared.name] = fact = facts_of(declared.type)
            if fact.element:
                array = values[declared.name]
                small = fact.element in shape_math.FOLLOWED and array.size <= shape_math.SMALL
                content = (
                    tuple(array.ravel().tolist())
                    if small and declared.name not in shape_only
                    else None
                )
                inputs[declared.name] = ValueFacts(fact.element, array.shape, content)
    old = None if key is None else store.inherited(key)
    facts = _Inference(model, True).run(model, inputs, old)
    if key is not None:
        store.own[key] = facts
    return facts


def _fill(fact: ValueFacts, more: ValueFacts) -> ValueFacts:
    """Return `fact`, with what it leaves unknown taken from `more`."""
    if not fact.typed:
        fact = fact._replace(element=more.element, other=more.other)
    if more.dims is None or fact.other:
        return fact
    if fact.dims is None:
        return fact._replace(dims=more.dims)
    if len(fact.dims) != len(more.dims):
        return fact
    pairs = zip(fact.dims, more.dims, strict=True)
    return fact._replace(dims=tuple(b if unexplained(a) and b is not None else a for a, b in pairs))


def _bind(node: pb.NodeProto, bound: Mapping[str, pb.AttributeProto]) -> pb.NodeProto:
    """Return a function's node with the attributes that the call gives it."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bind_attributes(result := walk.copied(node), bound)
    return result

"""Types and shapes of a model's values, from onnx's inference applied node by node.

The same walk gives named dimensions from the declared inputs, and sizes from concrete ones.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx
from onnx import numpy_helper

from graphcut import progress
from graphcut.analysis import shape_math
from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.index import Index, build_index
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.stored import loaded
from graphcut.ir.values import Dim, ValueFacts, axis_name, facts_of, unexplained

_T = pb.TensorProto
_UNKNOWN = ValueFacts()
#: Numbers for made-up dimensions. They are never reused, as facts pass from model to model.
_UNEXPLAINED = itertools.count()
#: Calls stop being followed after this many nodes, as nested calls can multiply without end.
_CALL_BUDGET = 2_000_000

Opsets = tuple[tuple[str, int], ...]


def tensor_facts(tensor: pb.TensorProto) -> ValueFacts:
    fact = ValueFacts(tensor.data_type, tuple(tensor.dims))
    if tensor.data_type in shape_math.FOLLOWED and math.prod(tensor.dims) <= shape_math.SMALL:
        with suppress(ValueError):
            return fact._replace(
                content=tuple(numpy_helper.to_array(loaded(tensor)).ravel().tolist())
            )
    return fact


@functools.cache
def _schema(op_type: str, version: int, domain: str) -> onnx.defs.OpSchema | None:
    with suppress(onnx.defs.SchemaError, TypeError):
        return onnx.defs.get_schema(op_type, version, domain)
    return None


def _opsets(imports: Sequence[pb.OperatorSetIdProto]) -> Opsets:
    return tuple(("" if o.domain in walk.ONNX_DOMAINS else o.domain, o.version) for o in imports)


class _Inference:
    def __init__(self, model: Model, concrete: bool) -> None:
        self._functions = model.callees
        self._memo: dict[object, list[ValueFacts]] = {}
        self._budget = _CALL_BUDGET
        self._concrete = concrete
        #: The sizes of named dimensions, as far as the concrete inputs give them.
        self._sizes: dict[Dim, Dim] = {}
        #: Whether onnx found shapes that cannot go together, and whether a new value has no shape.
        self._conflict = self._open = False

    def run(self, model: Model, inputs: Mapping[str, ValueFacts], old: Facts | None) -> Facts:
        facts: dict[str, ValueFacts] = {}
        self._weights(model.graph, facts, old)
        for value in model.feedable:
            declared = facts_of(value.type)
            if value.name in inputs:
                facts[value.name] = given = inputs[value.name]
                self._sizes.update(zip(declared.dims or (), given.dims or (), strict=False))
            elif old and value.name in old:
                facts[value.name] = old[value.name]
            elif not self._concrete or value.name not in facts:
                varies = bool(declared.element) and declared.dims is None
                dims = declared.dims and tuple(
                    axis_name(value.name, axis) if dim is None else dim
                    for axis, dim in enumerate(declared.dims)
                )
                facts[value.name] = declared._replace(dims=dims, rank_varies=varies)
        found = self._walk(model.index, facts, _opsets(model.proto.opset_import), old, top=True)
        traced = bool(old and old.traced and not self._open)
        return replace(found, conflict=self._conflict, traced=traced)

    @staticmethod
    def _weights(
        graph: pb.GraphProto, facts: MutableMapping[str, ValueFacts], old: Facts | None
    ) -> None:
        for tensor in graph.initializer:
            facts[tensor.name] = (old and old.get(tensor.name)) or tensor_facts(tensor)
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
        declared = {value.name: value for value in owner.value_info}
        if isinstance(owner, pb.GraphProto):
            declared |= {value.name: value for value in owner.output}
        inner: dict[str, Sequence[Facts | None]] = {}
        for done, number in enumerate(index.order):
            if top and not done % 4096:
                progress.step("inferring shapes", done, len(index.nodes))
            node = index.nodes[number]
            function = self._functions.get(walk.callee(node)) if self._functions else None
            outputs = node.output[:]
            if old and not function and number not in index.bodies:
                kept = {name: inherited[name] for name in outputs if name in inherited}
                if len(kept) == len(index.dag.writes[number]):
                    facts |= kept
                    continue
            node = node if bound is None else _bind(node, bound)
            given = [facts.get(name, _UNKNOWN) for name in node.input[:]]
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
            varies = any(fact.rank_varies for fact in given)
            for name, fact in zip(
                outputs, itertools.chain(results, itertools.repeat(_UNKNOWN)), strict=False
            ):
                if name in declared and fact.shape is None:
                    fact = self._with_declared(fact, facts_of(declared[name].type))
                if fact.dims is None and varies:
                    fact = fact._replace(rank_varies=True)
                if name in inherited:
                    facts[name] = inherited[name]
                elif name:
                    facts[name] = self._named(fact)
                    self._open |= bool(old) and fact.shape is None and not fact.other
        return Facts(facts, inner)

    def _named(self, fact: ValueFacts) -> ValueFacts:
        """Make up a name for each unknown, so that where it reappears is known."""

        def named(items: tuple[Dim, ...]) -> tuple[Dim, ...]:
            return tuple(f"?{next(_UNEXPLAINED)}" if item is None else item for item in items)

        if fact.dims and None in fact.dims:
            fact = fact._replace(dims=named(fact.dims))
        if fact.content and None in fact.content:
            fact = fact._replace(content=named(fact.content))
        return fact

    def _with_declared(self, fact: ValueFacts, declared: ValueFacts) -> ValueFacts:
        """Fill gaps from value_info, which may be stale and so never overrules inference."""
        if self._concrete and declared.dims:
            dims = (
                dim if isinstance(dim, int) else self._sizes.get(dim) if dim else None
                for dim in declared.dims
            )
            declared = declared._replace(dims=tuple(dims))
        return fill(fact, declared)

    def _plain(
        self, node: pb.NodeProto, given: list[ValueFacts], opsets: Opsets
    ) -> list[ValueFacts]:
        if walk.is_op(node, "Constant") and node.attribute:
            return [_constant(node.attribute[0])]
        attributes = tuple([attribute.SerializeToString() for attribute in node.attribute[:]])
        slots = tuple(map(bool, node.output[:]))
        key = (node.domain, node.op_type, attributes, tuple(given), slots, opsets)
        if key not in self._memo:
            schema = self._schema(node, opsets)
            if schema and not schema.has_type_and_shape_inference_function and schema.has_function:  # type: ignore[attr-defined]
                body = schema.function_body
                return self._call(build_index(body), node, given, opsets)[0]
            results = self._by_onnx(node, given, opsets, {})
            if node.domain in walk.ONNX_DOMAINS and results and results[0].element:
                with suppress(IndexError, ValueError, TypeError):  # operands that make no sense
                    results = _refine(node, given, results, dict(opsets))
            self._memo[key] = results
        return self._memo[key]

    @staticmethod
    def _schema(node: pb.NodeProto, opsets: Opsets) -> onnx.defs.OpSchema | None:
        domain = "" if node.domain in walk.ONNX_DOMAINS else node.domain
        return _schema(node.op_type, dict(opsets).get(domain, 0), domain)

    def _by_onnx(
        self,
        node: pb.NodeProto,
        given: list[ValueFacts],
        opsets: Opsets,
        captured: dict[str, ValueFacts],
    ) -> list[ValueFacts]:
        schema = self._schema(node, opsets)
        known = {name: fact for name, fact in zip(node.input, given, strict=True) if name}
        if schema is None:
            return []
        if not all(fact.typed for fact in known.values()):
            return _from_untyped(node)
        data = {
            name: numpy_helper.from_array(shape_math.array(fact))
            for name, fact in known.items()
            if fact.exact
        }
        imports = [pb.OperatorSetIdProto(domain=domain, version=v) for domain, v in opsets]
        for shapes in (True, False):  # where shapes do not fit, element types may still follow
            types = {
                name: (fact if shapes else fact._replace(dims=None)).type_proto()
                for name, fact in (known | captured).items()
            }
            try:
                found = onnx.shape_inference.infer_node_outputs(
                    schema, node, types, data if shapes else {}, opset_imports=imports
                )
                return [
                    facts_of(found[name]) if name in found else ValueFacts() for name in node.output
                ]
            except Exception:  # onnx's C++ errors arrive as many types
                self._conflict |= not captured
        return []

    def _call(
        self, function: Index, node: pb.NodeProto, given: list[ValueFacts], opsets: Opsets = ()
    ) -> tuple[list[ValueFacts], Facts | None]:
        proto = function.owner
        self._budget -= len(function.nodes)
        if self._budget < 0 or not isinstance(proto, pb.FunctionProto):
            return [], None
        facts = dict(
            zip(proto.input, itertools.chain(given, itertools.repeat(_UNKNOWN)), strict=False)
        )
        bound = {
            attribute.name: attribute for attribute in (*proto.attribute_proto, *node.attribute)
        }
        found = self._walk(function, facts, _opsets(proto.opset_import) or opsets, None, bound)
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
        is_if = walk.is_op(node, "If") and bool(given)
        found: list[Facts | None] = []
        returned = []
        for at, body in enumerate(bodies):
            graph, old = body.owner, before[at] if at < len(before) else None
            assert isinstance(graph, pb.GraphProto)
            decided = is_if and given[0].exact and at < len(node.attribute)
            untaken = decided and any(given[0].content or ()) != (
                node.attribute[at].name == "then_branch"
            )
            if untaken or (before and old is None):
                found.append(None)
                continue
            facts = captured | self._body_inputs(node, given, graph)
            self._weights(graph, facts, old)
            conflict = self._conflict
            found.append(self._walk(body, facts, opsets, old, bound))
            self._conflict = conflict  # these inputs may never run the body
            returned.append([facts[value.name] for value in graph.output])
        if is_if:
            return [_either(sides[0], sides[-1]) for sides in zip(*returned, strict=False)], found
        return self._by_onnx(node, given, opsets, captured), found

    def _body_inputs(
        self, node: pb.NodeProto, given: list[ValueFacts], body: pb.GraphProto
    ) -> dict[str, ValueFacts]:
        """Return a body's inputs: as declared or, at concrete sizes, as in a loop's first trip."""
        facts = [facts_of(value.type) for value in body.input]
        if self._concrete and walk.is_op(node, "Loop") and len(given) == len(facts):
            facts = [ValueFacts(_T.INT64, (), (0,)), ValueFacts(_T.BOOL, (), (True,)), *given[2:]]
        elif self._concrete and walk.is_op(node, "Scan") and len(given) == len(facts):
            states = len(given) - walk.attribute(node, "num_scan_inputs", 0)
            axes = walk.attribute(node, "scan_input_axes") or [0] * len(given)
            facts[:states] = given[:states]
            for at, axis in zip(range(states, len(given)), axes, strict=False):
                if dims := given[at].dims:
                    rest = (dim for place, dim in enumerate(dims) if place != axis % len(dims))
                    facts[at] = ValueFacts(given[at].element, tuple(rest))
        return {value.name: fact for value, fact in zip(body.input, facts, strict=True)}


def symbolic_facts(model: Model) -> Facts:
    """Return what holds for all inputs."""
    store = model.facts
    if None not in store.own:
        store.own[None] = _Inference(model, False).run(model, {}, store.inherited(None))
    return store.own[None]


def concrete_facts(model: Model, values: Mapping[str, Any], key: Hashable = None) -> Facts:
    """Return the shapes that a set of inputs leads to. With `key`, the model keeps them."""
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
                content = tuple(array.ravel().tolist()) if small else None
                inputs[declared.name] = ValueFacts(fact.element, array.shape, content)
    old = None if key is None else store.inherited(key)
    facts = _Inference(model, True).run(model, inputs, old)
    if key is not None:
        store.own[key] = facts
    return facts


def fill(fact: ValueFacts, more: ValueFacts) -> ValueFacts:
    """Return `kind`, with what it leaves unknown taken from `more`."""
    if not fact.typed:
        return more._replace(
            rank_varies=fact.rank_varies, dims=None if fact.rank_varies else more.dims
        )
    if more.dims is None or fact.other or fact.rank_varies:
        return fact
    if fact.dims is None:
        return fact._replace(dims=more.dims)
    if len(fact.dims) != len(more.dims):
        return fact
    pairs = zip(fact.dims, more.dims, strict=True)
    return fact._replace(dims=tuple(b if unexplained(a) and b is not None else a for a, b in pairs))


def _either(one: ValueFacts, other: ValueFacts) -> ValueFacts:
    if one == other:
        return one
    if one.dims is not None and other.dims is not None and len(one.dims) == len(other.dims):
        pairs = zip(one.dims, other.dims, strict=True)
        return ValueFacts(one.element, tuple(a if a == b else None for a, b in pairs))
    if one.other:  # the shapes inside may differ between the branches
        proto = inner = one.type_proto()
        while (which := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
            inner = getattr(inner, which).elem_type
        if which == "tensor_type":
            inner.tensor_type.ClearField("shape")
        return facts_of(proto)
    varies = None not in (one.dims, other.dims) or one.rank_varies or other.rank_varies
    return ValueFacts(one.element or other.element, other=other.other, rank_varies=varies)


def _bind(node: pb.NodeProto, bound: Mapping[str, pb.AttributeProto]) -> pb.NodeProto:
    """Return a function's node with the attributes that the call gives it."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    result = pb.NodeProto()
    result.CopyFrom(node)
    walk.drop(result.attribute, lambda a: a.ref_attr_name and a.ref_attr_name not in bound)
    for attribute in result.attribute:
        if attribute.ref_attr_name:
            name = attribute.name
            attribute.CopyFrom(bound[attribute.ref_attr_name])
            attribute.name = name
    return result


def _constant(attribute: pb.AttributeProto) -> ValueFacts:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, pb.TensorProto):
        return tensor_facts(value)
    if isinstance(value, pb.SparseTensorProto):
        return ValueFacts(value.values.data_type, tuple(value.dims))
    element = (
        _T.INT64
        if "int" in attribute.name
        else _T.FLOAT
        if "float" in attribute.name
        else _T.STRING
    )
    dims, content = ((len(value),), tuple(value)) if isinstance(value, list) else ((), (value,))
    followed = element != _T.STRING and len(content) <= shape_math.SMALL
    return ValueFacts(element, dims, content if followed else None)


def _from_untyped(node: pb.NodeProto) -> list[ValueFacts]:
    """Return what an op gives whatever it reads."""
    if walk.is_op(node, "Shape"):
        return [ValueFacts(_T.INT64, (None,))]
    return [ValueFacts(a.i) for a in node.attribute if a.name == "to" and walk.is_op(node, "Cast")]


def _refine(
    node: pb.NodeProto, given: list[ValueFacts], results: list[ValueFacts], opsets: dict[str, int]
) -> list[ValueFacts]:
    first = results[0]
    if first.shape is None:
        first = first._replace(dims=shape_math.better_dims(node, given, first))
    if first.dims is None:
        first = first._replace(rank_varies=_rank_varies(node, given))
    results = [first, *results[1:]]
    if contents := shape_math.contents(node, given, results, opsets):
        return [
            fact._replace(content=content)
            if fact.shape is not None and math.prod(fact.shape) == len(content)
            else fact
            for fact, content in zip(results, contents, strict=True)
        ]
    return results


def _rank_varies(node: pb.NodeProto, given: list[ValueFacts]) -> bool:
    """Say whether the op's rank follows a size that the model's inputs decide."""
    operand = op_of(node).rank_operand
    if operand is None:
        return False
    if operand < len(given) and node.input[operand]:
        # An unexplained length is no evidence: it may be the rank of a tensor after a contrib op.
        return any(
            isinstance(dim, str) and not unexplained(dim) for dim in given[operand].dims or ()
        )
    return node.op_type == "Squeeze" and not node.attribute and given[0].dims is not None

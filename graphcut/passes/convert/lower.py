"""Making every node of a model legal for a target, in bodies and functions too."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from graphcut import progress
from graphcut.analysis.control_flow import either
from graphcut.analysis.faults import is_stale
from graphcut.analysis.infer import named, symbolic_facts
from graphcut.analysis.reachable import reachable
from graphcut.ir import walk
from graphcut.ir.builder import opset_of
from graphcut.ir.facts import Facts
from graphcut.ir.index import Index, node_label
from graphcut.ir.inline import flattened, inlined
from graphcut.ir.model import Model
from graphcut.ir.ops.lower import RULES
from graphcut.ir.ops.lower.site import Refusal
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import UNKNOWN, ValueFacts, facts_of
from graphcut.passes.convert import schemas
from graphcut.passes.convert.legalise import Legaliser, Spelt, Target
from graphcut.passes.convert.place import Placer, without_orphans
from graphcut.passes.convert.report import Refused, Replaced
from graphcut.passes.pipeline import PassContext

#: Progress is reported once in this many nodes.
_PROGRESS_NODES = 256
#: Their indices may be int32 as well as int64.
_ANY_INDICES = "Gather GatherElements ScatterElements".split()


@dataclass(frozen=True)
class Lowered:
    #: It is valid with nodes left only if its opset is the source's.
    model: Model
    replaced: list[Replaced]
    left: list[Refused]
    inlined: list[str] = field(default_factory=list)
    #: Nodes that are left, though that is no error.
    tolerated: list[Refused] = field(default_factory=list)

    def then(self, later: Lowered) -> Lowered:
        inlined = sorted({*self.inlined, *later.inlined})
        return replace(later, replaced=self.replaced + later.replaced, inlined=inlined)


def lowered(model: Model, target: Target, context: PassContext) -> Lowered:
    """Replace all that can be. A function is inlined if only its calls tell how to do that."""
    names: list[str] = []
    while True:
        sweep = _Sweep(model, target, context)
        sweep.run()
        if sweep.left and _learns_types(model, context):
            sweep = _Sweep(model, target, context)
            sweep.run()
        if branches := _decided_branches(model, sweep.left):
            model = without_orphans(inlined(model, branches), model)
            continue
        if not sweep.stuck or (opened := _opened(model, sweep.stuck)) is model:
            return Lowered(sweep.finish(), sweep.replaced(), sweep.left, sorted(set(names)))
        names += [name for _, name, _ in model.callees.keys() - opened.callees.keys()]
        model = opened


def _learns_types(model: Model, context: PassContext) -> bool:
    """Ask onnxruntime for the types that follow its own ops; say whether that told any more."""
    before = symbolic_facts(model)
    if all(before[name].typed for name in model.index.names):
        return False
    return context.probe.types.typed(model, model.index.names) is not before


def _decided_branches(model: Model, left: list[Refused]) -> dict[tuple[int, int], Index]:
    """Return the only branch that can run, of each If that is left or holds a node that is."""
    labels, chosen = {each.node for each in left}, {}
    for graph in reachable(model, symbolic_facts(model)) if left else ():
        for number in graph.index.bodies:
            inside = map(node_label, walk.nested([graph.index.nodes[number]]))
            if not labels.isdisjoint(inside) and (branch := graph.branch(number)):
                chosen[id(graph.index), number] = branch
    return chosen


def _opened(model: Model, stuck: set[walk.FunctionKey]) -> Model:
    """Inline the calls of these functions, and of those that call them."""
    known = walk.functions(model.proto)
    keys = stuck | {key for key, f in known.items() if stuck & walk.called(f.node, known)}
    if keys == known.keys():
        return flattened(model)
    while chosen := {
        (id(graph), number): model.callees[walk.callee(node)]
        for graph in model.index.graphs()
        for number, node in enumerate(graph.nodes)
        if walk.callee(node) in keys
    }:
        model = inlined(model, chosen)
    edit = Rewriter(model)
    edit.remove_functions(keys)
    return edit.finish()


def facts_by_graph(model: Model) -> dict[int, list[Facts]]:
    """Return the facts in each graph, once for each chain of calls that leads to it."""
    found: dict[int, list[Facts]] = defaultdict(list)
    queue = [(model.index, symbolic_facts(model))]
    for graph, facts in queue:
        found[id(graph)].append(facts)
        for number in range(len(graph.nodes)) if model.callees else graph.bodies:
            queue += model.inside(graph, number, facts)
    return found


def _in_every_call(graph: Index, calls: list[Facts]) -> Facts | dict[str, ValueFacts]:
    if len(calls) == 1:
        return calls[0]
    merged = {}
    for name in graph.ids if calls else ():
        each = [facts.get(name, UNKNOWN) for facts in calls]
        if len({fact.element for fact in each}) == 1:
            merged[name] = named(functools.reduce(either, each))
    return merged


class _Sweep:
    def __init__(self, model: Model, target: Target, context: PassContext) -> None:
        self._model, self._target, self._context = model, target, context
        self._edit = Rewriter(model)
        self._counts = Counter[tuple[str, tuple[str, ...], tuple[str, ...]]]()
        self._refusals: dict[object, Refused] = {}
        self.left: list[Refused] = []
        #: The functions that hold a node which is left.
        self.stuck = set[walk.FunctionKey]()

    def run(self) -> None:
        model, facts = self._model, facts_by_graph(self._model)
        scanned = {
            id(bodies[0])
            for graph in model.graphs()
            for number, bodies in graph.bodies.items()
            if walk.is_op(graph.nodes[number], "Scan")
        }
        for top in (model.index, *model.function_indexes):
            function = top.owner if isinstance(top.owner, pb.FunctionProto) else None
            opset = (function and opset_of(function)) or opset_of(model.proto) or self._target.opset
            if self._target.unwanted:  # a function keeps its own opset
                self._target = replace(self._target, opset=opset)
            before = len(self.left)
            queue: list[tuple[Index, Legaliser | None]] = [(top, None)]
            for graph, outer in queue:
                inputs = model.feedable if graph is model.index else graph.owner.input
                fed = {value if isinstance(value, str) else value.name for value in inputs}
                known = _in_every_call(graph, facts[id(graph)])
                legaliser = Legaliser(graph, opset, known, fed, outer)
                replaced = self._counts.total()
                self._lower_graph(legaliser)
                if not self._target.unwanted:
                    self._drop_stale_declarations(legaliser)
                queue += [(body, legaliser) for bodies in graph.bodies.values() for body in bodies]
                if id(graph) in scanned and self._counts.total() > replaced:
                    self._declare_ranks(legaliser)
            if function and len(self.left) > before:
                self.stuck.add(walk.function_key(function))

    def _lower_graph(self, legaliser: Legaliser) -> None:
        graph, placer = legaliser.graph, Placer(self._edit, self._context.weights, legaliser)
        standard = pb.OperatorSetIdProto(domain="", version=self._target.opset)
        dag, returned = graph.dag, set(graph.dag.outputs)
        for done, number in enumerate(graph.order):
            if not done % _PROGRESS_NODES:
                progress.step("converting", done, len(graph.nodes))
            node = graph.nodes[number]
            if not self._needs_work(node, legaliser):
                indices = node.input[1] if walk.is_op(node, *_ANY_INDICES) else ""
                if indices in legaliser.narrow and node.input[:].count(indices) == 1:
                    self._edit.redirect(node, {indices: legaliser.narrow[indices]})
                continue
            needed = {graph.names[v] for v in dag.writes[number] if dag.readers[v] or v in returned}
            spell = functools.partial(_spelt, node, needed, legaliser, placer)
            try:
                spelt = spell(self._target)
            except Refusal as refusal:
                self._refuse(node, legaliser, str(refusal), spell)
                continue
            if placer.place(node, spelt):
                ops = tuple(dict.fromkeys(made.op_type for made in spelt.nodes))
                self._edit.import_opsets([standard], graph)  # it may have had only other domains
                self._counts[op_name(node), ops, tuple(spelt.notes)] += 1

    def _drop_stale_declarations(self, values: Legaliser) -> None:
        """Some exporters write wrong value_info, on which onnx's checker would fail."""
        declared = values.graph.owner.value_info
        if stale := {value.name for value in declared if is_stale(value, values.facts(value.name))}:
            self._edit.undeclare(stale, values.graph)

    def _declare_ranks(self, body: Legaliser) -> None:
        """onnxruntime needs the shapes of a Scan's outputs, and infers less in older opsets."""
        for value in body.graph.owner.output:
            assert isinstance(value, pb.ValueInfoProto)
            fact = body.facts(value.name)
            if fact.element and fact.dims is not None and facts_of(value.type).dims is None:
                sizes = tuple(dim if isinstance(dim, int) else None for dim in fact.dims)
                stated = walk.copied(value)
                stated.type.CopyFrom(fact._replace(dims=sizes).type_proto())
                self._edit.declare([stated], body.graph)

    def _needs_work(self, node: pb.NodeProto, legaliser: Legaliser) -> bool:
        if self._target.unwanted:
            return bool(legaliser.why_unwanted(node, self._target))
        if node.domain not in walk.ONNX_DOMAINS or walk.callee(node) in self._model.callees:
            return False
        if node.op_type in self._target.kept:
            return False
        ours, theirs = (
            schemas.schema_at(node.op_type, n) for n in (legaliser.opset, self._target.opset)
        )
        return ours is not theirs or (ours is None and bool(RULES.get(("", node.op_type))))

    def _refuse(
        self, node: pb.NodeProto, legaliser: Legaliser, reason: str, spell: functools.partial[Spelt]
    ) -> None:
        """Note a node that is left, and what would let it be replaced."""

        def attempts(targets: Iterator[Target]) -> tuple[Target, Spelt] | None:
            for target in targets:
                try:
                    return target, spell(target)
                except Refusal:
                    continue
            return None

        attributes = tuple(a.SerializeToString() for a in node.attribute if not a.HasField("g"))
        key = node.op_type, reason, attributes, tuple(map(legaliser.facts, node.input))
        if key not in self._refusals:
            target = self._target
            opsets = (
                range(target.opset + 1, max(legaliser.opset, 17) + 1) if not target.unwanted else ()
            )
            later = attempts(replace(target, opset=opset) for opset in opsets)
            rough = attempts(iter([replace(target, approximate=True)]))
            caveat = "; ".join(rough[1].notes) if rough else ""
            self._refusals[key] = Refused(
                "", op_name(node), reason, later and later[0].opset, caveat
            )
        self.left.append(replace(self._refusals[key], node=node_label(node)))

    def finish(self) -> Model:
        if not self._target.unwanted:
            self._edit.set_opset(self._target.opset)
        result = self._edit.finish()
        return without_orphans(result, self._model) if self._counts else result

    def replaced(self) -> list[Replaced]:
        return [
            Replaced(op, n, list(ops), list(notes)) for (op, ops, notes), n in self._counts.items()
        ]


def _spelt(
    node: pb.NodeProto, needed: set[str], legaliser: Legaliser, placer: Placer, target: Target
) -> Spelt:
    """An approximation is the last resort, at any depth of the search."""
    try:
        spelt = legaliser.spell(node, replace(target, approximate=False), needed)
    except Refusal:
        if not target.approximate:
            raise
        spelt = legaliser.spell(node, target, needed)
    return placer.completed(node, spelt, target)


def op_name(node: pb.NodeProto) -> str:
    return f"{domain}.{node.op_type}" if (domain := walk.domain(node.domain)) else node.op_type

"""Choosing parts by which ops an accelerator has."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from graphcut.analysis.op_lists import OpList
from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.index import node_label
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.passes.pipeline import PassContext
from graphcut.passes.split.by_provider import Support, ask_provider
from graphcut.passes.split.by_tags import run_names
from graphcut.passes.split.cut import Choice, Placement, Split, bonds, crossing_costs
from graphcut.passes.split.qdq import QdqGroups
from graphcut.plan.partition.alternate import ACCELERATOR, HOST, alternate, groups, settled
from graphcut.plan.partition.labels import COPIED
from graphcut.units import count

_DEVICES = ["accelerator", "host"]


@dataclass(frozen=True)
class BySupport:
    #: None asks the provider which nodes it takes.
    ops: OpList | None
    min_nodes: int = 1

    def split(self, model: Model, context: PassContext, cut: Callable[[Choice], Split]) -> Split:
        return cut(self.choose(model, context))

    def choose(self, model: Model, context: PassContext) -> Choice:
        constant = model.constant_nodes()
        index = model.index
        dag = index.dag
        if self.ops is None:
            support = ask_provider(model, context.probe)
        else:
            support = Support(_refusals(self.ops, model, context))
        #: Why each node that runs on the host does.
        why = dict(support.refusals)
        copied = [False] * len(dag)
        for node in index.order:  # what the accelerator cannot compute is no constant to it
            copied[node] = (
                constant[node] and node not in why and all(copied[p] for p in dag.sources[node])
            )
        if all(copied):
            raise InputError("the model has only constants, so there is nothing to cut")

        facts = context.probe.types.typed(model, index.names)
        tied = [
            v
            for v, name in enumerate(index.names)
            if facts[name].other and (dag.producer[v] < 0 or not copied[dag.producer[v]])
        ]
        for value in tied:
            for reader in dag.readers[value] if dag.producer[value] < 0 else ():
                why.setdefault(
                    reader, f"it reads the input '{index.names[value]}', which is no tensor"
                )
        group = groups(dag, tied)
        culprit = {group[node]: node for node in reversed(why)}
        for node in range(len(dag)):
            if group[node] in culprit and node not in why:
                why[node] = (
                    f"a sequence, map or optional ties it to {index.label(culprit[group[node]])}"
                )

        costs, pairs = crossing_costs(model, context, set(range(dag.values))), bonds(model)
        members = Counter(group)
        qdq = QdqGroups(model, copied, {*why, *(n for n, g in enumerate(group) if members[g] > 1)})
        bypassed = qdq.bypassed()
        pairs = {pair for pair in pairs if pair[0] not in qdq.floating}
        while True:
            why = qdq.follow(why)
            device = [
                COPIED if copied[n] or n in qdq.floating else HOST if n in why else ACCELERATOR
                for n in range(len(dag))
            ]
            anywhere = {n for n in support.anywhere if n not in why and members[group[n]] == 1}
            device = settled(bypassed, device, anywhere) if anywhere else device
            planned = alternate(bypassed, device, group, costs, pairs)
            partition = replace(planned, part_of=qdq.regroup(planned.part_of))
            sizes = Counter(partition.part_of)
            small = {
                node: f"its part on the accelerator had only {count(sizes[part], 'node')}"
                for node, part in enumerate(planned.part_of)
                if device[node] == ACCELERATOR and sizes[part] < self.min_nodes
            }
            if not small:
                break
            why |= small

        names = run_names(_DEVICES, partition.labels)
        devices = [_DEVICES[label] for label in partition.labels]
        why = {
            **support.notes,
            **dict.fromkeys(anywhere, "shape arithmetic, which may be anywhere"),
            **why,
        }
        for node in qdq.floating:
            why[node] = "it dequantises an input of this part's ops"
        placements = [
            Placement(
                index.label(node),
                index.nodes[node].op_type,
                names[part],
                devices[part],
                why.get(node, "supported"),
            )
            for node, part in enumerate(partition.part_of)
            if part != COPIED
        ]
        if len(devices) == 1:
            context.warn(f"every node goes to the {devices[0]}, so there is one part")
        home = [len(names) - 1 if part == COPIED else part for part in planned.part_of]
        return Choice(partition, names, home, devices, placements)


def _refusals(ops: OpList, model: Model, context: PassContext) -> dict[int, str]:
    """Say of each node of the main graph that the accelerator cannot run, why."""
    known = walk.functions(model.proto)
    by_type = any(entry.element for entry in ops.entries)
    elements = _element_types(model, context) if by_type else {}
    why = {}
    for top, outer in enumerate(model.index.nodes):
        if op_of(outer).quantisation and not ops.about(outer):
            if ops.supported:
                context.warn(f"{outer.op_type} is not in the list; it stays with its op")
            continue
        queue, called = [outer], set()
        for node in queue:
            types, key = elements.get((top, node_label(node)), set()) - {0}, walk.callee(node)
            if what := ops.refusal(node, types, key in known):
                why[top] = what if node is outer else f"it holds {node_label(node)}: {what}"
                break
            queue += [inner for body in walk.bodies(node.attribute) for inner in body.node]
            if key in known and key not in called and not (ops.supported and ops.about(node)):
                called.add(key)
                queue += known[key].node
    return why


def _element_types(model: Model, context: PassContext) -> dict[tuple[int, str], set[int]]:
    """Return the types of each node's first input and outputs, by its top node and its label."""
    elements: dict[tuple[int, str], set[int]] = defaultdict(set)
    queue = [(-1, model.index, context.probe.types.typed(model, model.index.names))]
    for within, graph, facts in queue:
        for number, node in enumerate(graph.nodes):
            top = number if within < 0 else within
            names = (name for name in (*node.input[:1], *node.output) if name in facts)
            elements[top, node_label(node)].update(facts[name].element for name in names)
            queue += [(top, *body) for body in model.inside(graph, number, facts)]
    return elements

"""Choosing parts by tags."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from graphcut.analysis.tags import Tags, TagSpec, resolve_tags
from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.passes.pipeline import PassContext
from graphcut.passes.split.cut import Choice, Split, bonds, crossing_costs
from graphcut.plan.dag import Dag, reach
from graphcut.plan.partition import labels as plan

OnCycle = Literal["runs", "absorb", "error"]


@dataclass(frozen=True)
class ByTags:
    tags: TagSpec
    depth: int | None = None
    on_cycle: OnCycle = "runs"
    #: The model as the user knows it, if nodes were pruned or renamed since.
    original: Model | None = None

    def _resolve(self, model: Model, constant: list[bool]) -> Tags:
        source = self.original
        if source is None:
            return resolve_tags(model, self.tags, self.depth, constant)
        tags = resolve_tags(source, self.tags, self.depth, source.constant_nodes())
        by_outputs = {
            tuple(node.output): tag for node, tag in zip(source.index.nodes, tags.of, strict=True)
        }
        of = [by_outputs[tuple(node.output)] for node in model.index.nodes]
        if dead := [repr(tags.names[tag]) for tag in sorted(set(tags.of) - {-1, *of})]:
            tags.warnings.append(f"no part for {some(dead)}: all of its nodes were dead")
        return replace(tags, of=of)

    def split(self, model: Model, context: PassContext, cut: Callable[[Choice], Split]) -> Split:
        constant = model.constant_nodes()
        dag = model.index.dag
        tags = self._resolve(model, constant)
        for warning in tags.warnings:
            context.warn(warning)
        names, labels = _compact(tags.names, tags.of, constant)
        if not names:
            raise InputError(
                "the tags match only weights and constants, so there is nothing to cut"
            )
        kept = set(names)
        only_weights = [
            f"'{tags.names[t]}'" for t in sorted(set(tags.of) - {-1}) if tags.names[t] not in kept
        ]
        if only_weights and self.tags is not True:
            context.warn(
                f"no part for {some(only_weights)}: it has only weights, which go where they are read"
            )

        if len(names) == 1 and self.tags is not True:
            names, labels = _around(dag, names[0], labels, constant)
        if ring := plan.label_cycle(dag, labels, len(names)):
            cycle = " -> ".join(names[label] for label in (*ring, ring[0]))
            path = _witness(model.index, labels, ring)
            if self.on_cycle == "error":
                raise InputError(
                    f"the tags depend on each other: {cycle} ({path})\n"
                    "retag those nodes, or pass --on-cycle runs or absorb"
                )
            if self.on_cycle == "absorb":
                absorbed = plan.absorb(dag, labels, len(names))
                moved = sum(
                    old != new for old, new in zip(labels, absorbed, strict=True) if old >= 0
                )
                names, labels = _compact(names, absorbed, constant)
                remedy = f"the enclosing tag takes the nodes in between ({moved:,})"
            else:
                remedy = "they become numbered runs"
            context.warn(f"the tags depend on each other: {cycle} ({path}); {remedy}")

        partition = plan.runs(dag, labels, len(names))
        free = [node for node, part in enumerate(partition.part_of) if part == plan.FREE]
        around = {value for node in free for value in (*dag.reads[node], *dag.writes[node])}
        partition = plan.place(dag, partition, crossing_costs(model, context, around), bonds(model))
        last_of = {names[label]: part for part, label in enumerate(partition.labels)}
        last = len(partition.labels) - 1
        home = [last_of.get(tags.names[tag], last) if tag >= 0 else last for tag in tags.of]
        return cut(Choice(partition, run_names(names, partition.labels), home))


def _compact(names: list[str], of: list[int], constant: list[bool]) -> tuple[list[str], list[int]]:
    """Return the tags that have nodes of their own, and each node's label among those."""
    used = sorted({tag for tag, fixed in zip(of, constant, strict=True) if tag >= 0 and not fixed})
    label = {tag: number for number, tag in enumerate(used)}
    labels = [
        plan.COPIED if fixed else label.get(tag, plan.FREE)
        for tag, fixed in zip(of, constant, strict=True)
    ]
    return [names[tag] for tag in used], labels


def _around(
    dag: Dag, name: str, labels: list[int], constant: list[bool]
) -> tuple[list[str], list[int]]:
    """Cut a single tag out: what leads to it is the part `before`, and the rest `after`."""
    tagged = [node for node, label in enumerate(labels) if label == 0]
    earlier, later = reach(tagged, dag.preds), reach(tagged, dag.succs)
    of = [2 if node not in earlier else 1 if node in later else 0 for node in range(len(labels))]
    return _compact([walk.fresh("before", {name}), name, walk.fresh("after", {name})], of, constant)


def run_names(names: list[str], labels: list[int]) -> list[str]:
    """Name each part after its label, with a number if the label has several."""
    total, seen = Counter(labels), Counter[int]()
    taken = {names[label] for label in labels if total[label] == 1}
    result = []
    for label in labels:
        name = names[label]
        if total[label] > 1:
            name = walk.fresh(f"{name}.{seen[label]}", taken)
            taken.add(name)
            seen[label] += 1
        result.append(name)
    return result


def _witness(index: Index, labels: list[int], ring: list[int]) -> str:
    """Name a node of the ring's last tag that a node of its first waits for."""
    dag = index.dag
    last = [node for node, label in enumerate(labels) if label == ring[-1]]
    fed = reach(last, dag.succs, lambda node: labels[node] < 0)
    waiting = min(s for node in fed for s in dag.succs[node] if labels[s] == ring[0])
    behind = reach([waiting], dag.preds, fed.__contains__)
    awaited = max(node for node in behind if labels[node] == ring[-1])
    control = " by a control edge" if (awaited, waiting) in dag.control else ""
    return f"{index.label(waiting)} waits for {index.label(awaited)}{control}"

"""From the differences at each tensor to the nodes that are at fault."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphcut.analysis.match.graph import NONE, FlatGraph
from graphcut.analysis.match.weights import likeness, size_of
from graphcut.analysis.scopes import Scopes, outline
from graphcut.check.bisect import Bisection, Finding
from graphcut.check.bisect_result import MODULE_ROWS, Culprit, ModuleError, culprit_of
from graphcut.check.comparison import Comparison
from graphcut.check.joints import aligned
from graphcut.check.randomness import REASON
from graphcut.check.reproducer import write_reproducer
from graphcut.check.segments import Segments
from graphcut.errors import CheckError, InputError, some
from graphcut.inputs.sizes import dims_of
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ort.providers import Provider

#: Two exporters that fold the same weights round them differently, which moves a result this far.
_ROUNDING = 2e-6

#: The size of each weight in a stretch of nodes, and the node that applies it, by its likeness.
_Weights = dict[Hashable, tuple[int, int]]


def blame(
    context: Comparison,
    other: Model,
    pair: tuple[Provider, Provider],
    scope: Sequence[str] | None,
    accumulate: bool,
    reproducer: Path | None,
    insists: bool,
    stated: Collection[str] | None,
) -> dict[str, Any]:
    """Return the fields of a `BisectResult`. With `insists`, each provider must take a node.

    `stated` are the tensors that the user paired; with None, all names mean the same on both sides.
    """
    model, runtime = context.reference, context.runtime
    feeds = context.feeds()
    joined = other if stated is None else aligned(context, other, pair, feeds, stated)
    bisection = Bisection(runtime, (model, joined), pair, feeds, context.tolerance)
    outputs = zip(other.output_names, joined.output_names, strict=True)
    if lone := [
        n
        for n, twin in outputs
        if twin not in bisection.joints and bisection.candidate.producer(twin) >= 0
    ]:
        context.warn(
            f"not compared, as the reference has no twin of the same type: {some(lone, 3)}; "
            "--map pairs outputs"
        )
    findings = bisection.run(_in_scope(bisection, scope), accumulate)
    for provider, used in zip(pair, bisection.assignments, strict=True):
        if used.left and not used.taken and insists:
            raise CheckError(provider.took_nothing("those compared"))
    unchecked = [other.index.label(n) for n in bisection.unchecked]
    if unchecked:
        context.warn(f"{some(unchecked)} not compared: {REASON}")
        if not findings:
            raise CheckError(f"there is nothing to compare: {REASON}")
    place = {name: at for at, name in enumerate(bisection.joints)}
    findings.sort(key=lambda finding: place[finding.name])
    faults = {finding.name for finding in findings if not finding.difference.ok}
    if not accumulate and scope is None:
        faults |= _small_faults(context, bisection, other, findings, faults, pair)

    by_node: dict[int, Finding] = {}  # a node with several outputs is judged by its worst
    for finding in findings:
        node = bisection.candidate.producer(finding.name)
        by_node[node] = max(
            by_node.get(node, finding),
            finding,
            key=lambda f: (f.name in faults, f.difference.norm_error),
        )
    guilty = [finding for finding in by_node.values() if finding.name in faults]
    culprits = [_culprit(bisection, other, finding) for finding in guilty]
    if reproducer is not None and guilty:
        smallest = min(zip(culprits, guilty, strict=True), key=lambda both: len(both[0].includes))[
            1
        ]
        write_reproducer(
            reproducer, bisection, guilty[0] if accumulate else smallest, runtime, feeds
        )
    return {
        "nodes": len(by_node),
        "culprits": culprits,
        "modules": _modules(bisection, by_node.values(), faults),
        "reproducer": reproducer if guilty else None,
        "cpu_nodes": bisection.assignments[1].labels,
        "unchecked": unchecked,
        "dims": [dims_of(model, values) for values in feeds],
    }


def _in_scope(bisection: Bisection, scope: Sequence[str] | None) -> Collection[str]:
    if scope is None:
        return bisection.joints
    wanted: set[str] = set()
    sides = [
        (side.index.nodes, Scopes(side.index.nodes))
        for side in (bisection.reference, bisection.candidate)
    ]
    for pattern in scope:
        found = {
            name
            for nodes, scopes in sides
            for n in scopes.select(pattern)
            for name in nodes[n].output
        }
        if found.isdisjoint(bisection.joints):
            raise InputError(
                f"the scope matches no node that both sides have: {pattern}{sides[0][1].hint(pattern)}"
            )
        wanted |= found
    return wanted


def _small_faults(
    context: Comparison,
    bisection: Bisection,
    candidate: Model,
    findings: list[Finding],
    faults: set[str],
    pair: tuple[Provider, Provider],
) -> set[str]:
    """Return differences within tolerance that are to blame all the same, as the outputs differ.

    The same op on the same provider gives the same bits unless it was changed, so each such
    difference counts. Failing those, errors have added up, and the largest ones are named.
    """
    small = [f for f in findings if f.name not in faults and f.difference.where is not None]
    sides = bisection.reference, bisection.candidate

    def ops(name: str) -> set[tuple[str, ...]]:
        return {
            tuple(side.index.nodes[node].op_type for node in side.nodes([name])) for side in sides
        }

    same_kernels = pair[0] == pair[1] and pair[0].writes_graph  # a compiler's depend on the graph
    changed = {
        f.name
        for f in small
        if same_kernels and len(both := ops(f.name)) == 1 and len(min(both)) == 1
    }
    beyond_rounding = {f.name for f in small if f.difference.norm_error > _ROUNDING}
    if faults or beyond_rounding:
        changed &= beyond_rounding
    if not changed and (faults or not small):
        return set()
    result = context.verdict(candidate, pair[1].name)
    if all(output.ok for output in result.outputs if not output.optimised):
        return set()
    if changed:
        context.warn(
            "the outputs differ, so changed nodes are named even where their own error is small"
        )
        return changed
    context.warn(
        "the outputs differ though no single node does: small errors add up; see --accumulate"
    )
    largest = max(finding.difference.norm_error for finding in small)
    return {finding.name for finding in small if finding.difference.norm_error * 2 >= largest}


def _culprit(bisection: Bisection, candidate: Model, finding: Finding) -> Culprit:
    sides = bisection.reference, bisection.candidate
    nodes = [side.nodes([finding.name]) for side in sides]
    ours, theirs = (_weights(side, own) for side, own in zip(sides, nodes, strict=True))
    twin = _suspect(bisection, sides[0], finding.name, ours, theirs)
    node = _suspect(bisection, sides[1], finding.name, theirs, ours)
    index, last = candidate.index, sides[1].producer(finding.name)
    includes = [index.label(number) for number in nodes[1] if number != node]
    place = list(sides[1].index.nodes[last].output).index(finding.name)
    return replace(
        culprit_of(finding, index.label(node), index.nodes[node].op_type, includes),
        tensor=index.nodes[last].output[place],
        reference_node=sides[0].index.label(twin),
        reference_tensor=finding.name,
    )


def _suspect(
    bisection: Bisection, side: Segments, joint: str, own: _Weights, others: _Weights
) -> int:
    """Return the node with the largest weight that the other side lacks, or else the joint's own.

    A node that writes another joint has been judged by that.
    """
    last = side.producer(joint)
    lone = [
        (size, node)
        for kind, (size, node) in own.items()
        if kind not in others
        and (node == last or bisection.joints.keys().isdisjoint(side.index.nodes[node].output))
    ]
    largest = max((size for size, _ in lone), default=0)
    nodes = {node for size, node in lone if size == largest}
    return nodes.pop() if len(nodes) == 1 else last


def _weights(side: Segments, nodes: Sequence[int]) -> _Weights:
    graph = FlatGraph(side.carved(nodes))
    return {
        likeness(weight): (size_of(weight), side.producer(walk.first_output(node.proto)))
        for number, weights in graph.node_weights.items()
        if (node := graph.nodes[number]).home == NONE
        for weight in weights
    }


def _modules(
    bisection: Bisection, findings: Collection[Finding], faults: set[str]
) -> list[ModuleError]:
    reference = bisection.reference
    scopes = Scopes(reference.index.nodes).of
    paths = [scopes[reference.producer(finding.name)] for finding in findings]
    row = outline(paths, MODULE_ROWS)
    rows: dict[tuple[str, ...], list[Finding]] = {}
    for path, finding in zip(paths, findings, strict=True):
        rows.setdefault(row[path], []).append(finding)
    return [
        ModuleError(
            ".".join(key),
            len(members),
            sum(finding.name in faults for finding in members),
            max(
                math.inf if f.crash or f.difference.problem else f.difference.norm_error
                for f in members
            ),
            max(finding.difference.max_abs for finding in members),
        )
        for key, members in rows.items()
    ]

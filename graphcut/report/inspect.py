"""What `inspect` prints: one screen."""

from __future__ import annotations

import re
from collections import Counter

from graphcut.analysis.survey import Module
from graphcut.api.inspect import InspectResult
from graphcut.errors import some
from graphcut.report.split import show_parts
from graphcut.report.terminal import line, show_dims, table
from graphcut.units import count, show_size

#: The most rows of each kind, so that the report fits on one screen.
_MODULES, _TENSORS, _FLOWS, _BRANCHES, _VALUES = 11, 4, 12, 3, 3
#: Up to this many numbered modules are listed one by one, if there is room.
_UNFOLDED = 6
_BARS = "▁▂▃▄▅▆▇█"


def _tree(modules: list[Module]) -> list[list[str]]:
    """Return rows for the top modules, opening the largest for as long as the rows fit."""
    children: dict[str, list[Module]] = {}
    for module in modules:
        children.setdefault(module.parent, []).append(module)
    rows = [(0, *group) for group in _folded(children.get("", []))]
    opened: set[str] = set()
    while closed := [
        row
        for row in rows
        if row[1] not in opened and len(row[2]) == 1 and row[2][0].scope in children
    ]:
        depth, name, (module,) = row = max(closed, key=lambda row: row[2][0].nodes)
        opened.add(name)
        inner = [(depth + 1, *group) for group in _folded(children[module.scope])]
        if len(rows) + len(inner) <= _MODULES:
            at = rows.index(row) + 1
            rows[at:at] = inner
    return [
        [
            "  " * depth + name,
            f"{sum(module.nodes for module in group):,}",
            show_size(sum(module.weight_bytes for module in group)),
            show_size(sum(module.activation_bytes for module in group))
            + (
                f" + {unknown:,} unknown"
                if (unknown := sum(m.unknown_sizes for m in group))
                else ""
            ),
        ]
        for depth, name, group in rows
    ]


def _folded(siblings: list[Module]) -> list[tuple[str, list[Module]]]:
    """Fold numbered modules into a pattern such as `layer.{0..11}`, where there are many."""
    stems = [re.fullmatch(r"(.*?)(0|[1-9]\d{0,8})", module.scope) for module in siblings]
    sizes = Counter(stem[1] for stem in stems if stem)
    groups: dict[tuple[str, bool], list[tuple[int, Module]]] = {}
    for stem, module in zip(stems, siblings, strict=True):
        if stem and sizes[stem[1]] > (_UNFOLDED if len(siblings) <= _MODULES else 1):
            groups.setdefault((stem[1], True), []).append((int(stem[2]), module))
        else:
            groups[module.scope, False] = [(0, module)]
    return [
        (
            f"{name}{{{min(n for n, _ in group)}..{max(n for n, _ in group)}}}" if folded else name,
            [m for _, m in group],
        )
        for (name, folded), group in groups.items()
    ]


def _signature(result: InspectResult) -> None:
    for label, values in (("in ", result.inputs), ("out", result.outputs)):
        items = [f"{name} {kind}" for name, kind in values.items()]
        for item in items if len(items) <= _VALUES else [items[0], some(items[1:], 1)]:
            line(f"  {label}  {item}")


def _memory(result: InspectResult) -> None:
    peak = result.peak_bytes
    measured = (
        "not measured"
        if peak.measured is None
        else f"{show_size(peak.measured)} measured on {result.provider}"
    )
    measured += " in the fullest part" * bool(result.parts and peak.measured is not None)
    written = f"{show_size(peak.estimated)} estimated and {show_size(peak.lower_bound)} at least"
    line(f"peak memory: {measured}; as written, {written}")
    if result.peak_node is None:
        return
    line(
        "  "
        + "".join(
            _BARS[(len(_BARS) - 1) * size // (peak.estimated or 1)] for size in result.timeline
        )
    )
    line(f"  largest tensors alive at the peak, in {result.peak_node}:")
    for tensor in result.alive_at_peak[:_TENSORS]:
        line(f"  {show_size(tensor.bytes):>11}  {tensor.name}")
    if result.unknown_sizes:
        line(
            f"  the size of {count(result.unknown_sizes, 'tensor')} is unknown; the estimate guesses it"
        )


def show(result: InspectResult) -> None:
    parts = f"{count(len(result.parts), 'part')}, " if result.parts else ""
    pins = f", {count(result.pins, 'pin')}" if result.pins else ""
    nested = f" and {result.nested_nodes:,} in bodies and functions" * bool(result.nested_nodes)
    at = f"; sizes at {show_dims(result.dims)}" if result.dims else ""
    nodes = f"{count(result.nodes, 'node')}{nested}{pins}"
    line(f"{result.path}: {parts}{nodes}, {show_size(result.weight_bytes)} of weights{at}")
    _signature(result)
    for branch in result.branches[:_BRANCHES]:
        nodes = count(branch.nodes, "node")
        line(
            f"these inputs take the {branch.branch} branch of {branch.node}; its {nodes} are shown below"
        )
    line()
    if result.parts:
        show_parts(result.parts, {}, _FLOWS)
        line()
        rows = [
            [
                f"{f.source} -> {f.target}",
                *(
                    (show_size(f.bytes), some(f.tensors, 2))
                    if f.tensors
                    else ("", "(control edge)")
                ),
            ]
            for f in result.flows
        ]
        table(["flow", ">bytes", "tensors"], rows, _FLOWS)
    elif result.modules:
        table(["scope", ">nodes", ">weights", ">activations"], _tree(result.modules), _MODULES)
    else:
        line("the nodes have no scopes")
    line()
    line(f"dead nodes: {some(result.dead_nodes, 3) or 'none'}")
    line(f"control edges: {some((f'{a} -> {b}' for a, b in result.control_edges), 2) or 'none'}")
    if result.cuts:
        rows = [
            [f"{cut.weights_before:.0%}", show_size(cut.bytes), some(cut.tensors, 1)]
            for cut in result.cuts
        ]
        table([">weights before", ">crossing", "best places to cut"], rows)
    line()
    _memory(result)
    for suggestion in result.suggestions:
        line(f"try: {suggestion}")

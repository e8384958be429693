"""What `inspect` prints: one screen."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator

from graphcut.analysis.listing import ListedNode, ListedTensor
from graphcut.analysis.survey import Module
from graphcut.analysis.timeline import highest_of
from graphcut.api.inspect import InspectResult
from graphcut.errors import some
from graphcut.measure.process import ProcessMemory
from graphcut.report.advice import again
from graphcut.report.split import show_flows, show_parts
from graphcut.report.terminal import line, show_signature, table
from graphcut.report.text import columns
from graphcut.shown import Table, show_dims
from graphcut.units import count, show_size

#: The most rows of each kind, so that the report fits on one screen.
_MODULES, _TENSORS, _PARTS, _BRANCHES = 11, 4, 12, 3
#: Up to this many numbered modules are listed one by one, if there is room.
_UNFOLDED = 6
#: A smaller share of the peak is not listed.
_NOTABLE = 0.001
_BARS = "▁▂▃▄▅▆▇█"


def outline(modules: list[Module]) -> list[tuple[int, str, list[Module]]]:
    """Return the depth, the pattern and the modules of each row.

    Rows are for the top modules, opening the largest for as long as the rows fit.
    """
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
        if len(rows) + len(inner) > _MODULES:
            inner = [(depth + 1, *group) for group in _folded(children[module.scope], tight=True)]
        if len(rows) + len(inner) <= _MODULES:
            at = rows.index(row) + 1
            rows[at:at] = inner
    return rows


def _module_rows(modules: list[Module]) -> list[list[str]]:
    return [
        [
            "  " * depth + name,
            f"{sum(module.nodes for module in group):,}",
            show_size(sum(module.own_bytes for module in group)),
            show_size(shared) if (shared := max(m.shared_bytes for m in group)) else "",
            show_size(sum(module.activation_bytes for module in group))
            + (
                f" + {unknown:,} unknown"
                if (unknown := sum(m.unknown_sizes for m in group))
                else ""
            ),
        ]
        for depth, name, group in outline(modules)
    ]


def _folded(siblings: list[Module], tight: bool = False) -> list[tuple[str, list[Module]]]:
    """Fold numbered modules into a pattern such as `layer.{0..11}`, where there are many."""
    stems = [re.fullmatch(r"(.*?)(0|[1-9]\d{0,8})", module.scope) for module in siblings]
    sizes = Counter(stem[1] for stem in stems if stem)
    groups: dict[tuple[str, bool], list[tuple[int, Module]]] = {}
    for stem, module in zip(stems, siblings, strict=True):
        if stem and sizes[stem[1]] > (1 if tight or len(siblings) > _MODULES else _UNFOLDED):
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


def module_table(modules: list[Module]) -> Table:
    header, rows = ["scope", ">nodes", ">weights", ">shared", ">activations"], _module_rows(modules)
    kept = [n for n in range(len(header)) if any(row[n] for row in rows)]
    return Table([header[n] for n in kept], [[row[n] for n in kept] for row in rows])


def show_cuts(result: InspectResult) -> None:
    if rows := [
        [some(cut.tensors, 1), f"{cut.weights_before:.0%}", show_size(cut.bytes)]
        for cut in result.cuts
    ]:
        table(["best place to cut", ">weights before", ">crossing"], rows)


def show_branches(result: InspectResult) -> None:
    for branch in result.branches[:_BRANCHES]:
        nodes = count(branch.nodes, "node")
        line(
            f"these inputs take the {branch.branch} branch of {branch.node}; its {nodes} are shown below"
        )


def show_loose_ends(result: InspectResult) -> None:
    edges = some((f"{before} -> {after}" for before, after in result.control_edges), 2)
    line(f"dead nodes: {some(result.dead_nodes, 3) or 'none'}; control edges: {edges or 'none'}")


def at_peak(result: InspectResult, most: int) -> list[tuple[str, str]]:
    """Return sizes and names that add up to the peak of the timeline."""
    run = result.measured_run or result
    least = max(run.timeline) * _NOTABLE
    shown = [t for t in run.alive_at_peak[:most] if t.bytes is None or t.bytes >= least]
    rows = [(show_size(tensor.bytes), tensor.name) for tensor in shown]
    if (rest := max(run.timeline) - sum(tensor.bytes or 0 for tensor in shown)) > least:
        others = "scratch space and buffers held for reuse" if result.measured_run else ""
        more = "other tensors" if len(shown) < len(run.alive_at_peak) else ""
        rows.append((show_size(rest), f"({', '.join(filter(None, (more, others))) or 'guessed'})"))
    return rows


def as_written(result: InspectResult) -> str:
    """Say which graph the estimate and the bound are for, as a measured peak can lie below both."""
    peak = result.peak_bytes
    least = (
        "lower" if peak.lower_bound >= peak.estimated else f"below {show_size(peak.lower_bound)}"
    )
    graph = "the parts as one graph" if result.parts else "the graph as written"
    estimate = "" if peak.measured is None else f"{show_size(peak.estimated)} estimated; "
    return f"{graph}, without onnxruntime's fusions: {estimate}no order of that is {least}"


def whole_process(process: ProcessMemory) -> list[str]:
    how = "measured" if process.measured else "estimated"
    beside = [
        f"{show_size(process.mapped_bytes)} mapped" * (process.mapped_bytes is not None),
        f"{show_size(process.file_bytes)} on disk",
        f"loads in {process.load_seconds or 0:.2f} s" * process.measured,
        f"{process.cold_seconds or 0:.2f} s for a run with a cold page cache"
        * (process.cold_seconds is not None),
    ]
    return [
        f"whole process: {show_size(process.private_bytes)} of private memory, {how}",
        f"  {show_size(process.loading_bytes)} while loading; then {show_size(process.weights_bytes)} "
        f"for weights and session, and {show_size(process.run_bytes)} more for runs",
        "  " + "; ".join(filter(None, beside)),
    ]


def _memory(result: InspectResult) -> None:
    peak, run = result.peak_bytes, result.measured_run or result
    if peak.measured is None:
        figure = f"{show_size(peak.estimated)} estimated, not measured"
    else:
        figure = f"{show_size(peak.measured)} measured on {result.provider}"
        figure += " in the fullest part" * bool(result.parts)
    line(f"peak memory of activations: {figure}")
    if not result.measured_run:
        line(f"  {as_written(result)}")
    if run.peak_node is not None:
        sizes = highest_of(run.timeline, max((columns(sys.stdout) or sys.maxsize) - 2, 1))
        line("  " + "".join(_BARS[(len(_BARS) - 1) * size // (max(sizes) or 1)] for size in sizes))
        which = "the" if result.measured_run else "the estimated"
        line(f"  alive at {which} peak, in {run.peak_node}:")
        for size, name in at_peak(result, _TENSORS):
            line(f"  {size:>11}  {name}")
    if result.measured_run:
        line(f"  {as_written(result)}")
    if result.unknown_sizes:
        line(
            f"  the size of {count(result.unknown_sizes, 'tensor')} is unknown; the estimate guesses it"
        )


def operands(node: ListedNode) -> Iterator[tuple[str, ListedTensor]]:
    yield from (("weight" if tensor.constant else "in", tensor) for tensor in node.inputs)
    yield from (("out", tensor) for tensor in node.outputs)


def _nodes(nodes: list[ListedNode]) -> None:
    for node in nodes:
        line(f"{node.name}  {node.op}" + "  (cut point)" * node.cut_point)
        for role, tensor in operands(node):
            size = "" if tensor.bytes is None else f"  {show_size(tensor.bytes)}"
            line(f"  {role:<6}  {tensor.name}  {tensor.type}{size}")
    line()
    line(f"listed {count(len(nodes), 'node')}; extract --inputs and --outputs take these tensors")
    if cuts := sum(node.cut_point for node in nodes):
        line(f"{count(cuts, 'cut point')}, after which one tensor crosses, masks and shapes aside")


def contents(result: InspectResult) -> str:
    parts = f"{count(len(result.parts), 'part')}, " if result.parts else ""
    pins = f", {count(result.pins, 'pin')}" if result.pins else ""
    nested = f" and {result.nested_nodes:,} in bodies and functions" * bool(result.nested_nodes)
    nodes = f"{count(result.nodes, 'node')}{nested}{pins}"
    return f"{parts}{nodes}, {show_size(result.weight_bytes)} of weights"


def headline(result: InspectResult) -> str:
    peak = result.peak_bytes
    size = show_size(peak.estimated if peak.measured is None else peak.measured)
    how = "estimated" if peak.measured is None else "measured"
    return f"{result.path or 'a model'}: {contents(result)}, {how} peak {size}"


def show(result: InspectResult) -> None:
    at = f"; sizes at {show_dims(result.dims, result.assumed_dims)}" if result.dims else ""
    line(f"{result.path or 'a model'}: {contents(result)}{at}")
    for text in whole_process(result.process) if result.process else ():
        line(text)
    show_signature(result.inputs, result.outputs)
    show_branches(result)
    line()
    if result.listed_nodes:
        _nodes(result.listed_nodes)
        return
    if result.parts:
        show_parts(result.parts, {}, _PARTS)
        line()
        show_flows(result.flows, _PARTS)
    elif result.modules:
        table(*module_table(result.modules), _MODULES)
        if any(module.shared_bytes for module in result.modules):
            line("a weight counts in the first module that reads it, and is shared with the others")
    if len(result.modules) < 2 and not result.parts:
        line(f"no scopes tell the nodes apart; to list them: {again('--nodes', '*')}")
    line()
    show_loose_ends(result)
    show_cuts(result)
    line()
    _memory(result)
    for suggestion in result.suggestions:
        line(f"try: {suggestion}")

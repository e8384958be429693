"""What `split` prints."""

from __future__ import annotations

from graphcut.api.parts import Part
from graphcut.api.pictures import PartFlow
from graphcut.api.split import SplitResult
from graphcut.errors import some
from graphcut.passes.split.cut import Placement
from graphcut.report import validation
from graphcut.report.terminal import line, show_sections, table, verbose
from graphcut.shown import show_dims
from graphcut.units import count, show_size

#: The rows that --explain prints, unless the host has more nodes.
_PLACEMENTS = 40
#: The most parts printed; --json has them all.
_PARTS = 100


def _peaks(parts: list[Part]) -> dict[str, list[str]]:
    """Return the columns for the parts' peaks before and after ordering, if they were ordered."""
    reports = [part.memory for part in parts if part.memory]
    if len(reports) < len(parts):
        return {}
    if all(None not in (report.measured_before, report.measured_after) for report in reports):
        return {
            ">peak before": [show_size(report.measured_before) for report in reports],
            ">peak after": [show_size(report.measured_after) for report in reports],
        }
    return {
        ">est. peak before": [show_size(report.estimated_before) for report in reports],
        ">est. peak after": [show_size(report.estimated_after) for report in reports],
    }


def show_parts(parts: list[Part], dims: dict[str, int], most: int = _PARTS) -> None:
    columns: dict[str, list[str]] = {
        "part": [part.name for part in parts],
        "device": [part.device or "" for part in parts],
        ">nodes": [f"{part.nodes:,}" for part in parts],
        ">weights": [show_size(part.weight_bytes) for part in parts],
        ">crossing in": [show_size(part.bytes_in) for part in parts],
        ">crossing out": [show_size(part.bytes_out) for part in parts],
        ">est. memory": [show_size(p.estimated_bytes) if p.estimated_bytes else "" for p in parts],
        ">measured": [show_size(p.measured_bytes) if p.measured_bytes else "" for p in parts],
        **_peaks(parts),
        "after": [some(part.after, 3) for part in parts],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    table(list(columns), zip(*columns.values(), strict=True), most)
    if dims:
        line(f"sizes at {show_dims(dims)}")


def show_flows(flows: list[PartFlow], most: int | None) -> None:
    rows = [
        [
            f"{flow.source} -> {flow.target}",
            show_size(flow.bytes) if flow.tensors else "",
            some(flow.tensors, 2) or "(control edge)",
        ]
        for flow in flows
    ]
    if rows:
        table(["flow", ">bytes", "tensors"], rows, most)


def show_placements(placements: list[Placement]) -> None:
    """Print all of the host's nodes, grouped by reason, and then some of the accelerator's."""
    groups: dict[tuple[bool, str], list[Placement]] = {}
    for placement in placements:
        groups.setdefault((placement.device == "host", placement.reason), []).append(placement)
    ordered = sorted(groups.items(), key=lambda group: (not group[0][0], len(group[1])))
    rows = [[p.node, p.op, p.part, p.reason] for _, group in ordered for p in group]
    on_host = sum(placement.device == "host" for placement in placements)
    table(["node", "op", "part", "why"], rows, most=max(_PLACEMENTS, on_host))


def budget_verdict(parts: list[Part], max_memory: int) -> str:
    budget = show_size(max_memory)
    if all(part.measured_bytes for part in parts):
        return f"the budget of {budget} is met: each part's weights, inputs and peak were measured"
    return f"the parts are estimated to fit in {budget}; that was not measured for all"


def headline(result: SplitResult) -> str:
    where = f" in {result.output}" if result.output else ""
    return f"{count(len(result.parts), 'part')}{where}; {validation.verdict(result.validation)}"


def show(result: SplitResult) -> None:
    for report in filter(None, (result.pruned, result.converted)):
        show_sections(report.sections())
    if result.placements:
        show_placements(result.placements)
        line()
    show_parts(result.parts, result.dims)
    if result.max_memory is not None:
        line(budget_verdict(result.parts, result.max_memory))
    for part in result.parts:
        if part.memory and verbose.get():
            show_sections(part.memory.sections())
    if result.output:
        parent = f", {result.parent}" if result.parent else ""
        line(f"wrote {result.output}: {count(len(result.parts), 'part')}{parent} and manifest.json")
    if result.output or result.validation.status != "skipped":
        validation.show_check(result.validation)

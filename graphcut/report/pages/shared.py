"""What the pages of several commands have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphcut.api.parts import Part
from graphcut.api.pictures import Pictures
from graphcut.check.results import Validation
from graphcut.passes.reports import MemoryReport, RecomputeReport
from graphcut.report import charts
from graphcut.report.fit import ratio
from graphcut.report.inspect import show_modules
from graphcut.report.page import Content, Note, Section, Verdict, sentence
from graphcut.report.split import show_flows, show_parts
from graphcut.report.terminal import Table, recorded, show_dims
from graphcut.report.validation import HEADER, details, rows, verdict
from graphcut.units import count, show_size

BEFORE_AND_AFTER = ["", ">before", ">after", ">change"]


def sizes(pictures: Pictures) -> str:
    if not pictures.dims:
        return ""
    hint = " Set the real sizes with --dim or --feeds." * bool(pictures.assumed)
    return f"Figures are for {show_dims(pictures.dims, pictures.assumed)}.{hint}"


def verdict_of(check: Validation) -> Verdict:
    if check.status == "skipped":
        return Verdict("Not validated: the result was not compared with the original.")
    return Verdict(
        "\n".join([sentence(verdict(check)), *check.problems]), "good" if check.ok else "bad"
    )


def check_section(check: Validation) -> Section:
    table = [Table(HEADER, rows(check))] if check.outputs and not check.exact else []
    return Section("The check", [*table, *details(check)])


def signature(inputs: Mapping[str, str], outputs: Mapping[str, str]) -> Section:
    tables = (
        Table([title, "type"], [list(item) for item in values.items()])
        for title, values in (("input", inputs), ("output", outputs))
    )
    return Section("Inputs and outputs", [table for table in tables if table.rows])


def timeline(
    pictures: Pictures, budget: int | None = None, marked: Sequence[str] = (), remark: str = ""
) -> Section:
    lines = {name: line for name, line in pictures.timelines.items() if line.peak}
    if not lines:
        return Section("", [])
    how = (
        "Measured"
        if all(line.measured for line in lines.values())
        else "Estimated for the graph as written"
    )
    note = (
        f"{how}, node by node, with the peak marked. {remark}Point at a step to see what is alive."
    )
    return Section("Memory of activations", [Note(note), charts.timeline(lines, budget, marked)])


def modules(pictures: Pictures) -> Section:
    if len(pictures.modules) < 2:
        return Section("", [])
    totals = {"weights": pictures.weight_bytes, "nodes": pictures.nodes}
    note = "A module's activations are all that it computes in a run, so they can exceed the peak."
    chart = charts.modules(pictures.modules, totals)
    return Section("Modules", [chart, *recorded(show_modules, pictures.modules), Note(note)])


def parts(found: list[Part], pictures: Pictures) -> list[Section]:
    note = "They run from top to bottom. A bar is a part's weights."
    if len(found) > charts.PARTS:
        note += f" The first {charts.PARTS} of {len(found):,} are drawn."
    contents: list[Content] = [Note(note), charts.parts(found, pictures.flows)]
    return [
        Section("Parts", [*contents, *recorded(show_parts, found, {})]),
        Section("Flows between parts", recorded(show_flows, pictures.flows, None)),
    ]


def memory_table(report: MemoryReport | RecomputeReport) -> list[Content]:
    figures = [
        ("peak, measured", report.measured_before, report.measured_after),
        ("growth of a default process", report.growth_before, report.growth_after),
    ]
    if isinstance(report, MemoryReport) and report.measured_after is None:
        figures.append(("peak, estimated with fusions", report.fused_before, report.fused_after))
    figures.append(("peak, estimated as written", report.estimated_before, report.estimated_after))
    cells = [
        [name, "not run" if old is None else show_size(old), show_size(new), ratio(old or 0, new)]
        for name, old, new in figures
        if new is not None
    ]
    notes = [
        "Shapes are hidden from onnxruntime, to turn off its buffer pools."
    ] * report.hidden_shapes
    if isinstance(report, MemoryReport):
        cells.append(
            ["bound, as written", "", show_size(report.lower_bound), "reached" * report.optimal]
        )
        if report.unknown_sizes:
            notes.append(f"The size of {count(report.unknown_sizes, 'tensor')} is a guess.")
    elif (before := report.seconds_before) and (after := report.seconds_after):
        times = (f"{seconds * 1e3:,.1f} ms" for seconds in (before, after))
        cells.append(["time, measured", *times, f"{after / before:.2f}x"])
    else:
        cells.append(["time, estimated", "", "", f"{1 + report.added_time:.2f}x"])
    return [Table(BEFORE_AND_AFTER, cells), *notes]

"""What the pages of several commands have."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from graphcut.api.parts import Part
from graphcut.api.pictures import Pictures
from graphcut.check.results import Validation
from graphcut.report import charts
from graphcut.report.inspect import module_table, outline
from graphcut.report.page import CommandTable, Content, Note, Section, Verdict
from graphcut.report.split import show_flows, show_parts
from graphcut.report.terminal import recorded
from graphcut.report.validation import details, differences, verdict
from graphcut.shown import Curve, Report, Signature, Table, sentence, show_dims


def sizes(pictures: Pictures) -> str:
    if not pictures.dims:
        return ""
    hint = " Set the real sizes with --dim or --feeds." * bool(pictures.assumed)
    return f"Figures are for {show_dims(pictures.dims, pictures.assumed)}.{hint}"


def verdict_of(check: Validation) -> Verdict:
    if check.status == "skipped":
        return Verdict("Not validated: the result was not compared with the original.")
    first = verdict(check)
    problems = [problem for problem in check.problems if not first.endswith(problem)]
    return Verdict("\n".join([sentence(first), *problems]), "good" if check.ok else "bad")


def check_section(check: Validation) -> Section:
    table = [differences(check)] if check.outputs and not check.exact else []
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
    note = f"{how}, node by node, with the peak marked. {remark}Point at a step, or tap it, to see what is alive."
    return Section("Memory of activations", [Note(note), charts.timeline(lines, budget, marked)])


def modules(pictures: Pictures) -> Section:
    if len(pictures.modules) < 2:
        return Section("", [])
    totals = {"weights": pictures.weight_bytes, "nodes": pictures.nodes}
    note = "A module's activations are all that it computes in a run, so they can exceed the peak."
    chart = charts.modules(pictures.modules, totals, pictures.file)
    rows = [
        charts.split_command(pattern, group, pictures.nodes, pictures.file)
        for _, pattern, group in outline(pictures.modules)
    ]
    table = CommandTable(module_table(pictures.modules), "Tag", rows)
    return Section("Modules", [chart, table, Note(note)])


def parts(found: list[Part], pictures: Pictures) -> list[Section]:
    note = "They run from top to bottom. A bar is a part's weights."
    if len(found) > charts.PARTS:
        note += f" The first {charts.PARTS} of {len(found):,} are drawn."
    contents: list[Content] = [Note(note), charts.parts(found, pictures.flows)]
    return [
        Section("Parts", [*contents, *recorded(show_parts, found, {})]),
        Section("Flows between parts", recorded(show_flows, pictures.flows, None)),
    ]


def sections_of(report: Report | None, suffix: str = "") -> Iterator[Section]:
    note = "Each small point is a plan, estimated for the graph as written. A --budget takes the quickest that fits."
    for section in report.sections() if report else ():
        contents: list[Content] = []
        for block in section.blocks:
            if isinstance(block, Curve):
                contents += [Note(note), charts.curve(*block)]
            elif isinstance(block, Signature):
                contents += signature(*block).contents
            else:
                contents.append(block.strip() if isinstance(block, str) else block)
        yield Section(section.title + suffix, contents)

"""The page of a command that writes one model."""

from __future__ import annotations

from graphcut.api.pictures import Pictures
from graphcut.api.rewrite import RewriteResult
from graphcut.passes.memory.report import FitReport
from graphcut.passes.reports import MemoryReport, RecomputeReport, Specialized
from graphcut.report import charts, fit
from graphcut.report.page import Note, Page, Section, sentence
from graphcut.report.pages import shared
from graphcut.report.rewrite import show_pruned, written
from graphcut.report.specialize import show_folded, show_merged
from graphcut.report.terminal import Table, recorded, show_dims
from graphcut.units import count, show_size


def _peaks(report: MemoryReport | RecomputeReport | FitReport) -> tuple[str, int, int]:
    """Return the kind of figure that the command was judged by, and the peaks before and after."""
    if report.measured_before is not None and report.measured_after is not None:
        return "measured", report.measured_before, report.measured_after
    return "estimated", report.estimated_before, report.estimated_after


def _time(report: RecomputeReport | FitReport) -> float | None:
    """Return the result's time over the original's, in a process with default options."""
    before, after = report.seconds_before, report.seconds_after
    return after / before if before and after else None


def _memory_finding(report: MemoryReport | RecomputeReport | FitReport, means: str) -> str:
    how, before, after = _peaks(report)
    if not (change := fit.ratio(before, after)):
        found = f"the {how} peak stays at {show_size(after)}"
    else:
        found = (
            f"{means} takes the {how} peak from {show_size(before)} to {show_size(after)}, {change}"
        )
    if not isinstance(report, MemoryReport):
        if change and (time := _time(report)):
            found += f", in {time:.2f}x the time"
        if report.budget is not None:
            fits = "is within" if report.measured_after is not None else "is estimated to fit"
            fits = "is over" if report.within_budget is False else fits
            found += f". That {fits} the budget of {show_size(report.budget)}"
    return f"{sentence(found)} The peak leaves out inputs and weights."


def _specialize_finding(report: Specialized) -> str:
    done = [
        f"fixed {show_dims(report.dims)}" * bool(report.dims),
        f"fixed the value of {count(len(report.removed_inputs), 'input')}"
        * bool(report.removed_inputs),
        f"resolved {count(len(report.branches), 'If')}" * bool(report.branches),
        f"inlined {count(len(report.functions), 'function')}" * bool(report.functions),
        "sliced the output" * bool(report.sliced_tensors),
    ]
    total = report.static_tensors + len(report.dynamic_tensors)
    static = f"{report.static_tensors:,} of {count(total, 'tensor')} now have a static shape."
    return f"{sentence(', '.join(filter(None, done)) or 'folded what is constant')} {static}"


def _finding(result: RewriteResult) -> str:
    if result.fit:
        steps = {"chunk": "slicing", "recompute": "recomputing"}
        means = " with ".join(steps[method] for method in result.fit.used if method in steps)
        return _memory_finding(result.fit, means or "reordering")
    if result.recomputed:
        copies = result.recomputed.copies
        means = f"recomputing {count(copies, 'node')}" if copies else "reordering"
        return _memory_finding(result.recomputed, means)
    if result.memory:
        return _memory_finding(result.memory, "reordering")
    if result.specialized:
        return _specialize_finding(result.specialized)
    nodes = count(result.nodes_after, "node")
    if result.merged:
        return f"Merged {count(len(result.merged.parts), 'part')} into one model of {nodes}."
    if result.nodes_after == result.nodes_before:
        return f"The result keeps all {nodes}, in topological order."
    return f"The result keeps {result.nodes_after:,} of {count(result.nodes_before, 'node')}."


def _trade_off(report: RecomputeReport | FitReport) -> Section:
    if len(report.curve) < 2:
        return Section("", [])
    how, before, after = _peaks(report)
    measured = {"original": (before, 1.0)} if how == "measured" else {}
    if measured and (time := _time(report)):
        measured["result"] = after, time
    note = "Each small point is a plan, estimated for the graph as written. A --budget takes the quickest that fits."
    return Section(
        "Memory against time", [Note(note), charts.curve(report.curve, measured, report.budget)]
    )


def _fit_sections(report: FitReport, pictures: Pictures) -> list[Section]:
    figures = Table(shared.BEFORE_AND_AFTER, list(fit.figures(report)))
    rows = [[*fit.region_row(r, report.regions), r.tensor] for r in report.regions]
    return [
        shared.timeline(pictures, report.budget, [region.tensor for region in report.regions]),
        Section("Before and after", [figures, *recorded(fit.show_outcome, report)]),
        Section(
            "Regions that were sliced", [Table([*fit.REGIONS, "that tensor"], rows)] if rows else []
        ),
        _trade_off(report),
    ]


def rewrite_page(result: RewriteResult) -> Page:
    pictures, sections = result._pictures or Pictures(), list[Section]()
    if result.pruned:
        sections.append(Section("What was removed", recorded(show_pruned, result.pruned)))
    if result.specialized:
        sections.append(shared.signature(result.specialized.inputs, result.specialized.outputs))
        sections.append(Section("What was folded", recorded(show_folded, result.specialized)))
    if result.merged:
        parts = Table(
            ["part", "changed since the split"],
            [[name, "yes" * (name in result.merged.edited)] for name in result.merged.parts],
        )
        sections.append(Section("What was merged", [parts, *recorded(show_merged, result.merged)]))
    if result.fit:
        sections[:0] = _fit_sections(result.fit, pictures)
    elif report := result.recomputed or result.memory:
        sections[:0] = [
            shared.timeline(pictures, result.recomputed.budget if result.recomputed else None),
            Section("Before and after", shared.memory_table(report)),
            *([_trade_off(result.recomputed)] if result.recomputed else []),
        ]
    else:
        sections.append(shared.timeline(pictures))
    sections += [
        *([] if result.fit else [shared.modules(pictures)]),  # Loops hide them
        shared.check_section(result.validation),
        Section("Files", [sentence(written(result))]),
    ]
    return Page(
        _finding(result), shared.sizes(pictures), shared.verdict_of(result.validation), sections
    )

"""The page of a command that writes one model."""

from __future__ import annotations

from dataclasses import replace

from graphcut.api.pictures import Pictures
from graphcut.api.rewrite import RewriteResult
from graphcut.passes.memory.report import MemoryReport
from graphcut.passes.pipeline import report_of
from graphcut.report.page import Page, Section
from graphcut.report.pages import shared
from graphcut.report.rewrite import written
from graphcut.shown import sentence
from graphcut.units import count


def _finding(result: RewriteResult) -> str:
    if found := " ".join(filter(None, (report.finding() for report in result._reports))):
        return found
    if result.nodes_after == result.nodes_before:
        return f"The result keeps all {count(result.nodes_after, 'node')}, in topological order."
    return f"The result keeps {result.nodes_after:,} of {count(result.nodes_before, 'node')}."


def rewrite_page(result: RewriteResult) -> Page:
    pictures, memory = result._pictures or Pictures(), report_of(MemoryReport, result._reports)
    pictures = replace(pictures, file=str(result.output) if result.output else None)
    sections = [section for report in result._reports for section in shared.sections_of(report)]
    sliced = [region.tensor for region in memory.regions] if memory else []
    timeline = shared.timeline(pictures, memory.budget if memory else None, sliced)
    sections.insert(1 if memory else len(sections), timeline)
    sections += [
        *([] if sliced else [shared.modules(pictures)]),  # Loops hide them
        shared.check_section(result.validation),
        Section("Files", [sentence(written(result))]),
    ]
    verdict = shared.verdict_of(result.validation)
    return Page(_finding(result), shared.sizes(pictures), verdict, sections)

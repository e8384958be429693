"""The page of `diff`."""

from __future__ import annotations

import math

from graphcut.check.diff.result import DiffResult
from graphcut.report import charts
from graphcut.report.charts import Bar
from graphcut.report.page import Content, Note, Page, Section, Verdict
from graphcut.shown import Table
from graphcut.units import count, show_size

_NOTES = {
    "Nodes": "Layers with the same change share a row: {0..5} stands for each of those numbers.",
    "Weights": "A weight has moved by the length of the difference over its own length. "
    "A row for several layers has the largest figures among them.",
}


def _chart(result: DiffResult) -> list[Content]:
    moved = [(c.distance, c.node or c.name) for c in result.changed if c.distance]
    bars = [Bar(name, distance, True) for distance, name in sorted(moved, reverse=True)]
    if len(bars) < 2 or not any(math.isfinite(bar.value) for bar in bars):
        return []
    return [charts.errors(bars, "relative distance", ("changed", "unchanged"), False)]


def diff_page(result: DiffResult) -> Page:
    sections = []
    for title, blocks, _ in result.sections():
        contents: list[Content] = [b for b in blocks if b and isinstance(b, Table | str)]
        notes = [Note(_NOTES[title])] if contents and title in _NOTES else []
        sections.append(Section(title, [*notes, *contents]))
    sections.append(Section("The weights that moved furthest", _chart(result)))
    first, second = (
        f"{count(nodes, 'node')} and {show_size(size)} of weights"
        for nodes, size in zip(result.nodes, result.weight_bytes, strict=True)
    )
    verdict = (
        Verdict("No difference: inner names and the order of nodes do not count.", "good")
        if result.same
        else Verdict("Nothing was run: graphcut validate says whether the results differ too.")
    )
    return Page(result.finding(), f"The first has {first}, the second {second}.", verdict, sections)

"""The page of `split`."""

from __future__ import annotations

from collections import Counter

from graphcut.api.pictures import Pictures
from graphcut.api.split import SplitResult
from graphcut.report.page import Page, Section
from graphcut.report.pages import shared
from graphcut.report.split import budget_verdict, show_placements
from graphcut.report.terminal import recorded
from graphcut.shown import sentence
from graphcut.units import count, show_size


def _finding(result: SplitResult) -> str:
    parts, verb = result.parts, "is" if result.output else "would be"
    if len(parts) < 2:
        return f"Nothing {verb} cut: the model stays in one part."
    devices = Counter(part.device for part in parts if part.device)
    where = " and ".join(f"{number:,} for the {device}" for device, number in devices.items())
    heaviest = max(parts, key=lambda part: part.weight_bytes)
    found = f"The model {verb} cut into {count(len(parts), 'part')}{f', {where}' * bool(where)}."
    if result.max_memory is not None:
        return f"{found} {sentence(budget_verdict(result.parts, result.max_memory))}"
    return (
        f"{found} The heaviest, {heaviest.name}, has {show_size(heaviest.weight_bytes)} of weights."
    )


def split_page(result: SplitResult) -> Page:
    pictures = result._pictures or Pictures()
    remark = "The parts run in turn, and each one's inputs are left out. " * any(
        line.measured for line in pictures.timelines.values()
    )
    files = ", ".join(filter(None, [count(len(result.parts), "part"), result.parent]))
    written = (
        f"Wrote {result.output}: {files} and manifest.json."
        if result.output
        else "Nothing was written."
    )
    return Page(
        _finding(result),
        shared.sizes(pictures),
        shared.verdict_of(result.validation),
        [
            *shared.parts(result.parts, pictures),
            Section(
                "Why each node is where it is",
                recorded(show_placements, result.placements) if result.placements else [],
            ),
            *shared.sections_of(result.pruned),
            *shared.sections_of(result.converted),
            shared.timeline(pictures, remark=remark),
            *(s for p in result.parts for s in shared.sections_of(p.memory, f": {p.name}")),
            shared.modules(pictures),
            shared.check_section(result.validation),
            Section("Files", [written]),
        ],
    )

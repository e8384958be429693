"""What the commands that write one model print."""

from __future__ import annotations

from graphcut.api.rewrite import RewriteResult
from graphcut.report import validation
from graphcut.report.terminal import line, show_sections
from graphcut.units import count


def headline(result: RewriteResult) -> str:
    return f"{written(result)}; {validation.verdict(result.validation)}"


def show(result: RewriteResult) -> None:
    for report in result._reports:
        show_sections(report.sections())
    line(written(result))
    validation.show_check(result.validation)


def written(result: RewriteResult) -> str:
    nodes = count(result.nodes_after, "node")
    if result.nodes_after != result.nodes_before:
        nodes += f" (from {result.nodes_before:,})"
    pins = f", {count(result.pins, 'pin')}" if result.pins else ""
    where = f"wrote {result.output}" if result.output else "in memory"
    return f"{where}: {nodes}{pins}"

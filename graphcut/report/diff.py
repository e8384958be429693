"""What `diff` prints."""

from __future__ import annotations

from graphcut.check.diff.result import DiffResult
from graphcut.report.terminal import line, show_sections


def show(result: DiffResult) -> None:
    show_sections(result.sections())
    line(result.finding())


def headline(result: DiffResult) -> str:
    return result.finding()

"""From a command's result to what it prints."""

from __future__ import annotations

import importlib
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from graphcut import progress
from graphcut.report.text import notice, plain, print_json, safe

#: The module that prints each class of result; only the one needed is imported.
_PRINTERS = {
    "InspectResult": "inspect",
    "RunResult": "run",
    "BisectResult": "bisect",
    "Validation": "validation",
    "RewriteResult": "rewrite",
    "SplitResult": "split",
}


def _print(outcome: Any) -> None:
    importlib.import_module(f"graphcut.report.{_PRINTERS[type(outcome).__name__]}").show(outcome)


def as_text(outcome: Any) -> str:
    with redirect_stdout(io.StringIO()) as text:
        _print(outcome)
    return text.getvalue()


def result(outcome: Any, as_json: bool) -> int:
    """Print a result and its warnings; return the exit code."""
    verdict = getattr(outcome, "validation", outcome)
    exit_code: int = getattr(verdict, "exit_code", 0)
    for warning in outcome.warnings:
        notice("warning", warning)
    if as_json:
        print_json(plain(outcome), exit_code)
    else:
        _print(outcome)
    if exit_code == 3:
        notice("error", "could not check: " + "\n".join(verdict.problems))
    return exit_code


@contextmanager
def progress_bar() -> Iterator[None]:
    """Show the work in hand on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=5
    ) as bar:
        task = bar.add_task("", total=None)

        def listen(what: str, done: int, total: int | None) -> None:
            bar.tasks[0].total = total  # `update` cannot set it back to unknown
            bar.update(task, description=safe(what), completed=done)

        token = progress.listener.set(listen)
        try:
            yield
        finally:
            progress.listener.reset(token)

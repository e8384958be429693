"""From a command's result to what it prints."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import click

from graphcut import progress
from graphcut.errors import CheckError
from graphcut.report.text import notice, plain, print_json, safe


class Printable(Protocol):
    @property
    def warnings(self) -> list[str]: ...


R = TypeVar("R", bound=Printable)

#: With no terminal, the work in hand is logged this often, so a quick command logs nothing.
LOG_SECONDS = 10.0


def result(outcome: R, printer: Callable[[R], None], as_json: bool) -> int:
    """Print a result and its warnings; return the exit code."""
    verdict: Any = getattr(outcome, "validation", outcome)
    exit_code: int = getattr(verdict, "exit_code", 0)
    for warning in outcome.warnings:
        notice("warning", warning)
    if as_json:
        print_json(plain(outcome), exit_code)
    else:
        printer(outcome)
    if exit_code == CheckError.exit_code:
        notice("error", "could not check: " + "\n".join(verdict.problems))
    return exit_code


@contextmanager
def progress_bar() -> Iterator[None]:
    """Show the work in hand on standard error: as a bar on a terminal, or else as a log."""
    with _bar() if sys.stderr.isatty() else _log() as listen:
        token = progress.listener.set(listen)
        try:
            yield
        finally:
            progress.listener.reset(token)


@contextmanager
def _log() -> Iterator[progress.Listener]:
    started, finished, work = time.monotonic(), threading.Event(), "starting"

    def listen(what: str, done: int, total: int | None) -> None:
        nonlocal work
        work = f"{what} ({done / total:.0%})" if total else what

    def report() -> None:  # in a thread, as one step can take minutes
        while not finished.wait(LOG_SECONDS):
            click.echo(f"working, {time.monotonic() - started:.0f} s: {safe(work)}", err=True)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield listen
    finally:
        finished.set()
        thread.join()


@contextmanager
def _bar() -> Iterator[progress.Listener]:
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

        yield listen

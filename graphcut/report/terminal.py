"""Lines and tables on standard output."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence

import click

from graphcut.errors import some
from graphcut.report.text import safe
from graphcut.units import count

#: The most rows of a table, or items of a list, that are printed; --json has them all.
ROWS = 20
#: The width of a table in a pipe or a file, where rows should not wrap.
_UNWRAPPED_WIDTH = 1000


def line(text: str = "") -> None:
    click.echo(safe(text))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], most: int | None = ROWS) -> None:
    """Print a table. A header that starts with `>` marks a right-aligned column."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        right = title.startswith(">")
        grid.add_column(
            title.lstrip(">"), justify="right" if right else "left", overflow="fold", no_wrap=right
        )
    for row in rows[:most]:
        grid.add_row(*(Text(safe(cell)) for cell in row))
    terminal = sys.stdout.isatty()
    console = Console(
        force_terminal=terminal, width=None if terminal else _UNWRAPPED_WIDTH, highlight=False
    )
    with console.capture() as captured:
        console.print(grid)
    for text in captured.get().splitlines():
        click.echo(text.rstrip())
    if most is not None and len(rows) > most:
        line(f"... and {len(rows) - most:,} more; --json lists all")


def show_dims(dims: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in dims.items())


def show_device(
    provider: str | None, device: str | None, python: str | None = None, release: str | None = None
) -> str:
    notes = [str(device)] if provider != "cpu" else []
    notes += [f"onnxruntime {release} of {python}"] if python else []
    return f"{provider} ({'; '.join(notes)})" if notes else str(provider)


def show_cpu_nodes(nodes: Sequence[str]) -> str:
    return f"{count(len(nodes), 'node')} stayed on the CPU" + f": {some(nodes, 4)}" * bool(nodes)


def figure(number: float | None) -> str:
    return "-" if number is None else f"{number:.3g}"

"""Lines and tables on standard output, or recorded for a page."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import click

from graphcut.errors import some
from graphcut.report.text import columns, safe, wrapped
from graphcut.shown import ROWS, Section, Signature, Table
from graphcut.units import count

#: The width of a table in a pipe or a file, where rows should not wrap.
_UNWRAPPED_WIDTH = 1000
#: Names are folded to no fewer characters than this.
_NARROWEST = 18
#: The blanks between two columns.
_GAP = 2
#: A decoder has dozens of inputs and outputs for its cache.
_SIGNATURE_ROWS = 3


Block = str | Table
_recording: ContextVar[list[Block] | None] = ContextVar("recording", default=None)


#: Whether details are printed too.
verbose = ContextVar("verbose", default=False)


def recorded(printer: Callable[..., object], *arguments: Any) -> list[Block]:
    """Return the lines and the whole tables that `printer` would print."""
    blocks: list[Block] = []
    token = _recording.set(blocks)
    try:
        printer(*arguments)
    finally:
        _recording.reset(token)
    return blocks


def line(text: str = "") -> None:
    if (blocks := _recording.get()) is None:
        click.echo("\n".join(wrapped(safe(text), columns(sys.stdout))))
    elif text:
        blocks.append(safe(text).strip())


def table(header: Sequence[str], rows: Iterable[Sequence[object]], most: int | None = ROWS) -> None:
    """Print a table. Figures stay whole: names are folded first, and then rows are stacked."""
    cells = [[safe(cell) for cell in row] for row in rows]
    if (blocks := _recording.get()) is not None:
        blocks.append(Table(header, cells))
        return
    shown, width = Table(header, cells[:most]), columns(sys.stdout)
    if width and sum(_least_widths(shown)) + _GAP * (len(header) - 1) > width:
        _stack(shown, width)
    else:
        _grid(shown, width)
    if len(cells) > len(shown.rows):
        line(f"... and {len(cells) - len(shown.rows):,} more; --json lists all")


def show_sections(sections: Iterable[Section]) -> None:
    for section in sections:
        for block in section.blocks if verbose.get() or not section.detail else ():
            if isinstance(block, Table):
                table(*block)
            elif isinstance(block, Signature):
                show_signature(*block)
            elif isinstance(block, str):
                line(block)


def show_signature(inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
    for label, values in (("in ", inputs), ("out", outputs)):
        items = [f"{name} {kind}" for name, kind in values.items()]
        if len(items) > _SIGNATURE_ROWS and not verbose.get():
            items[_SIGNATURE_ROWS - 1 :] = [some(items[_SIGNATURE_ROWS - 1 :], 1)]
        for item in items:
            line(f"  {label}  {item}")


def _least_widths(shown: Table) -> list[int]:
    widths = []
    for title, *cells in zip(shown.header, *shown.rows, strict=True):
        longest = max(map(len, (title.lstrip(">"), *cells)))
        widths.append(longest if title.startswith(">") else min(longest, _NARROWEST))
    return widths


def _grid(shown: Table, width: int | None) -> None:
    from rich.console import Console
    from rich.table import Table as Grid
    from rich.text import Text

    grid = Grid(box=None, pad_edge=False, header_style="bold")
    for title in shown.header:
        right = title.startswith(">")
        grid.add_column(
            title.lstrip(">"), justify="right" if right else "left", overflow="fold", no_wrap=right
        )
    for row in shown.rows:
        grid.add_row(*map(Text, row))
    console = Console(force_terminal=bool(width), width=width or _UNWRAPPED_WIDTH, highlight=False)
    with console.capture() as captured:
        console.print(grid)
    for text in captured.get().splitlines():
        click.echo(text.rstrip())


def _stack(shown: Table, width: int) -> None:
    """Print each row as its first cell, and below that the others with their titles."""
    for row in shown.rows:
        pairs = [(t, c.strip()) for t, c in zip(shown.header, row, strict=True) if c.strip("- ")]
        named = [f"{title.lstrip('>')}: {cell}" if title else cell for title, cell in pairs]
        line(pairs[0][1] if pairs and not pairs[0][0].startswith(">") else "".join(named[:1]))
        packed: list[str] = []
        for item in named[1:]:
            if packed and len(packed[-1]) + _GAP + len(item) <= width:
                packed[-1] += " " * _GAP + item
            else:
                packed.append(" " * _GAP + item)
        for text in packed:
            line(text)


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

"""A result as Python shows it: one line as its `repr`, and what its command prints as HTML."""

from __future__ import annotations

import importlib
import textwrap
from html import escape
from types import ModuleType

from graphcut.report.terminal import Block, recorded
from graphcut.report.text import safe
from graphcut.shown import ROWS, Result, Table

#: The most characters of a headline.
_LONGEST = 240


def _printer(result: Result) -> ModuleType:
    return importlib.import_module(f"graphcut.report.{result._shown_by}")


def short_repr(result: Result) -> str:
    headline = textwrap.shorten(
        safe(_printer(result).headline(result)), _LONGEST, placeholder="..."
    )
    return f"<{type(result).__name__}: {headline}>"


def summary_html(result: Result) -> str:
    warnings = [safe(f"warning: {text}") for text in getattr(result, "warnings", ())]
    blocks = [*recorded(_printer(result).show, result), *warnings]
    return f"<div>{''.join(map(_html, blocks))}</div>"


def _text(text: str) -> str:
    """A notebook reads what lies between two dollar signs as a formula."""
    return escape(text).replace("$", "<span>$</span>")


def _html(block: Block) -> str:
    if not isinstance(block, Table):
        return f"<div>{_text(block)}</div>"
    sides = ["right" if title.startswith(">") else "left" for title in block.header]

    def row(tag: str, cells: list[str]) -> str:
        made = (
            f'<{tag} style="text-align:{side};white-space:pre-wrap">{_text(cell)}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )
        return f"<tr>{''.join(made)}</tr>"

    head = row("th", [title.lstrip(">") for title in block.header])
    body = "".join(row("td", cells) for cells in block.rows[:ROWS])
    more = len(block.rows) - ROWS
    return f"<table>{head}{body}</table>" + f"<div>... and {more:,} more</div>" * (more > 0)

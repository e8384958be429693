"""What a page says, apart from how it looks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from graphcut.report.charts import Chart
from graphcut.report.terminal import Block
from graphcut.shown import Table


class Note(NamedTuple):
    """How to read what follows."""

    text: str


class ShellCommand(NamedTuple):
    """Words that the reader can copy into a shell."""

    text: str


class CommandTable(NamedTuple):
    """A table whose rows have a button, which shows a command for that row."""

    table: Table
    button: str
    #: Empty for a row that has none.
    commands: Sequence[str]


Content = Block | Chart | Note | ShellCommand | CommandTable


class Section(NamedTuple):
    title: str
    #: With none, the section is left out.
    contents: Sequence[Content]


class Verdict(NamedTuple):
    text: str
    tone: Literal["good", "bad", "neutral"] = "neutral"


class Page(NamedTuple):
    #: The answer to the command, in a sentence or two.
    finding: str
    sizes: str
    verdict: Verdict
    #: The one that answers the command comes first.
    sections: Sequence[Section]

"""What a page says, apart from how it looks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from graphcut.report.charts import Chart
from graphcut.report.terminal import Block


class Note(NamedTuple):
    """How to read what follows."""

    text: str


class Command(NamedTuple):
    """Words that the reader can copy into a shell."""

    text: str


Content = Block | Chart | Note | Command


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

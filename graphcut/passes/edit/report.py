"""What `edit` reports."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from graphcut.shown import Report, Section, signature


@dataclass(frozen=True)
class Edited(Report):
    key: ClassVar[str] = "edited"

    #: The new type and shape of each, as text.
    inputs: dict[str, str]
    outputs: dict[str, str]

    def sections(self) -> Iterator[Section]:
        yield signature(self.inputs, self.outputs)

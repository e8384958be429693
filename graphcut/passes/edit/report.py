"""What `edit` reports."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from graphcut.shown import Report, Section, sentence, signature
from graphcut.units import count

#: The most changes to list without --verbose. A pattern may make dozens.
_CHANGES = 8


@dataclass(frozen=True)
class Edited(Report):
    key: ClassVar[str] = "edited"

    #: The new type and shape of each, as text.
    inputs: dict[str, str]
    outputs: dict[str, str]
    #: What was done, in order.
    changes: list[str]
    #: What `fix` mended, and what onnx's checker still objects to. None if it was not asked for.
    fixed: list[str] | None
    left: list[str] | None

    def finding(self) -> str:
        done = [f"made {count(len(self.changes), 'change')}"] * bool(self.changes)
        done += [f"fixed {count(len(self.fixed), 'kind')} of fault"] if self.fixed else []
        return sentence(" and ".join(done) or "nothing was changed")

    def sections(self) -> Iterator[Section]:
        if self.fixed is not None:
            lines = [f"fixed {text}" for text in self.fixed] or ["found nothing to fix"]
            yield Section(
                "What was fixed", lines + ["onnx's full checker passes it"] * (not self.left)
            )
        shown, more = self.changes[:_CHANGES], self.changes[_CHANGES:]
        yield Section("What was changed", shown + [f"and {len(more):,} more changes"] * bool(more))
        yield Section("Further changes", more, detail=True)
        if self.changes:
            yield signature(self.inputs, self.outputs)

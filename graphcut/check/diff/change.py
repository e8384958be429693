"""One difference between two models. The class is public, and its fields are the JSON keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["input", "output", "opset", "node", "weight", "model"]
#: Details of changes that hardly matter, which are shown last and in one row.
COMMUTED, ROUNDED = "operands swapped, with the same result", "rounding only"


@dataclass(frozen=True)
class Change:
    kind: Kind
    #: Its name in the first model; in the second, if only that has it.
    name: str
    #: What differs, in words.
    detail: str = ""
    #: For a changed item, its name in the second model.
    new_name: str | None = None
    #: For a weight, the first node that reads it. `op` and `scope` are then that node's.
    node: str | None = None
    op: str | None = None
    scope: str = ""
    #: Each attribute that differs, with its value in either model; None where it is not set.
    attributes: dict[str, list[Any]] = field(default_factory=dict)
    #: For a weight: the length of the difference over that of the first, and its largest element.
    distance: float | None = None
    max_abs_difference: float | None = None
    #: Removed and added nodes with the same number take each other's place.
    replacement: int | None = None


@dataclass
class Changes:
    added: list[Change] = field(default_factory=list)
    removed: list[Change] = field(default_factory=list)
    changed: list[Change] = field(default_factory=list)

    def only_in(self, side: int) -> list[Change]:
        return self.added if side else self.removed

"""What `convert` replaced, and what it could not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from graphcut.errors import some
from graphcut.shown import Report, Section, Table
from graphcut.units import count


@dataclass(frozen=True)
class Replaced:
    """Nodes of one op that were replaced in the same way."""

    op: str
    nodes: int
    #: The ops that stand for each; none if it became a constant or its own input.
    by: list[str]
    #: Approximations and changes of type.
    notes: list[str]


@dataclass(frozen=True)
class Refused:
    """A node that could not be replaced."""

    node: str
    op: str
    reason: str
    #: The lowest opset above the target's in which it could be.
    lowest_opset: int | None = None
    #: How it could be, with a tolerance.
    approximation: str = ""


@dataclass(frozen=True)
class Converted(Report):
    key: ClassVar[str] = "converted"

    opset_before: int
    opset: int
    ir_version_before: int
    ir_version: int
    replaced: list[Replaced] = field(default_factory=list)
    inlined_functions: list[str] = field(default_factory=list)
    #: What `split --lower` cuts, and nodes of int64 that a provider leaves on the CPU.
    left: list[Refused] = field(default_factory=list)
    #: What keeps the IR version above the opset's own.
    ir_version_reason: str = ""

    def sections(self) -> Iterator[Section]:
        yield Section("What was converted", list(self._lines()) or ["nothing to convert"])
        rows = [
            [each.op, f"{each.nodes:,}", ", ".join(each.by) or "nothing", "; ".join(each.notes)]
            for each in self.replaced
        ]
        table = Table(["op", ">nodes", "replaced by", "note"], rows)
        yield Section("Replacements", [table] if rows else [], detail=True)
        yield Section("What is left", refusal_lines(self.left, 3), detail=True)

    def _lines(self) -> Iterator[str]:
        versions = [
            f"{name} {new} (from {old})"
            for name, old, new in (
                ("opset", self.opset_before, self.opset),
                ("IR version", self.ir_version_before, self.ir_version),
            )
            if old != new
        ]
        if versions:
            yield ", ".join(versions)
        if self.ir_version_reason:
            yield f"the IR version is {self.ir_version}, as {self.ir_version_reason}"
        if self.inlined_functions:
            names = self.inlined_functions
            yield f"inlined {count(len(names), 'function')}: {some(names)}"
        ops, noted = Counter[str](), dict[str, Counter[str]]()
        for each in self.replaced:
            ops[each.op] += each.nodes
            for note in each.notes:
                noted.setdefault(note, Counter())[each.op] += each.nodes
        if ops:
            yield f"replaced {count(ops.total(), 'node')}: {_tally(ops)}"
        for note, counts in noted.items():
            yield f"{_tally(counts)}: {note}"
        if self.left:
            yield f"no other spelling for {_tally(Counter(each.op for each in self.left))}"


def _tally(counts: Counter[str]) -> str:
    return some((f"{number:,} {op}" for op, number in counts.most_common()), 8)


def refusal_lines(left: Sequence[Refused], most: int) -> list[str]:
    """Return two lines for each op and reason, the second of which names up to `most` nodes."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for each in left:
        groups.setdefault((each.op, each.reason, each.approximation), []).append(each.node)
    lines = []
    for (op, reason, approximation), nodes in groups.items():
        lines += [f"{len(nodes):,} {op}: {reason}", f"  {some(nodes, most)}"]
        if approximation:
            lines.append(f"  with --atol, --rtol or --min-cosine it can be {approximation}")
    return lines

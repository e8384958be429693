"""What `diff` found, and how it is shown. The fields are the JSON keys."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphcut.check.diff.change import COMMUTED, ROUNDED, Change
from graphcut.errors import MismatchError, some
from graphcut.shown import Result, Section, Table
from graphcut.units import count, show_size

_NUMBER = re.compile(r"(\d+)")
#: A row names this many kinds of op, or numbers of layers, and counts the rest.
_NAMED = 5
#: A smaller distance would need an exponent as well as a percent sign.
_LEAST_SHOWN = 1e-5


@dataclass(frozen=True)
class DiffResult(Result, shown_by="diff"):
    #: Whether the graphs and the weights are the same, whatever their inner names.
    same: bool
    added: list[Change]
    removed: list[Change]
    changed: list[Change]
    #: For either model: its nodes, with those of bodies and calls and without Constants.
    nodes: list[int]
    weight_bytes: list[int]
    #: What else differs in the files. It does not count as a difference.
    notes: list[str]
    warnings: list[str]

    @property
    def exit_code(self) -> int:
        return 0 if self.same else MismatchError.exit_code

    def _of(self, *kinds: str) -> list[tuple[str, Change]]:
        lists = {"changed": self.changed, "removed": self.removed, "added": self.added}
        return [
            (verb, change)
            for kind in kinds
            for verb, changes in lists.items()
            for change in changes
            if change.kind == kind
        ]

    def finding(self) -> str:
        if self.same:
            size = f"{count(self.nodes[0], 'node')}, {show_size(self.weight_bytes[0])} of weights"
            return f"The models have the same graph and weights ({size})."
        parts = []
        for kind in ("input", "output", "opset", "node", "weight"):
            verbs = Counter(verb for verb, _ in self._of(kind))
            parts += [f"{count(number, kind)} {verb}" for verb, number in verbs.items()]
        parts += [f"{change.name} {verb}" for verb, change in self._of("model")]
        return f"The models differ: {', '.join(parts)}."

    def sections(self) -> Iterator[Section]:
        ends = (
            _Row(c.name, (f"{c.kind} {verb}", c.detail), c)
            for verb, c in self._of("input", "output")
        )
        rows = [[what[0], place, what[1]] for place, what, _ in _folded(ends)]
        rows += [
            [f"{c.kind} {verb}".removeprefix("model "), c.name, c.detail]
            for verb, c in self._of("opset", "model")
        ]
        yield _section("Signature and opsets", ["signature", "name", "change"], rows)
        rows = [
            [place, f"{len(changes):,}", *what]
            for place, what, changes in _folded(_node_rows(self._of("node")))
        ]
        yield _section("Nodes", ["node", ">times", "op", "change"], rows)
        header = ["weight", ">times", "op", ">moved by", ">largest difference", "change"]
        yield _section("Weights", header, _weight_rows(self._of("weight")))
        notes = [f"also differs, but does not count: {'; '.join(self.notes)}"] if self.notes else []
        yield Section("Apart from the graph", notes)


class _Row(NamedTuple):
    #: A module or a name. Rows are folded if these differ only in their numbers, or are empty.
    place: str
    what: tuple[str, ...]
    change: Change
    #: Whether the row is about that one item, and so may be named after it.
    is_single: bool = True


def _section(title: str, header: list[str], rows: list[list[str]]) -> Section:
    return Section(title, [Table(header, rows), ""] if rows else [])


def _node_rows(listed: Sequence[tuple[str, Change]]) -> list[_Row]:
    """Return a row for each changed node and each replacement, and for the rest of each module.

    Other ops and attributes come first, and other operands, which often follow from the rest, last.
    """
    first, middle, last, least = (list[_Row]() for _ in range(4))
    groups = defaultdict[object, tuple[list[Change], list[Change]]](lambda: ([], []))
    for verb, change in listed:
        if verb != "changed":
            key = (verb, change.scope or change.name)
            groups[key if change.replacement is None else change.replacement][
                verb == "added"
            ].append(change)
        elif change.detail == COMMUTED:
            least.append(_Row("", (change.op or "", change.detail), change))
        else:
            rows = last if change.detail.startswith("input") else first
            rows.append(_Row(change.scope, (change.op or "", change.detail), change))
    for removed, added in groups.values():
        verb = "added" if not removed else f"replaced by {_ops(added)}" if added else "removed"
        nodes = removed or added
        middle.append(_Row(nodes[-1].scope, (_ops(nodes), verb), nodes[-1], len(nodes) == 1))
    return [*first, *middle, *last, *least]


def _ops(changes: Iterable[Change]) -> str:
    ops = Counter(str(change.op).rpartition(".")[2] for change in changes)
    return some((op if n == 1 else f"{n:,} {op}" for op, n in ops.items()), _NAMED)


def _weight_rows(listed: Sequence[tuple[str, Change]]) -> list[list[str]]:
    """Return the weights that moved furthest first. A folded row has its largest figures."""
    rows = (
        _Row(
            c.scope * (c.detail != ROUNDED),
            (c.op or "", c.detail if verb == "changed" else f"{verb}: {c.detail}"),
            c,
        )
        for verb, c in listed
    )
    found = []
    for place, (op, detail), changes in _folded(rows):
        moved = max((c.distance for c in changes if c.distance is not None), default=None)
        largest = max(c.max_abs_difference or 0 for c in changes)
        figures = ["-", "-"] if moved is None else [_share(moved), f"{largest:.3g}"]
        rank = math.inf if moved is None else moved
        found.append((rank, [place, f"{len(changes):,}", op, *figures, detail]))
    return [row for _, row in sorted(found, key=lambda pair: -pair[0])]


def _share(relative: float) -> str:
    if 0 < relative < _LEAST_SHOWN:
        return f"<{_LEAST_SHOWN:.3%}"
    if relative == math.inf:
        return "not finite"
    return f"{relative * 100:.3g}%" if relative < 10 else f"{relative:.3g}x"


def _folded(rows: Iterable[_Row]) -> Iterator[tuple[str, tuple[str, ...], list[Change]]]:
    """Join the rows that say the same of several layers."""
    groups: dict[tuple[object, ...], list[_Row]] = {}
    for row in rows:
        groups.setdefault((*_NUMBER.split(row.place)[::2], row.what), []).append(row)
    for members in groups.values():
        pieces = zip(*(_NUMBER.split(row.place) for row in members), strict=True)
        place = "".join(_alternatives(list(dict.fromkeys(texts))) for texts in pieces)
        first = members[0]
        if len(members) == 1 and first.is_single:
            place = _full_name(first.change)
        elif not place:
            place = some((row.change.name for row in members), 1)
        yield place, first.what, [row.change for row in members]


def _full_name(change: Change) -> str:
    """Return a node's or a weight's name, with its module unless the name spells that."""
    spelt = all(part in change.name for part in change.scope.split("."))
    owner = change.node if change.node and not change.scope else None if spelt else change.scope
    return f"{owner}: {change.name}" if owner else change.name


def _alternatives(texts: list[str]) -> str:
    """Spell several numbers as a pattern of scopes does: `{0..5}` or `{1,4}`."""
    if len(texts) == 1:
        return texts[0]
    numbers = sorted({int(text[:18]) for text in texts})
    if len(numbers) > 2 and numbers[-1] - numbers[0] + 1 == len(numbers):
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return "*" if len(numbers) > _NAMED else f"{{{','.join(map(str, numbers))}}}"

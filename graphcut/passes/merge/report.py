"""What `merge` reports."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from graphcut.errors import some
from graphcut.shown import Report, Section, Table
from graphcut.units import count, show_size


@dataclass(frozen=True)
class Merged(Report):
    key: ClassVar[str] = "merged"

    parts: list[str]
    #: The parts that are known to have changed since the split.
    edited: list[str]
    #: The old names of the values, nodes and functions that collided.
    renamed: list[str]
    #: The copies that were dropped.
    shared_nodes: int
    shared_weights: int
    shared_bytes: int

    def finding(self) -> str:
        return f"Merged {count(len(self.parts), 'part')} into one model."

    def sections(self) -> Iterator[Section]:
        edited = f"; changed since the split: {some(self.edited)}" if self.edited else ""
        lines = [f"merged {count(len(self.parts), 'part')}{edited}"]
        if self.shared_weights or self.shared_nodes:
            weights = f"{count(self.shared_weights, 'weight')} ({show_size(self.shared_bytes)})"
            lines += [f"dropped the copies of {weights} and of {count(self.shared_nodes, 'node')}"]
        if renamed := self.renamed:
            lines += [f"renamed {count(len(renamed), 'name')} that collided: {some(renamed, 4)}"]
        yield Section("What was merged", lines)
        rows = [[name, "yes" * (name in self.edited)] for name in self.parts]
        yield Section("Parts", [Table(["part", "changed since the split"], rows)], detail=True)

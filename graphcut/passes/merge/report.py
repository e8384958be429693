"""What `merge` reports."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from graphcut.errors import some
from graphcut.shown import Report, Section, Table, signature
from graphcut.units import count, show_size


@dataclass(frozen=True)
class Connection:
    """An output of one model that feeds an input of another, under the names that they had."""

    source: str
    output: str
    target: str
    input: str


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
    #: The rest is set where separate models were joined; `parts` then names those.
    connections: list[Connection] = field(default_factory=list)
    #: The models that were brought to another opset.
    converted: list[str] = field(default_factory=list)
    #: The result's signature, with each type and shape as text.
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)

    def _what(self) -> str:
        return count(len(self.parts), "model" if self.outputs else "part")

    def finding(self) -> str:
        return f"Merged {self._what()} into one model."

    def sections(self) -> Iterator[Section]:
        first = f"merged {self._what()}"
        first += f"; changed since the split: {some(self.edited)}" * bool(self.edited)
        links = [f"{c.source}:{c.output} -> {c.target}:{c.input}" for c in self.connections]
        lines = [f"{first}: {some(links, 3)}" if links else first]
        if self.converted:
            lines += [f"brought {some(self.converted)} to the opset of the others"]
        weights = f"{count(self.shared_weights, 'weight')} ({show_size(self.shared_bytes)})"
        copies = [weights] * bool(self.shared_weights)
        copies += [count(self.shared_nodes, "node")] * bool(self.shared_nodes)
        if copies:
            lines += [f"dropped the copies of {' and of '.join(copies)}"]
        yield Section("What was merged", lines)
        if self.outputs:
            yield signature(self.inputs, self.outputs)
        if renamed := self.renamed:
            line = f"renamed {count(len(renamed), 'name')} that collided: {some(renamed, 4)}"
            yield Section("Inner names", [line], detail=bool(self.outputs))
        if self.connections:
            rows = [[c.source, c.output, c.target, c.input] for c in self.connections]
            table = Table(["from", "output", "to", "input"], rows)
            yield Section("Connections", [table], detail=True)
        if not self.outputs:
            rows = [[name, "yes" * (name in self.edited)] for name in self.parts]
            yield Section("Parts", [Table(["part", "changed since the split"], rows)], detail=True)

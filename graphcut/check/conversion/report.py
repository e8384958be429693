"""What a repair and `convert --precision` did. The fields of these classes are the JSON keys."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from graphcut.check.conversion.confidence import Confidence
from graphcut.check.results import Validation
from graphcut.shown import Report, Section, Table, sentence
from graphcut.units import count, show_size


@dataclass(frozen=True)
class Repair:
    #: None if no repair was found.
    output: Path | None
    #: The layers that were taken from the reference, and all their nodes that have a name.
    layers: list[str]
    nodes: list[str]
    #: The bytes of weights that they add, and those of the result.
    added_bytes: int | None
    weight_bytes: int | None
    runs: int
    #: How many of the check's samples the search did not use.
    unseen_samples: int
    validation: Validation
    #: What the unseen samples show of new inputs; None without feeds.
    confidence: Confidence | None = None
    interrupted: bool = False


@dataclass(frozen=True)
class WideLayer:
    node: str
    op: str
    #: The bytes that it takes more than in the narrow type.
    added_bytes: int


@dataclass(frozen=True)
class PrecisionReport(Report):
    key: ClassVar[str] = "precision"

    precision: str
    weight_bytes_before: int
    weight_bytes_after: int
    #: The layers in the narrow type. For `lossless`, the weights that are stored in 16 bits.
    converted_layers: int
    #: The layers that cost too much accuracy, the largest first, and the type that they have.
    wide_layers: list[WideLayer] = field(default_factory=list)
    wide_type: str | None = None
    #: The weights that were dropped, as others are equal to them.
    shared_weights: int = 0
    #: The models that the search built and ran.
    runs: int = 0
    #: None without feeds, without a check, and for `lossless`.
    confidence: Confidence | None = None

    def _summary(self) -> list[str]:
        before, after = self.weight_bytes_before, self.weight_bytes_after
        share = f" ({after / before:.2f} of the size)" if before else ""
        if self.precision == "lossless":
            layers = f"{count(self.converted_layers, 'weight')} stored in 16 bits, all exact"
            layers = layers if self.converted_layers else "no weight is exact in 16 bits"
        elif wide := len(self.wide_layers):
            layers = (
                f"{self.converted_layers:,} of {count(self.converted_layers + wide, 'layer')} in "
                f"{self.precision}; {wide:,} kept in {self.wide_type} for accuracy"
            )
        else:
            layers = f"{count(self.converted_layers, 'layer')} in {self.precision}"
        if self.shared_weights:
            layers += f"; {count(self.shared_weights, 'equal weight')} dropped"
        return [f"weights: {show_size(before)} to {show_size(after)}{share}", layers]

    def finding(self) -> str:
        return " ".join(map(sentence, self._summary()))

    def sections(self) -> Iterator[Section]:
        rows = [[la.node, la.op, show_size(la.added_bytes)] for la in self.wide_layers]
        tables = [Table(["layer", "op", ">costs"], rows)] if rows else []
        yield Section(f"Layers kept in {self.wide_type}", tables, detail=True)
        yield Section("Precision", self._summary())
        yield Section("On new inputs", self.confidence.lines() if self.confidence else [])

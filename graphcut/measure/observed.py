"""What the runtime can tell a pass. Passes ask through `Probe`, and never open a session."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts


@dataclass(frozen=True)
class Measurement:
    """One run in a session with default optimisations."""

    #: The most bytes in use after any node, above those of the loaded session.
    peak: int
    #: The bytes that all nodes wrote, and 4 KiB a node: a stand-in for time that always repeats.
    work: int


@dataclass(frozen=True)
class Observation:
    """What one session shows of a model."""

    #: The graph that onnxruntime runs, in its order and without weights.
    ran: Model
    measured: Measurement | None
    #: The shapes that the run gave each value of `ran`.
    facts: Mapping[str, ValueFacts]


class Probe(Protocol):
    """Answers about the model that a command was given, and about pieces of it."""

    @property
    def dims(self) -> dict[str, int]:
        """The sizes of dynamic dimensions that `sized` and `measure` assume."""

    def typed(self, names: Collection[str]) -> Mapping[str, ValueFacts]:
        """Return what is known of the values' types, without a run."""

    def describe(self, names: Collection[str]) -> dict[str, pb.ValueInfoProto]:
        """Return type, rank and readable dimensions, for values that become inputs or outputs."""

    def sized(self, names: Collection[str]) -> Mapping[str, ValueFacts]:
        """Return concrete shapes; the model runs if one of `names` cannot be had otherwise."""

    def observe(
        self, model: Model, level: str = "default", run: bool = False
    ) -> Observation | None:
        """Load a model, if it loads. With `run`, measure it, unless that is off or fails."""

    def extend(self, meanings: Mapping[str, str]) -> None:
        """Learn of new values, each a copy of one that the model has."""

    def seconds(self, model: Model) -> float | None:
        """Return the time of the quickest of a few runs in a default session."""

    def runtime_ops(self) -> list[str]:
        """Return the names of the ops that onnxruntime knows."""

    def times(self, names: Sequence[str]) -> list[float]:
        """Return the profiled seconds of the nodes that write `names`."""

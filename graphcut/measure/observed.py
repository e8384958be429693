"""What one session shows of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphcut.ir.model import Model
from graphcut.ir.values import ValueFacts


@dataclass(frozen=True)
class Measurement:
    """One run in a session with default optimisations."""

    #: The most bytes in use, above those of the loaded session.
    peak: int
    #: The bytes that all nodes wrote, and a charge for each node: a repeatable proxy for time.
    work: int


@dataclass(frozen=True)
class Observation:
    #: The graph that onnxruntime runs, in its order and without weights.
    ran: Model
    #: None if the model was only loaded.
    measured: Measurement | None = None
    #: The shapes that the run gave each value of `ran`, and what it returned.
    facts: Mapping[str, ValueFacts] = field(default_factory=dict)
    outputs: Mapping[str, Any] = field(default_factory=dict)
    #: The most bytes in use while each node of `ran` ran; empty if the profile does not tell.
    in_use: Sequence[int] = ()

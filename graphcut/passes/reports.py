"""What passes report. These classes are public, and their fields are the JSON keys."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Pruned:
    """What went, by name."""

    nodes: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    weight_bytes: int = 0
    functions: list[str] = field(default_factory=list)
    value_info: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class MemoryReport:
    """Peak bytes of activations. Unless it says otherwise, a figure is of the graph as written."""

    #: The part that this is about; None for a whole model.
    part: str | None
    dims: dict[str, int]
    estimated_before: int
    estimated_after: int
    #: The lowest estimate of any order found, whether or not it was written.
    best_found: int
    lower_bound: int
    #: Whether no order has a lower estimate than the one written.
    optimal: bool
    #: Estimates for the graph as onnxruntime fuses it; None with `--no-pin`.
    fused_before: int | None
    fused_after: int | None
    #: In a session with default optimisations; None where nothing ran.
    measured_before: int | None
    measured_after: int | None
    #: False if the original order was kept.
    reordered: bool
    pins: int
    #: How many tensors have a size that could only be guessed.
    unknown_sizes: int


@dataclass(frozen=True)
class Placement:
    """Where a split by support put a node, and why."""

    node: str
    op: str
    part: str
    device: str
    reason: str


@dataclass(frozen=True)
class TradeOff:
    """One plan: its estimated peak, and the estimated share of run time that it adds."""

    peak_bytes: int
    added_time: float


@dataclass(frozen=True)
class RecomputeReport:
    dims: dict[str, int]
    budget: int | None
    within_budget: bool | None
    #: The blocks of the forward sweep.
    blocks: int
    #: The nodes added; 0 if there was nothing to gain.
    copies: int
    costs: str
    #: Estimates: the share of run time added, and the peaks, with no fusion allowed for.
    added_time: float
    estimated_before: int
    estimated_after: int
    #: In a session with default optimisations; None where nothing ran.
    measured_before: int | None
    measured_after: int | None
    seconds_before: float | None
    seconds_after: float | None
    curve: list[TradeOff]

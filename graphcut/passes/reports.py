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
    #: What a process with default options grows by in three runs; None where that is not known.
    growth_before: int | None = None
    growth_after: int | None = None
    #: Whether shapes were hidden from onnxruntime, to turn off its buffer pools.
    hidden_shapes: bool = False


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
    #: What a process with default options grows by in three runs; None where that is not known.
    growth_before: int | None = None
    growth_after: int | None = None
    #: Whether shapes were hidden from onnxruntime, to turn off its buffer pools.
    hidden_shapes: bool = False


@dataclass(frozen=True)
class Branch:
    """The branch that an If takes."""

    node: str
    #: `then` or `else`.
    branch: str
    #: Those of the branch, and of the bodies within it.
    nodes: int


@dataclass(frozen=True)
class Specialized:
    #: The new type and shape of each, as text.
    inputs: dict[str, str]
    outputs: dict[str, str]
    #: The dimensions that were fixed, and those of the inputs that were not.
    dims: dict[str, int]
    dynamic_dims: list[str]
    removed_inputs: list[str]
    #: Inputs that were read before and are not now. They must still be fed.
    unread_inputs: list[str]
    branches: list[Branch]
    #: The functions whose calls were inlined.
    functions: list[str]
    ifs_left: int
    #: Shape and Size nodes.
    shape_nodes_left: int
    static_tensors: int
    dynamic_tensors: list[str]
    #: The nodes that compute only a slice, and the tensors that are sliced after being computed.
    sliced_nodes: int
    sliced_tensors: list[str]


@dataclass(frozen=True)
class Merged:
    parts: list[str]
    #: The parts that are known to have changed since the split.
    edited: list[str]
    #: The old names of the values, nodes and functions that collided.
    renamed: list[str]
    #: The copies that were dropped.
    shared_nodes: int
    shared_weights: int
    shared_bytes: int

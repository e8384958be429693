"""What `fit` reports. These classes are public, and their fields are the JSON keys."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphcut.passes.reports import TradeOff


@dataclass(frozen=True)
class SlicedRegion:
    """Nodes that are computed in slices."""

    #: The innermost module that holds them, and the node whose body they are in, if any.
    scope: str
    inside: str | None
    first_node: str
    last_node: str
    nodes: int
    #: The region's largest tensor, its size when whole, and the axis along which it is sliced.
    tensor: str
    tensor_bytes: int
    axis: int
    #: At the sizes planned for. A Loop makes more trips on a longer input.
    slices: int
    #: More than 1 if earlier passes gather statistics.
    passes: int
    unrolled: bool


@dataclass(frozen=True)
class FitReport:
    """Sizes are in bytes. A peak is that of the activations: it leaves out inputs and weights."""

    dims: dict[str, int]
    budget: int | None
    #: None with no budget, and where nothing was measured.
    within_budget: bool | None
    max_slowdown: float | None
    #: Which of `order`, `chunk` and `recompute` the result has; none if it is the original.
    used: list[str]
    regions: list[SlicedRegion]
    #: The nodes that are computed again.
    copies: int
    hidden_shapes: bool
    #: Estimates: the peaks, and the share of run time added.
    estimated_before: int
    estimated_after: int
    added_time: float
    #: The peaks in a session with default optimisations; None where nothing ran.
    measured_before: int | None
    measured_after: int | None
    #: The result's run time over the original's. On the CPU, that is CPU time on one thread.
    slowdown: float | None
    #: A process with default options: what three runs make it grow by, and the quickest of them.
    growth_before: int | None
    growth_after: int | None
    seconds_before: float | None
    seconds_after: float | None
    weight_bytes_before: int
    weight_bytes_after: int
    #: The largest tensor that is still whole at the peak, by the estimate.
    largest_tensor: str | None
    largest_tensor_bytes: int | None
    #: The plans that were found, by their estimates, the quickest first.
    curve: list[TradeOff]
    #: Whether a lower plan was measured and found too slow, which says more than the curve.
    _vetoed: bool = field(default=False, repr=False, compare=False)

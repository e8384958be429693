"""What `fit` reports. These classes are public, and their fields are the JSON keys."""

from __future__ import annotations

from dataclasses import dataclass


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

"""Line buffering: cutting tensors into bands so that no element is computed twice.

Cuts lie at whole units (see `windows.py`). Each tensor's own cut lies `lead` elements further on,
far enough for all that its readers need. So a band needs no later one, and takes its halo from
the rows that are carried over from earlier ones.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from graphcut.plan.chunk.windows import Step, Tensor, surpluses


class Reach(NamedTuple):
    """What a step reads for the band between two cuts, in elements after each of them."""

    start: int
    stop: int
    #: Whether it also writes elements outside the band, which must be cropped.
    cropped: bool


class Layout(NamedTuple):
    """The units of the first band and of the last, and the most of each band between them."""

    first: int
    last: int
    core: int

    def count(self, units: int) -> int:
        """Return the number of bands."""
        rest = units - self.first - self.last
        return 1 if rest < 0 else 2 - (-rest // self.core)


@dataclass(frozen=True)
class Bands(Generic[Tensor]):
    unit: int
    leads: Mapping[Tensor, int]
    reaches: Sequence[Reach]
    #: The fewest units before the first cut and after the last that leave no band empty.
    head: int
    tail: int

    def layout(self, core: int) -> Layout:
        """Early layers have a longer first band, and late ones a longer last."""
        return Layout(max(self.head, core - self.tail + 1), max(self.tail, core), core)


def plan_bands(steps: Sequence[Step[Tensor]], pitch: Mapping[Tensor, int]) -> Bands[Tensor]:
    """`steps` are in topological order. A tensor that no step writes is cut from an input."""
    unit = math.lcm(*pitch.values())
    leads: dict[Tensor, int] = defaultdict(int)
    reaches, head = [], 1
    for step in reversed(steps):
        lead = max((leads[tensor] for tensor in step.outputs), default=0)
        lead += -lead % step.halo.up
        leads.update(dict.fromkeys(step.outputs, lead))
        reaches.append(reach := _reach(step, lead))
        for tensor in step.inputs:
            leads[tensor] = max(leads[tensor], reach.stop)
            needed = max(-reach.start, 1 - reach.stop)
            head = max(head, -(-needed * pitch[tensor] // unit))
    surplus = surpluses(steps, pitch)
    tail = max(1, *(-(-(leads[t] + 1 - surplus[t]) * pitch[t] // unit) for t in pitch))
    return Bands(unit, dict(leads), reaches[::-1], head, tail)


def _reach(step: Step[Tensor], lead: int) -> Reach:
    halo = step.halo
    cut = lead * halo.stride // halo.up
    if halo.exact and not step.phase:
        return Reach(cut, cut, False)
    if step.unpadded:
        return Reach(cut - halo.before, cut + max(halo.after, -halo.before), False)
    # The op keeps its own padding, so its window must start in step with its stride.
    before = max(-(-halo.before // halo.up), halo.reflects, 0)
    after = max(-(-halo.after // halo.up), -(halo.grow // halo.up), halo.reflects, 0)
    start, stop = cut - before, cut + after
    return Reach(start - start % halo.stride, stop + (step.phase - stop) % halo.stride, True)

"""The windows that a loop must read for its slices to be exact.

A loop's tensors may differ in resolution, so positions are counted in ticks: an element of a tensor
is `pitch` ticks long, and a unit is the least common multiple of the pitches. A trip keeps a core of
whole units. It runs the original ops on a window, which is the core and a halo on either side, so
what an op pads at a false border spoils only the halo.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from graphcut.plan.chunk.halo import Halo

Tensor = TypeVar("Tensor", bound=Hashable)

#: Cropping a window copies it, which pays only if this share of it goes.
_WORTH_A_CROP = 0.2


class Step(NamedTuple, Generic[Tensor]):
    """One op of a loop, with its sliced tensors."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    halo: Halo
    #: Whether the op can run without its padding.
    unpadded: bool = False
    #: The remainder, modulo the stride, that the length of its window must have.
    phase: int = 0


class Margins(NamedTuple):
    """The ticks that a window has before and after its core."""

    before: int
    after: int


@dataclass(frozen=True)
class Windows:
    unit: int
    #: The units that unpadded ops consume at the end of the inputs. No trip starts there.
    spare: int
    #: Each step's level: 0 for the last ones, and higher before each upsampling.
    levels: Sequence[int]
    #: The least margins of each level. They grow with the level.
    least: Sequence[Margins]
    #: Whether no op needs a halo.
    exact: bool

    def margins(self, core: int) -> list[Margins]:
        """Return each level's margins for a core of so many units, without crops that gain little."""
        chosen = [self.least[-1]]
        for least in reversed(self.least[:-1]):
            window = (core + self.spare) * self.unit + sum(chosen[-1])
            worth = sum(chosen[-1]) - sum(least) > window * _WORTH_A_CROP
            chosen.append(least if worth else chosen[-1])
        return chosen[::-1]


def surpluses(steps: Sequence[Step[Tensor]], tensors: Iterable[Tensor]) -> dict[Tensor, int]:
    """Return by how many elements each tensor is at least longer than the inputs' whole units."""
    surplus = dict.fromkeys(tensors, 0)
    for step in steps:
        given = min((surplus[tensor] for tensor in step.inputs), default=0)
        surplus.update(dict.fromkeys(step.outputs, step.halo.surplus(given)))
    return surplus


def plan_windows(steps: Sequence[Step[Tensor]], pitch: Mapping[Tensor, int]) -> Windows:
    """`steps` are in topological order. A tensor that no step writes is cut from an input."""
    unit = math.lcm(*pitch.values())
    if all(step.halo.exact for step in steps):
        return Windows(unit, 0, [0] * len(steps), [Margins(0, 0)], True)

    surplus = surpluses(steps, pitch)
    spare = max(0, *(-(surplus[tensor] * pitch[tensor] // unit) for tensor in pitch))

    # Propagate the halos backwards: the elements around the core that must be right.
    front, back = dict.fromkeys(pitch, 0), dict.fromkeys(pitch, 0)
    least_level: dict[Tensor, int] = defaultdict(int)
    levels = []
    for step in reversed(steps):
        upsamples = step.halo.up > 1
        level = max((least_level[tensor] for tensor in step.outputs), default=0) + upsamples
        levels.append(level)
        wanted = (max((side[t] for t in step.outputs), default=0) for side in (front, back))
        before, after = step.halo.margins(*wanted)
        for tensor in step.inputs:
            front[tensor], back[tensor] = max(front[tensor], before), max(back[tensor], after)
            least_level[tensor] = max(least_level[tensor], level + upsamples)
    levels.reverse()

    touched: list[set[Tensor]] = [set() for _ in range(max(levels) + 1)]
    for step, level in zip(steps, levels, strict=True):
        touched[level].update(step.inputs, step.outputs)
    least, alignment, before, after = [], 1, 0, 0
    for tensors in touched:
        alignment = math.lcm(alignment, *(pitch[t] for t in tensors))
        for t in tensors:
            before = max(before, front[t] * pitch[t])
            after = max(after, (back[t] - surplus[t]) * pitch[t] - spare * unit)
        before, after = before + -before % alignment, after + -after % alignment
        least.append(Margins(before, after))
    return Windows(unit, spare, levels, least, False)

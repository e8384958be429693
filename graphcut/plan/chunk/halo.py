"""How an op maps positions along one axis, if it treats all positions alike (shift equivariance)."""

from __future__ import annotations

from typing import NamedTuple


class Halo(NamedTuple):
    """Removing `stride` elements from either end of the input removes `up` from the output.

    The output's range [a, b) follows from the input's range that starts at
    floor((a * stride - before) / up) and ends at ceil((b * stride + after) / up).
    """

    stride: int = 1
    up: int = 1
    before: int = 0
    after: int = 0
    #: The output has at least (length * up + grow) // stride elements.
    grow: int = 0
    #: At a real border the op reads this many elements inwards, as reflecting padding does.
    reflects: int = 0

    @property
    def exact(self) -> bool:
        """Whether slices of the input give slices of the output, with no overlap."""
        return not (self.before or self.after or self.grow or self.reflects)

    def margins(self, front: int, back: int) -> tuple[int, int]:
        """Return the input's margins around a slice, given those wanted of the output."""
        needs = (
            -(-(front * self.stride + self.before) // self.up),
            -(-(back * self.stride + self.after) // self.up),
        )
        if self.reflects:
            return max(needs[0], self.reflects), max(needs[1], self.reflects)
        return needs

    def surplus(self, given: int) -> int:
        """Return the least by which the output outgrows whole units, if the input does by `given`."""
        return (given * self.up + self.grow) // self.stride


POINTWISE = Halo()

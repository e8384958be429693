"""Slices along one axis, and which slice of an op's input a slice of its output needs."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from graphcut.plan.chunk.halo import Halo


class Cut(NamedTuple):
    """`start:stop:step` along `axis`, as in Python. The step is positive."""

    axis: int
    start: int = 0
    stop: int | None = None
    step: int = 1

    def at(self, length: int | None) -> Cut:
        """Return the same slice counted from the front, if the axis's length is known."""
        if length is None:
            return self
        kept = range(length)[self.start : self.stop : self.step]
        stop = kept[-1] + 1 if kept else kept.start
        return Cut(self.axis, kept.start, stop, self.step if kept[1:] else 1)

    @property
    def is_prefix(self) -> bool:
        return self.step == 1 and self.start == 0 and self.stop is not None and self.stop > 0

    @property
    def is_suffix(self) -> bool:
        return self.step == 1 and self.start < 0 and self.stop is None


def hull(cuts: Collection[Cut], length: int | None) -> Cut | None:
    """Return the least slice that holds all of `cuts`, if `within` can find them in it."""
    first, *others = cuts
    if any(cut.axis != first.axis for cut in others):
        return None
    if not others:
        return first
    start, stop = min(cut.start for cut in cuts), max(cut.stop or 0 for cut in cuts)
    if length is not None or all(cut.is_prefix for cut in cuts):
        return Cut(first.axis, start, stop)
    return Cut(first.axis, start) if all(cut.is_suffix for cut in cuts) else None


def within(cut: Cut, outer: Cut) -> Cut:
    """Return `cut` as a slice of `outer`, which holds it."""
    if cut.is_suffix:
        return cut
    assert cut.stop is not None
    return cut._replace(start=cut.start - outer.start, stop=cut.stop - outer.start)


def window(
    cut: Cut, halo: Halo, axis: int, lengths: tuple[int, int] | None
) -> tuple[Cut, Cut | None] | None:
    """Return the slice of an op's input that `cut` of its output needs, and the crop after the op.

    The op pads the window as it would the whole input, so the crop drops what that spoils.
    `lengths` are those of the input and of the output, if both are known.
    """
    stride, up = halo.stride, halo.up
    if lengths is None:
        if stride != 1 or up != 1 or not (cut.is_prefix or cut.is_suffix):
            return None
        more = max(halo.before - halo.grow if cut.is_suffix else halo.after, -halo.grow, 0)
        more += halo.reflects
        return Cut(axis, cut.start - more * cut.is_suffix, cut.stop and cut.stop + more), cut
    given, made = lengths
    assert cut.stop is not None
    # Whole strides come off either end of the input, and each takes `up` elements off the output.
    first = min((cut.start * stride - halo.before) // up, given - 1) - halo.reflects
    last = max(-(-(cut.stop * stride + halo.after) // up), 1) + halo.reflects
    front = max(min(first // stride, cut.start // up), 0)
    back = max(min((given - last) // stride, (made - cut.stop) // up), 0)
    source = Cut(axis, front * stride, given - back * stride)
    if not front + back:
        return None
    result = Cut(cut.axis, front * up, made - back * up)
    return source, None if result == cut else within(cut, result)

"""Each function writes one op as several that have tiling rules, and compute the same."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphcut.ir import walk
from graphcut.ir.builder import Builder
from graphcut.ir.ops.shapes.rule import elements
from graphcut.ir.ops.tiling import Site
from graphcut.ir.proto import pb

_T = pb.TensorProto
#: How many neighbours along one axis an interpolation reads.
TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


def quantise_by_range(new: Builder, site: Site) -> None:
    """A DynamicQuantizeLinear as two reductions and a QuantizeLinear.

    The op itself turns the two ends of the range into a scale and a zero point, so these are the
    original's to the last bit. Its range always includes 0, which also serves an empty input.
    """
    (data,), (quantised, *parameters) = site.node.input, site.node.output
    zero = new.constant([0], _T.FLOAT)
    ends = [new.add(end, new.add(f"Reduce{end}", data, keepdims=0), zero) for end in ("Min", "Max")]
    named = [name or None for name in parameters]
    ranged = new.node("DynamicQuantizeLinear", [new.add("Concat", *ends, axis=0)], [None, *named])
    new.add("QuantizeLinear", data, *ranged.output[1:], output=quantised)


def with_all_steps(new: Builder, site: Site) -> None:
    """A recurrent op with a name for its first output, whose axis the slices follow."""
    new.copy(site.node).output[0] = new.fresh(f"{new.prefix}steps")


def is_sized(site: Site) -> bool:
    """Say whether a Resize is given the sizes of its output, and not scales."""
    return site.has(3) and elements(site.given[3]) != ()


def resize_by_tables(new: Builder, site: Site, axis: int) -> None:
    """A Resize as weighted Gathers along `axis`, then a Resize of the other axes.

    Where positions do not map alike, as with `align_corners`, no window of the input gives a slice
    of the output. But any slice can be gathered from the whole input.
    """
    node, tables = site.node, _Tables(new, site, axis)
    rows = ""
    for tap in range(tables.taps):
        term = new.add("Gather", node.input[0], tables.indices(tap), axis=axis)
        if tables.taps > 1:
            term = new.add("Mul", term, tables.weights(tap))
        rows = new.add("Add", rows, term) if rows else term
    rest = list(node.input)
    rest[0] = rows
    if not tables.sized:
        here = np.arange(len(tables.axes)) == tables.axes.index(axis)
        others = new.add("Mul", node.input[2], new.constant(~here, _T.FLOAT))
        rest[2] = new.add("Add", others, new.constant(here, _T.FLOAT))
    new.node("Resize", rest, list(node.output)).attribute.extend(node.attribute)


class _Tables:
    """For each position along one axis of a Resize's output, what it reads and with what weights.

    Resize computes them itself, from vectors that mark the input's positions, so they are the
    runtime's own in every mode and at every size. The positions that one output reads are
    consecutive, so each has another remainder modulo their number: that remainder is its tap.
    """

    def __init__(self, new: Builder, site: Site, axis: int) -> None:
        self._new, self._site, self._axis = new, site, axis
        node = site.node
        self.taps, self.sized = TAPS[walk.attribute(node, "mode", "nearest")], is_sized(site)
        self.axes = [n % site.rank for n in walk.attribute(node, "axes") or range(site.rank)]
        place = new.vector([self.axes.index(axis)])
        self._target = new.add("Gather", node.input[3 if self.sized else 2], place)
        self._length = new.add("Gather", new.add("Shape", node.input[0]), new.constant(axis))
        self._positions = new.add("Range", new.constant(0), self._length, new.constant(1))

    def indices(self, tap: int) -> str:
        new, positions = self._new, self._positions
        if self.taps == 1:
            return self._resized(new.add("Cast", positions, to=_T.INT32), self._target)
        # The window starts this far before the position that a coordinate is rounded down to.
        lead = self.taps // 2 - 1
        ahead = new.add("Sub", new.constant(tap + lead), positions)
        offset = new.add("Sub", new.add("Mod", ahead, new.constant(self.taps)), new.constant(lead))
        index = new.add("Add", positions, offset)
        # A tap beyond the border has no weight.
        index = new.add("Where", new.add("Less", index, self._length), index, positions)
        if lead:
            index = new.add("Where", new.add("Less", index, new.constant(0)), positions, index)
        table = new.add("Cast", index, to=_T.INT32)
        return self._resized(table, self._target, mode="nearest", nearest_mode="floor")

    def weights(self, tap: int) -> str:
        new, site = self._new, self._site
        remainders = new.add("Mod", self._positions, new.constant(self.taps))
        marks = new.add("Cast", new.add("Equal", remainders, new.constant(tap)), to=_T.FLOAT)
        # onnxruntime interpolates no vector, so this is a matrix of one column.
        one = new.constant([1], _T.INT64 if self.sized else _T.FLOAT)
        target = new.add("Concat", self._target, one, axis=0)
        weights = self._resized(new.with_axes("Unsqueeze", marks, [1]), target)
        if site.given[0].element != _T.FLOAT:
            weights = new.add("Cast", weights, to=site.given[0].element)
        after = site.rank - 1 - self._axis
        if after == 0:
            return new.with_axes("Squeeze", weights, [1])
        return new.with_axes("Unsqueeze", weights, range(2, after + 1)) if after > 1 else weights

    def _resized(self, table: str, target: str, **changed: str) -> str:
        new = self._new
        attributes: dict[str, Any] = {a.name: a for a in self._site.node.attribute}
        attributes.pop("axes", None)
        if changed:  # only cubic interpolation may have it
            attributes.pop("exclude_outside", None)
        unused = new.constant([], _T.FLOAT) if new.opset < 13 else ""
        operands = (unused, unused, target) if self.sized else (unused, target)
        return new.add("Resize", table, *operands, **(attributes | changed))

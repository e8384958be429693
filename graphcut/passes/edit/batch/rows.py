"""Where a value's rows lie, and the nodes that move them elsewhere."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphcut.ir.builder import Builder
from graphcut.ir.dims import Dim, quotient

Dims = tuple[Dim, ...]
#: One size: a number, or the name of a vector of one element.
Size = int | str

MIXES_ROWS = "combines different rows of the batch"


class BatchError(Exception):
    """Why a node cannot be made to take any batch, as the end of a sentence about it."""


class Rows(NamedTuple):
    """The axis is `outer` x rows x an inner factor, as `batch * heads` is with an outer of 1."""

    axis: int
    outer: Dim = 1


#: The rows are a further, first axis. With a batch of 1, that is possible for any value.
STACKED = Rows(-1)


def vector(new: Builder, sizes: Sequence[Size], output: str = "") -> str:
    if all(isinstance(size, int) for size in sizes):
        return new.constant(sizes, output=output)
    groups = [list(group) for _, group in itertools.groupby(sizes, type)]
    pieces = [
        str(piece)
        for group in groups
        for piece in ([new.constant(group)] if isinstance(group[0], int) else group)
    ]
    if len(pieces) == 1 and not output:
        return pieces[0]
    return new.add("Concat", *pieces, output=output, axis=0)


@dataclass
class Mover:
    """Adds nodes to one builder. `dims` are always a value's shape in the original."""

    new: Builder
    #: The old batch size, and the name of a vector that holds the new one.
    size: int
    count: str

    def inner(self, dims: Dims, rows: Rows) -> Dim:
        return quotient([dims[rows.axis]], [rows.outer, self.size])

    def old_size(self, value: str, dims: Dims, rows: Rows | None, axis: int) -> Size:
        """Return the size that an axis had in the original."""
        if isinstance(dim := dims[axis], int):
            return dim
        size = self.new.dim(value, axis + (rows == STACKED))
        if rows is None or rows.axis != axis:
            return size
        return self._times(self.new.add("Div", size, self.count), self.size)

    def new_size(self, old: Size) -> str:
        """Return the size of an axis with rows, given its size in the original."""
        if isinstance(old, int):
            return self._times(self.count, old // self.size)
        each = old if self.size == 1 else self.new.add("Div", old, self.new.constant([self.size]))
        return self.new.add("Mul", each, self.count)

    def _times(self, size: str, factor: int) -> str:
        return size if factor == 1 else self.new.add("Mul", size, self.new.constant([factor]))

    def move(self, value: str, dims: Dims, rows: Rows | None, wanted: Rows) -> str:
        """Return a value with its rows where they are wanted. One without rows is repeated."""
        if rows == wanted:
            return value
        if rows is None:
            return self._repeated(value, dims, wanted)
        if self.size != 1:
            raise BatchError(MIXES_ROWS)
        stacked = value if rows == STACKED else self._stacked(value, dims, rows)
        return stacked if wanted == STACKED else self._folded(stacked, dims, wanted)

    def _repeated(self, value: str, dims: Dims, wanted: Rows) -> str:
        if self.size != 1:
            value, dims = self._first_row(value, dims, wanted)
        if wanted != STACKED and wanted.outer == 1:
            return self.tiled(value, len(dims), wanted.axis)
        stacked = self.tiled(self.new.with_axes("Unsqueeze", value, [0]), len(dims) + 1, 0)
        return stacked if wanted == STACKED else self._folded(stacked, dims, wanted)

    def tiled(self, value: str, rank: int, axis: int) -> str:
        repeats = [self.count if at == axis else 1 for at in range(rank)]
        return self.new.add("Tile", value, vector(self.new, repeats))

    def _first_row(self, value: str, dims: Dims, rows: Rows) -> tuple[str, Dims]:
        (axis, outer), inner = rows, self.inner(dims, rows)
        if rows == STACKED or not (isinstance(outer, int) and isinstance(inner, int)):
            raise BatchError("reads a value of the old batch size whose rows cannot be told apart")
        places = [block * self.size * inner + at for block in range(outer) for at in range(inner)]
        row = self.new.add("Gather", value, self.new.constant(places), axis=axis)
        return row, (*dims[:axis], len(places), *dims[axis + 1 :])

    def _stacked(self, value: str, dims: Dims, rows: Rows) -> str:
        new, axis = self.new, rows.axis
        if dims[axis] == 1:
            longer = new.with_axes("Unsqueeze", value, [axis + 1])
            return self.transposed(longer, len(dims) + 1, axis, 0)
        before, after = self._others(value, dims, rows, axis)
        outer, inner = self._factors(dims, rows)
        if outer == 1:
            split = self._reshaped(value, [*before, self.count, inner, *after])
            return self.transposed(split, len(dims) + 1, axis, 0)
        split = self._reshaped(value, [*before, outer, self.count, inner, *after])
        first = self.transposed(split, len(dims) + 2, axis + 1, 0)
        return self._reshaped(first, [self.count, *before, -1, *after])

    def _folded(self, stacked: str, dims: Dims, rows: Rows) -> str:
        axis = rows.axis
        if dims[axis] == 1:
            placed = self.transposed(stacked, len(dims) + 1, 0, axis)
            return self.new.with_axes("Squeeze", placed, [axis + 1])
        before, after = self._others(stacked, dims, STACKED, axis)
        if rows.outer == 1:
            placed = self.transposed(stacked, len(dims) + 1, 0, axis)
        else:
            sizes = [self.count, *before, *self._factors(dims, rows), *after]
            placed = self.transposed(self._reshaped(stacked, sizes), len(dims) + 2, 0, axis + 1)
        return self._reshaped(placed, [*before, -1, *after])

    def _others(
        self, value: str, dims: Dims, rows: Rows, axis: int
    ) -> tuple[list[Size], list[Size]]:
        """Return the sizes before an axis, and those after it."""
        before = [self.old_size(value, dims, rows, at) for at in range(axis)]
        return before, [self.old_size(value, dims, rows, at) for at in range(axis + 1, len(dims))]

    def _factors(self, dims: Dims, rows: Rows) -> tuple[int, int]:
        """Return the outer and the inner factor, with -1 for one that varies."""
        factors = rows.outer, quotient([dims[rows.axis]], [rows.outer])
        outer, inner = (factor if isinstance(factor, int) else -1 for factor in factors)
        if outer == inner == -1:
            raise BatchError("reads a batch that is folded between two dynamic sizes")
        return outer, inner

    def _reshaped(self, value: str, sizes: Sequence[Size]) -> str:
        return self.new.add("Reshape", value, vector(self.new, sizes))

    def transposed(self, value: str, rank: int, source: int, target: int) -> str:
        """Move one axis."""
        perm = [axis for axis in range(rank) if axis != source]
        perm.insert(target, source)
        return value if source == target else self.new.add("Transpose", value, perm=perm)

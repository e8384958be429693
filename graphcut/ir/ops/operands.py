"""What an op uses its operands for, as far as choosing inputs needs to know."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Lookup(NamedTuple):
    """The positions of an op's indices and of its table."""

    indices: int
    table: int
    #: The table's axis, or the name of an attribute that gives it and is 0 by default.
    axis: int | str = 0


@dataclass(frozen=True)
class Operands:
    #: The result holds the elements of the first operand, or has its shape.
    keeps_elements: bool = False
    keeps_shape: bool = False
    #: Where the result's values come from: the `first` operand, `any` but a condition, the first
    #: if it is positive, whole and uniform (`nearly`), `arithmetic`, or a `clamp` by the others.
    passes: Literal["first", "any", "nearly", "arithmetic", "clamp"] | None = None
    #: It compares its operands.
    compares: bool = False
    #: The result counts up along an axis, and so grows with its length.
    counts: bool = False
    lookups: tuple[Lookup, ...] = ()
    #: The operand that is a table with a row for each position in a sequence.
    position_table: int | None = None
    #: The attributes and operands that a length is measured against.
    lengths: tuple[str | int, ...] = ()
    #: Attributes that list the values which it tells apart, the keys which it looks up in a map,
    #: and the thresholds which it compares its first operand with.
    categories: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    thresholds: tuple[str, ...] = ()
    #: The values that it tests for, and those at which the ways of rounding differ.
    detects: tuple[float, ...] = ()
    ties: tuple[float, ...] = ()
    #: Operands whose value sets the size of a result or a number of steps, with no upper bound.
    sizing: tuple[int, ...] = ()
    #: Operands that take only certain values. `mask` is 0 or 1; `length` counts a row's elements;
    #: `last` and `total` are the last position and the length of a decoder's cache.
    uses: Mapping[int, str] = field(default_factory=dict, hash=False)


NO_OPERANDS = Operands()

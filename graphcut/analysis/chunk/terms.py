"""Sizes that a rewritten graph can compute at run time, from the shapes of tensors that it has."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from graphcut.ir import dims as d
from graphcut.ir.dims import Dim

#: A size is sought as a product of at most this many others.
_MOST_FACTORS = 3
#: Only this many distinct sizes are tried, nearest first.
_MOST_SOURCES = 8


class Source(NamedTuple):
    """The size of one axis of a value: of its window in the current trip, or of the whole."""

    value: int
    axis: int
    windowed: bool = False


class Term(NamedTuple):
    """The product of `sources` and `times`, divided by `over`, plus `plus`."""

    times: int
    sources: tuple[Source, ...] = ()
    over: int = 1
    plus: int = 0


def express(dim: Dim, known: Iterable[tuple[Dim, Source]]) -> Term | None:
    """Return a term that is proved equal to `dim`, from the earliest of the `known` sizes."""
    if isinstance(dim, int):
        return Term(dim)
    sources: dict[Dim, Source] = {}
    for size, source in known:
        if size == dim and dim is not None:
            return Term(1, (source,))
        if not isinstance(size, int):
            sources.setdefault(size, source)
    if dim is None or not (found := _combination(dim, tuple(sources)[:_MOST_SOURCES])):
        return None
    factors, times, over, plus = found
    return Term(times, tuple(sources[size] for size in factors), over, plus)


@functools.lru_cache(4096)
def _combination(dim: Dim, sizes: tuple[Dim, ...]) -> tuple[tuple[Dim, ...], int, int, int] | None:
    for count in range(1, _MOST_FACTORS + 1):
        for factors in itertools.combinations_with_replacement(sizes, count):
            if isinstance(times := d.quotient([dim], factors), int):
                return factors, times, 1, 0
            if isinstance(over := d.quotient(factors, [dim]), int):
                return factors, 1, over, 0
            if isinstance(plus := d.subtract(dim, d.multiply(*factors)), int):
                return factors, 1, 1, plus
    return None

"""The list of tiling rules, and what they share."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from graphcut.ir.ops.registry import Registry
from graphcut.ir.ops.shapes.rule import numbers, operand
from graphcut.ir.ops.tiling import Site, TileRule, Tiling

Tilings = Iterator[Tiling]

RULES = Registry[TileRule]()
rule = RULES.enter


def along(site: Site, axes: Iterable[int]) -> Tilings:
    """Slice the first input and all outputs along each of `axes`."""
    return (Tiling({0: axis}, site.all_outputs(axis)) for axis in axes)


def apart_from(site: Site, axes: Container[int]) -> Tilings:
    return along(site, (axis for axis in range(site.rank) if axis not in axes))


def aligned(site: Site, positions: Iterable[int], from_end: int) -> dict[int, int]:
    """Return the axis `from_end` (negative) of those inputs that do not broadcast along it."""
    shapes = ((at, site.dims(at)) for at in positions if site.has(at))
    return {
        at: len(dims) + from_end
        for at, dims in shapes
        if len(dims) >= -from_end and dims[from_end] != 1
    }


def integers(site: Site, position: int, name: str, default: Iterable[int] = ()) -> list[int]:
    """Return a list that is an input or an attribute. Unless it is constant, there is no tiling."""
    items = operand(site.node, site.given, position, name, default)
    if not numbers(items):
        raise ValueError("not constant")
    return list(items)


def is_scalar(site: Site, position: int) -> bool:
    return not site.has(position) or all(dim == 1 for dim in site.dims(position))

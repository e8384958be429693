"""Gathers, scatters and running sums."""

from __future__ import annotations

import numpy as np

from graphcut.ir.ops.lower.rule import rule
from graphcut.ir.ops.lower.site import FLOATS, Site, Size, T, Value, product, require

#: The longest axis whose running sum is a product with a triangular matrix, which is 4 MiB then.
_LONGEST_SUM = 1024


def _from_start(indices: Value, length: Size) -> Value:
    """Return indices that may count from the end, counted from the start."""
    size = indices.site.scalar(length)
    return indices + (indices < 0).cast(T.INT64) * size


def _along(axis: int, rank: int, count: Size, site: Site) -> Value:
    """Return the positions on one axis of a tensor, to broadcast with it."""
    return site.positions(count).unsqueeze(*range(1, rank - axis))


def _flat_places(x: Value, coordinates: list[Value]) -> Value:
    """Return row-major places in the leading axes of `x`."""
    places = coordinates[0]
    for axis, coordinate in enumerate(coordinates[1:], 1):
        places = places * x.site.scalar(x.size(axis)) + coordinate
    return places


@rule("GatherND")
def _gather_nd(site: Site) -> Value:
    x, indices, batch = site[0], site[1].cast(T.INT64), site.attribute("batch_dims", 0)
    depth = batch + indices.fixed(-1)
    require(depth > batch, "its indices are empty")
    coordinates = [_along(axis, indices.rank - 1, x.size(axis), site) for axis in range(batch)]
    for axis in range(batch, depth):
        column = indices.op("Gather", site.constant(axis - batch), axis=-1)
        coordinates.append(_from_start(column, x.size(axis)) if depth > 1 else column)
    rows = x.reshape(product(x.sizes()[:depth]), *x.sizes()[depth:])
    return rows.op("Gather", _flat_places(x, coordinates))


@rule("GatherElements")
def _gather_elements(site: Site) -> Value:
    x, indices = site[0], site[1].cast(T.INT64)
    coordinates = [_along(at, x.rank, indices.size(at), site) for at in range(x.rank)]
    axis = site.attribute("axis", 0)
    coordinates[axis] = _from_start(indices, x.size(axis))
    return x.reshape(-1).op("Gather", _flat_places(x, coordinates))


@rule("Gather")
def _gather_by_slice(site: Site) -> Value:
    x, axis, indices = site[0], site.attribute("axis", 0), site[1].numbers("indices")
    require(site[1].rank < 2 and indices, "its indices are no vector")
    first, last = indices[0], indices[-1]
    in_turn = indices == list(range(first, last + 1)) and (first < 0) == (last < 0)
    require(in_turn, "its indices are not consecutive")
    taken = x.slice(axis, first) if last == -1 else x.slice(axis, first, last + 1)
    return taken if site[1].rank else taken.op("Squeeze", [axis])


@rule("OneHot")
def _one_hot(site: Site) -> Value:
    indices, values = site[0].cast(T.INT64), site[2]
    depth = site[1].cast(T.INT64).reshape(1)
    axis = site.attribute("axis", -1) % (rank := indices.rank + 1)
    hot = _from_start(indices, depth).unsqueeze(axis).op("Equal", _along(axis, rank, depth, site))
    return values.op("Gather", hot.cast(T.INT64))


@rule("TensorScatter")
def _tensor_scatter(site: Site) -> Value:
    cache, update = site[0], site[1]
    axis = site.attribute("axis", -2) % cache.rank
    places = _along(axis, cache.rank, update.size(axis), site)
    if starts := site.optional(2):
        places += starts.unsqueeze(*range(1, cache.rank))
    if site.attribute("mode", "linear") == "circular":
        places = places.op("Mod", site.scalar(cache.size(axis)))
    return cache.op("ScatterElements", places.op("Expand", update.op("Shape")), update, axis=axis)


@rule("CumSum")
def _running_count(site: Site) -> Value:
    require(site[0].element not in FLOATS, "")
    x, axis = site[0], site[1].numbers("axis")[0]
    return x.swap(axis, -1).op("MatMul", _triangle(site, axis)).swap(axis, -1)


@rule("CumSum", caveat="a product with a triangular matrix, which gives NaN if a term is infinite")
def _running_sum(site: Site) -> Value:
    x, axis = site[0], site[1].numbers("axis")[0]
    return x.swap(axis, -1).op("MatMul", _triangle(site, axis)).swap(axis, -1)


def _triangle(site: Site, axis: int) -> Value:
    x, exclusive = site[0], site.attribute("exclusive", 0)
    reverse, length = site.attribute("reverse", 0), x.size(axis)
    if isinstance(length, int) and length <= _LONGEST_SUM:
        upper = np.triu(np.ones((length, length)), exclusive)
        return x.like(upper.T if reverse else upper)
    places = site.positions(length)
    rows, columns = (places, places.unsqueeze(1)) if reverse else (places.unsqueeze(1), places)
    return (rows < columns + (1 - int(exclusive))).cast(x.element)

"""Fourier transforms as products with their matrices, and sampling by gathers."""

from __future__ import annotations

import numpy as np

from graphcut.ir.arrays import Array
from graphcut.ir.ops.lower.rule import rule
from graphcut.ir.ops.lower.site import Site, T, Value, require

#: The longest transform. Its matrix takes 64 MiB.
_LONGEST = 4096


def _fourier_matrix(length: int, onesided: bool, sign: int = -1) -> Array:
    """Return the cosines and sines, by position, frequency and part."""
    require(0 < length <= _LONGEST, f"its length is {length:,}")
    turns = np.outer(np.arange(length), np.arange(length // 2 + 1 if onesided else length))
    angles = 2 * np.pi * (turns % length) / length
    matrix = np.stack([np.cos(angles), sign * np.sin(angles)], -1)
    return np.where(abs(matrix) < 1e-12, 0, matrix)


@rule("STFT")
def _short_time_transform(site: Site) -> Value:
    signal, window, length = site[0], site.optional(2), site.optional(3)
    require(signal.rank == 2 or signal.dims[2] == 1, "its signal is complex")
    frame = length.numbers("frame_length")[0] if length else site[2].fixed(0)
    matrix = _fourier_matrix(frame, site.attribute("onesided", 1))
    filters = signal.like(matrix.reshape(frame, 1, -1).transpose(2, 1, 0))
    filters = filters * window if window else filters
    frames = signal.op("Reshape", [0, 1, -1]).op("Conv", filters, strides=site[1].numbers("step"))
    return frames.transpose(0, 2, 1).op("Reshape", [0, 0, -1, 2])


@rule("DFT")
def _transform(site: Site) -> Value:
    x, inverse, onesided = site[0], site.attribute("inverse", 0), site.attribute("onesided", 0)
    require(not (inverse and onesided), "it is an inverse of one side")
    axis = given.numbers("axis")[0] if (given := site.optional(2)) else -2
    length = given.numbers("dft_length")[0] if (given := site.optional(1)) else x.fixed(axis)
    used = min(length, x.fixed(axis))
    matrix = _fourier_matrix(length, onesided, 1 if inverse else -1)[:used]
    matrix = matrix / length if inverse else matrix
    times_i = matrix[..., ::-1] * (-1, 1)
    parts = x.fixed(-1)
    weights = np.stack([matrix, times_i][:parts], 1).reshape(used * parts, -1)
    kept = [0] * (x.rank - 2)
    rows = x.slice(axis, 0, used).swap(axis, -2).op("Reshape", [*kept, used * parts])
    return rows.op("MatMul", x.like(weights)).op("Reshape", [*kept, -1, 2]).swap(axis, -2)


@rule("GridSample")
def _grid_sample(site: Site) -> Value:
    image, mode = site[0], site.attribute("mode", "linear")
    padding = site.attribute("padding_mode", "zeros")
    require(image.rank == 4, "its input is no image")
    require(mode != "cubic" and padding != "reflection", f"it is {mode} with {padding} padding")
    grid = site[1].wide().op("Reshape", [0, 1, -1, 2])
    columns, rows = (
        _taps(site, grid.op("Gather", site.constant(n), axis=3), 3 - n) for n in (0, 1)
    )
    pixels, width = image.op("Reshape", [0, 0, -1]), site.scalar(image.size(3))
    terms = []
    for row, row_weight in rows:
        for column, column_weight in columns:
            places = (row * width + column).op("Expand", [1, image.size(1), 1])
            weight = (row_weight * column_weight).cast(image.element)
            terms.append(pixels.op("GatherElements", places, axis=2) * weight)
    return sum(terms[1:], terms[0]).op("Reshape", [0, 0, site[1].size(1), site[1].size(2)])


def _taps(site: Site, grid: Value, axis: int) -> list[tuple[Value, Value]]:
    """Return the pixels that each point reads along one axis, and their weights."""
    size = site.scalar(site[0].size(axis)).cast(grid.element)
    last = size - 1
    aligned = site.attribute("align_corners", 0)
    place = (grid + 1) / 2 * last if aligned else ((grid + 1) * size - 1) / 2
    if site.attribute("padding_mode") == "border":
        place = place.op("Clip", 0, last)
    if site.attribute("mode") == "nearest":
        taps = [(place.op("Round"), grid.like(1))]
    else:
        low = place.op("Floor")
        taps = [(low, low + 1 - place), (low + 1, place - low)]
    inside = [(pixel.op("Clip", 0, last), pixel, weight) for pixel, weight in taps]
    return [
        (clipped.cast(T.INT64), weight * clipped.op("Equal", pixel).cast(grid.element))
        for clipped, pixel, weight in inside
    ]

"""Resize, one axis after another: as copies, or as a weighted sum of gathers."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from graphcut.ir.arrays import Array
from graphcut.ir.ops.lower.rule import rule
from graphcut.ir.ops.lower.site import FLOATS, Site, Value, require

#: The most pixels that one result may be a sum of, along one axis.
_MOST_TAPS = 64
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
}


def _scales(site: Site) -> dict[int, float]:
    """Return the scale of each axis that changes."""
    site.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value", "antialias")
    x, _, sizes = site[0], site.optional(1), site.optional(3)
    axes = [axis % x.rank for axis in site.attribute("axes") or range(x.rank)]
    policy = site.attribute("keep_aspect_ratio_policy", "stretch")
    if sizes:
        site.optional(2)
        scales = []
        for axis, size in zip(axes, sizes.facts.content or sizes.numbers("sizes"), strict=True):
            require(size == x.dims[axis] or isinstance(size, int), "its sizes are not fixed")
            scales.append(1 if size == x.dims[axis] else size / x.fixed(axis))
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
    else:
        scales = site[2].numbers("scales")
    return {axis: scale for axis, scale in zip(axes, scales, strict=True) if scale != 1}


def _modes(site: Site) -> tuple[str, str, str]:
    return (
        site.attribute("mode", "nearest"),
        site.attribute("coordinate_transformation_mode", "half_pixel"),
        site.attribute("nearest_mode", "round_prefer_floor"),
    )


@rule("Resize")
def _enlarge_by_copies(site: Site) -> Value:
    """By a whole factor, these modes repeat every pixel equally often, at any size."""
    x, scales, (mode, coordinates, rounding) = site[0], _scales(site), _modes(site)
    centred = coordinates.removeprefix("pytorch_") == "half_pixel" and rounding.startswith("round")
    require(
        mode == "nearest" and (centred or (coordinates, rounding) == ("asymmetric", "floor")), ""
    )
    require(all(scale % 1 == 0 and 0 < scale <= _MOST_TAPS for scale in scales.values()), "")
    for axis, scale in scales.items():
        shape = x.sizes()
        shape[axis] *= int(scale)
        x = site.op("Concat", *[x.unsqueeze(axis + 1)] * int(scale), axis=axis + 1).reshape(*shape)
    return x


@rule("Resize")
def _interpolate(site: Site) -> Value:
    x, (mode, coordinates, rounding) = site[0], _modes(site)
    require(coordinates != "tf_crop_and_resize", "it crops")
    require(mode == "nearest" or x.element in FLOATS, "it interpolates integers")
    for axis, scale in _scales(site).items():
        length = x.fixed(axis)
        count = int(
            length * scale + 0.5 if site.optional(3) else np.float32(length) * np.float32(scale)
        )
        places = _source_places(coordinates, length, count, scale)
        if mode == "nearest":
            nearest = _ROUNDINGS[rounding](places).clip(0, length - 1)
            x = x.op("Gather", nearest.astype(np.int64), axis=axis)
            continue
        shape = [count] + [1] * (x.rank - axis - 1)
        terms = [
            x.op("Gather", pixels, axis=axis) * x.like(weights.reshape(shape))
            for pixels, weights in zip(*_taps(site, places, length, scale), strict=True)
            if weights.any()
        ]
        x = sum(terms[1:], terms[0])
    return x


def _source_places(coordinates: str, length: int, count: int, scale: float) -> Array:
    """Return where each new pixel lies among the old. In float32, as kernels round."""
    new, factor = np.arange(count, dtype=np.float32), np.float32(scale)
    if coordinates == "asymmetric":
        return new / factor
    if coordinates == "align_corners":
        return new * (length - 1) / max(count - 1, 1)
    if coordinates == "pytorch_half_pixel" and count == 1:
        return new
    symmetric = coordinates == "half_pixel_symmetric"
    offset = length / 2 * (1 - count / (scale * length)) if symmetric else 0
    return (new + 0.5) / factor - 0.5 + offset


def _taps(site: Site, places: Array, length: int, scale: float) -> tuple[Array, Array]:
    """Return the old pixels and their weights, by tap and new pixel."""
    cubic, antialias = site.attribute("mode") == "cubic", site.attribute("antialias", 0)
    squeeze = min(scale, 1) if antialias else 1
    radius = math.ceil((1 + cubic) / squeeze)
    require(2 * radius <= _MOST_TAPS, f"each result is a sum of {2 * radius} pixels")
    pixels = np.floor(places).astype(np.int64) + np.arange(1 - radius, radius + 1)[:, None]
    gap = abs(pixels - places) * squeeze
    weights = (1 - gap).clip(0)
    if cubic:  # Keys' kernel
        a = site.attribute("cubic_coeff_a", -0.75)
        near, far = ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4)
        weights = np.select([gap <= 1, gap < 2], [near, far])
    if site.attribute("exclude_outside", 0):
        weights *= (pixels >= 0) & (pixels < length)
    return pixels.clip(0, length - 1), weights / weights.sum(0)

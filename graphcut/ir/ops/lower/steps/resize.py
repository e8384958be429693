"""Resize, and Upsample before it."""

from __future__ import annotations

import numpy as np

from graphcut.ir import dims as d
from graphcut.ir import walk
from graphcut.ir.ops.lower.rule import DOWN, UP, Outputs, step
from graphcut.ir.ops.lower.site import Site, Value, require

_NO_FLOATS = np.zeros(0, np.float32)


@step(UP, "Upsample", 9)
def _scales_up(site: Site) -> Outputs:
    return site.same(site[0], np.array(site.attribute("scales"), np.float32), scales=None)


@step(UP, "Upsample", 10)
def _upsample_up(site: Site) -> Outputs:
    """It only enlarges, so the next step need not know its scales."""
    mode = site.attribute("mode", "nearest").removeprefix("bi")
    return site.same(op_type="Resize", mode=mode, nearest_mode="floor")


@step(UP, "Resize", 11)
def _resize_modes_up(site: Site) -> Outputs:
    """Opset 10's nearest pixel is the one before when enlarging, and the one after otherwise."""
    rounding = site.attribute("nearest_mode")
    if not rounding and site.attribute("mode", "nearest") == "nearest":
        scales = site[1].numbers("scales")
        require(min(scales) >= 1 or max(scales) <= 1, "it both enlarges and shrinks")
        rounding = "floor" if min(scales) >= 1 else "ceil"
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    return site.same(site[0], _NO_FLOATS, site[1], **modes)


@step(UP, "Resize", 13)
def _resize_inputs_up(site: Site) -> Outputs:
    inputs = [None if x and x.facts.shape == (0,) else x for x in site.inputs]
    if site.attribute("coordinate_transformation_mode") != "tf_half_pixel_for_nn":
        return site.same(*inputs)
    rounding = site.attribute("mode", "nearest"), site.attribute("nearest_mode")
    require(rounding == ("nearest", "floor"), "its coordinates are tf_half_pixel_for_nn")
    return site.same(
        *inputs, coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil"
    )


@step(DOWN, "Resize", 13)
def _resize_inputs_down(site: Site) -> Outputs:
    roi, scales = (site.optional(at) or _NO_FLOATS for at in (1, 2))
    return site.same(site[0], roi, scales, site.optional(3))


@step(DOWN, "Resize", 18)
def _resize_axes_down(site: Site) -> Outputs:
    data, axes = site[0], site.attribute("axes")
    given = (site.optional(at) for at in (1, 2, 3))
    roi, scales, sizes = (x if x and x.facts.shape != (0,) else None for x in given)
    policy = site.attribute("keep_aspect_ratio_policy", "stretch")
    require(policy == "stretch" or not sizes, f"its keep_aspect_ratio_policy is {policy}")
    if site.attribute("antialias", 0):  # the filter only widens where the image shrinks
        pairs = zip(site.result.dims or [None], data.dims, strict=False)
        grows = all(d.at_least(d.subtract(new, old), 0) for new, old in pairs)
        require(grows and site.attribute("mode") == "linear", "it has antialias=1")
    if axes:
        listed, rank = [axis % data.rank for axis in axes], data.rank

        def spread(values: Value, others: Value) -> Value:
            places = [rank + listed.index(n) if n in listed else n for n in range(rank)]
            return others.op("Concat", values, axis=0).op("Gather", places)

        if roi:
            starts = spread(roi.slice(0, 0, len(axes)), roi.like([0] * rank))
            ends = spread(roi.slice(0, len(axes)), roi.like([1] * rank))
            roi = starts.op("Concat", ends, axis=0)
        scales = scales and spread(scales, scales.like([1] * rank))
        sizes = sizes and spread(sizes, data.op("Shape"))
    return site.same(
        data, roi, scales, sizes, axes=None, antialias=None, keep_aspect_ratio_policy=None
    )


@step(DOWN, "Resize", 19)
def _symmetric_down(site: Site) -> Outputs:
    if site.attribute("coordinate_transformation_mode") != "half_pixel_symmetric":
        return site.same()
    whole = walk.has_input(site.node, 3) or all(n % 1 == 0 for n in site[2].numbers("scales"))
    stretches = site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    require(whole and stretches, "its coordinates are half_pixel_symmetric")
    return site.same(coordinate_transformation_mode="half_pixel")

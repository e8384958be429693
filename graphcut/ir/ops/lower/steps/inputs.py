"""Attributes that became inputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphcut.ir.arrays import tensor_of
from graphcut.ir.ops.lower.rule import DOWN, UP, Outputs, step
from graphcut.ir.ops.lower.site import Site, Size, require
from graphcut.ir.ops.registry import REDUCTIONS

_REDUCTIONS_18 = " ".join(op for op in REDUCTIONS.split() if op != "ReduceSum")


@step(UP, "Squeeze Unsqueeze ReduceSum", 13)
@step(UP, _REDUCTIONS_18, 18)
def _axes_up(site: Site) -> Outputs:
    return site.same(site[0], site.attribute("axes") or None, axes=None)


@step(DOWN, "Squeeze Unsqueeze ReduceSum", 13)
@step(DOWN, _REDUCTIONS_18, 18)
def _axes_down(site: Site) -> Outputs:
    data, given = site[0], site.optional(1)
    axes = given.numbers("axes") if given and given.facts.shape != (0,) else []
    if not axes and site.attribute("noop_with_empty_axes", 0):
        # A reduction over a new axis still takes the square, logarithm or absolute value.
        return site.same(data.unsqueeze(0), axes=[0], keepdims=0, noop_with_empty_axes=None)
    if given and not axes and site.node.op_type == "Unsqueeze":
        return [data]
    return site.same(data, axes=axes or None, noop_with_empty_axes=None)


@step(UP, "Slice", 10)
def _slice_up(site: Site) -> Outputs:
    names = "starts", "ends", "axes"
    return site.same(site[0], *map(site.attribute, names), **dict.fromkeys(names))


@step(UP, "TopK", 10)
def _top_k_up(site: Site) -> Outputs:
    return site.same(site[0], [site.attribute("k")], k=None)


@step(UP, "Clip", 11)
def _clip_up(site: Site) -> Outputs:
    return site.same(site[0], site.attribute("min"), site.attribute("max"), min=None, max=None)


@step(UP, "Pad", 11)
def _pad_up(site: Site) -> Outputs:
    pads, value = site.attribute("pads"), site.attribute("value")
    return site.same(site[0], pads, value, pads=None, value=None)


@step(DOWN, "Pad", 18)
def _pad_axes_down(site: Site) -> Outputs:
    data, pads, axes = site[0], site[1], site.optional(3)
    if axes:
        listed = [axis % data.rank for axis in axes.numbers("axes")]
        zero = 2 * len(listed)
        places = [
            side * len(listed) + listed.index(axis) if axis in listed else zero
            for side in range(2)
            for axis in range(data.rank)
        ]
        pads = pads.op("Concat", [0], axis=0).op("Gather", places)
    return site.same(data, pads, site.optional(2))


@step(UP, "Dropout", 12)
def _dropout_up(site: Site) -> Outputs:
    return site.same(site[0], ratio=None)


@step(DOWN, "Dropout", 12)
def _dropout_down(site: Site) -> Outputs:
    training = site.optional(2)
    require(not (training and any(training.numbers("training_mode"))), "it is in training mode")
    require(not site.wants(1), "its mask has no defined value before opset 12")
    return site.same(site[0], seed=None)


@step(UP, "DFT", 20)
def _dft_up(site: Site) -> Outputs:
    axis = site.constant(site.attribute("axis", 1))
    return site.same(site[0], site.optional(1), axis, axis=None)


@step(DOWN, "DFT", 20)
def _dft_down(site: Site) -> Outputs:
    axis = given.numbers("axis")[0] if (given := site.optional(2)) else -2
    return site.same(site[0], site.optional(1), axis=axis % site[0].rank)


@step(UP, "Split", 13)
def _split_up(site: Site) -> Outputs:
    return site.same(site[0], site.attribute("split") or None, split=None)


@step(DOWN, "Split", 13)
def _split_down(site: Site) -> Outputs:
    given = site.optional(1)
    lengths = given.numbers("split") if given else []
    require(min(lengths, default=0) >= 0, "a length is negative")
    return site.same(site[0], split=lengths or None)


@step(UP, "Split", 18)
def _split_count_up(site: Site) -> Outputs:
    return site.same(num_outputs=None if site.optional(1) else len(site.node.output))


@step(DOWN, "Split", 18)
def _split_count_down(site: Site) -> Outputs:
    return site.same(site[0], site.optional(1) or even_parts(site), num_outputs=None)


def even_parts(site: Site) -> list[Size]:
    """Return the lengths of a Split that is given none: equal, but the last may be shorter."""
    count, length = len(site.node.output), site[0].size(site.attribute("axis", 0))
    each = (length + (count - 1)) // count
    last = length - each * (count - 1)
    require(not isinstance(last, int) or last >= 0, "its input is too short for its outputs")
    return [*[each] * (count - 1), last]


@step(DOWN, "Constant", 12)
def _constant_down(site: Site) -> Outputs:
    name = site.node.attribute[0].name
    if not name.startswith("value_"):
        return site.same()
    dtype = np.int64 if "int" in name else np.float32 if "float" in name else object
    changed: dict[str, Any] = {
        name: None,
        "value": tensor_of(np.array(site.attribute(name), dtype)),
    }
    return site.same(**changed)

"""Steps across the opsets that changed how an op is written, or what it means.

An opset that only added types, or attributes whose defaults keep the old meaning, needs no step.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphcut.ir import dims as d
from graphcut.ir import walk
from graphcut.ir.arrays import tensor_of
from graphcut.ir.ops.lower.rule import DOWN, UP, step
from graphcut.ir.ops.lower.site import FLOATS, Refusal, Site, Size, T, Value, require
from graphcut.ir.ops.registry import REDUCTIONS

Outputs = list[Value | None]

_REDUCTIONS_18 = " ".join(op for op in REDUCTIONS.split() if op != "ReduceSum")
_SOFTMAXES = "Softmax LogSoftmax Hardmax"
_OLD_HAMMING = 25 / 46
_NO_FLOATS = np.zeros(0, np.float32)

# Attributes that became inputs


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
    return [*[each] * (count - 1), length - each * (count - 1)]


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


# Attributes that an older opset lacks


@step(DOWN, "Shape", 15)
def _shape_down(site: Site) -> Value:
    start, end = site.attribute("start", 0), site.attribute("end")
    whole = site.same_one(start=None, end=None)
    if end is None:
        return whole.slice(0, start) if start else whole
    return whole.slice(0, start, end)


@step(DOWN, "Reshape", 14)
def _reshape_down(site: Site) -> Outputs:
    """Without `allowzero`, a 0 in the shape copies the input's size at that position."""
    data, shape = site[0], site[1]
    if not site.attribute("allowzero", 0) or _zeros_copy_zeros(data, shape):
        return site.same(allowzero=None)
    content = shape.facts.content or ()
    numbers = [size if isinstance(size, int) and size else -1 for size in content]
    if numbers.count(-1) == 1:
        return site.same(data, numbers, allowzero=None)
    # The Slice changes nothing unless the tensor is empty, and then makes every size 0.
    rank = shape.fixed(0)
    column = data.op("Reshape", [-1, *[1] * (rank - 1)])
    ends = column.op("Shape").op("Gather", [0] * rank)
    return site.same(column.op("Slice", [0] * rank, ends), shape, allowzero=None)


def _zeros_copy_zeros(data: Value, shape: Value) -> bool:
    dims, content = data.facts.dims, shape.facts.content
    if shape.facts.shape == (0,) or (dims is not None and all(d.at_least(n, 1) for n in dims)):
        return True
    if content is None:
        return False
    pairs = zip(content, [*(dims or ()), *[None] * len(content)], strict=False)
    # With `allowzero`, a shape that has a -1 may have no 0.
    return -1 in content or all(
        d.at_least(new, 1) or old == 0 or d.vanishes_with(old, new) for new, old in pairs
    )


@step(DOWN, "ArgMax ArgMin", 12)
def _last_index_down(site: Site) -> Outputs:
    if not site.attribute("select_last_index", 0):
        return site.same(select_last_index=None)
    data, axis = site[0], site.attribute("axis", 0)
    found = site.same_one(data.slice(axis, -1, -(2**63), -1), select_last_index=None)
    return [site.scalar(data.size(axis) - 1) - found]


@step(DOWN, "LSTM GRU RNN", 14)
def _layout_down(site: Site) -> Outputs:
    if not site.attribute("layout", 0):
        return site.same(layout=None)
    batched = 0, 5, 6  # the sequence, and the initial states
    inputs = [x.swap(0, 1) if x and at in batched else x for at, x in enumerate(site.inputs)]
    sequence, *states = site.same(*inputs, layout=None)
    states = [state and state.transpose(1, 0, 2) for state in states]
    return [sequence and sequence.transpose(2, 0, 1, 3), *states]


@step(DOWN, "AveragePool", 19)
@step(DOWN, "LpPool", 18)
def _dilations_down(site: Site) -> Outputs:
    require(set(site.attribute("dilations", ())) <= {1}, "it has dilations")
    return site.same(dilations=None)


@step(DOWN, "AveragePool LpPool MaxPool", 22)
def _ceil_mode_down(site: Site) -> Outputs:
    """Older opsets count a last window that starts in the padding, though kernels leave it out."""
    kernel, dims = site.attribute("kernel_shape"), site[0].facts.dims
    if not site.attribute("ceil_mode", 0) or dims is None:
        return site.same()
    count = len(kernel)
    pads, strides = site.attribute("pads", [0] * 2 * count), site.attribute("strides", [1] * count)
    dilations = site.attribute("dilations", [1] * count)
    left_out, rounded_up = False, False
    for axis, length in enumerate(dims[2:]):
        if not isinstance(length, int):
            return site.same()
        room = length + pads[axis] + pads[axis + count] - (kernel[axis] - 1) * dilations[axis] - 1
        beyond = math.ceil(room / strides[axis]) * strides[axis] >= length + pads[axis]
        left_out |= beyond
        rounded_up |= bool(room % strides[axis]) and not beyond
    require(not (left_out and rounded_up), "older opsets count its windows in another way")
    return site.same(ceil_mode=None) if left_out else site.same()


@step(DOWN, "Cast CastLike QuantizeLinear", 19)
def _saturate_down(site: Site) -> Outputs:
    return site.same(saturate=None)  # only for 8-bit floats, which the older opset refuses


@step(DOWN, "Cast CastLike", 24)
def _round_mode_down(site: Site) -> Outputs:
    return site.same(round_mode=None)  # likewise


@step(DOWN, "Range", 27)
def _stash_down(site: Site) -> Outputs:
    return site.same(stash_type=None)  # only for 16-bit floats, which the older opset refuses


@step(DOWN, "QuantizeLinear DequantizeLinear", 13)
def _per_axis_down(site: Site) -> Outputs:
    require(site[1].facts.shape in ((), (1,)), "it has a scale for each channel")
    scale, zero = (x and x.reshape() for x in (site[1], site.optional(2)))
    return site.same(site[0], scale, zero, axis=None)


@step(DOWN, "QuantizeLinear", 21)
def _output_dtype_down(site: Site) -> Outputs:
    zero, element = site.optional(2), site.attribute("output_dtype", 0)
    if element and not zero:
        zero = site.constant(0, element).op("Expand", site[1].op("Shape"))
    return site.same(site[0], site[1], zero, output_dtype=None)


@step(DOWN, "DequantizeLinear", 23)
def _dequantised_type_down(site: Site) -> Outputs:
    require(site.attribute("output_dtype", 0) in (0, site[1].element), "it has output_dtype")
    return site.same(output_dtype=None)


# Changed defaults and meanings


@step(DOWN, _SOFTMAXES, 13)
def _softmax_down(site: Site) -> Value:
    """Before opset 13 it is over all axes from `axis` on, and later over that one alone."""
    data, axis = site[0], site.attribute("axis", -1)
    if axis == -1 and data.facts.dims is None:
        return site.same_one(axis=-1)
    if _only_ones_after(data, axis):
        return site.same_one(axis=axis % data.rank)
    return site.same_one(data.swap(axis, -1), axis=data.rank - 1).swap(axis, -1)


@step(UP, _SOFTMAXES, 13)
def _softmax_up(site: Site) -> Value:
    data, axis = site[0], site.attribute("axis", 1)
    if axis == -1 or (data.facts.dims and _only_ones_after(data, axis)):
        return site.same_one(axis=axis)
    rows = site.same_one(data.op("Flatten", axis=axis), axis=-1)
    return rows.op("Reshape", data.op("Shape"), allowzero=1)


def _only_ones_after(data: Value, axis: int) -> bool:
    return all(dim == 1 for dim in data.dims[axis % data.rank + 1 :])


@step(UP, "BatchNormalization", 9)
def _spatial_up(site: Site) -> Outputs:
    require(site.attribute("spatial", 1), "it has spatial=0")
    return site.same(spatial=None)


@step(UP, "BatchNormalization", 14)
@step(DOWN, "BatchNormalization", 14)
def _training_outputs(site: Site) -> Outputs:
    training = site.attribute("training_mode", 0) or any(site.node.output[1:])
    require(not training, "it is in training mode")
    return site.same(training_mode=None)


@step(UP, "GroupNormalization", 21)
def _group_scale_up(site: Site) -> Outputs:
    """The scale and the bias were for each group, and are now for each channel."""
    data, groups = site[0], site.attribute("num_groups")
    shape = [groups, data.size(1) // groups]
    scale, bias = (site[at].unsqueeze(1).op("Expand", shape).reshape(-1) for at in (1, 2))
    return site.same(data, scale, bias)


@step(UP, "RoiAlign", 16)
def _roi_up(site: Site) -> Outputs:
    return site.same(coordinate_transformation_mode="output_half_pixel")


@step(DOWN, "RoiAlign", 16)
def _roi_down(site: Site) -> Outputs:
    mode = site.attribute("coordinate_transformation_mode", "half_pixel")
    require(mode == "output_half_pixel", f"its coordinates are {mode}")
    return site.same(coordinate_transformation_mode=None)


@step(UP, "GridSample", 20)
def _grid_mode_up(site: Site) -> Outputs:
    return site.same(mode=site.attribute("mode", "bilinear").removeprefix("bi"))


@step(DOWN, "GridSample", 20)
def _grid_mode_down(site: Site) -> Outputs:
    require(site[0].rank == 4, "its input is no image")
    mode = site.attribute("mode", "linear")
    return site.same(mode=mode if mode == "nearest" else f"bi{mode}")


@step(DOWN, "ScatterElements ScatterND", 18)
def _reduction_down(site: Site) -> Outputs:
    reduction = site.attribute("reduction", "none")
    require(reduction in ("none", "add", "mul"), f"its reduction is {reduction}")
    return site.same()


@step(UP, "Scan", 9)
def _scan_up(site: Site) -> Outputs:
    raise Refusal("it has a batch axis, which opset 9 took from Scan")


@step(UP, "Scatter", 11)
def _scatter_up(site: Site) -> Outputs:
    return site.same(op_type="ScatterElements")


@step(DOWN, "Pad", 19)
def _wrap_down(site: Site) -> Outputs:
    require(site.attribute("mode") != "wrap", "its mode is wrap")
    return site.same()


@step(DOWN, "OptionalHasElement", 18)
def _absent_input_down(site: Site) -> Outputs:
    return site.same() if site.optional(0) else [site.constant(False, T.BOOL)]


@step(DOWN, "Mod", 28)
def _mod_down(site: Site) -> Outputs:
    floored = site[0].element in FLOATS and not site.attribute("fmod", 0)
    require(not floored, "it is of floats with fmod=0")
    return site.same()


@step(DOWN, "BitShift", 28)
def _shift_down(site: Site) -> Outputs:
    bits = 8 * site[0].like(0).known.itemsize  # type: ignore[union-attr]
    require(max(site[1].numbers("Y"), default=0) < bits, "it shifts by the whole width")
    return site.same()


@step(UP, "HammingWindow", 29)
def _hamming_up(site: Site) -> Outputs:
    return site.same(alpha=_OLD_HAMMING, beta=1 - _OLD_HAMMING)


@step(DOWN, "HammingWindow", 29)
def _hamming_down(site: Site) -> Outputs:
    given = site.attribute("alpha", 0.54), site.attribute("beta", 0.46)
    require(np.allclose(given, (_OLD_HAMMING, 1 - _OLD_HAMMING)), "its coefficients were others")
    return site.same(alpha=None, beta=None)


@step(DOWN, "MeanVarianceNormalization", 29)
def _explicit_axes_down(site: Site) -> Outputs:
    return site.same(axes=site.attribute("axes", [0, 2, 3]) or list(range(site[0].rank)))


@step(DOWN, "Gemm", 29)
def _gemm_down(site: Site) -> Outputs:
    require(site[0].rank == 2, "its first input is no matrix")
    return site.same()


@step(DOWN, "GatherND ScatterND", 29)
def _indices_down(site: Site) -> Outputs:
    return site.same(site[0], site[1].cast(T.INT64), site.optional(2))


# Resize


@step(UP, "Upsample", 9)
def _scales_up(site: Site) -> Outputs:
    return site.same(site[0], np.array(site.attribute("scales"), np.float32), scales=None)


@step(UP, "Upsample", 10)
def _upsample_up(site: Site) -> Outputs:
    return site.same(op_type="Resize", mode=site.attribute("mode", "nearest").removeprefix("bi"))


@step(UP, "Resize", 11)
def _resize_modes_up(site: Site) -> Outputs:
    """Opset 10's nearest pixel is the one before when enlarging, and the one after otherwise."""
    rounding = None
    if site.attribute("mode", "nearest") == "nearest":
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

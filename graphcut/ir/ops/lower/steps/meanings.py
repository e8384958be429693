"""New attributes, and changed defaults and meanings."""

from __future__ import annotations

import math

import numpy as np

from graphcut.ir import dims as d
from graphcut.ir.ops.lower.rule import DOWN, UP, Outputs, step
from graphcut.ir.ops.lower.site import FLOATS, Refusal, Site, Size, T, Value, require

_SOFTMAXES = "Softmax LogSoftmax Hardmax"
_OLD_HAMMING = 25 / 46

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
    data, given = site[0], site[1]
    shape = given
    if not site.attribute("allowzero", 0) or _has_no_zero(data, shape):
        return site.same(allowzero=None)
    if -1 in (shape.facts.content or ()):  # it cannot be worked out beside a copied 0
        shape = _without_minus_one(site)
    content, dims = shape.facts.content or (), data.facts.dims or ()
    if _zeros_copy_zeros(data, shape):
        copied = [0 if (n,) == dims[at : at + 1] else n for at, n in enumerate(content)]
        is_new = shape is not given and all(isinstance(size, int) for size in copied)
        return site.same(data, copied if is_new else shape, allowzero=None)
    numbers = [size if isinstance(size, int) and size else -1 for size in content]
    if numbers.count(-1) == 1:
        return site.same(data, numbers, allowzero=None)
    # The Slice changes nothing unless the tensor is empty, and then makes every size 0.
    known = shape.facts.shape
    zeros = site.constant([0] * known[0]) if known else site.vector([0, shape * 0])
    column = data.op("Reshape", [-1, zeros.slice(0, 1) + 1])
    ends = column.op("Shape").op("Gather", zeros)
    return site.same(column.op("Slice", zeros, ends), shape, allowzero=None)


def _has_no_zero(data: Value, shape: Value) -> bool:
    """A shape with a 0 is only valid for an empty tensor."""
    dims, content = data.facts.dims, shape.facts.content
    if shape.facts.shape == (0,) or (dims is not None and all(d.at_least(n, 1) for n in dims)):
        return True
    return content is not None and all(n == -1 or d.at_least(n, 1) for n in content)


def _zeros_copy_zeros(data: Value, shape: Value) -> bool:
    if (content := shape.facts.content) is None:
        return False
    pairs = zip(content, [*(data.facts.dims or ()), *[None] * len(content)], strict=False)
    return all(d.at_least(new, 1) or old == 0 or d.vanishes_with(old, new) for new, old in pairs)


def _without_minus_one(site: Site) -> Value:
    """Return a Reshape's shape with the size that its -1 stands for."""
    data, shape, dims = site[0], site[1], site[0].facts.dims or ()
    axis = (shape.facts.content or ()).index(-1)
    proved = site.result.dims[axis] if site.result.dims else None
    size: Size
    if isinstance(proved, int):
        size = proved
    elif proved is not None and proved in dims:
        size = data.size(dims.index(proved))
    else:  # as onnxruntime does: if the shape has a 0, the zeros of both sides are left out
        given = data.op("Shape")
        zeros = [sizes.op("Equal", 0).cast(T.INT64) for sizes in (given, shape)]
        skipped = zeros[0] * (zeros[1].op("ReduceSum") > 0).cast(T.INT64)
        size = (given + skipped).op("ReduceProd") // -(shape + zeros[1]).op("ReduceProd")
    return site.vector([shape.slice(0, 0, axis), size, shape.slice(0, axis + 1)])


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

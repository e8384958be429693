"""Reductions across slices: each slice gives parts, and the stacked parts are combined.

Parts are computed in float32 at least. A variance merges the slices' own means and variances
(Chan's parallel algorithm), so a large mean costs no precision.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphcut.ir import walk
from graphcut.ir.builder import Builder
from graphcut.ir.ops.tiling import Reduction
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts

_T = pb.TensorProto


def wide(element: int) -> int:
    """Return the type that parts are computed in."""
    return _T.FLOAT if element == _T.FLOAT16 else element


def _cast(builder: Builder, name: str, old: int, new: int) -> str:
    return name if old == new else builder.add("Cast", name, to=new)


def parts(builder: Builder, reduction: Reduction, core: str, element: int, axis: int) -> list[str]:
    """Return the parts of a slice along `axis`. Their shapes are the same in every trip."""
    add, kind = builder.add, wide(element)
    core = _cast(builder, core, element, kind)
    if reduction.then in ("", "root"):
        return [builder.with_axes(reduction.part, core, reduction.axes)]
    length = add("Cast", builder.dim(core, axis), to=kind)
    mean = builder.with_axes("ReduceMean", core, reduction.axes)
    if reduction.then == "mean":
        return [length, mean]
    # onnxruntime's ReduceSumSquare adds serially, which loses digits; its ReduceMean does not.
    deviations = add("Sub", core, mean)
    squares = add("Mul", deviations, deviations)
    return [length, mean, builder.with_axes("ReduceMean", squares, reduction.axes)]


def combine(
    builder: Builder, reduction: Reduction, stacked: Sequence[str], data: ValueFacts, output: str
) -> None:
    """Write a plain reduction's result to `output`."""
    if reduction.then == "mean":
        result = _average(builder, stacked[1], _shares(builder, stacked[0], data), data)
    else:
        result = builder.with_axes(reduction.combine, stacked[0], [0], keepdims=0)
    if reduction.then == "root":
        result = builder.add("Sqrt", result)
    result = _cast(builder, result, wide(data.element), data.element)
    if reduction.keep:
        builder.add("Identity", result, output=output)
    else:
        builder.with_axes("Squeeze", result, reduction.axes, output=output)


def _shares(builder: Builder, lengths: str, data: ValueFacts) -> str:
    """Return each slice's share of the whole, in a shape that broadcasts over the stacked parts."""
    shares = builder.add("Div", lengths, builder.with_axes("ReduceSum", lengths, [0]))
    return builder.add("Reshape", shares, builder.vector([-1, *[1] * len(data.dims or ())]))


def _average(builder: Builder, stacked: str, shares: str, data: ValueFacts) -> str:
    weighted = builder.add("Mul", stacked, shares)
    if data.shape is None and builder.opset >= 9:  # an empty slice has no mean
        zero = builder.constant(0, wide(data.element))
        weighted = builder.add("Where", builder.add("Greater", shares, zero), weighted, zero)
    return builder.with_axes("ReduceSum", weighted, [0], keepdims=0)


def scale_and_shift(
    builder: Builder, node: pb.NodeProto, stacked: Sequence[str], data: ValueFacts
) -> tuple[str, str]:
    """Return what an instance or group normalisation multiplies each channel by, and adds."""
    add, kind, dims = builder.add, wide(data.element), data.dims or ()
    lengths, means, variances = stacked
    shares = _shares(builder, lengths, data)
    mean = _average(builder, means, shares, data)
    apart = add("Sub", means, mean)
    variance = _average(builder, add("Add", variances, add("Mul", apart, apart)), shares, data)

    # The channels of a group have equal counts, so their statistics merge in the same way.
    channels = dims[1]
    assert isinstance(channels, int)
    groups = walk.attribute(node, "num_groups", channels)
    grouped = builder.vector([0, groups, channels // groups])
    own, variance = add("Reshape", mean, grouped), add("Reshape", variance, grouped)
    centre = builder.with_axes("ReduceMean", own, [2])
    apart = add("Sub", own, centre)
    variance = builder.with_axes("ReduceMean", add("Add", variance, add("Mul", apart, apart)), [2])
    epsilon = builder.constant(walk.attribute(node, "epsilon", 1e-5), kind)
    gain, bias = (
        add("Reshape", _cast(builder, name, data.element, kind), builder.vector([groups, -1]))
        for name in node.input[1:3]
    )
    scale = add("Div", gain, add("Sqrt", add("Add", variance, epsilon)))
    shift = add("Sub", bias, add("Mul", centre, scale))
    ones = builder.constant([1] * (channels // groups), kind)
    by_channel = builder.vector([0, channels, *[1] * (len(dims) - 2)])
    scale, shift = (add("Reshape", add("Mul", name, ones), by_channel) for name in (scale, shift))
    return scale, shift


def normalised(builder: Builder, window: str, element: int, scale: str, shift: str) -> str:
    scaled = builder.add("Mul", _cast(builder, window, element, wide(element)), scale)
    return _cast(builder, builder.add("Add", scaled, shift), wide(element), element)

"""Reductions across slices: each slice gives parts, and the stacked parts are combined.

Sums are taken in float32 at least. A variance merges the slices' own means and squared deviations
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


def parts(builder: Builder, reduction: Reduction, core: str, element: int) -> list[str]:
    """Return one slice's parts. Their shapes are the same in every trip."""
    add, kind = builder.add, wide(element)
    core = _cast(builder, core, element, kind)
    part = builder.with_axes(reduction.part, core, reduction.axes)
    if reduction.then in ("", "root"):
        return [part]
    count = add("Gather", add("Shape", core), builder.vector(reduction.axes))
    count = builder.with_axes("ReduceProd", add("Cast", count, to=kind), [0], keepdims=0)
    if reduction.then == "mean":
        return [part, count]
    mean = add("Div", part, add("Max", count, builder.constant(1, kind)))  # a slice may be empty
    deviations = add("Sub", core, mean)
    return [part, count, mean, builder.with_axes("ReduceSumSquare", deviations, reduction.axes)]


def combine(
    builder: Builder, reduction: Reduction, stacked: Sequence[str], element: int, output: str
) -> None:
    """Write a plain reduction's result to `output`."""
    result = builder.with_axes(reduction.combine, stacked[0], [0], keepdims=0)
    if reduction.then == "mean":
        result = builder.add("Div", result, _total(builder, stacked[1]))
    elif reduction.then == "root":
        result = builder.add("Sqrt", result)
    result = _cast(builder, result, wide(element), element)
    if reduction.keep:
        builder.add("Identity", result, output=output)
    else:
        builder.with_axes("Squeeze", result, reduction.axes, output=output)


def _total(builder: Builder, stacked: str) -> str:
    return builder.with_axes("ReduceSum", stacked, [0], keepdims=0)


def scale_and_shift(
    builder: Builder, node: pb.NodeProto, stacked: Sequence[str], data: ValueFacts
) -> tuple[str, str]:
    """Return what an instance or group normalisation multiplies each channel by, and adds."""
    add, kind, dims = builder.add, wide(data.element), data.dims or ()
    sums, counts, means, squares = stacked
    count = _total(builder, counts)
    mean = add("Div", _total(builder, sums), count)
    apart = add("Sub", means, mean)
    weights = add("Reshape", counts, builder.vector([-1, *[1] * len(dims)]))
    squares = add("Add", squares, add("Mul", weights, add("Mul", apart, apart)))
    variance = add("Div", _total(builder, squares), count)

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

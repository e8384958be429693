"""Ops that move, repeat or make elements."""

from __future__ import annotations

import itertools
import operator

import numpy as np

from graphcut.ir.arrays import to_array
from graphcut.ir.ops.lower.rule import rule
from graphcut.ir.ops.lower.site import Site, Size, T, Value, product, require
from graphcut.ir.ops.lower.steps.inputs import even_parts

#: The most inputs that a Concat of copies may have.
_MOST_COPIES = 256


@rule("Flatten Squeeze Unsqueeze")
def _as_reshape(site: Site) -> Value:
    x = site[0]
    if site.node.op_type == "Flatten":
        axis = site.attribute("axis", 1)
        if axis == 1 and 0 not in x.dims and None not in x.dims[1:]:
            rest = product(x.sizes()[1:])
            if isinstance(rest, int):
                return x.op("Reshape", [0, rest])
        return x.reshape(product(x.sizes()[:axis]), product(x.sizes()[axis:]))
    axes, dims = site.optional(1), site.result.dims
    if dims is not None and 0 not in dims and sum(not isinstance(n, int) for n in dims) < 2:
        return x.reshape(*(n if isinstance(n, int) else -1 for n in dims))
    require(axes and dims is not None, "its axes are not known")
    assert axes and dims is not None
    listed = {axis % max(x.rank, len(dims)) for axis in axes.numbers("axes")}
    sizes = iter(x.sizes())
    if site.node.op_type == "Squeeze":
        return x.reshape(*(size for axis, size in enumerate(sizes) if axis not in listed))
    return x.reshape(*(1 if axis in listed else next(sizes) for axis in range(len(dims))))


@rule("Size")
def _size(site: Site) -> Value:
    return site.scalar(product(site[0].sizes()))


@rule("Split")
def _split(site: Site) -> list[Value]:
    site.ignore("num_outputs")
    x, axis, given = site[0], site.attribute("axis", 0), site.optional(1)
    lengths: list[Size] = [] if given else even_parts(site)
    if given:
        require(given.known is None or given.known.min() >= 0, "a length is negative")
        lengths = [given.op("Gather", [part]) for part in range(len(site.node.output))]
    ends: list[Size] = [0, *itertools.accumulate(lengths, operator.add)]
    return [x.slice(axis, start, end) for start, end in itertools.pairwise(ends)]


@rule("Slice")
def _slice_by_gather(site: Site) -> Value:
    x, starts, ends = site[0], site[1].numbers("starts"), site[2].numbers("ends")
    axes = given.numbers("axes") if (given := site.optional(3)) else range(len(starts))
    strides = given.numbers("steps") if (given := site.optional(4)) else [1] * len(starts)
    for start, end, axis, stride in zip(starts, ends, axes, strides, strict=True):
        length = x.fixed(axis)
        require(stride > 0 or (start >= -length and end < length), "")  # runtimes differ there
        x = x.op("Gather", np.arange(length, dtype=np.int64)[start:end:stride], axis=axis)
    return x


def _times_ones(x: Value, ones: Value) -> Value:
    return x & ones if x.element == T.BOOL else x * ones


def _repeats(site: Site) -> tuple[Value, list[int]]:
    """Return an Expand's input in the result's rank, and how often each axis is repeated."""
    x, dims = site[0], site.result.dims
    site.optional(1)
    require(dims is not None, "its shape is not known")
    x = x.unsqueeze(*range(len(dims or ()) - x.rank))
    repeats = [1 if old == new else new for old, new in zip(x.dims, dims or (), strict=True)]
    fixed = [
        n for old, n in zip(x.dims, repeats, strict=True) if isinstance(n, int) and 1 in (old, n)
    ]
    require(len(fixed) == len(repeats), "its shape is not fixed")
    return x, fixed


@rule("Expand")
def _expand_by_vectors(site: Site) -> Value:
    x, repeats = _repeats(site)
    for axis, count in enumerate(repeats):
        if count != 1:
            x = _times_ones(x, x.like(np.ones([count] + [1] * (len(repeats) - axis - 1))))
    return x


@rule("Expand")
def _expand_by_ones(site: Site) -> Value:
    from onnx import helper

    one = helper.make_tensor("", site[0].element, [1], [1])
    return _times_ones(site[0], site[1].op("ConstantOfShape", value=one))


@rule("Expand")
def _expand_by_tile(site: Site) -> Value:
    x, shape = site[0], site[1]
    extra = shape.fixed(0) - x.rank
    x = x.unsqueeze(*range(extra))
    shape = site.vector([*[1] * -extra, shape]) if extra < 0 else shape
    return x.op("Tile", site.where(x.op("Shape").op("Equal", 1), shape, 1))


@rule("Tile")
def _tile_by_expand(site: Site) -> Value:
    x, known = site[0], site[1].facts.content or [None] * site[0].rank
    axes = [axis for axis, count in enumerate(known) if count != 1]
    if all(x.dims[axis] == 1 for axis in axes):
        return x.op("Expand", site[1])
    shape: list[Size] = []
    for axis in range(x.rank):
        shape += [site[1].op("Gather", [axis]), 1] if axis in axes else [1]
    spaced = x.unsqueeze(*(axis + before for before, axis in enumerate(axes)))
    return spaced.op("Expand", shape).op("Reshape", x.op("Shape") * site[1], allowzero=1)


@rule("Tile")
def _tile_by_concat(site: Site) -> Value:
    x = site[0]
    for axis, count in enumerate(site[1].numbers("repeats")):
        require(0 < count <= _MOST_COPIES, f"it repeats {count:,} times")
        x = site.op("Concat", *[x] * count, axis=axis)
    return x


@rule("ConstantOfShape")
def _filled(site: Site) -> Value:
    value = site.attribute("value")
    scalar = site.constant(to_array(value).reshape(()), value.data_type) if value else None
    return (scalar or site.constant(0, T.FLOAT)).op("Expand", site[0])


@rule("Range")
def _range(site: Site) -> Value:
    """ONNX's body is a Loop."""
    from onnx import helper

    site.ignore("stash_type")
    start, limit, delta = (value.wide() for value in site.operands)
    if limit.element == T.INT64 and delta.facts.content == (1,):
        count = (limit - start).op("Max", 0)
    else:
        span = (limit - start).cast(T.DOUBLE) / delta.cast(T.DOUBLE)
        count = span.op("Ceil").op("Max", 0).cast(T.INT64)
    one = helper.make_tensor("", start.element, [1], [1])
    ones = count.reshape(1).op("ConstantOfShape", value=one)
    return (ones.op("CumSum", site.constant(0), exclusive=1) * delta + start).cast(site[0].element)


@rule("Trilu")
def _triangle(site: Site) -> Value:
    x = site[0]
    columns = site.positions(x.size(-1))
    diagonal = site.positions(x.size(-2)).unsqueeze(1)
    diagonal = diagonal + shift.reshape() if (shift := site.optional(1)) else diagonal
    cleared = columns < diagonal if site.attribute("upper", 1) else columns > diagonal
    return x & ~cleared if x.element == T.BOOL else site.where(cleared, 0, x)


@rule("EyeLike")
def _eye(site: Site) -> Value:
    x = site[0]
    diagonal = site.positions(x.size(0)).unsqueeze(1) + int(site.attribute("k", 0))
    return site.positions(x.size(1)).op("Equal", diagonal).cast(site.attribute("dtype", x.element))


@rule("Pad")
def _pad(site: Site) -> Value:
    x, pads, mode = site[0], site[1].numbers("pads"), site.attribute("mode", "constant")
    axes = given.numbers("axes") if (given := site.optional(3)) else range(x.rank)
    value = (site.optional(2) or x.like(0)).reshape()
    require(mode == "constant" or min(pads, default=0) >= 0, "it both crops and pads")
    for axis, before, after in zip(axes, pads, pads[len(pads) // 2 :], strict=False):
        if min(before, after) < 0:
            require(max(before, after) <= 0 or x.fixed(axis) >= -min(before, after), "")
            x = x.slice(axis, max(-before, 0), after if after < 0 else 2**63 - 1)
        sides = [
            [_margin(x, axis % x.rank, width, mode, value, first)] if width > 0 else []
            for width, first in ((before, True), (after, False))
        ]
        x = site.op("Concat", *sides[0], x, *sides[1], axis=axis)
    return x


def _margin(x: Value, axis: int, width: int, mode: str, value: Value, first: bool) -> Value:
    shape = [width if at == axis else size for at, size in enumerate(x.sizes())]
    if mode == "constant":
        return value.op("Expand", shape)
    if mode == "edge":
        return x.op("Gather", [0 if first else -1] * width, axis=axis)
    if mode == "reflect":  # which is defined only for margins narrower than the axis
        require(not isinstance(length := x.dims[axis], int) or width < length, "")
        places = np.arange(width, 0, -1) if first else -2 - np.arange(width)
        return x.op("Gather", places.tolist(), axis=axis)
    wrapped = x.site.constant(np.arange(-width, 0) if first else np.arange(width))
    return x.op("Gather", wrapped.op("Mod", [x.size(axis)]), axis=axis)


@rule("DepthToSpace")
def _depth_to_space(site: Site) -> Value:
    block = site.attribute("blocksize")
    batch, channels, height, width = site[0].sizes()
    depth = channels // block**2
    if site.attribute("mode", "DCR") == "DCR":
        cells = site[0].reshape(batch, block, block, depth, height, width)
        cells = cells.transpose(0, 3, 4, 1, 5, 2)
    else:
        cells = site[0].reshape(batch, depth, block, block, height, width)
        cells = cells.transpose(0, 1, 4, 2, 5, 3)
    return cells.reshape(batch, depth, height * block, width * block)


@rule("SpaceToDepth")
def _space_to_depth(site: Site) -> Value:
    block = site.attribute("blocksize")
    batch, channels, height, width = site[0].sizes()
    cells = site[0].reshape(batch, channels, height // block, block, width // block, block)
    by_depth = site.attribute("mode", "DCR") == "DCR"
    cells = cells.transpose(*((0, 3, 5, 1, 2, 4) if by_depth else (0, 1, 3, 5, 2, 4)))
    return cells.reshape(batch, channels * block**2, height // block, width // block)

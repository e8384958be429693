"""Tiling rules of convolution, pooling and resizing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphcut.ir import dims as d
from graphcut.ir.dims import Dim
from graphcut.ir.ops.registry import CONTRIB
from graphcut.ir.ops.shapes.rule import elements
from graphcut.ir.ops.shapes.windows import pads_to_same, windows_of
from graphcut.ir.ops.tiles.rule import Tilings, along, integers, rule
from graphcut.ir.ops.tiling import Site, Tiling
from graphcut.ir.walk import attribute
from graphcut.plan.chunk.halo import POINTWISE, Halo

#: How many elements on either side an interpolation may read.
_REACH = {"nearest": 1, "linear": 1, "cubic": 2}
_USUAL_SCALES = (1, 2, 4, 8)
#: The ways of choosing the nearest element that only repeat each one.
_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (mode, f"round_prefer_{way}")
        for mode in ("half_pixel", "pytorch_half_pixel")
        for way in ("floor", "ceil")
    ),
}


def _windows(site: Site, kernel: Sequence[Dim]) -> Iterator[tuple[int, int, int, int, int, bool]]:
    """Yield each spatial axis, with its dilated kernel, stride, pads and whether it is dilated."""
    kernel = attribute(site.node, "kernel_shape") or kernel
    windows = windows_of(site.node, (None,) * (site.rank - 2), kernel)
    for axis, (width, window) in enumerate(zip(kernel, windows, strict=False), 2):
        if isinstance(extent := window.extent, int):
            yield axis, extent, window.stride, window.before, window.after, extent != width


def _zero_pads(site: Site, kernel: Sequence[Dim]) -> tuple[int, ...] | None:
    """Return a float convolution's `pads`, unless they depend on the input's size."""
    windows = list(_windows(site, kernel))
    if site.node.op_type not in ("Conv", "FusedConv") or len(windows) != site.rank - 2:
        return None
    _, extents, strides, before, after, dilated = zip(*windows, strict=True)
    if not pads_to_same(site.node):
        return (*before, *after)
    if set(strides) != {1} or any(dilated):
        return None
    less, more = [(n - 1) // 2 for n in extents], [n // 2 for n in extents]
    return (*less, *more) if attribute(site.node, "auto_pad") == "SAME_UPPER" else (*more, *less)


def _sliding(site: Site, kernel: Sequence[Dim]) -> Tilings:
    same, pads = pads_to_same(site.node), _zero_pads(site, kernel)
    for axis, extent, stride, before, after, dilated in _windows(site, kernel):
        if pads or not same:
            before, after = pads[axis - 2 :: site.rank - 2] if pads else (before, after)
            grow = before + after - extent + stride
            halo = Halo(stride, before=before, after=extent - before - stride, grow=grow)
        elif dilated or extent < stride:  # runtimes disagree on the padding
            continue
        else:  # the padding depends on the length modulo the stride, which a window keeps
            halo = Halo(stride, before=extent // 2, after=(extent - stride + 1) // 2)
        yield Tiling({0: axis}, {0: axis}, halo, pads=pads, phased=same and stride > 1)


@rule("FusedConv QLinearConv", CONTRIB)
@rule("Conv ConvInteger QLinearConv")
def _conv(site: Site) -> Tilings:
    if site.node.op_type == "FusedConv" and site.has(3):  # the sum has the output's scale
        yield Tiling({0: 0, 3: 0}, {0: 0})
        return
    yield from along(site, [0])
    if not attribute(site.node, "channels_last"):
        yield from _sliding(site, site.dims(3 if site.node.op_type == "QLinearConv" else 1)[2:])


@rule("QLinearAveragePool", CONTRIB)
@rule("AveragePool LpPool MaxPool")
def _pool(site: Site) -> Tilings:
    if not any(site.node.output[1:]) and not attribute(site.node, "channels_last"):
        yield from along(site, [0, 1])
        yield from _sliding(site, ())


@rule("ConvTranspose")
def _conv_transpose(site: Site) -> Tilings:
    yield from along(site, [0])
    if pads_to_same(site.node) or attribute(site.node, "output_shape"):
        return
    extra = attribute(site.node, "output_padding") or [0] * site.rank
    for axis, extent, up, before, after, _ in _windows(site, site.dims(1)[2:]):
        grow = extent - up - before - after + extra[axis - 2]
        yield Tiling({0: axis}, {0: axis}, Halo(1, up, extent - up - before, before, grow))


@rule("Resize Upsample")
def _resize(site: Site) -> Tilings:
    node = site.node
    old = site.opset < 11 or node.op_type == "Upsample"
    mode = "asymmetric" if old else attribute(node, "coordinate_transformation_mode", "half_pixel")
    sized = site.has(3) and elements(site.given[3]) != ()
    policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
    if mode == "tf_crop_and_resize" or policy != "stretch" or (sized and attribute(node, "axes")):
        return
    if sized:
        pairs = zip(site.results[0].dims or (), site.dims(0), strict=True)
        scales = dict(enumerate(d.quotient([new], [was]) for new, was in pairs))
    else:
        axes = [axis % site.rank for axis in integers(site, 4, "axes", range(site.rank))]
        factors = attribute(node, "scales") or site.given[min(len(site.given) - 1, 2)].content
        scales = dict.fromkeys(range(site.rank), 1) | dict(zip(axes, factors or (), strict=True))
    method = attribute(node, "mode", "nearest")
    rounding = "floor" if old else attribute(node, "nearest_mode", "round_prefer_floor")
    shifts = mode in ("asymmetric", "half_pixel", "pytorch_half_pixel")
    # Sizes that come from another tensor, as in a U-Net, are usually a small multiple.
    unproved = [(n, k) for n, scale in scales.items() if scale is None for k in _USUAL_SCALES]
    for axis, scale in (*scales.items(), *unproved):
        if scale == 1 and mode != "tf_half_pixel_for_nn":
            halo = POINTWISE
        elif not shifts or not isinstance(scale, int | float) or scale <= 0:
            continue
        elif scale == int(scale):
            repeats = method == "nearest" and (mode, rounding) in _REPEATING
            reach = 0 if repeats else _REACH[method] * int(scale)
            halo = Halo(up=int(scale), before=reach, after=reach)
        elif scale in (0.5, 0.25, 0.125) and mode != "pytorch_half_pixel":
            reach = _REACH[method] * (int(1 / scale) if attribute(node, "antialias") else 1)
            halo = Halo(int(1 / scale), before=reach, after=reach)
        else:
            continue
        yield Tiling({0: axis}, {0: axis}, halo, 3 if sized else None, guarded=scales[axis] is None)

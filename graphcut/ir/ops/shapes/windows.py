"""Shape rules of convolution, pooling and resizing, with onnxruntime's rounding."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphcut.ir import dims as d
from graphcut.ir.dims import Dim
from graphcut.ir.ops.shapes.rule import (
    Dims,
    Given,
    Node,
    as_size,
    elements,
    rule,
    shaped,
)
from graphcut.ir.walk import attribute, has_input


class Window(NamedTuple):
    """A sliding window along one axis."""

    size: Dim
    #: The kernel's size, dilated.
    extent: Dim
    stride: int
    before: int
    after: int

    @property
    def travel(self) -> Dim:
        return d.subtract(d.add(self.size, self.before + self.after), self.extent)


def windows_of(node: Node, sizes: Dims, kernel: Sequence[Dim]) -> Iterator[Window]:
    rank = len(sizes)
    explicit = attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "")
    pads = (explicit and attribute(node, "pads")) or [0] * 2 * rank
    strides, dilations = (attribute(node, name) or [1] * rank for name in ("strides", "dilations"))
    for axis, size in enumerate(sizes):
        extent = d.add(d.multiply(d.subtract(kernel[axis], 1), dilations[axis]), 1)
        yield Window(size, extent, strides[axis], pads[axis], pads[axis + rank])


def pads_to_same(node: Node) -> bool:
    return attribute(node, "auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def convolution(node: Node, data: Dims | None, weight: Dims | None) -> Dims | None:
    if not (rank := len(data or weight or ())):
        return None
    data, weight = data or (None,) * rank, weight or (None,) * rank
    sizes = [
        d.ceil_divide(window.size, window.stride)
        if pads_to_same(node)
        else as_size(d.add(d.floor_divide(window.travel, window.stride), 1), least=1)
        for window in windows_of(node, data[2:], attribute(node, "kernel_shape") or weight[2:])
    ]
    return (data[0], weight[0], *sizes)


@rule("Conv ConvInteger QLinearConv")
def _conv(node: Node, given: Given) -> Given:
    weight = given[3 if node.op_type == "QLinearConv" else 1]
    return [shaped(convolution(node, given[0].dims, weight.dims))]


@rule("ConvTranspose")
def _conv_transpose(node: Node, given: Given) -> Given:
    if not (rank := len(given[0].dims or given[1].dims or ())):
        return [shaped(None)]
    data, weight = (fact.dims or (None,) * rank for fact in given[:2])
    extra = attribute(node, "output_padding") or [0] * (rank - 2)
    sizes = []
    for window, more in zip(windows_of(node, data[2:], weight[2:]), extra, strict=True):
        last = d.multiply(d.subtract(window.size, 1), window.stride)
        size = d.add(last, window.extent, more - window.before - window.after)
        if pads_to_same(node):
            size = d.minimum(size, d.multiply(window.size, window.stride))
        sizes.append(as_size(size, least=1))
    sizes = attribute(node, "output_shape", sizes)[2 - rank :]
    return [shaped((data[0], d.multiply(weight[1], attribute(node, "group", 1)), *sizes))]


def pooled(node: Node, data: Dims | None) -> Dims:
    kernel = attribute(node, "kernel_shape")
    data = data or (None,) * (len(kernel) + 2)
    windows = zip(windows_of(node, data[2:], kernel), kernel, strict=True)
    return (*data[:2], *(_pooled_size(node, window, width) for window, width in windows))


def _pooled_size(node: Node, window: Window, kernel: int) -> Dim:
    size, stride, ceil = window.size, window.stride, attribute(node, "ceil_mode", 0)
    if pads_to_same(node):
        if window.extent == kernel and kernel >= stride:
            return d.ceil_divide(size, stride)
        if not isinstance(size, int):
            return None
        # onnxruntime pads as if the kernel were not dilated.
        padding = (-(-size // stride) - 1) * stride + kernel - size
        before = int((padding + (attribute(node, "auto_pad") == "SAME_LOWER")) / 2)
        window = window._replace(before=before, after=padding - before)
    if not ceil:
        return as_size(d.add(d.divide(window.travel, stride), 1))
    count = d.add(d.ceil_divide(window.travel, stride), 1)
    if isinstance(count, int) and isinstance(size, int):
        # The last window is dropped if it starts in the padding.
        return as_size(count - ((count - 1) * stride >= size + window.before))
    return d.apply("ceil_pool", window)


@rule("AveragePool LpPool MaxPool")
def _pool(node: Node, given: Given) -> Given:
    return [shaped(pooled(node, given[0].dims))] * 2


@rule("Resize Upsample")
def _resize(node: Node, given: Given) -> Given:
    if given[0].dims is None:
        return [shaped(None)]
    dims = list(given[0].dims)
    axes = attribute(node, "axes") or range(len(dims))
    sizes: Sequence[Dim] | None = None
    if has_input(node, 3) and (target := elements(given[3])) != ():
        sizes = target and tuple(map(as_size, target))
        if (policy := attribute(node, "keep_aspect_ratio_policy", "stretch")) != "stretch":
            sizes = _keeping_aspect([dims[axis] for axis in axes], sizes, policy)
    elif scales := attribute(node, "scales") or given[min(len(given) - 1, 2)].content:
        cropped = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        pairs = zip(axes, scales, strict=True)
        sizes = None if cropped else [_scaled(dims[axis], scale) for axis, scale in pairs]
    for axis, size in zip(axes, sizes or [None] * len(axes), strict=True):
        dims[axis] = size
    return [shaped(dims)]


def _keeping_aspect(old: Sequence[Dim], new: Sequence[Dim] | None, policy: str) -> Dims | None:
    before, after = shaped(old).shape, shaped(new).shape
    if not before or not after:
        return None
    pick = min if policy == "not_larger" else max
    scale = _float32(pick(b / a for a, b in zip(before, after, strict=True)))
    return tuple(int(_float32(scale * size) + 0.5) for size in before)


def _scaled(size: Dim, scale: float) -> Dim:
    if isinstance(size, int):
        return int(_float32(_float32(size) * scale))
    above, below = scale.as_integer_ratio()
    if below == 1 or above == 1:  # the product is exact in float32
        return d.floor_divide(d.multiply(size, above), below)
    return d.apply("scale", (size, scale))


def _float32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


@rule("MaxUnpool")
def _max_unpool(node: Node, given: Given) -> Given:
    if has_input(node, 2):
        return [shaped(elements(given[2]))]
    data = given[0].dims or ()
    sizes = (
        as_size(d.add(d.multiply(d.subtract(w.size, 1), w.stride), w.extent, -w.before - w.after))
        for w in windows_of(node, data[2:], attribute(node, "kernel_shape"))
    )
    return [shaped((*data[:2], *sizes) if data else None)]


@rule("STFT")
def _stft(node: Node, given: Given) -> Given:
    batch, samples = (given[0].dims or (None, None))[:2]
    step = (elements(given[1]) or [None])[0]
    length = ((elements(given[3]) if has_input(node, 3) else given[2].dims) or [None])[0]
    frames = as_size(d.add(d.divide(d.subtract(samples, length), step), 1))
    bins = d.add(d.floor_divide(length, 2), 1) if attribute(node, "onesided", 1) else length
    return [shaped((batch, frames, as_size(bins), 2))]

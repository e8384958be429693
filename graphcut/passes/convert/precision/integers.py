"""The arithmetic of quantising weights: to int8 by channel, and to 4 or 8 bits by block."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphcut.ir.arrays import Array
from graphcut.ir.proto import pb
from graphcut.passes.convert.precision.wiring import DenseWeight, row_ranges
from graphcut.storage.weight_file import WeightFile

_INT8_MAX = 127
#: The elements that share a scale in MatMulNBits. Every provider has a kernel for this size.
BLOCK = 32
#: Quantises a matrix to so many bits, as `ort.quantiser.quantise_blocks` does.
BlockQuantiser = Callable[[Array, int, int], tuple[Array, Array, Array]]


class Channels(NamedTuple):
    data: pb.TensorProto
    #: It has the weight's rank, and one element for each channel.
    scales: Array


class Blocks(NamedTuple):
    """Each has one row for each channel."""

    data: pb.TensorProto
    scales: pb.TensorProto
    zeros: pb.TensorProto


def by_channel(weight: DenseWeight, axis: int | None, summed: bool, file: WeightFile) -> Channels:
    """Quantise symmetrically, with one scale for each index along `axis`, or one for all.

    `summed` weights go to an integer kernel. On x86 without VNNI, that adds two neighbouring
    products in 16 bits, so the sum of two neighbours must fit 8 bits too, or it saturates.
    """
    array = weight.array()
    channels = np.moveaxis(array, axis or 0, 0)
    peaks = np.concatenate([_peaks(channels[rows], summed) for rows in row_ranges(channels)])
    peaks = peaks.max(keepdims=True) if axis is None else peaks
    tiny = np.finfo(np.float32).tiny
    shape = [-1 if at == axis else 1 for at in range(array.ndim)]
    scales = np.where(peaks > tiny * _INT8_MAX, peaks / _INT8_MAX, 1).reshape(shape)
    spread = np.broadcast_to(scales, array.shape)
    data = (np.rint(array[r] / spread[r]).astype(np.int8).tobytes() for r in row_ranges(array))
    stored = file.store_blocks(data, pb.TensorProto.INT8, array.shape, "", weight.tensor)
    return Channels(stored, scales.astype(np.float32))


def _peaks(channels: Array, summed: bool) -> Array:
    # A kernel runs along a convolution's input channels first.
    rows = np.moveaxis(channels, 1, -1).reshape(len(channels), -1).astype(np.float32)
    peaks: Array = np.abs(rows).max(1)
    if summed:
        pairs = rows[:, : rows.shape[1] // 2 * 2].reshape(len(rows), -1, 2).sum(2)
        peaks = np.maximum(peaks, np.abs(pairs).max(1, initial=0))
    return peaks


def by_block(
    weight: DenseWeight, axis: int, bits: int, quantise: BlockQuantiser, file: WeightFile
) -> Blocks:
    """Quantise a matrix whose channels lie along `axis`."""
    channels = np.moveaxis(weight.array(), axis, 0)
    pieces = [
        quantise(np.ascontiguousarray(channels[rows].T, np.float32), bits, BLOCK)
        for rows in row_ranges(channels)
    ]
    data, scales, zeros = (np.concatenate(parts) for parts in zip(*pieces, strict=True))
    parts = data, scales.astype(channels.dtype), zeros
    return Blocks(*(file.store(part, "", weight.tensor) for part in parts))


def activation_grid(low: float, high: float) -> tuple[float, int]:
    """Return the scale and the zero point that span a range with uint8. Zero stays exact."""
    low, high = min(low, 0), max(high, 0)
    scale = float(np.float32((high - low) / 255)) or 1.0
    return scale, min(round(-low / scale), 255)

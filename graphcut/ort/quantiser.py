"""onnxruntime's block quantiser, whose layout its kernels read. It runs in the child process."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphcut.ort.native import ort


def quantise_blocks(matrix: Any, bits: int, block: int) -> tuple[Any, Any, Any]:
    """Return MatMulNBits' data, scales and zero points for a float32 matrix, a row a column."""
    rows, columns = matrix.shape
    blocks = -(-rows // block)
    data = np.zeros((columns, blocks, block * bits // 8), np.uint8)
    scales = np.zeros((columns, blocks), np.float32)
    zeros = np.zeros((columns, -(-blocks * bits // 8)), np.uint8)
    padded = np.ascontiguousarray(np.pad(matrix, ((0, blocks * block - rows), (0, 0))))
    quantise = getattr(ort().capi._pybind_state, f"quantize_matmul_{bits}bits")
    quantise(data, padded, scales, zeros, block, columns, rows, False)
    return data, scales, zeros

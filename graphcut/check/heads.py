"""What `--append` promises, in numpy. It shares no code with the nodes that are appended."""

from __future__ import annotations

import numpy as np

from graphcut.ir.arrays import Array
from graphcut.ir.edits import Append, Suppress
from graphcut.ort.sessions import Values

#: As in torch: a shorter vector is divided by this, so that zeros stay zeros.
_LEAST_NORM = 1e-12


def appended(step: Append, value: Array, feeds: Values) -> Values:
    """Return the output, and for `topk` its indices too."""
    axis = step.axis
    if step.op == "argmax":
        return {step.output: np.asarray(value.argmax(axis), np.int64)}
    if step.op == "topk":
        if value.shape[axis] < step.k:
            raise ValueError(f"'{step.output}' has fewer than {step.k} elements")
        order = np.argsort(-value.astype(np.float64), axis, kind="stable")
        top = order.take(range(step.k), axis).astype(np.int64)
        return {step.output: np.take_along_axis(value, top, axis), step.indices: top}
    x = value.astype(np.promote_types(value.dtype, np.float32))
    if step.op == "softmax":
        powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
        result = powers / powers.sum(axis, keepdims=True)
    elif step.op == "sigmoid":
        result = 1 / (1 + np.exp(-x))
    elif step.op == "l2":
        result = x / np.maximum(np.sqrt((x * x).sum(axis, keepdims=True)), _LEAST_NORM)
    else:
        result = _pooled(step, x, feeds)
    return {step.output: np.asarray(result, value.dtype)}


def _pooled(step: Append, x: Array, feeds: Values) -> Array:
    """A row that is masked altogether gives zeros."""
    mask = np.ones(x.shape[: step.axis + 1], bool) if step.mask is None else feeds[step.mask] != 0
    if mask.shape != x.shape[: step.axis + 1] or not x.size:
        raise ValueError(f"'{step.output}' is empty, or is not as long as its mask")
    result = np.zeros(mask.shape[:-1] + x.shape[mask.ndim :], x.dtype)
    for row in np.ndindex(mask.shape[:-1]):
        if len(kept := x[row][mask[row]]):
            match step.op:
                case "mean-pool":
                    result[row] = kept.mean(0, np.float64)
                case "max-pool":
                    result[row] = kept.max(0)
                case _:
                    result[row] = kept[0 if step.op == "first-pool" else -1]
    return result


def suppressed(step: Suppress, values: Values) -> Array:
    """Return each image's detections, the best first, and then rows of zeros."""
    table = values[step.output].astype(np.float32)
    table = table.transpose(0, 2, 1) if step.transposed else table
    if step.boxes is None:
        boxes, table = table[..., :4], table[..., 4:]
    else:
        boxes = values[step.boxes].astype(np.float32).reshape(*table.shape[:2], 4)
    if not (table.size and np.isfinite(table).all() and np.isfinite(boxes).all()):
        raise ValueError("there are no boxes, or some are not finite")
    if step.objectness:
        table = table[..., 1:] * table[..., :1]
    first = int(step.background == "first")
    table = table[..., first : -1 if step.background == "last" else None]
    if step.centred:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = np.concatenate([centres - halves, centres + halves], -1)
    result = np.zeros((len(table), min(step.limit, table.shape[1]), 6), np.float32)
    for image, (corners, scores) in enumerate(zip(boxes, table, strict=True)):
        best, classes = scores.max(-1), scores.argmax(-1)
        for rank, box in enumerate(_greedy(step, corners, best, classes)):
            result[image, rank] = *corners[box], best[box], classes[box] + first
    return result


def _greedy(step: Suppress, corners: Array, scores: Array, classes: Array) -> list[int]:
    low = np.minimum(corners[:, :2], corners[:, 2:])
    high = np.maximum(corners[:, :2], corners[:, 2:])
    areas = (high - low).prod(-1)
    waiting = np.argsort(-scores, kind="stable")
    waiting = waiting[scores[waiting] > np.float32(step.score)]
    kept: list[int] = []
    while waiting.size and len(kept) < step.limit:
        box, waiting = waiting[0], waiting[1:]
        kept.append(box)
        sides = np.minimum(high[box], high[waiting]) - np.maximum(low[box], low[waiting])
        shared = np.maximum(sides, 0).prod(-1)
        overlaps = shared / (areas[box] + areas[waiting] - shared) > np.float32(step.iou)
        waiting = waiting[~(overlaps & (step.agnostic | (classes[waiting] == classes[box])))]
    return kept

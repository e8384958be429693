"""Folding an input's channel order, mean and deviation into the weights of the layers that read it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphcut.ir import walk
from graphcut.ir.arrays import Array, tensor_of, to_array
from graphcut.ir.edits import Adapt
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.stored import loaded, tensor_bytes

#: A larger weight is not read, which keeps `edit` as fast as a copy.
_MOST_BYTES = 64 << 20
#: A mean of more deviations than this would cancel with the folded bias, and cost digits.
_MOST_OFFSET = 8


class _Layer(NamedTuple):
    node: pb.NodeProto
    weight: Array
    #: The weight's axis that runs over the input's channels.
    axis: int
    #: None if it has no place for a bias, or pads with zeros that the mean must not shift.
    bias: Array | None


def folded(model: Model, step: Adapt) -> tuple[Model, Adapt, str]:
    """Return the model, what is left of the step for nodes to do, and a remark."""
    if not (step.reverse or step.mean or step.std) or step.old not in ("float32", "float64"):
        return model, step, ""
    if not (layers := _layers(model, step)):
        return model, step, ""
    order = slice(None, None, -1 if step.reverse else 1)
    mean, std = np.array(step.mean or [0.0]), np.array(step.std or [1.0])
    shifts = bool(step.mean) and all(layer.bias is not None for layer in layers)
    shifts = shifts and bool(np.all(np.abs(mean) <= _MOST_OFFSET * np.abs(std)))
    edit = Rewriter(model)
    for node, weight, axis, bias in layers:
        shape = [-1 if at == axis else 1 for at in range(weight.ndim)]
        scaled = weight.swapaxes(0, axis)[order].swapaxes(0, axis) / std.reshape(shape)
        arrays = {1: scaled}
        if shifts and bias is not None:
            summed = tuple(at for at in range(weight.ndim) if at != 1 - axis)
            arrays[2] = bias - (scaled * mean.reshape(shape)).sum(summed)
        changed = edit.change(node)
        changed.input.extend([""] * (max(arrays) + 1 - len(node.input)))
        for position, array in arrays.items():
            name = edit.fresh(f"{changed.input[position] or node.input[1] + '_bias'}_folded")
            edit.add_weight(tensor_of(array.astype(weight.dtype), name))
            changed.input[position] = name
    done = ["channel order"] * step.reverse + ["mean"] * shifts + ["deviation"] * bool(step.std)
    remark = f"folded the {' and '.join(done)} of {step.name} into its first layer"
    if not done:
        return model, step, ""
    rest = replace(step, reverse=False, std=[], mean=[] if shifts else step.mean)
    return edit.finish(), rest, remark


def _layers(model: Model, step: Adapt) -> list[_Layer] | None:
    """Return the readers of the input, if each is linear in it with weights that can be changed."""
    index, layers = model.index, []
    readers = index.dag.readers[index.ids[step.name]]
    declared = next(value for value in model.graph.input if value.name == step.name)
    rank = len(declared.type.tensor_type.shape.dim)
    channels = step.perm[step.channels] if step.perm else step.channels
    per_channel = step.reverse or max(len(step.mean), len(step.std)) > 1
    for node in (index.nodes[number] for number in readers):
        if op_of(node).reads_shape:
            continue
        if not walk.is_op(node, "Conv", "Gemm", "MatMul") or step.name in node.input[1:]:
            return None
        weight = _constant(model, node.input[1])
        bias = _constant(model, node.input[2]) if walk.has_input(node, 2) else np.zeros(())
        if (
            weight is None
            or walk.attribute(node, "group", 1) != 1
            or walk.attribute(node, "transA")
        ):
            return None
        if node.op_type == "Conv":
            same = walk.attribute(node, "auto_pad", "NOTSET").startswith("SAME")
            pads = any(walk.attribute(node, "pads", ())) or (same and max(weight.shape[2:]) > 1)
            axis, read, bias = 1, 1, None if pads else bias
        else:
            plain = walk.attribute(node, "alpha", 1) == walk.attribute(node, "beta", 1) == 1
            axis, read = walk.attribute(node, "transB", 0), rank - 1
            bias = bias if node.op_type == "Gemm" and plain else None
        if (per_channel and channels != read) or (node.op_type != "Conv" and weight.ndim != 2):
            return None
        layers.append(_Layer(node, weight, axis, bias))
    return layers


def _constant(model: Model, name: str) -> Array | None:
    index = model.index
    if name in {value.name for value in model.feedable}:
        return None
    if (producer := index.dag.producer[index.ids[name]]) >= 0:
        tensor = walk.constant_tensor(index.nodes[producer])
    else:
        tensor = next((each for each in model.graph.initializer if each.name == name), None)
    small = tensor is not None and tensor_bytes(tensor) <= _MOST_BYTES
    return to_array(loaded(tensor)) if tensor is not None and small else None

"""Nodes that keep the rows where they are once an operand or an attribute is mended."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from graphcut.ir import walk
from graphcut.ir.arrays import Array
from graphcut.ir.builder import END, Builder, set_attributes
from graphcut.ir.dims import Dim, multiply, quotient, unexplained
from graphcut.ir.ops.registry import CONTRIB, Registry
from graphcut.ir.ops.shapes.rule import operand
from graphcut.ir.proto import pb
from graphcut.ir.values import UNKNOWN
from graphcut.passes.edit.batch.patch import Assumption, Patch, has_equal_rows
from graphcut.passes.edit.batch.rows import (
    MIXES_ROWS,
    STACKED,
    BatchError,
    Dims,
    Rows,
    Size,
    vector,
)

#: A rule returns whether it applied. One that did not has changed nothing.
RULES = Registry[Callable[[Patch], bool]]()
rule = RULES.enter

_WHERE_OPSET = 9


def _with_entry(patch: Patch, new: Builder, shape: str, length: int, at: int, size: Size) -> str:
    """Return a shape with another size at one place."""
    shared = patch.scope.shared
    place = shared.constant(np.arange(length) == at, pb.TensorProto.BOOL)
    return new.add("Where", place, shared.vector([size]) if isinstance(size, int) else size, shape)


@rule("Shape Size")
def _shape(patch: Patch) -> bool:
    node, scope = patch.node, patch.scope
    span = slice(walk.attribute(node, "start", 0), walk.attribute(node, "end"))
    dims, rows = patch.dims(0), patch.rows[0]
    axes = range(len(dims))[span]
    is_static = all(isinstance(dims[axis], int) for axis in axes)
    if (
        node.op_type == "Shape"
        and rows != STACKED
        and not is_static
        and patch.opset >= _WHERE_OPSET
    ):
        if rows.axis in axes:
            old, at = patch.old_size(0, rows.axis), axes.index(rows.axis)
            patch.then(
                0, lambda shape: _with_entry(patch, patch.after.new, shape, len(axes), at, old)
            )
        return True
    sizes = [patch.old_size(0, axis) for axis in axes]
    new = scope.edit.replace(node)
    if node.op_type == "Shape":
        vector(new, sizes, node.output[0])
    else:
        new.add("ReduceProd", vector(new, [1, *sizes]), output=node.output[0], keepdims=0)
    return True


@rule("CastLike")
def _cast_like(patch: Patch) -> bool:
    if 0 in patch.rows:
        patch.scope.rows[patch.node.output[0]] = patch.rows[0]
    return True


@rule("Flatten")
def _flatten(patch: Patch) -> bool:
    dims, rows = patch.dims(0), patch.rows[0]
    split = walk.attribute(patch.node, "axis", 1)
    split += len(dims) * (split < 0)
    if rows == STACKED or (split == 0 and patch.scope.size == 1):
        patch.move(0, STACKED)
        set_attributes(patch.copy, axis=split + 1)
        patch.gives(Rows(0))
    else:
        start = split if rows.axis >= split else 0
        patch.gives(Rows(int(rows.axis >= split), multiply(*dims[start : rows.axis], rows.outer)))
    return True


def _place(before: Dim, size: int, dims: Dims, target: list[Size]) -> Rows | None:
    """Return the axis of a new shape that has the rows, if `before` elements lie outside them."""
    found = []
    for axis, dim in enumerate(dims):
        outer = quotient([before], dims[:axis])
        if outer is not None and quotient([dim], [outer, size]) is not None:
            found.append(Rows(axis, outer))

    # A batch of 1 at the border of two axes could be in either, and both are right.
    def unusual(rows: Rows) -> tuple[bool, ...]:
        is_last = rows.axis == len(dims) - 1
        return dims[rows.axis] != size, target[rows.axis] != -1, is_last, rows.outer != 1

    return min(found, key=unusual, default=None)


@rule("Reshape")
def _reshape(patch: Patch) -> bool:
    patch.only(0)
    if patch.opset < 5:
        return False
    old, dims, rows, size = patch.dims(0), patch.result_dims, patch.rows[0], patch.scope.size
    target = patch.entries(1)
    before = 1 if rows == STACKED else multiply(*old[: rows.axis], rows.outer)
    found = _place(before, size, dims, target)
    if found is None and before == 1 and size != 1 and dims and unexplained(dims[0]):
        found, name = Rows(0), patch.node.output[0]
        fact = patch.scope.facts[name]
        whole = Assumption(name, fact, lambda value: len(value) % size == 0, patch.node, MIXES_ROWS)
        patch.scope.assumptions.append(whole)
    if found is None or (rows == STACKED and dims[found.axis] != 1):
        patch.move(0, STACKED)
        found = STACKED
    copies = not walk.attribute(patch.node, "allowzero")
    # A shape that is computed stays, with one entry changed.
    is_computed = any(not isinstance(dim, int) for at, dim in enumerate(dims) if at != found.axis)
    if is_computed and found != STACKED and 0 not in target and patch.opset >= _WHERE_OPSET:
        if target[found.axis] != -1:
            mover, shape = patch.before, patch.node.input[1]
            entry = mover.new_size(target[found.axis])
            patch.copy.input[1] = _with_entry(patch, mover.new, shape, len(dims), found.axis, entry)
        patch.gives(found)
        return True
    for axis, dim in enumerate(dims):
        if isinstance(dim, int) and (dim or not copies):
            target[axis] = dim
        elif target[axis] == 0 and copies:
            target[axis] = patch.old_size(0, axis)
    if found == STACKED:
        target.insert(0, 1)
    axis = max(found.axis, 0)
    others = target[:axis] + target[axis + 1 :]
    if all(isinstance(other, int) and other > 0 for other in others):
        target[axis] = -1
    elif target[axis] != -1:
        target[axis] = patch.before.new_size(target[axis])
    patch.set_entries(1, target)
    patch.gives(found)
    return True


@rule("Expand")
def _expand(patch: Patch) -> bool:
    patch.only(0)
    old, dims, rows = patch.dims(0), patch.result_dims, patch.rows[0]
    target, from_end = patch.entries(1), rows.axis - len(old)
    if rows == STACKED or (old[from_end] == 1 and dims[from_end] != 1):
        patch.move(0, STACKED)
        if missing := len(dims) - len(old):
            new = patch.before.new
            patch.copy.input[0] = new.with_axes(
                "Unsqueeze", patch.copy.input[0], range(1, missing + 1)
            )
        patch.gives(STACKED)
        return True
    if len(target) >= -from_end and target[from_end] != 1:
        target[from_end] = 1
        patch.set_entries(1, target)
    patch.gives(Rows(len(dims) + from_end, rows.outer))
    return True


@rule("Tile")
def _tile(patch: Patch) -> bool:
    patch.only(0)
    rows, repeats = patch.rows[0], patch.scope.facts[patch.node.input[1]].content
    if rows == STACKED or not repeats or (patch.scope.size == 1 and repeats[rows.axis] != 1):
        return False
    patch.gives(Rows(rows.axis, multiply(repeats[rows.axis], rows.outer)))
    return True


@rule("Slice")
def _slice(patch: Patch) -> bool:
    """Some exporters spell out that all of the batch is kept."""
    patch.only(0)
    node, rows, old = patch.node, patch.rows[0], patch.dims(0)
    if rows == STACKED or old[rows.axis] != patch.result_dims[rows.axis]:
        return False
    given = [patch.scope.facts.get(name, UNKNOWN) for name in node.input]
    starts = operand(node, given, 1, "starts") or ()
    axes = operand(node, given, 3, "axes", range(len(starts))) or ()
    steps = operand(node, given, 4, "steps", [1] * len(starts)) or ()
    at = [n for n, axis in enumerate(axes) if axis in (rows.axis, rows.axis - len(old))]
    if not at or starts[at[0]] != 0 or steps[at[0]] != 1:
        return False
    ends = patch.entries(2) if patch.opset >= 10 else walk.attribute(node, "ends")
    ends[at[0]] = END
    if patch.opset < 10:
        set_attributes(patch.copy, ends=ends)
    else:  # the lists must all have one type
        for position in patch.operands[1:]:
            patch.set_entries(position, ends if position == 2 else patch.entries(position))
    patch.gives(rows)
    return True


@rule("GatherND")
def _gather_nd(patch: Patch) -> bool:
    """An attention mask is often read with indices that start with the number of their row."""
    data, indices, size = patch.dims(0), patch.dims(1), patch.scope.size
    if set(patch.rows.values()) != {Rows(0)} or len(indices) < 2 or data[0] != indices[0]:
        return False
    if walk.attribute(patch.node, "batch_dims", 0):
        patch.move(0, Rows(0))
        patch.move(1, Rows(0))
    elif patch.rows.keys() == {0} and data[0] == size and indices[-1] != 1 and patch.opset >= 12:
        name, mover = patch.node.input[1], patch.before
        rest = mover.new.slice(name, [0, 1], [1, END], [0, len(indices) - 1])
        patch.copy.input[1] = mover.tiled(rest, len(indices), 0)
        set_attributes(patch.copy, batch_dims=1)
        if size != 1:
            own = partial(_starts_with_own_row, size=size)
            patch.scope.assumptions.append(
                Assumption(name, patch.scope.facts[name], own, patch.node)
            )
    else:
        return False
    patch.gives(Rows(0))
    return True


def _starts_with_own_row(indices: Array, size: int) -> bool:
    own = (indices[..., 0].reshape(size, -1) == np.arange(size)[:, None]).all()
    return bool(own) and has_equal_rows(indices[..., 1:], Rows(0), size)


@rule("Resize")
def _resize(patch: Patch) -> bool:
    """With `axes`, the others are left alone. Without, its tiling rule applies."""
    patch.only(0)
    rows, axes = patch.rows[0], walk.attribute(patch.node, "axes")
    if not axes or rows == STACKED or rows.axis in (axis % len(patch.dims(0)) for axis in axes):
        return False
    patch.gives(rows)
    return True


@rule("DFT")
def _fourier(patch: Patch) -> bool:
    patch.only(0)
    if in_place := patch.rows[0].axis == 0 and len(patch.dims(0)) > 2:
        given = [patch.scope.facts.get(name, UNKNOWN) for name in patch.node.input]
        axis = operand(patch.node, given, 2, "axis", 1)
        in_place = not {0, -len(patch.dims(0)), None}.intersection(np.ravel(axis))
    if in_place:
        patch.gives(patch.rows[0])
    return in_place


@rule("SplitToSequence")
def _split_to_sequence(patch: Patch) -> bool:
    """The rows of a sequence are those of each of its tensors."""
    patch.only(0)
    rows, axis = patch.rows[0], walk.attribute(patch.node, "axis", 0) % len(patch.dims(0))
    if rows == STACKED or rows.axis == axis:
        return False
    drops = not (walk.has_input(patch.node, 1) or walk.attribute(patch.node, "keepdims", 1))
    patch.gives(Rows(rows.axis - (drops and axis < rows.axis), rows.outer))
    return True


@rule("SequenceAt")
def _sequence_at(patch: Patch) -> bool:
    patch.only(0)
    patch.gives(patch.rows[0])
    return True


@rule("OneHot")
def _one_hot(patch: Patch) -> bool:
    patch.only(0)
    rows, added = patch.rows[0], walk.attribute(patch.node, "axis", -1) % len(patch.result_dims)
    if rows != STACKED:
        patch.gives(Rows(rows.axis + (added <= rows.axis), rows.outer))
    return rows != STACKED


@rule(
    "DynamicQuantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul", walk.ONNX_DOMAINS + CONTRIB
)
def _one_scale(patch: Patch) -> bool:
    raise BatchError("quantises all rows with one scale, so each would change the others")


@rule("Compress ConstantOfShape NonMaxSuppression NonZero Range Unique")
def _sized_by_values(patch: Patch) -> bool:
    raise BatchError("gives each row a result of another size")

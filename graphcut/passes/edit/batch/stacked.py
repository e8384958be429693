"""Nodes that act along a batch axis of 1, rewritten to act behind a further first axis.

These are the batching rules of `vmap`. Each stacks the operands, and shifts the node's axes by one.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Iterable

from graphcut.ir import walk
from graphcut.ir.builder import set_attributes
from graphcut.ir.ops import op_of
from graphcut.ir.ops.registry import BROADCASTING, REDUCTIONS, Registry
from graphcut.ir.proto import pb
from graphcut.passes.edit.batch.patch import Patch
from graphcut.passes.edit.batch.rows import STACKED, BatchError, vector

_RULES = Registry[Callable[[Patch], None]]()
rule = _RULES.enter

#: The axis that each op has by default.
_DEFAULT_AXIS = {
    **dict.fromkeys("ArgMax ArgMin Concat GatherElements ScatterElements Split".split(), 0),
    **dict.fromkeys("LayerNormalization LpNormalization OneHot RMSNormalization TopK".split(), -1),
    **dict.fromkeys("Hardmax LogSoftmax SimplifiedLayerNormalization Softmax".split(), -1),
}
#: Every elementwise op with one operand shares its tiling rule with this.
_UNARY = op_of(pb.NodeProto(op_type="Abs")).tile


def by_stacking(patch: Patch) -> bool:
    node = patch.node
    stacking = _unary if op_of(node).tile is _UNARY else _RULES.get((node.domain, node.op_type))
    if stacking:
        stacking(patch)
        patch.gives(STACKED)
    return stacking is not None


def _shifted(axes: Iterable[int]) -> list[int]:
    return [axis + (axis >= 0) for axis in axes]


def _stack(patch: Patch, *positions: int) -> None:
    patch.only(*positions)
    for position in positions:
        patch.move(position, STACKED)


def _unsqueeze(patch: Patch, position: int, axes: Iterable[int]) -> None:
    if axes := list(axes):
        operand = patch.copy.input[position]
        patch.copy.input[position] = patch.before.new.with_axes("Unsqueeze", operand, axes)


def _numbers(patch: Patch, position: int, attribute: str = "axes") -> list[int] | None:
    """Return a list that is an operand or an attribute, if it is given."""
    if not walk.has_input(patch.node, position):
        return walk.attribute(patch.node, attribute)  # type: ignore[no-any-return]
    if not (fact := patch.scope.facts[patch.node.input[position]]).exact:
        raise BatchError("takes its axes from a value that is not constant")
    return list(fact.content or ())


def _set_axes(patch: Patch, axes: Iterable[int], operand_from: int) -> None:
    if patch.opset < operand_from:
        set_attributes(patch.copy, axes=_shifted(axes))
    else:
        patch.set_entries(1, _shifted(axes))


@rule("Trilu")
def _unary(patch: Patch) -> None:
    _stack(patch, 0)


@rule(BROADCASTING)
def _broadcasting(patch: Patch) -> None:
    if patch.opset < 7:
        raise BatchError("broadcasts as opsets before 7 do")
    for position in patch.rows:
        patch.move(position, STACKED)
        _unsqueeze(
            patch, position, range(1, 1 + len(patch.result_dims) - len(patch.dims(position)))
        )


@rule(" ".join(_DEFAULT_AXIS))
def _one_axis(patch: Patch) -> None:
    op = patch.node.op_type
    _stack(patch, *patch.operands if op == "Concat" or op.endswith("Elements") else [0])
    flattens = op.endswith("max") and patch.opset < 13
    axis = walk.attribute(patch.node, "axis", 1 if flattens else _DEFAULT_AXIS[op])
    set_attributes(patch.copy, axis=_shifted([axis])[0])


@rule("CumSum")
def _cumulative_sum(patch: Patch) -> None:
    _stack(patch, 0)
    patch.copy.input[1] = patch.before.new.constant(_shifted(_numbers(patch, 1) or ())[0])


@rule(REDUCTIONS)
def _reduction(patch: Patch) -> None:
    _stack(patch, 0)
    axes, rank = _numbers(patch, 1), len(patch.dims(0))
    if not axes and walk.attribute(patch.node, "noop_with_empty_axes"):
        return
    if not rank:  # no axes would mean all of them
        _unsqueeze(patch, 0, [1])
        set_attributes(patch.copy, keepdims=0)
    _set_axes(patch, axes or range(rank or 1), 13 if patch.node.op_type == "ReduceSum" else 18)


@rule("Squeeze Unsqueeze")
def _squeeze(patch: Patch) -> None:
    _stack(patch, 0)
    dims, axes = patch.dims(0), _numbers(patch, 1)
    if not axes and not all(isinstance(dim, int) for dim in dims):
        raise BatchError("squeezes all axes of 1, and which those are is not known")
    if axes := axes or [axis for axis, dim in enumerate(dims) if dim == 1]:
        _set_axes(patch, axes, 13)
    else:
        patch.copy.op_type = "Identity"
        del patch.copy.input[1:], patch.copy.attribute[:]


@rule("Transpose")
def _transpose(patch: Patch) -> None:
    _stack(patch, 0)
    perm = walk.attribute(patch.node, "perm") or reversed(range(len(patch.dims(0))))
    set_attributes(patch.copy, perm=[0, *_shifted(perm)])


@rule("Tile")
def _tile(patch: Patch) -> None:
    _stack(patch, 0)
    patch.set_entries(1, [1, *patch.entries(1)])


@rule("Slice")
def _slice(patch: Patch) -> None:
    _stack(patch, 0)
    if patch.opset < 10:
        axes = _numbers(patch, 3) or range(len(walk.attribute(patch.node, "starts")))
        set_attributes(patch.copy, axes=_shifted(axes))
        return
    lists = {position: patch.entries(position) for position in patch.operands[1:]}
    lists[3] = [*_shifted(_numbers(patch, 3) or range(len(lists[1])))]
    for position in sorted(lists):  # all in int64, as they must have one type
        patch.set_entries(position, lists[position])


@rule("Pad")
def _pad(patch: Patch) -> None:
    _stack(patch, 0)
    if axes := _numbers(patch, 3):
        patch.set_entries(3, _shifted(axes))
        return
    pads = patch.entries(1) if patch.opset >= 11 else walk.attribute(patch.node, "pads")
    pads = [0, *pads[: len(pads) // 2], 0, *pads[len(pads) // 2 :]]
    if patch.opset >= 11:
        patch.set_entries(1, pads)
    else:
        set_attributes(patch.copy, pads=pads)


@rule("MatMul")
def _matmul(patch: Patch) -> None:
    left, right = (len(patch.dims(at)) for at in (0, 1))
    rank = max(left, right, 2)
    for position in patch.rows:
        patch.move(position, STACKED)
    if left == 1 and right == 2 and 1 not in patch.rows:  # the rows make the vector a matrix
        return
    # Make a matrix of each vector, and give the operands with rows the rank of the result.
    for position, own in enumerate((left, right)):
        has_rows = position in patch.rows
        _unsqueeze(patch, position, [has_rows + position] * (own == 1))
        _unsqueeze(patch, position, range(1, 1 + rank - max(own, 2)) if has_rows else ())
    if added := [rank - 1] * (left == 1) + [rank] * (right == 1):
        patch.then(0, lambda product: patch.after.new.with_axes("Squeeze", product, added))


@rule("Einsum")
def _einsum(patch: Patch) -> None:
    equation = walk.attribute(patch.node, "equation").replace(" ", "")
    inputs, arrow, output = equation.partition("->")
    free = [letter for letter in string.ascii_lowercase if letter not in equation]
    if not (arrow and free):
        raise BatchError("has an equation that does not spell out its result")
    _stack(patch, *patch.rows)
    terms = [free[0] * (at in patch.rows) + term for at, term in enumerate(inputs.split(","))]
    set_attributes(patch.copy, equation=f"{','.join(terms)}->{free[0]}{output}")


def _needs_batch_dims(patch: Patch) -> None:
    if patch.opset < 12:
        raise BatchError("needs the GatherND of opset 12; `graphcut convert --opset 13` gives that")


@rule("Gather")
def _gather(patch: Patch) -> None:
    rank, count = len(patch.dims(0)), len(patch.dims(1))
    axis = walk.attribute(patch.node, "axis", 0) % rank
    _stack(patch, *patch.rows)
    if 1 not in patch.rows:
        set_attributes(patch.copy, axis=axis + 1)
    elif 0 not in patch.rows:
        patch.then(0, lambda found: patch.after.transposed(found, rank + count, axis, 0))
    else:  # each row has indices into its own data
        _needs_batch_dims(patch)
        mover, node = patch.before, patch.copy
        node.input[0] = mover.transposed(node.input[0], rank + 1, axis + 1, 1)
        node.input[1] = mover.new.add("Cast", node.input[1], to=pb.TensorProto.INT64)
        _unsqueeze(patch, 1, [count + 1])
        node.op_type = "GatherND"
        set_attributes(node, axis=None, batch_dims=1)
        # The axes of the indices come first in the result, and belong where the gathered one was.
        picked, rest = list(range(1, count + 1)), list(range(count + 1, count + rank))
        if (perm := [0, *rest[:axis], *picked, *rest[axis:]]) != sorted(perm):
            patch.then(0, lambda found: patch.after.new.add("Transpose", found, perm=perm))


@rule("GatherND")
def _gather_nd(patch: Patch) -> None:
    _needs_batch_dims(patch)
    _stack(patch, 0, 1)
    set_attributes(patch.copy, batch_dims=walk.attribute(patch.node, "batch_dims", 0) + 1)


@rule("ScatterND")
def _scatter_nd(patch: Patch) -> None:
    """Put the number of its row before each index."""
    _stack(patch, 0, 1, 2)
    new, count, rank = patch.before.new, patch.scope.count, len(patch.dims(1))
    limit = new.with_axes("Squeeze", count, [0])
    numbers = new.add("Range", new.constant(0), limit, new.constant(1))
    sizes = [patch.old_size(1, axis) for axis in range(rank - 1)]
    column = new.with_axes("Unsqueeze", numbers, range(1, rank + 1))
    column = new.add("Expand", column, vector(new, [1, *sizes, 1]))
    patch.copy.input[1] = new.add("Concat", column, patch.copy.input[1], axis=-1)

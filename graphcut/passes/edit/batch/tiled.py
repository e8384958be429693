"""Nodes that treat the slices along some axis each by itself, and so take any number of rows there."""

from __future__ import annotations

from collections.abc import Iterator

from graphcut.analysis.tilings import tilings_of
from graphcut.ir import walk
from graphcut.ir.ops.registry import CONTRIB
from graphcut.ir.ops.tiling import Tiling
from graphcut.ir.proto import pb
from graphcut.ir.values import UNKNOWN
from graphcut.passes.edit.batch.patch import Patch, is_pointwise
from graphcut.passes.edit.batch.rows import (
    Rows,
)

_ML = ("ai.onnx.ml",)
#: Ops that have no tiling rule, with the operands whose first axis is the batch, as the results' is.
_BATCH_FIRST = {
    (domain, name): positions
    for names, domains, positions in (
        ("Col2Im STFT", walk.ONNX_DOMAINS, (0,)),
        ("GridSample", walk.ONNX_DOMAINS + CONTRIB, (0, 1)),
        ("DeformConv", walk.ONNX_DOMAINS, (0, 2, 4)),
        ("BiasSplitGelu GroupNorm NhwcConv NhwcMaxPool QLinearGlobalAveragePool", CONTRIB, (0,)),
        ("BiasAdd", CONTRIB, (0, 2)),
        ("EmbedLayerNormalization", CONTRIB, (0, 1, 7)),
        ("Binarizer Imputer LabelEncoder Normalizer OneHotEncoder Scaler", _ML, (0,)),
        ("LinearClassifier LinearRegressor SVMClassifier SVMRegressor", _ML, (0,)),
        ("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor", _ML, (0,)),
    )
    for domain in domains
    for name in names.split()
}


def recurrent_axes(node: pb.NodeProto) -> tuple[dict[int, int], dict[int, int]]:
    """Return the batch axis of each input and output, if the node is a recurrent layer."""
    if not walk.is_op(node, "GRU", "LSTM", "RNN"):
        return {}, {}
    if walk.attribute(node, "layout", 0):
        return dict.fromkeys((0, 4, 5, 6), 0), dict.fromkeys(range(3), 0)
    return {0: 1, 4: 0, 5: 1, 6: 1}, {0: 2, 1: 1, 2: 1}


def _tilings(patch: Patch) -> Iterator[Tiling]:
    """Yield the ways in which the node treats the slices along an axis each by itself."""
    node, facts = patch.node, patch.scope.facts
    inputs, outputs = recurrent_axes(node)
    if (first := _BATCH_FIRST.get((node.domain, node.op_type))) and len(patch.dims(0)) > 1:
        inputs, outputs = dict.fromkeys(first, 0), dict.fromkeys(range(len(node.output)), 0)
    if inputs:
        yield Tiling({at: inputs[at] for at in patch.operands if at in inputs}, outputs)
    known = {name: facts.get(name, UNKNOWN) for name in (*node.input, *node.output)}
    # A tiling leaves out an operand that it takes to be broadcast, so hide the 1s of those with rows.
    hidden = dict(known)
    for at in patch.rows:
        dims = tuple("rows" if dim == 1 else dim for dim in patch.dims(at))
        hidden[node.input[at]] = known[node.input[at]]._replace(dims=dims)
    for given in (hidden, known):
        yield from filter(is_pointwise, tilings_of(node, given, patch.opset))


def _usable(patch: Patch, tiling: Tiling) -> bool:
    """Say whether a tiling slices all that has rows, and broadcasts none of it."""
    sizes = {patch.dims(at)[axis] for at, axis in tiling.inputs.items()}
    numbers = {size for size in sizes if isinstance(size, int)}
    # An axis with several rows is never 1, so it cannot be broadcast, whatever its size.
    several = patch.scope.size > 1 and patch.rows.keys() == tiling.inputs.keys()
    return (
        patch.rows.keys() <= tiling.inputs.keys()
        and all(at in tiling.outputs for at, name in enumerate(patch.node.output) if name)
        and (len(sizes) == 1 or not numbers or (several and len(numbers) == 1))
    )


def by_tiling(patch: Patch, may_move: bool) -> bool:
    """Follow a tiling along the rows or, with `may_move`, move the rows to the axis of one."""
    outer = next(iter(patch.rows.values())).outer
    for tiling in _tilings(patch):
        if not _usable(patch, tiling):
            continue
        in_place = all(rows == (tiling.inputs[at], outer) for at, rows in patch.rows.items())
        if not (in_place or may_move):
            continue
        outer = outer if in_place else 1
        for at, axis in tiling.inputs.items():
            patch.move(at, Rows(axis, outer))
        if tiling.target is not None:
            sizes, axis = patch.entries(tiling.target), tiling.outputs[0]
            sizes[axis] = patch.before.new_size(sizes[axis])
            patch.set_entries(tiling.target, sizes)
        for at, axis in tiling.outputs.items():
            patch.gives(Rows(axis, outer), at)
        return True
    return False

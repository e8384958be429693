"""The nodes of `--append`."""

from __future__ import annotations

from graphcut.errors import InputError
from graphcut.ir.builder import END, Builder, opset_of
from graphcut.ir.dims import Dim
from graphcut.ir.edits import Append, Suppress
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.edit.common import (
    Change,
    declaration,
    output_named,
    put_outputs,
    signature_of,
    stated_dims,
)
from graphcut.passes.pipeline import PassContext

_T = pb.TensorProto
#: The opsets that the nodes need: for Max that broadcasts, Where, CumSum and ScatterND.
_OPSETS = {"l2": 8, "mean-pool": 9, "max-pool": 9, "first-pool": 11, "last-pool": 11, "nms": 11}
#: A vector that is shorter than this is divided by it, as in torch.
_LEAST_NORM = 1e-12


def _from_opset(model: Model, opset: int, context: PassContext) -> Model:
    if opset_of(model.proto) >= opset:
        return model
    from graphcut.passes.convert.opset import at_opset

    context.warn(f"the opset was raised to {max(_OPSETS.values())}, which the appended op needs")
    return at_opset(model, max(_OPSETS.values()), context)


def _cast(new: Builder, value: str, old: int, to: int) -> str:
    return value if old == to else new.add("Cast", value, to=to)


def append(model: Model, step: Append, context: PassContext) -> Model:
    model = _from_opset(model, _OPSETS.get(step.op, 1), context)
    old, signature = output_named(model, step.output), signature_of(model)
    fact, edit = signature[step.output], Rewriter(model)
    dims, element, axis = stated_dims(old, fact), fact.element, step.axis
    if (step.op != "sigmoid" and not 0 <= axis < len(dims or ())) or step.mask not in (
        None,
        *signature,
    ):
        raise InputError(f"the output '{step.output}' has another rank, or no mask")
    new, sizes = edit.append(f"{step.output}/"), list(dims or ())
    # Sums of halves overflow, and few runtimes sort integers.
    work = element if element == _T.DOUBLE and new.opset >= 13 else _T.FLOAT
    work = element if element in (_T.INT32, _T.INT64) and new.opset >= 13 else work
    x, more = _cast(new, step.output, element, work), []
    match step.op:
        case "sigmoid":
            value = new.add("Sigmoid", x)
        case "softmax":
            value = _softmax(new, x, len(sizes), axis)
        case "l2":
            squares = new.with_axes("ReduceSum", new.add("Mul", x, x), [axis])
            norm = new.add("Max", new.add("Sqrt", squares), new.constant(_LEAST_NORM, work))
            value = new.add("Div", x, norm)
        case "argmax":
            value, work, element = new.add("ArgMax", x, axis=axis, keepdims=0), _T.INT64, _T.INT64
        case "topk":
            operands, k = ([x], step.k) if new.opset < 10 else ([x, new.vector([step.k])], None)
            outputs = [None, edit.fresh(step.indices)]
            value, indices = new.node("TopK", operands, outputs, axis=axis, k=k).output
            sizes[axis] = step.k
            more.append(declaration(pb.ValueInfoProto(name=indices), _T.INT64, sizes))
        case _:
            value = _pooled(new, step, x, len(sizes), work)
    if step.op == "argmax" or step.op.endswith("-pool"):
        del sizes[axis]
    declared = declaration(old, element, None if dims is None else sizes)
    declared.name = _cast(new, value, work, element)
    put_outputs(edit, [Change(step.output, step.source, [declared, *more])])
    return edit.finish()


def _softmax(new: Builder, x: str, rank: int, axis: int) -> str:
    """Before opset 13, Softmax takes all axes from `axis` on as one."""
    if new.opset >= 13 or axis == rank - 1:
        return new.add("Softmax", x, axis=axis)
    perm = list(range(rank))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    last = new.add("Softmax", new.add("Transpose", x, perm=perm), axis=rank - 1)
    return new.add("Transpose", last, perm=perm)


def _pooled(new: Builder, step: Append, x: str, rank: int, element: int) -> str:
    axis, zero = step.axis, new.constant(0, element)

    def reduced(op: str, value: str) -> str:
        return new.with_axes(op, value, [axis], keepdims=0)

    if step.mask is None:
        if step.op in ("mean-pool", "max-pool"):
            return reduced("ReduceMean" if step.op == "mean-pool" else "ReduceMax", x)
        return new.add("Gather", x, new.constant(0 if step.op == "first-pool" else -1), axis=axis)
    mask = new.add("Cast", step.mask, to=_T.BOOL)
    if features := range(axis + 1, rank):
        mask = new.with_axes("Unsqueeze", mask, features)
    weights = new.add("Cast", mask, to=element)
    count = reduced("ReduceSum", weights)
    if step.op == "max-pool":
        largest = reduced(
            "ReduceMax", new.add("Where", mask, x, new.constant(-float("inf"), element))
        )
        return new.add("Where", new.add("Greater", count, zero), largest, zero)
    if step.op == "mean-pool":
        total = reduced("ReduceSum", new.add("Where", mask, x, zero))
        return new.add("Div", total, new.add("Max", count, new.constant(1, element)))
    # The position to keep is the one that the mask has, with none of it before, or none after.
    others = new.add(
        "CumSum", weights, new.constant(axis), exclusive=1, reverse=int(step.op == "last-pool")
    )
    chosen = new.add("And", mask, new.add("Less", others, new.constant(1, element)))
    return reduced("ReduceSum", new.add("Where", chosen, x, zero))


def suppress(model: Model, step: Suppress, context: PassContext) -> Model:
    """Each box competes in its best class. The result has a fixed length, so that it can be batched."""
    model = _from_opset(model, _OPSETS["nms"], context)
    old, signature = output_named(model, step.output), signature_of(model)
    dims = stated_dims(old, signature[step.output]) or ()
    if len(dims) != 3 or step.boxes not in (None, *signature):
        raise InputError(f"the output '{step.output}' has another rank, or no boxes")
    edit = Rewriter(model)
    new = edit.append(f"{step.output}/")
    table = _cast(new, step.output, signature[step.output].element, _T.FLOAT)
    table = new.add("Transpose", table, perm=[0, 2, 1]) if step.transposed else table
    if step.boxes is None:
        boxes, start = new.slice(table, [0], [4], [2]), 4
    else:
        boxes, start = _cast(new, step.boxes, signature[step.boxes].element, _T.FLOAT), 0
        if len(signature[step.boxes].dims or ()) > 3:
            boxes = new.add("Reshape", boxes, new.vector([0, -1, 4]))
    skipped = int(step.background == "first")
    end = -1 if step.background == "last" else END
    scores = new.slice(table, [start + step.objectness + skipped], [end], [2])
    if step.objectness:
        scores = new.add("Mul", scores, new.slice(table, [start], [start + 1], [2]))
    corners = _corners(new, boxes) if step.centred else boxes
    best = new.with_axes("ReduceMax", scores, [2])
    classes = new.add("ArgMax", scores, axis=2)
    kept = _kept_scores(new, step, corners, scores, best, classes)

    count: Dim = dims[2 if step.transposed else 1]
    if isinstance(count, int):
        k = new.vector([count := min(count, step.limit)])
    else:  # Min takes no integers before opset 12
        given, limit, count = new.dim(kept, 1), new.vector([step.limit]), None
        k = new.add("Where", new.add("Less", given, limit), given, limit)
    top, places = new.node("TopK", [kept, k], [None, None], axis=1).output
    labels = new.add("Add", new.add("Cast", classes, to=_T.FLOAT), new.constant(skipped, _T.FLOAT))
    rows = new.add("Concat", corners, best, labels, axis=2)
    places = new.add("Expand", places, new.vector([1, 1, 6]))
    chosen, zero = new.add("GatherElements", rows, places, axis=1), new.constant(0, _T.FLOAT)
    declared = declaration(old, _T.FLOAT, (dims[0], count, 6))
    declared.name = new.add("Where", new.add("Greater", top, zero), chosen, zero)
    put_outputs(edit, [Change(step.output, step.source, [declared])])
    return edit.finish()


def _corners(new: Builder, boxes: str) -> str:
    centres = new.slice(boxes, [0], [2], [2])
    halves = new.add("Mul", new.slice(boxes, [2], [4], [2]), new.constant(0.5, _T.FLOAT))
    return new.add(
        "Concat", new.add("Sub", centres, halves), new.add("Add", centres, halves), axis=2
    )


def _kept_scores(
    new: Builder, step: Suppress, corners: str, scores: str, best: str, classes: str
) -> str:
    """Return `best`, which is batch x boxes x 1, with 0 for the boxes that are not kept."""

    def zeros_like(value: str) -> str:
        return new.add("ConstantOfShape", new.add("Shape", value))

    entries = (
        best
        if step.agnostic
        else new.add("ScatterElements", zeros_like(scores), classes, best, axis=2)
    )
    limits = (new.constant([step.iou], _T.FLOAT), new.constant([step.score], _T.FLOAT))
    by_class = new.add("Transpose", entries, perm=[0, 2, 1])
    selected = new.add("NonMaxSuppression", corners, by_class, new.vector([step.limit]), *limits)
    # Its rows are an image, a class and a box.
    places = new.add("Gather", selected, new.vector([0, 2]), axis=1)
    return new.add("ScatterND", zeros_like(best), places, new.add("GatherND", best, places))

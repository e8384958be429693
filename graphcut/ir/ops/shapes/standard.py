"""Shape rules of ONNX's elementwise ops, products and data movement."""

from __future__ import annotations

from collections import defaultdict

from graphcut.ir import dims as d
from graphcut.ir.dims import Dim
from graphcut.ir.ops.registry import BROADCASTING, REDUCTIONS
from graphcut.ir.ops.shapes.rule import (
    Given,
    Node,
    as_size,
    broadcast_shapes,
    elements,
    matrix_product,
    numbers,
    operand,
    rule,
    shaped,
)
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts
from graphcut.ir.walk import attribute, has_input

#: The ends that onnxruntime's Slice reads as "to the last element", whatever the step's sign.
OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@rule(BROADCASTING)
def _broadcasting(node: Node, given: Given) -> Given:
    if attribute(node, "broadcast"):  # before opset 7, only the second operand is broadcast
        return [shaped(given[0].dims)]
    return [shaped(broadcast_shapes(*(fact.dims for fact in given)))]


@rule("MatMul MatMulInteger QLinearMatMul")
def _matmul(node: Node, given: Given) -> Given:
    right = given[3 if node.op_type == "QLinearMatMul" else 1]
    return [shaped(matrix_product(given[0].dims, right.dims))]


@rule("Gemm")
def gemm(node: Node, given: Given) -> Given:
    left, right = (fact.dims or (None, None) for fact in given[:2])
    rows, columns = left[attribute(node, "transA", 0)], right[1 - attribute(node, "transB", 0)]
    return [shaped((rows, columns), given[0].element)]


@rule("Einsum")
def _einsum(node: Node, given: Given) -> Given:
    inputs, arrow, output = attribute(node, "equation").replace(" ", "").partition("->")
    sizes, batches = defaultdict[str, list[Dim]](list), []
    for term, fact in zip(inputs.split(","), given, strict=True):
        if fact.dims is None:
            return [shaped(None if "." in output or not arrow else [None] * len(output))]
        head, _, tail = term.partition("...")
        end = len(fact.dims) - len(tail)
        batches.append(fact.dims[len(head) : end])
        for letter, dim in zip(head + tail, fact.dims[: len(head)] + fact.dims[end:], strict=True):
            sizes[letter].append(dim)
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in sizes if len(sizes[letter]) == 1))
    dims: list[Dim] = []
    for letter in output.replace("...", "."):
        dims += broadcast_shapes(*batches) or () if letter == "." else [d.broadcast(*sizes[letter])]
    return [shaped(dims)]


@rule("Attention")
def _attention(node: Node, given: Given) -> Given:
    """onnx's own inference counts a dynamic size as 0."""

    def heads_first(position: int, heads: str) -> tuple[Dim, ...]:
        dims = given[position].dims or (None,) * 4
        if len(dims) == 4:
            return dims
        count = attribute(node, heads)
        return dims[0], count, dims[1], d.floor_divide(dims[2], count)

    batch, heads, length, _ = heads_first(0, "q_num_heads")
    _, shared, new, key = heads_first(1, "kv_num_heads")
    value = heads_first(2, "kv_num_heads")[3]
    total = d.add(new, (given[4].dims or (None,) * 4)[2]) if has_input(node, 4) else new
    results = {3: (batch, length, d.multiply(heads, value)), 4: (batch, heads, length, value)}
    return [
        shaped(results.get(len(given[0].dims or ()))),
        shaped((batch, shared, total, key)),
        shaped((batch, shared, total, value)),
        shaped((batch, heads, length, total)),
    ]


@rule("Reshape")
def _reshape(node: Node, given: Given) -> Given:
    source, target = given[0].dims, operand(node, given, 1, "shape")
    if target is None:
        return [shaped(None)]
    dims = []
    for axis, dim in enumerate(target):
        if -1 in target and dim != -1:  # there is only one -1
            dim = as_size(dim)
        if not d.at_least(dim, 0):
            dim = None
        elif not attribute(node, "allowzero") and (source is None or axis < len(source)):
            dim = d.if_zero(dim, source[axis] if source else None)
        dims.append(dim)
    if source is not None and -1 in target:
        at = target.index(-1)
        dims[at] = _remaining_size(source, dims[:at] + dims[at + 1 :])
    return [shaped(dims)]


def _remaining_size(source: tuple[Dim, ...], others: list[Dim]) -> Dim:
    """Return the size that a Reshape gives to -1."""
    exact = d.quotient(source, others)
    return as_size(d.divide(d.multiply(*source), d.multiply(*others)) if exact is None else exact)


@rule("Flatten")
def _flatten(node: Node, given: Given) -> Given:
    dims, axis = given[0].dims, attribute(node, "axis", 1)
    if dims is None:
        return [shaped((None, None))]
    return [shaped((d.multiply(*dims[:axis]), d.multiply(*dims[axis:])))]


@rule("Squeeze")
def _squeeze(node: Node, given: Given) -> Given:
    dims, axes = given[0].dims, operand(node, given, 1, "axes")
    if dims is None or axes is None:
        return [shaped(None)]
    if not axes:
        decided = all(isinstance(dim, int) or d.at_least(dim, 2) for dim in dims)
        return [shaped([dim for dim in dims if dim != 1] if decided else None)]
    if not numbers(axes):
        return [shaped([None] * (len(dims) - 1) if len(axes) == 1 else None)]
    gone = {axis % len(dims) for axis in axes}
    return [shaped([dim for axis, dim in enumerate(dims) if axis not in gone])]


@rule("Expand")
def _expand(node: Node, given: Given) -> Given:
    target = elements(given[1])
    return [shaped(broadcast_shapes(given[0].dims, target and tuple(map(as_size, target))))]


@rule("ConstantOfShape")
def _constant_of_shape(node: Node, given: Given) -> Given:
    target = elements(given[0])
    return [shaped(target and tuple(map(as_size, target)))]


@rule("Tile")
def _tile(node: Node, given: Given) -> Given:
    dims, repeats = given[0].dims, elements(given[1])
    if dims is None or repeats is None:
        return [shaped(dims and [None] * len(dims))]
    return [shaped([d.multiply(a, as_size(b)) for a, b in zip(dims, repeats, strict=True)])]


@rule("Range")
def _range(node: Node, given: Given) -> Given:
    start, limit, step = (fact.content[0] if fact.content else None for fact in given)
    if all(fact.exact for fact in given):
        return [shaped([max(-int((start - limit) / step // 1), 0)])]  # type: ignore[operator]
    if not isinstance(step, int) or isinstance(start, float) or isinstance(limit, float):
        return [shaped([None])]
    span = d.subtract(limit, start) if step > 0 else d.subtract(start, limit)
    return [shaped([d.maximum(d.ceil_divide(span, abs(step)), 0)])]


@rule("Concat")
def concat(node: Node, given: Given) -> Given:
    shapes = [fact.dims for fact in given if fact.dims is not None]
    if not shapes:
        return [shaped(None)]
    columns, axis = list(zip(*shapes, strict=True)), attribute(node, "axis", 1)
    # onnxruntime takes the other sizes from the first operand that is not empty, and lets an
    # empty one have any.
    full = [shape for shape in shapes if all(d.at_least(dim, 1) for dim in shape)]
    if full or all(map(numbers, shapes)):
        dims = [d.equal(*column) for column in zip(*full or shapes[:1], strict=True)]
    else:
        dims = [column[0] if len(set(column)) == 1 else None for column in columns]
    if len(shapes) < len(given) and not full:
        dims = [None] * len(dims)
    dims[axis] = d.add(*columns[axis]) if len(shapes) == len(given) else None
    return [shaped(dims)]


@rule("Split")
def _split(node: Node, given: Given) -> Given:
    if given[0].dims is None:
        return []
    dims, axis, count = list(given[0].dims), attribute(node, "axis", 0), len(node.output)
    sizes = operand(node, given, 1, "split")
    if sizes is None:
        sizes = [None] * count
    elif not sizes:
        each = d.ceil_divide(dims[axis], count)
        last = d.subtract(dims[axis], d.multiply(each, count - 1))
        sizes = [each] * (count - 1) + [last if attribute(node, "num_outputs") else each]
    results = []
    for size in sizes:
        dims[axis] = as_size(size)
        results.append(shaped(dims))
    return results


@rule("Slice")
def _slice(node: Node, given: Given) -> Given:
    if given[0].dims is None:
        return [shaped(None)]
    dims = list(given[0].dims)
    starts, ends = operand(node, given, 1, "starts"), operand(node, given, 2, "ends")
    axes = operand(node, given, 3, "axes", None if starts is None else range(len(starts)))
    if not numbers(axes):
        return [shaped([None] * len(dims))]
    steps, unknown = operand(node, given, 4, "steps", [1] * len(axes)), [None] * len(axes)
    for axis, *span in zip(axes, starts or unknown, ends or unknown, steps or unknown, strict=True):
        dims[axis] = _sliced_size(dims[axis], *span)
    return [shaped(dims)]


def _sliced_size(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    def position(index: Dim) -> Dim:
        if isinstance(index, int) and abs(index) >= OPEN_ENDS[0]:
            return size if index > 0 else -1
        low, high = d.bounds(index)
        return index if low >= 0 else d.add(index, size) if high < 0 else None

    first, last = position(start), position(end)
    if not isinstance(step, int) or first is None or last is None:
        return d.apply("slice", (size, start, end, step))
    if step > 0:
        span = d.subtract(d.minimum(last, size), d.maximum(first, 0))
    else:
        first = d.minimum(d.maximum(first, 0), d.subtract(size, 1))
        span = d.subtract(first, -1 if end in OPEN_ENDS else d.maximum(last, -1))
    return d.maximum(d.ceil_divide(span, abs(step)), 0)


@rule("Pad")
def _pad(node: Node, given: Given) -> Given:
    if given[0].dims is None:
        return [shaped(None)]
    dims = list(given[0].dims)
    pads, axes = operand(node, given, 1, "pads"), operand(node, given, 3, "axes", range(len(dims)))
    if not pads or not numbers(axes):
        return [shaped([None] * len(dims))]
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] = as_size(d.add(dims[axis], before, after))
    return [shaped(dims)]


@rule("TopK")
def _top_k(node: Node, given: Given) -> Given:
    if given[0].dims is None:
        return []
    dims = list(given[0].dims)
    count = (elements(given[1]) or [None])[0] if has_input(node, 1) else attribute(node, "k")
    dims[attribute(node, "axis", -1)] = as_size(count)
    return [shaped(dims)] * 2


@rule(REDUCTIONS)
def _reduce(node: Node, given: Given) -> Given:
    dims, axes = given[0].dims, operand(node, given, 1, "axes")
    keep = attribute(node, "keepdims", 1)
    if axes is not None and not axes:
        if attribute(node, "noop_with_empty_axes"):
            return [shaped(dims)]
        return [shaped(dims and [1] * len(dims) if keep else ())]
    if not dims or axes is None or not numbers(axes):
        return [shaped(dims and [None] * len(dims) if keep else None)]
    gone = {axis % len(dims) for axis in axes}
    kept = (axis for axis in range(len(dims)) if keep or axis not in gone)
    return [shaped([1 if axis in gone else dims[axis] for axis in kept])]


@rule("NonZero")
def _non_zero(node: Node, given: Given) -> Given:
    dims = given[0].dims  # onnxruntime counts a scalar as a vector
    return [shaped((None if dims is None else max(len(dims), 1), None))]


@rule("Shape")
def _shape(node: Node, given: Given) -> Given:
    dims, span = given[0].dims, slice(attribute(node, "start", 0), attribute(node, "end"))
    return [shaped([None if dims is None else len(dims[span])], pb.TensorProto.INT64)]


@rule("Size")
def _size(node: Node, given: Given) -> Given:
    return [shaped((), pb.TensorProto.INT64)]


@rule("Cast")
def _cast(node: Node, given: Given) -> Given:
    return [ValueFacts(int(attribute(node, "to")), given[0].dims)]

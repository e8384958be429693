"""Tiling rules of elementwise ops, products, normalisations and reductions."""

from __future__ import annotations

from graphcut.ir.ops.registry import BROADCASTING, CONTRIB, REDUCTIONS
from graphcut.ir.ops.tiles.rule import (
    Tilings,
    aligned,
    along,
    apart_from,
    integers,
    is_scalar,
    rule,
)
from graphcut.ir.ops.tiling import Reduction, Site, Tiling
from graphcut.ir.proto import pb
from graphcut.ir.walk import ONNX_DOMAINS, attribute

_T = pb.TensorProto
_FLOATS = (_T.FLOAT, _T.FLOAT16, _T.DOUBLE)


@rule("Gelu QuickGelu QLinearLeakyRelu QLinearSigmoid", CONTRIB)
@rule("""Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh
    Dropout Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg
    Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan
    Tanh ThresholdedRelu""")
def _unary(site: Site) -> Tilings:
    return along(site, range(site.rank))


@rule(BROADCASTING)
def _broadcasting(site: Site) -> Tilings:
    if site.opset >= 7:  # earlier opsets align shapes in another way
        divides = site.node.op_type in ("Div", "Mod") and site.given[0].element not in _FLOATS
        for axis in range(site.rank):
            inputs = aligned(site, range(len(site.given)), axis - site.rank)
            yield Tiling(inputs, {0: axis}, may_fail=divides and 1 in inputs)


@rule("QLinearAdd QLinearMul", CONTRIB)
def _quantised_binary(site: Site) -> Tilings:
    return (Tiling(aligned(site, (0, 3), n - site.rank), {0: n}) for n in range(site.rank))


@rule("BiasGelu FastGelu MatMulBnb4 MatMulNBits", CONTRIB)
def _rows(site: Site) -> Tilings:
    return along(site, range(site.rank - 1))


@rule("DequantizeLinear QuantizeLinear", ONNX_DOMAINS + CONTRIB)
def _quantisation(site: Site) -> Tilings:
    if is_scalar(site, 1):
        yield from along(site, range(site.rank))
    elif not attribute(site.node, "block_size"):
        yield from apart_from(site, [attribute(site.node, "axis", 1) % site.rank])


#: For each matrix product, the position of its second matrix, and those of the quantisation
#: parameters of the first and of the second. A parameter for each row or column prevents slicing.
_PRODUCTS = {
    "MatMul": (1, (), ()),
    "FusedMatMul": (1, (), ()),
    "MatMulInteger": (1, (2,), (3,)),
    "QLinearMatMul": (3, (1, 2, 6, 7), (4, 5)),
    "MatMulIntegerToFloat": (1, (2, 4), (3, 5, 6)),
}


@rule("FusedMatMul MatMulIntegerToFloat", CONTRIB)
@rule("MatMul MatMulInteger QLinearMatMul")
def _matmul(site: Site) -> Tilings:
    node, rank = site.node, site.rank
    right, of_left, of_right = _PRODUCTS[node.op_type]
    ranks = len(site.dims(0)), len(site.dims(right))
    if attribute(node, "transBatchA") or attribute(node, "transBatchB") or ranks[0] < 2:
        return
    if not all(is_scalar(site, at) for at in of_left):
        return
    if ranks[1] == 1:
        yield from along(site, range(0 if attribute(node, "transA") else rank))
        return
    yield Tiling({0: ranks[0] - 2 + attribute(node, "transA", 0)}, {0: rank - 2})
    shared = all(is_scalar(site, at) for at in of_right)
    if shared:
        yield Tiling({right: ranks[1] - 1 - attribute(node, "transB", 0)}, {0: rank - 1})
    for axis in range(rank - 2):
        if shared or ranks[1] == 2:
            yield Tiling(aligned(site, (0, right), axis - rank), {0: axis})


@rule("FusedGemm", CONTRIB)
@rule("Gemm")
def _gemm(site: Site) -> Tilings:
    yield Tiling({0: attribute(site.node, "transA", 0), **aligned(site, [2], -2)}, {0: 0})
    yield Tiling({1: 1 - attribute(site.node, "transB", 0), **aligned(site, [2], -1)}, {0: 1})


@rule("QGemm", CONTRIB)
def _quantised_gemm(site: Site) -> Tilings:
    yield Tiling({0: attribute(site.node, "transA", 0), **aligned(site, [6], -2)}, {0: 0})


@rule("Einsum")
def _einsum(site: Site) -> Tilings:
    inputs, arrow, output = attribute(site.node, "equation").replace(" ", "").partition("->")

    def letters(term: str, rank: int) -> list[str]:
        head, dots, tail = term.partition("...")
        batch = range(rank - len(head) - len(tail) if dots else 0, 0, -1)
        return [*head, *map(str, batch), *tail]

    terms = [letters(term, len(site.dims(at))) for at, term in enumerate(inputs.split(","))]
    for axis, letter in enumerate(letters(output, site.rank) if arrow else ()):
        if all(term.count(letter) < 2 for term in terms):
            found = {at: term.index(letter) for at, term in enumerate(terms) if letter in term}
            yield Tiling({at: n for at, n in found.items() if site.dims(at)[n] != 1}, {0: axis})


@rule("Hardmax LogSoftmax Softmax")
def _softmax(site: Site) -> Tilings:
    if site.opset < 13:  # all axes from `axis` on count as one
        return along(site, range(attribute(site.node, "axis", 1) % site.rank))
    return apart_from(site, [attribute(site.node, "axis", -1) % site.rank])


@rule("QLinearSoftmax", CONTRIB)
def _quantised_softmax(site: Site) -> Tilings:
    yield from _softmax(site._replace(opset=attribute(site.node, "opset", 1)))


@rule("LpNormalization TopK")
def _one_axis(site: Site) -> Tilings:
    return apart_from(site, [attribute(site.node, "axis", -1) % site.rank])


@rule("CumSum")
def _cumulative_sum(site: Site) -> Tilings:
    return apart_from(site, [integers(site, 1, "axis")[0] % site.rank])


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_norm(site: Site) -> Tilings:
    for axis in range(attribute(site.node, "axis", -1) % site.rank):
        yield Tiling({0: axis, **aligned(site, (1, 2), axis - site.rank)}, site.all_outputs(axis))


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", CONTRIB)
def _skip_norm(site: Site) -> Tilings:
    for axis in range(site.rank - 1):
        yield Tiling({0: axis, **aligned(site, [1], axis - site.rank)}, site.all_outputs(axis))


@rule("BatchNormalization LRN")
def _per_position(site: Site) -> Tilings:
    training = attribute(site.node, "training_mode") or any(site.node.output[1:])
    if not training and attribute(site.node, "spatial", 1):
        yield from apart_from(site, [1])


@rule("GroupNormalization InstanceNormalization")
def _instance_norm(site: Site) -> Tilings:
    yield from along(site, [0])
    axes = tuple(range(2, site.rank))
    if site.given[0].element in _FLOATS and isinstance(site.dims(0)[1], int):
        statistics = Reduction(axes, then="normalise")
        yield from (Tiling({0: axis}, {0: axis}, reduction=statistics) for axis in axes)


_SUM = Reduction(())
_IN_PARTS = {
    "ReduceSum": _SUM,
    "ReduceMean": _SUM._replace(then="mean"),
    "GlobalAveragePool": _SUM._replace(then="mean"),
    "ReduceL1": _SUM._replace(part="ReduceL1"),
    "ReduceL2": _SUM._replace(part="ReduceSumSquare", then="root"),
    "ReduceSumSquare": _SUM._replace(part="ReduceSumSquare"),
    "ReduceLogSumExp": _SUM._replace(part="ReduceLogSumExp", combine="ReduceLogSumExp"),
    "ReduceMax": _SUM._replace(part="ReduceMax", combine="ReduceMax"),
    "GlobalMaxPool": _SUM._replace(part="ReduceMax", combine="ReduceMax"),
    "ReduceMin": _SUM._replace(part="ReduceMin", combine="ReduceMin"),
}


def _reducing(site: Site, axes: list[int], keep: bool) -> Tilings:
    rank = len(site.dims(0))
    gone = tuple(sorted({axis % rank for axis in axes}))
    known = _IN_PARTS.get(site.node.op_type)
    for axis in range(rank):
        if axis not in gone:
            yield Tiling({0: axis}, {0: axis - (not keep) * sum(n < axis for n in gone)})
        elif known and site.given[0].element in _FLOATS:
            yield Tiling({0: axis}, {}, reduction=known._replace(axes=gone, keep=keep))


@rule(REDUCTIONS)
def _reduce(site: Site) -> Tilings:
    axes = integers(site, 1, "axes")
    if not axes and not attribute(site.node, "noop_with_empty_axes"):
        axes = list(range(len(site.dims(0))))
    return _reducing(site, axes, bool(attribute(site.node, "keepdims", 1)))


@rule("ArgMax ArgMin")
def _arg_reduce(site: Site) -> Tilings:
    node = site.node
    return _reducing(site, [attribute(node, "axis", 0)], bool(attribute(node, "keepdims", 1)))


@rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def _global_pool(site: Site) -> Tilings:
    return _reducing(site, list(range(2, site.rank)), True)

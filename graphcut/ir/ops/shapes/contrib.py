"""Shape rules of onnxruntime's contrib ops. onnx does not know them, so these give types too."""

from __future__ import annotations

from graphcut.ir import dims as d
from graphcut.ir.dims import Dim
from graphcut.ir.ops.registry import CONTRIB
from graphcut.ir.ops.shapes.rule import (
    Dims,
    Given,
    Node,
    as_size,
    broadcast_shapes,
    matrix_product,
    rule,
    shaped,
)
from graphcut.ir.ops.shapes.standard import concat, gemm
from graphcut.ir.ops.shapes.windows import convolution, pooled
from graphcut.ir.proto import pb
from graphcut.ir.walk import attribute, has_input

_T = pb.TensorProto


def _dims(given: Given, position: int, rank: int) -> Dims:
    """Return the dims of an input that the op requires to be of `rank`."""
    return (given[position].dims if position < len(given) else None) or (None,) * rank


def _with_last(dims: Dims | None, last: Dim) -> Dims | None:
    return dims and (*dims[:-1], last)


@rule(
    """BiasAdd BiasGelu BiasSoftmax FastGelu Gelu GroupNorm QuickGelu RotaryEmbedding
    QLinearLeakyRelu QLinearSigmoid QLinearSoftmax""",
    CONTRIB,
)
def _like_input(node: Node, given: Given) -> Given:
    return [shaped(given[0].dims, given[0].element)]


@rule("BiasSplitGelu", CONTRIB)
def _split_gelu(node: Node, given: Given) -> Given:
    dims = _dims(given, 0, 3)
    return [shaped(_with_last(dims, d.floor_divide(dims[-1], 2)), given[0].element)]


@rule("SimplifiedLayerNormalization")
def _simplified_norm(node: Node, given: Given) -> Given:
    dims = given[0].dims
    statistic = shaped(dims and [None] * len(dims), attribute(node, "stash_type", _T.FLOAT))
    return [shaped(dims, given[1].element), statistic]


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", CONTRIB)
def _skip_norm(node: Node, given: Given) -> Given:
    result = shaped(given[0].dims, given[0].element)
    statistic = shaped(_with_last(result.dims, 1), _T.FLOAT)
    return [result, statistic, statistic, result]


@rule("EmbedLayerNormalization", CONTRIB)
def _embed_norm(node: Node, given: Given) -> Given:
    batch, length = _dims(given, 0, 2)
    result = shaped((batch, length, _dims(given, 2, 2)[1]), given[2].element)
    return [result, shaped((batch,), _T.INT32), result]


@rule("MatMulNBits MatMulBnb4", CONTRIB)
def _matmul_nbits(node: Node, given: Given) -> Given:
    return [shaped(_with_last(given[0].dims, attribute(node, "N")), given[0].element)]


@rule("GatherBlockQuantized", CONTRIB)
def _gather_quantised(node: Node, given: Given) -> Given:
    table, indices, element = given[0].dims, given[1].dims, given[2].element
    if not table or indices is None:
        return [shaped(None, element)]
    if given[0].element == _T.UINT8:  # several values are packed into each byte
        table = (*table[:-1], d.multiply(table[-1], 8 // attribute(node, "bits", 4)))
    axis = attribute(node, "gather_axis", 0) % len(table)
    return [shaped((*table[:axis], *indices, *table[axis + 1 :]), element)]


@rule("FusedConv", CONTRIB)
def _fused_conv(node: Node, given: Given) -> Given:
    return [shaped(convolution(node, given[0].dims, given[1].dims), given[0].element)]


rule("FusedGemm", CONTRIB)(gemm)


@rule("FusedMatMul TransposeMatMul", CONTRIB)
def _fused_matmul(node: Node, given: Given) -> Given:
    def transposed(dims: Dims | None, side: str) -> Dims | None:
        if dims and len(dims) > 2 and attribute(node, f"transBatch{side}"):
            dims = (*dims[1:-1], dims[0], dims[-1])
        if dims and len(dims) > 1 and attribute(node, f"trans{side}"):
            dims = (*dims[:-2], dims[-1], dims[-2])
        return dims

    dims = matrix_product(transposed(given[0].dims, "A"), transposed(given[1].dims, "B"))
    return [shaped(dims, given[0].element)]


@rule("DynamicQuantizeMatMul MatMulIntegerToFloat", CONTRIB)
def _matmul_to_float(node: Node, given: Given) -> Given:
    return [shaped(matrix_product(given[0].dims, given[1].dims), given[2].element)]


@rule("QuantizeLinear", CONTRIB)
def _quantise(node: Node, given: Given) -> Given:
    return [shaped(given[0].dims, given[2].element if has_input(node, 2) else _T.UINT8)]


@rule("DequantizeLinear", CONTRIB)
def _dequantise(node: Node, given: Given) -> Given:
    return [shaped(given[0].dims, given[1].element)]


@rule("QLinearAdd QLinearMul", CONTRIB)
def _quantised_binary(node: Node, given: Given) -> Given:
    return [shaped(broadcast_shapes(given[0].dims, given[3].dims), given[0].element)]


@rule("QLinearWhere", CONTRIB)
def _quantised_where(node: Node, given: Given) -> Given:
    return [shaped(broadcast_shapes(given[0].dims, given[1].dims, given[4].dims), given[1].element)]


@rule("QLinearConcat", CONTRIB)
def _quantised_concat(node: Node, given: Given) -> Given:
    return [shaped(concat(node, given[2::3])[0].dims, given[2].element)]


@rule("QGemm", CONTRIB)
def _quantised_gemm(node: Node, given: Given) -> Given:
    element = given[8].element if has_input(node, 8) else _T.FLOAT
    return [shaped(gemm(node, [given[0], given[3]])[0].dims, element)]


@rule("QLinearAveragePool QLinearGlobalAveragePool QLinearConv", CONTRIB)
def _quantised_window(node: Node, given: Given) -> Given:
    dims, channels_last = given[0].dims, attribute(node, "channels_last")
    if dims and channels_last:
        dims = (dims[0], dims[-1], *dims[1:-1])
    if node.op_type == "QLinearConv":
        dims = convolution(node, dims, given[3].dims)
    elif node.op_type == "QLinearAveragePool":
        dims = pooled(node, dims)
    else:
        dims = dims and (*dims[:2], *[1] * (len(dims) - 2))
    if dims and channels_last:
        dims = (dims[0], *dims[2:], dims[1])
    return [shaped(dims, given[0].element)]


@rule("DynamicQuantizeLSTM", CONTRIB)
def _quantised_lstm(node: Node, given: Given) -> Given:
    length, batch, _ = _dims(given, 0, 3)
    directions = 2 if attribute(node, "direction") == "bidirectional" else 1
    state = (directions, batch, attribute(node, "hidden_size"))
    return [shaped(dims, _T.FLOAT) for dims in ((length, *state), state, state)]


@rule("Attention QAttention", CONTRIB)
def _attention(node: Node, given: Given) -> Given:
    quantised = node.op_type == "QAttention"
    element, past = given[3 if quantised else 0].element, 8 if quantised else 4
    batch, length, _ = _dims(given, 0, 3)
    sizes = attribute(node, "qkv_hidden_sizes")
    hidden = sizes[2] if sizes else d.floor_divide(_dims(given, 1, 2)[1], 3)
    heads = attribute(node, "num_heads")
    total = _dims(given, past, 5)[3] if has_input(node, past) else 0
    if not attribute(node, "past_present_share_buffer"):
        total = d.add(total, length)
    present = (2, batch, heads, total, d.floor_divide(hidden, heads))
    return [shaped((batch, length, hidden), element), shaped(present, element)]


@rule("MultiHeadAttention", CONTRIB)
def _multi_head_attention(node: Node, given: Given) -> Given:
    query, heads = given[0].dims or (None, None), attribute(node, "num_heads")
    value = given[2].dims if has_input(node, 2) else None
    hidden: Dim = None
    if len(query) == 5:  # packed with the keys and values
        hidden = d.multiply(query[2], query[4])
    elif value:
        hidden = value[2] if len(value) == 3 else d.multiply(value[1], value[3])
    elif len(query) == 3 and not has_input(node, 2):
        hidden = query[2]
    total: Dim = None
    if value and len(value) == 3 and not has_input(node, 8):  # input 8 means a shared buffer
        total = d.add(value[1], _dims(given, 6, 4)[2] if has_input(node, 6) else 0)
    sizes = (query[2] if len(query) == 3 else None, hidden)
    caches = [(query[0], heads, total, d.floor_divide(size, heads)) for size in sizes]
    shapes = [(*query[:2], hidden), *caches, (query[0], heads, query[1], total)]
    return [shaped(dims, given[0].element) for dims in shapes]


@rule("GroupQueryAttention", CONTRIB)
def _group_query_attention(node: Node, given: Given) -> Given:
    batch, length, width = _dims(given, 0, 3)
    heads, groups = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    head = d.floor_divide(width, heads if has_input(node, 1) else heads + 2 * groups)
    total = as_size(given[6].content[0]) if given[6].content else None
    element = given[0].element
    if has_input(node, 3):
        total, element = d.maximum(total, _dims(given, 3, 4)[2]), given[3].element
    cache = shaped((batch, groups, total, head if element == given[0].element else None), element)
    return [shaped((batch, length, d.multiply(heads, head)), given[0].element), cache, cache]

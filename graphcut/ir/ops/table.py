"""The op table. Each op has exactly one entry; ops with the same traits share one."""

from __future__ import annotations

import itertools
from dataclasses import replace

from graphcut.ir.ops import costs, shapes, tiles
from graphcut.ir.ops.op import Op
from graphcut.ir.ops.registry import ML
from graphcut.ir.walk import ONNX_DOMAINS

TABLE: dict[tuple[str, str], Op] = {}

#: onnxruntime's own ops, and those that it writes when it changes the layout of convolutions.
_CONTRIB = ("com.microsoft", "com.microsoft.nchwc")
_FIRST, _ALL = slice(1), slice(None)


def _enter(names: str, op: Op, domains: tuple[str, ...] = ONNX_DOMAINS) -> None:
    for key in ((domain, name) for domain in domains for name in names.split()):
        assert key not in TABLE, key
        TABLE[key] = op


# Elementwise ops
_ELEMENTWISE = Op(cheap=True)
_enter(
    "Abs CastLike Ceil Floor Neg Not Reciprocal Round Sqrt", replace(_ELEMENTWISE, evaluates=True)
)
_enter("Cast Clip", replace(_ELEMENTWISE, evaluates=True, in_place=0))
_enter(
    "Celu Elu HardSigmoid LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh ThresholdedRelu",
    replace(_ELEMENTWISE, in_place=0),
)
_enter(
    """Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cos Cosh Erf Exp Gelu HardSwish IsInf IsNaN Log
    Mish Shrink Sign Sin Sinh Swish Tan""",
    _ELEMENTWISE,
)
_enter("Gelu QuickGelu", _ELEMENTWISE, _CONTRIB)
_enter(
    "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow Sub",
    replace(_ELEMENTWISE, evaluates=True),
)
_enter("BitShift BitwiseAnd BitwiseOr BitwiseXor Mean PRelu Sum Xor", _ELEMENTWISE)
_enter("Where", replace(_ELEMENTWISE, moves=slice(1, None)))
_enter("BiasGelu FastGelu", Op(cheap=True), _CONTRIB)
_enter("QuantizeLinear", Op(cheap=True, quantisation="quantise"), ONNX_DOMAINS + _CONTRIB)
_enter("DequantizeLinear", Op(cheap=True, quantisation="dequantise"), ONNX_DOMAINS + _CONTRIB)
_enter("DynamicQuantizeLinear", Op(cheap=True))

# Shapes and data movement
_VIEW = Op(view=True, cheap=True, moves=_FIRST)
_MOVER = Op(cheap=True, moves=_FIRST)
_enter("Constant", Op(constant=True, cheap=True))
_enter("Shape Size", Op(reads_shape=True, cheap=True))
_enter("Flatten Identity Reshape Squeeze Unsqueeze", _VIEW)
_enter("Expand Slice Split Transpose", _MOVER)
_enter("Concat", replace(_MOVER, moves=_ALL))
_enter("Gather", replace(_MOVER, lookup=True))
_enter("GatherElements GatherND", Op(cheap=True, lookup=True))
_enter("GatherBlockQuantized", Op(cheap=True, lookup=True), _CONTRIB)
_enter("ConstantOfShape Range Tile", Op(cheap=True, evaluates=True))
_enter(
    """CumSum DepthToSpace EyeLike OneHot Pad Resize ScatterElements ScatterND SpaceToDepth Trilu
    Upsample""",
    Op(cheap=True),
)

# Reductions and normalisations
_REDUCTION = Op(cheap=True)
_enter("ReduceMax ReduceMin ReduceProd ReduceSum", replace(_REDUCTION, evaluates=True))
_enter("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSumSquare", _REDUCTION)
_enter("Softmax", Op(cheap=True, in_place=0))
_enter(
    """ArgMax ArgMin BatchNormalization GroupNormalization Hardmax InstanceNormalization
    LayerNormalization LogSoftmax LpNormalization RMSNormalization SimplifiedLayerNormalization""",
    Op(cheap=True),
)
_enter("SkipLayerNormalization SkipSimplifiedLayerNormalization", Op(cheap=True), _CONTRIB)
_enter("AveragePool GlobalAveragePool GlobalMaxPool LpPool MaxPool", Op(cheap=True))

# Ops that are bound by arithmetic
_CONVOLUTION, _PRODUCT = Op(cost=costs.convolution), Op(cost=costs.matrix_product)
_enter("Conv ConvInteger DeformConv QLinearConv", _CONVOLUTION)
_enter("ConvTranspose", replace(_CONVOLUTION, scratch=costs.column_buffer))
# A fused sum is added to where it lies.
_enter("Conv FusedConv", replace(_CONVOLUTION, in_place=3), _CONTRIB)
_enter("Gemm MatMul MatMulInteger QLinearMatMul", _PRODUCT)
_enter(
    "DynamicQuantizeMatMul FusedGemm FusedMatMul MatMulIntegerToFloat MatMulNBits QGemm",
    _PRODUCT,
    _CONTRIB,
)
_enter("GRU LSTM RNN", Op(cost=costs.recurrence, scratch=costs.gates))
_enter("SVMClassifier SVMRegressor", Op(scratch=costs.kernel_matrix), ML)
_ATTENTION = Op(cost=costs.attention, scratch=costs.scores)
_enter("Attention", _ATTENTION)
_enter("Attention GroupQueryAttention MultiHeadAttention", _ATTENTION, _CONTRIB)

# Random ops
_enter(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    Op(random=True),
)
_enter("Dropout", Op(cheap=True, training_flag=2))
_enter("BitmaskDropout", Op(cheap=True, training_flag=2), _CONTRIB)
_enter("BiasDropout BitmaskBiasDropout", Op(cheap=True, training_flag=4), _CONTRIB)

# Quantised ops, some of which have other traits above
for _kind, _names, _domains in (
    ("static", "QLinearConv QLinearMatMul", ONNX_DOMAINS),
    (
        "static",
        """QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool
        QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere""",
        _CONTRIB,
    ),
    ("dynamic", "ConvInteger DynamicQuantizeLinear MatMulInteger", ONNX_DOMAINS),
    (
        "dynamic",
        "DynamicQuantizeLSTM DynamicQuantizeMatMul MatMulIntegerToFloat QAttention",
        _CONTRIB,
    ),
    (
        "weights",
        "GatherBlockQuantized MatMulBnb4 MatMulNBits QEmbedLayerNormalization QMoE",
        _CONTRIB,
    ),
):
    for _key in itertools.product(_domains, _names.split()):
        TABLE[_key] = replace(TABLE.get(_key, Op()), quantised=_kind)  # type: ignore[arg-type]

# Shape and tiling rules name their ops where they are defined.
TABLE |= {key: replace(TABLE.get(key, Op()), shape=rule) for key, rule in shapes.RULES.items()}
TABLE |= {key: replace(TABLE.get(key, Op()), tile=rule) for key, rule in tiles.RULES.items()}

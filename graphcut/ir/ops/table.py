"""The op table. Each op has exactly one entry, which later sections add to."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

from graphcut.ir.ops import costs, shapes, tiles
from graphcut.ir.ops.op import Op
from graphcut.ir.ops.operands import Lookup
from graphcut.ir.ops.registry import ML
from graphcut.ir.walk import ONNX_DOMAINS

TABLE: dict[tuple[str, str], Op] = {}

#: onnxruntime's own ops, and those that it writes when it changes the layout of convolutions.
_CONTRIB = ("com.microsoft", "com.microsoft.nchwc")
_ML = ("ai.onnx.ml",)
_FIRST, _ALL = slice(1), slice(None)


def _enter(names: str, op: Op, domains: tuple[str, ...] = ONNX_DOMAINS) -> None:
    for key in ((domain, name) for domain in domains for name in names.split()):
        assert key not in TABLE, key
        TABLE[key] = op


def _operands(names: str, domains: tuple[str, ...] = ONNX_DOMAINS, **traits: Any) -> None:
    for key in itertools.product(domains, names.split()):
        op = TABLE.get(key, Op())
        TABLE[key] = replace(op, operands=replace(op.operands, **traits))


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

# How values pass through ops
_BOTH = ONNX_DOMAINS + _CONTRIB
_operands(
    "Cast CastLike Expand Flatten Identity Reshape Squeeze Tile Unsqueeze",
    keeps_elements=True,
    passes="first",
)
_operands("Cast CastLike Identity", keeps_shape=True)
_operands("DequantizeLinear QuantizeLinear", _BOTH, keeps_shape=True)
_operands(
    """Compress ConcatFromSequence DepthToSpace Dropout Gather GatherElements GatherND
    GlobalMaxPool MaxPool Optional OptionalGetElement Pad ReduceMax ReduceMin SequenceAt Slice
    SpaceToDepth Split SplitToSequence StringNormalizer TopK Transpose Trilu Unique""",
    passes="first",
)
_operands("Concat SequenceConstruct Where", passes="any")
_operands("FeatureVectorizer", _ML, passes="any")
_operands(
    """Abs AveragePool Ceil Floor GlobalAveragePool LeakyRelu ReduceMean ReduceProd ReduceSum
    Relu Round""",
    passes="nearly",
)
_operands("Add Div Mul Neg Sub Sum", passes="arithmetic")
_operands("Clip Max Min Mod", passes="clamp", compares=True)
_operands("Equal Greater GreaterOrEqual Less LessOrEqual", compares=True)
_operands("CumSum Range", counts=True)

# Tables, and lengths
_operands("ArrayFeatureExtractor", _ML, passes="first", lookups=(Lookup(1, 0, -1),))
_operands("Gather GatherElements Scatter ScatterElements", lookups=(Lookup(1, 0, "axis"),))
_operands("GatherBlockQuantized", _CONTRIB, lookups=(Lookup(1, 0, "gather_axis"),))
_operands("GatherND", _BOTH, lookups=(Lookup(1, 0, "batch_dims"),))
_operands("ScatterND", lookups=(Lookup(1, 0),))
_operands(
    "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
    lookups=(Lookup(1, 0, 1),),
    categories=("ignore_index",),
)
_EMBEDDINGS = Lookup(0, 2), Lookup(1, 4)
_operands("QEmbedLayerNormalization", _CONTRIB, lookups=_EMBEDDINGS, position_table=3)
_operands(
    "EmbedLayerNormalization",
    _CONTRIB,
    lookups=(*_EMBEDDINGS, Lookup(8, 3)),
    position_table=3,
    uses={7: "mask"},
)
_operands(
    "GroupQueryAttention",
    _CONTRIB,
    lookups=(Lookup(9, 7),),
    position_table=7,
    lengths=("local_window_size",),
    uses={5: "last", 6: "total"},
)
_operands("RotaryEmbedding", lookups=(Lookup(3, 1),), position_table=2)
_operands("RotaryEmbedding", _CONTRIB, lookups=(Lookup(1, 2),), position_table=2)
_operands("Slice", lengths=(1, 2))
_operands("TopK", lengths=("k", 1))
_operands("Trilu", _BOTH, lengths=(1,))

# Values that ops tell apart
_operands("CategoryMapper OneHotEncoder", _ML, categories=("cats_strings", "cats_int64s"))
_operands("Imputer", _ML, categories=("replaced_value_float", "replaced_value_int64"))
_operands(
    "LabelEncoder",
    _ML,
    categories=("keys_strings", "keys_int64s", "keys_floats", "keys_tensor", "classes_strings"),
)
_operands("StringNormalizer", categories=("stopwords",))
_operands("TfIdfVectorizer", categories=("pool_strings", "pool_int64s"))
_operands("DictVectorizer", _ML, keys=("string_vocabulary", "int64_vocabulary"))
_operands("Clip Shrink ThresholdedRelu", thresholds=("min", "max", "lambd", "alpha"))
_operands(
    "Binarizer TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor",
    _ML,
    thresholds=("threshold", "nodes_splits", "nodes_values", "nodes_values_as_tensor"),
)
_operands("IsInf", detects=(math.inf, -math.inf))
_operands("IsNaN", detects=(math.nan,))
_operands("Round", ties=(0.5, 1.5, -0.5))
_operands("Ceil Floor", ties=(1.0, -1.0))

# Operands that set sizes, or take only certain values
_operands("BlackmanWindow ConstantOfShape HammingWindow HannWindow Loop", sizing=(0,))
_operands(
    "AffineGrid CenterCropPad DFT Expand MaxRoiPool OneHot Pad RoiAlign Tile Upsample", sizing=(1,)
)
_operands("Range", sizing=(0, 1, 2))
_operands("Resize", sizing=(1, 2, 3))
_operands("Attention", _BOTH, uses={3: "mask"})
_operands("MultiHeadAttention", _CONTRIB, uses={4: "mask"})
_operands("GRU LSTM RNN", uses={4: "length"})
_operands("ReverseSequence", uses={1: "length"})
_operands("Reshape", uses={1: "shape"})
_operands(
    """CumSum ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Squeeze Unsqueeze""",
    uses={1: "axes"},
)

# Shape and tiling rules name their ops where they are defined.
TABLE |= {key: replace(TABLE.get(key, Op()), shape=rule) for key, rule in shapes.RULES.items()}
TABLE |= {key: replace(TABLE.get(key, Op()), tile=rule) for key, rule in tiles.RULES.items()}

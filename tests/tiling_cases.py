"""A small model for each op that has a tiling rule."""

import onnx
import pytest
from helpers import parse

PLANNED = {"B": 4, "H": 24, "W": 20}
SIZES = [
    PLANNED,
    {"B": 1, "H": 1, "W": 1},
    {"B": 2, "H": 2, "W": 3},
    {"B": 3, "H": 7, "W": 5},
    {"B": 1, "H": 13, "W": 31},
    {"B": 9, "H": 61, "W": 8},
]
IMAGE = "float[B,2,H,W] x"
ROWS = "float[B,H,8] x"
HEADS = "float[B,2,H,8] q, float[B,2,W,8] k, float[B,2,W,8] v"
Q8 = "<float s = {0.1}, uint8 z = {3}>"
#: Inputs, constants, body, and how many axes of the last node can be sliced.
CASES = []


def case(inputs, body, axes, constants="", opset=21):
    CASES.append(pytest.param(inputs, constants, body, axes, opset, id=f"{opset}-{body}"[:120]))


for op in """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Dropout Elu Erf Exp Floor
    Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Cast<to=6>
    com.microsoft.Gelu com.microsoft.QuickGelu""".split():
    case("float[H] x", f"y = {op}(x)", 1)
case("float[H] x", "y = Swish(x)", 1, opset=24)
case("float[H] x, double[W] t", "y = CastLike(x, t)", 1)
case("bool[H] x", "y = Not(x)", 1)
case("int32[H] x", "y = BitwiseNot(x)", 1)
for op in """Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod<fmod=1> Mul Pow
    PRelu Sub Sum""".split():
    case("float[H,W] x, float[H,1] t", f"y = {op}(x, t)", 2)
for op in ("And", "Or", "Xor"):
    case("bool[H,1] x, bool[W] t", f"y = {op}(x, t)", 2)
for op in ('BitShift<direction="LEFT">', "BitwiseAnd", "BitwiseOr", "BitwiseXor"):
    case("uint8[H] x, uint8[H] t", f"y = {op}(x, t)", 1)
case("bool[H,1] c, float[W] x, float[B,1,1] t", "y = Where(c, x, t)", 3)

case(ROWS + ", float[8] b", "y = com.microsoft.BiasGelu(x, b)", 2)
case(ROWS + ", float[8] b", "y = com.microsoft.FastGelu(x, b)", 2)
case(ROWS, "y = QuantizeLinear(x, s, z)", 3, Q8)
case(ROWS, "y = com.microsoft.QuantizeLinear(x, s, z)", 3, Q8)
case("uint8[H,2,W] x, float[2] s", "y = DequantizeLinear(x, s)", 2)
case("uint8[H] x", "y = com.microsoft.DequantizeLinear(x, s, z)", 1, Q8)
for op in ("QLinearAdd", "QLinearMul"):
    case("uint8[H,W] x, uint8[W] t", f"y = com.microsoft.{op}(x, s, z, t, s, z, s, z)", 2, Q8)
for op in ("QLinearLeakyRelu", "QLinearSigmoid"):
    case("uint8[H] x", f"y = com.microsoft.{op}(x, s, z, s, z)", 1, Q8)
case("uint8[H,W] x", "y = com.microsoft.QLinearSoftmax<opset=13>(x, s, z, s, z)", 1, Q8)
case("uint8[H,W] x", "y = com.microsoft.QLinearConcat<axis=1>(s, z, x, s, z, x, s, z)", 1, Q8)

case("float[B,1,H,8] x, float[3,8,W] t", "y = MatMul(x, t)", 4)
case(ROWS + ", float[8] t", "y = MatMul(x, t)", 2)
case("float[B,8,H] x, float[B,W,8] t", "y = com.microsoft.FusedMatMul<transA=1, transB=1>(x, t)", 3)
case("uint8[B,H,8] x, uint8[8,5] t, uint8[5] tz", "y = MatMulInteger(x, t, z, tz)", 2, Q8)
case("uint8[H,8] x, uint8[8,W] t", "y = QLinearMatMul(x, s, z, t, s, z, s, z)", 2, Q8)
case("uint8[H,8] x, uint8[8,W] t", "y = com.microsoft.MatMulIntegerToFloat(x, t, s, s)", 2, Q8)
case(
    "float[B,H,32] x, uint8[4,1,16] t, float[4] s",
    "y = com.microsoft.MatMulNBits<K=32, N=4, bits=4, block_size=32>(x, t, s)",
    2,
)
case(
    "float[B,H,32] x, uint8[64] t, float[4] s",
    "y = com.microsoft.MatMulBnb4<K=32, N=4, block_size=32, quant_type=1>(x, t, s)",
    2,
)
case("float[8,H] x, float[W,8] t, float[H,1] c", "y = Gemm<transA=1, transB=1>(x, t, c)", 2)
case("float[H,8] x, float[8,W] t", 'y = com.microsoft.FusedGemm<activation="Relu">(x, t)', 2)
case("uint8[H,8] x, uint8[8,W] t", "y = com.microsoft.QGemm(x, s, z, t, s, z)", 1, Q8)
case(ROWS + ", float[B,W,8] t", 'y = Einsum<equation="...ik,...jk->...ji">(x, t)', 3)

for op in ("Hardmax", "LogSoftmax", "Softmax", "LpNormalization"):
    case(ROWS, f"y = {op}<axis=1>(x)", 2)
case(ROWS, "y = Softmax<axis=1>(x)", 1, opset=11)
case(ROWS, "y, i = TopK(x, k)", 2, "<int64[1] k = {3}>")
case(ROWS, "y = CumSum(x, a)", 2, "<int64 a = {1}>")
case(ROWS + ", float[8] g", "y, m = LayerNormalization(x, g, g)", 2)
case(ROWS + ", float[8] g", "y = RMSNormalization(x, g)", 2, opset=23)
case(ROWS + ", float[8] g", "y = SimplifiedLayerNormalization(x, g)", 2)
for op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
    case(ROWS + ", float[1,H,8] t, float[8] g", f"y = com.microsoft.{op}(x, t, g)", 2)
case(IMAGE + ", float[2] g", "y = BatchNormalization(x, g, g, g, v)", 3, "<float[2] v = {1, 2}>")
case(IMAGE, "y = LRN<size=3>(x)", 3)
case(IMAGE + ", float[2] g, float[2] b", "y = InstanceNormalization(x, g, b)", 3)
case("float16[B,2,H] x, float16[2] g", "y = InstanceNormalization(x, g, g)", 2, opset=11)
case("float[B,6,H] x, float[6] g, float[6] b", "y = GroupNormalization<num_groups=2>(x, g, b)", 2)
for op in "L1 L2 LogSumExp Max Mean Min Sum SumSquare".split():
    case(ROWS, f"t = Neg(x) y = Reduce{op}<keepdims=0>(t, a)", 3, "<int64[1] a = {1}>")
for op in ("LogSum", "Prod"):
    case(ROWS, f"y = Reduce{op}<axes=[-1]>(x)", 2, opset=13)
case("float16[B,H,8] x", "t = Neg(x) y = ReduceMean(t)", 3, opset=12)
for op in ("ArgMax", "ArgMin"):
    case(ROWS, f"y = {op}<axis=1, keepdims=0>(x)", 2)
for op in ("GlobalAveragePool", "GlobalMaxPool"):
    case(IMAGE, f"t = Neg(x) y = {op}(t)", 4)
case(IMAGE, "y = GlobalLpPool(x)", 2)

case(ROWS, "y = Transpose<perm=[2,0,1]>(x)", 3)
case(ROWS, "y = Reshape(x, t)", 3, "<int64[4] t = {0, 0, 2, 4}>")
case("float[H,3,W] x", "y = Reshape(x, t)", 1, "<int64[2] t = {0, -1}>")
case("float[H,2,4] x", "y = Flatten<axis=2>(x)", 2)
case("float[H,1,W] x", "y = Squeeze(x, a)", 2, "<int64[1] a = {1}>")
case("float[H,W] x", "y = Unsqueeze<axes=[0,-2]>(x)", 2, opset=11)
case(ROWS + ", float[B,W,8] t", "y = Concat<axis=1>(x, t)", 2)
case(ROWS, "y, t = Split<axis=2, num_outputs=2>(x)", 2)
for start, end, step in ((1, -2, 1), (0, 2**62, 2), (2, -1, 3)):
    bounds = f"<int64[1] s = {{{start}}}, int64[1] e = {{{end}}}, int64[1] a = {{1}}, int64[1] n = {{{step}}}>"
    case(ROWS, f"y{step} = Slice(x, s, e, a, n) y = Neg(y{step})", 3, bounds)
for mode in ("constant", "reflect", "edge"):
    case(ROWS, f'y = Pad<mode="{mode}">(x, p)', 3, "<int64[6] p = {0, 5, 0, 0, 3, 2}>")
case(ROWS, 'y = Pad<mode="wrap">(x, p)', 2, "<int64[6] p = {0, 1, 0, 0, 1, 0}>")
case(ROWS, "y = Tile(x, r)", 2, "<int64[3] r = {1, 2, 1}>")
case(ROWS + ", float[B,1,8] t", "s = Shape(x) y = Expand(t, s)", 3)
case(ROWS, "s = Shape(x) t = ConstantOfShape(s) y = Add(t, x)", 3)
case("float[B,3,W] x, int64[H,2] i", "y = Gather<axis=1>(x, i)", 4)
case("float[3,W] x, int64[H,W] i", "y = GatherElements(x, i)", 2)
case(
    "uint8[3,16] x, int64[B,H] i, float[3,1] s",
    "y = com.microsoft.GatherBlockQuantized<bits=4, block_size=32>(x, i, s)",
    2,
)
case(ROWS, "y = Trilu(x)", 1)
case("float[B,4,H,W] x", "y = DepthToSpace<blocksize=2>(x)", 3)
case(IMAGE, "y = SpaceToDepth<blocksize=2>(x)", 3)

for options in (
    "pads=[1,1,1,1]",
    "strides=[2,3], pads=[2,0,0,1]",
    "strides=[4,1], dilations=[1,2]",
    "pads=[4,0,5,0]",
    'strides=[2,3], auto_pad="SAME_UPPER"',
    'strides=[1,2], auto_pad="SAME_LOWER"',
):
    case(IMAGE + ", float[3,2,3,4] w", f"y = Conv<{options}>(x, w)", 3)
case(IMAGE + ", float[3,2,3,3] w", 'y = com.microsoft.FusedConv<activation="Relu">(x, w)', 3)
case("uint8[B,2,H] x, uint8[3,2,3] w", "y = ConvInteger<pads=[1,1]>(x, w, z)", 2, Q8)
case("uint8[B,2,H] x, uint8[3,2,3] w", "y = QLinearConv(x, s, z, w, s, z, s, z)", 2, Q8)
case(
    "uint8[B,2,H] x, uint8[3,2,3] w", "y = com.microsoft.QLinearConv(x, s, z, w, s, z, s, z)", 2, Q8
)
for options in (
    "strides=[2,5]",
    "strides=[2,3], pads=[2,1,0,2], output_padding=[1,0]",
    "dilations=[2,1]",
):
    case(IMAGE + ", float[2,3,3,4] w", f"y = ConvTranspose<{options}>(x, w)", 3)
for op in ("AveragePool", "LpPool", "MaxPool"):
    case(IMAGE, f"y = {op}<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1]>(x)", 4)
    case(IMAGE, f'y = {op}<kernel_shape=[3,2], strides=[2,1], auto_pad="SAME_UPPER">(x)', 4)
for op in ("AveragePool<count_include_pad=1, ", "MaxPool<"):
    case(IMAGE, f"y = {op}kernel_shape=[3,2], strides=[2,2], pads=[0,1,0,1], ceil_mode=1>(x)", 4)
case(
    "uint8[B,2,H] x", "y = com.microsoft.QLinearAveragePool<kernel_shape=[3]>(x, s, z, s, z)", 3, Q8
)
for method in ("nearest", "linear", "cubic"):
    for mode in ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"):
        resize = f'y = Resize<mode="{method}", coordinate_transformation_mode="{mode}">'
        axes = {"align_corners": 2, "pytorch_half_pixel": 3}.get(mode, 4)
        case(IMAGE, resize + '(x, "", s)', axes, "<float[4] s = {1, 1, 3, 0.5}>")
case(IMAGE, 'y = Resize<mode="linear", antialias=1>(x, "", s)', 4, "<float[4] s = {1, 1, 0.25, 2}>")
case(IMAGE, 's = Shape(x) t = Mul(s, k) y = Resize(x, "", "", t)', 4, "<int64[4] k = {1, 1, 2, 1}>")
case(IMAGE, 'y = Resize<mode="linear">(x, s)', 4, "<float[4] s = {1, 1, 2, 4}>", opset=10)

case(HEADS + ", bool[B,1,H,W] m", "t = Not(m) y = Attention(q, k, v, t)", 3, opset=23)
case(HEADS, "y = Attention<is_causal=1>(q, k, v)", 3, opset=23)
case(HEADS + ", float[H,W] m", "y = Attention<is_causal=1>(q, k, v, m)", 3, opset=23)
case(
    ROWS + ", float[B,W,8] k", "y = Attention<q_num_heads=2, kv_num_heads=2>(x, k, k)", 2, opset=23
)
case(
    ROWS + ", float[B,W,8] k, int32[B,W] m, float[1,2,H,W] b",
    'y = com.microsoft.MultiHeadAttention<num_heads=2>(x, k, k, "", m, b)',
    2,
)
case(ROWS + ", float[8,24] w, float[24] b", "y = com.microsoft.Attention<num_heads=2>(x, w, b)", 1)
case(
    "float[B,H,16] x, float[B,H,8] k",
    """h = Shape<start=1, end=2>(x) n = Cast<to=6>(h) b = Shape<end=1>(x) l = Sub(n, one) t = Expand(l, b)
    y, pk, pv = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(x, k, k, "", "", t, n)""",
    1,
    "<int32 one = {1}>",
)
ROTARY = "float[B,2,H,8] x, float[99,4] c, float[99,4] s, int64[B,H] p"
case(ROTARY, "y = RotaryEmbedding(x, c, s, p)", 2, opset=23)
case(ROTARY, "y = com.microsoft.RotaryEmbedding(x, p, c, s)", 2)

for axis in (0, 1, -1):
    case(
        "int64[B,H] x",
        f"y = OneHot<axis={axis}>(x, n, v)",
        2,
        "<int64 n = {2}, float[2] v = {3, 5}>",
    )
for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    for count, way in ((1, "forward"), (1, "reverse"), (2, "bidirectional")):
        weights = f"float[{count},{2 * gates},3] w, float[{count},{2 * gates},2] r"
        case(
            f"float[W,H,3] x, {weights}, int32[H] n, float[{count},H,2] s",
            f'y, t = {op}<hidden_size=2, direction="{way}">(x, w, r, "", n, s)',
            1,
        )
case(
    "float[W,H,3] x, float[1,8,3] w, float[1,8,2] r, float[1,H,2] s, float[1,6] p",
    'y, t, c = LSTM<hidden_size=2>(x, w, r, "", "", s, s, p)',
    1,
)

TREE = """nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[1,0,0],
    nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_values=[1.0,0.0,0.0], nodes_truenodeids=[1,0,0],
    nodes_falsenodeids=[2,0,0], {0}_treeids=[0,0], {0}_nodeids=[1,2], {0}_ids=[0,1],
    {0}_weights=[0.25,0.75]"""
SVM = """kernel_type="RBF", kernel_params=[0.5,0.0,3.0], support_vectors=[0.0,1.0,2.0,1.0],
    coefficients=[1.0,-1.0], rho=[0.125]"""
LINEAR = "coefficients=[1.0,-2.0,0.5,3.0], intercepts=[0.5,-1.0]"
for outputs, op in (
    ("y", "Scaler<offset=[1.0,2.0], scale=[3.0,4.0]>"),
    ("y", 'Normalizer<norm="L2">'),
    ("y", "Imputer<imputed_value_floats=[1.0,2.0]>"),
    ("y", f"LinearRegressor<{LINEAR}, targets=2>"),
    ("y, p", f'LinearClassifier<{LINEAR}, classlabels_ints=[4,7], post_transform="SOFTMAX">'),
    ("y", f"SVMRegressor<{SVM}, n_supports=2>"),
    ("y, p", f"SVMClassifier<{SVM}, vectors_per_class=[1,1], classlabels_ints=[4,7]>"),
    ("y", f"TreeEnsembleRegressor<{TREE.format('target')}, n_targets=2>"),
    ("y, p", f"TreeEnsembleClassifier<{TREE.format('class')}, classlabels_int64s=[4,7,9]>"),
):
    case("float[H,2] x", f"{outputs} = ai.onnx.ml.{op}(x)", 1)
for more in ("", f", prob_a={[1.0] * 6}, prob_b={[0.5] * 6}"):
    machine = f"""support_vectors={[0.0, 1.0, 2.0, 3.0] * 2}, coefficients={[1.0, -1.0, 0.5] * 4},
        rho={[0.25] * 6}, vectors_per_class=[1,1,1,1], classlabels_ints=[1,2,3,4]{more},
        kernel_params=[0.5,0.0,3.0]"""
    case("float[H,2] x", f"y, p = ai.onnx.ml.SVMClassifier<{machine}>(x)", 1)
case(
    "float[H,2] x",
    """y = ai.onnx.ml.TreeEnsemble<n_targets=2, tree_roots=[0], nodes_featureids=[1],
    nodes_modes=uint8[1] {0}, nodes_splits=float[1] {1.0}, nodes_truenodeids=[0], nodes_trueleafs=[1],
    nodes_falsenodeids=[1], nodes_falseleafs=[1], leaf_targetids=[0,1],
    leaf_weights=float[2] {0.25,0.75}>(x)""",
    1,
    opset=22,
)
case("float[H,W] x", "y = ai.onnx.ml.Binarizer<threshold=1.0>(x)", 2)
case("int64[H,W] x", "y = ai.onnx.ml.OneHotEncoder<cats_int64s=[2,0]>(x)", 2)
case("int64[H,W] x", "y = ai.onnx.ml.LabelEncoder<keys_int64s=[2], values_floats=[5.0]>(x)", 2)
case(
    "int64[H] x",
    """t = ai.onnx.ml.CategoryMapper<cats_int64s=[1,2], cats_strings=["a","b"]>(x)
    y = ai.onnx.ml.CategoryMapper<cats_int64s=[8,9], cats_strings=["b","a"]>(t)""",
    1,
)
case("float[H,3] x, int64[2] i", "y = ai.onnx.ml.ArrayFeatureExtractor(x, i)", 1)
case(
    "float[H,3] x, float[H,2] t", "y = ai.onnx.ml.FeatureVectorizer<inputdimensions=[3,2]>(x, t)", 1
)


def build(inputs, constants, body, opset):
    text = f"g ({inputs}) => (y) {constants} {{ {body} }}"
    proto = parse(
        text, f'"" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : {5 if opset > 21 else 3}'
    )
    last = proto.graph.node[-1]
    proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in last.output if n != "y")
    for value in proto.graph.output:
        value.ClearField("type")
    return proto

"""Each lowering rule, alone, against the onnxruntime kernel that it replaces."""

import math
from collections import defaultdict

import numpy as np
import pytest
from helpers import run
from lowering import (
    assert_close,
    bools,
    case,
    converted,
    extremes,
    floats,
    ints,
    ops_of,
    sized,
    weight,
    with_weights,
)
from onnx import helper

from graphcut.errors import InputError
from graphcut.ir.model import Model
from graphcut.ir.ops.lower import RULES
from graphcut.passes.convert import schemas
from graphcut.passes.convert.legalise import Target
from graphcut.passes.convert.lower import lowered
from graphcut.passes.pipeline import PassContext

X, IMAGE, HIDDEN = floats("N", 3, "S"), floats("N", 4, "S", 6), floats("N", "S", 8)
FIXED, POSITIVE = floats("N", 2, 4, 6), floats("N", 3, low=0.1)
WIDE, ODD = floats("N", 40, low=-30, high=30), extremes("N", 40)
W4, W8 = weight(4), weight(8)
BYTES, ZERO = ints("N", 4, 3, 3, low=0, high=255, dtype="uint8"), np.uint8(120)
QUANTISED = BYTES, 0.02, ZERO
ROWS, SIGNED = (
    ints("N", 8, low=0, high=255, dtype="uint8"),
    weight(8, 4, low=-60, high=60, dtype="i1"),
)
CACHES = weight(16, 2), weight(16, 2, low=0)
PAST = floats("N", 2, 3, 4)


def ms(op, *inputs, **options):
    return case(f"com.microsoft.{op}", *inputs, **options)


def resize(*inputs, how="half_pixel", **options):
    return case("Resize", *inputs, coordinate_transformation_mode=how, **options)


def scales(*numbers):
    return np.array(numbers, np.float32)


def group_query(new, past, total, **options):
    """`total` gives the valid keys of each row."""
    batch = 1 if new == "S" and past else "N"  # the kernel continues only one prompt
    query, key, cache = floats(batch, new, 64), floats(batch, new, 32), floats(batch, 2, past, 16)
    lengths = sized((batch,), "int32", lambda **sizes: np.array(total(**sizes))[: sizes["N"]] - 1)
    longest = sized((), "int32", lambda **sizes: max(total(**sizes)))
    inputs = query, key, key, cache, cache, lengths, longest, weight(16, 8), weight(16, 8, low=0)
    options |= {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": (1, 1, 1)}
    return ms("GroupQueryAttention", *inputs, **options)


CASES = [
    *(case(op, WIDE) for op in "Erf Gelu Tanh Sigmoid Softplus Elu HardSigmoid LeakyRelu".split()),
    *(case(op, ODD) for op in "Relu Neg Abs Sign Ceil Floor IsNaN IsInf Erf Tanh Sigmoid".split()),
    *(case(op, POSITIVE) for op in "Sqrt Reciprocal Sinh Cosh Sin Cos Size".split()),
    *(case(op, ODD, ODD) for op in "Add Sub Max Min Greater Less Equal".split()),
    *(case(op, ints("N", 9), ints(9)) for op in "GreaterOrEqual LessOrEqual Equal".split()),
    *(case(op, bools("N", 9), bools(9)) for op in "And Or Xor Equal".split()),
    *(case(op, X, X, X) for op in ("Sum", "Mean")),
    *(case(op, X, 0.5) for op in ("Max", "Min", "PRelu")),
    *(case(op, X, axis=1) for op in ("Softmax", "LogSoftmax", "Flatten", "LpNormalization")),
    case("Erf", floats("N", 9, dtype="float16")),
    case("Gelu", WIDE, approximate="tanh"),
    case("IsInf", ODD, detect_positive=0),
    case("Tan", floats("N", 3, low=-1, high=1)),
    case("Not", bools("N", 4)),
    case("Div", X, floats("S", low=0.1)),
    case("Clip", ODD, -1.0, 2.0),
    case("CastLike", X, ints(1)),
    case("Dropout", X, 0.5, outputs=(1, 1)),
    case("Identity", X),
    case("Pow", X, 3.0),
    case("Pow", POSITIVE, -0.5),
    case("Pow", X, np.int64(2)),
    case("Mod", ints("N", 9), [3, -3, 2, -2, 5, -5, 1, -1, 7]),
    case("Mod", ints("N", 9), [-3], fmod=1),
    case("Where", bools("N", 1), extremes(40), ODD),
    case("Where", bools("N", 4), 0.0, -np.inf),
    case("Where", bools("N", 4), ints(4), ints("N", 1)),
    case("Where", bools("N", 3), POSITIVE, 2.0),
    # Normalisations and reductions
    case("LayerNormalization", floats("N", "S", 8, low=95, high=105), W8, W8, epsilon=0.1),
    case("LayerNormalization", FIXED, weight(4, 6), axis=2, outputs=(1, 1, 1)),
    case("LayerNormalization", floats("N", 8, dtype="float16", high=900), W8.astype("float16")),
    case("RMSNormalization", HIDDEN, W8, opset=23),
    case("SimplifiedLayerNormalization", HIDDEN, W8, epsilon=0.1, opset=23),
    case("InstanceNormalization", IMAGE, W4, W4),
    case("GroupNormalization", IMAGE, W4, W4, num_groups=2),
    case("BatchNormalization", IMAGE, W4, W4, W4, W4 + 2),
    case("MeanVarianceNormalization", IMAGE, axes=[0, 2, 3]),
    *(case(f"Reduce{op}", IMAGE, [-1], keepdims=0) for op in "Mean Sum Min LogSumExp".split()),
    case("ReduceMean", IMAGE, [0, 2]),
    case("GlobalAveragePool", FIXED),
    case("GlobalMaxPool", FIXED),
    # Moving and indexing
    case("Flatten", IMAGE, axis=-1),
    case("Squeeze", floats("N", 1, "S"), [1]),
    case("Unsqueeze", X, [0, -1]),
    case("Split", X, axis=2, num_outputs=2, outputs=(1, 1)),
    case("Split", X, [1, 2], axis=1, outputs=(1, 1)),
    case("Slice", FIXED, [1, -2], [4, 0], [2, 3], [2, -1]),
    case("Expand", extremes("N", 1, 1), [2, 1, 3, 4]),
    case("Expand", bools(3, 1), sized((3,), "int64", lambda N, S: [N, 1, S])),
    case("Tile", X, [2, 1, 3]),
    case("Tile", X, ints(3, low=0, high=3)),
    case("ConstantOfShape", ints(2, low=1), value=helper.make_tensor("", 7, [1], [5])),
    case("Range", ints(), ints(low=2, high=9), np.int64(1)),
    case("Range", floats(low=2), floats(high=0), -0.5),
    case("Trilu", extremes("N", 4, "S"), np.int64(1)),
    case("Trilu", X, upper=0),
    case("EyeLike", floats("N", "S"), k=1),
    *(case("Pad", X, [0, 1, 2, 0, 2, 1], mode=m) for m in "constant edge reflect wrap".split()),
    case("Pad", X, [-1, 2], 1.5, [1]),
    case("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    case("DepthToSpace", floats("N", 8, "S", 2), blocksize=2),
    case("SpaceToDepth", FIXED, blocksize=2),
    case("GatherND", X, ints("S", 2, low=-1, high=1)),
    case("GatherND", X, ints("N", 4, 1, low=-3, high=3), batch_dims=1),
    case("GatherElements", X, ints("N", 2, 4, low=-3, high=3), axis=2),
    case("Gather", X, np.int64(-1), axis=2),
    case("Gather", X, [1, 2], axis=1),
    case("OneHot", ints("N", 3), np.int64(4), scales(2, 5), axis=1),
    case("TensorScatter", FIXED, floats("N", 2, 2, 6), ints("N", low=0, high=3), opset=24),
    case("CumSum", ints("N", "S"), np.int64(1), exclusive=1),
    case("CumSum", X, np.int64(1), reverse=1),
    resize(IMAGE, None, scales(1, 1, 2, 3), how="asymmetric", nearest_mode="floor"),
    resize(FIXED, None, None, [7, 4], axes=[2, 3]),
    resize(FIXED, None, scales(1, 1, 1.7, 0.6), mode="linear"),
    resize(FIXED, None, None, [9, 9], axes=[2, 3], mode="cubic", how="align_corners"),
    resize(FIXED, None, scales(1, 1, 0.5, 0.4), mode="linear", antialias=1),
    # Products and signals
    case("Gemm", floats(3, "N"), weight(4, 3), W4, transA=1, transB=1, alpha=2.0, beta=0.5),
    case("MatMul", HIDDEN, weight(8, 3)),
    case("Einsum", IMAGE, IMAGE, equation="bhqd,bhkd->bhqk"),
    case("Einsum", HIDDEN, floats("N", 8, 2, 3), equation="bqc,bchw->bqhw"),
    case("Einsum", floats("N", "S", "S"), floats("S"), floats(2), equation="...ii,i,j"),
    case("Einsum", floats("N", 1), floats(3, 4), equation="ij,kj->ki"),
    case("STFT", floats("N", 32, 1), np.int64(4), W8),
    case("DFT", floats("N", 6, 2), inverse=1),
    case("DFT", floats("N", 6, 3, 1), np.int64(8), np.int64(1), onesided=1),
    case("GridSample", IMAGE, floats("N", 3, "S", 2, low=-1.3, high=1.3)),
    case("GridSample", IMAGE, floats("N", 3, 2, 2), mode="nearest", padding_mode="border"),
    # Quantised ops
    case("QuantizeLinear", IMAGE, W4 / 50 + 0.03, np.array([1, 2, 3, 4], "i1")),
    case("DequantizeLinear", ROWS, weight(1, 1)[0, 0], ZERO),
    case("DequantizeLinear", ints(2, 8, dtype="int8"), weight(2, 2), block_size=4),
    case("MatMulInteger", ROWS, SIGNED, ZERO, np.int8(3)),
    ms("QuantizeLinear", X, 0.02, ZERO),
    ms("DequantizeLinear", *QUANTISED),
    ms("MatMulIntegerToFloat", ROWS, SIGNED, 0.01, W4, ZERO, None, W4),
    ms("DynamicQuantizeMatMul", HIDDEN, SIGNED, W4, None, W4),
    ms("QGemm", ROWS, 0.01, ZERO, SIGNED, 0.03, np.int8(0), np.arange(4, dtype="i4")),
    *(ms(f"QLinear{op}", *QUANTISED, *QUANTISED, 0.037, ZERO) for op in ("Add", "Mul")),
    *(ms(f"QLinear{op}", *QUANTISED, 0.0371, ZERO) for op in ("Sigmoid", "GlobalAveragePool")),
    ms("QLinearLeakyRelu", *QUANTISED, 0.037, ZERO, alpha=0.3),
    ms("QLinearAveragePool", *QUANTISED, 0.0371, ZERO, kernel_shape=[2, 2]),
    ms("QLinearSoftmax", ROWS, 0.02, ZERO, 1 / 256, np.uint8(0), axis=1, opset=13),
    case("QLinearMatMul", ROWS, 0.01, ZERO, SIGNED, W4 / 99 + 0.02, np.zeros(4, "i1"), 0.037, ZERO),
    ms(
        "QAttention",
        ints("N", "S", 8, low=0, high=255, dtype="uint8"),
        *(np.tile(SIGNED, 6), weight(24), 0.01, 0.01, None, ZERO, np.int8(1)),
        num_heads=2,
    ),
    ms("QLinearConcat", 0.037, ZERO, *QUANTISED, *QUANTISED, axis=1),
    ms(
        "MatMulNBits",
        *(floats("N", 40), weight(4, 3, 8, low=0, high=255, dtype="u1"), weight(12)),
        *(weight(8, low=0, high=255, dtype="u1"), None, W4),
        **{"K": 40, "N": 4, "bits": 4, "block_size": 16},
    ),
    ms(
        "GatherBlockQuantized",
        *(weight(5, 16, low=0, high=255, dtype="u1"), ints("N", "S"), weight(5, 2)),
        **{"bits": 4, "block_size": 16},
    ),
    # onnxruntime's fusions
    *(ms(op, HIDDEN, W8) for op in ("BiasGelu", "FastGelu")),
    *(ms(op, WIDE) for op in ("Gelu", "QuickGelu")),
    ms("SkipLayerNormalization", HIDDEN, HIDDEN, W8, W8, W8, outputs=(1, 0, 0, 1)),
    ms("SkipSimplifiedLayerNormalization", HIDDEN, HIDDEN, W8, epsilon=0.1, outputs=(1, 0, 0, 1)),
    ms(
        "EmbedLayerNormalization",
        *[ints("N", "S", low=0, high=2, dtype="int32")] * 2,
        *(weight(3, 8), weight(9, 8), weight(2, 8), W8, W8),
        ints("N", "S", low=0, high=2, dtype="int32"),
        outputs=(1, 1),
    ),
    ms("FusedConv", IMAGE, weight(4, 4, 1, 1), W4, IMAGE, activation="Relu"),
    ms("FusedConv", IMAGE, weight(2, 4, 3, 3), activation="Clip", activation_params=[0.0, 1.0]),
    ms("FusedGemm", POSITIVE, weight(3, 4), W4, activation="LeakyRelu", activation_alpha=0.3),
    ms("FusedMatMul", HIDDEN, HIDDEN, transB=1, alpha=0.5),
    ms("FusedMatMul", floats("S", "N", 8), floats("N", 8, 2), transBatchA=1),
    ms("TransposeMatMul", HIDDEN, HIDDEN, transA=1),
    *(
        ms("Attention", HIDDEN, weight(8, 24), weight(24), mask, num_heads=2)
        for mask in (
            None,
            ints("N", low=1, high=4, dtype="int32"),
            sized(("N", "S"), "int32", lambda N, S: np.arange(S) % 2),
        )
    ),
    ms(
        "Attention",
        *(HIDDEN, weight(8, 24), weight(24), None, floats(2, "N", 2, 3, 4)),
        **{"num_heads": 2, "unidirectional": 1, "outputs": (1, 1)},
    ),
    ms(
        "MultiHeadAttention",
        *(HIDDEN, HIDDEN, HIDDEN, weight(24), None, floats(1, 2, "S", "S")),
        **{"num_heads": 2, "scale": 0.3},
    ),
    ms(
        "MultiHeadAttention",
        *(HIDDEN, HIDDEN, HIDDEN, None, None, None, PAST, PAST),
        **{"num_heads": 2, "unidirectional": 1, "outputs": (1, 1, 1)},
    ),
    ms("MultiHeadAttention", HIDDEN, PAST, PAST, weight(24), num_heads=2),
    ms("RotaryEmbedding", HIDDEN, ints("N", "S", low=0), *CACHES),
    ms("RotaryEmbedding", IMAGE, [3], *CACHES, interleaved=1, rotary_embedding_dim=4, num_heads=4),
    group_query("S", 0, lambda N, S: [S, S]),
    group_query("S", 4, lambda N, S: [S + 4], local_window_size=3),
    group_query(1, 4, lambda N, S: [5, 3], softcap=2.0, rotary_interleaved=1),
]
#: onnxruntime has no CPU kernel for these. `test_rules_without_a_kernel` has their formulas.
WITHOUT_KERNEL = {
    *("BiasAdd", "BiasSoftmax", "BiasSplitGelu", "GemmFastGelu", "GroupNorm", "NhwcConv"),
    *("Expm1", "Log1p"),
}
BY_OP = defaultdict(list)
for each in CASES:
    BY_OP[each.op].append(each)


def name_of(key):
    return ".".join(filter(None, key))


@pytest.mark.parametrize("key", [k for k in RULES if k[1] not in WITHOUT_KERNEL], ids=name_of)
def test_each_rule_gives_what_the_kernel_gives(key, monkeypatch):
    monkeypatch.setattr(schemas, "function_body", lambda *_: None)
    rules, used = list(RULES[key]), set()
    for given in BY_OP[name_of(key)]:
        model, expected, applied = given.model(), given.expected(), False
        is_finite = all(np.isfinite(x).all() for fed, _ in expected for x in fed.values())
        for rule in rules:
            if rule.caveat and not (is_finite and np.isfinite(expected[0][1]["y0"]).all()):
                continue
            monkeypatch.setitem(RULES, key, [rule])
            try:
                result = only_by_rule(model, key)
            except InputError:
                continue
            assert_close(result, expected, 0.03 if "0.021" in rule.caveat else 2e-5)
            used.add(rule)
            applied = True
        assert applied, given
    assert {rule.spell.__name__ for rule in set(rules) - used} <= UNREACHED.get(key[1], set())


#: Rules that no kernel can judge. `FORMULAS` has them.
UNREACHED = {"Where": {"_select_booleans"}}


def only_by_rule(model, key):
    """Refuse the node itself, and allow any new one, even of its op."""

    context = PassContext(None, print)
    target = Target(model.opset_import[0].version, lambda n, _: n.name, approximate=True)
    with context.weights:
        done = lowered(Model(model), target, context)
        if done.left:
            raise InputError(done.left[0].reason)
        return with_weights(done.model)


def gelu(x):

    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def group_norm(x, scale, bias):
    groups = x.reshape(len(x), -1, 2, 3)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / groups.std((1, 3), keepdims=True)
    return normal.reshape(x.shape) * scale + bias


TINY = floats("N", 30, low=-1e-6, high=1e-6)
FORMULAS = [
    (ms("BiasAdd", HIDDEN, W8, HIDDEN), lambda x, b, skip: x + b + skip),
    (ms("BiasSoftmax", HIDDEN, W8, axis=2, is_inner_broadcast=0), lambda x, b: softmax(x + b)),
    (ms("BiasSplitGelu", HIDDEN, W8), lambda x, b: (x + b)[..., :4] * gelu((x + b)[..., 4:])),
    (ms("GemmFastGelu", HIDDEN, weight(8, 4), W4), lambda x, w, b: gelu(x @ w + b)),
    (ms("GroupNorm", IMAGE, weight(6), weight(6), groups=2, activation=0), group_norm),
    (ms("NhwcConv", IMAGE, weight(3, 1, 1, 6)), lambda x, w: x @ w[:, 0, 0].T),
    (case("Where", bools("N", 9), bools(9), bools(1)), np.where),
    *((case("Expm1", x, opset=29), np.expm1) for x in (TINY, WIDE)),
    *((case("Log1p", x, opset=29), np.log1p) for x in (TINY, POSITIVE)),
]


@pytest.mark.parametrize(("given", "formula"), FORMULAS, ids=[c.op for c, _ in FORMULAS])
def test_rules_without_a_kernel(given, formula):

    if given.opset > schemas.NEWEST:
        pytest.skip("this onnx lacks the op")
    result, _ = converted(given.model(), 13, unsupported=given.op)
    assert given.op.rpartition(".")[2] not in ops_of(result)
    for fed in given.feeds():
        inputs = [fed.get(f"x{at}", value) for at, value in enumerate(given.inputs)]
        exact = given.op in ("Expm1", "Log1p")
        limits = {"rtol": 1e-5} if exact else {"atol": 1e-3}
        np.testing.assert_allclose(run(result, fed)["y0"], formula(*inputs), **limits)

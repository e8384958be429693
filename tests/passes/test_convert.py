import random
import shlex
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from helpers import assert_same, manifest, parse, run, run_by_hand, save
from lowering import assert_close, case, converted, floats, ints, ops_of, sized, weight

import graphcut
from graphcut.errors import InputError, MismatchError
from graphcut.ir.model import Model
from graphcut.ir.ops.lower import RULES
from graphcut.ir.ops.lower.rule import Rule
from graphcut.passes.convert import for_provider
from graphcut.passes.convert.convert import Convert
from graphcut.passes.pipeline import PassContext

X, IMAGE, W4 = floats("N", 3, "S"), floats("N", 4, "S", 6), weight(4)
SCALES, NONE = np.array([1, 1, 2, 1.5], np.float32), np.zeros(0, np.float32)
ROWS = {"x": np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4)}

STEPS = [
    *(
        case(op, X, opset=v, axis=1)
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for v in (11, 13)
    ),
    *(case("Softmax", X, opset=opset) for opset in (9, 13)),
    case("Squeeze", floats("N", 1), axes=[1], opset=11),
    case("Unsqueeze", X, [-1, 0]),
    case("ReduceMean", X, axes=[1], keepdims=0, opset=11),
    case("ReduceSumSquare", X, noop_with_empty_axes=1),
    case("ReduceMax", ints("N", 4, low=0, high=2, dtype="bool"), [1]),
    case("Split", X, split=[1, 2], axis=1, outputs=(1, 1), opset=11),
    case("Split", floats("N", 4), axis=1, outputs=(1, 1), opset=11),
    case("Split", X, axis=2, num_outputs=2, outputs=(1, 1)),
    case("Split", X, sized((2,), "int64", lambda N, S: [1, S - 1]), axis=2, outputs=(1, 1)),
    case("Shape", X, start=-2, end=-1),
    case("Reshape", floats(0, "N", "S"), sized((2,), "int64", lambda N, S: [S, 0]), allowzero=1),
    case("Reshape", X, sized((2,), "int64", lambda N, S: [S, 3 * N]), allowzero=1),
    case("Reshape", floats(0, 3), [3, 0], allowzero=1),
    case("Reshape", floats(0, 3), sized(("S",), "int64", lambda N, S: range(S)[::-1]), allowzero=1),
    case("ArgMax", ints("N", 9, low=0, high=2, dtype="int32"), axis=1, select_last_index=1),
    case("Slice", X, starts=[1], ends=[3], axes=[2], opset=9),
    case("TopK", X, k=2, opset=9, outputs=(1, 1)),
    case("Clip", X, min=-1.0, opset=9),
    case("Clip", ints("N", 9), np.int64(-1), np.int64(2)),
    case("Pad", X, pads=[0, 1, 0, 0, 0, 2], value=1.5, opset=9),
    case("Pad", X, ints(2, low=0), None, [-1]),
    case("Dropout", X, ratio=0.3, opset=10),
    case("Upsample", IMAGE, scales=SCALES.tolist(), mode="linear", opset=8),
    case("Upsample", IMAGE, sized((4,), "float32", lambda N, S: [1, 1, N, 1.5]), opset=9),
    case("Resize", IMAGE, SCALES, opset=10),
    case("Resize", IMAGE, 1 / SCALES, opset=10),
    case(
        "Resize",
        *(IMAGE, NONE, SCALES),
        coordinate_transformation_mode="tf_half_pixel_for_nn",
        nearest_mode="floor",
        opset=11,
    ),
    case("Resize", IMAGE, None, None, [7, 4], axes=[3, 2], mode="linear"),
    case("Scatter", X, ints(1, 1, 1, low=0, high=1), weight(1, 1, 1), opset=9),
    case("GridSample", IMAGE, floats("N", 2, 2, 2), mode="bilinear", opset=16),
    case("GroupNormalization", IMAGE, weight(2), weight(2), num_groups=2, opset=18),
    case("QuantizeLinear", IMAGE, W4 / 50 + 0.03, np.array([1, 2, 3, 4], "i1")),
    case("Attention", *[floats("N", 2, "S", 4)] * 3, is_causal=1, opset=23),
    case("RotaryEmbedding", IMAGE, weight(9, 3), weight(9, 3), ints("N", "S", low=0), opset=23),
    case("LayerNormalization", IMAGE, weight(6), weight(6), opset=12),
]


def checked(model):
    """Raise unless it passes onnx's checker, which wants the outputs to have types."""
    typed = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    for output in typed.graph.output:
        if not output.type.tensor_type.HasField("shape"):
            return onnx.checker.check_node(model.graph.node[-1], context_of(model))
    return onnx.checker.check_model(typed, full_check=True)


def context_of(model):
    context = onnx.checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = {opset.domain: opset.version for opset in model.opset_import}
    return context


@pytest.mark.parametrize("given", STEPS, ids=lambda given: f"{given.op}-{given.opset}")
def test_each_change_between_opsets_is_kept_right(given):
    model, expected = given.model(), given.expected()
    for opset in (11, 13, 21):
        result, _ = converted(model, opset)
        assert result.opset_import[0].version == opset
        checked(result)
        assert_close(result, expected)


def random_graph(seed):
    rng, values, lines = random.Random(seed), ["x"], []
    forms = [
        "Gelu({a})",
        "Mish({a})",
        "HardSwish({a})",
        "Softmax<axis=1>({a})",
        "LayerNormalization<epsilon=0.1>({a}, w, w)",
        "Trilu({a})",
        "Reshape<allowzero=1>({a}, shape)",
        'Einsum<equation="bij,bkj,bkl->bil">({a}, s, s)',
        "Where(positive, {a}, {b})",
        "Max({a}, {b})",
    ]
    for number in range(8):
        lines.append(f"v{number} = " + rng.choice(forms).format(a=values[-1], b=rng.choice(values)))
        values.append(f"v{number}")
    return parse(
        "g (float[N,S,4] x) => (float[N,S,4] v7) <float[4] w = {1,-1,0.5,2}, float z = {0}> {"
        "shape = Shape(x)  positive = GreaterOrEqual(x, z)  s = Softmax<axis=1>(x)\n"
        + "\n".join(lines)
        + "}"
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_reach_any_opset_without_any_ops(seed):
    model, rng = random_graph(seed), random.Random(seed)
    banned = {*rng.sample(sorted(set(ops_of(model)) - {"Shape", "Reshape"}), 3), "Erf"}
    opset = rng.choice([11, 12, 13, 17, 23])
    result, report = converted(model, opset, unsupported=",".join(banned))
    assert report.replaced and banned.isdisjoint(ops_of(result))
    onnx.checker.check_model(result, full_check=True)
    shapes = (2, 5, 4), (1, 1, 4)
    feeds = [{"x": np.random.default_rng(seed).normal(size=s).astype("f")} for s in shapes]
    assert_close(result, [(fed, run(model, fed)) for fed in feeds], 1e-4)


NORMED = """g (float[N,4] x) => (float[N,4] y) <float[4] w = {1,2,3,4}, int64[1] axes = {1}, float dead = {1}> {
    ["/a/norm"] h = LayerNormalization(x, w)  ["/a/gelu"] g = Gelu(h)
    ["/b/mean"] m = ReduceMean(g, axes)  ["/b/sub"] y = Sub(g, m) }"""


def test_names_scopes_and_metadata_stay_and_only_new_orphans_go():
    model = parse(NORMED)
    model.metadata_props.add(key="author", value="someone")
    model.graph.node[0].metadata_props.add(key="namespace", value="a")
    result, report = converted(model, 13)
    by_output = {node.output[0]: node for node in result.graph.node}
    assert [by_output[n].name for n in "hgmy"] == ["/a/norm", "/a/gelu", "/b/mean", "/b/sub"]
    assert all(node.name.startswith(("/a/", "/b/")) for node in result.graph.node)
    norm = [node for node in result.graph.node if node.name.startswith("/a/norm")]
    assert len(norm) > 5 and all(node.metadata_props[0].value == "a" for node in norm)
    assert result.metadata_props == model.metadata_props
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    weights = {tensor.name for tensor in result.graph.initializer}
    assert "dead" in weights and "axes" not in weights
    assert (report.ir_version_before, result.ir_version) == (10, 7)


def test_bodies_use_the_constants_and_shapes_of_the_graphs_around_them():
    model = parse("""g (float[N,4] x) => (float[N,4] y) <int64[1] axes = {1}, int64 n = {2}, bool go = {1}> {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[N,4] s) => (bool d, float[N,4] t) {
            d = Identity(c)
            t = If(c) <then_branch = p () => (float[N,4] u) { m = ReduceMax(s, axes) e = Sub(s, m) u = Gelu(e) },
                       else_branch = q () => (float[N,4] v) { v = Softmax<axis=0>(x) }> }> }""")
    result, _ = converted(model, 11, unsupported="Erf,Softmax")
    assert {"Gelu", "Erf", "Softmax"}.isdisjoint(ops_of(result)) and not result.graph.initializer[
        2:
    ]
    onnx.checker.check_model(result, full_check=True)
    assert_close(result, [(ROWS, run(model, ROWS))])


FUNCTIONS = """g (float[N,4] x) => (float[N,4] y) {
    a = local.Act(x)  b = local.Act(a)  c = local.Soft<axis=0>(b)  y = local.Soft<axis=1>(c) }
    <domain: "local", opset_import: ["": 21]> Act (p) => (q) { q = Gelu(p) }
    <domain: "local", opset_import: ["": 21]> Soft <axis> (p) => (q) { q = Softmax<axis: int = @axis>(p) }"""


@pytest.mark.parametrize(
    ("opset", "ir_version", "kept"), [(13, None, ["Act", "Soft"]), (11, None, ["Act"]), (13, 7, [])]
)
def test_a_function_is_inlined_only_where_it_must_be(opset, ir_version, kept):
    model = parse(FUNCTIONS, '"": 21, "local": 1')
    result, report = converted(model, opset, ir_version=ir_version)
    assert [function.name for function in result.functions] == kept
    assert report.inlined_functions == sorted({"Act", "Soft"} - set(kept))
    assert result.ir_version == (8 if kept else 7) and "Gelu" not in ops_of(result)
    onnx.checker.check_model(result, full_check=True)
    assert_close(result, [(ROWS, run(model, ROWS))])


def test_a_function_that_is_called_with_two_types_is_right_for_both():
    model = parse(
        """g (float[N,4] x) => (float[N,4] y, double[N,4] z) { y = local.F(x) d = Cast<to=11>(x) z = local.F(d) }
        <domain: "local", opset_import: ["": 21]> F (p) => (q) { q = Relu(p) }""",
        '"": 21, "local": 1',
    )
    result, _ = converted(model, unsupported="Relu")
    assert "Relu" not in ops_of(result)
    assert_same(run(model, ROWS), run(result, ROWS))


def test_weights_of_ir_3_do_not_become_inputs():
    text = (
        "g (float[N,4] x, float[4] w) => (float[N,4] y) <float[4] w = {1,2,3,4}> { y = Add(x, w) }"
    )
    result, _ = converted(parse(text, '"": 8', ir=3), 13)
    assert [value.name for value in result.graph.input] == ["x"] and result.ir_version == 7


def test_a_refusal_names_every_node_its_reason_and_the_lowest_opset(cli):
    source = save("""g (int32[4] x, int64[1] axes) => (int32[1] y) { ["not1"] a = BitwiseNot(x)
        ["not2"] b = BitwiseNot(a)  ["sum"] y = ReduceSum(b, axes) }""")
    done = cli("convert", source, "--opset", "11", "-o", "out.onnx")
    assert done.code == 2 and not source.with_name("out.onnx").exists()
    for text in (
        "not1, not2",
        "opset 11 has no BitwiseNot",
        "'axes' is not constant",
        "work is 18",
    ):
        assert text in done.err


def test_the_advice_for_an_op_with_no_other_spelling_runs(cli):
    source = save('g (float[4] x) => (float[4] y) { a = Gelu(x) ["atan"] b = Atan(a) y = Gelu(b) }')
    done = cli("convert", source, "--unsupported", "Gelu,Atan")
    assert done.code == 2 and "atan" in done.err
    advice = shlex.split(done.err.rpartition("graphcut ")[2])
    assert [part["device"] for part in cli(*advice, "--json").json["parts"]].count("host") == 1


def test_erf_is_good_to_float32_and_a_coarse_approximation_needs_a_tolerance(cli):
    model = parse("g (float[N] x) => (float[N] y) { y = Erf(x) }")
    line = {"x": np.linspace(-12, 12, 100_001, dtype=np.float32)}
    for lacking in ("Erf", "Erf,Tanh,Sigmoid,Exp"):
        result, _ = converted(model, unsupported=lacking)
        assert np.abs(run(result, line)["y"] - run(model, line)["y"]).max() < 6e-7
    source = save("g (float[N,4] x) => (float[N,4] y) { y = Gelu(x) }")
    refused = cli("convert", source, "--supported", "Mul,Sigmoid")
    assert refused.code == 2 and "--atol" in refused.err
    done = cli("convert", source, "--supported", "Mul,Sigmoid", "--atol", "0.03")
    assert done.code == 0 and "Sigmoid(1.702 * x)" in done.out


INDICES = """g (float[N,4] x, int64[2] ids) => (float[N,4] y, float[2,4] z) <int64 zero = {0}, int64 one = {1}> {
    s = Shape(x)  n = Gather(s, zero)  r = Range(zero, n, one)  last = Sub(n, one)
    back = Sub(last, r)  y = Gather(x, back)  next = Add(ids, one)  z = Gather(x, next) }"""


def test_sizes_and_indices_narrow_with_no_cast_between_them():
    model = parse(INDICES)
    result, _ = converted(model, unsupported="Add:int64,Sub:int64,Range:int64")
    types = {v.name: v.type for v in onnx.shape_inference.infer_shapes(result).graph.value_info}
    narrowed = [node for node in result.graph.node if node.op_type in ("Add", "Sub", "Range")]
    assert [types[node.output[0]].tensor_type.elem_type for node in narrowed] == [6] * 4
    assert ops_of(result).count("Cast") == 2
    fed = ROWS | {"ids": np.array([-2, 1])}
    assert_same(run(model, fed), run(result, fed))


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(a, a)",
        "b = Cast<to=6>(a) c = Cast<to=7>(b) y = Add(c, c)",
        "s = Shape(a) y = Mul(s, prime)",
    ],
)
def test_values_that_may_not_fit_are_not_narrowed(body):
    model = parse(f"g (int64[N] a) => (int64[M] y) <int64 prime = {{1000000007}}> {{ {body} }}")
    with pytest.raises(InputError, match="may not fit in int32"):
        converted(model, unsupported="Add:int64,Sub:int64,Mul:int64")


def test_a_constant_with_no_other_spelling_is_folded():
    model = parse("""g (float[300] x) => (float[300] y) <float a = {0}, float b = {300}, float c = {1}> {
        r = Range(a, b, c)  s = Atan(r)  y = Add(x, s) }""")
    result, _ = converted(model, supported="Add")
    fed = {"x": np.ones(300, np.float32)}
    assert ops_of(result) == ["Add"]
    assert_close(result, [(fed, run(model, fed))])


def test_split_lowers_first_and_suggests_it():
    source = save(NORMED)
    plain = graphcut.split(source, "plain", unsupported="Gelu,Erf", validate=False)
    assert len(plain.parts) == 3 and any("--lower" in w and "1 part" in w for w in plain.warnings)
    done = graphcut.split(source, "out", unsupported="Gelu,Erf", lower=True)
    assert done.validation.ok and len(manifest("out")["parts"]) == 1
    np.testing.assert_allclose(run_by_hand("out", ROWS)["y"], run(source, ROWS)["y"], atol=1e-5)
    kept = graphcut.split(source, "kept", unsupported="Sub,Neg,Mul", validate=False)
    assert not any("--lower" in warning for warning in kept.warnings)


def test_a_wrong_rule_fails_the_check(monkeypatch):
    monkeypatch.setitem(RULES, ("", "Gelu"), [Rule(lambda site: site[0].op("Relu"))])
    with pytest.raises(MismatchError):
        graphcut.convert(parse(NORMED), opset=17)


def test_a_model_that_amplifies_rounding_is_refused_with_that_reason():
    model = parse("""g (int32[64] i) => (float[64] y) <float gain = {1e7}> {
        f = Cast<to=1>(i)  x = Sin(f)  e = Erf(x)  m = Mul(e, gain)  k = Floor(m)  y = Sin(k) }""")
    with pytest.raises(InputError, match="amplifies rounding"):
        graphcut.convert(model, unsupported="Erf", feeds={"i": np.arange(64, dtype=np.int32)})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "say what to convert to"),
        (["--opset", "9"], "--opset is from 11"),
        (["--ir-version", "99"], "--ir-version is from 4"),
        (["--unsupported", "Erf", "--supported", "Add"], "choose one of"),
        (["--unsupported", "Gleu"], "nearest: "),
        (["--for", "cpu"], "the CPU is the host"),
    ],
)
def test_bad_options_are_explained(cli, flags, message):
    done = cli("convert", save(NORMED), *flags)
    assert done.code == 2 and message in done.err


def test_a_result_that_onnxruntime_cannot_load_names_the_opset_to_use():
    model = parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    step, context = Convert(22), PassContext(None, print)
    fallback = step.apply(Model(model), context).fallback
    with pytest.raises(InputError, match="opset 21 has its older form"):
        fallback("Could not find an implementation for QuantizeLinear(22) node with name ''")
    avoided = fallback("Could not find an implementation for Relu(14) node with name ''")
    assert ops_of(avoided.model.proto) == ["Max"]


def test_a_provider_is_asked_again_about_new_nodes(monkeypatch):
    def refused(model, _probe):
        return [node for node in model.graph.node if node.op_type in ("Relu", "Max")]

    monkeypatch.setattr(for_provider, "refused_nodes", refused)
    probe = SimpleNamespace(runtime=SimpleNamespace(provider=SimpleNamespace(kind="npu")))
    model = parse("g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }")
    done = Convert(ask_provider=True).apply(Model(model), PassContext(lambda: probe, print))
    assert {"Relu", "Max"}.isdisjoint(ops_of(done.model.proto))
    assert_same(run(model, ROWS), run(done.model.proto, ROWS))


def test_a_branch_that_never_runs_is_no_obstacle():
    model = parse("""g (int32[4] x) => (int32[4] y) <int64 four = {4}> { n = Size(x)  c = Equal(n, four)
        y = If(c) <then_branch = p () => (int32[4] u) { u = Neg(x) },
                   else_branch = q () => (int32[4] v) { v = BitwiseNot(x) }> }""")
    assert ops_of(converted(model, 13)[0]) == ["Neg"]


def test_a_function_of_onnxruntime_ops_alone_gets_the_standard_opset():
    model = parse(
        """g (float[N,4] x) => (float[N,4] y) { y = local.F(x) }
        <domain: "local", opset_import: ["com.microsoft": 1]> F (p) => (q) { q = com.microsoft.QuickGelu(p) }""",
        '"": 17, "local": 1, "com.microsoft": 1',
    )
    result, _ = converted(model, unsupported="com.microsoft.*")
    assert [opset.domain for opset in result.opset_import] == ["", "local"]
    onnx.checker.check_model(result, full_check=True)
    assert_close(result, [(ROWS, run(model, ROWS))])


@pytest.mark.parametrize(
    "sizes", ["n, s, rest, two", "rest, s, four", "s, rest", "rest, s, two", "two, rest, n"]
)
def test_a_minus_one_beside_a_size_of_zero_is_kept_right(sizes):
    model = parse(f"""g (float[N,S,4] x) => (y) <int64[1] rest = {{-1}}, int64[1] two = {{2}}, int64[1] four = {{4}}> {{
        n = Shape<end=1>(x)  s = Shape<start=1,end=2>(x)  shape = Concat<axis=0>({sizes})
        y = Reshape<allowzero=1>(x, shape) }}""")
    result, _ = converted(model, 11)
    for shape in ((3, 5, 4), (3, 0, 4), (0, 5, 4)):
        fed = {"x": np.random.default_rng(0).normal(size=shape).astype("f")}
        assert_same(run(model, fed), run(result, fed))

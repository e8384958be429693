"""`convert --precision`, judged by plain onnxruntime on inputs that it was not given."""

import numpy as np
import onnx
import pytest
from conversions import feeds, network, scale
from helpers import parse, run, run_order, session
from onnx import TensorProto, numpy_helper

import graphcut
from graphcut.errors import InputError, MismatchError

LOSSY = ("float16", "int8", "qdq", "int4")
NEW_OP = {
    "float16": "Cast",
    "int8": "MatMulInteger",
    "qdq": "QuantizeLinear",
    "int4": "MatMulNBits",
}


def built(text, opset=17, **shapes):
    model, rng = parse(text, f'"" : {opset}, "local" : 1', 8), np.random.default_rng(0)
    for name, shape in shapes.items():
        array = shape if isinstance(shape, np.ndarray) else rng.normal(size=shape) / 8
        model.graph.initializer.append(numpy_helper.from_array(array.astype("f"), name))
    return model


def rows(count, size=3, seed=0, **more):
    rng = np.random.default_rng(seed)
    return [{"x": rng.normal(size=(size, 64)).astype("f"), **more} for _ in range(count)]


def cosine(one, other, sample):
    pairs = zip(run(one, sample, True).values(), run(other, sample, True).values(), strict=True)
    return min(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)


def ops(model):
    graphs = [model.graph]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return [node.op_type for graph in graphs for node in graph.node]


def assert_signature_kept(before, after):
    onnx.checker.check_model(after, full_check=True)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)


@pytest.mark.parametrize(
    ("precision", "share"), [("float16", 0.51), ("int8", 0.3), ("qdq", 0.3), ("int4", 0.3)]
)
def test_a_network_shrinks_and_keeps_its_names(precision, share):
    model = network()
    model.metadata_props.add(key="author", value="me")
    result = graphcut.convert(model, precision=precision, feeds=feeds(6), min_cosine=0.98)
    report, after = result.precision, result.model
    assert_signature_kept(model, after)
    assert report.weight_bytes_after <= share * report.weight_bytes_before
    assert NEW_OP[precision] in ops(after) and model.metadata_props[0] in after.metadata_props
    assert {node.name for node in model.graph.node} <= {node.name for node in after.graph.node}
    assert cosine(model, after, {"x": feeds(1, 9)[0]["x"][:3]}) > 0.98
    assert report.confidence.unseen_samples == 3


def test_qdq_runs_in_integer_kernels():
    after = graphcut.convert(network(), precision="qdq", feeds=feeds(4)).model
    options = session(after).get_session_options()
    options.graph_optimization_level = type(options.graph_optimization_level).ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    type(session(after))(after.SerializeToString(), options, ["CPUExecutionProvider"])
    fused = ops(onnx.load("fused.onnx"))
    assert fused.count("QLinearConv") == 3 and "QLinearAdd" in fused
    assert not {"Conv", "MatMul"} & set(fused)


@pytest.mark.parametrize("precision", LOSSY)
def test_gemms_views_and_tied_tables(precision):
    model = built(
        """g (float[n, 64] x, int64[n] ids) => (float[n, 100] y, float[n, 100] z) {
            e = Gather(table, ids)  a = Add(x, e)  t = Transpose(a)
            b = Gemm <transA = 1, transB = 1, alpha = 0.5, beta = 2.0> (t, w, bias)
            same = Identity(v)  c = MatMul(b, same)
            head = Transpose(table)  y = MatMul(c, head)  z = Gemm <transB = 1> (a, table) }""",
        table=(100, 64),
        w=(48, 64),
        bias=(48,),
        v=(48, 64),
    )
    given = rows(8, ids=np.array([0, 99, -1]))
    result = graphcut.convert(model, precision=precision, feeds=given, min_cosine=0.95)
    assert_signature_kept(model, result.model)
    assert not result.precision.wide_layers
    sizes = [np.prod(t.dims) for t in result.model.graph.initializer if t.data_type == t.FLOAT]
    assert max(sizes, default=0) <= 200
    assert cosine(model, result.model, rows(1, 7, 5, ids=np.arange(7))[0]) > 0.97


CONTROL_FLOW = """g (float[n, 64] x, bool flag, int64 trips) => (float[n, 64] y) {
    a = local.Dense(x, w)
    b = If (flag) <then_branch = t () => (float[n, 64] r) { m = MatMul(a, v)  r = Relu(m) },
                   else_branch = e () => (float[n, 64] r) { m = MatMul(a, w)  r = Tanh(m) }>
    y = Loop (trips, , b) <body = l (int64 i, bool go, float[n, 64] h) => (bool on, float[n, 64] o) {
        on = Identity(go)  p = MatMul(h, u)  o = Add(p, a) }> }
    <domain: "local", opset_import: ["" : 17]> Dense (x, w) => (y) { y = MatMul(x, w) }"""


@pytest.mark.parametrize("precision", LOSSY)
def test_bodies_and_functions_are_converted(precision):
    model = built(CONTROL_FLOW, w=(64, 64), v=(64, 64), u=(64, 64))
    given = [
        sample
        for flag, trips in ((True, 2), (False, 0), (False, 2))
        for sample in rows(2, 16, flag=np.array(flag), trips=np.array(trips))
    ]
    result = graphcut.convert(model, precision=precision, feeds=given, min_cosine=0.95)
    report, found = result.precision, ops(result.model)
    assert_signature_kept(model, result.model)
    assert report.weight_bytes_after < 0.51 * report.weight_bytes_before
    assert found.count(NEW_OP[precision]) >= 4


def test_the_layer_that_harms_most_for_its_bytes_stays_wide():
    """An outlier in the input of `small` ruins its one scale. `large` errs as usual."""
    gain = np.ones(64)
    gain[0] = 300
    small = np.random.default_rng(1).normal(size=(64, 64)) / gain[:, None] / 8
    model = built(
        """g (float[n, 64] x) => (float[n, 512] y) {
            ["first"] a = MatMul(x, w)  b = Mul(a, gain)
            ["small"] c = MatMul(b, small)  ["large"] y = MatMul(c, large) }""",
        w=(64, 64),
        gain=gain,
        small=small,
        large=(64, 512),
    )
    result = graphcut.convert(model, precision="int8", feeds=rows(40))
    report = result.precision
    assert [layer.node for layer in report.wide_layers] == ["small"]
    assert min(cosine(model, result.model, sample) for sample in rows(5, seed=7)) > 0.99
    # 20 unseen samples that all pass, at the first attempt's risk of 2.5%
    assert report.confidence.lower_bound == pytest.approx(0.025 ** (1 / 20))
    assert report.confidence.samples_needed == 72


def test_float16_is_judged_with_the_rounding_that_the_cpu_skips():
    """Adding 4096 leaves steps of 4 in float16. The CPU would keep float32, and see no error."""
    model = built(
        """g (float[n, 64] x) => (float[n, 64] y) <float big = {4096}> {
            ["in"] a = MatMul(x, w)  ["up"] b = Add(a, big)  ["down"] c = Sub(b, big)
            ["out"] y = MatMul(c, v) }""",
        w=(64, 64),
        v=(64, 64),
    )
    result = graphcut.convert(model, precision="float16", feeds=rows(4))
    assert {layer.node for layer in result.precision.wide_layers} == {"up", "down"}


def test_float16_leaves_what_would_overflow_on_other_inputs():
    """The feeds have no masked row, no long input and only half of the value that overflows."""
    model = built(
        """g (float[n, 64] x, int64[n, 1] hide) => (float[n, 64] y, float[n, 1] wave, float[n, 64] z)
            <float low = {-3e38}, float gain = {1e4}, float rate = {0.7}> {
            a = MatMul(x, w)  h = Cast <to = 1> (hide)  mask = Mul(h, low)  s = Add(a, mask)
            y = Softmax(s)  angle = Mul(h, rate)  wave = Cos(angle)
            large = Mul(a, gain)  z = Div(large, gain) }""",
        w=(64, 64),
    )
    given = rows(4, hide=np.zeros((3, 1), np.int64))
    after = graphcut.convert(model, precision="float16", feeds=given).model
    types = {
        v.name: v.type.tensor_type.elem_type
        for v in onnx.shape_inference.infer_shapes(after).graph.value_info
    }
    assert types["a"] == TensorProto.FLOAT16
    assert {types[name] for name in ("mask", "s", "angle", "large")} == {TensorProto.FLOAT}


def test_calibration_reduces_each_value_before_the_next_is_made():
    from graphcut.analysis.infer import symbolic_facts
    from graphcut.ir.model import Model
    from graphcut.passes.convert.precision.ranges import measure_ranges
    from graphcut.passes.convert.precision.wiring import ScopedValue, Wiring

    chain = " ".join(f'["n{n}"] v{n + 1} = Neg(v{n})' for n in range(4))
    model = Model(parse(f"g (float[2] v0) => (float[2] v4) {{ {chain} }}"))
    sample, orders = {"v0": np.float32([-1, 3])}, []

    def runner(measuring, output):
        orders.append(run_order(measuring.as_written(), sample, optimise=False))
        return [run(measuring.as_written(), sample)[output]]

    wanted = [ScopedValue(id(model.index), f"v{n}") for n in range(1, 5)]
    ranges = measure_ranges(Wiring(model, symbolic_facts(model)), wanted, runner)
    assert [ranges[value] for value in wanted] == [(-3, 1), (-1, 3)] * 2
    places = [name[:2] for name in orders[0] if name.startswith("n") and "Constant" not in name]
    assert places == sorted(places)


def test_int8_weights_cannot_saturate_a_kernel_without_vnni():
    model = built(
        "g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=np.ones((64, 64))
    )
    after = graphcut.convert(model, precision="int8", validate=False).model
    (data,) = (numpy_helper.to_array(t) for t in after.graph.initializer if t.data_type == t.INT8)
    assert 0 < np.abs(data.astype(int).reshape(32, 2, 64).sum(1)).max() * 255 < 2**15


def test_lossless_stores_only_what_is_exact():
    rng = np.random.default_rng(0)
    brain = (rng.normal(size=(64, 64)).astype("f").view("u4") & 0xFFFF0000).view("f") * 2.0**-30
    model = built(
        """g (float[n, 64] x) => (float[n, 64] y) {
            a = MatMul(x, half)  b = MatMul(a, brain)  c = MatMul(b, full)  y = MatMul(c, twin) }""",
        half=rng.normal(size=(64, 64)).astype("e"),
        brain=brain,
        full=(full := rng.normal(size=(64, 64))),
        twin=full,
    )
    result = graphcut.convert(model, precision="lossless")
    stored = sorted(tensor.data_type for tensor in result.model.graph.initializer)
    assert stored == [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16]
    (sample,) = rows(1)
    assert np.array_equal(run(model, sample, True)["y"], run(result.model, sample, True)["y"])


def test_a_strict_tolerance_says_that_little_is_saved_or_is_refused(cli, tmp_path):
    model = built(
        """g (float[n, 64] x) => (float[n, 512] y) {
            a = MatMul(x, w)  tiny = Mul(a, hush)  b = Add(x, tiny)  y = MatMul(b, large) }""",
        w=(64, 64),
        hush=np.array(1e-5),
        large=(64, 512),
    )
    result = graphcut.convert(model, precision="int8", feeds=rows(2), atol=1e-5, rtol=0)
    assert result.precision.wide_type == "float32"
    assert any("little is saved" in warning for warning in result.warnings)
    with pytest.raises(MismatchError, match="no model with any layer in int8"):
        graphcut.convert(network(), "out.onnx", precision="int8", feeds=feeds(2), atol=1e-7)
    assert not (tmp_path / "out.onnx").exists()


def test_refusals(cli):
    onnx.save(scale(network(), "w1", 1), "model.onnx")
    ran = cli("convert", "model.onnx", "--precision", "qdq")
    assert ran.code == 2 and "--feeds" in ran.err
    ran = cli("convert", "model.onnx", "--precision", "int8", "--unsupported", "Cast")
    assert ran.code == 2 and "Cast" in ran.err
    with pytest.raises(InputError, match="no layer that can be int4"):
        graphcut.convert(parse("g (float[4] x) => (float[4] y) { y = Relu(x) }"), precision="int4")
    with pytest.raises(InputError, match="precision is float16"):
        graphcut.convert("model.onnx", precision="fp16")


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_weights_that_decide_a_length_stay_exact(precision):
    model = built(
        """g (float[n, 64] x) => (float[m, 64] y) <int64[1] width = {64}, int64[1] flat = {-1}> {
            d = MatMul(x, durations)  e = Abs(d)  c = Ceil(e)  total = ReduceSum <keepdims = 0> (c)
            length = Cast <to = 7> (total)  frames = Reshape(length, flat)
            shape = Concat <axis = 0> (frames, width)
            a = MatMul(x, w)  top = ReduceMax <axes = [0]> (a)  y = Expand(top, shape) }""",
        durations=(64, 8),
        w=(64, 64),
    )
    result = graphcut.convert(model, precision=precision, feeds=rows(1))
    assert model.graph.initializer[2] in result.model.graph.initializer
    assert result.precision.weight_bytes_after < 0.6 * result.precision.weight_bytes_before

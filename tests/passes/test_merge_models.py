"""`merge` of separate models, against plain onnxruntime runs of them in turn."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_same, parse, run, run_by_hand, save
from onnx import numpy_helper

import graphcut

FIRST = "a (float[n,4] x) => (float[n,4] h) <float w = {2}> { [mul] t = Mul(x, w) h = Sin(t) }"
SECOND = "b (float[m,4] h) => (float[m,4] y) <float w = {3}> { [mul] t = Mul(h, w) y = Neg(t) }"
GENERIC = "g (float[n,4] input) => (float[n,4] output) { t = %s(input) output = Neg(t) }"
X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


def files(*texts, **options):
    return [save(text, f"{name}.onnx", **options) for name, text in zip("abc", texts, strict=False)]


def merge(*texts, **options):
    result = graphcut.merge(files(*texts), "out.onnx", **{"validate": False} | options)
    onnx.checker.check_model("out.onnx", full_check=True)
    return result


@pytest.mark.parametrize("order", [("a.onnx", "b.onnx"), ("b.onnx", "a.onnx")])
def test_outputs_feed_inputs_of_the_same_name(cli, order):
    a, b = files(FIRST, SECOND)
    ran = cli("merge", *order, "-o", "out.onnx")
    assert ran.code == 0 and not ran.err
    assert "a:h -> b:h" in ran.out and "out  y float32[n, 4]" in ran.out and "identical" in ran.out
    assert_same(run(b, run(a, {"x": X})), run("out.onnx", {"x": X}))


def test_a_chain_of_models_with_the_same_names():
    result = merge(*(GENERIC % op for op in ("Sin", "Abs", "Exp")), connect={"output": "input"})
    assert (result.inputs, result.outputs) == (["input"], ["output"])
    got = run("out.onnx", {"input": X})["output"]
    np.testing.assert_allclose(got, -np.exp(-np.abs(np.sin(X))), rtol=1e-5)


def test_models_side_by_side_share_an_input_and_keep_both_outputs():
    result = merge(GENERIC % "Relu", GENERIC % "Abs", validate=True)
    assert "side by side" in result.warnings[0] and result.validation.exact
    assert_same({"output_a": -np.maximum(X, 0), "output_b": -abs(X)}, run("out.onnx", {"input": X}))


def test_an_inner_name_may_be_another_models_end():
    second = "b (float[m,4] h) => (float[m,4] t) { x = Abs(h) t = Neg(x) }"
    assert merge(FIRST, second, validate=True).validation.exact
    assert_same(run("b.onnx", run("a.onnx", {"x": X})), run("out.onnx", {"x": X}))


def test_one_output_feeds_two_inputs_and_a_default_and_is_handed_through():
    second = """b (float[m,4] p, float[m,4] q, float k) => (float[m,4] y, float[m,4] q)
        <float k = {9}> { s = Add(p, q) y = Mul(s, k) }"""
    first = "a (float[n,4] x) => (float[n,4] h, float top) { h = Abs(x) top = ReduceMax<keepdims=0>(x) }"
    result = merge(first, second, connect=[("h", "p"), ("a:h", "b:q"), ("top", "k")], validate=True)
    assert result.inputs == ["x"] and result.validation.exact
    assert_same({"y": 4 * abs(X), "q": abs(X)}, run("out.onnx", {"x": X}))


def test_dimensions_of_one_name_stay_apart_unless_a_connection_equates_them():
    first = "a (float[batch,len] x) => (float[batch,1] h) <int64[1] one = {1}> { t = Abs(x) h = ReduceSum(t, one) }"
    second = "b (float[batch,1] h, float[batch,len] z) => (float[batch,len] y) { t = Neg(z) y = Add(t, h) }"
    result = merge(first, second)
    assert result.merged.inputs == {"x": "float32[batch, len]", "z": "float32[batch, len_b]"}
    got = run("out.onnx", {"x": X, "z": X[:, :2].copy()}, optimise=True)["y"]
    np.testing.assert_allclose(got, abs(X).sum(1, keepdims=True) - X[:, :2], rtol=1e-6)


def test_a_fixed_size_narrows_the_result():
    result = merge(FIRST, SECOND.replace("[m,4]", "[1,4]"))
    assert result.merged.inputs == {"x": "float32[1, 4]"} and "n=1" in result.warnings[0]


@pytest.mark.parametrize("taken", ["float[m,5]", "float[4]", "double[m,4]"])
def test_a_clash_names_both_ends(cli, taken):
    ran = cli("merge", *files(FIRST, f"b ({taken} h) => ({taken} y) {{ y = Neg(h) }}"))
    assert ran.code == 2 and not Path("a.merged.onnx").exists()
    assert "a.onnx returns 'h' as float32[n, 4], and b.onnx takes 'h' as float" in ran.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--connect hh=h", "no model has the output 'hh'"),
        ("--connect h=x", "feed a model from itself"),
        ("--connect h=h --connect y=x", "wait for each other"),
        ("-o b.onnx", "b.onnx is an input"),
    ],
)
def test_a_slip_is_refused(cli, flags, cause):
    ran = cli("merge", *files(FIRST, SECOND), *shlex.split(flags))
    assert ran.code == 2 and cause in ran.err and onnx.load("b.onnx") == parse(SECOND)


def test_equal_weights_are_stored_once_whatever_their_names():
    table = np.random.default_rng(0).standard_normal((4, 4096), np.float32)
    models = []
    for name, taken in (("left", "x"), ("right", "z")):
        model = parse(
            f"g (float[n,4] {taken}) => (float[n,4096] {name}) {{ {name} = MatMul({taken}, {name}_w) }}"
        )
        model.graph.initializer.append(numpy_helper.from_array(table, f"{name}_w"))
        models.append(model)
    result = graphcut.merge(models, "out.onnx", validate=False)
    assert result.merged.shared_bytes == table.nbytes > Path("out.onnx").stat().st_size / 1.1
    got = run("out.onnx", {"x": X, "z": -X[:1]})
    np.testing.assert_allclose(got["right"], -X[:1] @ table, atol=1e-5)


def test_opsets_are_brought_together():
    """Before opset 13, Softmax flattens all axes from its own on."""
    first = save(
        "a (float[n,2,2] x) => (float[n,2,2] h) { h = Softmax<axis=1>(x) }",
        "a.onnx",
        opsets='"" : 11',
        ir=6,
    )
    second = save("b (float[n,2,2] h) => (float[n,2,2] y) { y = Gelu(h) }", "b.onnx")
    result = graphcut.merge([first, second], "out.onnx")
    assert result.merged.converted == ["a"] and result.validation.ok
    feeds = {"x": X.reshape(3, 2, 2)}
    np.testing.assert_allclose(
        run("out.onnx", feeds)["y"], run(second, run(first, feeds))["y"], rtol=1e-5
    )


def test_a_wrong_merge_fails_its_check(monkeypatch):
    monkeypatch.setattr("graphcut.ir.contents.Contents.of_weight", lambda *_: 0)
    with pytest.raises(graphcut.MismatchError):
        merge(FIRST, SECOND, validate=True)


def test_inspect_keeps_apart_an_inner_name_of_two_parts():
    text = """g (float[4] x) => (float[1024] y) <int64[1] times = {256}> { ["/a/0"] t = Abs(x) ["/a/1"] h = Neg(t)
        ["/b/0"] u = Tile(h, times) ["/b/1"] y = Sin(u) }"""
    graphcut.split(save(text), "out", tags="a,b", validate=False, parent=False)
    before = graphcut.inspect("out", run=False)
    part = onnx.load("out/b.onnx")
    part.graph.node[0].output[0] = part.graph.node[1].input[0] = "t"
    del part.graph.value_info[:]
    onnx.save(part, "out/b.onnx")
    after = graphcut.inspect("out", run=False)
    assert (after.nodes, after.dead_nodes, after.peak_bytes) == (4, [], before.peak_bytes)
    assert [p.estimated_bytes for p in after.parts] == [p.estimated_bytes for p in before.parts]


def test_random_values_of_one_name_are_drawn_apart_and_checked():
    assert merge(*[GENERIC % "RandomNormalLike"] * 2, validate=True).validation.exact
    assert [node.op_type for node in onnx.load("out.onnx").graph.node].count(
        "RandomNormalLike"
    ) == 2


def test_parts_share_one_data_file(cli):
    model = parse("""g (int64[n] ids) => (float[n,16] y) { ["/encoder/e"] e = Gather(table, ids)
        ["/encoder/s"] h = Sin(e) ["/decoder/e"] d = Gather(copy, ids) ["/decoder/t"] t = Gather(table, ids)
        ["/decoder/s"] y = Sum(h, d, t) }""")
    table = np.random.default_rng(0).standard_normal((1024, 16), np.float32)
    model.graph.initializer.extend(numpy_helper.from_array(table, n) for n in ("table", "copy"))
    for _ in range(2):  # the second replaces the first
        ran = cli("split", save(model), "--tags", "--shared-data", "-o", "out")
        assert ran.code == 0 and not ran.err
    assert [path.name for path in Path("out").glob("*.data")] == ["weights.data"]
    assert sum(path.stat().st_size for path in Path("out").iterdir()) < 1.1 * table.nbytes
    feeds = {"ids": np.array([3, 1023])}
    assert_same(run("model.onnx", feeds), run_by_hand("out", feeds))
    merged = graphcut.merge("out", validate=False)
    assert merged.merged.edited == []
    assert_same(run("model.onnx", feeds), run(merged.output, feeds))

"""`graphcut fit`, judged by plain onnxruntime."""

import json
import re

import numpy as np
import onnx
import pytest
from helpers import parse, run, run_order, runs_before, save
from onnx import numpy_helper
from slicing import feeds_for

import graphcut
from graphcut import InputError
from graphcut.cli.group import invoke
from graphcut.ir import walk
from graphcut.measure.process import Timing
from graphcut.measure.timing import Comparison

LAYER = """
    [{s}q/MatMul] q{n} = MatMul(h{n}, wq)
    [{s}k/Transpose] k{n} = Transpose<perm=[0,2,1]>(h{n})
    [{s}attention/MatMul] s{n} = MatMul(q{n}, k{n})
    [{s}attention/Softmax] p{n} = Softmax<axis=2>(s{n})
    [{s}attention/MatMul_1] a{n} = MatMul(p{n}, h{n})
    [{s}up/MatMul] u{n} = MatMul(a{n}, wu)
    [{s}up/Tanh] t{n} = Tanh(u{n})
    [{s}down/MatMul] d{n} = MatMul(t{n}, wd)
    [{s}Add] h{m} = Add(d{n}, h{n})
"""
LONG = {"dims": {"B": 1, "S": 512}}
#: Tests must not depend on how busy the machine is.
ANY_TIME = {"max_slowdown": 100}


def with_weights(proto, **shapes):
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.normal(0, 0.1, shape).astype(np.float32)
        proto.graph.initializer.append(numpy_helper.from_array(values, name))
    return proto


def layers(count=2):
    body = "".join(LAYER.format(s=f"/layers.{n}/", n=n, m=n + 1) for n in range(count))
    return re.sub(r"\[(/\S+)\]", r'["\1"]', body)


def transformer(shape="B,S,16", opset=17):
    text = f"g (float[{shape}] h0) => (float[{shape}] h2) {{ {layers()} }}"
    return save(with_weights(parse(text, f'"" : {opset}'), wq=(16, 16), wu=(16, 256), wd=(256, 16)))


def ops(path):
    return [node.op_type for node in walk.all_nodes(onnx.load(path))]


def assert_equivalent(original, result, *all_sizes):
    onnx.checker.check_model(result, full_check=True)
    old, new = onnx.load(original), onnx.load(result)
    assert (new.graph.input, new.graph.output) == (old.graph.input, old.graph.output)
    assert new.opset_import == old.opset_import
    for sizes in all_sizes:
        feeds = feeds_for(old, sizes)
        for name, got in run(result, feeds, optimise=True).items():
            np.testing.assert_allclose(got, run(original, feeds)[name], atol=1e-4)


OTHER_SIZES = [{"B": b, "S": s} for b, s in ((1, 1), (3, 7), (2, 513), (1, 2001))]


@pytest.mark.parametrize("opset", [11, 17])
def test_a_dynamic_model_gets_loops(opset):
    result = graphcut.fit(transformer(opset=opset), "out.onnx", **LONG, **ANY_TIME)
    report = result.fit
    assert report.measured_before > 1 << 20
    assert report.measured_after < report.measured_before / 4
    assert "Loop" in ops("out.onnx") and result.validation.status == "match"
    assert_equivalent("model.onnx", "out.onnx", *OTHER_SIZES)
    again = graphcut.inspect("out.onnx", **LONG)
    assert again.peak_bytes.measured == report.measured_after


def test_the_result_still_splits_by_layer():
    graphcut.fit(transformer(), "out.onnx", budget="400KiB", **LONG)
    parts = graphcut.split("out.onnx", "parts", tags={"a": "layers.0", "b": "layers.1"}).parts
    for part in parts:  # which needs the rank of each joined result
        onnx.checker.check_model(f"parts/{part.file}", full_check=True)
    assert [ops(f"parts/{part.file}").count("Loop") > 0 for part in parts] == [True, True]
    assert graphcut.bisect("model.onnx", "out.onnx", **LONG).culprits == []


def test_split_says_when_fit_would_help():
    with pytest.raises(InputError, match=r"graphcut fit.* --budget") as refusal:
        graphcut.split(transformer(), "parts", max_memory="600KiB", **LONG)
    graphcut.fit(
        "model.onnx",
        "out.onnx",
        budget=re.search(r"--budget (\S+)", str(refusal.value))[1],
        **LONG,
    )
    parts = graphcut.split("out.onnx", "parts", max_memory="600KiB", **LONG).parts
    assert all(part.measured_bytes <= 600 << 10 for part in parts)
    with pytest.raises(InputError) as refusal:
        graphcut.split("model.onnx", "other", max_memory="20KiB", **LONG)
    assert "graphcut fit" not in str(refusal.value)


def test_a_budget_takes_the_fewest_slices():
    loose, tight = (
        graphcut.fit(transformer(), "out.onnx", budget=size, **LONG).fit
        for size in ("800KiB", "300KiB")
    )
    assert loose.within_budget and tight.within_budget
    assert 300 << 10 < loose.measured_after <= 800 << 10 and tight.measured_after <= 300 << 10
    assert max(r.slices for r in loose.regions) < max(r.slices for r in tight.regions)


def test_a_budget_that_the_original_meets_changes_nothing():
    report = graphcut.fit(transformer(), "out.onnx", budget="1GiB", **LONG).fit
    assert report.used == [] and report.within_budget and ops("out.onnx") == ops("model.onnx")


def test_an_impossible_budget_names_the_least_and_the_tensor(tmp_path):
    with pytest.raises(InputError, match=r"what stops it: '\w+'") as refusal:
        graphcut.fit(transformer(), "out.onnx", budget="8KiB", **LONG)
    assert not (tmp_path / "out.onnx").exists()
    least = int(re.search(r"lowest found is (\d+) bytes", str(refusal.value))[1])
    assert graphcut.fit("model.onnx", "out.onnx", budget=least, **LONG).fit.measured_after <= least


def test_an_unmeasured_budget_is_not_met():
    report = graphcut.fit(transformer(), "out.onnx", budget="400KiB", validate=False, **LONG).fit
    assert report.regions and report.estimated_after <= 400 << 10
    assert report.within_budget is None and report.measured_after is None


def test_without_loop_the_slices_are_unrolled():
    result = graphcut.fit(transformer(), "out.onnx", budget="500KiB", unsupported="loop", **LONG)
    assert "Loop" not in ops("out.onnx") and all(r.unrolled for r in result.fit.regions)
    assert_equivalent("model.onnx", "out.onnx", *OTHER_SIZES)


def test_a_static_model_is_unrolled_within_an_old_opset():
    text = """g (float[1,4,64,64] x) => (float[1,1,256,256] y) <float[4] s = {1, 1, 4, 4}> {
        big = Upsample(x, s)  c = Conv<pads=[1,1,1,1]>(big, w1)  r = Relu(c)
        y = Conv<pads=[1,1,1,1]>(r, w2) }"""
    save(with_weights(parse(text, '"" : 9', ir=4), w1=(16, 4, 3, 3), w2=(1, 16, 3, 3)))
    report = graphcut.fit("model.onnx", "out.onnx", **ANY_TIME).fit
    assert ops("out.onnx").count("Upsample") > 2 and "Loop" not in ops("out.onnx")
    assert report.measured_after < report.measured_before / 3
    assert_equivalent("model.onnx", "out.onnx", {})


def test_a_length_that_depends_on_data():
    text = """g (float[N] x, float[1] n) => (float[1,1,?] y) <int64[3] s = {1, 1, -1}> {
        count = Cast<to=7>(n)  long = Tile(x, count)  signal = Reshape(long, s)
        wide = ConvTranspose<strides=[4], pads=[2,2]>(signal, w1)  t = Tanh(wide)
        y = Conv<pads=[3,3]>(t, w2) }"""
    save(with_weights(parse(text), w1=(1, 32, 8), w2=(1, 32, 7)))
    x = np.linspace(-1, 1, 100, dtype=np.float32)
    report = graphcut.fit("model.onnx", "out.onnx", feeds={"x": x, "n": [40]}, **ANY_TIME).fit
    assert report.measured_after < report.measured_before / 4
    for count in (1, 3, 411):
        feeds = {"x": x[:7], "n": np.float32([count])}
        np.testing.assert_allclose(
            run("out.onnx", feeds)["y"], run("model.onnx", feeds)["y"], atol=1e-5
        )


def test_a_branch_is_sliced():
    text = f"""g (float[B,S,16] h0, bool long) => (float[B,S,16] y) {{
        y = If<then_branch = t () => (float[B,S,16] h2) {{ {layers()} }},
               else_branch = e () => (float[B,S,16] z) {{ z = Neg(h0) }}>(long) }}"""
    proto = with_weights(parse(text), wq=(16, 16), wu=(16, 256), wd=(256, 16))
    feeds = feeds_for(proto, LONG["dims"]) | {"long": np.array(True)}
    report = graphcut.fit(save(proto), "out.onnx", feeds=feeds, **ANY_TIME).fit
    assert report.measured_after < report.measured_before / 3
    assert all(region.inside for region in report.regions)
    assert_equivalent("model.onnx", "out.onnx", *OTHER_SIZES)


def test_a_function_is_inlined_to_be_sliced():
    text = f"""g (float[B,S,16] x) => (float[B,S,16] y) {{ y = local.Block(x, q, u, d) }}
        <domain: "local", opset_import: ["" : 17]> Block (h0, wq, wu, wd) => (h2) {{ {layers()} }}"""
    save(with_weights(parse(text, '"" : 17, "local" : 1'), q=(16, 16), u=(16, 256), d=(256, 16)))
    report = graphcut.fit("model.onnx", "out.onnx", **LONG, **ANY_TIME).fit
    assert report.measured_after < report.measured_before / 4
    np.testing.assert_allclose(
        *(
            run(name, feeds_for(onnx.load(name), OTHER_SIZES[2]))["y"]
            for name in ("model.onnx", "out.onnx")
        ),
        atol=1e-4,
    )


def test_control_edges_hold_and_a_second_fit_does_no_harm():
    edge = ("/layers.0/k/Transpose", "/layers.0/q/MatMul")
    first = graphcut.fit(
        transformer(), "out.onnx", budget="400KiB", control_edges=[edge], **LONG
    ).fit
    assert first.regions and runs_before(
        run_order("out.onnx", feeds_for(onnx.load("out.onnx"), LONG["dims"])), *edge
    )
    second = graphcut.fit("out.onnx", "again.onnx", **LONG, **ANY_TIME).fit
    assert second.measured_after <= first.measured_after
    assert_equivalent("model.onnx", "again.onnx", *OTHER_SIZES)


def test_use_limits_the_methods():
    report = graphcut.fit(transformer(), "out.onnx", use="Order, recompute", **LONG, **ANY_TIME).fit
    assert report.regions == [] and "Loop" not in ops("out.onnx")
    assert report.measured_after <= report.measured_before


def clock_shows(monkeypatch, ratio, disturbed):
    times = Comparison(Timing(0.01, False), Timing(0.01 * ratio, disturbed))
    monkeypatch.setattr("graphcut.passes.memory.fit.Comparison", lambda *_: times)
    monkeypatch.setattr("graphcut.passes.memory.process_figures.at_other_sizes", lambda *_: [])
    monkeypatch.setattr("graphcut.passes.memory.fit.in_turn", lambda *_: times)


def test_a_plan_that_is_clearly_too_slow_is_not_written(monkeypatch, processes):
    clock_shows(monkeypatch, 150, disturbed=False)
    result = graphcut.fit(transformer(), "out.onnx", use="chunk", **ANY_TIME, **LONG)
    assert result.fit.used == [] and ops("out.onnx") == ops("model.onnx")
    assert "150.00 times as long" in result.fit.obstacle


def test_a_busy_machine_changes_nothing_in_the_file(monkeypatch, capsys, processes):
    arguments = ["fit", str(transformer()), "--dim", "B=1", "--dim", "S=512", "--max-slowdown", "9"]
    clock_shows(monkeypatch, 1, disturbed=False)
    assert invoke([*arguments, "-o", "quiet.onnx"]) == 0
    assert "too busy to tell" not in capsys.readouterr().out
    clock_shows(monkeypatch, 50, disturbed=True)
    assert invoke([*arguments, "-o", "busy.onnx"]) == 0
    assert "too busy to tell" in capsys.readouterr().out
    assert onnx.load("busy.onnx") == onnx.load("quiet.onnx") != onnx.load("model.onnx")


def test_slices_that_fail_the_check_are_left_out():
    """The sum over slices rounds differently, and the sine of a huge number amplifies that."""
    text = """g (float[S,1] x) => (float[1,1] y) <float k = {1e6}> {
        wide = MatMul(x, w)  t = Tanh(wide)  m = ReduceSum(t)  big = Mul(m, k)  y = Sin(big) }"""
    save(with_weights(parse(text), w=(1, 256)))
    feeds = {"x": np.random.default_rng(0).normal(size=(4001, 1)).astype(np.float32)}
    result = graphcut.fit("model.onnx", "out.onnx", feeds=feeds, **ANY_TIME)
    assert result.fit.regions == [] and result.validation.status == "match"
    assert any("nothing is sliced" in warning for warning in result.warnings)


def test_a_saturated_sigmoid_is_no_mismatch():
    """Near 0 the CPU's Sigmoid moves in steps of 6e-8, which is most of such a result."""
    text = "g (float[N] x) => (float[N] y) <float k = {%s}> { t = Mul(x, k) y = Sigmoid(t) }"
    feeds = {"x": np.linspace(-17, -12, 999, dtype=np.float32)}
    reference = save(text % "1.0")
    assert (
        graphcut.validate(reference, save(text % "1.000001", "near.onnx"), feeds=feeds).status
        == "match"
    )
    assert (
        graphcut.validate(reference, save(text % "1.03", "far.onnx"), feeds=feeds).status
        == "mismatch"
    )


def pooled_model():
    """The first tensor's buffer is held for the last, across a larger one of another shape."""
    text = """g (float[256,8] x) => (float[256,8] y) {
        a = MatMul(x, w1)  b = MatMul(a, w2)  c = MatMul(b, w3)  d = MatMul(c, w4)
        e = MatMul(d, w1)  y = MatMul(e, w2) }"""
    return save(with_weights(parse(text), w1=(8, 500), w2=(500, 8), w3=(8, 512), w4=(512, 8)))


@pytest.mark.parametrize("command", ["topo --mem-efficient", "fit --use order --max-slowdown 100"])
def test_hidden_shapes_turn_off_the_pools(command, capsys):
    assert invoke([*command.split(), str(pooled_model()), "-o", "out.onnx", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    report = printed["fit"] or printed["memory"]
    assert report["hidden_shapes"] and report["measured_after"] < 0.6 * report["measured_before"]
    assert_equivalent("model.onnx", "out.onnx", {})


def test_the_peak_counts_a_kernels_scratch():
    text = "g (float[1,4,S] x) => (float[1,4,?] y) { t = Neg(x) y = ConvTranspose(t, w) }"
    save(with_weights(parse(text), w=(4, 4, 32)))
    measured = graphcut.inspect("model.onnx", dims={"S": 4096}).peak_bytes.measured
    assert measured == pytest.approx(4 * 4096 * 4 * (32 + 2), rel=0.02)


def test_what_it_prints(capsys, processes):
    arguments = ["fit", str(transformer()), "--dim", "B=1", "--dim", "S=512", "--budget", "400KiB"]
    assert invoke([*arguments, "--verbose"]) == 0
    printed = capsys.readouterr().out
    for words in (
        "layers.0",
        "whole process, private",
        "peak of activations, measured",
        "time of a run",
        "at a small size, B=1, S=16",
        "at an odd size, B=1, S=513",
        "within the budget",
    ):
        assert words in printed


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"use": "slice"}, "--use takes"),
        ({"use": []}, "--use takes"),
        ({"max_slowdown": 0.15}, "at least 1"),
        ({"max_slowdown": float("nan")}, "at least 1"),
        ({"unsupported": "Lop"}, "unknown op"),
    ],
)
def test_bad_options(option, message):
    with pytest.raises(InputError, match=message):
        graphcut.fit(transformer(), "out.onnx", **option)

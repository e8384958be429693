import numpy as np
import pytest
from helpers import save

import graphcut

PLAIN = """g (float[N, 8] x) => (float[N, 8] "scores:0", float[N, 8] boxes) {
    "scores:0" = Tanh(x)  boxes = Neg(x) }"""
QUANTISED = """g (float[N, 8] x) => (float[N, 8] "scores:0", float[N, 8] boxes)
    <float s = {0.02}, int8 z = {0}> {
    t = Tanh(x)  q = QuantizeLinear(t, s, z)  "scores:0" = DequantizeLinear(q, s, z)  boxes = Neg(x) }"""


@pytest.fixture
def pair():
    return save(PLAIN), save(QUANTISED, "b.onnx")


def test_feeds_are_cast_and_values_reported_beside_the_signature():
    result = graphcut.validate(save(PLAIN), save(PLAIN.replace("float", "float16"), "b.onnx"))
    assert result.status == "mismatch" and "'x' is float16" in result.problems[0]
    assert len(result.outputs) == 4 and all(output.ok for output in result.outputs)
    wrong = PLAIN.replace("float", "float16").replace("Neg", "Abs")
    outputs = graphcut.validate("model.onnx", save(wrong, "b.onnx")).outputs
    assert [output.ok for output in outputs] == [True, False]


def test_a_conversion_that_fails_by_default_is_told_how_to_be_judged(cli, pair):
    ran = cli("validate", *pair)
    assert ran.code == 1 and "--min-cosine" in ran.out and "top-1 agreement" in ran.out
    assert graphcut.validate(*pair).conversion.kind == "quantised"
    assert (
        graphcut.validate(pair[0], save(PLAIN.replace("Neg", "Abs"), "c.onnx")).conversion is None
    )


def test_no_share_out_of_tolerance_beside_ok(cli, pair):
    ran = cli("validate", *pair, "--min-cosine", "0.9", "--verbose")
    row = next(line.split() for line in ran.out.splitlines() if line.startswith("scores"))
    assert ran.code == 0 and (row[-4], row[-1]) == ("-", "ok")
    (failure,) = graphcut.validate(*pair, min_cosine=0.9999999).failures()
    assert "cosine" in failure and "out of tolerance" not in failure


def test_top1_is_a_share_of_all_samples(pair):
    clear, close = np.eye(8, dtype=np.float32)[:1], np.zeros((1, 8), np.float32)
    close[0, 3] = 0.001  # rounds to 0, and then the first score wins
    feeds = [{"x": x} for x in (clear, clear, close, clear)]
    passed, failed = (graphcut.validate(*pair, feeds=feeds, min_top1=s) for s in (0.75, 0.76))
    assert passed.ok and passed.outputs[0].top1 == 0.75
    assert not failed.ok and failed.failing_sample.name == "feeds 3"


@pytest.mark.parametrize("wrong", ["Sqrt(x)", "Cos(x)"])
def test_top1_passes_neither_nan_nor_an_output_without_a_winner(wrong):
    text = "g (float[N, 1] x) => (float[N, 1] y) { y = Abs(x) }"
    other = save(text.replace("Abs(x)", wrong), "b.onnx")
    assert not graphcut.validate(save(text), other, min_top1=0).ok


@pytest.mark.parametrize(
    "tolerance",
    ["scores:0:min-cosine=0.9", ["s*: ATOL = 0.011, rtol=0"], {"scores:0": {"min_top1": 0.1}}],
)
def test_a_tolerance_for_one_output_leaves_the_others_strict(pair, tolerance):
    assert graphcut.validate(*pair, tolerance=tolerance).ok
    other = save(QUANTISED.replace("boxes = Neg(x)", "n = Neg(x)  boxes = Add(n, s)"), "c.onnx")
    outputs = graphcut.validate(pair[0], other, tolerance=tolerance).outputs
    assert [output.ok for output in outputs] == [True, False]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--tolerance=box:atol=1", "nearest: boxes"),
        ("--tolerance=atol=1", "OUTPUT:KEY=VALUE"),
        ("--tolerance=boxes:tol=1", "the keys are"),
        ("--tolerance=boxes:min-cosine=high", "between -1 and 1"),
        ("--min-top1=99", "between 0 and 1"),
    ],
)
def test_a_bad_tolerance_is_refused(cli, pair, flag, cause):
    ran = cli("validate", *pair, flag)
    assert ran.code == 2 and cause in ran.err

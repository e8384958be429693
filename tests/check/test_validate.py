import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import yaml
from helpers import DEMO, DEMO_FEEDS, ROOT, X, parse, save
from onnx import numpy_helper

import graphcut
from graphcut.check.compare import compare
from graphcut.check.tolerance import Tolerance
from graphcut.ort.worker import RunError, Worker

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


def scaled(factor, name):
    return save(
        f"g (float[N, 4] x) => (float[N, 4] y) <float w = {{{factor}}}> {{ y = Mul(x, w) }}", name
    )


def test_a_match(cli):
    ran = cli("validate", DEMO, DEMO, "--provider", "cpu", "--json")
    report = ran.json
    assert (ran.code, report["ok"], report["provider"], report["exact"]) == (0, True, "cpu", True)
    assert report["elements"] == sum(dims["batch"] * 4 + 8 for dims in report["dims"])
    assert len(report["coverage"]["samples"]) == len(report["dims"]) == report["samples"]
    assert len({tuple(dims.values()) for dims in report["dims"][:3]}) == 3
    assert all(1 < dims["batch"] != dims["sequence"] > 1 for dims in report["dims"][:3])
    assert {"batch": 1, "sequence": 1} in report["dims"]


def test_a_mismatch_says_how_large_and_where(cli):
    np.savez("x.npz", x=np.array([[1, 2, -8, 0]], np.float32))
    ran = cli("validate", scaled(1, "a.onnx"), scaled(1.5, "b.onnx"), "--feeds", "x.npz", "--json")
    (output,) = ran.json["outputs"]
    assert ran.code == 1 and ran.json["reference_self_error"] == 0
    assert (output["max_abs_error"], output["max_rel_error"], output["where"]) == (4, 0.5, [0, 2])
    assert (output["share_out_of_tolerance"], output["cosine"]) == (0.75, pytest.approx(1))


def test_tolerances_can_be_overridden():
    pair = scaled(1, "a.onnx"), scaled(1.01, "b.onnx")
    for options, ok in [
        ({}, False),
        ({"rtol": 0.02}, True),
        ({"atol": 1}, True),
        ({"min_cosine": 0.99}, True),
    ]:
        assert graphcut.validate(*pair, **options).ok is ok
    assert not graphcut.validate(pair[0], scaled(-1, "c.onnx"), min_cosine=0.99).ok


def test_zeroed_queries_are_caught():
    model = onnx.load(DEMO)
    for tensor in model.graph.initializer:
        if ".q." in tensor.name:
            tensor.raw_data = bytes(len(tensor.raw_data))
    assert graphcut.validate(DEMO, save(model)).status == "mismatch"


@pytest.mark.parametrize(
    ("expected", "actual", "element", "ok"),
    [
        (np.float32([np.nan, np.inf, 1]), np.float32([np.nan, np.inf, 1]), FLOAT, True),
        (np.float32([np.nan, 1]), np.float32([0, 1]), FLOAT, False),
        (np.float32([np.inf]), np.float32([-np.inf]), FLOAT, False),
        (np.float32([1e-9, 2e-9]), np.float32([0, 0]), FLOAT, False),
        (np.float32([-1e30, 1]), np.float32([-1e30, 1.1]), FLOAT, False),
        (np.float32([0, 1]), np.float32([1e-6, 1]), FLOAT, True),
        (np.float16([1, 2]), np.float16([1.001, 2]), onnx.TensorProto.FLOAT16, True),
        (np.float32([1, 2]), np.float32([1.0078, 2]), onnx.TensorProto.BFLOAT16, True),
        (np.float32([1, 2]), np.float32([1.0078, 2]), FLOAT, False),
        (np.int64([2**60]), np.int64([2**60 + 1]), INT64, False),
        (np.array([True]), np.array([False]), onnx.TensorProto.BOOL, False),
        (np.zeros((2, 1)), np.zeros((1, 2)), 0, False),
        (np.array(["a"], object), np.array(["b"], object), 0, False),
        ([np.ones(2)], [np.ones(2), np.ones(2)], 0, False),
        ([{1: 0.5}], [{1: 0.5}], FLOAT, True),
        ([{1: 0.5}], [{1: 0.6}], FLOAT, False),
        ([{1: 0.5}], [{2: 0.5}], FLOAT, False),
        (None, None, 0, True),
        (None, np.ones(1), 0, False),
    ],
)
def test_values_of_every_type_compare(expected, actual, element, ok):
    assert compare(expected, actual, element, Tolerance()).ok is ok


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("(float[N, 4] x) => (float[N, 4] z)", "the output 'y' is missing"),
        ("(float[1, 4] x) => (float[1, 4] y)", "is float32[1, 4], and was float32[N, 4]"),
        ("(double[N, 4] x) => (double[N, 4] y)", "is float64[N, 4], and was float32[N, 4]"),
        ("(float[N, 4] x, float[1] more) => (float[N, 4] y)", "the input 'more' is new"),
    ],
)
def test_a_changed_signature_is_named(cli, signature, message):
    other = save(f"g {signature} {{ {signature[-2]} = Identity(x) }}")
    ran = cli("validate", scaled(1, "a.onnx"), other)
    assert ran.code == 1 and message in ran.out


@pytest.mark.parametrize(
    ("body", "word", "code"),
    [
        ("y = Sub(x, x)", "constant", 0),
        ("z = Sub(x, x)  y = Div(z, z)", "all NaN", 3),
        ("b = Less(x, x)  y = Compress(x, b)", "empty", 3),
    ],
)
def test_a_pass_that_means_little_is_warned_of(cli, body, word, code):
    source = save(f"g (float[4] x) => (float[N] y) {{ {body} }}")
    ran = cli("validate", source, source)
    assert ran.code == code and f"'y' is {word}" in ran.err


def test_exit_codes_tell_the_causes_apart(cli):
    good = scaled(1, "good.onnx")
    unknown = save("g (float[N, 4] x) => (float[N, 4] y) { y = NoSuchOp(x) }", "unknown.onnx")
    dangling = save("g (float[N, 4] x) => (float[N, 4] y) { y = Neg(lost) }", "dangling.onnx")
    assert cli("validate", good, unknown).code == cli("validate", good, dangling).code == 1
    assert cli("validate", good, "missing.onnx", "--json").json["exit_code"] == 2
    assert cli("validate", unknown, good).code == 3


def test_cuda_never_falls_back(cli, no_cuda):
    for arguments in ([DEMO, DEMO, "--provider", "cuda"], [DEMO]):
        ran = cli("validate", *arguments, "--json")
        assert ran.code == 3 and ran.json["provider"] is None and "CUDA does not work" in ran.err
    ran = cli("topo", DEMO, "--mem-efficient", "--provider", "cuda", "-o", "out.onnx", "--json")
    assert (
        ran.code == 3 and Path("out.onnx").exists() and ran.json["memory"]["measured_after"] is None
    )


def test_a_folder_is_checked_at_every_cut_and_in_its_parent():
    source = save("""g (float[4] x) => (float[4] y) <float w = {2}> {
        ["/a/h"] h = Mul(x, w)  ["/b/y"] y = Sign(h) }""")
    for file, subject in (("a.onnx", "part a"), ("parent.onnx", "parent")):
        shutil.rmtree("out", ignore_errors=True)
        graphcut.split(source, "out", validate=False)
        model = onnx.load(f"out/{file}")
        model.graph.initializer[0].float_data[0] = 3 if subject == "part a" else -2
        onnx.save(model, f"out/{file}")
        assert [o.subject for o in graphcut.validate(source, "out").outputs if not o.ok] == [
            subject
        ]


def test_a_folder_whose_manifest_is_out_of_order_fails(cli):
    graphcut.split(DEMO, "out", validate=False)
    path = Path("out/manifest.json")
    path.write_text(path.read_text().replace('"after": []', '"after": ["head"]', 1))
    ran = cli("validate", DEMO, "out")
    assert ran.code == 1 and "waits for 'head'" in ran.out


@pytest.mark.parametrize(
    "text",
    [
        "(int64[B, S] ids) => (float[B, S] y) <float[3] t = {1, 2, 3}> { i = Identity(ids) y = Gather(t, i) }",
        "(float[A, 4] p, float[B, 4] q) => (float[A, 4] y) { y = Add(p, q) }",
        "(float[B, C, H, W] x) => (float[B, 1, P, Q] y) <float[1, 2, 1, 1] w = {1, 2}>"
        " { c = Conv(x, w)  y = Conv <dilations = [40, 40]> (c, k) "
        "   k = Constant <value = float[1, 1, 2, 2] {1, 2, 3, 4}> () }",
        "(float[S, B, 1] x, int32[B] n) => (float[S, 1, B, 1] y) <float[1, 1, 1] w = {1}>"
        ' { y = RNN <hidden_size = 1> (x, w, w, "", n) }',
        "(float[B, past] k, float[B, new] q, float[B, total] m) => (float[B, total] y)"
        " { c = Concat <axis = 1> (k, q)  y = Mul(c, m) }",
        "(bfloat16[4] x) => (bfloat16[4] y) { y = Identity(x) }",
        "(seq(float[2]) x) => (float[N] y) { y = ConcatFromSequence <axis = 0> (x) }",
        "(optional(float[2]) x) => (float[2] y) { y = OptionalGetElement(x) }",
    ],
    ids=["table", "equal", "image", "lengths", "cache", "bfloat16", "sequence", "optional"],
)
def test_generated_inputs_are_valid(text):
    source = save(f"g {text}")
    result = graphcut.validate(source, source)
    assert result.ok and result.samples >= 3 and not result.warnings


def test_both_branches_of_an_if_are_taken():
    text = """g (float[4] x, bool c) => (float[4] y) { y = If(c) <
        then_branch = a () => (float[4] t) { t = Exp(x) }, else_branch = b () => (float[4] e) { e = Abs(x) }> }"""
    for op in ("Exp", "Abs"):
        assert not graphcut.validate(save(text), save(text.replace(op, "Neg"), "b.onnx")).ok


def test_random_ops_draw_the_same_even_when_renamed():
    text = "g (float[4] x) => (float[4] y) { n = RandomNormalLike(x)  y = Add(x, n) }"
    other = save(text.replace("n = R", "d = Neg(x)  m = R").replace("x, n", "x, m"), "b.onnx")
    assert graphcut.validate(save(text), other).exact


def test_feeds_from_a_test_data_set_and_several_files(cli):
    Path("data/test_data_set_0").mkdir(parents=True)
    for number, array in enumerate(np.load(DEMO_FEEDS).values()):
        onnx.save_tensor(
            numpy_helper.from_array(array[:1]), f"data/test_data_set_0/input_{number}.pb"
        )
    ran = cli("validate", DEMO, DEMO, "--feeds", "data", "--feeds", DEMO_FEEDS, "--json")
    assert [dims["batch"] for dims in ran.json["dims"]] == [1, 2]


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"xx": np.ones((1, 4), np.float32)}, "no input 'xx'\n       nearest: x"),
        ({}, "no value for the input 'x'"),
        ({"x": np.full((1, 4), 1e99)}, "has type float64, and the model takes float32"),
        ({"x": X["x"]}, "has shape [4], and the model takes float32[N, 4]"),
        ({"x": np.array([None], object)}, "Python objects"),
    ],
)
def test_wrong_feeds_are_explained(cli, feeds, message):
    np.savez("feeds.npz", **feeds)
    ran = cli("validate", scaled(1, "a.onnx"), "a.onnx", "--feeds", "feeds.npz")
    assert ran.code == 2 and message in ran.err


def test_a_misspelt_dimension(cli):
    ran = cli("validate", DEMO, DEMO, "--dim", "seqence=4")
    assert ran.code == 2 and "nearest: sequence" in ran.err


def test_reports_for_ci(cli, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    text = 'g (float[4] x) => (float[4] y, float[4] "<b>|z") { y = Neg(x)  "<b>|z" = Exp(x) }'
    model = parse(text)
    ran = cli(
        "validate", save(model), save(text.replace("Exp", "Abs"), "b.onnx"), "--junit", "out/r.xml"
    )
    suite = ElementTree.parse("out/r.xml").find("testsuite")
    assert ran.code == 1 and "\x1b" not in ran.out + ran.err
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert suite.find("testcase[failure]").get("name") == "<b>|z"
    assert "| &lt;b&gt;\\|z | model |" in Path("summary.md").read_text()
    cli("validate", "model.onnx", "missing.onnx", "--junit", "out/r.xml")
    assert ElementTree.parse("out/r.xml").getroot().get("errors") == "1"


@pytest.mark.parametrize(("provider", "code"), [("cpu", 0), ("", 2), ("auto", 2)])
def test_the_action_runs_and_needs_a_provider(provider, code):
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    assert action["inputs"]["provider"]["required"]
    assert not any("${{" in step.get("run", "") for step in action["runs"]["steps"])
    step = action["runs"]["steps"][-1]
    source = scaled(1, "$(touch hacked); a.onnx")
    given = {
        "REFERENCE": source,
        "CANDIDATE": source,
        "PROVIDER": provider,
        "JUNIT": "r.xml",
        "DIMS": "N=5\n",
    }
    environment = {key: str(given.get(key.removeprefix("INPUT_"), "")) for key in step["env"]}
    environment["GRAPHCUT_PYTHON"] = sys.executable
    ran = subprocess.run(
        ["bash", "-e", "-c", step["run"]],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == code and not Path("hacked").exists()
    assert Path("r.xml").exists() == ("N=5" in ran.stdout) == (code == 0)


def test_a_crash_in_the_child_becomes_a_message():
    worker = Worker()
    with pytest.raises(RunError, match="crashed"):
        worker.call(os.abort)
    assert worker.call(abs, -2) == 2
    worker.close()

"""`merge`, and parts that were edited after the split."""

import json
import shutil

import numpy as np
import onnx
import pytest
from cases import CASES, NONDETERMINISTIC, write_case
from helpers import (
    DEMO,
    DEMO_FEEDS,
    ROOT,
    X,
    assert_same,
    manifest,
    parse,
    random_model,
    real_names,
    run,
    run_by_hand,
    run_order,
    runs_before,
    save,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import graphcut

TEXT = """g (float[n] x, int64[2] unused) => (float[n] y) <float[1] w = {3}> {
    [copied] k = Neg(w)
    ["/a/mul"] t = Mul(x, k)
    ["/a/add"] h = Add(t, w)
    ["/b/sub"] u = Sub(h, k)
    ["/b/div"] y = Div(u, w)
}"""


def split(text=TEXT, **options):
    return graphcut.split(save(text), "out", tags="a,b", validate=False, **options)


def forget(folder):
    """Leave the manifest as the first release wrote it."""
    listed = manifest(folder)
    del listed["signature"]
    for part in listed["parts"]:
        del part["crc32"]
    with open(f"{folder}/manifest.json", "w") as file:
        json.dump(listed, file)


def ends(model):
    graph = model.graph
    return list(graph.input), list(graph.output), list(model.metadata_props), model.doc_string


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_split_and_merge_give_the_model_back(name, recorded, tmp_path):
    (tmp_path / "in").mkdir()
    source, case = write_case(name, tmp_path / "in"), CASES[name]()
    tags = {"a": "op:Relu", "b": "op:Mul"} if name == "unnamed-nodes" else True
    graphcut.split(source, "out", tags=tags, validate=False, parent=not recorded)
    if not recorded:
        forget("out")
    result = graphcut.merge("out", validate=False)
    assert not result.merged.edited and not result.merged.renamed and not result.warnings
    assert ends(result.model) == ends(case.model)
    assert sorted(real_names(result.output)) == sorted(n.name for n in case.model.graph.node)
    assert result.model.ByteSize() <= onnx.load(source).ByteSize()
    onnx.checker.check_model(result.output)
    expected, actual = run(source, case.feeds), run(result.output, case.feeds)
    for key in ["zero"] if name in NONDETERMINISTIC else expected:
        np.testing.assert_equal(actual[key], expected[key])


@settings(max_examples=20)
@given(st.integers(0, 10**6))
def test_random_graphs(seed):
    source, feeds = save(random_model(seed, 24)), X | {"flag": np.array(seed % 2 == 0)}
    graphcut.split(source, "out", tags={"a": "a", "rest": "*"}, validate=False)
    output = graphcut.merge("out", validate=False).output
    assert output.stat().st_size <= source.stat().st_size
    assert_same(run(source, feeds), run(output, feeds))


def test_a_folder_of_the_first_release(cli):
    shutil.copytree(ROOT / "fixtures" / "format1", "old")
    ran = cli("merge", "old", "--json")
    assert ran.code == 0 and ran.json["validation"]["exact"] and not ran.json["merged"]["edited"]
    feeds, model = dict(np.load(DEMO_FEEDS)), onnx.load("old.merged.onnx")
    assert not model.functions and model.graph.input == onnx.load("old/parent.onnx").graph.input
    assert_same(run_by_hand("old", feeds), run("old.merged.onnx", feeds))
    edges = json.loads(model.metadata_props[-1].value)
    assert edges and all(before.startswith("/head/debug") for before, _ in edges)
    assert runs_before(run_order("old.merged.onnx", feeds, optimise=False), *edges[0])


def test_control_edges_come_back_as_they_were():
    text = TEXT.replace('["/b/sub"]', '["/a/side"] s = Sin(x)\n["/b/sub"]')
    edges = [("/a/side", "/b/div"), ("/a/side", "/a/mul")]
    split(text, control_edges=edges)
    result = graphcut.merge("out")
    assert list(map(tuple, json.loads(result.model.metadata_props[0].value))) == edges
    assert runs_before(run_order(result.output, X | {"unused": np.zeros(2, int)}), *edges[1])


EDITED = """g (float[n] h) => (float[n] y) <float[1] w = {5}> {
    [copied] k = Neg(w)
    ["/a/mul"] t = local.F(h)
    yes = Constant<value = bool {1}>()
    u = If(yes) <then_branch = p () => (float[n] x) { x = Sub(t, k) },
                 else_branch = q () => (float[n] r) { r = Abs(t) }>
    y = Div(u, w)
}
<domain: "local", opset_import: ["" : 21]>
F (a) => (b) { b = Cos(a) }"""


@pytest.mark.parametrize("recorded", [True, False])
def test_an_edited_part_is_noticed_and_its_names_are_kept_apart(cli, recorded):
    function = '\n<domain: "local", opset_import: ["" : 21]>\nF (a) => (b) { b = Sin(a) }'
    opsets = '"" : 21, "local" : 1'
    split(parse(TEXT.replace("Add(t, w)", "local.F(t)") + function, opsets))
    if not recorded:
        forget("out")
    save(EDITED, "out/b.onnx", opsets=opsets)
    ran = cli("merge", "out", "--json")
    assert ran.code == 0 and ran.json["validation"]["exact"]
    assert ran.json["merged"]["edited"] == ["b"]
    assert {"w", "k", "t", "F", "copied", "/a/mul"} == set(ran.json["merged"]["renamed"])
    onnx.checker.check_model("out.merged.onnx", full_check=True)
    feeds = X | {"unused": np.zeros(2, int)}
    assert_same(run_by_hand("out", feeds), run("out.merged.onnx", feeds))


@pytest.mark.parametrize("recorded", [True, False])
def test_validate_does_not_pass_a_stale_parent(cli, recorded, tmp_path):
    split()
    if not recorded:
        forget("out")
    part = onnx.load("out/b.onnx")
    part.producer_name = "another tool"
    onnx.save(part, "out/b.onnx")
    assert cli("validate", "model.onnx", "out").code == 0
    part.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32([3.000001]), "w"))
    onnx.save(part, "out/b.onnx")
    assert "parent.onnx is stale" in cli("inspect", "out", "--no-run").err
    ran = cli("validate", "model.onnx", "out", "--rtol", "0.01")
    assert ran.code == 1 and "parent.onnx is stale" in ran.out and "graphcut merge out" in ran.out
    if recorded:
        (tmp_path / "out" / "parent.onnx").unlink()
        assert cli("validate", "model.onnx", "out", "--rtol", "0.01").code == 0


@pytest.mark.parametrize(
    ("signature", "opset", "cause"),
    [
        ("(float[n] g) => (float[n] y)", 21, "lacks the input 'h', and has the new input 'g'"),
        ("(float[n] h) => (float[n] z)", 21, "lacks the output 'y'"),
        ("(double[n] h) => (double[n] y)", 21, "as float64[n], and part 'a' returns float32[n]"),
        ("(float[4] h) => (float[4] y)", 21, "specialize after merging"),
        ("(float[n] h) => (float[n, 1] y)", 21, "the model returns 'y' as float32[n]"),
        ("(float[n] h) => (float[n] y)", 17, "has opset 17 of ai.onnx, and part 'a' has 21"),
    ],
)
def test_a_part_that_no_longer_fits_is_refused(cli, signature, opset, cause, tmp_path):
    split()
    source, result = signature.split(")")[0][-1], signature[-2]
    save(f"g {signature} {{ {result} = Neg({source}) }}", "out/b.onnx", opsets=f'"" : {opset}')
    ran = cli("merge", "out")
    assert ran.code == 2 and cause in ran.err and not (tmp_path / "out.merged.onnx").exists()


def test_a_wrong_merge_fails_the_check(monkeypatch):
    split()
    part = onnx.load("out/b.onnx")
    part.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32([7]), "w"))
    onnx.save(part, "out/b.onnx")
    monkeypatch.setattr("graphcut.ir.contents.Contents.of_weight", lambda *_: 0)
    with pytest.raises(graphcut.MismatchError):
        graphcut.merge("out")


def test_a_quantised_part():
    from onnxruntime.quantization import quantize_dynamic

    graphcut.split(DEMO, "out", tags=True, validate=False, control_edges=[])
    quantize_dynamic("out/encoder.onnx", "out/encoder.onnx")
    result = graphcut.merge("out", feeds=DEMO_FEEDS)
    assert result.validation.ok and result.merged.edited == ["encoder"]
    assert "MatMulInteger" in {node.op_type for node in result.model.graph.node}
    feeds = dict(np.load(DEMO_FEEDS))
    assert_same(run_by_hand("out", feeds), run(result.output, feeds))


def test_parts_may_be_edited_in_memory(tmp_path):
    parts = graphcut.split(parse(TEXT), tags="a,b", validate=False)
    parts.parts[1].model.graph.node[-1].op_type = "Mul"
    result = graphcut.merge(parts)
    assert result.merged.edited == ["b"] and result.output is None and not list(tmp_path.iterdir())
    assert [node.op_type for node in result.model.graph.node] == "Neg Mul Add Sub Mul".split()


def test_other_commands_say_merge_it_first(cli):
    split()
    for command in ("topo", "prune", "specialize", "validate"):
        ran = cli(command, "out")
        assert ran.code == 2 and "merge it first: graphcut merge out" in ran.err
    assert "belongs to out" in cli("merge", "out", "-o", "out/a.onnx").err


def test_bisect_takes_a_folder(cli):
    split()
    part = onnx.load("out/b.onnx")
    part.graph.node[-2].op_type = "Add"
    onnx.save(part, "out/b.onnx")
    for sides in (("model.onnx", "out"), ("out", "model.onnx")):
        ran = cli("bisect", *sides, "--json")
        assert ran.code == 1 and [c["node"] for c in ran.json["culprits"]] == ["/b/sub"]


def test_a_pin_keeps_its_op():
    text = """g (float[n] x) => (float[n] y) {
        ["/a/sum"] s = ReduceSum<keepdims = 0>(x)
        ["/b/add"] y = Add(x, s)
        ["graphcut.pin.0"] pinned = Flatten<axis = 0>(s)
    }"""
    split(text)
    nodes = graphcut.merge("out", validate=False).model.graph.node
    assert [node.op_type for node in nodes] == ["ReduceSum", "Add", "Flatten"]

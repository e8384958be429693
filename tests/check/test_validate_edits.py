"""`validate` and `bisect` of a model against an edit of it."""

import numpy as np
import onnx
import pytest
from helpers import parse, save
from onnx import numpy_helper

import graphcut

TEXT = """g (float[1, 3, 4, 5] x) => (float[1, 60] y) <float[3, 1, 1] w = {1, -2, 3}> {
    [scale] m = Mul(x, w) [squash] t = Tanh(m) s = Constant<value_ints = [1, 60]>() [flat] y = Reshape(t, s) }"""
CAMERA = {
    "dynamic_batch": True,
    "retype": {"x": "uint8"},
    "layout": {"x": "nhwc"},
    "mean": {"x": [120, 110, 100]},
    "std": {"x": 60},
    "append": {"y": "softmax"},
    "rename": {"x": "image", "y": "scores"},
}


@pytest.fixture
def pair():
    graphcut.edit(save(TEXT), "edited.onnx", validate=False, **CAMERA)
    return "model.onnx", "edited.onnx"


def test_the_record_holds_through_later_commands(pair):
    graphcut.edit(
        "edited.onnx", "twice.onnx", add_outputs="t", append={"scores": "topk:3"}, validate=False
    )
    graphcut.specialize(
        "twice.onnx", "fixed.onnx", dims={"batch": 2}, slices="t[:,0]", validate=False
    )
    graphcut.prune("fixed.onnx", "pruned.onnx", outputs="t,scores", validate=False)
    graphcut.split("edited.onnx", "parts", parts=2, validate=False)
    for reference, candidate in [
        pair,
        ("edited.onnx", "twice.onnx"),
        (pair[0], "pruned.onnx"),
        (pair[0], "parts"),
    ]:
        result = graphcut.validate(reference, candidate)
        assert (result.status, bool(result.edits), result.elements > 0) == ("match", True, True)


def tampered(name, change):
    model = onnx.load(name)
    change(model)
    return model


def other_mean(model):
    for node in model.graph.node:
        if node.op_type == "Constant" and list(node.attribute[0].t.dims) == [3, 1, 1]:
            node.attribute[0].t.CopyFrom(
                numpy_helper.from_array(np.float32([[[100]], [[110]], [[120]]]))
            )


def other_axis(model):
    next(node for node in model.graph.node if node.op_type == "Softmax").attribute[0].i = 0


def other_op(model):
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Sin"


@pytest.mark.parametrize("change", [other_mean, other_axis, other_op])
def test_nodes_that_break_the_record_fail(pair, change):
    assert graphcut.validate(pair[0], tampered(pair[1], change)).status == "mismatch"


def test_bisect_finds_the_node_that_changed_after_an_edit(pair):
    assert graphcut.bisect(*pair).culprits == []
    assert [c.node for c in graphcut.bisect(pair[0], tampered(pair[1], other_op)).culprits] == [
        "squash"
    ]


def test_the_check_does_not_trust_the_nodes_that_edit_writes(monkeypatch):
    monkeypatch.setattr(
        "graphcut.passes.edit.append._softmax", lambda new, x, *_: new.add("Sigmoid", x)
    )
    with pytest.raises(graphcut.MismatchError):
        graphcut.edit(parse(TEXT), append={"y": "softmax"})


def test_a_fault_is_seen_even_if_no_box_is_detected(monkeypatch):
    model = parse("g (float[1, 5, 9] x) => (float[1, 5, 9] y) { y = Tanh(x) }")
    options = {"std": {"x": 2}, "append": {"y": "nms:score=1"}}
    assert graphcut.edit(model, **options).validation.ok
    monkeypatch.setattr("graphcut.passes.edit.adapt._old_input", lambda new, step, _: step.name)
    with pytest.raises(graphcut.MismatchError):
        graphcut.edit(model, **options)


def test_feeds_may_be_those_of_either_model(pair):
    old = {"x": np.random.default_rng(0).standard_normal((1, 3, 4, 5), np.float32)}
    for feeds in (old, {"image": np.arange(120, dtype=np.uint8).reshape(2, 4, 5, 3)}):
        assert graphcut.validate(*pair, feeds=feeds).ok


def test_rounding_at_a_near_tie_is_no_mismatch():
    text = "g (float[64, 1] x) => (float[64, 2] y, float[64, 1] b) <float[1] k = {{3}}>"
    text += "{{ {} y = Concat<axis = 1>(x, b) }}"
    original = parse(text.format("b = Identity(x)"))
    rounded = graphcut.edit(
        parse(text.format("a = Div(x, k) b = Mul(a, k)")), append={"y": "argmax"}
    )
    result = graphcut.validate(original, rounded)
    assert (result.ok, "near tie" in result.warnings[-1]) == (True, True)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        '{"format": 2, "steps": []}',
        '{"format": 1, "steps": [{"step": "rename", "values": {"x": 1}}]}',
        '{"format": 1, "steps": [{"step": "append", "output": "y", "op": "l2", "axis": 9, "source": "s"}]}',
    ],
)
def test_a_record_that_cannot_be_used_is_passed_over_with_a_warning(text):
    candidate = parse(TEXT)
    candidate.metadata_props.add(key="graphcut.edits", value=text)
    result = graphcut.validate(parse(TEXT), candidate)
    assert (result.ok, result.edits, "not applied" in result.warnings[-1]) == (True, [], True)


def test_map_pairs_names_and_integers_are_cast(cli):
    save("g (int64[N] ids) => (int64[N] y) { y = Abs(ids) }")
    save("g (int64[N] tokens) => (int64[N] out) { out = Abs(tokens) }", "renamed.onnx")
    pairs = ["--map", "ids=tokens", "--map", "y=out", "--json"]
    assert cli("validate", "model.onnx", "renamed.onnx", *pairs).json["status"] == "match"
    assert cli("validate", "model.onnx", "renamed.onnx", "--map", "ids=token").code == 2
    for op, same in (("Abs", True), ("Neg", False)):
        save(f"g (int32[N] tokens) => (int32[N] out) {{ out = {op}(tokens) }}", "narrow.onnx")
        found = cli("validate", "model.onnx", "narrow.onnx", *pairs).json
        assert found["elements"] > 0
        assert all(output["ok"] for output in found["outputs"]) == same
        assert "is int32[N], and was int64[N]" in found["problems"][0]


@pytest.mark.parametrize(
    ("shape", "status", "remark"),
    [
        ("-1, 60", "match", ""),
        ("1, 60", "mismatch", "only the candidate accepts N=3"),
        ("1, -1", "mismatch", "[1, 180] in place of [3, 60]"),
    ],
)
def test_a_size_that_only_the_candidate_accepts_is_tried(shape, status, remark):
    wider = TEXT.replace("[1, 3, 4, 5]", "[N, 3, 4, 5]").replace("= [1, 60]", f"= [{shape}]")
    result = graphcut.validate(parse(TEXT), parse(wider.replace("[1, 60] y", "[?, ?] y")))
    remarks = " ".join(result.problems + result.warnings)
    assert (result.status, remark in remarks, bool(remarks)) == (status, True, bool(remark))


def test_a_larger_batch_that_combines_its_rows_gets_a_warning():
    text = "g (float[{0}, 4] x) => (float[{0}, 4] y) {{ m = ReduceMean(x) s = Sub(x, m) y = Softmax<axis = 0>(s) }}"
    result = graphcut.validate(parse(text.format(2)), parse(text.format("N")))
    assert (result.ok, "at N=4, the candidate's 'y' is not what" in result.warnings[-1]) == (
        True,
        True,
    )

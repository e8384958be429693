"""`edit`, against values that are computed here in numpy, or written out."""

import json

import numpy as np
import onnx
import pytest
from helpers import parse, run, save
from onnx import numpy_helper

import graphcut

RNG = np.random.default_rng(0)
MEAN, STD = np.float32([120, 110, 100]), np.float32([60, 50, 40])


def ops(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def edited(model, **options):
    result = graphcut.edit(model, **options)
    assert result.validation.ok
    onnx.checker.check_model(result.model, full_check=True)
    return result.model


def with_weights(model, **shapes):
    for name, shape in shapes.items():
        array = RNG.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def classifier(pad=0):
    text = f"""g (float[1, 3, 6, 8] x) => (float[1, 5] logits) {{
        [conv] c = Conv<pads = {[pad] * 4}>(x, w, b) [relu] r = Relu(c) p = GlobalAveragePool(r)
        s = Constant<value_ints = [1, 4]>() f = Reshape(p, s) [head] logits = Gemm(f, v) }}"""
    return with_weights(parse(text), w=(4, 3, 3, 3), b=(4,), v=(4, 5))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("pad", "front"), [(0, ["Transpose", "Cast"]), (1, ["Transpose", "Cast", "Sub"])]
)
def test_a_classifier_takes_camera_frames(cli, pad, front):
    original = save(classifier(pad))
    flags = (
        "--retype x=uint8 --layout x=nhwc,bgr --mean x=120,110,100 --std x=60,50,40 --dynamic-batch"
    )
    flags += " --append logits=softmax --rename x=image --rename logits=scores -o out.onnx"
    assert cli("edit", original, *flags.split()).code == 0
    assert ops(onnx.load("out.onnx"))[: len(front) + 1] == [*front, "Conv"]
    frames = RNG.integers(0, 256, (3, 6, 8, 3), np.uint8)
    x = ((frames - MEAN) / STD)[..., ::-1].transpose(0, 3, 1, 2)
    expected = np.concatenate([softmax(run(original, {"x": row[None]})["logits"]) for row in x])
    np.testing.assert_allclose(run("out.onnx", {"image": frames})["scores"], expected, 1e-3, 1e-6)


def test_a_normalisation_that_cannot_be_folded_is_computed():
    model = parse("g (float[N, 3, 2, 5] x) => (float[N, 3, 2, 5] y) { y = Neg(x) }")
    result = edited(model, layout={"x": "nhwc,bgr", "y": "nhwc"}, mean={"x": MEAN}, std={"x": 2})
    x = RNG.standard_normal((2, 2, 5, 3), np.float32)
    np.testing.assert_allclose(run(result, {"x": x})["y"], ((MEAN - x) / 2)[..., ::-1], 1e-6)


def test_a_layout_cancels_the_transpose_that_a_converter_left():
    text = "g (float[1, 6, 8, 3] x) => (float[1, 3, 6, 8] y) { t = Transpose<perm = [0, 3, 1, 2]>(x) y = Relu(t) }"
    assert ops(edited(parse(text), layout={"x": "nchw"})) == ["Relu"]


def encoder():
    text = """g (int64[N, T] ids, int64[N, T] mask) => (float[N, T, 4] hidden) {
        e = Gather(table, ids) a = Constant<value_ints = [2]>() u = Unsqueeze(mask, a)
        m = Cast<to = 1>(u) hidden = Add(e, m) }"""
    return with_weights(parse(text), table=(9, 4))


TOKENS = {"ids": np.array([[1, 2, 3], [4, 5, 6]]), "mask": np.array([[1, 1, 0], [0, 1, 1]])}


def test_an_encoder_becomes_an_embedder():
    model = encoder()
    result = edited(model, retype={"*": "int32"}, append={"hidden": ["mean-pool", "l2"]})
    assert ops(result)[:4] == ops(model)
    hidden = run(model, TOKENS)["hidden"]
    mean = np.stack([hidden[0, :2].mean(0), hidden[1, 1:].mean(0)])
    actual = run(result, {name: value.astype(np.int32) for name, value in TOKENS.items()})["hidden"]
    np.testing.assert_allclose(actual, mean / np.linalg.norm(mean, axis=1, keepdims=True), 1e-5)


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("max-pool", lambda h: np.stack([h[0, :2].max(0), h[1, 1:].max(0)])),
        ("first-pool", lambda h: h[[0, 1], [0, 1]]),
        ("last-pool:mask", lambda h: h[[0, 1], [1, 2]]),
        ("mean-pool:mask=none", lambda h: h.mean(1)),
        ("sigmoid", lambda h: 1 / (1 + np.exp(-h))),
        ("softmax:axis=1", lambda h: softmax(h, 1)),
        ("argmax", lambda h: h.argmax(-1)),
        ("softmax,top-k:2", lambda h: -np.sort(-softmax(h))[..., :2]),
    ],
)
def test_each_appended_op(op, expected):
    model = encoder()
    actual = run(edited(model, append={"hidden": op}, feeds=TOKENS), TOKENS)["hidden"]
    np.testing.assert_allclose(actual, expected(run(model, TOKENS)["hidden"]), 1e-5)


def test_softmax_keeps_to_its_axis_in_an_old_opset():
    model = parse("g (float[1, 3, 4] x) => (float[1, 3, 4] y) { y = Neg(x) }", '"" : 9', ir=4)
    x = RNG.standard_normal((1, 3, 4), np.float32)
    actual = run(edited(model, append={"y": "softmax:1"}), {"x": x})["y"]
    np.testing.assert_allclose(actual, softmax(-x, 1), 1e-5)


#: Centre and size, then two classes. The second overlaps the first, and so does the third, in another class.
BOXES = np.zeros((1, 9, 6), np.float32)
BOXES[0, :4] = [
    [5, 5, 4, 4, 0.9, 0],
    [5, 6, 4, 4, 0.8, 0],
    [5, 5, 4, 4, 0, 0.7],
    [20, 5, 2, 2, 0.2, 0],
]
FOUND = [[3, 3, 7, 7, 0.9, 0], [3, 3, 7, 7, 0.7, 1], [0] * 6]


@pytest.mark.parametrize(
    ("op", "table", "expected"),
    [
        ("nms:max=3", BOXES.transpose(0, 2, 1), FOUND),
        ("nms:rows,max=3,agnostic", BOXES, [FOUND[0], [0] * 6, [0] * 6]),
        ("nms:rows,max=2,iou=0.7", BOXES, [FOUND[0], [3, 4, 7, 8, 0.8, 0]]),
        ("nms:rows,max=3,score=0.1", BOXES, [*FOUND[:2], [19, 4, 21, 6, 0.2, 0]]),
        ("nms:yolov5,max=3", np.insert(BOXES * [1, 1, 1, 1, 2, 2], 4, 0.5, 2), FOUND),
    ],
)
def test_suppression_in_each_layout(op, table, expected):
    shape = f"float[N, {table.shape[1]}, {table.shape[2]}]"
    model = parse(f"g ({shape} x) => ({shape} y) {{ y = Identity(x) }}")
    feeds = {"x": np.concatenate([table, 0 * table]).astype(np.float32)}
    actual = run(edited(model, append={"y": op}, feeds=feeds), feeds)["y"]
    np.testing.assert_allclose(actual, [expected, np.zeros_like(expected)], 1e-6)


def test_suppression_with_boxes_in_another_output():
    text = "g (float[1, B, 4] a, float[1, B, 2] b) => (float[1, B, 4] boxes, float[1, B, 2] y)"
    text += "{ boxes = Abs(a) y = Abs(b) }"
    result = edited(
        parse(text), append={"y": "nms:boxes=boxes,format=cxcywh,max=2,background=first"}
    )
    actual = run(result, {"a": BOXES[..., :4], "b": BOXES[..., 4:]})["y"]
    np.testing.assert_allclose(actual[0], FOUND[1:], 1e-6)


def test_needless_casts_go():
    text = """g (float[N] x, int64[N] i) => (float[N] y, int64[N] j) {
        h = Cast<to = 10>(x) n = Neg(h) y = Cast<to = 1>(n) k = Cast<to = 6>(i) a = Abs(k) j = Cast<to = 7>(a) }"""
    result = graphcut.edit(parse(text), retype={"x": "float16", "y": "fp16", "?": np.int32})
    assert (ops(result.model), result.validation.ok, result.warnings) == (["Neg", "Abs"], True, [])


def test_an_output_that_may_not_fit_is_clamped_with_a_warning():
    result = graphcut.edit(
        parse("g (float[3] x) => (float[3] y) { y = Neg(x) }"), retype={"y": "uint8"}
    )
    assert "'y' may not fit in uint8" in result.warnings[0]
    assert run(result.model, {"x": np.float32([5, -7.5, -300])})["y"].tolist() == [0, 7, 255]
    assert not graphcut.edit(
        classifier(), append={"logits": "argmax"}, retype={"logits": "uint8"}
    ).warnings


def test_renaming_reaches_bodies_and_dimensions():
    text = """g (float[n] in_a, float[n] in_b, bool c) => (float[n] y, float["n + n"] z) {
        y = If<then_branch = a () => (float[n] t) { left = Sub(in_a, in_b) t = Neg(left) },
               else_branch = b () => (float[n] e) { e = Abs(in_b) }>(c)
        z = Concat<axis = 0>(in_a, in_b) }"""
    result = graphcut.edit(
        parse(text), rename={"in_*": "*_in", "in_a": "left", "y": "z", "z": "y", "n": "rows"}
    )
    assert result.edited.inputs == {"left": "float32[rows]", "b_in": "float32[rows]", "c": "bool[]"}
    assert result.edited.outputs == {"z": "float32[rows]", "y": "float32[rows + rows]"}
    feeds = {"left": np.float32([1]), "b_in": np.float32([3]), "c": np.array(True)}
    assert run(result.model, feeds)["z"] == [2]


def test_inner_tensors_become_further_outputs():
    result = graphcut.edit(
        classifier(), add_outputs=["r", "p"], dynamic_batch=True, rename={"p": "pooled"}
    )
    assert result.validation.ok
    assert result.edited.outputs == {
        "logits": "float32[batch, 5]",
        "r": "float32[batch, 4, 4, 6]",
        "pooled": "float32[batch, 4, 1, 1]",
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to edit"),
        ("--rename y=z", "no input, output or dimension 'y'"),
        ("--rename x=logits", "would share the name 'logits'"),
        ("--retype x=int33", "nearest: int32"),
        ("--layout x=nhcw", "--layout takes"),
        ("--layout logits=nhwc", "no layout nhwc"),
        ("--mean x=1,2", "2 numbers are given for the 3 channels"),
        ("--std x=1,0,1", "has a 0"),
        ("--mean x=red", "takes a number"),
        ("--append logits=sofmax", "nearest: softmax"),
        ("--append logits=topk:9", "from 1 to 5"),
        ("--append logits=softmax:0", "would be a constant"),
        ("--append logits=mean-pool", "which input is the mask"),
        ("--append logits=nms", "needs batch, boxes and columns"),
        ("--add-output rr", "no tensor 'rr'"),
    ],
)
def test_a_bad_request_writes_nothing(cli, tmp_path, flags, message):
    ran = cli("edit", save(classifier()), *flags.split())
    assert (ran.code, message in ran.err) == (2, True), ran.err
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def faulty():
    text = """g (float[N, 4] x) => (float[1, 4] y, z) <float[7] a, float[4] gone> {
        [n] y = Add(a, w) [n] a = Relu(x) z = Neg(a) }"""
    model = with_weights(parse(text, '"" : 13'), w=(4,))
    model.graph.name = ""
    return model


def test_fix_mends_and_lists_each_fault(cli):
    model = faulty()
    model.graph.initializer.append(model.graph.initializer[0])
    refused = cli("prune", save(model))
    assert (refused.code, "graphcut edit model.onnx --fix" in refused.err) == (2, True)
    ran = cli("edit", "model.onnx", "--fix", "-o", "out.onnx", "--json")
    assert (ran.code, ran.json["edited"]["left"]) == (0, [])
    assert ran.json["edited"]["fixed"] == [
        "1 identical duplicate weight: w",
        "the order of the nodes",
        "1 duplicate node name: n_2",
        "1 empty graph name",
        "the IR version, which was 10 and needs to be 7",
        "2 stale declarations: a, y",
        "1 unused declaration: gone",
        "1 missing declaration: z",
    ]
    onnx.checker.check_model("out.onnx", full_check=True)
    x = RNG.standard_normal((2, 4), np.float32)
    np.testing.assert_equal(run("out.onnx", {"x": x})["z"], -np.maximum(x, 0))
    assert graphcut.edit("out.onnx", "again.onnx", fix=True).edited.fixed == []


def test_fix_says_what_is_left_and_never_guesses(cli):
    rankless = parse("g (float[] x) => (float[] y) { y = Neg(x) }")
    assert "shape" in graphcut.edit(rankless, fix=True, validate=False).edited.left[0]
    ran = cli("edit", save(with_weights(faulty(), w=(4,))), "--fix")
    assert (ran.code, "'w' is defined twice" in ran.err) == (2, True)


def test_other_commands_name_fix_when_they_pass_a_fault_on(cli):
    ran = cli("topo", save(faulty()), "-o", "out.onnx", "--no-validate")
    assert "a graph has no name" in ran.err
    assert "graphcut edit out.onnx --fix" in ran.err


def test_the_record_is_plain_data():
    stored = edited(classifier(), rename={"x": "image"}).metadata_props[0]
    assert (stored.key, json.loads(stored.value)) == (
        "graphcut.edits",
        {"format": 1, "steps": [{"step": "rename", "values": {"x": "image"}, "dims": {}}]},
    )

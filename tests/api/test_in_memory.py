"""Every function takes a ModelProto, leaves it alone, and writes nothing unless told where."""

import numpy as np
import onnx
import pytest
from helpers import DEMO, DEMO_FEEDS, X, assert_same, parse, run, save

import graphcut

TEXT = """g (float[4] x) => (float[4] y) {
    ["/b/neg"] y = Neg(h)
    ["/a/relu"] h = Relu(x)
    ["/a/dead"] dead = Sin(x)
}"""
Y = {"y": -np.maximum(X["x"], 0)}


@pytest.mark.parametrize(
    ("name", "options", "ops"),
    [
        ("topo", {}, ["Relu", "Neg", "Sin"]),
        ("prune", {}, ["Relu", "Neg"]),
        ("extract", {"outputs": "y"}, ["Relu", "Neg"]),
        ("recompute", {}, ["Relu", "Neg", "Sin"]),
    ],
)
def test_a_rewrite_returns_a_model(name, options, ops, tmp_path):
    model = parse(TEXT)
    result = getattr(graphcut, name)(model, **options)
    assert model == parse(TEXT) and not list(tmp_path.iterdir())
    assert result.output is None and result.validation.ok
    assert sorted(node.op_type for node in result.model.graph.node) == sorted(ops)
    assert_same(Y, run(save(result.model), X))


def test_an_output_is_written_and_can_be_read_back():
    result = graphcut.prune(parse(TEXT), "out.onnx", validate=False)
    assert result.model == onnx.load("out.onnx") and len(result.model.graph.node) == 2


def test_a_split_in_memory_stands_for_its_folder(tmp_path):
    model, feeds = onnx.load(DEMO), dict(np.load(DEMO_FEEDS))
    result = graphcut.split(model, tags=True, validate=False, storage="external")
    assert graphcut.validate(model, result, feeds=feeds).exact
    assert len(graphcut.inspect(result, run=False).parts) == len(result.parts) > 1
    with graphcut.Runner(result) as runner:
        assert_same(run(DEMO, feeds), runner.run(feeds))
    assert result.output is None and not list(tmp_path.iterdir())
    values = dict(feeds)
    for part in result.parts:
        values |= run(save(part.model), values)
    np.testing.assert_equal(values["logits"], run(save(result.model), feeds)["logits"])


def test_looking_at_models_in_memory():
    wrong = parse(TEXT.replace("Neg", "Abs"))
    assert graphcut.validate(parse(TEXT), wrong).status == "mismatch"
    found = graphcut.inspect(wrong, run=False)
    assert found.path is None and found.suggestions[0].startswith("graphcut prune model.onnx")


def test_errors_name_no_temporary_file():
    with pytest.raises(graphcut.InputError, match=r"^model: the value 'q' is read"):
        graphcut.topo(parse("g (float x) => (float y) { y = Neg(q) }"))
    with pytest.raises(TypeError, match=r"a path or an onnx\.ModelProto, not GraphProto"):
        graphcut.topo(parse(TEXT).graph)


def test_weights_that_were_not_loaded_are_refused():
    onnx.save(onnx.load(DEMO), "big.onnx", save_as_external_data=True)
    with pytest.raises(graphcut.InputError, match="load it with its external data"):
        graphcut.topo(onnx.load("big.onnx", load_external_data=False))


def test_weights_past_the_limit_of_a_protobuf_go_through_a_data_file(monkeypatch):
    monkeypatch.setattr("graphcut.api.sources._MOST_INLINE", 0)
    model = onnx.load(DEMO)
    result = graphcut.topo(model, validate=False).model
    assert model == onnx.load(DEMO)
    assert [t.raw_data for t in result.graph.initializer] == [
        t.raw_data for t in model.graph.initializer
    ]

"""Results as arguments, and as Python shows them."""

from pathlib import Path

import numpy as np
import pytest
from helpers import DEMO, DEMO_FEEDS, X, assert_same, parse, run, save

import graphcut

TEXT = 'g (float[4] x) => (float[4] y) { ["/a/n"] h = Relu(x) ["/b/n"] y = Neg(h) ["/b/<i>"] dead = Sin(x) }'
Y = {"y": -np.maximum(X["x"], 0)}


@pytest.mark.parametrize("output", [None, "first.onnx"])
def test_steps_chain_and_write_only_where_told(output, tmp_path):
    first = graphcut.prune(parse(TEXT), output, validate=False)
    parts = graphcut.split(first, tags="a,b", validate=False)
    last = graphcut.topo(parts, "last.onnx", validate=False)
    assert {path.name for path in tmp_path.iterdir()} == {output or "last.onnx", "last.onnx"}
    assert last.nodes_after == 2 and graphcut.validate(first, last).exact
    assert graphcut.inspect(first, run=False).path == (output and Path(output).absolute())
    assert_same(Y, run("last.onnx", X))


def test_a_chain_keeps_weights_in_a_data_file():
    first = graphcut.prune(
        graphcut.topo(DEMO, "a.onnx", validate=False), storage="external", validate=False
    )
    graphcut.topo(first, "b.onnx", validate=False)
    assert Path("b.onnx.data").exists()
    feeds = dict(np.load(DEMO_FEEDS))
    assert_same(run(DEMO, feeds), run("b.onnx", feeds))


def test_an_edit_in_memory_is_what_the_next_step_sees():
    first = graphcut.prune(save(TEXT), validate=False)
    first.model.graph.node[1].op_type = "Abs"
    assert graphcut.topo(first, validate=False).model.graph.node[1].op_type == "Abs"


def test_a_result_without_a_model_is_refused():
    with pytest.raises(TypeError, match="InspectResult holds no model"):
        graphcut.prune(graphcut.inspect(DEMO, run=False))


def test_a_result_is_one_line_and_a_summary_in_a_notebook():
    source = save(TEXT)
    for result, fact in (
        (graphcut.inspect(DEMO, run=False), "77 nodes"),
        (graphcut.prune(source, validate=False), "2 nodes (from 3)"),
        (graphcut.split(source, tags="a,b", validate=False), "2 parts"),
        (graphcut.validate(source, source), "identical"),
        (graphcut.bisect(source, source), "no culprit"),
    ):
        assert len(repr(result)) < 200 and fact in repr(result) and fact in result._repr_html_()
    summary = graphcut.prune(source, validate=False)._repr_html_()
    assert "/b/&lt;i&gt;" in summary and "<i>" not in summary


def test_a_single_model_runs(cli):
    np.savez("in.npz", **X)
    assert "ran on cpu" in cli("run", save(TEXT), "--feeds", "in.npz", "--provider", "cpu").out
    assert_same(Y, dict(np.load("model.out.npz")))
    with graphcut.Runner(graphcut.prune(parse(TEXT), validate=False), provider="cpu") as runner:
        assert_same(Y, runner.run(X))

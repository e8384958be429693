"""Inlining branches and functions: names, weights, attributes, edges and limits."""

import numpy as np
import pytest
from helpers import X, assert_same, parse, run

from graphcut.errors import InputError
from graphcut.ir.inline import flattened, inlined
from graphcut.ir.model import Model
from graphcut.ir.rewriter import Rewriter

OPSETS = '"" : 21, "f" : 1'


def function(name, body, opset=21, attributes=""):
    imports = f'<domain: "f", opset_import: ["" : {opset}, "f" : 1]>'
    return f"{imports} {name} {attributes} (i) => (o) {{ {body} }}"


def test_calls_get_their_own_attributes_and_names():
    scaled = function(
        "F", "t = LeakyRelu<alpha: float = @k>(i) o = Neg(t)", attributes="<k: float = 0.5>"
    )
    graph = "g (float[4] x) => (float[4] y) { [one] t = f.F<k = 0.25>(x) [two] y = f.G(t) }"
    proto = parse(f"{graph} {scaled} {function('G', 'o = f.F(i)')}", OPSETS)
    flat = flattened(Model(proto)).proto
    assert not flat.functions and [opset.domain for opset in flat.opset_import] == [""]
    assert [a.f for node in flat.graph.node for a in node.attribute] == [0.25, 0.5]
    assert [node.name.split("/")[0] for node in flat.graph.node] == ["one", "one", "two", "two"]
    assert_same(run(proto, X), run(flat, X))


@pytest.mark.parametrize("ir", [3, 10])
def test_a_branch_brings_its_weights_and_takes_over_control_edges(ir):
    text = """g (float[4] x, bool c) => (float[4] y, float[4] t) {
        [if] y = If(c) <then_branch = a () => (float[4] r) <float[1] w = {3}>
                            { [first] t = Mul(x, w) [last] r = Neg(t) },
                        else_branch = b () => (float[4] s) { s = Abs(x) }>
        [later] t = Relu(x) }"""
    edit = Rewriter(Model(parse(text, '"" : 11', ir)))
    edit.set_control_edges([("if", "later")])
    model = edit.finish()
    result = inlined(model, {(id(model.index), 0): model.index.bodies[0][0]})
    assert result.control_edges == [("last", "later")]
    assert len(result.graph.initializer) == (ir >= 4) and len(result.graph.input) == 2
    actual = run(result.proto, {**X, "c": np.array(True)})
    assert_same({"y": X["x"] * -3, "t": X["x"].clip(0)}, actual)


def test_an_op_that_means_something_else_in_the_caller_is_refused():
    graph = "g (float[4] x) => (float[4] y) { y = f.F(x) }"
    with pytest.raises(InputError, match="Softmax differs"):
        flattened(Model(parse(f"{graph} {function('F', 'o = Softmax(i)', 11)}", OPSETS)))


def test_calls_that_multiply_without_end_are_refused_at_once():
    doubling = [function(f"F{n}", f"t = f.F{n + 1}(i) o = f.F{n + 1}(t)") for n in range(30)]
    graph = "g (float[4] x) => (float[4] y) { y = f.F0(x) }"
    with pytest.raises(InputError, match="the limit is 2,000,000"):
        flattened(Model(parse(" ".join([graph, *doubling, function("F30", "o = Neg(i)")]), OPSETS)))

"""Inference against real runs, and interfaces at sizes that graphcut never saw."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from dynamic_graphs import SEEN, accepted, all_values, dynamic_model, feeds_at
from helpers import assert_same, manifest, parse, run, run_by_hand, save, session
from pairs import normal
from sizes import CUTS

import graphcut
from graphcut.analysis.infer import concrete_facts, symbolic_facts
from graphcut.storage.read import read_model


def interface(path):
    graph = onnx.load(path).graph
    return {v.name: onnx.helper.printable_type(v.type) for v in (*graph.input, *graph.output)}


def assert_holds(facts, values):
    """Check ranks and sizes, and that dimensions said to be equal are."""
    sizes = {}
    for name, value in values.items():
        if (dims := facts[name].dims) is not None:
            assert len(dims) == value.ndim, name
            for dim, size in zip(dims, value.shape, strict=True):
                assert size == (dim if isinstance(dim, int) else sizes.setdefault(dim, size)), name


@pytest.mark.parametrize("name", CUTS)
def test_parts_accept_what_the_original_accepts(name):
    cut = CUTS[name]
    source = cut.write(Path("model"))
    assert graphcut.split(source, "out", tags="a,b", feeds=cut.seen).validation.ok
    expected = run(source, cut.other)
    assert_same(expected, run_by_hand("out", cut.other))
    assert_same(expected, run("out/parent.onnx", cut.other))
    np.testing.assert_allclose(run("out/parent.onnx", cut.other, True)["y"], expected["y"], 1e-5)


#: Ops for which onnx, at opset 17, infers another length than onnxruntime gives.
DISPUTED = [
    (5, "MaxPool<kernel_shape = [2], strides = [2], pads = [1,1], ceil_mode = 1>(x)", 3),
    (5, "AveragePool<kernel_shape = [2], strides = [2], pads = [1,1], ceil_mode = 1>(x)", 3),
    (10, 'Resize(x, "", less)', 7),
    (10, 'Resize(x, "", more)', 9),
    (5, 'ConvTranspose<strides = [2], auto_pad = "SAME_UPPER", output_padding = [1]>(x, w)', 10),
    (9, 'MaxPool<kernel_shape = [3], dilations = [2], auto_pad = "SAME_UPPER">(x)', 7),
    (5, "Slice(x, last, end, last, last)", 5),
]


@pytest.mark.parametrize(("length", "op", "real"), DISPUTED)
def test_a_size_that_onnx_infers_wrongly_reaches_no_interface(length, op, real):
    text = f"""g (float[1,1,{length}] x) => (float y) <float[3] less = {{1, 1, 0.7}},
        float[3] more = {{1, 1, 0.9}}, float[1,1,3] w = {{1, 2, 3}}, int64[1] last = {{-1}},
        int64[1] end = {{{2**63 - 1}}}> {{
        ["/a/op"] t = {op} ["/a/sin"] u = Sin(t) ["/b/sum"] y = ReduceSum<keepdims = 0>(u) }}"""
    source = save(onnx.shape_inference.infer_shapes(parse(text, '"" : 17', 8)))
    feeds = {"x": normal(1, 1, length)}
    assert concrete_facts(read_model(source), feeds)["t"].shape == (1, 1, real)
    assert graphcut.split(source, "out", tags="a,b").validation.ok
    assert run("out/a.onnx", feeds)["u"].shape == (1, 1, real)
    assert_same(run(source, feeds), run_by_hand("out", feeds))


@pytest.mark.parametrize(
    ("declared", "op", "shapes"),
    [
        ("float x", "t = NonZero(x)", {"x": ()}),
        (
            "float[b,s,h] x",
            "t = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x)",
            {"x": (2, 3, 8)},
        ),
        (
            "float[b,2,s,4] x, float[b,2,7,4] past",
            "y, k, v, t = Attention(x, x, x, , past, past)",
            {"x": (1, 2, 3, 4), "past": (1, 2, 7, 4)},
        ),
    ],
)
def test_other_ops_that_onnx_infers_wrongly(declared, op, shapes):
    proto = parse(f"g ({declared}) => (t) {{ {op} }}", '"" : 23')
    values = all_values(proto)({name: np.ones(shape, np.float32) for name, shape in shapes.items()})
    facts = symbolic_facts(read_model(save(proto)))
    assert facts["t"].dims is not None
    assert_holds(facts, values)


def test_an_interface_states_what_is_proved():
    source = save("""g (float[b,s,8] x) => (float y) <int64[2] rows = {-1, 8}, int64[1] one = {1}> {
        ["/a/flat"] flat = Reshape(x, rows) ["/a/twice"] twice = Concat<axis = 1>(x, x)
        ["/a/mean"] mean = ReduceMean(x, one)
        ["/b/p"] p = ReduceSum<keepdims = 0>(flat) ["/b/q"] q = ReduceSum<keepdims = 0>(twice)
        ["/b/r"] r = ReduceSum<keepdims = 0>(mean) ["/b/y"] y = Sum(p, q, r) }""")
    graphcut.split(source, "out", tags="a,b", validate=False)
    assert interface("out/b.onnx") == {
        "flat": "FLOAT, b*sx8",
        "twice": "FLOAT, bx2*sx8",
        "mean": "FLOAT, bx1x8",
        "y": "FLOAT, scalar",
    }


def test_stale_value_info_is_not_extracted():
    cut = CUTS["stale-value-info"]
    made = graphcut.extract(cut.write(Path("model")), inputs="t", feeds=cut.seen)
    assert run(made.output, {"t": np.ones((1, 1, 6, 7), np.float32)})["y"] == 42


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_run_at_unseen_sizes(seed):
    proto = dynamic_model(seed)
    source = save(proto)
    graphcut.split(source, "out", tags=True, feeds=feeds_at(SEEN), validate=False)
    parts = [session(Path("out", part["file"])) for part in manifest("out")["parts"]]
    assert len(parts) >= 2
    parent, model = session("out/parent.onnx"), read_model(source)
    del proto.graph.value_info[:]
    original, plain = all_values(proto), read_model(save(proto, "plain.onnx"))
    result = proto.graph.output[0].name
    for feeds, expected in accepted(original, seed, 8):
        assert_holds(symbolic_facts(model), expected)
        assert_holds(concrete_facts(plain, feeds), expected)
        values = dict(feeds)
        for part in parts:
            made = part.run(None, {i.name: values[i.name] for i in part.get_inputs()})
            values |= zip((output.name for output in part.get_outputs()), made, strict=True)
        np.testing.assert_equal(values[result], expected[result])
        np.testing.assert_equal(parent.run(None, feeds)[0], expected[result])

"""`specialize`, judged by plain onnxruntime."""

import json
import random
import tracemalloc

import numpy as np
import onnx
import pytest
from cases import CASES, NONDETERMINISTIC, write_case
from dynamic_graphs import INPUTS, SEEN, accepted, all_values, dynamic_model
from helpers import DEMO, X, assert_same, names, parse, random_model, run, run_order, save
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import graphcut
from graphcut.ir import walk

LOCAL = '"" : 21, "local" : 1'


def ramp(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=np.float32) * 1.7).reshape(shape)


def ops(path):
    return [node.op_type for node in walk.all_nodes(onnx.load(path))]


def shapes(path):
    graph = onnx.load(path).graph
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info, *graph.output)
    }


def quick(source, **options):
    output = graphcut.specialize(source, "out.onnx", validate=False, **options).output
    onnx.checker.check_model(output, full_check=True)
    return output


def test_one_shape_fixes_all_that_share_its_dimensions(cli):
    ran = cli("specialize", DEMO, "--shape", "input_ids=1x5", "--json")
    report = ran.json["specialized"]
    assert ran.code == 0 and ran.json["validation"]["status"] == "match"
    assert report["inputs"]["attention_mask"] == "int64[1, 5]" and not report["dynamic_tensors"]
    output = ran.json["output"]
    declared = shapes(output)
    for node in onnx.load(output).graph.node:
        assert node.op_type == "Constant" or all(type(n) is int for n in declared[node.output[0]])
    feeds = {"input_ids": np.arange(5)[None], "attention_mask": np.ones((1, 5), np.int64)}
    assert_same(run(DEMO, feeds), run(output, feeds))


RESHAPE = """g (float[n, m] x) => (float[n, 2, k] y) <float[7, 2, 9] h, int64[1] two = {2},
                                                      int64[1] rest = {-1}> {
    n = Shape<end = 1>(x)
    target = Concat<axis = 0>(n, two, rest)
    ["/a/reshape"] h = Reshape(x, target)
    y = Neg(h)
}"""


def test_stale_value_info_is_replaced_and_other_sizes_stay_free():
    source = save(RESHAPE)
    assert shapes(quick(source, dims={"n": 3, "m": 8}))["h"] == [3, 2, 4]
    output = quick(source, shapes={"x": [3, None]})
    assert ops(output) == ["Reshape", "Neg"] and shapes(output)["h"] == [3, 2, 0]
    assert_same(run(source, {"x": ramp(3, 10)}), run(output, {"x": ramp(3, 10)}))


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (RESHAPE, "--shape x=3,5", "Reshape '/a/reshape' would have to make [3, 2, -1] of [3, 5]"),
        (
            "g (float[n] x) => (float[n] y) <float[3] w = {1, 2, 3}> { [add] y = Add(x, w) }",
            "--dim n=2",
            "Add 'add' would get float32[2] and float32[3]",
        ),
        (
            "g (float[1,1,n] x) => (float[1,1,m] y) <float[1,1,3] w = {1,2,3}> { y = Conv(x, w) }",
            "--dim n=2",
            "Conv that writes 'y' would get [1, 1, 2], which is smaller than its kernel",
        ),
        (RESHAPE, "--shape x=3", "it takes float32[n, m]"),
        (RESHAPE, "--shape x=3,4 --dim n=2", "--dim gives n=2"),
        (RESHAPE, "--shape z=3,4", "no input 'z'"),
        (RESHAPE, "--shape x=3,-4", "is not sizes"),
        (RESHAPE, "--value x=1", "fix its size too"),
        (RESHAPE, "--value x=one", "cannot read 'one'"),
        (RESHAPE, "--value x=gone.npy", "gone.npy: No such file"),
        (RESHAPE, "--slice y[:,5:] --dim n=1", "keeps nothing"),
        (RESHAPE, "--slice y[:,:,:,0]", "has 3 axes"),
        (RESHAPE, "--slice y[::-1]", "a step is 1"),
        (RESHAPE, "--slice h[0]", "no output 'h'"),
    ],
)
def test_what_cannot_be_done_is_refused(cli, text, flags, cause, tmp_path):
    ran = cli("specialize", save(text), *flags.split(), "--no-validate")
    assert ran.code == 2 and cause in ran.err
    assert len(list(tmp_path.iterdir())) == 1


def test_a_size_that_fails_only_in_a_run_is_refused_too(cli):
    opaque = """g (float[n] x) => (float[m] y) <int64[1] three = {3}> {
        places = NonZero(x)
        zeros = Sub(places, places)
        zero = ReduceSum<keepdims = 0>(zeros)
        k = Add(three, zero)
        [best] y, at = TopK(x, k)
    }"""
    ran = cli("specialize", save(opaque), "--dim", "n=2")
    assert ran.code == 2 and "cannot take" in ran.err and "'best'" in ran.err


NESTED = """g (float[4] x, float[4] cache, int64 rate, bool fast) => (float[4] y, float[4] z)
    <int64 high = {16000}> {
    is_high = Equal(rate, high)
    t = Abs(x)
    [outer] y, z = If(is_high) <
        then_branch = high () => (float[4] y, float[4] u) <float[4] w = {1, 2, 3, 4}> {
            ["/high/scale"] u = Mul(t, w)
            [inner] y = If(fast) <
                then_branch = a () => (float[4] r) { ["/high/fast/neg"] r = Neg(u) },
                else_branch = b () => (float[4] r) { ["/high/slow/sin"] r = Sin(u) }>
        },
        else_branch = low () => (float[4] r, float[4] y) { ["/low/add"] r = Add(t, cache)
                                                          y = Neg(r) }>
}"""
FEEDS = X | {"cache": ramp(4), "rate": np.array(16000), "fast": np.array(False)}


def test_branches_give_way_at_any_depth(cli):
    source = save(NESTED)
    np.save("rate.npy", np.int32(16000))
    np.savez("feeds.npz", x=X["x"], cache=ramp(4))
    flags = "--value rate=rate.npy --value fast=False --feeds feeds.npz -o out.onnx".split()
    ran = cli("specialize", source, *flags)
    assert ran.code == 0 and not ran.err and "nothing reads 1 input any more: cache" in ran.out
    assert names("out.onnx") == ["", "/high/scale", "/high/slow/sin"]
    assert list(shapes("out.onnx"))[:2] == ["x", "cache"] and "rate" not in shapes("out.onnx")
    assert_same(run(source, FEEDS), run("out.onnx", FEEDS))


@pytest.mark.parametrize(("values", "ifs"), [({"rate": 8000}, 0), ({"fast": False}, 1)])
def test_only_decided_branches_go(values, ifs):
    source, feeds = save(NESTED), FEEDS | {name: np.array(v) for name, v in values.items()}
    result = graphcut.specialize(source, values=values)
    assert ops(result.output).count("If") == result.specialized.ifs_left == ifs
    assert result.validation.ok and not result.validation.coverage.branches_not_run
    onnx.checker.check_model(result.output, full_check=True)
    assert_same(run(source, feeds), run(result.output, feeds))


def test_a_control_edge_follows_its_if_into_the_branch():
    model = parse(NESTED.replace("t = Abs(x)", "t = Abs(x)\n [side] s = Cos(x)"))
    model.metadata_props.add(key="graphcut.control_edges", value='[["side", "outer"]]')
    output = quick(save(model), values={"rate": 16000, "fast": True})
    assert json.loads(onnx.load(output).metadata_props[0].value) == [["side", "/high/scale"]]
    order = run_order(output, X | {"cache": ramp(4)})
    assert order.index("side") < order.index("/high/scale")


FUNCTIONS = """g (float[n] x, bool p, bool q) => (float[n] y) {
    ["/one/Pick"] h = local.Pick<gain = 3.0>(x, p)
    ["/two/Pick"] t = local.Pick(h, q)
    ["/out/Twice"] y = local.Twice(t)
}
<domain: "local", opset_import: ["" : 21, "local" : 1]>
Pick <gain: float = 2.0> (a, flag) => (b) {
    b = If(flag) <
        then_branch = yes () => (float[n] x) { k = Constant<value_float: float = @gain>()
                                               [scale] x = Mul(a, k) },
        else_branch = no () => (float[n] h) { [again] h = local.Twice(a) }>
}
<domain: "local", opset_import: ["" : 21]>
Twice (a) => (t) { [add] t = Add(a, a) }"""


@pytest.mark.parametrize(
    ("options", "functions", "ifs"),
    [
        ({"flatten": True}, [], 2),
        ({"values": {"p": True, "q": True}}, ["Pick", "Twice"], 0),
        ({"values": {"p": True, "q": False}}, ["Twice"], 0),
        ({"values": {"p": True}}, ["Twice"], 1),
    ],
)
def test_functions_are_inlined_on_request_or_where_their_calls_differ(options, functions, ifs):
    source = save(FUNCTIONS, opsets=LOCAL)
    output = quick(source, **options)
    assert [f.name for f in onnx.load(output).functions] == functions
    assert ops(output).count("If") == ifs
    assert "Pick" in functions or ifs == 2 or "/one/Pick/scale" in names(output)
    for q in (False, True):
        feeds = X | {
            n: np.array(v) for n, v in ({"p": True, "q": q} | options.get("values", {})).items()
        }
        assert_same(run(source, feeds), run(output, feeds))


def test_shapes_fold_inside_a_loop():
    source = save("""g (float[n] x, int64 trips) => (float[n] y) {
        y = Loop(trips, , x) <body = b (int64 i, bool go, float[n] v) => (bool on, float[n] w) {
            on = Identity(go)
            size = Size(v)
            count = Cast<to = 1>(size)
            w = Add(v, count)
        }>
    }""")
    output, feeds = quick(source, dims={"n": 4}), X | {"trips": np.array(3)}
    assert "Size" not in ops(output) and "Loop" in ops(output)
    assert_same(run(source, feeds), run(output, feeds))


def test_folding_keeps_dequantisation_random_ops_defaults_and_big_expands():
    source = save("""g (float[n, n] x, float bias) => (float[n, n] y)
        <int8[1] q = {3}, float scale = {0.5}, float bias = {1}, float zero = {0}, float one = {1}> {
        shape = Shape(x)
        w = DequantizeLinear(q, scale)
        big = Expand(one, shape)
        noise = RandomUniform<shape = [1], seed = 1.0>()
        shifted = Add(bias, one)
        size = Size(x)
        end = Cast<to = 1>(size)
        root = Sqrt(end)
        steps = Range(zero, root, one)
        wave = Sin(steps)
        y = Sum(x, w, big, noise, shifted, wave)
    }""")
    output, feeds = quick(source, dims={"n": 500}), {"x": ramp(500, 500), "bias": np.array(2, "f")}
    assert ops(output) == ["DequantizeLinear", "Expand", "RandomUniform", "Add", "Sum"]
    assert output.stat().st_size < 3000
    assert_same(run(source, feeds), run(output, feeds))


def test_a_size_may_pass_through_a_large_constant():
    source = save("""g (float[n] x) => (float[m] y) {
        shape = Shape(x)
        ones = ConstantOfShape<value = int64[1] {1}>(shape)
        places = NonZero(ones)
        flat = Squeeze(places)
        y = Gather(x, flat)
    }""")
    output = quick(source, dims={"n": 300})
    assert ops(output) == ["Gather"] and shapes(output)["y"] == [300]


def test_large_weights_stay_on_disk():
    model = parse(
        "g (float[n, 2000] x) => (float[n, 2000] y) { t = Transpose(w)\n y = MatMul(x, t) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(np.ones((2000, 2000), "f"), "w"))
    source = save(model)
    quick(save(RESHAPE, "warm.onnx"))
    tracemalloc.start()
    graphcut.specialize(source, "out.onnx", dims={"n": 1}, validate=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6 and ops("out.onnx") == ["Transpose", "MatMul"]


def test_a_wrong_fold_fails_the_check(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "graphcut.analysis.reachable.Reached.branch", lambda g, n: g.index.bodies[n][1]
    )
    with pytest.raises(graphcut.MismatchError):
        graphcut.specialize(save(NESTED), values={"rate": 16000})
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("name", CASES)
def test_every_case_with_all_its_inputs_fixed_but_one(name, tmp_path):
    (tmp_path / "in").mkdir()
    source, case = write_case(name, tmp_path / "in"), CASES[name]()
    tensors = {n: v for n, v in case.feeds.items() if isinstance(v, np.ndarray)}
    sizes = {n: v.shape for n, v in tensors.items()}
    values = dict(list(tensors.items())[1:])
    options = {"shapes": sizes, "values": values, "flatten": True, "validate": False}
    output = graphcut.specialize(source, **options).output
    onnx.checker.check_model(output)
    fed = {n: v for n, v in case.feeds.items() if n not in values}
    expected, actual = run(source, case.feeds), run(output, fed)
    for key in ["zero"] if name in NONDETERMINISTIC else expected:
        np.testing.assert_equal(actual[key], expected[key])


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.booleans())
def test_random_graphs(seed, flag):
    source = save(random_model(seed, 24))
    output, feeds = quick(source, values={"flag": flag}), X | {"flag": np.array(flag)}
    assert "If" not in ops(output)
    assert_same(run(source, feeds), run(output, feeds))


DECODER = """g (float[b, s, 4] x) => (float[b, s, 4] logits, float[b, s, 4] keys)
    <int64[4] heads = {0, 0, 2, 2}, int64[3] flat = {0, 0, 4}> {
    keys = Tanh(x)
    turned = Transpose<perm = [0, 2, 1]>(keys)
    scores = MatMul(x, turned)
    weights = Softmax(scores)
    mixed = MatMul(weights, keys)
    split = Reshape(mixed, heads)
    gated = Softmax(split)
    joined = Reshape(gated, flat)
    logits = Add(joined, x)
}"""


@pytest.mark.parametrize(
    ("subscript", "dims", "through"),
    [
        (":,-1:", {}, 7),
        (":, -1", {}, 7),
        (":,:2,...", {}, 7),
        (":,1::2", {"b": 2, "s": 5}, 7),
        ("-1,1:-1", {}, None),
        ("...,1", {}, None),
    ],
)
def test_a_slice_moves_back_and_other_outputs_stay_whole(subscript, dims, through):
    source = save(DECODER)
    result = graphcut.specialize(source, slices=f"logits[{subscript}]", dims=dims)
    assert result.validation.ok and result.specialized.sliced_nodes >= (through or 1)
    onnx.checker.check_model(result.output, full_check=True)
    for b, s in [(2, 5)] if dims else [(1, 1), (3, 2), (2, 40)]:
        feeds = {"x": ramp(b, s, 4)}
        whole, part = run(source, feeds), run(result.output, feeds, optimise=True)
        np.testing.assert_allclose(part["logits"], eval(f"whole['logits'][{subscript}]"), atol=1e-5)
        np.testing.assert_allclose(part["keys"], whole["keys"], atol=1e-6)


def test_an_output_that_is_read_again_is_sliced_only_for_the_caller():
    source, feeds = save(DECODER), {"x": ramp(2, 6, 4)}
    whole, part = run(source, feeds), run(quick(source, slices=["keys[:,0]"]), feeds)
    assert_same({"logits": whole["logits"], "keys": whole["keys"][:, 0]}, part)


LAYERS = [
    "Conv<pads = [1, 1]>(@, w)",
    "Conv<pads = [4, 0], dilations = [2]>(@, w)",
    "Conv<strides = [2], pads = [2, 1]>(@, w)",
    'Conv<strides = [2], auto_pad = "SAME_UPPER">(@, w)',
    "ConvTranspose<strides = [2], pads = [1, 0]>(@, w)",
    "MaxPool<kernel_shape = [2], pads = [0, 1]>(@)",
    'Pad<mode = "reflect">(@, pads)',
    'Resize<mode = "linear">(@, , twice)',
    "Add(@, @)",
]


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(LAYERS), min_size=1, max_size=3),
    st.sampled_from(["-1:", "-3:", ":2", "2:4", "1:5:2", "3"]),
    st.booleans(),
)
def test_a_slice_moves_through_windows(layers, cut, static):
    nodes = [f"v{n + 1} = {layer.replace('@', f'v{n}')}" for n, layer in enumerate(layers)]
    source = save(f"""g (float[1, 1, n] v0) => (float[1, 1, m] y) <float[1, 1, 3] w = {{1, -2, 3}},
        int64[6] pads = {{0, 0, 2, 0, 0, 1}}, float[3] twice = {{1, 1, 2}}> {{
        {" ".join(nodes)} y = Neg(v{len(layers)}) }}""")
    options = {"slices": f"y[:,:,{cut}]", "dims": {"n": 61} if static else {}, "validate": False}
    result = graphcut.specialize(source, "out.onnx", **options)
    assert result.specialized.sliced_nodes > static
    for length in [61] if static else [33, 40, 61] if cut == "3" else [12, 13, 61]:
        feeds = {"v0": ramp(1, 1, length)}
        whole = run(source, feeds)["y"]  # noqa: F841
        expected = eval(f"whole[:,:,{cut}]")
        np.testing.assert_allclose(run("out.onnx", feeds)["y"], expected, atol=1e-4, strict=True)


def test_an_output_that_becomes_constant_is_still_sliced():
    source = save("g (float[a, b, c] x) => (int64[3] y) { y = Shape(x) }")
    output = quick(source, shapes={"x": [2, 3, 4]}, slices="y[1:]")
    assert run(output, {"x": ramp(2, 3, 4)})["y"].tolist() == [3, 4]


def test_a_custom_op_keeps_its_declared_dimensions():
    text = "g (float[n, 4] x) => (float[n, 2] y) <float[n, 2] h> { h = my.Op(x)\n y = Neg(h) }"
    output = quick(save(text, opsets='"" : 21, "my" : 1'), dims={"n": 3})
    assert shapes(output) == {"x": [3, 4], "h": [3, 2], "y": [3, 2]}


@pytest.mark.parametrize("seed", range(6))
def test_random_dynamic_graphs_at_any_sizes_and_slices(seed):
    rng, proto = random.Random(seed), dynamic_model(seed)
    plain = onnx.load_from_string(proto.SerializeToString())
    del plain.graph.value_info[:]
    original, result = all_values(plain), proto.graph.output[0].name
    for feeds, expected in accepted(original, seed, 3):
        sizes = {
            d: n for i, dims in INPUTS.items() for d, n in zip(dims, feeds[i].shape, strict=True)
        }
        dims = {dim: sizes[dim] for dim in SEEN if rng.random() < 0.8}
        output = graphcut.specialize(proto, dims=dims, validate=False).model
        for optimise in (False, True):
            actual = run(save(output), feeds, optimise)[result]
            np.testing.assert_allclose(actual, expected[result], rtol=1e-5)
        for value in output.graph.value_info:
            stated = zip(value.type.tensor_type.shape.dim, expected[value.name].shape, strict=False)
            assert all(dim.dim_value == n for dim, n in stated if dim.HasField("dim_value"))

        made = [
            n
            for n, v in expected.items()
            if n not in feeds and v.dtype == "f" and v.ndim and v.size
        ]
        name, cut = rng.choice(made), rng.choice(["-1:", ":1", "-2:", "-1", "::2"])
        subscript = ":," * rng.randrange(expected[name].ndim) + cut
        del plain.graph.output[:]
        plain.graph.output.add(name=name).type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        options = {"dims": dims, "slices": f"{name}[{subscript}]", "validate": False}
        part = run(save(graphcut.specialize(plain, **options).model), feeds)[name]
        np.testing.assert_allclose(
            part, eval(f"expected[name][{subscript}]"), atol=1e-4, strict=True
        )


def test_a_size_that_is_too_large_to_check_is_not_called_impossible(cli):
    ran = cli("specialize", save(RESHAPE), "--shape", "x=10000000,10000000")
    assert ran.code == 3 and "cannot take" not in ran.err


@pytest.mark.parametrize("cut", ["-1:", "-2:", ":2"])
def test_a_slice_of_queries_stops_at_a_causal_attention(cut):
    text = "g (float[1,2,s,4] x) => (float[1,2,s,4] y) { y = Attention<is_causal = 1>(x, x, x) }"
    source, feeds = save(text, opsets='"" : 23', ir=11), {"x": ramp(1, 2, 5, 4)}
    whole = run(source, feeds)["y"]  # noqa: F841
    part = run(quick(source, slices=f"y[:,:,{cut}]"), feeds)["y"]
    np.testing.assert_allclose(part, eval(f"whole[:,:,{cut}]"), atol=1e-6, strict=True)


def test_a_slice_moves_through_a_reshape_from_a_dynamic_size_to_a_fixed_one():
    text = "g (float[n, 4] x) => (float[2, 2, 2] y) <int64[3] t = {2, 2, 2}> { y = Reshape(x, t) }"
    source, feeds = save(text), {"x": ramp(2, 4)}
    assert_same({"y": run(source, feeds)["y"][:1]}, run(quick(source, slices="y[:1]"), feeds))


def test_folding_tells_zeros_apart_by_their_sign():
    source = save("""g (float[2] x) => (float[2] y) <float[1] p = {0.0}, float[1] n = {-0.0}> {
        a = Reciprocal(p)  b = Reciprocal(n)  c = Concat<axis = 0>(a, b)  y = Add(x, c) }""")
    result = graphcut.specialize(source, validate=False)
    assert result.nodes_after == 1
    assert run(result.output, {"x": np.ones(2, np.float32)})["y"].tolist() == [np.inf, -np.inf]


def test_the_fold_limit_lets_a_larger_table_be_stored():
    source = save("""g (float[40000] x) => (float[40000] y) <float a = {0}, float b = {40000}, float c = {1}> {
        r = Range(a, b, c) s = Sin(r) y = Add(x, s) }""")
    for limit, ops in ((None, ["Range", "Sin", "Add"]), ("200KB", ["Add"])):
        result = graphcut.specialize(source, fold_limit=limit)
        assert [node.op_type for node in result.model.graph.node] == ops and result.validation.exact


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_a_pool_whose_last_window_is_dropped_on_one_axis(op):
    text = f"""g (float[1,1,h,w] x) => (float[1,1,?,?] y) {{
        p = {op}<kernel_shape = [1,2], strides = [2,2], ceil_mode = 1>(x) y = Neg(p) }}"""
    source, feeds = save(text), {"x": np.arange(42, dtype=np.float32).reshape(1, 1, 6, 7)}
    output = graphcut.specialize(source, dims={"h": 6, "w": 7}).output
    assert shapes(output)["y"] == [1, 1, 3, 4]
    np.testing.assert_equal(run(output, feeds, optimise=True), run(source, feeds))

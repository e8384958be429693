import numpy as np
import onnx
import pytest
from cases import write_case
from helpers import DEMO, X, assert_same, names, parse, run, save

import graphcut

CHAIN = """g (float[4] x, float[4] m) => (float[4] y, float[4] z) <float[4] w = {1, 2, 3, 4}> {
    ["h"] h = Relu(x)  ["n"] n = Neg(m)  ["k"] k = Mul(h, w)  ["y"] y = Add(k, n)  ["z"] z = Exp(h) }"""


def test_prune_reaches_into_bodies_and_functions(cli):
    source = save(
        """g (float[4] x, bool flag, float[4] idle) => (float[4] y)
        <float[4] w = {1, 2, 3, 4}, float[4] only> {
            ["only"] only = Mul(x, w)
            ["if"] r = If(flag) <
                then_branch = a () => (float[4] t) { ["inner"] u = local.Gone(only)  t = Exp(x) },
                else_branch = b () => (float[4] e) { e = Abs(x) }>
            ["y"] y = local.Kept(r) }
        <domain: "local", opset_import: ["" : 21]> Gone (u) => (v) { v = Neg(u) }
        <domain: "local", opset_import: ["" : 21]> Kept (u) => (v) { v = Neg(u) ["spare"] s = Exp(u) }""",
        opsets='"" : 21, "local" : 1',
    )
    ran = cli("prune", source, "--json")
    assert ran.json["pruned"] == {
        "nodes": ["spare", "inner", "only"],
        "weights": ["w"],
        "weight_bytes": 16,
        "functions": ["local.Gone"],
        "value_info": ["only"],
        "outputs": [],
    }
    model = onnx.load("model.pruned.onnx")
    assert [value.name for value in model.graph.input] == ["x", "flag", "idle"]
    assert [(f.name, len(f.node)) for f in model.functions] == [("Kept", 1)]


def test_prune_keeps_what_only_an_annotation_names(tmp_path):
    source = write_case("quantization-annotation", tmp_path)
    assert onnx.load(graphcut.prune(source, validate=False).output) == onnx.load(source)


def test_prune_to_some_outputs(cli):
    ran = cli("prune", save(CHAIN), "--outputs", "z,k", "-o", "out.onnx")
    assert ran.code == 0 and "removed 2 dead nodes: n, y" in ran.out
    assert names("out.onnx") == ["h", "k", "z"]
    assert list(run("out.onnx", X | {"m": X["x"]})) == ["z", "k"]


def test_topo_is_stable_and_sorts_bodies():
    source = save("""g (float[4] x, bool flag) => (float[4] y) {
        ["y"] y = If(flag) <then_branch = a () => (float[4] t) { t = Exp(u)  u = Neg(h) },
                            else_branch = b () => (float[4] e) { e = Abs(x) }>
        ["d1"] d1 = Neg(x)  ["h"] h = Relu(x)  ["d2"] d2 = Exp(x) }""")
    with pytest.raises(graphcut.CheckError, match="the reference does not run") as unchecked:
        graphcut.topo(source)  # onnxruntime does not load an unsorted body
    output = unchecked.value.result.output
    assert names(output) == ["d1", "h", "y", "d2"]
    onnx.checker.check_model(output)


def test_unknown_fields_survive_every_pass():
    model = parse(
        'g (float[4] x) => (float[4] y) { ["/b/y"] y = Exp(h) ["/a/h"] h = Relu(x) d = Neg(x) }'
    )
    for number, message in enumerate(
        [model, model.graph, model.graph.node[0], model.graph.input[0]]
    ):
        message.MergeFromString(b"\xfa\x3e\x06extra" + str(number).encode())
    graphcut.topo(save(model), "out.onnx", prune=True, validate=False)
    graphcut.split("out.onnx", "out", validate=False)
    for path in ("out.onnx", "out/parent.onnx"):
        data = onnx.load(path).SerializeToString()
        assert all(f"extra{number}".encode() in data for number in range(4))


def test_extract():
    result = graphcut.extract(save(CHAIN), inputs="h,n", outputs="y")
    assert result.validation.exact and names(result.output) == ["k", "y"]
    assert_same(
        {"y": X["x"] * np.float32([1, 2, 3, 4]) + X["x"]},
        run(result.output, {"h": X["x"], "n": X["x"]}),
    )


def test_extract_names_a_missing_input(cli):
    ran = cli("extract", save(CHAIN), "--inputs", "h", "--outputs", "y")
    assert ran.code == 2 and "depend on 'm'" in ran.err and "reads of it: n" in ran.err


def test_extract_suggests_a_misspelt_tensor(cli):
    ran = cli("extract", DEMO, "--outputs", "logit")
    assert ran.code == 2 and "nearest: logits" in ran.err


def test_extract_from_one_output_of_a_node_that_is_needed_for_another():
    source = save(
        "g (float[4] x) => (float[2] y) { p, q = Split <num_outputs = 2> (x)  y = Sub(p, q) }"
    )
    result = graphcut.extract(source, inputs=["x", "p"], outputs=["y"])
    assert result.validation.exact
    assert run(result.output, X | {"p": X["x"][2:]})["y"].tolist() == [0, 0]


def test_extract_takes_captured_values_and_weights_as_inputs(tmp_path):
    source = write_case("loop-captures-outer-initializer", tmp_path)
    result = graphcut.extract(source, inputs="h,n,go,w", outputs="y")
    assert result.validation.exact and result.inputs == ["h", "n", "go", "w"]


def test_a_pruned_sparse_weight_counts_with_its_indices():
    model = parse("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    values = onnx.numpy_helper.from_array(np.float32([5, 7]), "w")
    indices = onnx.numpy_helper.from_array(np.int64([1, 3]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [4]))
    assert graphcut.prune(model, validate=False).pruned.weight_bytes == 2 * 4 + 2 * 8

import base64
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import CASES, write_case
from helpers import (
    DEMO,
    DEMO_FEEDS,
    X,
    assert_same,
    manifest,
    parse,
    parts_of,
    random_model,
    run,
    run_by_hand,
    save,
    snapshot,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import graphcut

CYCLE = """g (float[4] x) => (float[4] y) {
    ["/a/h"] h = Relu(x)  ["/b/k"] k = Exp(h)  ["/a/m"] m = Add(h, k)  ["/c/y"] y = Neg(m) }"""


def signature(path):
    graph = onnx.load(path).graph
    return [
        [onnx.helper.printable_value_info(v) for v in side] for side in (graph.input, graph.output)
    ]


@settings(max_examples=120)
@given(st.integers(0, 10**6), st.sampled_from(["runs", "absorb"]), st.booleans())
def test_parts_and_parent_equal_the_original(seed, on_cycle, prune):
    model = random_model(seed)
    source = save(model)
    scopes = sorted({node.name.split("/")[1] for node in model.graph.node} & set("abc"))
    graphcut.split(source, "out", tags=scopes, on_cycle=on_cycle, prune=prune, validate=False)
    for flag in (True, False):
        feeds = X | {"flag": np.array(flag)}
        expected = run(source, feeds)
        assert_same(expected, run_by_hand("out", feeds))
        assert_same(expected, run("out/parent.onnx", feeds))
    for file in Path("out").glob("*.onnx"):
        onnx.checker.check_model(file, full_check=True)
    if not prune:
        kept = {name for nodes in parts_of("out").values() for name in nodes}
        assert kept == {node.name for node in model.graph.node}


def test_a_value_read_inside_and_outside_keeps_its_inner_readers():
    source = save("""g (float[4] x) => (float[4] y) {
        ["/a/h"] h = Relu(x)  ["/a/k"] k = Exp(h)  ["/b/y"] y = Sub(k, h) }""")
    graphcut.split(source, "out")
    a, b = manifest("out")["parts"]
    assert a["outputs"] == b["inputs"] == ["k", "h"]
    assert [list(node.input) for node in onnx.load("out/a.onnx").graph.node] == [["x"], ["h"]]
    assert [node.name for node in onnx.load("out/parent.onnx").graph.node] == ["a", "b"]


def test_manifest_is_as_documented():
    source = save('g (float[4] x) => (float[4] y) { ["/a/h"] h = Relu(x)  ["/b/y"] y = Exp(h) }')
    graphcut.split(source, "out", validate=False)
    listed = manifest("out")
    assert len(listed.pop("parent_crc32")) == 8
    original = onnx.load_from_string(base64.b64decode(listed.pop("signature")))
    assert original.graph.input == onnx.load(source).graph.input and not original.graph.node
    for part in listed["parts"]:
        assert int(part.pop("crc32"), 16) == zlib.crc32(Path("out", part["file"]).read_bytes())
    assert listed == {
        "format": 1,
        "inputs": ["x"],
        "outputs": ["y"],
        "parent": "parent.onnx",
        "parts": [
            {"name": "a", "file": "a.onnx", "inputs": ["x"], "outputs": ["h"], "after": []},
            {"name": "b", "file": "b.onnx", "inputs": ["h"], "outputs": ["y"], "after": []},
        ],
        "files": ["a.onnx", "b.onnx", "parent.onnx"],
    }


def test_parent_keeps_unused_inputs_and_dotted_weight_names():
    source = save("""g (float[4] x, float[2] idle) => (float[4] y, float[4] x)
        <float[4] "layers.0.weight" = {1, 2, 3, 4}> {
        ["/a/h"] h = Mul(x, "layers.0.weight")  ["/b/y"] y = Add(h, "layers.0.weight") }""")
    assert graphcut.split(source, "out").validation.exact
    assert signature("out/parent.onnx") == signature(source)
    for part in "ab":
        assert [t.name for t in onnx.load(f"out/{part}.onnx").graph.initializer] == [
            "layers.0.weight"
        ]


def test_a_call_inherits_only_the_metadata_that_its_nodes_agree_on():
    model = parse(CYCLE.replace('"/a/m"', '"/b/m"'))
    for node in model.graph.node:
        onnx.helper.set_metadata_props(node, {"device": "npu", "own": node.name})
    graphcut.split(save(model), "out", validate=False)
    call = onnx.load("out/parent.onnx").graph.node[1]
    assert {entry.key: entry.value for entry in call.metadata_props} == {"device": "npu"}


def test_tags_in_a_cycle_become_runs(cli):
    ran = cli("split", save(CYCLE), "--tags", "-o", "out")
    assert ran.code == 0 and "a -> b -> a (/a/m waits for /b/k)" in ran.err
    assert list(parts_of("out")) == ["a.0", "b", "a.1", "c"]


def test_absorb_takes_the_nodes_in_between():
    graphcut.split(save(CYCLE), "out", on_cycle="absorb")
    assert parts_of("out") == {"a": ["/a/h", "/b/k", "/a/m"], "c": ["/c/y"]}


def test_a_cycle_can_be_an_error(cli):
    ran = cli("split", save(CYCLE), "--tags", "--on-cycle", "error", "-o", "out")
    assert ran.code == 2 and "a -> b -> a" in ran.err and not Path("out").exists()


@pytest.mark.parametrize("on_cycle", ["runs", "absorb"])
def test_convex_tags_can_still_form_a_cycle(on_cycle):
    source = save("""g (float[4] x) => (float[4] y, float[4] z) {
        ["/a/p"] p = Relu(x)  ["/b/q"] q = Neg(x)  ["/a/y"] y = Exp(q)  ["/b/z"] z = Exp(p) }""")
    result = graphcut.split(source, "out", on_cycle=on_cycle)
    assert result.validation.exact and "depend on each other" in result.warnings[0]


def test_untagged_nodes_go_where_the_fewest_bytes_cross():
    source = save("""g (float[4] x) => (float[64, 4] y) <int64[2] big = {64, 4}> {
        ["/a/h"] h = Expand(x, big)  ["shrink"] s = ReduceMax(h)
        ["grow"] w = Expand(s, big)  ["/b/y"] y = Neg(w) }""")
    result = graphcut.split(source, "out")
    assert parts_of("out") == {"a": ["/a/h", "shrink"], "b": ["grow", "/b/y"]}
    assert [(part.bytes_in, part.bytes_out) for part in result.parts] == [(0, 4), (4, 0)]


@pytest.mark.parametrize("names", [("q", "dq"), ("/b/h_QuantizeLinear", "/a/h_DequantizeLinear")])
def test_quantise_and_dequantise_stay_with_their_ops(names):
    source = save(f"""g (float[4] x) => (float[4] y, float[4] z) <float s = {{0.1}}, uint8 zero = {{9}}> {{
        ["/a/h"] h = Tanh(x)  ["{names[0]}"] q = QuantizeLinear(h, s, zero)
        ["{names[1]}"] d = DequantizeLinear(q, s, zero)
        ["/b/y"] y = Exp(d)  ["/b/z"] z = Neg(h) }}""")
    graphcut.split(source, "out")
    assert parts_of("out") == {"a": ["/a/h", names[0]], "b": [names[1], "/b/y", "/b/z"]}


def test_a_part_that_nobody_reads_returns_its_results():
    source = save('g (float[4] x) => (float[4] y) { ["/a/y"] y = Relu(x)  ["/b/d"] d = Exp(y) }')
    assert graphcut.split(source, "out").parts[1].outputs == ["d"]


def test_a_tag_of_dead_nodes_is_no_mistake_when_pruning():
    source = save('g (float[4] x) => (float[4] y) { ["/a/y"] y = Relu(x)  ["/b/d"] d = Exp(y) }')
    result = graphcut.split(source, "out", tags="a,b", prune=True)
    assert list(parts_of("out")) == ["a"] and "were dead" in result.warnings[0]


def test_cut_values_have_the_models_own_dimension_names():
    graphcut.split(DEMO, "out", tags="embed,layer.0,layer.1,head", validate=False)
    inputs = signature("out/layer.1.onnx")[0]
    assert sorted(text.partition("[")[2] for text in inputs) == [
        "FLOAT, batchx1xsequence]",
        "FLOAT, batchxsequencex16]",
    ]


def test_dimensions_are_followed_through_shape_arithmetic():
    source = save(
        """g (float[B, S, 8] x) => (float[B, S, 2, 4] y)
        <int64 zero = {0}, int64 one = {1}, int64[2] tail = {2, -1}> {
        ["/a/s"] s = Shape(x)  ["/a/b"] b = Gather(s, zero)  ["/a/n"] n = Gather(s, one)
        ["/a/b1"] b1 = Unsqueeze <axes = [0]> (b)  ["/a/n1"] n1 = Unsqueeze <axes = [0]> (n)
        ["/a/t"] t = Concat <axis = 0> (b1, n1, tail)  ["/a/h"] h = Reshape(x, t)
        ["/b/y"] y = Neg(h) }""",
        opsets='"" : 11',
        ir=6,
    )
    graphcut.split(source, "out", validate=False)
    assert signature("out/b.onnx")[0] == ["%h[FLOAT, BxSx2x4]"]


def test_a_run_never_fixes_a_dimension_and_a_stale_value_info_is_overruled():
    source = save("""g (float[N] x) => (int64[1, K] y, float[N] z) <float[1] h> {
        ["/a/h"] h = Exp(x)  ["/a/k"] k = NonZero(h)  ["/b/y"] y = Neg(k)  ["/b/z"] z = Neg(h) }""")
    graphcut.split(source, "out", feeds=X)
    assert signature("out/b.onnx")[0] == ["%k[INT64, 1xk_dim1]", "%h[FLOAT, N]"]


def test_types_after_a_contrib_op():
    source = save(
        """g (float[N, 4] x) => (float[N, 4] y) {
        ["/a/g"] k = com.microsoft.Gelu(x)  ["/a/h"] h = Neg(k)  ["/b/y"] y = Exp(h) }""",
        opsets='"" : 21, "com.microsoft" : 1',
    )
    graphcut.split(source, "out", validate=False)
    assert signature("out/b.onnx")[0] == ["%h[FLOAT, Nx4]"]


def test_a_rank_that_can_vary_stays_open(tmp_path):
    source = write_case("unknown-rank-at-cut", tmp_path)
    graphcut.split(source, "out", feeds=CASES["unknown-rank-at-cut"]().feeds)
    assert not onnx.load("out/b.onnx").graph.input[0].type.tensor_type.HasField("shape")
    feeds = {"x": np.arange(6, dtype=np.float32), "dims": np.array([1, 2, 3])}
    assert run_by_hand("out", feeds)["y"] == 15


def test_a_value_of_unknown_type_stops_the_split_by_name(cli):
    text = 'g (float[4] x) => (float[4] y) { ["/a/h"] h = my.Op(x)  ["/b/y"] y = Exp(h) }'
    ran = cli("split", save(text, opsets='"" : 21, "my" : 1'), "--tags")
    assert ran.code == 2 and "the type of 'h'" in ran.err


@pytest.mark.parametrize(
    ("make", "back"),
    [
        ("h = Optional(x)", "y = OptionalGetElement(h)"),
        ("h = Cast <to = 10> (x)", "y = Cast <to = 1> (h)"),
        ("h = Cast <to = 17> (x)", "y = Cast <to = 1> (h)"),
        ("h = Cast <to = 19> (x)", "y = Cast <to = 1> (h)"),
        ("h = Cast <to = 22> (x)", "y = Cast <to = 1> (h)"),
        ("h = Cast <to = 8> (x)", "y = Cast <to = 1> (h)"),
        ("h = SplitToSequence(x)", "y = ConcatFromSequence <axis = 0> (h)"),
    ],
)
def test_any_type_crosses_a_cut(make, back):
    source = save(f'g (float[4] x) => (float[4] y) {{ ["/a/h"] {make}  ["/b/y"] {back} }}')
    assert graphcut.split(source, "out").validation.exact


def test_a_float16_model_splits():
    source = save("""g (float16[64] x) => (float16[64] y) {
        ["/a/h"] h = Sin(x)  ["/a/k"] k = Mul(h, x)  ["/b/m"] m = Add(k, x)  ["/b/y"] y = Cos(m) }""")
    assert graphcut.split(source, "out").validation.ok


def test_overloads_work_in_parts_and_parent():
    model = parse(
        """g (float[4] x) => (float[4] y) {
            ["/a/h"] h = local.F:neg(x)  ["/b/y"] y = local.F:exp(h) }
        <domain: "local", overload: "neg", opset_import: ["" : 21]> F (u) => (v) { v = Neg(u) }
        <domain: "local", overload: "exp", opset_import: ["" : 21]> F (u) => (v) { v = Exp(u) }""",
        '"" : 21, "local" : 1',
    )
    assert graphcut.split(save(model), "out").validation.exact
    assert list(onnx.load("out/b.onnx").functions) == [model.functions[1]]


def test_a_body_may_use_a_name_that_the_graph_defines_later():
    source = save("""g (float[4] x, bool flag) => (float[4] y) {
        ["/b/if"] r = If(flag) <then_branch = a () => (float[4] t) { t = Exp(x) },
                                else_branch = b () => (float[4] t) { t = Abs(x) }>
        ["/a/t"] t = Neg(x)  ["/b/y"] y = Add(r, t) }""")
    assert graphcut.split(source, "out").validation.exact
    for file in Path("out").glob("*.onnx"):
        onnx.checker.check_model(file)


def test_a_random_op_inside_a_function_is_never_copied():
    source = save(
        """g (float[4] x) => (float[4] y) {
            ["/a/n"] n = local.Noise()  ["/a/h"] h = Add(x, n)  ["/b/y"] y = Sub(h, n) }
        <domain: "local", opset_import: ["" : 21]>
        Noise () => (v) { v = RandomUniform <shape = [4]> () }""",
        opsets='"" : 21, "local" : 1',
    )
    assert graphcut.split(source, "out").validation.exact
    assert parts_of("out")["b"] == ["/b/y"]


def test_a_parent_can_be_split_again():
    graphcut.split(DEMO, "out", validate=False)
    tags = {"embed": "re:^embed", "rest": "re:^(encoder|head)"}
    assert graphcut.split("out/parent.onnx", "again", tags=tags).validation.exact


def test_dry_run_prints_the_table_and_writes_nothing(cli):
    ran = cli("split", "--tags", DEMO, "--dry-run", "--dump-dir", "dump")
    assert ran.code == 0 and not list(Path().iterdir())
    assert ran.out.splitlines()[1].split() == ["embed", "2", "6.31", "KiB", "0", "B", "8.00", "KiB"]


def test_the_whole_pipeline_dumps_after_each_pass(cli):
    ran = cli(
        "split",
        DEMO,
        "--tags",
        "--prune",
        "--mem-efficient",
        "--dump-dir",
        "dump",
        "--no-parent",
        "--json",
    )
    assert ran.code == 0 and ran.json["pruned"]["nodes"] == [
        "/head/debug/MatMul",
        "/head/debug/Relu",
    ]
    encoder = ran.json["parts"][1]["memory"]
    assert encoder["measured_after"] * 2 < encoder["measured_before"]
    assert manifest("demo_split")["parent"] is None
    for stem in ("01-prune", "03-cut-head", "04-reorder-encoder"):
        onnx.checker.check_model(f"dump/{stem}.onnx")
        assert Path(f"dump/{stem}.dot").read_text().startswith("digraph")


def test_bytes_do_not_depend_on_the_hash_seed(tmp_path):
    sources = [DEMO, write_case("many-values-at-cut", tmp_path)]
    script = (
        "import graphcut, sys\n"
        "for n, source in enumerate(sys.argv[2:]):\n"
        "    graphcut.split(source, f'{sys.argv[1]}/{n}', prune=True, mem_efficient=True, validate=False)"
    )
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", script, seed, *sources], env=environment, check=True)
    assert snapshot("1") == snapshot("2") != {}


def test_a_published_model():
    from huggingface_hub import hf_hub_download

    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    tags = {"embed": "embeddings", "low": "encoder.layer.{0..2}", "high": ["encoder.layer.{3..5}"]}
    result = graphcut.split(source, "out", tags=tags)
    assert [part.name for part in result.parts] == list(tags) and result.validation.exact
    feeds = dict(np.load(DEMO_FEEDS))
    feeds["token_type_ids"] = feeds["input_ids"] % 2
    assert_same(run(source, feeds), run_by_hand("out", feeds))
    for name in tags:
        onnx.checker.check_model(f"out/{name}.onnx", full_check=True)
    assert signature("out/high.onnx")[0][0].endswith("[FLOAT, batch_sizexsequence_lengthx384]")

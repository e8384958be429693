"""The jobs of fixtures/jobs.py, and others of their kinds."""

from pathlib import Path

import jobs
import numpy as np
import onnx
import pytest
from helpers import assert_same, manifest, names, run, run_by_hand, save, snapshot
from pairs import normal

import graphcut

ROWS = normal(5, 8)
CACHE = """g (float[n,4] x) => (float[n,4] logits, float[n,4] "present.0", float[n,4] "present.1") {
    "present.raw" = Sin(x) "present.0" = Cos("present.raw") "present.1" = Neg(x)
    "a,b" = Abs(x) a = Relu("a,b") b = Tanh(a) "b*" = Exp(b) "b[0]" = Neg("b*") logits = Neg("b[0]") }"""


def job(name):
    return jobs.write(name, Path())


def types(values):
    return {value.name: onnx.helper.printable_type(value.type) for value in values}


def test_a_repeated_flag_keeps_odd_names(cli):
    source = job("odd-names")
    ran = cli("extract", source, "--outputs", "pool (2, 2):0", "--outputs", "act:0", "-o", "o.onnx")
    assert ran.code == 0
    made = run("o.onnx", {"in:0": ROWS})
    assert list(made) == ["pool (2, 2):0", "act:0"]
    np.testing.assert_allclose(made["pool (2, 2):0"], np.tanh(made["act:0"]), atol=1e-6)


@pytest.mark.parametrize("command", ["extract", "prune"])
@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (["present.*"], ["present.0", "present.1"]),
        (["present.r?w"], ["present.raw"]),
        (["a,b"], ["a,b"]),
        (["b, a"], ["b", "a"]),
        (["logits,a,b", "b"], ["logits", "a,b", "b"]),
        (["b*"], ["b*"]),
        (["b[*]"], ["b[0]"]),
    ],
)
def test_exact_names_come_before_commas_and_patterns(cli, command, listed, expected):
    flags = [word for item in listed for word in ("--outputs", item)]
    ran = cli(command, save(CACHE), *flags, "--no-validate", "-o", "o.onnx")
    assert ran.code == 0 and list(run("o.onnx", {"x": normal(3, 4)})) == expected


def test_a_pattern_that_matches_nothing_is_an_error(cli):
    ran = cli("extract", save(CACHE), "--outputs", "past.*")
    assert ran.code == 2 and "no tensor matches 'past.*'" in ran.err


def test_lists_of_ops_and_tags_repeat(cli):
    source = save("""g (float[4] x) => (float[4] y) {
        ["/a/n"] p = Sin(x) ["/b/n"] q = ReduceL1<keepdims = 1>(p) ["/c/n"] r = Mul(q, x) ["/c/m"] y = Erf(r) }""")
    ops = cli(
        "split", source, "--unsupported", "Reduce*", "--unsupported", "Erf", "--dry-run", "--json"
    )
    assert [part["device"] for part in ops.json["parts"]] == ["accelerator", "host"] * 2
    tags = cli("split", source, "--tags", "a", "--tags", "b,c", "--dry-run", "--json")
    assert [part["name"] for part in tags.json["parts"]] == ["a", "b", "c"]


def test_what_comes_before_a_plugin_is_checked(cli):
    ran = cli("extract", job("plugin-at-the-end"), "--outputs", "boxes,scores", "--json")
    assert ran.code == 0 and ran.json["validation"]["elements"] > 0
    assert run(ran.json["output"], {"x": normal(3, 16, 8)})["boxes"].shape == (3, 16, 4)


def test_a_stated_type_allows_a_cut_after_a_plugin(cli):
    source = job("plugin-in-the-middle")
    refused = cli("split", source, "--unsupported", "Deform")
    assert refused.code == 2 and "--type 'p=" in refused.err
    ran = cli("split", source, "--unsupported", "Deform", "--type", "p=float32[n,8]", "-o", "out")
    assert ran.code == 3 and len(manifest("out")["parts"]) == 3
    last = Path("out", manifest("out")["parts"][-1]["file"])
    assert types(onnx.load(last).graph.input) == {"p": "FLOAT, nx8"}
    assert run(last, {"p": ROWS})["y"].shape == (5, 8)


def test_what_follows_a_stated_type_is_inferred():
    source = job("plugin-in-the-middle")
    made = graphcut.extract(source, inputs="r", types={"p": "fp32[n, 8]"}, validate=False)
    assert types(onnx.load(made.output).graph.input) == {"r": "FLOAT, nx8"}


@pytest.mark.parametrize(
    ("stated", "complaint"),
    [
        ("p", "is not TENSOR=TYPE"),
        ("q=float32[n,8]", "'q'"),
        ("p=flaot32[n,8]", "float32"),
        ("p=float32[n,8", "cannot read the type"),
        ("p=float32[n,-2]", "a size, a name or ?"),
        ("h=int64[n,8]", "but it is float32[n, 8]"),
        ("h=float32[n,9]", "but it is float32[n, 8]"),
        ("x=float32[1,8]", "cannot change 'x'"),
    ],
)
def test_a_bad_type_is_refused(cli, stated, complaint):
    ran = cli("split", job("plugin-in-the-middle"), "--unsupported", "Deform", "--type", stated)
    assert ran.code == 2 and complaint in ran.err


def test_duplicate_node_names_are_made_unique(cli):
    ran = cli("split", job("duplicate-node-names"), "--tags", "-o", "out")
    assert ran.code == 0 and "renamed 2 nodes" in ran.err
    assert names("out/a.onnx") == ["/a/Linear", "/a/Linear_2"]
    assert_same(run("out/parent.onnx", {"x": ROWS}), run_by_hand("out", {"x": ROWS}))


def test_constants_may_share_a_name(cli):
    source = save("""g (float[4] x) => (float[4] y) { ["n"] a = Constant<value_float = 1.0>()
        ["n"] b = Constant<value_float = 2.0>() ["n"] y = Clip(x, a, b) }""")
    ran = cli("topo", source, "-o", "o.onnx")
    assert (ran.code, ran.err, names("o.onnx")) == (0, "", ["n"] * 3)


def test_an_overflow_at_the_cut_is_named(cli):
    ran = cli("split", job("float16-overflow"), "--unsupported", "ReduceMean", "-o", "out")
    assert ran.code == 1 and "'square' overflows float16 at the cut" in ran.err
    assert not Path("out/manifest.json").exists()


def test_a_model_with_a_cache_is_planned_at_sizes_that_run(cli):
    ran = cli("split", job("grouped-query-attention"), "--parts", "2", "--json")
    assert (ran.code, ran.json["warnings"], ran.json["dims"]["batch_size"]) == (0, [], 1)


def test_a_compiled_graph_is_copied_beside_the_part_that_names_it(cli):
    assert cli("split", job("compiled-context"), "--unsupported", "Erf", "-o", "out").code == 3
    assert Path("out/context.bin").read_bytes() == Path("context.bin").read_bytes()


def test_another_file_of_that_name_is_not_overwritten(cli):
    Path("out").mkdir()
    Path("out/context.bin").write_bytes(b"another graph")
    ran = cli("topo", job("compiled-context"), "-o", "out/model.onnx")
    assert ran.code == 2 and snapshot("out") == {"context.bin": b"another graph"}

"""Commands on a model whose work is inside an If or a function."""

import shlex

import numpy as np
import onnx
import pytest
from helpers import assert_same, parse, run, save

import graphcut
from graphcut.ir import walk


def branch(op):
    """Six large tensors that onnxruntime's own order keeps alive together."""
    chain = " ".join(f'["/layers.{n}/step"] h{n + 1} = {op}(h{n}, one)' for n in range(6))
    peeks = " ".join(f'["/layers.{n}/peek"] m{n} = ReduceMax(h{n + 1})' for n in range(6))
    peeks += " ".join(f'["/layers.{n}/low"] l{n} = ReduceMin(h{n + 1})' for n in range(6))
    highs, lows = (", ".join(f"{kind}{n}" for n in range(6)) for kind in "ml")
    return f"""{op} () => (float[n, 1] r) {{
        ["/embed/wide"] h0 = Expand(t, wide) {chain} {peeks}
        ["/head/max"] last = ReduceMax(h6, columns)
        ["/head/sum"] top = Sum({highs}) bottom = Sum({lows}) r = Sum(top, bottom, last)
    }}"""


def text(condition="Equal(rate, high)"):
    return f"""g (float[n, 1] x, int64 rate) => (float[n, 1] y)
        <int64 high = {{16000}}, float one = {{1.5}}, int64[2] wide = {{1, 4096}},
         int64[1] columns = {{1}}> {{
        t = Abs(x)
        rows = Size(x)
        is_high = {condition}
        [pick] y = If(is_high) <then_branch = {branch("Add")}, else_branch = {branch("Mul")}>
    }}"""


def feeds(rate, rows=64):
    return {"x": np.linspace(-1, 1, rows, dtype=np.float32)[:, None], "rate": np.array(rate)}


def commands(message):
    lines = (line.partition("graphcut ")[2] for line in message.splitlines())
    return [shlex.split(line, comments=True) for line in lines if line.startswith("specialize")]


def test_inspect_shows_the_branch_that_runs(cli):
    np.savez("feeds.npz", **feeds(8000))
    found = graphcut.inspect(save(text()), feeds="feeds.npz")
    assert (found.nodes, found.nested_nodes) == (4, 46)
    assert [(b.node, b.branch, b.nodes) for b in found.branches] == [("pick", "else", 23)]
    assert "layers.5" in [module.scope for module in found.modules]
    assert found.alive_at_peak[0].bytes == 64 * 4096 * 4 and len(found.timeline) > 15
    assert ["specialize", "model.onnx", "--value", "rate=8000"] in commands(
        "\n".join(found.suggestions)
    )
    assert "else branch of pick" in cli("inspect", "model.onnx", "--feeds", "feeds.npz").out


def test_inspect_suggests_a_shape_that_decides_a_branch():
    found = graphcut.inspect(save(text("Less(rows, high)")), feeds=feeds(0), run=False)
    assert ["specialize", "model.onnx", "--shape", "x=64,1"] in commands(
        "\n".join(found.suggestions)
    )


def test_inspect_suggests_a_slice(cli):
    save("""g (float[b, s, 1] x) => (float[b, s, 9999] logits) <int64[1] wide = {9999}> {
        h = Neg(x)
        logits = Expand(h, wide)
    }""")
    (command,) = commands(cli("inspect", "model.onnx", "--no-run").out)
    assert command[2:] == ["--slice", "logits[:,-1:]"]


@pytest.mark.parametrize(
    "arguments",
    [["split", "--tag", "low=layers.{0..1}"], ["split", "--tags"], ["extract", "--outputs", "h3"]],
)
def test_the_command_that_an_error_gives_leads_on(cli, arguments):
    ran = cli(arguments[0], save(text()), *arguments[1:])
    assert ran.code == 2 and "inside the If 'pick'" in ran.err
    kinds = []
    for command in commands(ran.err):
        assert cli(*command, "-o", "one.onnx", "--no-validate").code == 0
        assert cli(arguments[0], "one.onnx", *arguments[1:], "--no-validate").code == 0
        kinds += {"Add", "Mul"} & {node.op_type for node in onnx.load("one.onnx").graph.node}
    assert kinds == ["Mul", "Add"]


def test_a_match_in_a_function_or_a_loop(cli):
    function = '<domain: "local", opset_import: ["" : 21]>\nF (a) => (b) { h = Neg(a) b = Abs(h) }'
    save(
        f"g (float x) => (float y) {{ y = local.F(x) }}\n{function}", opsets='"" : 21, "local" : 1'
    )
    assert commands(cli("extract", "model.onnx", "--outputs", "h").err)[0][2:] == ["--flatten"]
    save("""g (float x, int64 n) => (float y) { [again] y = Loop(n, , x) <body = b
        (int64 i, bool go, float v) => (bool on, float h) { on = Identity(go) h = Neg(v) }> }""")
    assert "inside the Loop 'again'" in cli("extract", "model.onnx", "--outputs", "h").err


def test_a_split_that_leaves_the_if_whole_warns():
    result = graphcut.split(parse(text()), parts=2, dry_run=True)
    assert any("46 nodes are inside the If 'pick'" in warning for warning in result.warnings)


def pins(path):
    return sum(node.name.startswith("graphcut.pin.") for node in walk.all_nodes(onnx.load(path)))


def test_both_branches_are_ordered():
    source = save(text())
    result = graphcut.topo(source, "out.onnx", mem_efficient=True, feeds=feeds(16000))
    assert result.validation.ok and result.pins == pins("out.onnx") > 0
    assert result.memory.measured_before > 2 * result.memory.measured_after
    onnx.checker.check_model("out.onnx", full_check=True)
    before, after = (graphcut.inspect(m, feeds=feeds(8000)) for m in (source, "out.onnx"))
    assert before.peak_bytes.measured > 2 * after.peak_bytes.measured
    assert_same(run(source, feeds(8000, 3)), run("out.onnx", feeds(8000, 3), optimise=True))
    assert pins(graphcut.prune("out.onnx", validate=False).output) == result.pins
    assert pins(graphcut.topo("out.onnx", pin=False, validate=False).output) == 0


def test_branches_are_ordered_for_a_runtime_that_follows_the_file():
    options = {"mem_efficient": True, "pin": False, "validate": False, "feeds": feeds(0)}
    result = graphcut.topo(save(text()), **options)
    assert result.memory.estimated_before > 2 * result.memory.estimated_after
    for attribute in result.model.graph.node[-1].attribute:
        order = [node.name for node in attribute.g.node]
        assert order.index("/layers.0/peek") < order.index("/layers.2/step")


@pytest.mark.parametrize(("op", "wrong"), [("Add", "Sub"), ("Mul", "Div")])
def test_bisect_finds_the_branch_at_fault_and_the_node_in_it(op, wrong):
    candidate = text().replace(f"h4 = {op}(", f"h4 = {wrong}(")
    result = graphcut.bisect(parse(text()), parse(candidate))
    assert [(c.node, c.op) for c in result.culprits] == [("/layers.3/step", wrong)]
    assert "not inside the" in result.warnings[0]


def test_bisect_blames_a_condition_and_not_its_branch():
    result = graphcut.bisect(parse(text()), parse(text("Less(rate, high)")), feeds=feeds(16000))
    assert [culprit.op for culprit in result.culprits] == ["Less"]


def test_bisect_goes_into_functions():
    model = """g (float[4] x) => (float[4] y) { ["/a/F"] t = local.F(x) ["/b/F"] y = local.F(t) }
    <domain: "local", opset_import: ["" : 21]>
    F (a) => (b) { [first] h = Sin(a) [second] b = Cos(h) }"""
    sides = (parse(m, '"" : 21, "local" : 1') for m in (model, model.replace("Sin", "Tanh")))
    assert [c.node for c in graphcut.bisect(*sides).culprits] == ["/a/F/first", "/b/F/first"]

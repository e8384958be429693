import json
import random

import numpy as np
import onnx
import pytest
from helpers import X, manifest, names, real_names, run_order, runs_before, save
from hypothesis import given, settings
from hypothesis import strategies as st

import graphcut

FORK = """g (float[4] x) => (float[4] y) {
    ["/a/p"] p = Sin(x)  ["/a/dead"] d = Erf(x)  ["/a/p2"] p2 = Tan(x)  ["/a/s"] s = Sub(p, p2)
    ["/b/q"] q = Cos(x)  ["/b/dead"] e = Atan(q)  ["/c/y"] y = Max(s, q) }"""


def stored(path):
    entries = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    return json.loads(entries.get("graphcut.control_edges", "[]"))


@pytest.mark.parametrize(
    "edge", [("/a/p", "/b/q"), ("/b/q", "/a/p"), ("/a/dead", "/b/q"), ("/a/p", "/b/dead")]
)
def test_a_stock_session_obeys_an_edge(cli, edge):
    assert cli("topo", save(FORK), "--control-edge", *edge, "-o", "out.onnx").code == 0
    assert stored("out.onnx") == [list(edge)]
    assert runs_before(names("out.onnx"), *edge)
    for optimise in (True, False):
        assert runs_before(run_order("out.onnx", X, optimise), *edge)


@pytest.mark.parametrize("mem_efficient", [False, True])
@pytest.mark.parametrize(
    "edge", [("/a/p", "/b/q"), ("/b/q", "/a/p"), ("/a/dead", "/b/q"), ("/b/dead", "/a/p2")]
)
def test_an_edge_across_a_cut_is_in_the_parent_and_not_in_the_parts(edge, mem_efficient):
    inner = ("/a/p", "/a/p2")
    result = graphcut.split(
        save(FORK), "out", control_edges=[edge, inner], mem_efficient=mem_efficient
    )
    assert not result.warnings
    first, second = (name[1] for name in edge)
    parts = {part["name"]: part for part in manifest("out")["parts"]}
    assert list(parts) == [first, second, "c"] and parts[second]["after"] == [first]
    assert [(p["inputs"], p["outputs"]) for p in (parts["a"], parts["b"])] == [
        (["x"], ["s"]),
        (["x"], ["q"]),
    ]
    assert stored("out/parent.onnx") == [[first, second]]
    assert (stored("out/a.onnx"), stored("out/b.onnx")) == ([list(inner)], [])
    assert runs_before(run_order("out/a.onnx", X), *inner)
    for optimise in (True, False):
        order = run_order("out/parent.onnx", X, optimise)
        assert runs_before(order, *edge) and runs_before(order, *inner)
    onnx.checker.check_model("out/parent.onnx", full_check=True)


@settings(max_examples=12)
@given(st.integers(0, 10**6))
def test_random_edges_are_obeyed(seed):
    rng = random.Random(seed)
    ops = ["Sin", "Cos", "Tan", "Atan", "Erf", "Exp", "Abs", "Sinh", "Cosh", "Floor"]
    sources = [rng.choice(["x", *(f"v{j}" for j in range(i))]) for i in range(10)]
    lines = [f'["/{"ab"[i // 5]}/n{i}"] v{i} = {ops[i]}({sources[i]})' for i in range(10)]
    source = save(f"g (float[4] x) => (float[4] v9, float[4] v4) {{ {' '.join(lines)} }}")
    edges = [[f"/{'ab'[i // 5]}/n{i}" for i in sorted(rng.sample(range(10), 2))] for _ in range(3)]
    graphcut.topo(source, "out.onnx", control_edges=edges, validate=False)
    graphcut.split("out.onnx", "out", validate=False)
    for path in ("out.onnx", "out/parent.onnx"):
        order = run_order(path, X)
        assert all(runs_before(order, *edge) for edge in edges)


def test_dead_nodes_inside_a_function_do_not_outrank_the_pins():
    source = save(
        """g (float[4] x) => (float[4] y) {
            ["/a/p"] p = Sin(x)  ["/b/q"] q = Cos(x)  ["/b/f"] f = local.F(q)  ["/c/y"] y = Max(p, f) }
        <domain: "local", opset_import: ["" : 21]> F (u) => (v) { v = Neg(u)  dead = Exp(u) }""",
        opsets='"" : 21, "local" : 1',
    )
    graphcut.topo(source, "out.onnx", control_edges=[("/a/p", "/b/q")])
    graphcut.split("out.onnx", "out")
    for path in ("out.onnx", "out/parent.onnx"):
        assert runs_before(run_order(path, X), "/a/p", "/b/q")
    graphcut.topo("out.onnx", "plain.onnx", pin=False, validate=False)
    assert [function.name for function in onnx.load("plain.onnx").functions] == ["F"]


def test_a_fused_output_does_not_outrank_the_pins():
    source = save("""g (float[4, 4] x) => (float[4, 4] y, float[4, 4] p)
        <float[4] b = {1, 2, 3, 4}> { ["p"] p = Sin(x)  ["q"] q = Cos(x)
        ["mm"] m = MatMul(q, x)  ["y"] y = Add(m, b) }""")
    graphcut.topo(source, "out.onnx", control_edges=[("p", "q")])
    assert runs_before(run_order("out.onnx", {"x": np.ones((4, 4), np.float32)}), "p", "q")


def test_a_node_that_a_live_node_waits_for_is_live():
    edges = [("/a/dead", "/b/q"), ("/a/p", "/b/dead")]
    graphcut.topo(save(FORK), "pinned.onnx", control_edges=edges, validate=False)
    result = graphcut.prune("pinned.onnx", "out.onnx")
    assert result.pruned.nodes == ["/b/dead"] and stored("out.onnx") == [list(edges[0])]
    assert runs_before(run_order("out.onnx", X), *edges[0])


def test_plain_topo_keeps_pins_and_no_pin_removes_them(cli):
    graphcut.topo(save(FORK), "pinned.onnx", control_edges=[("/a/p", "/b/q")], validate=False)
    graphcut.topo("pinned.onnx", "again.onnx", validate=False)
    assert onnx.load("again.onnx") == onnx.load("pinned.onnx")
    ran = cli("topo", "pinned.onnx", "--no-pin", "-o", "out.onnx")
    assert "will not obey" in ran.err and names("out.onnx") == real_names("pinned.onnx")
    assert stored("out.onnx") == [["/a/p", "/b/q"]]


def test_an_edge_that_pins_cannot_enforce_is_stored_only_without_pins():
    source = save("""g (float[4] x) => (float[4] y) { ["s"] s = SequenceConstruct(x)
        ["c"] c = ConcatFromSequence <axis = 0> (s)  ["q"] q = Cos(x)  ["y"] y = Add(c, q) }""")
    with pytest.raises(graphcut.InputError, match=r"(?s)cannot enforce .* s -> q.*--no-pin"):
        graphcut.topo(source, "out.onnx", control_edges=[("s", "q")])
    result = graphcut.topo(source, "out.onnx", control_edges=[("s", "q")], pin=False)
    assert "will not obey" in result.warnings[0] and stored("out.onnx") == [["s", "q"]]


def test_an_edge_that_makes_a_cycle_is_shown(cli):
    ran = cli("topo", save(FORK), "--control-edge", "/c/y", "/a/p")
    assert ran.code == 2 and "/a/p -> /a/s -> /c/y -> /a/p" in ran.err


def test_an_edge_to_no_node_suggests_one(cli):
    ran = cli("topo", save(FORK), "--control-edge", "/a/p", "/b/qq")
    assert ran.code == 2 and "nearest: /b/q" in ran.err


def test_a_pin_that_a_fusion_overlooks_moves_to_its_end():
    source = save("""g (float[4] x) => (float[4] y)
        <float half = {0.5}, float one = {1}, float three = {3}, float c = {0.044715}, float s = {0.7978845608}> {
        u = Sin(x)  ["inside"] h = Mul(u, half)  p = Pow(u, three)  m = Mul(p, c)  a = Add(u, m)
        k = Mul(a, s)  t = Tanh(k)  o = Add(t, one)  gelu = Mul(h, o)  ["q"] q = Cos(x)  y = Max(gelu, q) }""")
    result = graphcut.topo(source, "out.onnx", control_edges=[("inside", "q")])
    order = run_order("out.onnx", X)
    assert not result.warnings and "inside" not in order
    assert next(at for at, name in enumerate(order) if "Gelu" in name) < order.index("q")

import pytest
from cases import CASES, write_case
from helpers import DEMO, DEMO_FEEDS, save
from test_memory import peaks
from test_recompute import training_step

import graphcut
from graphcut.ort.worker import Worker


def test_one_screen(cli):
    ran = cli("inspect", DEMO)
    assert ran.code == 0 and len(ran.out.splitlines()) <= 40
    for text in (
        "input_ids int64[batch, sequence]",
        "dead nodes: /head/debug/MatMul",
        "try: graphcut topo --mem-efficient",
    ):
        assert text in ran.out


def test_the_measured_peak_is_real(cli):
    report = cli("inspect", DEMO, "--feeds", DEMO_FEEDS, "--provider", "cpu", "--json").json
    peak = report["peak_bytes"]
    assert peak["measured"] == pytest.approx(peaks(DEMO_FEEDS, DEMO)[0], rel=0.05)
    assert (
        0 < peak["lower_bound"] <= peak["best_found"] < peak["estimated"] == max(report["timeline"])
    )
    assert sum(tensor["bytes"] for tensor in report["alive_at_peak"]) == peak["estimated"]


def test_a_scope_can_be_pasted_into_a_tag():
    for module in graphcut.inspect(DEMO, run=False).modules[::7]:
        tags = {"it": module.scope}
        parts = {part.name: part for part in graphcut.split(DEMO, tags=tags, dry_run=True).parts}
        assert {"it"} < parts.keys() <= {"before", "it", "after"}
        assert parts["it"].weight_bytes >= module.weight_bytes
    mlp = next(
        m for m in graphcut.inspect(DEMO, run=False).modules if m.scope == "encoder.layer.2.mlp"
    )
    assert (mlp.nodes, mlp.weight_bytes) == (8, (2 * 16 * 128 + 16) * 4)


def test_no_run_needs_no_onnxruntime_and_counts_unknown_sizes(cli, monkeypatch):
    source = save("g (float[4] x) => (int64[1, K] y) { h = NonZero(x)  y = Neg(h) }")
    assert graphcut.inspect(source).unknown_sizes == 0
    monkeypatch.delattr(Worker, "call")
    result = graphcut.inspect(source, run=False)
    assert (result.unknown_sizes, result.peak_bytes.measured, result.peak_bytes.lower_bound) == (
        2,
        None,
        0,
    )
    assert "unknown  h" in cli("inspect", source, "--no-run").out


def test_recompute_is_suggested_where_it_would_help():
    assert "graphcut recompute" in graphcut.inspect(training_step(), run=False).suggestions[-1]
    assert not graphcut.inspect(save("g (float[4] x) => (float[4] y) { y = Neg(x) }")).suggestions


def test_a_folder_shows_what_flows_between_its_parts(cli):
    edge = "/head/debug/Relu", "/head/MatMul"
    graphcut.split(
        DEMO, "out", tags="embed,encoder,head,debug", control_edges=[edge], validate=False
    )
    ran = cli("inspect", "out", "--feeds", DEMO_FEEDS, "--json")
    flows = [(flow["source"], flow["target"], flow["bytes"]) for flow in ran.json["flows"]]
    assert ("embed", "encoder", 2 * 24 * 16 * 4) in flows and ("debug", "head", 0) in flows
    assert "debug -> head" in cli("inspect", "out").out


@pytest.mark.parametrize("name", CASES)
def test_every_case(cli, name, tmp_path):
    source = write_case(name, tmp_path)
    ran = cli("inspect", source, "--no-run", "--json")
    assert ran.json["nodes"] - len(ran.json["dead_nodes"]) == CASES[name]().live_nodes
    graphcut.split(source, "out", parts=2, validate=False)
    assert cli("inspect", "out", "--no-run", "--json").json["nodes"] == ran.json["nodes"]
    assert cli("inspect", source, "--no-run").code == cli("inspect", "out", "--no-run").code == 0


def test_cuts_are_found_between_layers_that_pass_on_two_tensors():
    """Only the cut after the first node, at a quarter of the weights, has one tensor."""
    layers = " ".join(f"h{n + 2} = Sum(h{n}, h{n + 1}, w{n + 4})" for n in range(12))
    weights = ", ".join(f"float[2] w{n} = {{1, {n}}}" for n in range(16))
    source = save(f"""g (float[2] x) => (float[2] h13) <{weights}> {{
        h0 = Sum(x, w0, w1, w2, w3) h1 = Sin(h0) {layers} }}""")
    assert [len(cut.tensors) for cut in graphcut.inspect(source, run=False).cuts] == [1, 2, 2]


def test_the_tensors_shown_at_the_peak_are_those_of_the_measured_run(cli):
    """As written, Mul and Sigmoid hold three tensors. onnxruntime fuses them."""
    source = save("""g (float[256,1024] x) => (float y) {
        a = Neg(x) s = Sigmoid(a) m = Mul(a, s) y = ReduceSum<keepdims=0>(m) }""")
    result = graphcut.inspect(source, provider="cpu")
    peak, run = result.peak_bytes, result.measured_run
    assert max(run.timeline) == peak.measured < peak.lower_bound
    assert [tensor.name for tensor in run.alive_at_peak] == ["a", "m"]
    assert "without onnxruntime's fusions" in cli("inspect", source).out


def test_a_shared_weight_counts_once(cli):
    source = save("""g (float[4] x) => (float[4] y) <float[4] w = {1, 2, 3, 4}> {
        ["/lm/a/n"] h = Mul(x, w)  ["/lm/b/n"] y = Add(h, w) }""")
    found = graphcut.inspect(source, run=False).modules
    assert [(m.weight_bytes, m.shared_bytes) for m in found] == [(16, 0), (16, 0), (16, 16)]
    rows = [row.split() for row in cli("inspect", source, "--no-run").out.splitlines()]
    assert ["lm.b", "1", "0", "B", "16", "B", "16", "B"] in rows


UNSCOPED = """g (float[N,4] x) => (float[N,4] y) <float[4] w = {1, 2, 3, 4}> {
    [n1] a = Mul(x, w)  [n2] b = Sin(a)  [n3] c = Add(a, b)  [last] y = Sin(c) }"""


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        ("*", "n1 n2 n3 last"),
        ("op:sin", "n2 last"),
        ("Sin", "n2 last"),
        ("n?", "n1 n2 n3"),
        ("b", "n2 n3"),
        (["last", "re:1$"], "n1 last"),
    ],
)
def test_nodes_are_selected(patterns, names):
    listed = graphcut.inspect(save(UNSCOPED), run=False, nodes=patterns).listed_nodes
    assert [node.name for node in listed] == names.split()


def test_nodes_are_listed_with_their_tensors(cli):
    source = save(UNSCOPED)
    out = cli("inspect", source, "--nodes", "n*", "--dim", "N=8").out
    assert "n1  Mul  (cut point)\n  in      x  float32[8, 4]  128 B\n  weight  w  float32[4]" in out
    assert "n2  Sin\n" in out and "assumed" not in out
    ran = cli("inspect", source, "--nodes", "lasr", "--no-run")
    assert ran.code == 2 and "nearest nodes: last" in ran.err


def test_fit_is_suggested_with_the_sizes_given():
    source = save("""g (float[N,64] x) => (float[N,64] y) {
        t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x) }""")
    (found,) = graphcut.inspect(source, dims={"N": 1024}, run=False).suggestions
    assert found.startswith(f"graphcut fit {source} --dim N=1024  #")
    assert "graphcut fit" not in str(graphcut.inspect(source, run=False).suggestions)


def test_what_a_loop_collects_is_as_large_as_the_joined_result():
    source = save("""g (float[64,1024] x) => (float[1024,1024] y) <int64 n = {16}> {
        empty = SequenceEmpty()
        all = Loop(n, , empty) <body = b (int64 i, bool go, seq(float) old) => (bool on, seq(float) new) {
            on = Identity(go) piece = Sin(x) new = SequenceInsert(old, piece) }>
        y = ConcatFromSequence<axis=0>(all) }""")
    result = graphcut.inspect(source, provider="cpu")
    assert result.unknown_sizes == 0
    assert result.peak_bytes.estimated == pytest.approx(result.peak_bytes.measured, rel=0.05)

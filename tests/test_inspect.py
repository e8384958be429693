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
        (part,) = graphcut.split(DEMO, tags=tags, dry_run=True).parts
        assert part.name == "it"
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

"""Results are right at sizes that they were not planned for, whatever the file declares."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import synth
from helpers import DEMO, ROOT, run, save
from pairs import normal
from rewrites import REWRITES

import graphcut
from graphcut.analysis.infer import symbolic_facts
from graphcut.analysis.tilings import tilings_of
from graphcut.passes.memory.chunk import trip
from graphcut.storage.read import read_model
from graphcut.units import parse_size


@pytest.mark.parametrize("name", REWRITES)
def test_a_hard_case_is_right_at_other_sizes(name, cli):
    case = REWRITES[name]
    arguments = case.write(Path(name))
    ran = cli(*arguments, "-o", "out.onnx")
    assert ran.code == 0, ran.err
    for feeds in case.others:
        expected = run(arguments[1], feeds)
        for optimise in (False, True):
            for output, value in run("out.onnx", feeds, optimise).items():
                np.testing.assert_allclose(
                    value, expected[output][case.keep], 1e-3, 1e-3, strict=True
                )
    if "--budget" in arguments:
        command = [
            sys.executable,
            ROOT / "benchmarks/ort_peak.py",
            f"{name}.planned.npz",
            "out.onnx",
        ]
        peak = json.loads(subprocess.check_output(command))["peak_bytes"]
        assert peak <= parse_size(arguments[arguments.index("--budget") + 1])
    if case.static:
        assert "Shape" not in {node.op_type for node in onnx.load("out.onnx").graph.node}


@pytest.mark.parametrize(
    "sizes", [{"dims": {"b": 2, "n": 64}}, {"feeds": {"x": normal(2, 64, 16)}}]
)
def test_a_rewrite_is_checked_at_other_sizes_and_two_models_are_not(sizes):
    source = REWRITES["loop-in-a-loop"].write(Path("m"))[1]
    result = graphcut.fit(source, budget="100KiB", **sizes)
    tried = result.validation.dims
    lengths = {dims["n"] for dims in tried}
    assert {0, 1, 65} <= lengths and any(1 < n < 64 and n % 2 for n in lengths)
    assert {0, 3} <= {dims["b"] for dims in tried}
    assert result.validation.coverage.optimised_samples >= 7
    assert all(
        dims == {"b": 2, "n": 64} for dims in graphcut.validate(source, result.output, **sizes).dims
    )


def test_slices_that_are_right_at_one_size_only_fail_the_check(monkeypatch):
    source = REWRITES["stale-value-info"].write(Path("m"))[1]
    monkeypatch.setattr(trip.Outside, "size", lambda *_: 8192)
    with pytest.raises(graphcut.MismatchError):
        graphcut.fit(source, budget="512KiB", use="chunk", feeds="m.planned.npz")


def test_a_stale_output_that_is_read_again_steers_nothing():
    case = REWRITES["stale-value-info"]
    model = onnx.load(case.write(Path("m"))[1])
    model.graph.output.append(model.graph.value_info[0])
    result = graphcut.fit(model, budget="600KiB", feeds="m.planned.npz")
    assert result.fit.regions
    assert run(result.model, case.others[1], optimise=True)["y"].shape == (1, 1, 9000)


@pytest.mark.parametrize(
    ("node", "opaque"),
    [
        ("com.microsoft.MatMulBnb4<K = 8, N = 4, block_size = 16, quant_type = 0, transB = {}>(x, x, x)", 0),
        ("com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1, "
         "sliding_window_cache = {}>(x, x, x, , , x, x)", 1),
    ],
)  # fmt: skip
def test_an_attribute_that_no_rule_knows_makes_an_op_opaque(node, opaque):
    for value in (0, 1):
        text = f"g (float[b,n,8] x) => (float z) {{ y = {node.format(value)} z = Neg(y) }}"
        model = read_model(save(text, opsets='"" : 21, "com.microsoft" : 1'))
        facts = symbolic_facts(model)
        assert (facts["y"].dims is None) == (value == opaque)
        assert bool(tilings_of(model.graph.node[0], facts, 21)) == (value != opaque)


def test_scratch_counts_in_the_first_node_of_every_part():
    source = REWRITES["scratch-of-first-node"].write(Path("m"))[1]
    assert graphcut.inspect(source).peak_bytes.measured >= 16 << 20


def test_a_deep_model_is_sliced_in_every_layer():
    synth.write_model(Path("deep.onnx"), 50)
    found = graphcut.fit("deep.onnx", dims={"batch": 1, "seq": 2048}, budget="8MiB", validate=False)
    assert len(found.fit.regions) >= 50


def test_no_gain_has_a_reason():
    source = save("""g (float[n,4] x) => (float[n,4] y) {
        t = Transpose(x) s = MatMul(x, t) u = Unsqueeze(s, zero) d = Det(u) y = Mul(x, d) }"""
        .replace("{\n", "<int64[1] zero = {0}> {\n"))  # fmt: skip
    report = graphcut.fit(source, dims={"n": 256}).fit
    assert not report.used and "no rule to slice the Det" in report.obstacle


def test_a_missed_budget_is_refused(cli):
    ran = cli("recompute", DEMO, "--budget", "240KiB")
    assert ran.code == 2 and "the lowest found" in ran.err and not list(Path().iterdir())


def test_recompute_is_a_preset_of_fit():
    preset = graphcut.recompute(DEMO, budget="300KiB").recomputed
    assert (
        graphcut.fit(DEMO, budget="300KiB", use="recompute").fit.measured_after
        == preset.measured_after
    )


def test_a_fixed_axis_cannot_be_left_open():
    source = save("g (float[2,n] x) => (float[2,n] y) { y = Neg(x) }")
    with pytest.raises(graphcut.InputError, match="cannot free one that is fixed"):
        graphcut.specialize(source, shapes={"x": [None, 3]})


def test_none_does_not_turn_the_check_off():
    assert graphcut.topo(DEMO, validate=None).validation.status == "match"

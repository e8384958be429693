"""`--mem-efficient`, and the facts about onnxruntime that it rests on."""

import json
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
from cases import write_case
from helpers import DEMO, DEMO_FEEDS, ROOT, X, names, parse, real_names, run_order, save, session
from hypothesis import given, settings
from hypothesis import strategies as st

import graphcut
from graphcut.analysis.order import default_order
from graphcut.measure import probe
from graphcut.storage.read import read_model

#: Two wide branches. onnxruntime starts with the one that leaves a large value waiting.
BRANCHES = """g (float[1] x) => (float[N, 256] y)
    <int64[2] huge = {1024, 256}, int64[2] big = {512, 256}> {
    ["e1"] e1 = Expand(x, huge)  ["s1"] s1 = Sin(e1)  ["r1"] r1 = ReduceMax(s1)
    ["c"] c = Cos(x)  ["e2"] e2 = Expand(c, big)  ["y"] y = Add(e2, r1) }"""


def peaks(feeds, *models):
    """Measure with the allocator counter, which shares no code with graphcut."""
    if sys.platform != "linux":
        pytest.skip("the counter needs glibc")
    command = [sys.executable, ROOT / "benchmarks" / "ort_peak.py", feeds, *models]
    lines = subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()
    return [json.loads(line)["peak_bytes"] for line in lines]


@settings(max_examples=30)
@given(st.integers(0, 10**6))
def test_onnxruntime_runs_the_order_that_graphcut_predicts(seed):
    rng = random.Random(seed)
    reads = [[rng.choice(["x", *(f"v{j}" for j in range(i))]) for _ in "ab"] for i in range(12)]
    lines = [f'["n{i}"] v{i} = Sub({a}, {b})' for i, (a, b) in enumerate(reads)]
    pins = [f'["graphcut.pin.{i}"] p{i} = Size(v{i})' for i in rng.sample(range(12), seed % 4)]
    model = read_model(save(f"g (float[4] x) => (float[4] v11) {{ {' '.join(lines + pins)} }}"))
    ran = [name for name in run_order("model.onnx", X, optimise=False) if "pin" not in name]
    assert ran == [f"n{node}" for node in default_order(model)]


def test_the_measured_peak_is_real():
    memory = graphcut.topo(
        DEMO, "out.onnx", mem_efficient=True, feeds=DEMO_FEEDS, provider="cpu"
    ).memory
    before, after = peaks(DEMO_FEEDS, DEMO, "out.onnx")
    assert after * 2 < before
    assert (memory.measured_before, memory.measured_after) == pytest.approx(
        (before, after), rel=0.05
    )
    assert memory.dims == {"batch": 2, "sequence": 24}
    assert sorted(real_names("out.onnx")) == sorted(names(DEMO))


def test_an_order_that_needs_no_pin_gets_none():
    memory = graphcut.topo(save(BRANCHES), "out.onnx", mem_efficient=True).memory
    assert memory.estimated_before == 2 * 2**20 + 2**19 and memory.optimal and memory.pins == 0
    assert memory.lower_bound == memory.estimated_after == 2 * 2**20
    assert run_order("out.onnx", {"x": X["x"][:1]})[:3] == ["e1", "s1", "r1"]


def test_few_pins_reach_what_no_permutation_can():
    source = save("""g (float[1] x) => (float[1, 1] y) <int64[2] big = {256, 256}> {
        e = Expand(x, big)  a = ReduceMax(e)  f = Expand(a, big)  g = Sin(f)  c = ReduceMax(g)
        b = ReduceMin(e)  d = Sub(c, a)  h = Expand(b, big)  k = Cos(h)  m = ReduceMin(k)
        y = Sub(d, m) }""")
    memory = graphcut.topo(source, "out.onnx", mem_efficient=True).memory
    np.savez("x.npz", x=X["x"][:1])
    before, after = peaks("x.npz", source, "out.onnx")
    assert 1 <= memory.pins <= 2 and after < before * 0.7
    again = graphcut.topo("out.onnx", "again.onnx", mem_efficient=True).memory
    assert again.measured_after == memory.measured_after and again.pins == memory.pins


def test_no_gain_changes_nothing(cli, tmp_path):
    source = write_case("diamond-ladder", tmp_path)
    ran = cli("topo", source, "--mem-efficient", "-o", "out.onnx", "--verbose")
    assert "original is kept" in ran.out and "optimal" in ran.out
    assert onnx.load("out.onnx") == onnx.load(source)


def test_no_pin_is_a_pure_permutation_judged_by_the_estimate(tmp_path):
    source = write_case("late-small-consumers", tmp_path)
    memory = graphcut.topo(source, "out.onnx", mem_efficient=True, pin=False).memory
    assert sorted(names("out.onnx")) == sorted(names(source)) and memory.measured_after is None
    assert memory.estimated_before > 4 * 2**18 and 2**18 < memory.estimated_after < 2**18 + 64


def test_no_validate_still_plans_and_measures_nothing():
    result = graphcut.topo(DEMO, "out.onnx", mem_efficient=True, validate=False, feeds=DEMO_FEEDS)
    before, after = peaks(DEMO_FEEDS, DEMO, "out.onnx")
    assert result.memory.measured_before is None and after * 2 < before


def test_fusions_are_kept():
    graphcut.topo(DEMO, "out.onnx", mem_efficient=True, validate=False)
    feeds = dict(np.load(DEMO_FEEDS))
    ran = [
        [name for name in run_order(path, feeds) if "pin" not in name]
        for path in (DEMO, "out.onnx")
    ]
    assert len(ran[0]) == len(ran[1]) < len(names(DEMO))


def test_a_model_too_large_to_run_is_planned_from_inferred_sizes(cli):
    ran = cli(
        "topo", DEMO, "--mem-efficient", "--dim", "batch=64", "--dim", "sequence=65536", "--json"
    )
    memory, validation = ran.json["memory"], ran.json["validation"]
    assert memory["estimated_before"] > probe.machine_memory() and memory["measured_before"] is None
    assert (
        ran.code == 0 and validation["status"] == "match" and validation["dims"][0]["sequence"] < 64
    )
    assert "too large to run" in ran.err and "smaller dimensions" in ran.err


def test_a_model_that_onnxruntime_cannot_load_is_still_ordered(cli):
    text = BRANCHES.replace("= Cos(x)", "= my.Cos(x)").replace("<int64", "<float[1] c, int64")
    ran = cli("topo", save(text, opsets='"" : 21, "my" : 1'), "--mem-efficient", "--json")
    assert ran.code == 3 and "does not load" in ran.err
    assert ran.json["memory"]["estimated_after"] == 2 * 2**20


def test_values_that_no_pin_can_read_are_left_alone():
    text = BRANCHES.replace("= Sin(e1)", "= Cast <to = 16> (e1)  t = Cast <to = 11> (s1)")
    text = text.replace("r1 = ReduceMax(s1)", "r0 = ReduceMax(t)  r1 = Cast <to = 1> (r0)")
    assert graphcut.topo(save(text), "out.onnx", mem_efficient=True).validation.exact
    session("out.onnx", optimise=True)


def test_convolutions_are_ordered_and_stay_fused():
    """Each feature map has a small reader that onnxruntime runs last, as after calibration."""
    lines = " ".join(
        f"c{n} = Conv <pads = [1, 1, 1, 1]> (x{n}, w)  x{n + 1} = Relu(c{n})  m{n} = ReduceMax(x{n + 1})"
        for n in range(8)
    )
    readers = ", ".join(f"float[1, 1, 1, 1] m{n}" for n in range(8))
    model = parse(f"g (float[1, 16, 64, 64] x0) => ({readers}) {{ {lines} }}")
    weight = np.random.default_rng(0).standard_normal((16, 16, 3, 3), np.float32) / 12
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    model.graph.node.sort(key=lambda node: node.op_type == "ReduceMax")
    memory = graphcut.topo(save(model), "out.onnx", mem_efficient=True).memory
    np.savez("x.npz", **(feeds := {"x0": np.ones((1, 16, 64, 64), "f")}))
    before, after = peaks("x.npz", "model.onnx", "out.onnx")
    assert after * 2 < before and memory.measured_after == pytest.approx(after, rel=0.05)
    ran = [[n for n in run_order(p, feeds) if "pin" not in n] for p in ("model.onnx", "out.onnx")]
    assert len(ran[1]) <= len(ran[0])


BODY = "e = Expand(x, big)  s = Sin(e)  r = ReduceMax(s)"


@pytest.mark.parametrize(
    "node",
    [
        f"""y = If(flag) <then_branch = a () => (float[1, 1] r) {{ {BODY} }},
                          else_branch = b () => (float[1, 1] q) {{ q = Neg(x) }}> }}""",
        f"""y = Loop(two, flag, x) <body = a (int64 i, bool go, float[1, 1] v) => (bool on, float[1, 1] r) {{
                on = Identity(go)  {BODY.replace("(x", "(v")} }}> }}""",
        f"""y = local.F(x, big) }} <domain: "local", opset_import: ["" : 21]>
            F (x, big) => (r) {{ {BODY} }}""",
    ],
    ids=["If", "Loop", "function"],
)
def test_a_node_counts_the_peak_of_its_body(node):
    head = "g (float[1, 1] x, bool flag) => (float[1, 1] y) <int64[2] big = {512, 512}, int64 two = {2}> {"
    source = save(head + node, opsets='"" : 21, "local" : 1')
    peak = graphcut.inspect(
        source, feeds={"x": np.ones((1, 1), "f"), "flag": np.array(True)}
    ).peak_bytes
    assert peak.estimated == pytest.approx(2 * 2**20, rel=0.01) == peak.measured
    assert 2**20 < peak.lower_bound <= peak.estimated


def test_an_unknown_size_beside_an_input_is_guessed_from_that_input():
    source = save("g (float[1024] x) => (float[n] y) { y = my.Op(x) }", opsets='"" : 21, "my" : 1')
    result = graphcut.inspect(source, run=False)
    assert result.unknown_sizes == 1 and result.peak_bytes.estimated == 4096


def test_a_dequantised_weight_takes_memory_in_a_run_and_a_folded_one_does_not():
    def peak(step, dtype):
        model = parse(f"g (float[256, 256] x) => (float[1, 1] y) <float s = {{1}}> {{ {step} }}")
        model.graph.node.extend(parse("g () => () { a = Sub(x, v)  y = ReduceMax(a) }").graph.node)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.ones((256, 256), dtype), "w")
        )
        found = graphcut.inspect(save(model)).peak_bytes
        (part,) = graphcut.split("model.onnx", parts=1, dry_run=True).parts
        assert found.estimated == pytest.approx(found.measured, rel=0.01)
        assert part.estimated_bytes == part.weight_bytes + 2**18 + found.estimated
        return round(found.estimated / 2**18)

    assert (peak("v = DequantizeLinear(w, s)", np.int8), peak("v = Transpose(w)", "f")) == (2, 1)


def test_a_pin_on_float16_copies_nothing():
    source = save("""g (float16[512, 512] x) => (float16[512, 512] y, float16[512, 1024] z) {
        ["a"] a = Transpose(x)  ["y"] y = Transpose <perm = [1, 0]> (x)  ["z"] z = Concat <axis = 1> (x, a) }""")
    result = graphcut.topo(source, "out.onnx", control_edges=[("a", "y")])
    np.savez("x.npz", **(feeds := {"x": np.ones((512, 512), np.float16)}))
    order = run_order("out.onnx", feeds)
    assert result.pins and not any("Cast" in name for name in order)
    assert peaks("x.npz", "out.onnx")[0] <= 2**21 + 4096
    assert graphcut.topo("out.onnx", "again.onnx").nodes_after == 3
    assert onnx.load("again.onnx") == onnx.load("out.onnx")
    onnx.checker.check_model("out.onnx", full_check=True)

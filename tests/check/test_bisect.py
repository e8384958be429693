import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import CASES, write_case
from helpers import DEMO, save
from mutations import KINDS, mutate

import graphcut
from graphcut.check import segments as engine

CHAIN = """g (float[N, 4] x) => (float[N, 4] y) <float w = {2}, float v = {3}> {
    ["/a/mul"] h = Mul(x, w)  ["/a/sin"] s = Sin(h)  ["/b/add"] k = Add(s, v)  ["/b/neg"] y = Neg(k) }"""


def blamed(*models, **options):
    return [culprit.node for culprit in graphcut.bisect(*models, **options).culprits]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_a_mutation_is_caught_and_located(kind, seed):
    original = graphcut.prune(DEMO, validate=False).output
    mutation = mutate(onnx.load(original), kind, seed)
    mutant = save(mutation.model)
    assert graphcut.validate(original, mutant).status == "mismatch"
    assert set(blamed(original, mutant)) == mutation.nodes


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"non-utf8-attributes"}))
def test_a_model_has_no_culprit_against_itself(name, tmp_path):
    source = write_case(name, tmp_path)
    result = graphcut.bisect(source, source, feeds=CASES[name]().feeds)
    inner = name == "nested-function-in-branch"  # its If and calls give way to one node more
    assert not result.culprits and result.nodes == len(CASES[name]().model.graph.node) + inner


def test_all_culprits_are_found_and_none_that_inherits(cli):
    other = save(CHAIN.replace("{2}", "{2.5}").replace("{3}", "{4}"), "b.onnx")
    ran = cli("bisect", save(CHAIN), other, "--json")
    assert ran.code == 1
    assert [(c["node"], c["op"]) for c in ran.json["culprits"]] == [
        ("/a/mul", "Mul"),
        ("/b/add", "Add"),
    ]
    assert ran.json["culprits"][0]["error"] == pytest.approx(0.25)
    assert [(m["scope"], m["culprits"]) for m in ran.json["modules"]] == [("a", 1), ("b", 1)]
    assert blamed("model.onnx", other, scope="b") == ["/b/add"]


def test_accumulate_shows_error_building_up():
    other = save(CHAIN.replace("{2}", "{2.5}"), "b.onnx")
    assert blamed(save(CHAIN), other, accumulate=True) == ["/a/mul", "/a/sin", "/b/add", "/b/neg"]


def test_nodes_that_differ_are_matched_by_their_tensors():
    same = CHAIN.replace("h = Mul(x, w)", 'twice = Add(x, x)  ["/a/copy"] h = Identity(twice)')
    assert blamed(save(CHAIN), save(same, "b.onnx")) == []
    (culprit,) = graphcut.bisect(
        "model.onnx", save(same.replace("Add(x", "Sub(x"), "b.onnx")
    ).culprits
    assert (culprit.node, culprit.includes) == ("/a/copy", ["/a/mul"])


def test_a_small_change_that_is_amplified_later_is_found():
    text = CHAIN.replace("k = Add(s, v)", "t = Mul(h, v)  k = Sin(t)").replace("{3}", "{1000}")
    assert blamed(save(text), save(text.replace("{2}", "{2.00002}"), "b.onnx")) == ["/a/mul"]


def test_a_crash_is_reported_apart_from_a_mismatch():
    broken = CHAIN.replace("s = Sin(h)", "s = NoSuchOp(h)").replace("Neg", "Abs")
    culprits = graphcut.bisect(save(CHAIN), save(broken, "b.onnx")).culprits
    assert [(c.node, c.kind) for c in culprits] == [("/a/sin", "crash"), ("/b/neg", "mismatch")]
    assert "NoSuchOp" in culprits[0].problem


def test_a_float16_conversion_is_compared_at_its_own_precision():
    half = CHAIN.replace("Mul(x, w)", "Mul(x16, w)  x16 = Cast <to = 10> (x)")
    half = half.replace("y = Neg(k)", "n = Neg(k)  y = Cast <to = 1> (n)")
    half = half.replace("float w = {2}, float v = {3}", "float16 w = {16384}, float16 v = {16896}")
    assert blamed(save(CHAIN), save(half, "b.onnx"), rtol=0.01, atol=0.01) == []
    assert "/b/add" in blamed("model.onnx", save(half.replace("16896", "17408"), "b.onnx"))


def test_one_model_with_optimisations_off_and_on():
    result = graphcut.bisect(DEMO)
    assert result.compared == "optimisations" and not result.culprits and result.nodes > 30
    assert [m.scope for m in result.modules if "layer" in m.scope][:2] == [
        "encoder.layer.0.attn",
        "encoder.layer.0.mlp",
    ]


def test_one_model_on_two_providers(cli, no_cuda):
    assert cli("bisect", DEMO, "--providers", "cpu,cpu").code == 0
    assert cli("bisect", DEMO, "--providers", "cpu,cuda").code == 3


def test_the_reproducer_is_one_node_and_fails(cli):
    mutant = save(mutate(onnx.load(DEMO), "zero", 1).model)
    ran = cli("bisect", DEMO, mutant, "--reproducer", "repro")
    assert len(onnx.load("repro/candidate.onnx").graph.node) == 1
    onnx.checker.check_model("repro/candidate.onnx")
    command = ran.out.partition("reproduce with: graphcut ")[2].split()
    assert cli(*command).code == 1
    assert cli(*(word.replace("candidate", "reference") for word in command)).code == 0
    Path("repro/reproducer.json").unlink()
    assert cli("bisect", DEMO, mutant, "--reproducer", "repro").code == 2


def test_memory_is_bounded_by_the_window(monkeypatch):
    monkeypatch.setattr(engine, "WINDOW_BYTES", 4 << 20)
    lines = " ".join(f'["n{i}"] v{i + 1} = Sin(v{i})' for i in range(120))
    text = f"g (float[262144] v0) => (float[262144] v120) {{ {lines} }}"
    models = save(text), save(text.replace("Sin(v77)", "Cos(v77)"), "b.onnx")
    tracemalloc.start()
    found = blamed(*models, feeds={"v0": np.ones(2**18, np.float32)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == ["n77"] and peak < 50 << 20


def test_random_ops_draw_the_same_with_optimisations_on():
    text = "g (float[64] x) => (float[64] y) { p = Sigmoid(x)  k = Bernoulli(p)  y = RandomNormalLike(k) }"
    assert blamed(save(text)) == []

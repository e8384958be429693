import re
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import CASES, write_case
from helpers import DEMO, save
from mutations import KINDS, mutate
from renaming import scrambled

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


@pytest.mark.parametrize("kind", KINDS)
def test_a_mutation_is_located_when_every_name_is_on_another_tensor(kind):
    original = graphcut.prune(DEMO, validate=False).output
    mutation = mutate(onnx.load(original), kind, 0)
    culprits = graphcut.bisect(original, scrambled(mutation.model)).culprits
    nodes = mutation.model.graph.node
    assert {nodes[int(c.node.removeprefix("node"))].name for c in culprits} == mutation.nodes


def attention(fused, faults=()):
    """Two blocks, as two exporters spell them: the scale is elsewhere, and the names collide."""
    lines, weights, x = [], {}, "x"
    for n in range(2):
        for k, name in enumerate(("q", "k", "v", "gain", "bias")):
            shape = (8, 8) if len(name) == 1 else (8,)
            array = np.random.default_rng(10 * n + k).standard_normal(shape, "f") / 2
            weights[f"{name}{n}"] = array * (1.25 if f"{name}{n}" in faults else 1)
        norm = f"[norm{n}] h = LayerNormalization({x}, gain{n}, bias{n})"
        scores = "r = Mul(q, scale)  s = MatMul(r, t)"
        if not fused:
            norm = f"""m = ReduceMean <axes = [-1]> ({x})  d = Sub({x}, m)  e = Mul(d, d)
                f = ReduceMean <axes = [-1]> (e)  g = Add(f, eps)  i = Sqrt(g)  j = Div(d, i)
                [gain{n}] l = Mul(j, gain{n})  [bias{n}] h = Add(l, bias{n})"""
            scores = "r = MatMul(q, t)  s = Mul(r, scale)"
        block = f"""{norm}  [q{n}] q = MatMul(h, q{n})  [k{n}] k = MatMul(h, k{n})
            [v{n}] v = MatMul(h, v{n})  t = Transpose(k)  {scores}  p = Softmax(s)
            o = MatMul(p, v)  y = Add(o, {x})"""
        lines.append(re.sub(r"\b([d-v]|y)\b", rf"\1_{n}", block))
        x = f"y_{n}"
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 17]> g (float[6, 8] x) => (float[6, 8] y_1)
        <float eps = {{1e-5}}, float scale = {{0.35}}> {{ {" ".join(lines)} }}"""
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


@pytest.mark.parametrize(
    "fused, faults, nodes",
    [
        (True, [], []),
        (True, ["q0"], ["q0"]),
        (False, ["v1"], ["v1"]),
        (True, ["gain1"], ["norm1"]),
        (False, ["k0", "bias1", "q1"], ["k0", "bias1", "q1"]),
    ],
)
def test_two_spellings_of_one_network(fused, faults, nodes):
    result = graphcut.bisect(attention(not fused), attention(fused, faults))
    assert [culprit.node for culprit in result.culprits] == nodes
    assert result.nodes >= 18  # all but the insides of the norms, and the scores before their scale


def test_a_decomposed_op_is_one_culprit_with_its_fused_twin():
    (culprit,) = graphcut.bisect(attention(True), scrambled(attention(False, ["gain0"]))).culprits
    assert (culprit.op, culprit.reference_node, len(culprit.includes)) == ("Mul", "norm0", 8)


def test_a_folded_scale_is_no_fault_but_a_wrong_one_is():
    text = """g (float[3, 2] x) => (float[3, 2] y) <float[2, 2] w = {1, 2, 3, 4}, float c = {2}> {
        a = MatMul(x, w)  b = Mul(a, c)  s = Sin(b)  y = Neg(s) }"""
    folded = """g (float[3, 2] x) => (float[3, 2] y) <float[2, 2] w = {2, 4, 6, 8}> {
        [product] m = MatMul(x, w)  n = Sin(m)  y = Neg(n) }"""
    assert blamed(save(text), save(folded, "b.onnx")) == []
    assert blamed("model.onnx", save(folded.replace("8}", "9}"), "b.onnx")) == ["product"]


def test_inputs_and_outputs_of_other_names(cli):
    text = "g (float[4] a, float[4] b) => (float[4] y) { [sub] d = Sub(a, b)  y = Exp(d) }"
    other = "g (float[4] q, float[4] p) => (float[4] z) { [sub] e = Sub(p, q)  z = Exp(e) }"
    models = save(text), save(other, "b.onnx")
    ran = cli("bisect", *models, "--json")
    assert ran.code == 1 and "'a' with 'q', 'b' with 'p', 'y' with 'z' by position" in ran.err
    (culprit,) = ran.json["culprits"]
    assert (culprit["tensor"], culprit["reference_tensor"]) == ("e", "d")
    assert cli("bisect", *models, "--map", "a=p", "--map", "b=q").code == 0


def test_an_output_without_a_twin_is_not_passed_in_silence():
    longer = CHAIN.replace("[N, 4] y)", "[N, 4] y, float[N, 4] extra)").replace(
        "Neg(k)", "Neg(k) extra = Cos(k)"
    )
    result = graphcut.bisect(save(CHAIN), save(longer, "b.onnx"))
    assert not result.culprits and "no twin of the same type: extra" in result.warnings[0]


def test_two_spellings_of_a_mask():
    text = """g (float[4, 4] x) => (float[4, 4] y) <float low = {-inf}, float zero = {0}> {
        c = Greater(x, zero)  m = Where(c, low, zero)  z = Mul(x, x)  a = Add(z, m)
        b = Concat <axis = 1> (a, x)  p = Softmax(b)  y, rest = Split <axis = 1, num_outputs = 2> (p) }"""
    other = text.replace("-inf", "-3.4e38").replace("Mul(x, x)", "Mul(x, copy) copy = Identity(x)")
    assert blamed(save(text), save(other, "b.onnx")) == []


def test_a_model_that_was_edited_elsewhere():
    text = """g (int64[3] ids) => (float[3] y) <float[4] t = {1, 2, 3, 4}> {
        e = Gather(t, ids)  [sin] s = Sin(e)  y = Neg(s) }"""
    other = text.replace("int64[3] ids", "int32[3] tokens").replace("t, ids", "t, wide")
    other = other.replace("e = G", "wide = Cast <to = 7> (tokens)  e = G")
    assert blamed(save(text), save(other, "b.onnx"), map={"ids": "tokens"}) == []
    wrong = save(other.replace("Sin", "Cos"), "b.onnx")
    assert blamed("model.onnx", wrong, map={"ids": "tokens"}) == ["sin"]
    with pytest.raises(graphcut.InputError, match="as in --map ids=tokens"):
        graphcut.bisect("model.onnx", wrong)


def test_an_edited_model_with_and_without_a_map():
    edited = graphcut.edit(save(CHAIN), rename={"x": "in"}, append={"y": "softmax"}).model
    assert blamed("model.onnx", edited) == blamed("model.onnx", edited, map={"x": "in"}) == []
    edited.graph.node[1].op_type = "Cos"
    assert blamed("model.onnx", edited) == ["/a/sin"]


def test_the_suggested_command_runs_where_names_and_folders_are_awkward(cli):
    models = save(attention(True)), save(scrambled(attention(False, ["gain0"])), "b.onnx")
    ran = cli("bisect", *models, "--reproducer=-my fault", "--seed", "3", "--json")
    _, *words = shlex.split(ran.json["reproduce_with"])
    again = cli(*words, "--json")
    assert again.code == 1 and not again.json["problems"] and "--seed" in words
    assert cli(*(word.replace("candidate", "reference") for word in words)).code == 0

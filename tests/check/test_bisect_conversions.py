import json
import math
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from conversions import KINDS, convert, feeds, network, scale
from helpers import X, assert_same, run, save
from onnxruntime.quantization import QuantType

import graphcut
from graphcut.api.context import open_context
from graphcut.api.options import CheckOptions
from graphcut.check.conversion.pair import pair as pair_up
from graphcut.check.conversion.search import HarmSearch, fewest
from graphcut.check.conversion.splice import Recipe, splice
from graphcut.storage.read import read_model
from graphcut.storage.write import write_model

FEEDS = feeds()


def pair(kind, model=None, **options):
    source = save(model or network())
    return source, save(convert(source, kind, **options), "b.onnx")


def faulty(kind, name, factor):
    source = save(network())
    return source, save(scale(convert(source, kind), name, factor), "b.onnx")


def cosine(one, other):
    """The least cosine of two models' outputs, by plain onnxruntime."""
    wide = onnx.load(other).graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    found = []
    for sample in FEEDS:
        theirs = sample if wide else {"x": sample["x"].astype(np.float16)}
        a, b = (run(*args)["y"].ravel().astype(float) for args in ((one, sample), (other, theirs)))
        found.append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    return min(found)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_an_honest_conversion_is_ranked_and_has_no_culprit(kind, named):
    result = graphcut.bisect(*pair(kind, network(named)), feeds=FEEDS, min_cosine=0.95)
    assert (result.exit_code, result.culprits) == (0, [])
    shares = [layer.share for layer in result.ranking]
    assert shares == sorted(shares, reverse=True) and 0.5 < sum(shares) < 2
    # A Relu that was folded into a Q must not look like an error.
    assert all(layer.snr_db > 15 for layer in result.ranking)
    assert {layer.op for layer in result.ranking} <= {
        "Conv",
        "MatMul",
        "Add",
        "Tanh",
        "Relu",
        "MaxPool",
    }


@pytest.mark.parametrize(("factor", "cause"), [(60, "coarse"), (1 / 20, "clipped")])
@pytest.mark.parametrize(
    ("kind", "tensor", "node"),
    [
        ("qdq", "x", "/stem/Conv"),
        ("qdq", "b", "/stem/Conv"),  # MaxPool has the same scale
        ("qdq", "f", "/block/two/Conv"),
        ("qdq", "y", "/head/two/MatMul"),
        ("operators", "f", "/block/two/Conv"),
    ],
)
def test_a_bad_scale_is_the_first_culprit_and_is_repaired(kind, tensor, node, factor, cause):
    models = faulty(kind, f"{tensor}_scale", factor)
    result = graphcut.bisect(*models, feeds=FEEDS, min_cosine=0.995, repair="out.onnx")
    assert (result.culprits[0].node, result.culprits[0].cause) == (node, cause)
    # An operator that reads the bad scale has to go too.
    assert result.repair.layers == [node] or (
        kind == "operators" and len(result.repair.layers) == 2
    )
    assert (result.exit_code, result.repair.unseen_samples) == (0, 2)
    assert cosine(*models) < 0.995 <= cosine(models[0], "out.onnx")
    onnx.checker.check_model("out.onnx", full_check=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_repair_reaches_a_stricter_cosine_with_some_layers(kind):
    models = pair(kind)
    target = 1 - 0.75 * (1 - cosine(*models))
    result = graphcut.bisect(*models, feeds=FEEDS, min_cosine=target, repair="out.onnx")
    repair, before, after = result.repair, onnx.load(models[1]), onnx.load("out.onnx")
    assert (
        0 < len(repair.layers) < result.search.changed and cosine(models[0], "out.onnx") >= target
    )
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    sizes = [
        sum(onnx.numpy_helper.to_array(t).nbytes for t in m.graph.initializer)
        for m in (before, after)
    ]
    assert repair.added_bytes == sizes[1] - sizes[0]
    again = graphcut.bisect(models[0], "out.onnx", feeds=FEEDS, min_cosine=target)
    worst = {layer.node for layer in again.ranking[:1]}
    rounds_input = {"/stem/Conv"} if kind == "float16-io" else set()
    assert not again.culprits and (worst - rounds_input).isdisjoint(repair.layers)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qdq", {"extra_options": {"DedicatedQDQPair": True, "AddQDQPairToWeight": True}}),
        ("qdq", {"extra_options": {"QDQKeepRemovableActivations": True}, "per_channel": True}),
        ("qdq", {"op_types_to_quantize": ["MatMul"]}),
        ("qdq", {"activation_type": QuantType.QUInt16, "reduce_range": False}),
        ("operators", {"exclude": ["/block/one/Conv", "/block/Add"]}),
        ("float16-io", {"op_block_list": ["MaxPool", "MatMul"]}),
    ],
)
def test_any_choice_of_layers_makes_a_valid_model_between_the_two(kind, options):
    models = pair(kind, **options)
    with open_context(models[0], {}, CheckOptions) as context:
        typed = context.probe.types.typed
        pairing = pair_up(*map(read_model, models), lambda model: typed(model, model.index.names))
    least, rng = 1 - 4 * (1 - cosine(*models)), random.Random(0)
    assert len(pairing.layers) > 5
    for share in (0, 0.3, 0.5, 0.7, 1):
        converted = {name for la in pairing.layers if rng.random() < share for name in la.makes}
        write_model(splice(pairing, Recipe(converted, "repair")), Path("out.onnx"))
        onnx.checker.check_model("out.onnx")
        assert cosine(models[0], "out.onnx") >= least
    assert cosine(models[0], "out.onnx") == cosine(*models)


def test_a_branch_is_ranked_inside_and_repaired_whole():
    text = """g (float[N, 4] x, bool flag) => (float[N, 4] y) <float w = {0.3}> {
        y = If (flag) <then_branch = a () => (float[N, 4] t) { ["scale"] m = Mul(x, w)  t = Sin(m) },
                       else_branch = b () => (float[N, 4] e) { e = Cos(x) }> }"""
    source = save(text)
    other = save(convert(source, "float16"), "b.onnx")
    sample = {"x": FEEDS[0]["x"][0, 0, :, :4], "flag": np.array(True)}
    assert graphcut.bisect(source, other, feeds=sample, rtol=0, atol=0).culprits[0].node == "scale"
    result = graphcut.bisect(source, other, feeds=sample, rtol=0, atol=0, repair="out.onnx")
    assert result.exit_code == 1 and "specialize" in result.warnings[-1]


def test_the_listed_nodes_are_those_that_the_quantiser_leaves_out(cli):
    models = faulty("dynamic", "w4_scale", 1.5)
    ran = cli("bisect", *models, "--min-cosine", "0.999", "--repair", "out.onnx")
    nodes = json.loads(ran.out.partition("node_block_list: ")[2].splitlines()[0])
    assert (ran.code, nodes) == (0, ["/head/one/MatMul"])
    excluded = save(convert(models[0], "dynamic", exclude=nodes), "c.onnx")
    np.testing.assert_array_equal(run(excluded, FEEDS[0])["y"], run("out.onnx", FEEDS[0])["y"])


def test_no_file_if_only_the_whole_reference_passes(cli):
    ran = cli("bisect", *pair("nbits"), "--atol", "1e-5", "--repair", "out.onnx")
    assert ran.code == 1 and "NOT REPAIRED" in ran.out and not Path("out.onnx").exists()


def test_a_candidate_that_passes_is_written_as_it_is():
    models = pair("dynamic")
    assert graphcut.bisect(*models, min_cosine=0.9, repair="out.onnx").repair.layers == []
    assert onnx.load("out.onnx") == onnx.load(models[1])


def test_a_sample_that_only_the_check_sees_joins_the_search():
    samples = [FEEDS[0], {"x": FEEDS[2]["x"] * 3}, FEEDS[1], FEEDS[3]]  # beyond the calibration
    models = faulty("qdq", "y_scale", 60)
    repair = graphcut.bisect(*models, feeds=samples, min_cosine=0.99, repair="out.onnx").repair
    assert len(repair.layers) > 1 and repair.unseen_samples == 1
    assert graphcut.validate(models[0], "out.onnx", feeds=samples, min_cosine=0.99).ok


def test_a_float16_overflow_is_blamed_on_the_layer_that_makes_it():
    text = """g (float[N, 8] x) => (float[N, 8] y) <float big = {3000}, float one = {1}> {
        ["sin"] s = Sin(x)  ["up"] u = Mul(s, big)  ["square"] q = Mul(u, u)  ["move"] t = Transpose(q)
        ["back"] b = Transpose(t)  ["root"] r = Sqrt(b)  ["down"] d = Div(r, big)  ["add"] y = Add(d, one) }"""
    source = save(text)
    other = save(convert(source, "float16"), "b.onnx")
    result = graphcut.bisect(source, other, min_cosine=0.999, repair="out.onnx")
    assert [(c.node, c.cause) for c in result.culprits] == [("square", "overflow")]
    assert sorted(result.repair.layers) == ["root", "square"] and result.exit_code == 0


def test_an_overflow_that_the_cpu_avoids_is_a_warning():
    text = """g (float[N, 8] x) => (float[N, 8] y) <float big = {3000}> {
        ["sin"] s = Sin(x)  ["up"] u = Mul(s, big)  ["square"] q = Mul(u, u)  ["root"] y = Sqrt(q) }"""
    source = save(text)
    result = graphcut.bisect(source, save(convert(source, "float16"), "b.onnx"), min_cosine=0.999)
    assert result.exit_code == 0 and "'q' would overflow float16" in result.warnings[-1]


def test_a_name_whose_value_was_rescaled_is_no_joint():
    source = save(network())
    equalised = save(scale(scale(network(), "w2", 8), "w3", 1 / 8), "equalised.onnx")
    other = save(convert(equalised, "dynamic"), "b.onnx")
    result = graphcut.bisect(source, other, feeds=FEEDS, min_cosine=0.99)
    assert all(layer.snr_db > 20 for layer in result.ranking)
    assert ["/block/one/Conv", "/block/one/Relu", "/block/two/Conv"] in [
        r.nodes for r in result.ranking
    ]


def test_layers_are_matched_by_structure_where_all_names_differ():
    source = save(network())
    model = scale(convert(source, "qdq"), "f_scale", 60)
    names = {name: f"t{n}" for n, node in enumerate(model.graph.node) for name in node.output}
    del names["y"], model.graph.value_info[:]
    for node in model.graph.node:
        node.name = ""
        node.input[:], node.output[:] = (
            [names.get(n, n) for n in ns] for ns in (node.input, node.output)
        )
    result = graphcut.bisect(source, save(model, "b.onnx"), feeds=FEEDS, min_cosine=0.995)
    assert [culprit.node for culprit in result.culprits] == ["/block/two/Conv"]


def test_a_quantiser_that_raises_the_opset():
    text = """g (float[N, 8] x) => (float[N, 8] y) { ["mean"] m = ReduceMean <axes = [1]> (x)
        ["sub"] d = Sub(x, m)  ["tanh"] y = Tanh(d) }"""
    other = """g (float[N, 8] x) => (float[N, 8] y)
        <int64[1] axes = {1}, float s = {0.5}, float t = {0.001}, int16 z = {0}> {
        p = QuantizeLinear(x, s, z)  c = DequantizeLinear(p, s, z)  ["mean"] m = ReduceMean(c, axes)
        ["sub"] d = Sub(x, m)  q = QuantizeLinear(d, t, z)  e = DequantizeLinear(q, t, z)  ["tanh"] y = Tanh(e) }"""
    models = save(text, opsets='"" : 13'), save(other, "b.onnx")
    assert graphcut.bisect(*models, atol=0.002, repair="out.onnx").repair.layers == ["mean"]


def test_a_fault_in_an_exact_rewrite_can_be_repaired():
    models = save(network()), save(scale(network(), "w3", 1.1), "b.onnx")
    repair = graphcut.bisect(*models, repair="out.onnx").repair
    assert repair.layers == ["/block/two/Conv"] and repair.validation.exact


def test_scope_reproducer_and_a_crash(cli):
    models = faulty("qdq", "f_scale", 60)
    result = graphcut.bisect(*models, feeds=FEEDS, min_cosine=0.995, scope="head.{one,two}")
    assert not result.culprits and {layer.scope[:4] for layer in result.ranking} == {"head"}
    ran = cli("bisect", *models, "--min-cosine", "0.995", "--reproducer", "repro")
    assert ran.code == cli(*ran.out.partition("reproduce with: graphcut ")[2].split()).code == 1
    broken = onnx.load(models[1])
    next(node for node in broken.graph.node if node.op_type == "Tanh").op_type = "NoSuchOp"
    culprit = graphcut.bisect(models[0], save(broken, "c.onnx"), min_cosine=0.5).culprits[0]
    assert (culprit.node, culprit.kind) == ("/head/Tanh", "crash")


def test_a_repair_is_refused_before_any_work(cli):
    source, other = pair("dynamic")
    assert "two models" in cli("bisect", source, "--repair", "out.onnx").err
    assert "is an input" in cli("bisect", source, other, "--repair", source).err


@pytest.mark.parametrize("seed", range(20))
def test_one_bad_layer_is_found_in_few_runs_whatever_the_priors_say(seed):
    rng = random.Random(seed)
    harms, errors = ([rng.lognormvariate(0, 1) for _ in range(300)] for _ in range(2))
    bad = rng.randrange(300)
    harms[bad] = rng.choice([1e3, math.inf])
    modules = [layer // rng.choice([25, 300]) for layer in range(300)]
    search = HarmSearch(errors, modules, [0] * 300, lambda layers: sum(harms[n] for n in layers))
    search.refine(32)
    assert search.order()[0] == bad and bad in search.alone and search.runs <= 64


@pytest.mark.parametrize("seed", range(20))
def test_the_fewest_layers_against_brute_force(seed):
    rng = random.Random(seed)
    harms = sorted((rng.lognormvariate(0, 1) for _ in range(30)), reverse=True)
    needed = rng.uniform(0.05, 0.95) * sum(harms)
    found = fewest(list(range(30)), lambda layers: sum(harms[n] for n in layers) >= needed, 0)
    assert len(found) == next(n for n in range(31) if sum(harms[:n]) >= needed)
    assert fewest(list(range(30)), lambda layers: {2, 20} <= set(layers), 0) == [2, 20]


def test_each_side_keeps_its_own_function_of_a_shared_name():
    text = """g (float[4] x) => (float[4] y) { [call] h = local.Outer(x)  [sin] y = Sin(h) }
    <domain: "local", opset_import: ["" : 21, "local" : 1]> Outer (a) => (b) { b = local.Inner(a) }
    <domain: "local", opset_import: ["" : 21]> Inner (a) => (b) { %s }"""
    rounded = "n = Cast<to = 10>(a)  w = Cast<to = 1>(n)  b = Exp(w)"
    models = [
        save(text % body, name, opsets='"" : 21, "local" : 1')
        for body, name in (("b = Exp(a)", "a.onnx"), (rounded, "b.onnx"))
    ]
    with open_context(models[0], {}, CheckOptions) as context:
        typed = context.probe.types.typed
        pairing = pair_up(*map(read_model, models), lambda model: typed(model, model.index.names))
    assert (run(models[0], X)["y"] != run(models[1], X)["y"]).any()
    for converted, source in (((), models[0]), (pairing.joints, models[1])):
        write_model(splice(pairing, Recipe(converted, "repair")), Path("out.onnx"))
        assert_same(run(source, X), run("out.onnx", X))


def test_an_interrupted_repair_keeps_its_ranking(cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("graphcut.check.conversion.repair.Repairer.repair", interrupt)
    models = faulty("dynamic", "w4_scale", 3)
    ran = cli("bisect", *models, "--repair", "out.onnx")
    assert ran.code == 130 and "culprit  /head/one/MatMul" in ran.out and "INTERRUPTED" in ran.out
    assert not Path("out.onnx").exists()


def test_a_repair_says_what_it_saves_and_what_its_samples_prove():
    """The faulty layer has two thirds of the weights."""
    result = graphcut.bisect(*faulty("dynamic", "w4_scale", 3), feeds=FEEDS, repair="out.onnx")
    assert result.repair.layers == ["/head/one/MatMul"]
    assert [
        part
        for w in result.warnings
        for part in ("--min-cosine 0.99", "little is saved")
        if part in w
    ] == ["--min-cosine 0.99", "little is saved"]
    assert result.repair.confidence.lower_bound == pytest.approx(0.025**0.5)


def test_a_repair_mends_an_overflow_that_the_cpu_hides():
    text = """g (float[N, 8] x) => (float[N, 8] y) <float big = {3000}> {
        ["sin"] s = Sin(x)  ["up"] u = Mul(s, big)  ["square"] q = Mul(u, u)  ["root"] y = Sqrt(q) }"""
    source = save(text)
    result = graphcut.bisect(source, save(convert(source, "float16"), "b.onnx"), repair="out.onnx")
    assert sorted(result.repair.layers) == ["root", "square"]

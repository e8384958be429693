import copy
import random
import tracemalloc

import numpy as np
import onnx
import pytest
from cases import CASES, write_case
from helpers import DEMO, save
from mutations import KINDS, mutate
from onnx import helper, numpy_helper
from renaming import scrambled

import graphcut
from graphcut.check.diff.change import COMMUTED

HEAD = '<ir_version: 10, opset_import: ["" : 17, "own" : 1]>'
PLAIN = """g (float[N, 4] x, float[N, 4] z) => (float[N, 4] y) <float[4] w = {1, 2, 3, 4}> {
    [a] h = Mul(x, w)  [b] s = LeakyRelu(h)  [c] d = Sub(s, z)  [e] y = Softmax(d) }"""
NESTED = """g (float[4] x, bool c, int64 n) => (float[4] y) {
    p = Relu(x)  q = Neg(x)
    y = If(c) <
        then_branch = t () => (float[4] r) { r = own.f <alpha = 0.5> (p, q) },
        else_branch = e () => (float[4] l) {
            l = Loop(n, c, p) <body = b (int64 i, bool go, float[4] v) => (bool on, float[4] u)
                <float k = {2}> { on = Identity(go)  m = Mul(v, k)  u = Sub(m, q) }> }> }
<domain: "own", opset_import: ["" : 17]>
f <alpha> (a, b) => (o) { d = Div(a, b)  o = Elu <alpha: float = @alpha> (d) }"""


def model(text):
    return onnx.parser.parse_model(f"{HEAD} {text}")


def listed(first, second, **options):
    result = graphcut.diff(first, second, **options)
    lists = {"added": result.added, "removed": result.removed, "changed": result.changed}
    found = [(verb, c.kind, c.name, c.detail) for verb, changes in lists.items() for c in changes]
    assert result.same == (not found) and result.exit_code == bool(found)
    return found


def edited(text, old, new):
    assert old in text
    return listed(model(text), model(text.replace(old, new)))


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"non-utf8-attributes"}))
def test_other_names_and_another_order_are_no_difference(name, tmp_path):
    source = write_case(name, tmp_path)
    assert listed(source, scrambled(onnx.load(source), shuffle=True)) == []


@pytest.mark.parametrize(
    "old, new",
    [
        ("LeakyRelu(h)", "LeakyRelu <alpha = 0.01> (h)"),
        ("Softmax(d)", "Softmax <axis = -1> (d)"),
        ("<float[4] w = {1, 2, 3, 4}> {", "{ w = Constant <value = float[4] {1, 2, 3, 4}> ()"),
        (
            "<float[4] w = {1, 2, 3, 4}> {",
            "{ w = Constant <value_floats = [1.0, 2.0, 3.0, 4.0]> ()",
        ),
    ],
)
def test_another_spelling_is_no_difference(old, new):
    assert edited(PLAIN, old, new) == []


@pytest.mark.parametrize(
    "old, new, expected",
    [
        ("Relu(h)", "Relu <alpha = 0.2> (h)", ("changed", "node", "b", "alpha: 0.01 -> 0.2")),
        ("LeakyRelu", "Tanh", ("changed", "node", "b", "op: LeakyRelu -> Tanh")),
        ("Sub(s, z)", "Sub(z, s)", ("changed", "node", "c", "operands in another order")),
        ("Mul(x, w)", "Mul(w, x)", ("changed", "node", "a", COMMUTED)),
        ("Sub(s, z)", "Sub(s, h)", ("changed", "node", "c", "input 1: 'z' -> 'h'")),
        ("d = Sub(s, z)", "d = Sub(t, z)  [new] t = Abs(s)", ("added", "node", "new", "")),
        ("[b] s = LeakyRelu(h)  [c] d = Sub(s", "[c] d = Sub(h", ("removed", "node", "b", "")),
        ("[e]", "[dead] t = Abs(s) [e]", ("added", "node", "dead", "")),
        ("4}>", "4}, float u = {7}>", ("added", "weight", "u", "7.0, unread")),
        (
            "3, 4}",
            "3, 5}",
            ("changed", "weight", "w", "[1.0, 2.0, 3.0, 4.0] -> [1.0, 2.0, 3.0, 5.0]"),
        ),
        ("[N, 4] z", "[1, 4] z", ("changed", "input", "z", "float32[N, 4] -> float32[1, 4]")),
        ("[N, 4] y)", "[N, 4] y, float[N, 4] s)", ("added", "output", "s", "float32[N, 4]")),
        ("x, float[N, 4] z)", "z, float[N, 4] x)", ("changed", "input", "(order)", "x, z -> z, x")),
    ],
)
def test_one_change_is_one_entry(old, new, expected):
    assert edited(PLAIN, old, new) == [expected]


@pytest.mark.parametrize(
    "old, new, detail",
    [
        ("k = {2}", "k = {3}", "2.0 -> 3.0"),
        ("Sub(m, q)", "Sub(m, p)", "input 1: 'q' -> 'p'"),
        ("alpha = 0.5", "alpha = 0.25", "alpha: 0.5 -> 0.25"),
        ("Div(a, b)", "Div(b, a)", "operands in another order"),
        ("on, float[4] u)", "on, float[4] m)", "output 1 of body: 'u' -> 'm'"),
    ],
)
def test_a_change_in_a_body_or_a_function(old, new, detail):
    assert [entry[3] for entry in edited(NESTED, old, new)] == [detail]


def test_swapped_branches_and_a_hoisted_node():
    swapped = NESTED.replace("then_", "other_").replace("else_", "then_").replace("other_", "else_")
    assert listed(model(NESTED), model(swapped))
    inside = NESTED.replace("u = Sub(m, q)", "j = Abs(q)  u = Sub(m, j)")
    outside = inside.replace("j = Abs(q)", "").replace("q = Neg(x)", "q = Neg(x)  j = Abs(q)")
    ((*_, detail),) = listed(model(inside), model(outside))
    assert detail == "moved from the body of Loop(l) to the main graph"


def test_a_default_that_another_opset_changes():
    old = model(PLAIN)
    old.opset_import[0].version = 12
    assert listed(old, model(PLAIN)) == [
        ("changed", "opset", "ai.onnx", "12 -> 17"),
        ("changed", "node", "e", "axis: 1 -> -1"),
    ]


def test_renamed_inputs_differ_unless_they_are_mapped(cli):
    first, second = save(model(PLAIN)), save(model(PLAIN.replace("x,", "image,")), "b.onnx")
    assert listed(first, second) == [("changed", "input", "x", "renamed to 'image'")]
    assert cli("diff", first, second, "--map", "x=image").code == 0
    ran = cli("diff", first, second, "--map", "x=imag")
    assert ran.code == 2 and "nearest: image" in ran.err


def random_graph(rng):
    """Few ops and few weights, so that many nodes look alike. Some are dead."""
    values, nodes = ["x", "z"], []
    for number in range(rng.randint(4, 30)):
        op = rng.choice(["Sub", "Div", "Neg", "Neg", "Abs", "Elu"])
        pool = [*values[-6:], "w0", "w1"]
        reads = [rng.choice(pool) for _ in range(1 + (op in ("Sub", "Div")))]
        nodes.append(helper.make_node(op, reads, [f"v{number}"]))
        values.append(f"v{number}")
    x, z, y = (helper.make_tensor_value_info(n, 1, [8]) for n in ("x", "z", values[-1]))
    weights = [numpy_helper.from_array(np.arange(8, dtype="f") + n, f"w{n}") for n in range(2)]
    return helper.make_model(helper.make_graph(nodes, "g", [x, z], [y], weights))


def terms(proto):
    """Every node as the expression that it computes: graphs that differ in these are not the same."""
    term = {name: name for name in ("x", "z", "w0", "w1")}
    for node in proto.graph.node:
        term[node.output[0]] = hash((node.op_type, *map(term.get, node.input)))
    return term[proto.graph.output[0].name], sorted(map(str, term.values()))


def test_random_graphs_differ_exactly_when_they_were_changed():
    changed = 0
    for seed in range(60):
        rng = random.Random(seed)
        first = random_graph(rng)
        assert listed(first, scrambled(first, seed, shuffle=True)) == [], seed
        second = copy.deepcopy(first)
        at = rng.randrange(len(second.graph.node))
        reads = second.graph.node[at].input
        reads[rng.randrange(len(reads))] = rng.choice(
            ["x", "z", "w0", *map("v{}".format, range(at))]
        )
        if terms(first) != terms(second):
            changed += 1
            assert listed(first, scrambled(second, seed, shuffle=True)), seed
    assert changed > 40


@pytest.mark.parametrize("kind", KINDS)
def test_a_mutation_is_located_whatever_the_names(kind):
    original = graphcut.prune(DEMO, validate=False).model
    mutation = mutate(copy.deepcopy(original), kind, 0)
    result = graphcut.diff(original, scrambled(mutation.model, shuffle=True))
    named = {change.node or change.name for change in (*result.changed, *result.removed)}
    assert named and named <= mutation.nodes


def stack(layers, size=8, norm=None):
    nodes, weights, value = [], [], "x"
    for layer in layers:
        array = np.random.default_rng(layer).standard_normal((size, size), "f")
        weights.append(numpy_helper.from_array(array, f"w{layer}"))
        for op in ("MatMul", *(norm or ["Relu"])):
            name = f"/layers.{layer}/{op}"
            reads = [value, f"w{layer}"] if op == "MatMul" else [value]
            nodes.append(helper.make_node(op, reads, [value := f"{name}_output"], name))
    nodes.append(helper.make_node("Neg", [value], ["y"], "last"))
    x, y = (helper.make_tensor_value_info(name, 1, [1, size]) for name in "xy")
    return helper.make_model(helper.make_graph(nodes, "g", [x], [y], weights))


def test_a_removed_layer_is_the_one_whose_weights_are_gone():
    found = listed(stack(range(6)), scrambled(stack([0, 1, 3, 4, 5])))
    assert [entry[0] for entry in found] == ["removed"] * 2
    assert ("removed", "node", "/layers.2/MatMul", "with a weight of float32[8, 8]") in found


def test_weights_that_changed_places_are_no_new_nodes():
    found = listed(stack(range(4)), stack([0, 2, 1, 3]))
    assert [entry[:3] for entry in found] == [("changed", "weight", f"w{n}") for n in (1, 2)]


def test_repeated_layers_are_folded_and_a_decomposition_is_one_row(cli):
    first, second = stack(range(6), norm=["Exp", "Log"]), stack(range(6), norm=["Softplus"])
    ran = cli("diff", save(first), save(second, "b.onnx"))
    assert ran.code == 1
    assert (
        " ".join(ran.out.splitlines()[1].split()) == "layers.{0..5} 6 Exp, Log replaced by Softplus"
    )
    assert ran.out.splitlines()[-1] == "The models differ: 12 nodes removed, 6 nodes added."


@pytest.mark.parametrize(
    "change, detail, distance",
    [
        (lambda w: w * 1.5, "other values", 0.5),
        (lambda w: w.T.copy(), "transposed", 0),
        (lambda w: w.astype("e"), "float32 -> float16", 2e-4),
        (lambda w: np.nextafter(w, np.float32(9)), "rounding only", 1e-7),
        (lambda w: np.where(w == w[9, 9], np.float32("nan"), w), "1 of 4,096 elements", np.inf),
    ],
)
def test_how_far_a_weight_moved(change, detail, distance):
    first, second = stack([0, 1], 64), stack([0, 1], 64)
    weight = second.graph.initializer[1]
    weight.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(weight)), weight.name))
    (found,) = graphcut.diff(first, second).changed
    assert (found.node, found.detail) == ("/layers.1/MatMul", detail)
    assert found.distance == pytest.approx(distance, rel=0.3)


def test_weights_are_streamed_and_read_to_their_last_element(cli):
    onnx.save(stack([0], 2000), "a.onnx")
    onnx.save(stack([0], 2000), "b.onnx", save_as_external_data=True, location="b.data")
    assert cli("diff", "a.onnx", "b.onnx").code == 0
    np.memmap("b.data", "f")[3_000_001] += 2
    tracemalloc.start()
    (found,) = cli("diff", "a.onnx", "b.onnx", "--json").json["changed"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["max_abs_difference"] == pytest.approx(2) and peak < 14 << 20


def test_a_split_folder_is_its_model(cli):
    assert cli("split", DEMO, "--parts", "2", "-o", "parts", "--no-validate").code == 0
    assert cli("diff", DEMO, "parts").code == 0


def test_a_function_that_is_never_called():
    unused = NESTED.replace("own.f <alpha = 0.5> (p, q)", "Add(p, q)")
    assert edited(unused, "Div(", "Mul(") == [("changed", "model", "function f", "never called")]


def test_a_damaged_weight_is_named():
    damaged = model(PLAIN)
    damaged.graph.initializer[0].float_data.pop()
    with pytest.raises(graphcut.InputError, match=r"'w' is damaged: its data is not float32\[4\]"):
        graphcut.diff(model(PLAIN), damaged)

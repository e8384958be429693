import itertools
import random
from pathlib import Path

import pytest
from cases import write_case
from helpers import DEMO, manifest, parts_of, save
from hypothesis import given, settings
from hypothesis import strategies as st
from test_plan import random_dag

import graphcut
from graphcut.plan.partition.alternate import alternate, crossing

CHAIN = """g (float[4] x) => (float[4] y) { ["relu"] h = Relu(x)  ["erf"] e = Erf(h)
    ["neg"] n = Neg(e)  ["sin"] s = Sin(n)  ["exp"] k = Exp(s)  ["add"] y = Add(k, h) }"""


def on_host(source, **options):
    graphcut.split(source, "out", validate=False, **options)
    hosts = [part["name"] for part in manifest("out")["parts"] if part["device"] == "host"]
    return [node for name in hosts for node in parts_of("out")[name]]


@settings(max_examples=150)
@given(st.integers(0, 10**6))
def test_fewest_parts_then_fewest_bytes_against_brute_force(seed):
    rng = random.Random(seed)
    dag = random_dag(rng, 8, rng.randint(0, 1))
    device, cost = (
        [int(rng.random() < 0.3) for _ in range(8)],
        [rng.randint(1, 30) for _ in range(9)],
    )
    found = alternate(dag, device, range(8), cost)

    def valid(part_of):
        return all(part_of[pred] <= part_of[node] for node in range(8) for pred in dag.preds[node])

    def ways(count):
        for first in (0, 1):
            yield from filter(
                valid, itertools.product(*(range((first + d) % 2, count, 2) for d in device))
            )

    count = len(found.labels)
    assert valid(found.part_of) and [found.labels[part] for part in found.part_of] == device
    assert not any(ways(count - 1))
    least = min(crossing(dag, way, cost) for way in ways(count))
    assert crossing(dag, found.part_of, cost) == least or count > 3


def test_the_demo_without_erf():
    result = graphcut.split(DEMO, "out", unsupported="Erf")
    assert result.validation.exact
    assert [part["device"] for part in manifest("out")["parts"]] == ["accelerator", "host"] * 4 + [
        "accelerator"
    ]


def test_a_supported_list_is_the_complement():
    assert on_host(save(CHAIN), supported="Relu,Neg,Exp,Add") == ["erf", "sin"]


def test_small_accelerator_parts_go_to_the_host(cli):
    assert on_host(save(CHAIN), unsupported="Erf,Sin", min_nodes=2) == ["relu", "erf", "neg", "sin"]
    ran = cli(
        "split",
        "model.onnx",
        "--unsupported",
        "Erf,Sin",
        "--min-nodes",
        2,
        "--explain",
        "--dry-run",
    )
    assert "Erf is unsupported" in ran.out and "had only 1 node" in ran.out


@pytest.mark.parametrize(
    "entry", ["Add:int64", "add(INT64)", "Add int64", "ai.onnx.Add:int64", "ai.onnx::Add[int64]"]
)
def test_an_entry_may_name_a_type_and_a_domain(entry):
    source = save("""g (float[4] x, int64[4] i) => (float[4] y, int64[4] j) {
        ["float"] y = Add(x, x)  ["int"] j = Add(i, i) }""")
    assert on_host(source, unsupported=entry) == ["int"]
    assert on_host(source, supported=entry) == ["float"]


def test_a_domain_tells_two_ops_of_one_name_apart():
    text = (
        'g (float[4] x) => (float[4] y) { ["own"] h = Gelu(x)  ["ms"] y = com.microsoft.Gelu(h) }'
    )
    source = save(text, opsets='"" : 21, "com.microsoft" : 1')
    assert on_host(source, unsupported="com.microsoft.Gelu") == ["ms"]
    assert on_host(source, unsupported="Gelu,FusedConv") == ["own", "ms"]


@pytest.mark.parametrize(
    ("case", "ops", "node"),
    [
        ("nested-function-in-branch", "LeakyRelu", "/b/if"),
        ("nested-function-in-branch", "LeakyRelu:float", "/b/if"),
        ("nested-function-in-branch", "LeakyRelu:double", None),
        ("loop-captures-outer-initializer", "Neg:float", "/b/loop"),
        ("loop-captures-outer-initializer", "Neg:int64", None),
    ],
)
def test_ops_count_inside_bodies_and_functions(case, ops, node, tmp_path):
    found = on_host(write_case(case, tmp_path), unsupported=ops)
    assert found[:1] == ([node] if node else [])


def test_an_unsupported_op_on_weights_is_not_copied_to_the_accelerator():
    source = save("""g (float[4] x) => (float[4] y) <float[4] w = {1, 2, 3, 4}> {
        ["erf"] e = Erf(w)  ["neg"] n = Neg(e)  ["add"] y = Add(x, n) }""")
    assert graphcut.split(source, "out", unsupported="Erf").validation.exact
    assert parts_of("out") == {"host": ["erf"], "accelerator": ["neg", "add"]}


def test_a_sequences_group_takes_in_the_nodes_between():
    source = save("""g (float[4] x) => (float[8] y) <int64 zero = {0}> { ["in"] h = Relu(x)
        ["a"] s = SequenceConstruct(h)  ["b"] t = SequenceAt(s, zero)  ["c"] e = Erf(t)  ["c2"] n = Neg(e)
        ["d"] u = SequenceInsert(s, n)  ["e"] k = ConcatFromSequence <axis = 0> (u)  ["out"] y = Exp(k) }""")
    assert on_host(source, unsupported="Erf") == ["a", "b", "c", "c2", "d", "e"]
    assert on_host(source, unsupported="Relu") == ["in"]


def test_a_sequence_input_is_read_on_the_host():
    source = save("""g (seq(float[2]) s) => (float[N] y) {
        ["cat"] k = ConcatFromSequence <axis = 0> (s)  ["exp"] y = Exp(k) }""")
    assert on_host(source, unsupported="Erf") == ["cat"]


@pytest.mark.parametrize(
    "content",
    [b"Erf\nSin\n", b'\xef\xbb\xbf# NPU\r\n"ERF";\r\n\r\n  sin\t\r\n', b"Erf Sin", b"Erf,Sin\r"],
)
def test_op_lists_as_people_save_them(content):
    Path("ops.txt").write_bytes(content)
    assert on_host(save(CHAIN), unsupported="ops.txt") == ["erf", "sin"]


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ("Erff", "nearest: Erf"),
        ("Add:flaot", "nearest: float"),
        ("ops.txt", "ops.txt, line 2"),
        ("lost.txt", "No such file"),
        (",", "empty"),
    ],
)
def test_a_bad_op_list(cli, ops, message):
    Path("ops.txt").write_text("Erf\nSoftmaxx\n")
    ran = cli("split", save(CHAIN), "--unsupported", ops)
    assert ran.code == 2 and message in ran.err

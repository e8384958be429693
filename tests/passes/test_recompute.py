import heapq
import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import CASES, write_case
from helpers import assert_same, names, run, run_order, save
from hypothesis import given, settings
from hypothesis import strategies as st
from test_memory import peaks

import graphcut
from graphcut.api.context import open_context
from graphcut.api.options import WriteOptions
from graphcut.ir import walk
from graphcut.ir.ops import is_random
from graphcut.passes.memory import recompute
from graphcut.passes.memory.clone import cloned
from graphcut.passes.memory.fit import LowerMemory
from graphcut.passes.sort import Sort
from graphcut.passes.split.by_tags import ByTags
from graphcut.passes.split.cut import split_model
from graphcut.plan.recompute.rotor import Block, Rotor
from graphcut.storage.read import read_model
from graphcut.storage.staging import put_model

FEEDS = {"x0": np.linspace(-1, 1, 512 * 64, dtype=np.float32).reshape(512, 64)}


def training_step(layers=12, noisy=-1, loss=True):
    """A perceptron's forward and backward sweep. onnxruntime fuses each MatMul with its Add."""
    lines, rng = [], np.random.default_rng(0)
    for n in range(layers):
        shift = (
            f'["noise"] r = RandomUniformLike(m{n})  ["a{n}"] a{n} = Add(m{n}, r)'
            if n == noisy
            else f'["a{n}"] a{n} = Add(m{n}, b{n})'
        )
        lines += [
            f'["m{n}"] m{n} = MatMul(x{n}, w{n})',
            shift,
            f'["x{n + 1}"] x{n + 1} = Sin(a{n})',
        ]
    lines += [
        f"loss = ReduceSumSquare <keepdims = 0> (x{layers})",
        f"g{layers} = Add(x{layers}, x{layers})",
    ]
    for n in reversed(range(layers)):
        lines += [
            f"c{n} = Cos(a{n})",
            f"d{n} = Mul(g{n + 1}, c{n})",
            f"dw{n} = Gemm <transA = 1> (x{n}, d{n})",
        ]
        lines += [f"g{n} = Gemm <transB = 1> (d{n}, w{n})"] * bool(n)
    outputs = ["float loss"] * loss + [f"float[64, 64] dw{n}" for n in range(layers)]
    model = onnx.load(
        save(f"g (float[512, 64] x0) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}")
    )
    for n in range(layers):
        for name, shape in ((f"w{n}", (64, 64)), (f"b{n}", (64,))):
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 8, name)
            )
    return save(model)


def moves(blocks, state, budget):
    """Yield what may be done next. Memory holds inputs `xs`, states `kept`, and one gradient."""
    xs, kept, due = state
    inputs = [0, *(block.output for block in blocks)]
    used = sum(inputs[x] for x in xs) + sum(blocks[k].state for k in kept)
    have = {0, *xs, *(k + 1 for k in kept)}
    start = max(x for x in have if x <= due)
    block, waiting = blocks[start], blocks[due].incoming
    if due in kept:
        if used - blocks[due].state + blocks[due].back_peak <= budget:
            yield ("back", due), 0, (xs - {due}, kept - {due}, due - 1)
        return
    if used + waiting + block.keep_peak <= budget:
        yield ("keep", start), block.time, (xs, kept | {start}, due)
    if start < due and used + waiting + block.pass_peak <= budget:
        for rest in (xs, xs - {start}):
            yield ("pass", start), block.time, (rest | {start + 1}, kept, due)


def least_time(blocks, budget):
    """Search every sequence in which a checkpoint, once left, is kept until its backward step."""
    first = (frozenset(), frozenset(), len(blocks) - 1)
    heap, seen, tie = [(0, 0, first, False)], set(), 0
    while heap:
        time, _, state, fresh = heapq.heappop(heap)
        if state[2] < 0:
            return time
        if (state, fresh) not in seen:
            seen.add((state, fresh))
            for (kind, _), cost, after in moves(blocks, state, budget):
                if fresh or kind != "pass" or after[0] >= state[0]:
                    heapq.heappush(heap, (time + cost, tie := tie + 1, after, kind == "pass"))
    return float("inf")


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_the_solver_equals_brute_force(seed):
    rng, blocks = random.Random(seed), []
    for _ in range(rng.randint(1, 6)):
        output, incoming = rng.randint(1, 4), rng.randint(0, 3)
        state = output + rng.randint(0, 6)
        scratch = [rng.randint(0, 2) for _ in range(3)]
        blocks.append(
            Block(
                rng.randint(1, 9),
                output,
                state,
                output + scratch[0],
                state + scratch[1],
                incoming,
                state + incoming + scratch[2],
            )
        )
    rotor = Rotor(blocks, 40, slots=40)
    for budget in range(4, 41, 3):
        assert rotor.times[budget] == least_time(blocks, budget)
        if rotor.times[budget] < float("inf"):
            steps = list(rotor.sequence(budget))
            assert sum(blocks[k].time for kind, k in steps if kind != "back") == rotor.times[budget]
            assert [k for kind, k in steps if kind == "back"] == list(range(len(blocks)))[::-1]


@pytest.mark.parametrize("loss", [True, False])
def test_a_training_step_needs_far_less(loss):
    source = training_step(loss=loss)
    result = graphcut.recompute(source, "out.onnx", provider="cpu")
    np.savez("x.npz", **FEEDS)
    before, after = peaks("x.npz", source, "out.onnx")
    assert result.validation.exact and after * 1.8 < before
    assert result.recomputed.measured_after == pytest.approx(after, rel=0.05)
    onnx.checker.check_model("out.onnx", full_check=True)


def test_the_written_graph_performs_the_solvers_sequence(monkeypatch):
    sequences, cloned = [], recompute.cloned

    def spy(model, sequence, shielded=()):
        sequences.append([model.index.nodes[node].output[0] for node in sequence])
        return cloned(model, sequence, shielded)

    monkeypatch.setattr(recompute, "cloned", spy)
    least = (
        graphcut.recompute(training_step(), "out.onnx", pin=False).recomputed.curve[-1].peak_bytes
    )
    graphcut.recompute("model.onnx", "out.onnx", budget=least, pin=False)
    nodes = onnx.load("out.onnx").graph.node
    assert [node.output[0].partition(".")[0] for node in nodes] == sequences[-1]
    assert sequences[-1].count("m0") > 2  # checkpoints are nested
    latest = {}
    for node in nodes:
        assert all(latest.get(name.partition(".")[0], name) == name for name in node.input)
        latest[node.output[0].partition(".")[0]] = node.output[0]
    assert len(run_order("out.onnx", FEEDS, optimise=False)) == len(nodes)


def test_a_budget_is_met_with_less_added_time_the_larger_it_is():
    source = training_step()
    tight, loose, ample = (
        graphcut.recompute(source, budget=size).recomputed for size in ("1.6MiB", "2.5MiB", "1GB")
    )
    assert tight.measured_after <= 1.6 * 2**20 and loose.measured_after <= 2.5 * 2**20
    assert tight.added_time > loose.added_time > ample.added_time == ample.copies == 0


def test_an_impossible_budget_gives_the_least_possible(cli):
    ran = cli("recompute", training_step(6), "--budget", "1kB")
    assert ran.code == 2
    least = re.search(r"lowest found is (\d+) bytes", ran.err)[1]
    assert cli("recompute", "model.onnx", "--budget", least, "--json").json["recomputed"][
        "within_budget"
    ]


def test_random_ops_are_never_recomputed():
    result = graphcut.recompute(training_step(noisy=2), "out.onnx", forward_output="loss")
    assert result.validation.exact and result.recomputed.copies
    assert sum(name.startswith("noise") for name in names("out.onnx")) == 1


def test_a_cheap_value_that_waits_across_the_peak():
    source = save("""g (float[1, 256] x, float[256, 256] z) => (float[1, 1] y)
        <int64[2] big = {256, 256}, int64[2] row = {1, 65536}> {
        ["expand"] m = Expand(x, big)  v = Reshape(m, row)  a = Sub(z, m)  s = ReduceMax(a)
        b = Sub(z, s)  c = MatMul(b, b)  d = MatMul(c, b)  t = ReduceMax(d)  e = Sub(v, t)  y = ReduceMin(e) }""")
    result = graphcut.recompute(source, "out.onnx")
    assert result.validation.exact and "expand_recompute1" in names("out.onnx")
    assert result.recomputed.measured_after < 0.8 * result.recomputed.measured_before


def test_nothing_to_gain_changes_nothing(cli, tmp_path):
    source = write_case("diamond-ladder", tmp_path)
    ran = cli("recompute", source, "-o", "out.onnx")
    assert "original is kept" in ran.out and onnx.load("out.onnx") == onnx.load(source)


def every_node_twice(source):
    """Write the model with each node that may repeat run again, and its readers on the copy."""
    model = Sort().apply(read_model(source), None).model
    known = walk.functions(model.proto)
    once = {node for edge in model.index.dag.control for node in edge}
    sequence = [
        number
        for number, node in enumerate(model.index.nodes)
        for _ in range(1 if number in once or any(map(is_random, walk.inside(node, known))) else 2)
    ]
    put_model(cloned(model, sequence), Path("twice.onnx"))
    return sum("_recompute1" in name for name in names("twice.onnx"))


@pytest.mark.parametrize("name", CASES)
def test_copies_compute_the_same_in_every_case(name, tmp_path):
    source, feeds = write_case(name, tmp_path), CASES[name]().feeds
    assert graphcut.recompute(source, feeds=feeds, pin=False, validate=False).recomputed.curve
    assert every_node_twice(source) and graphcut.validate(source, "twice.onnx", feeds=feeds).exact


@settings(max_examples=8)
@given(st.integers(0, 10**6))
def test_the_tightest_plan_of_a_random_graph_makes_copies_and_computes_the_same(seed):
    rng, depth = random.Random(seed), 10
    lines, ops = [], ["Sin", "Tanh", "Cos", "Erf"]
    for n in range(depth):  # a forward sweep, whose values a backward sweep reads again
        lines += [f"h{n} = {rng.choice(ops)}(x{n})", f"x{n + 1} = Add(h{n}, {rng.choice('xh')}{n})"]
    lines += [f"g{depth} = Neg(x{depth})"]
    for n in reversed(range(depth)):
        lines += [f"g{n} = {rng.choice(['Sub', 'Max'])}(g{n + 1}, {rng.choice('xh')}{n})"]
    source = save(f"g (float[n, 64] x0) => (float[n, 64] g0) {{ {' '.join(lines)} }}")
    curve = graphcut.recompute(source, pin=False, validate=False).recomputed.curve
    result = graphcut.recompute(source, "out.onnx", budget=curve[-1].peak_bytes, pin=False)
    assert result.recomputed.copies and result.validation.exact
    feeds = {"x0": FEEDS["x0"][: rng.choice([1, 37, 300])]}
    assert_same(run(source, feeds), run("out.onnx", feeds))


def test_recomputing_can_follow_a_cut():
    with open_context(training_step(), {"provider": "cpu"}, WriteOptions) as context:
        halves = ByTags({"first": "re:^[max][01]$", "rest": "*"})
        parts = split_model(
            context.reference,
            halves,
            [LowerMemory.recomputing(None, None, "count", True, 1)],
            context.for_passes,
        ).parts
        (report,) = parts[1].reports
        assert report.copies and report.measured_after < 0.8 * report.measured_before
        values = dict(FEEDS)
        for part in parts:
            put_model(part.model, Path("part.onnx"))
            values |= run("part.onnx", values)
    expected = run("model.onnx", FEEDS)
    assert_same(expected, {name: values[name] for name in expected})


@pytest.mark.parametrize("op", ["BiasDropout", "BitmaskDropout", "BitmaskBiasDropout"])
def test_fused_dropouts_are_random_in_training_mode(op):
    inputs = ["x", "ratio"] if op == "BitmaskDropout" else ["x", "bias", "", "ratio"]
    node = onnx.helper.make_node(op, inputs, ["y"], domain="com.microsoft")
    assert not is_random(node)
    node.input.append("training")
    assert is_random(node)

import itertools
import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import DEMO, manifest, parse, random_model, save
from hypothesis import given, settings
from hypothesis import strategies as st
from synth import write_model
from test_memory import peaks

import graphcut
from graphcut.plan.dag import Dag
from graphcut.plan.liveness import build_problem
from graphcut.plan.partition.balance import Balancer, Chain


@settings(max_examples=150)
@given(st.integers(0, 10**6))
def test_cuts_of_a_chain_equal_brute_force(seed):
    rng = random.Random(seed)
    length = rng.randint(2, 9)
    dag = Dag(
        [(n,) for n in range(length)], [(n + 1,) for n in range(length)], length + 1, [length]
    )
    size = [rng.randint(1, 20) for _ in range(length + 1)]
    weight = [rng.choice([0, 10, 10, 50]) for _ in range(length)]
    problem = build_problem(dag, size, {}, {})
    balancer = Balancer(
        Chain(
            dag,
            range(length),
            problem,
            size,
            [{-1 - n: w} for n, w in enumerate(weight)],
            frozenset(),
        ),
        set(),
    )

    def score(cuts):
        def memory(start, end):
            peak = max(size[n + 1] + size[n] * (n > start) for n in range(start, end))
            return sum(weight[start:end]) + size[start] + peak

        return max(itertools.starmap(memory, itertools.pairwise(cuts))), sum(
            size[c] for c in cuts[1:-1]
        )

    def plans(parts):
        return [[0, *cuts, length] for cuts in itertools.combinations(range(1, length), parts - 1)]

    def best(parts):
        return min(map(score, plans(parts)))

    def even(cuts):
        return all(2 * balancer.load(*part) >= score(cuts)[0] for part in itertools.pairwise(cuts))

    parts = rng.randint(1, length)
    cuts, least = balancer.by_count(parts), best(parts)
    assert len(cuts) == parts + 1 and score(cuts)[0] == least[0]
    if all(even(plan) for plan in plans(parts) if score(plan) == least):
        assert score(cuts) == least
    budget = rng.randint(60, 200)
    fewest = next((n for n in range(1, length + 1) if best(n)[0] <= budget), None)
    if fewest:
        cuts = balancer.by_budget(budget)
        assert len(cuts) == fewest + 1 and score(cuts) == best(fewest)


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_random_graphs_split_by_size_and_by_support(seed):
    source = save(random_model(seed, 20))
    options = {"parts": 2} if seed % 2 else {"unsupported": "Sin,Tanh,Max"}
    assert graphcut.split(source, "out", **options).validation.exact


def test_a_transformer_is_cut_between_its_layers_though_a_mask_passes_them():
    write_model(Path("synth.onnx"), layers=8, dim=256)
    result = graphcut.split("synth.onnx", "out", parts=4, prune=True)
    assert result.validation.exact
    assert len({part.weight_bytes for part in result.parts}) == 1
    assert all(len(set(part.inputs) - {"mask", "padding"}) == 1 for part in result.parts)


def test_a_graph_with_no_narrow_place_gets_wider_cuts():
    lines = " ".join(f"a{i + 1} = Add(a{i}, b{i})  b{i + 1} = Mul(b{i}, a{i})" for i in range(6))
    source = save(f"g (float[4] a0, float[4] b0) => (float[4] a6, float[4] b6) {{ {lines} }}")
    result = graphcut.split(source, "out", parts=5)
    assert result.validation.exact and len(result.parts) == 5


def test_max_memory_gives_parts_that_fit_and_no_parent():
    write_model(Path("synth.onnx"), layers=8, dim=256)
    result = graphcut.split("synth.onnx", "out", max_memory="4.5MiB")
    assert result.validation.exact and len(result.parts) == 3
    assert ["3 parts are in a data file" in warning for warning in result.warnings] == [True]
    assert all(part.weight_bytes < part.measured_bytes <= 4.5 * 2**20 for part in result.parts)
    assert manifest("out")["parent"] is None and not Path("out/parent.onnx").exists()


def test_a_budget_too_small_names_the_node_and_the_least_that_would_do(cli):
    ran = cli("split", DEMO, "--max-memory", "100kB")
    assert ran.code == 2 and "/mlp/Mul cannot fit" in ran.err
    least = int(re.search(r"would do is (\d+) bytes", ran.err)[1])
    assert cli("split", DEMO, "--max-memory", least - 1, "--dry-run").code == 2
    assert cli("split", DEMO, "--max-memory", least, "--dry-run").code == 0


def test_balance_by_time_cuts_elsewhere_than_by_memory():
    """The weights are all in four quick lookups, and the time in twelve products that follow."""
    lookups = " ".join(f"r{n} = Gather(t{n}, row)  a{n + 1} = Add(a{n}, r{n})" for n in range(4))
    products = " ".join(f"a{n + 1} = MatMul(a{n}, a{n})" for n in range(4, 16))
    model = parse(
        f"g (float[384, 384] a0, int64 row) => (float[384, 384] a16) {{ {lookups} {products} }}"
    )
    tables = (onnx.numpy_helper.from_array(np.zeros((2048, 384), "f"), f"t{n}") for n in range(4))
    model.graph.initializer.extend(tables)

    def products_in_first_part(balance):
        graphcut.split(save(model), "out", parts=2, balance=balance, validate=False)
        return sum(node.op_type == "MatMul" for node in onnx.load("out/part.0.onnx").graph.node)

    assert products_in_first_part("memory") == 0 < products_in_first_part("time")


def test_the_other_parts_are_even_where_one_node_sets_the_largest():
    """Two values cross between the layers, as with a fused residual and normalisation."""
    layers = " ".join(
        f"m{n} = MatMul(a{n}, w{n})  b{n + 1} = Add(m{n}, b{n})  a{n + 1} = Tanh(b{n + 1})"
        for n in range(12)
    )
    model = parse(f"""g (float[2, 64] x) => (float[2, 4096] y) {{ e = Neg(x)  f = Sin(e)  h = Cos(f)
        b0 = Abs(h)  a0 = Tanh(b0)  {layers}  y = MatMul(a12, head) }}""")
    shapes = {"head": (64, 4096)} | {f"w{n}": (64, 64) for n in range(12)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.ones(shape, "f"), name) for name, shape in shapes.items()
    )
    parts = graphcut.split(save(model), "out", parts=5).parts
    assert [part.weight_bytes // 64**2 // 4 for part in parts] == [3, 3, 3, 3, 64]


def test_the_nodes_before_a_large_table_are_no_part_of_their_own():
    layers = " ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(6))
    model = parse(f"""g (int64[4] ids, float[1] x) => (float[4, 64] h6) {{ s = Sin(x)
        e = Gather(table, ids)  h0 = Mul(e, s)  {layers} }}""")
    shapes = {"table": (4096, 64)} | {f"w{n}": (64, 64) for n in range(6)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.ones(shape, "f"), name) for name, shape in shapes.items()
    )
    parts = graphcut.split(save(model), "out", parts=3, dry_run=True).parts
    assert [part.weight_bytes // 64**2 // 4 for part in parts] == [64, 3, 3]


def waiting_buffers():
    """Each width is used twice, far apart, so onnxruntime holds a buffer of it in between."""
    widths = [*range(250, 256), *range(250, 256)]
    sizes = ", ".join(f"int64[2] s{n} = {{256, {width}}}" for n, width in enumerate(widths))
    lines = " ".join(f"e{n} = Expand(x{n}, s{n})  x{n + 1} = ReduceMax(e{n})" for n in range(12))
    return save(f"g (float[1, 1] x0) => (float[1, 1] x12) <{sizes}> {{ {lines} }}")


def test_a_budget_holds_in_a_session_and_not_only_by_the_estimate():
    result = graphcut.split(waiting_buffers(), "out", max_memory="600KiB")
    assert 2 <= len(result.parts) <= 6
    for part in result.parts:
        np.savez("x.npz", **{name: np.ones((1, 1), "f") for name in part.inputs})
        assert peaks("x.npz", f"out/{part.file}")[0] <= part.measured_bytes * 1.01 <= 606 * 1024


def test_a_budget_that_was_not_measured_is_not_called_met(cli):
    command = "split", waiting_buffers(), "--max-memory", "600KiB"
    assert "is met" in cli(*command).out
    ran = cli(*command, "--no-validate")
    assert "estimated to fit" in ran.out and "is met" not in ran.out
    assert cli(*command, "--no-validate", "--json").json["parts"][0]["measured_bytes"] is None


def test_where_the_whole_cannot_run_each_part_still_does(cli, monkeypatch):
    from graphcut.inputs.samples import Samples, TooLargeError

    def too_large(*_):
        raise TooLargeError("the reference does not run: out of memory")

    monkeypatch.setattr(Samples, "baseline", too_large)
    ran = cli("split", DEMO, "--parts", 2, "-o", "out")
    assert ran.code == 3 and "each part loads and runs, but nothing was compared" in ran.err
    assert len(manifest("out")["parts"]) == 2


@pytest.mark.parametrize(
    "options",
    [
        ["--parts", 0],
        ["--parts", 400],
        ["--max-memory", "1,5GB"],
        ["--parts", 2, "--tags"],
        ["--tags", "--explain"],
    ],
)
def test_bad_options(cli, options):
    assert cli("split", DEMO, *options).code == 2

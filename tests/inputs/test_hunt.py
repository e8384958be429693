"""Validation with no feeds: it finds the differences that exist, and no others."""

import dataclasses
from dataclasses import replace
from functools import partial
from pathlib import Path

import jobs
import more_pairs
import numpy as np
import pairs
import pytest
from helpers import run, save

import graphcut
from graphcut.check.candidate import Candidate, open_candidate
from graphcut.check.tolerance import Tolerance
from graphcut.check.validate import validate
from graphcut.inputs.generate import Fixed
from graphcut.inputs.samples import Samples
from graphcut.ort.sessions import Runtime, Session
from graphcut.ort.worker import RunError
from graphcut.storage.read import read_model

WRONG = pairs.WRONG | pairs.UNSEEN | more_pairs.WRONG
FAITHFUL = pairs.FAITHFUL | more_pairs.FAITHFUL


@pytest.fixture(scope="module")
def check():
    """Validate in one child process, which takes longer to start than a tiny check takes."""
    runtime = Runtime("cpu")

    def call(reference, candidate, feeds=None, seed=0, change=lambda samples: samples, **tolerance):
        model = read_model(Path(reference))
        samples = change(Samples.of(model, feeds, {}, seed))
        if not isinstance(candidate, Candidate):
            candidate = open_candidate(model, Path(candidate))
        return validate(runtime, samples, candidate, Tolerance(**tolerance))

    yield call
    runtime.close()


def differ(paths, feeds):
    """The judge that shares no code with graphcut."""
    arrays = {name: np.asarray(value) for name, value in feeds.items()}
    (expected,) = run(paths[0], arrays).values()
    try:
        (actual,) = run(paths[1], arrays).values()
    except Exception:
        return True
    return expected.shape != actual.shape or not np.allclose(actual, expected, 1e-3, 0)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_model_is_caught_on_a_sample_that_shows_it(check, name):
    paths = WRONG[name].write(Path(name))
    assert differ(paths, WRONG[name].proof)
    result = check(*paths)
    assert result.status == "mismatch" and differ(paths, result.failing_sample.feeds)
    assert check(*paths, feeds=result.failing_sample.feeds).status == "mismatch"


@pytest.mark.parametrize("name", [name for name in pairs.WRONG if name != "default-ignored"])
def test_a_fault_inside_a_function_is_caught(check, name):
    pair = more_pairs.PairWithFunction(*dataclasses.astuple(pairs.WRONG[name]))
    paths = pair.write(Path(name))
    assert check(*paths).status == "mismatch"
    assert check(paths[0], paths[0]).exact


@pytest.mark.parametrize("name", FAITHFUL)
def test_a_faithful_model_passes_on_any_seed(check, name):
    paths = FAITHFUL[name].write(Path(name))
    for seed in range(2):
        result = check(*paths, seed=seed)
        assert result.ok, result.failures()


def test_samples_that_overflow_are_named(check):
    result = check(*FAITHFUL["reference-overflows"].write(Path("p")))
    assert {"ordinary 1", "large floats"} <= set(result.coverage.overflowed)
    assert not set(result.coverage.overflowed) & set(result.coverage.samples)


def test_the_failing_sample_is_named_and_saved(cli):
    paths = WRONG["batch-of-one"].write(Path("p"))
    ran = cli("validate", *paths, "--save-sample", "bad case.npz")
    assert ran.code == 1 and "first seen in the sample 'a batch of 1' (b=1, s=7)" in ran.out
    assert "--feeds 'bad case.npz'" in ran.out
    again = cli("validate", *paths, "--feeds", "bad case.npz", "--json").json
    assert again["exit_code"] == 1 and again["failing_sample"]["dims"] == {"b": 1, "s": 7}
    assert cli("validate", *paths, "--save-sample", paths[0]).code == 2


def test_the_long_sample_reaches_the_position_table_and_no_further(check):
    reference, _ = WRONG["last-position"].write(Path("p"))
    result = check(reference, reference)
    lengths = {dims["s"] for dims in result.dims}
    assert (min(lengths), max(lengths), result.coverage.length_limit) == (1, 700, 700)
    assert result.ok and "s=701" in result.coverage.rejected


def test_attention_is_not_stretched_until_it_fills_the_memory(check):
    source = save("""g (float[b, s, 8] x) => (float[b, s, 8] y) <int64[1] z = {0}, int64[1] e = {900000}> {
        w = Slice(x, z, e, z)  t = Transpose <perm = [0, 2, 1]> (w)  a = MatMul(x, t)  y = MatMul(a, x) }""")
    result = check(source, source)
    assert result.ok and 256 < max(dims["s"] for dims in result.dims) < 4000
    assert "s=900001" in result.coverage.unaffordable


NESTED = """g (float[4] x, int64 k) => (float[4] y) <int64 two = {2}, int64 seven = {7}> {
    y = Loop(two, , x) <body = b (int64 i, bool go, float[4] c) => (bool on, float[4] r) {
        on = Identity(go)  e = Equal(k, seven)
        [outer] r = If(e) <
            then_branch = t () => (float[4] p) { never = Less(k, two)  [inner] p = If(never) <
                then_branch = u () => (float[4] m) { m = Neg(c) },
                else_branch = v () => (float[4] n) { n = Abs(c) }> },
            else_branch = f () => (float[4] q) { q = Sin(c) }> }> }"""


def test_values_that_make_a_sample_costly_are_drawn_again():
    """As in a speech model, a token sets a duration. The first sample of some seed meets a long one."""
    graph = """(int64[1] token) => (float[n,8] y) {
        n = Gather(durations, token) w = Concat<axis = 0>(n, eight)
        f = ConstantOfShape<value = float[1] {1}>(w) y = MatMul(f, u) }"""
    durations = np.where(np.arange(1000) % 4 == 1, 5000, 2)
    pairs.save(
        Path("m.onnx"), graph, {"durations": durations, "eight": [8], "u": pairs.normal(8, 8)}
    )
    model, redrawn = read_model(Path("m.onnx")), 0
    runtime = Runtime("cpu")
    for seed in range(8):
        samples = Samples.of(model, None, {}, seed)
        drawn = sum(len(r["y"]) for r in samples.run(runtime, ["y"])[1])
        found = samples.baseline(runtime, ["y"]).found
        kept = sum(len(s.results["y"]) for s in found.samples if s.usual)
        assert kept <= drawn
        redrawn += kept < drawn
    runtime.close()
    assert redrawn


def test_a_branch_that_never_runs_is_named(cli):
    ran = cli("validate", save(NESTED), "model.onnx", "--json")
    coverage = ran.json["coverage"]
    assert (coverage["branches"], coverage["branches_not_run"]) == (4, ["then of inner"])
    assert ran.code == 0 and "1 of 4 branches, which are unchecked: then of inner" in ran.err
    assert "branches run: 3 of 4" in cli("validate", "model.onnx", "model.onnx", "-v").out


def test_branches_that_the_feeds_miss_are_named(check):
    result = check(save(NESTED), "model.onnx", {"x": [1, 2, 3, 4], "k": 0})
    assert result.samples == 1 and set(result.coverage.branches_not_run) == {
        "then of outer",
        "then of inner",
        "else of inner",
    }


def test_branches_in_a_scan_are_counted(check):
    source = save("""g (float[n] x) => (float[n] y) <float zero = {0}> {
        y = Scan(x) <num_scan_inputs = 1, body = b (float c) => (float r) { e = Less(c, zero)
            r = If(e) <then_branch = t () => (float p) { p = Neg(c) },
                       else_branch = f () => (float q) { q = Sin(c) }> }> }""")
    result = check(source, source)
    assert result.exact and (result.coverage.branches, result.coverage.branches_not_run) == (2, [])


def test_atol_never_excuses_a_boolean(check):
    text = "g (float[4] x) => (bool[4] y) { n = Neg(x)  y = Less(x, n) }"
    assert not check(save(text), save(text.replace("Less", "Greater"), "b.onnx"), atol=5).ok


def test_a_quantised_candidate_is_not_judged_beyond_its_range(check):
    reference = save("g (float[n, 64] x) => (float[n, 64] y) { y = Identity(x) }")
    candidate = save(
        """g (float[n, 64] x) => (float[n, 64] y) <float s = {0.04}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }""",
        "q.onnx",
    )
    assert check(reference, candidate, min_cosine=0.98).ok


def test_much_that_is_not_finite_is_warned_of(check):
    source = save("g (float[n, 64] x) => (float[n, 64] y) { y = Log(x) }")
    result = check(source, source)
    assert result.ok and any("'y' is not finite in" in warning for warning in result.warnings)


def test_a_candidate_out_of_memory_is_no_mismatch(cli):
    text = """g (float[4] x) => (float[4] y) <int64[1] n = {COUNT}> {
        w = ConstantOfShape(n)  m = ReduceMax(w)  y = Add(x, m) }"""
    large = save(text.replace("COUNT", str(2**55)), "large.onnx")
    ran = cli("validate", save(text.replace("COUNT", "1")), large, "--json")
    assert (ran.code, ran.json["status"]) == (3, "unchecked") and "too little memory" in ran.err


def test_a_crash_on_an_odd_sample_is_no_verdict(check, monkeypatch):
    def crashing(session, values, names=None):
        if len(values["x"]) == 1:
            session._worker.close()
            raise RunError("onnxruntime crashed", True)
        return real(session, values, names)

    real = Session.run
    monkeypatch.setattr(Session, "run", crashing)
    source = save("g (float[N, 4] x) => (float[N, 4] y) { y = Neg(x) }")
    result = check(source, source)
    assert result.ok and result.coverage.rejected == ["a batch of 1"] and result.samples > 3


def test_random_ops_agree_though_the_reference_rejects_some_samples(check):
    source = save("""g (float[n, 4] x) => (float[m, 4] y) <int64[1] i = {1}> {
        r = RandomNormalLike(x)  y = Gather(r, i) }""")
    result = check(source, source)
    assert result.ok and result.exact and "a batch of 1" in result.coverage.rejected


def test_a_caller_fixes_shapes_and_values(check):
    paths = pairs.WRONG["sample-rate"].write(Path("p"))
    special = save("g (float[1, 5, 8] x) => (float[1, 5, 8] y) { y = Neg(x) }")
    candidate = Candidate.of(read_model(special))
    for rate, ok in ((16_000, True), (8_000, False)):
        fixed = Fixed({}, {"x": (1, 5, 8)}, {"sr": np.array(rate)})
        result = check(paths[0], candidate, change=partial(replace, fixed=fixed))
        assert result.ok is ok and all(dims == {"b": 1, "s": 5} for dims in result.dims)


def test_planning_finds_sizes_that_run(cli):
    source = jobs.write("grouped-query-attention", Path())
    ran = cli("split", source, "--parts", 2, "--json")
    assert (ran.code, ran.err) == (0, "")
    assert (ran.json["dims"]["batch_size"], ran.json["dims"]["kv_cache_dim"]) == (1, 16)
    assert graphcut.inspect(source).peak_bytes.measured


def test_planning_finds_the_length_that_a_branch_demands():
    source = save("""g (float[b, n] x, bool c) => (float[b, m] y) <int64[1] i = {200}> { y = If(c) <
        then_branch = a () => (float[b, m] t) { t = Gather <axis = 1> (x, i) },
        else_branch = e () => (float[b, m] u) { u = Neg(x) }> }""")
    result = graphcut.inspect(source)
    assert result.dims["n"] > 200 and result.peak_bytes.measured and not result.warnings


@pytest.mark.parametrize("op", ["Conv<strides = [5]>(x, w)", "MaxPool<kernel_shape = [400]>(x)"])
def test_planning_finds_a_length_that_holds_a_window(op):
    graph = f"(float[b,1,n] x) => (float[b,1,m] y) {{ y = {op} }}"
    pairs.save(Path("m.onnx"), graph, {"w": pairs.normal(1, 1, 400)})
    result = graphcut.inspect("m.onnx")
    assert result.dims["n"] >= 400 and result.peak_bytes.measured and not result.warnings


def test_many_unnamed_dimensions_stay_small():
    names = [f"x{number}" for number in range(300)]
    inputs = ", ".join(f"float[?, ?] {name}" for name in names)
    source = save(f"g ({inputs}) => (float[?, ?] y) {{ y = Sum({', '.join(names)}) }}")
    assert set(graphcut.inspect(source, run=False).dims.values()) == {2, 64}


PAIRED = "g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }"


def test_feeds_that_give_a_dimension_two_sizes_are_warned_of(cli):
    np.savez("f.npz", a=np.ones(3, np.float32), b=np.ones(1, np.float32))
    for command in (["validate", save(PAIRED)], ["inspect"]):
        ran = cli(*command, "model.onnx", "--feeds", "f.npz")
        assert ran.code == 0 and ran.err.count("'N' more than one size: 1 in 'b', 3 in 'a'") == 1


@pytest.mark.parametrize(
    ("declared", "value", "expected"),
    [
        ("float[2]", np.float64([0.1, np.inf]), np.float32([0.1, np.inf])),
        ("int64[2]", np.int32([1, -2]), np.int64([1, -2])),
        ("int32[2]", [1, 2], np.int32([1, 2])),
        ("float", 0.5, np.array(0.5, np.float32)),
        ("float[1]", 3, np.float32([3])),
        ("int64", 16_000, np.array(16_000)),
        ("bool[1]", True, np.array([True])),
        ("string", "a", np.array("a", object)),
        ("float[1]", np.float64([1e300]), "cannot hold its value 1e\\+300"),
        ("int32[1]", np.int64([2**31]), "cannot hold its value 2147483648"),
        ("uint64[1]", np.int64([-1]), "cannot hold its value -1"),
        ("int64[1]", [0.5], "cannot hold its value 0.5"),
        ("float[1]", [2**24 + 1], "cannot hold its value 16777217"),
        ("bool[1]", [2], "cannot hold its value 2"),
        ("float[1]", ["1"], "and the model takes float32"),
        ("float[2, 2]", [[1], [2, 3]], "rows of different lengths"),
    ],
)
def test_feeds_are_cast_where_no_value_is_lost(declared, value, expected):
    model = read_model(save(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
    if isinstance(expected, str):
        with pytest.raises(graphcut.InputError, match=expected):
            Samples.of(model, {"x": value}, {}, 0)
    else:
        (given,) = Samples.of(model, {"x": value}, {}, 0).given
        np.testing.assert_array_equal(given["x"], expected, strict=True)

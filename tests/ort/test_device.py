"""The device suite. It runs on the provider that --provider names, and fails if that does not work."""

import numpy as np
import pytest
from helpers import DEMO, DEMO_FEEDS, X, names, parse, run, run_by_hand, save
from onnx.numpy_helper import from_array

import graphcut

pytestmark = pytest.mark.device

ML = '"" : 17, "ai.onnx.ml" : 1'
#: No accelerator has the ops of ai.onnx.ml.
SANDWICH = """g (float[N, 4] x) => (float[N, 4] y) <int64[1] zero = {0}, int64[1] rest = {-1}> {
    [a] a = Relu(x)  [b] b = Mul(a, x)
    [step] c = ai.onnx.ml.Binarizer <threshold = 0.7> (b)
    [shape] s = Shape(c)  [rows] n = Gather(s, zero)  [target] t = Concat <axis = 0> (n, rest)
    [d] d = Add(c, a)  [e] e = Reshape(d, t)  [y] y = Sigmoid(e) }"""
LAYER_FEEDS = {"x0": np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)}
ROWS = {"x": np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)}
#: No permutation makes onnxruntime run `b` before `f`, so `e` waits unless a pin says otherwise.
WIDE = """g (float[1] x) => (float[1, 1] y) <int64[2] big = {256, 256}> {
    [e] e = Expand(x, big)  [a] a = ReduceMax(e)  [f] f = Expand(a, big)  [g] g = Abs(f)
    [c] c = ReduceMax(g)  [b] b = ReduceMin(e)  [d] d = Sub(c, a)  [h] h = Expand(b, big)
    [k] k = Neg(h)  [m] m = ReduceMin(k)  [y] y = Sub(d, m) }"""


def layers(count):
    """Return a perceptron with 4 KiB of weights in each layer."""
    lines = (
        f'["/l{n}/MatMul"] h{n} = MatMul(x{n}, w{n})  ["/l{n}/Sigmoid"] x{n + 1} = Sigmoid(h{n})'
        for n in range(count)
    )
    text = f"g (float[2, 32] x0) => (float[2, 32] x{count}) {{ {' '.join(lines)} }}"
    model = parse(text, opsets='"" : 17')
    weights = np.random.default_rng(0).standard_normal((count, 32, 32), np.float32) / 6
    model.graph.initializer.extend(from_array(w, f"w{n}") for n, w in enumerate(weights))
    return model


@pytest.fixture(scope="module")
def status(where):
    listed = graphcut.providers(python=where["python"]).providers
    found = next(each for each in listed if each.name == where["provider"].partition(":")[0])
    assert found.works, found.problem
    return found


@pytest.fixture
def accelerator(where):
    if where["provider"] == "cpu":
        pytest.skip("this needs a provider other than the CPU")
    return where["provider"]


def assert_close(expected, actual):
    assert list(expected) == list(actual)
    for name in expected:  # CUDA multiplies in TF32 when it serves
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-2)


def test_a_model_equals_itself_on_the_cpu(where, status):
    result = graphcut.validate(DEMO, feeds=DEMO_FEEDS, **where)
    assert result.ok, result.failures()
    assert (result.provider, result.reference_provider) == (where["provider"], "cpu")
    assert (result.device, result.software) == (status.device, status.software)
    assert not (result.software and "GPU" in result.device)
    assert len(result.cpu_nodes) < len(names(DEMO)) / 2


def test_a_changed_model_is_caught_and_its_node_found(where):
    source = save(SANDWICH, opsets=ML)
    wrong = save(SANDWICH.replace("Add", "Sub"), "wrong.onnx", opsets=ML)
    assert graphcut.validate(source, wrong, **where).status == "mismatch"
    assert [culprit.node for culprit in graphcut.bisect(source, wrong, **where).culprits] == ["d"]


def test_bisect_against_the_cpu_finds_no_culprit(where):
    pair = "cpu", where["provider"]
    result = graphcut.bisect(save(layers(3)), providers=pair, python=where["python"])
    assert (result.reference_provider, result.provider) == pair and not result.culprits
    assert result.nodes == 6 and len(result.cpu_nodes) < 6


def test_a_model_with_the_cpus_pins_computes_the_same(where):
    pinned = graphcut.topo(save(WIDE, opsets=ML), mem_efficient=True, provider="cpu")
    assert pinned.pins and graphcut.validate(pinned.output, **where).ok


def test_ordering_measures_memory_or_says_that_it_cannot(where, status):
    result = graphcut.topo(save(WIDE, opsets=ML), mem_efficient=True, **where)
    assert result.validation.ok and bool(result.pins) == status.follows_pins
    if status.measures_memory:
        assert 0 < result.memory.measured_after < result.memory.measured_before
    else:
        assert result.memory.measured_after is None
        assert any("memory cannot be measured" in warning for warning in result.warnings)


def mlp():
    """Return a model whose middle is 32 times as wide as its ends."""
    text = """g (float[N, 8] x) => (float[N, 8] y) {
        [up] u = MatMul(x, wu)  [act] a = Abs(u)  [down] y = MatMul(a, wd) }"""
    model = parse(text, opsets='"" : 17')
    weights = np.random.default_rng(0).standard_normal((8, 256), np.float32) / 8
    model.graph.initializer.extend([from_array(weights, "wu"), from_array(weights.T, "wd")])
    return save(model)


def test_a_result_of_fit_computes_the_same_at_other_sizes(where):
    result = graphcut.fit(mlp(), dims={"N": 512}, budget="400KiB", provider="cpu")
    assert result.fit.regions
    feeds = [{"x": np.linspace(-1, 1, n * 8, dtype=np.float32).reshape(n, 8)} for n in (1, 700)]
    assert graphcut.validate(result.output, feeds=feeds, **where).ok
    assert graphcut.validate("model.onnx", result.output, feeds=feeds, **where).ok


def test_fit_calls_a_budget_met_only_if_it_was_measured(where, status):
    feeds = {"x": np.linspace(-1, 1, 4096, dtype=np.float32).reshape(512, 8)}
    result = graphcut.fit(mlp(), feeds=feeds, budget="400KiB", **where)
    assert result.validation.ok and result.fit.regions
    assert result.fit.within_budget is (True if status.measures_memory else None)


def test_values_stay_on_the_device_between_parts(where):
    source = save(layers(3))
    graphcut.split(source, "out", validate=False)
    with graphcut.Runner("out", **where) as runner:
        for _ in range(2):
            assert_close(run(source, LAYER_FEEDS), runner.run(LAYER_FEEDS))
        has_memory = where["provider"].startswith(("cuda", "tensorrt", "webgpu"))
        assert runner.kept_on_device == (["x1", "x2"] if has_memory else [])


def test_device_host_device_in_turn(where):
    """`a` is read on the device by the last part, and `b` on the host before that."""
    source = save(SANDWICH, opsets=ML)
    result = graphcut.split(source, "out", unsupported="Binarizer", **where)
    assert result.validation.ok and len(result.parts) == 3
    with graphcut.Runner("out", **where) as runner:
        assert list(runner.providers.values()) == [where["provider"], "cpu", where["provider"]]
        assert_close(run(source, ROWS), runner.run(ROWS))
        assert "b" not in runner.kept_on_device


def test_a_value_that_both_the_host_and_the_device_read(where):
    source = save("""g (float[4] x) => (float[4] a, float[4] y) {
        ["/one/a"] a = Neg(x)  ["/two/b"] b = Abs(a)  ["/three/y"] y = Add(a, b) }""")
    graphcut.split(source, "out", validate=False)
    with graphcut.Runner("out", on={"two": "cpu"}, **where) as runner:
        assert_close(run(source, X), runner.run(X))


def test_values_of_every_kind_cross_between_parts(where):
    source = save(
        """g (float[N, 4] x) => (float[N, 4] y, string[N, 4] words) {
        ["/a/whole"] whole = Cast <to = 7> (x)  ["/a/flag"] flag = Less(x, x)  ["/a/size"] size = Shape(x)
        ["/a/scalar"] scalar = ReduceSum <keepdims = 0> (x)
        ["/b/p"] p = Cast <to = 1> (whole)  ["/b/q"] q = Expand(scalar, size)  ["/b/y"] y = Where(flag, x, r)
        ["/b/r"] r = Add(p, q)  ["/c/text"] text = Cast <to = 8> (whole)  ["/d/words"] words = Identity(text) }""",
        opsets=ML,
    )
    graphcut.split(source, "out", validate=False)
    with graphcut.Runner("out", **where) as runner:
        for rows in (3, 1):
            feeds = {"x": np.arange(4 * rows, dtype=np.float32).reshape(4, rows).T}
            np.testing.assert_equal(runner.run(feeds), run_by_hand("out", feeds))


def test_a_run_that_fails_spoils_no_later_one(where):
    """Only sizes that are multiples of 4 run, so the search for sizes fails a few times."""
    source = save(
        """g (float[1, 1, H, W] x) => (float[1, 1, H, W] y) <float[4] four = {1, 1, 4, 4}> {
        small = MaxPool <kernel_shape = [4, 4], strides = [4, 4]> (x)  h = Relu(small)
        large = Resize(h, "", four)  y = Add(large, x) }""",
        opsets=ML,
    )
    assert graphcut.validate(source, source, **where).ok
    graphcut.split(source, "out", parts=1, validate=False)
    good = {"x": np.linspace(-1, 1, 96, dtype=np.float32).reshape(1, 1, 8, 12)}
    with graphcut.Runner("out", **where) as runner:
        for height, width in ((7, 8), (7, 7), (5, 8)):
            with pytest.raises(graphcut.CheckError, match="does not run"):
                runner.run({"x": np.ones((1, 1, height, width), np.float32)})
            assert_close(run(source, good), runner.run(good))


def test_a_sigmoid_more_exact_than_the_cpus_is_no_mismatch(where):
    text = """g (float[64] x) => (float[64] y) <float far = {16}> {
        a = Abs(x)  b = Add(a, far)  c = Neg(b)  y = Sigmoid(c) }"""
    feeds = {"x": np.linspace(0, 2, 64, dtype=np.float32)}
    assert graphcut.validate(save(text, opsets=ML), feeds=feeds, **where).ok
    pair, python = ["cpu", where["provider"]], where["python"]
    assert not graphcut.bisect("model.onnx", providers=pair, python=python, feeds=feeds).culprits


def test_parts_for_a_budget_run_one_at_a_time(where):
    source = save(layers(3))
    result = graphcut.split(source, "out", max_memory="6KiB", **where)
    assert result.validation.ok and len(result.parts) == 3
    with graphcut.Runner("out", **where) as runner:
        assert_close(run(source, LAYER_FEEDS), runner.run(LAYER_FEEDS))
        assert not runner.kept_on_device


def test_split_for_the_provider(where, accelerator):
    source = save(SANDWICH, opsets=ML)
    result = graphcut.split(source, for_provider=accelerator, python=where["python"], explain=True)
    assert [part.device for part in result.parts] == ["accelerator", "host", "accelerator"]
    refused = [p for p in result.placements if "does not take" in p.reason]
    assert [(p.node, p.device) for p in refused] == [("step", "host")]
    assert result.validation.ok and result.validation.provider == accelerator
    assert result.validation.host_parts == [result.parts[1].name]
    assert "step" not in result.validation.cpu_nodes


def test_a_provider_that_takes_no_node_is_refused(where, accelerator):
    text = "g (float[4] x) => (float[4] y) { y = ai.onnx.ml.Binarizer (x) }"
    source = save(text, opsets=ML)
    for models in ([source], [source, source]):
        result = graphcut.validate(*models, **where)
        assert result.status == "unchecked" and "takes no node" in result.problems[0]
    graphcut.split(source, "out", parts=1, validate=False)
    python = where["python"]
    for command in (
        lambda: graphcut.bisect(source, providers=["cpu", accelerator], python=python),
        lambda: graphcut.split(source, "again", for_provider=accelerator, python=python),
        lambda: graphcut.run("out", X, **where),
    ):
        with pytest.raises(graphcut.CheckError, match="takes no node"):
            command()


def test_random_ops_are_no_mismatch(where):
    text = """g (float[4] x) => (float[4] y) {
        [draw] r = RandomUniformLike(x)  h = Add(x, r)  s = Sigmoid(h)  y = Mul(s, h) }"""
    source = save(text, opsets=ML)
    result = graphcut.validate(source, **where)
    assert result.ok or (result.status == "unchecked" and "random ops" in result.problems[0])
    found = graphcut.bisect(source, providers=["cpu", where["provider"]], python=where["python"])
    assert not found.culprits and found.unchecked == ["draw"]

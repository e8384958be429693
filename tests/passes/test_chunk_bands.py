"""Bands and the fallback: right at every size, with nothing computed twice."""

import json
import random
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import parse, run
from slicing import assert_computes_the_same, dataflow, feeds_for, plans, sliced
from test_chunk_regions import PLANNED, Network, runnable

import graphcut
from graphcut.analysis.chunk.banded import Banded, held_bytes
from graphcut.check.statistics import with_exact_statistics
from graphcut.ir import walk
from graphcut.ir.model import Model

#: Heights on either side of the least that bands need, and of the planned one.
SIZES = [
    {"B": 1 + h % 2, "H": h, "W": 2 + h % 4} for h in (1, 2, 7, 12, 17, 22, 31, 47, 48, 50, 200)
]
FORMS = [(), ("Loop",)]


def in_bands(flow, seed=None):
    found = plans(flow, flow.order[-1] if seed is None else seed)
    return [plan for plan in found if isinstance(plan, Banded)]


def by_height(flow):
    return [plan for plan in in_bands(flow) if plan.region.results[0][1].axis == 2]


def banded_networks(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        network = Network(seed, (11, 13, 18)[seed % 3])
        proto = network.model(static=seed % 7 == 0, local=True, statistics=seed % 2 == 0)
        model, flow = dataflow(proto, PLANNED)
        for plan in in_bands(flow, rng.choice(flow.order))[:3]:
            forbidden, always = ["Loop"] * (seed % 5 == 0), rng.random() < 0.3
            if result := sliced(model, flow, plan, rng.randint(3, 9), forbidden, always):
                yield seed, model, flow, result


def test_random_networks():
    forms = Counter()
    for seed, model, flow, result in banded_networks(range(12)):
        onnx.checker.check_model(result, full_check=True)
        sizes = runnable(model, flow, SIZES)
        assert_computes_the_same(model.proto, result, sizes, optimise=seed % 4 < 2)
        ops = {node.op_type for node in walk.nested(result.graph.node)}
        forms["Loop" if "Loop" in ops else "unrolled" if "If" in ops else "static"] += 1
    assert len(forms) == 3 and forms.total() >= 8, forms


def weights(**shapes):
    rng = np.random.default_rng(0)
    return [
        onnx.numpy_helper.from_array(rng.normal(0, 0.2, shape).astype(np.float32), name)
        for name, shape in shapes.items()
    ]


@pytest.fixture
def unet():
    proto = parse("""g (float[B,4,H,W] x) => (float[B,4,P,Q] y) {
        a = Conv<pads=[1,1,1,1]>(x, w)  skip = Conv<pads=[1,1,1,1]>(a, w)
        low = MaxPool<kernel_shape=[2,2], strides=[2,2]>(skip)  b = Conv<pads=[1,1,1,1]>(low, w)
        up = ConvTranspose<strides=[2,2]>(b, t)  both = Concat<axis=1>(skip, up)
        y = Conv<pads=[1,1,1,1]>(both, v) }""")
    proto.graph.initializer.extend(weights(w=(4, 4, 3, 3), t=(4, 4, 2, 2), v=(4, 8, 3, 3)))
    return proto


@pytest.fixture
def decoder():
    proto = parse("""g (float[B,4,H,W] z) => (float[B,4,H,W] y) {
        x = Conv<pads=[1,1,1,1]>(z, w)  gate = GlobalMaxPool(x)  scaled = Mul(x, gate)
        a = InstanceNormalization(scaled, s, s)  h = Conv<pads=[1,1,1,1]>(a, w)
        b = InstanceNormalization(h, s, s)  c = Conv<pads=[1,1,1,1]>(b, w)  y = Add(scaled, c) }""")
    proto.graph.initializer.extend(weights(w=(4, 4, 3, 3), s=(4,)))
    return proto


def ran(proto, sizes, folder):
    """Return the nodes of a run, each as its op and the elements of its first output."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    session.run(None, feeds_for(proto, sizes))
    with open(session.end_profiling()) as profile:
        nodes = [event["args"] for event in json.load(profile) if event["cat"] == "Node"]
    shapes = ((node["op_name"], node["output_type_shape"]) for node in nodes)
    return [(op, np.prod(*given[0].values())) for op, given in shapes if given]


@pytest.mark.parametrize("forbidden", FORMS)
@pytest.mark.parametrize("name", ["unet", "decoder"])
def test_no_row_is_computed_twice(name, forbidden, request, tmp_path):
    proto, sizes = request.getfixturevalue(name), {"B": 1, "H": 74, "W": 8}
    model, flow = dataflow(proto, {"B": 1, "H": 64, "W": 8})
    result = sliced(model, flow, by_height(flow)[0], 6, forbidden)
    whole, banded = (
        [size for op, size in ran(each, sizes, tmp_path) if op == "Conv"]
        for each in (proto, result)
    )
    assert sum(banded) == sum(whole) and max(banded) < max(whole) / 2


def test_a_hidden_map_can_be_recomputed_and_not_held(decoder):
    model, flow = dataflow(decoder, {"B": 1, "H": 64, "W": 8})
    found = by_height(flow)
    held = [max(held_bytes(flow, sweep.held) for sweep in plan.sweeps) for plan in found]
    assert held[:2] == [2 * 4 * 64 * 8 * 4, 4 * 64 * 8 * 4]
    for plan in found[1:]:
        assert_computes_the_same(decoder, sliced(model, flow, plan, 5), SIZES, optimise=True)


@pytest.mark.parametrize("forbidden", FORMS)
def test_an_empty_batch(unet, forbidden):
    model, flow = dataflow(unet, {"B": 2, "H": 64, "W": 8})
    result = sliced(model, flow, by_height(flow)[0], 6, forbidden)
    assert_computes_the_same(unet, result, [{"B": 0, "H": 64, "W": 8}], optimise=True)


def test_a_small_input_runs_the_original_nodes(unet, tmp_path):
    """The file declares the height that it was exported at, which must steer nothing."""
    unet.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, ["B", 4, 512, 64]))
    onnx.save(unet, tmp_path / "unet.onnx")
    options = {"output": tmp_path / "out.onnx", "dims": {"B": 1, "H": 512, "W": 64}}
    result = onnx.load(graphcut.fit(tmp_path / "unet.onnx", budget="1400KiB", **options).output)
    small, large = (
        Counter(op for op, _ in ran(result, {"B": 1, "H": height, "W": 64}, tmp_path))
        for height in (16, 600)
    )
    assert small["Conv"] == 4 and not small["Slice"] and large["Conv"] > 4
    del unet.graph.value_info[:]
    sizes = [{"B": 1, "H": height, "W": 64} for height in (2, 16, 514, 1200)]
    assert_computes_the_same(unet, result, sizes, optimise=True)


def test_statistics_are_as_accurate_as_the_kernels():
    proto = parse("""g (float[1,2,H] x) => (float[1,2,H] y) <float[2] one = {1, 1}> {
        y = InstanceNormalization(x, one, one) }""")
    model, flow = dataflow(proto, {"H": 1 << 20})
    feeds = feeds_for(proto, {"H": 1 << 20})
    x = feeds["x"].astype(np.float64)
    exact = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5) + 1

    def error(each):
        return np.abs(run(each, feeds)["y"] - exact).max()

    errors = [error(sliced(model, flow, plan, 8)) for plan in plans(flow, 0)]
    assert len(errors) == 2 and max(errors) <= error(proto)
    assert error(with_exact_statistics(Model(proto)).proto) < 1e-6

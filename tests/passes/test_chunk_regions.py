"""Random regions of random graphs, sliced, and run at sizes that they were not planned for."""

import itertools
import random

import numpy as np
import onnx
import pytest
from helpers import parse, run
from onnx import TensorProto, helper, numpy_helper
from slicing import assert_computes_the_same, dataflow, feeds_for, plans, sliced

from graphcut.analysis.infer import concrete_facts
from graphcut.ir.builder import END, Builder
from graphcut.plan.chunk.cover import Option, Span, cheapest, front

PLANNED = {"B": 3, "H": 48, "W": 6}
SIZES = [PLANNED, *({"B": 1 + h % 3, "H": h, "W": 2 + h % 4} for h in (1, 2, 3, 5, 8, 17, 64, 481))]


class Network:
    """Tensors are [B, 4, H, W]. `peers` are those with the shape of the current one."""

    def __init__(self, seed, opset):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        counter = itertools.count()
        self.b = Builder(lambda name: f"{name}{next(counter)}", opset)
        self.peers, self.weights = ["x"], []

    def weight(self, *shape):
        values = self.numbers.normal(0, 0.4, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(values, self.b.fresh("w")))
        return self.weights[-1].name

    def same_conv(self, x):
        k, dilation = self.rng.choice([1, 3, 5]), self.rng.choice([1, 2])
        pad = k // 2 * dilation
        w = self.weight(4, 4, k, 1)
        return self.b.add("Conv", x, w, pads=[pad, 0, pad, 0], dilations=[dilation, 1])

    def residual(self, x):
        return self.b.add("Tanh", self.b.add("Add", x, self.rng.choice(self.peers)))

    def squeeze_excite(self, x):
        gate = self.b.add("Sigmoid", self.b.add("GlobalAveragePool", x))
        if self.rng.random() < 0.5:
            gate = self.b.add("Expand", gate, self.b.add("Shape", x))
        return self.b.add("Mul", x, gate)

    def group_norm(self, x):
        add, ones = self.b.add, self.b.constant([1, 1], TensorProto.FLOAT)
        groups = add("Reshape", x, self.b.vector([0, 2, -1]))
        return add("Reshape", add("InstanceNormalization", groups, ones, ones), add("Shape", x))

    def flat_dense(self, x):
        add = self.b.add
        last = add("Transpose", x, perm=[0, 2, 3, 1])
        rows = add("MatMul", add("Reshape", last, self.b.vector([-1, 4])), self.weight(4, 4))
        return add("Transpose", add("Reshape", rows, add("Shape", last)), perm=[0, 3, 1, 2])

    def attention(self, x):
        add = self.b.add
        scores = add("MatMul", add("Tanh", x), add("Transpose", x, perm=[0, 1, 3, 2]))
        return add("MatMul", add("Softmax", scores, axis=3), x)

    def scaled_by_length(self, x):
        length = self.b.add("Cast", self.b.dim(x, 2), to=TensorProto.FLOAT)
        return self.b.add("Add", x, self.b.add("Sin", length))

    def down_and_up(self, x):
        return self.b.add("Add", x, self.pool(self.resize(x)))

    def resize(self, x):
        scales = self.b.constant([1, 1, 2, 1], TensorProto.FLOAT)
        roi = [self.b.constant([], TensorProto.FLOAT)] if self.b.opset > 10 else []
        return self.b.add("Resize", x, *roi, scales, mode=self.rng.choice(["nearest", "linear"]))

    def pool(self, x):
        return self.b.add("MaxPool", x, kernel_shape=[3, 1], strides=[2, 1], pads=[1, 0, 1, 0])

    def any_conv(self, x):
        k, stride = self.rng.randint(1, 4), self.rng.randint(1, 2)
        pads = [self.rng.randrange(k), 0, self.rng.randrange(k), 0]
        op = self.rng.choice(["Conv", "ConvTranspose"])
        return self.b.add(op, x, self.weight(4, 4, k, 1), strides=[stride, 1], pads=pads)

    def pixel_shuffle(self, x):
        add, wide = self.b.add, self.b.add("Conv", x, self.weight(8, 4, 1, 1))
        batch, height, width = (self.b.dim(wide, axis) for axis in (0, 2, 3))
        split = add(
            "Reshape", wide, add("Concat", batch, self.b.vector([4, 2]), height, width, axis=0)
        )
        moved = add("Transpose", split, perm=[0, 1, 3, 2, 4])
        return add("Reshape", moved, add("Concat", batch, self.b.vector([4, -1]), width, axis=0))

    def reflect(self, x):
        pads = [0, 0, 2, 0, 0, 0, 1, 0]
        if self.b.opset < 11:
            return self.b.add("Pad", x, pads=pads, mode="reflect")
        return self.b.add("Pad", x, self.b.vector(pads), mode="reflect")

    def same_strided(self, x):
        mode, k = self.rng.choice(["SAME_UPPER", "SAME_LOWER"]), self.rng.randint(2, 4)
        w = self.weight(4, 4, k, 3)
        return self.b.add("Conv", x, w, auto_pad=mode, strides=[self.rng.randint(1, 2), 1])

    def skip(self, x):
        """One level of a U-Net, which resizes to the size of its skip connection."""
        add = self.b.add
        low = self.same_conv(self.pool(x))
        if self.b.opset < 11:
            return add("Add", x, self.same_conv(x))
        nothing = self.b.constant([], TensorProto.FLOAT)
        up = add("Resize", low, nothing, nothing, add("Shape", x), mode="linear")
        return add("Conv", add("Concat", x, up, axis=1), self.weight(4, 8, 3, 3), pads=[1] * 4)

    def trim(self, x):
        return self.b.slice(x, [self.rng.randint(0, 2)], [self.rng.choice([-1, END])], [2])

    def model(self, static, local=False, statistics=True):
        """With `local`, no layer needs a whole map but for its statistics."""
        keeping = [
            self.same_conv,
            self.same_conv,
            self.residual,
            self.residual,
            self.squeeze_excite,
        ]
        keeping += [self.group_norm, self.flat_dense, self.scaled_by_length, self.down_and_up]
        keeping += [self.skip, self.same_conv] if local else [self.attention]
        if not statistics:
            keeping = [b for b in keeping if b not in (self.squeeze_excite, self.group_norm)]
        changing = [
            self.resize,
            self.pool,
            self.any_conv,
            self.pixel_shuffle,
            self.reflect,
            self.trim,
        ]
        changing += [self.same_strided] * local
        outputs = []
        for _ in range(self.rng.randint(3, 7)):
            block = self.rng.choice(keeping + changing)
            self.peers = [*(self.peers if block in keeping else ()), block(self.peers[-1])]
            if self.rng.random() < 0.2:
                outputs.append(self.peers[-1])
        shape = [PLANNED[n] if static else n for n in "BHW"]
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [shape[0], 4, *shape[1:]])
        results = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4)
            for name in dict.fromkeys([*outputs, self.peers[-1]])
        ]
        graph = helper.make_graph(self.b.nodes, "g", [x], results, self.weights)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.b.opset)], ir_version=8
        )


def runnable(model, flow, all_sizes):
    """Some of onnxruntime's kernels crash on an empty tensor."""
    written = [flow.index.nodes[node].output[0] for node in flow.order]
    facts = ((s, concrete_facts(model, feeds_for(model.proto, s))) for s in all_sizes)
    return [sizes for sizes, known in facts if all(known[name].size for name in written)]


@pytest.mark.parametrize("seed", range(30))
def test_random_regions(seed):
    rng = random.Random(seed)
    proto = Network(seed, rng.choice([10, 11, 13, 18])).model(static=seed % 5 == 0)
    model, flow = dataflow(proto, PLANNED)
    sizes = runnable(model, flow, SIZES)
    count, tried = len(flow.order), 0
    for start, end in [(0, count), *(sorted(rng.sample(range(count + 1), 2)) for _ in range(20))]:
        for region in plans(flow, flow.order[rng.randrange(start, end)], start, end):
            forbidden = rng.choice([(), (), ["Loop"], ["Loop", "If"]])
            if tried < 6 and (
                result := sliced(model, flow, region, rng.randint(2, 7), forbidden, tried % 3 == 0)
            ):
                tried += 1
                onnx.checker.check_model(result, full_check=True)
                assert_computes_the_same(proto, result, sizes, optimise=tried % 2 == 0)
    assert tried


def test_statistics_survive_a_large_mean():
    """The mean of squares less the squared mean would lose the whole variance in float32."""
    proto = parse("""g (float[1,1,H] x) => (float[1,1,H] y) <float[1] one = {1}, float[1] zero = {0}> {
        y = InstanceNormalization(x, one, zero) }""")
    model, flow = dataflow(proto, {"H": 4000})
    x = 3000 + np.random.default_rng(0).normal(size=(1, 1, 9001)) + np.linspace(0, 3, 9001)
    in_windows, in_bands = plans(flow, 0)
    for plan in (in_windows, in_bands):
        y = run(sliced(model, flow, plan, 8), {"x": x.astype(np.float32)})["y"]
        np.testing.assert_allclose(y, (x - x.mean()) / x.std(), atol=2e-3)


@pytest.mark.parametrize("opset", [11, 13])
def test_an_input_that_may_broadcast(opset):
    proto = parse(
        "g (float[H,2] x, float[W,2] t) => (y) { s = Add(x, t) y = Neg(s) }", f'"" : {opset}'
    )
    proto.graph.output[0].ClearField("type")
    model, flow = dataflow(proto, {"H": 12, "W": 12})
    region = next(plans(flow, 0))
    sizes = [{"H": h, "W": w} for h, w in ((12, 12), (40, 1), (1, 40), (0, 1), (0, 0), (41, 41))]
    for forbidden in ((), ["Loop"]):
        assert_computes_the_same(proto, sliced(model, flow, region, 4, forbidden), sizes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_to_the_size_of_a_skip_connection(mode):
    """It doubles an even length, and stretches an odd one in a way that no window repeats."""
    proto = parse(f"""g (float[1,2,H,W] x) => (float[1,2,H,W] y) {{
        small = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  sizes = Shape(x)
        t = Tanh(small)  up = Resize<mode="{mode}">(t, "", "", sizes)  y = Add(up, x) }}""")
    model, flow = dataflow(proto, {"H": 24, "W": 7})
    region = next(p for p in plans(flow, flow.order[2], 1) if p.region.results[0][1].axis == 2)
    assert len(region.region.members) == 3
    for forbidden in ((), ["Loop"]):
        sizes = [
            {"H": h, "W": w} for h, w in ((24, 7), (25, 8), (2, 2), (3, 5), (240, 9), (241, 4))
        ]
        assert_computes_the_same(proto, sliced(model, flow, region, 4, forbidden), sizes)


def test_random_ops_are_never_sliced():
    proto = parse("""g (float[H] x) => (float[H] y) <float p = {0.5}, bool on = {1}> {
        noise = RandomNormalLike(x) y = Dropout(noise, p, on) }""")
    _, flow = dataflow(proto, {"H": 12})
    assert [flow.tilings(node) for node in flow.order] == [[], []]


@pytest.mark.parametrize("seed", range(40))
def test_the_cover_is_the_quickest(seed):
    rng = random.Random(seed)
    spans = [Span(n, n + 1, rng.randint(20, 60)) for n in range(5)]
    for _ in range(7):
        peaks = sorted(rng.sample(range(5, 50), 3), reverse=True)
        loop = [Option(peak, rng.random() + n, n + 2) for n, peak in enumerate(peaks)]
        spans.append(Span(*sorted(rng.sample(range(6), 2)), rng.randint(0, 20), [loop]))
    spans.sort(key=lambda span: span.start)
    paths = {0: [(0, 0.0)]}
    for span in spans:
        for option in span.loops[0] if span.loops else [Option(0, 0, 0)]:
            steps = [
                (max(p, span.floor, option.peak), t + option.added_time)
                for p, t in paths[span.start]
            ]
            paths[span.end] = paths.get(span.end, []) + steps
    for limit in range(0, 61, 4):
        times, found = [time for peak, time in paths[5] if peak <= limit], cheapest(spans, limit)
        assert (found and found.added_time) == (pytest.approx(min(times)) if times else None)
    assert list(front(spans))[-1].peak == min(paths[5])[0]

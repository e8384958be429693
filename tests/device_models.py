"""Models to fit for a device, and the check that slices of each op stay on it."""

import re
from typing import NamedTuple

import numpy as np
import onnx
from helpers import parse, save
from slicing import assert_computes_the_same, dataflow, regions, sliced
from tiling_cases import CASES, PLANNED, build

import graphcut
from graphcut.analysis.tilings import tilings_of
from graphcut.passes.memory.devices import device_named


class Case(NamedTuple):
    text: str
    weights: dict
    dims: dict
    budget: str
    opset: int = 17
    convolves: bool = False

    @property
    def all_sizes(self):
        """The sizes planned for, odd ones and tiny ones."""
        return [
            self.dims,
            {name: size + 1 for name, size in self.dims.items()},
            dict.fromkeys(self.dims, 3),
        ]

    def save(self):
        proto = parse(self.text, f'"" : {self.opset}')
        rng = np.random.default_rng(0)
        for name, shape in self.weights.items():
            values = rng.normal(0, 0.2, shape).astype(np.float32)
            proto.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        return save(proto)


_ATTENTION = """g (float[1,S,8] x, int64[1,S] keep) => (float[1,S,8] y) <float far = {-100}> {
    weight = Cast<to=1>(keep)  mask = Mul(weight, far)
    q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, k)  masked = Add(s, mask)
    p = Softmax<axis=2>(masked)  y = MatMul(p, x)
}"""
_WIDE = {"up": (8, 256), "down": (256, 8)}
_KERNELS = {"first": (32, 1, 3, 3), "last": (1, 32, 3, 3)}
_IMAGE = {"H": 128, "W": 32}
MODELS = {
    "attention": Case(_ATTENTION, {"w": (8, 8)}, {"S": 384}, "400KiB"),
    "attention at opset 11": Case(_ATTENTION, {"w": (8, 8)}, {"S": 384}, "400KiB", 11),
    "fused attention": Case(
        """g (float[1,S,8] x) => (float[1,S,8] y) {
            a = Attention<is_causal=1, q_num_heads=1, kv_num_heads=1>(x, x, x)
            wide = MatMul(a, up)  t = Tanh(wide)  y = MatMul(t, down)
        }""",
        _WIDE,
        {"S": 512},
        "300KiB",
        opset=23,
    ),
    "an op that it lacks": Case(
        """g (float[N,8] x) => (float[N,8] y) {
            a = Relu(x)  b = Celu(a)  wide = MatMul(b, up)  t = Tanh(wide)  y = MatMul(t, down)
        }""",
        _WIDE,
        {"N": 1024},
        "400KiB",
    ),
    "normalised image": Case(
        """g (float[1,1,H,W] x) => (float[1,1,H,W] y) {
            a = Conv<pads=[1,1,1,1]>(x, first)  n = InstanceNormalization(a, gain, gain)
            r = Relu(n)  y = Conv<pads=[1,1,1,1]>(r, last)
        }""",
        _KERNELS | {"gain": (32,)},
        _IMAGE,
        "700KiB",
        convolves=True,
    ),
    "bands": Case(
        """g (float[1,1,H,W] x) => (float[1,1,H,W] y) {
            a = Conv<pads=[1,1,1,1]>(x, first)  n = InstanceNormalization(a, gain, gain)
            b = Conv<pads=[1,1,1,1]>(n, middle)  m = InstanceNormalization(b, gain, gain)
            c = Conv<pads=[1,1,1,1]>(m, middle)  d = Add(c, a)  y = Conv<pads=[1,1,1,1]>(d, last)
        }""",
        _KERNELS | {"gain": (32,), "middle": (32, 32, 3, 3)},
        _IMAGE,
        "1300KiB",
        convolves=True,
    ),
    "aligned corners": Case(
        """g (float[1,1,H,W] x) => (float[1,1,?,?] y) <float[4] scales = {1, 1, 4, 4}> {
            a = Conv<pads=[1,1,1,1]>(x, first)
            large = Resize<mode="linear", coordinate_transformation_mode="align_corners">(a, "", scales)
            y = Conv<pads=[1,1,1,1]>(large, last)
        }""",
        _KERNELS,
        {"H": 48, "W": 16},
        "1200KiB",
        convolves=True,
    ),
}


def fitted(case, provider):
    """Return a case's file, and the result of fitting it on the CPU for a provider."""
    source = case.save()
    options = {"dims": case.dims, "budget": case.budget, "provider": "cpu", "validate": False}
    result = graphcut.fit(source, "fit.onnx", for_provider=provider, **options)
    assert result.fit.regions
    assert_computes_the_same(onnx.load(source), onnx.load(result.output), case.all_sizes)
    return source, result


def assert_slices_stay_on_the_device(provider, planned_ops):
    """Slice each op along its first axis that the provider is given, and count the copies."""
    lacks, checked, leaving = device_named(provider).lacks, 0, []
    for case in CASES:
        inputs, constants, body, _, opset = case.values
        proto = build(inputs, constants, body, opset)
        model, flow = dataflow(proto, PLANNED)
        seed = flow.order[0 if re.search("Reduce|Global", body) else -1]
        for region in regions(flow, seed):
            if all(
                own.tiling
                in tilings_of(model.index.nodes[node], flow.proved, opset, True, provider)
                for node, own in region.members.items()
            ):
                if not (result := sliced(model, flow, region, 3, lacks)):
                    continue
                old, new = (planned_ops(save(each))["MemcpyToHost"] for each in (proto, result))
                leaving += [body] * (new > old)
                checked += 1
                break
    assert not leaving, leaving
    assert checked > len(CASES) / 3, checked

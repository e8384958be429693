"""Ops that are sliced through another spelling: each against the op itself, and through `fit`."""

import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import parse, run, save, session
from slicing import assert_computes_the_same, feeds_for

import graphcut
from graphcut.analysis.infer import concrete_facts
from graphcut.ir.model import Model
from graphcut.passes.respell.respell import respell

PLANNED = {"B": 2, "h": 6, "w": 5, "H": 13, "W": 11}
SIZES = [
    PLANNED,
    *(
        dict(zip(PLANNED, sizes, strict=True))
        for sizes in (
            (1, 1, 1, 1, 1),
            (1, 1, 2, 5, 3),
            (2, 2, 3, 1, 7),
            (1, 7, 4, 7, 8),
            (1, 8, 3, 16, 6),
            (1, 65, 2, 513, 3),
            (1, 30, 9, 11, 4),
            (0, 3, 3, 7, 7),
        )
    ),
]
MODES = "align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"


def respelt(proto, forbidden=(), on_host=True):
    model = Model(proto)
    sized = concrete_facts(model, feeds_for(proto, PLANNED))
    return respell(model, sized, frozenset(forbidden), on_host)


def assert_spelling_is_right(proto):
    found = respelt(proto)
    onnx.checker.check_model(found.model.proto)
    for optimise in (False, True):
        assert_computes_the_same(proto, found.model.proto, SIZES, optimise)
    assert list(found.restored(found.model).graph.node) == list(proto.graph.node)


def resize_to(options, opset=19, kind="float"):
    return parse(
        f"""g ({kind}[B,2,h,w] x, float[B,2,H,W] like) => ({kind}[B,2,H,W] y) <float[0] none = {{}}> {{
            size = Shape(like)
            y = Resize<{options}>(x, none, none, size)
        }}""",
        f'"" : {opset}',
    )


@pytest.mark.parametrize(
    ("method", "mode"), [*itertools.product(("nearest", "linear", "cubic"), MODES)]
)
def test_a_resize_to_any_size(method, mode):
    assert_spelling_is_right(resize_to(f'mode="{method}", coordinate_transformation_mode="{mode}"'))


@pytest.mark.parametrize(
    ("options", "opset", "kind"),
    [
        ('mode="linear"', 11, "float"),
        ('mode="linear"', 13, "float16"),
        ('mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5', 13, "float"),
        ('nearest_mode="ceil"', 11, "uint8"),
        ('nearest_mode="round_prefer_ceil"', 18, "float"),
    ],
)
def test_the_other_options_of_a_resize(options, opset, kind):
    assert_spelling_is_right(resize_to(options, opset, kind))


@pytest.mark.parametrize(
    ("shape", "scales", "options"),
    [
        ("B,2,h,w", "1, 1, 2, 2", 'mode="linear", coordinate_transformation_mode="align_corners"'),
        ("B,2,h,w", "1, 1, 1, 2.7", 'mode="cubic"'),
        ("B,2,h,w", "3, 1.5", 'mode="linear", axes=[-1, 2]'),
        ("B,2,h", "1, 1, 1.5", 'mode="linear"'),
        ("B,2,h,w,3", "1, 1, 1.5, 2, 2", 'mode="linear"'),
        ("B,h,w,3", "1, 1.5, 2.5, 1", 'mode="nearest"'),
    ],
)
def test_a_resize_by_scales(shape, scales, options):
    result = ",".join("?" * len(shape.split(",")))
    text = f"""g (float[{shape}] x) => (float[{result}] y) <float[{scales.count(",") + 1}] s = {{{scales}}}>
        {{ y = Resize<{options}>(x, "", s) }}"""
    assert_spelling_is_right(parse(text, '"" : 19'))


QUANTISE = """g (float[B,H] x) => (uint8[B,H] y, float scale, uint8 zero) {
    y, scale, zero = DynamicQuantizeLinear(x)
}"""


@pytest.mark.parametrize("opset", [11, 18])
def test_quantising_by_the_range_gives_the_same_bits(opset):
    proto = parse(QUANTISE, f'"" : {opset}')
    assert_spelling_is_right(proto)
    result, x = respelt(proto).model.proto, np.random.default_rng(0).normal(size=(9, 999))
    for values in (x, np.abs(x) + 1, -np.abs(x) - 1, x * 0, x * 1e-30, np.round(x * 8) / 2):
        feeds = {"x": values.astype(np.float32)}
        np.testing.assert_equal(run(result, feeds, optimise=True), run(proto, feeds))


def test_what_gains_nothing_or_is_not_allowed_stays_as_it_is():
    for proto, limits in (
        (parse(QUANTISE), {"on_host": False}),
        (parse(QUANTISE), {"forbidden": ["ReduceMin"]}),
        (resize_to('mode="linear", antialias=1'), {}),
        (resize_to('coordinate_transformation_mode="tf_crop_and_resize"'), {}),
    ):
        assert respelt(proto, **limits).model.proto == proto


def with_weights(text, **shapes):
    proto, rng = parse(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.normal(0, 0.2, shape).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return proto


LARGE = {
    "range": (
        """g (float[H,8] x) => (float[H,8] y) {
            wide = MatMul(x, up)
            q, scale, zero = DynamicQuantizeLinear(wide)
            back = DequantizeLinear(q, scale, zero)
            y = MatMul(back, down)
        }""",
        {"up": (8, 256), "down": (256, 8)},
        {"H": 2048},
    ),
    "odd size": (
        """g (float[1,32,h,w] x, float[1,1,H,W] like) => (float[1,1,H,W] y) <int64[2] lead = {1, 32}> {
            tail = Shape<start=2>(like)
            size = Concat<axis=0>(lead, tail)
            large = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", "", size)
            mixed = Conv<pads=[1,1,1,1]>(large, kernel)
            y = Add(mixed, like)
        }""",
        {"kernel": (1, 32, 3, 3)},
        {"h": 33, "w": 16, "H": 257, "W": 65},
    ),
    "last state": (
        """g (float[W,H,8] x) => (float[1,H,32] y) {
            "", y = LSTM<hidden_size=32>(x, w, r)
        }""",
        {"w": (1, 128, 8), "r": (1, 128, 32)},
        {"W": 32, "H": 128},
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_fit_slices_through_the_op(name):
    text, weights, dims = LARGE[name]
    proto = with_weights(text, **weights)
    result = graphcut.fit(save(proto), "fit.onnx", dims=dims, use="chunk", budget="1100KiB")
    assert result.fit.regions and result.fit.measured_after * 2 < result.fit.measured_before
    fitted = onnx.load("fit.onnx")
    assert_computes_the_same(proto, fitted, [dims, *SIZES], optimise=True)


def test_each_slice_of_a_quantised_product_is_still_fused():
    proto = parse(
        """g (float[H,8] x) => (float[H,1] y) <float unit = {0.01}, int64[1] last = {1}> {
            q, scale, zero = DynamicQuantizeLinear(x)
            both = Mul(scale, unit)
            exact = MatMulInteger(q, w, zero)
            cast = Cast<to=1>(exact)
            wide = Mul(cast, both)
            y = ReduceMax(wide, last)
        }"""
    )
    weights = np.random.default_rng(0).integers(-60, 60, (8, 256), np.int8)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    result = graphcut.fit(save(proto), dims={"H": 2048}, budget="500KiB", validate=False)
    assert_computes_the_same(proto, onnx.load(result.output), [{"H": 2048}, *SIZES], optimise=True)
    loaded = session(result.output, optimise=True, profile=".")
    loaded.run(None, feeds_for(proto, {"H": 2048}))
    events = json.loads(Path(loaded.end_profiling()).read_text())
    ran = Counter(event["args"]["op_name"] for event in events if event["cat"] == "Node")
    assert ran["MatMulIntegerToFloat"] > 1 and not ran["MatMulInteger"]


def test_specialize_gives_a_recurrent_op_no_empty_batch():
    """onnxruntime aborts on one, and this slice of a batch of 1 is empty."""
    text, weights, _ = LARGE["last state"]
    source = save(with_weights(text.replace('"", y', "steps, y"), **weights))
    result = graphcut.specialize(source, slices=["y[:,2:5]"])
    assert result.validation.ok
    assert run(result.output, {"x": np.ones((2, 1, 8), np.float32)})["y"].shape == (1, 0, 32)

"""Activations. Those that are not here take ONNX's own function bodies."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphcut.ir.ops.lower.rule import MICROSOFT, rule
from graphcut.ir.ops.lower.site import FLOATS, Site, T, Value, require

#: erf(x) = tanh(x * P(x^2)), lowest power first. A minimax fit; in float32 it is within 2e-7.
_ERF_TANH = (
    1.12837923,
    0.102769054,
    -1.91830579e-4,
    -6.19784812e-4,
    8.76373888e-5,
    -5.66848485e-6,
    1.41852723e-7,
)
#: erf(x) = x * P(x^2) / Q(x^2) up to `_ERF_IS_ONE`. Likewise, within 5e-7.
_ERF_ABOVE = (1.12837915, 0.190407908, 0.0527488698, 3.76566797e-3, 2.84882032e-4, 2.05005147e-6)
_ERF_BELOW = (1, 0.502077356, 0.114109668, 0.0149693185, 1.16254454e-3, 3.80913087e-5)
_ERF_IS_ONE = 3.92
_ERF_NOTE = "with a polynomial for Erf that is good to float32's rounding"
#: Gelu is close to x * sigmoid(this * x).
_QUICK_GELU = 1.702


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    *lower, second, highest = coefficients
    total = x * highest + second
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


@rule("Erf", caveat="a polynomial with float32's accuracy")
def _erf_by_tanh(site: Site) -> Value:
    x = site[0].wide()
    require(x.element in FLOATS, "it is not of floats")
    return (x * _polynomial(x * x, _ERF_TANH)).op("Tanh").cast(site[0].element)


@rule("Erf")
def _erf_in_float32(site: Site) -> Value:
    require(site[0].element != T.DOUBLE, "no approximation is good to float64")
    site.emitter.note(_ERF_NOTE)
    return _erf_by_tanh(site)


@rule("Erf")
def _erf_by_ratio(site: Site) -> Value:
    require(site[0].wide().element == T.FLOAT, "no approximation is good to float64")
    x = site[0].wide().op("Clip", -_ERF_IS_ONE, _ERF_IS_ONE)
    site.emitter.note(_ERF_NOTE)
    square = x * x
    ratio = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    return ratio.cast(site[0].element)


@rule("Gelu")
def _gelu(site: Site) -> Value:
    """As torch exports it before opset 20, which is the pattern that runtimes fuse."""
    x = site[0]
    if site.attribute("approximate", "none") == "tanh":
        curve = ((x + x * (x * x) * 0.044715) * math.sqrt(2 / math.pi)).op("Tanh")
    else:
        curve = (x / math.sqrt(2)).op("Erf")
    return x * (curve + 1) * 0.5


@rule("Gelu", caveat="x * Sigmoid(1.702 * x), which is off by up to 0.021")
def _gelu_by_sigmoid(site: Site) -> Value:
    site.ignore("approximate")
    return site[0] * (site[0] * _QUICK_GELU).op("Sigmoid")


@rule("QuickGelu", MICROSOFT)
def _quick_gelu(site: Site) -> Value:
    x, alpha = site[0], site.attribute("alpha", _QUICK_GELU)
    return x * (x if alpha == 1 else x * alpha).op("Sigmoid")


@rule("Gelu BiasGelu FastGelu", MICROSOFT)
def _fused_gelu(site: Site) -> Value:
    x = site[0] + bias if (bias := site.optional(1)) else site[0]
    return x.op("Gelu", approximate="tanh" if site.node.op_type == "FastGelu" else None)


@rule("BiasSplitGelu", MICROSOFT)
def _split_gelu(site: Site) -> Value:
    left, right = site.ops("Split", 2, site[0] + site[1], axis=-1, num_outputs=2)
    return left * right.op("Gelu")


@rule("Tanh")
def _tanh_by_sigmoid(site: Site) -> Value:
    return (site[0] * 2).op("Sigmoid") * 2 - 1


@rule("Tanh")
def _tanh_by_exp(site: Site) -> Value:
    return 1 - 2 / ((site[0] * 2).op("Exp") + 1)


@rule("Sigmoid")
def _sigmoid_by_exp(site: Site) -> Value:
    return 1 / ((-site[0]).op("Exp") + 1)


@rule("Sigmoid")
def _sigmoid_by_tanh(site: Site) -> Value:
    return (site[0] * 0.5).op("Tanh") * 0.5 + 0.5


@rule("Relu")
def _relu_by_max(site: Site) -> Value:
    return site[0].op("Max", 0)


@rule("Relu")
def _relu_by_clip(site: Site) -> Value:
    return site[0].op("Clip", 0, math.inf if site[0].element in FLOATS else None)


@rule("LeakyRelu PRelu")
def _leaky(site: Site) -> Value:
    x, slope = site[0], site.optional(1) or site.attribute("alpha", 0.01)
    return x.op("Relu") - (-x).op("Relu") * slope


@rule("HardSigmoid")
def _hard_sigmoid(site: Site) -> Value:
    line = site[0] * site.attribute("alpha", 0.2) + site.attribute("beta", 0.5)
    return line.op("Clip", 0, 1)  # type: ignore[no-any-return]


@rule("Elu")
def _elu(site: Site) -> Value:
    x = site[0]
    negative = ((-(-x).op("Relu")).op("Exp") - 1) * site.attribute("alpha", 1.0)
    return x.op("Relu") + negative  # type: ignore[no-any-return]


@rule("Softplus")
def _softplus(site: Site) -> Value:
    """ONNX's body overflows from 89 on."""
    x = site[0]
    return x.op("Relu") + ((-x.op("Abs")).op("Exp") + 1).op("Log")


@rule("Softmax LogSoftmax")
def _softmax(site: Site) -> Value:
    x, axes = site[0].wide(), [site.attribute("axis", -1)]
    shifted = x - x.reduce("ReduceMax", axes)
    powers = shifted.op("Exp")
    total = powers.reduce("ReduceSum", axes)
    result = powers / total if site.node.op_type == "Softmax" else shifted - total.op("Log")
    return result.cast(site[0].element)


@rule("LogSoftmax", caveat="Log of Softmax, which is -inf where that is 0")
def _log_of_softmax(site: Site) -> Value:
    return site[0].op("Softmax", axis=site.attribute("axis", -1)).op("Log")

"""onnxruntime's fusions of a product or a convolution with what follows it."""

from __future__ import annotations

from collections.abc import Sequence

from graphcut.ir.ops.lower.rule import MICROSOFT, rule
from graphcut.ir.ops.lower.site import Site, Value

_WINDOW = "auto_pad dilations group kernel_shape pads strides".split()
#: The attributes of the activations that take any, in the order of a fused op's parameters.
_PARAMETERS = {
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _activated(x: Value, activation: str | None, parameters: Sequence[float | None]) -> Value:
    if activation == "Clip":
        return x.op("Clip", *parameters)
    attributes = dict(zip(_PARAMETERS.get(activation or "", ()), parameters, strict=False))
    return x.op(activation, **attributes) if activation else x


@rule("FusedConv", MICROSOFT)
def _fused_conv(site: Site) -> Value:
    window = {name: site.attribute(name) for name in _WINDOW}
    result = site[0].op("Conv", site[1], site.optional(2), **window)
    result = result + residual if (residual := site.optional(3)) else result
    return _activated(result, site.attribute("activation"), site.attribute("activation_params", ()))


@rule("NhwcConv", MICROSOFT)
def _channels_last_conv(site: Site) -> Value:
    rank = site[1].rank
    x, weights = (site[at].transpose(0, rank - 1, *range(1, rank - 1)) for at in (0, 1))
    window = {name: site.attribute(name) for name in _WINDOW}
    return x.op("Conv", weights, site.optional(2), **window).transpose(0, *range(2, rank), 1)


@rule("FusedGemm", MICROSOFT)
def _fused_gemm(site: Site) -> Value:
    options = {name: site.attribute(name) for name in ("alpha", "beta", "transA", "transB")}
    activation = site.attribute("activation")
    parameters = [site.attribute(f"activation_{name}") for name in _PARAMETERS.get(activation, ())]
    return _activated(site.op("Gemm", *site.inputs, **options), activation, parameters)


@rule("FusedMatMul TransposeMatMul", MICROSOFT)
def _fused_product(site: Site) -> Value:
    sides = []
    for x, letter in ((site[0], "A"), (site[1], "B")):
        batch, last = site.attribute(f"transBatch{letter}", 0), site.attribute(f"trans{letter}", 0)
        if batch or last:
            order = [*range(1, x.rank - 1), 0, x.rank - 1] if batch else list(range(x.rank))
            x = x.transpose(*order[:-2], *(order[-2:][::-1] if last else order[-2:]))
        sides.append(x)
    result, alpha = site.op("MatMul", *sides), float(site.attribute("alpha", 1))
    return result if alpha == 1 else result * alpha


@rule("GemmFastGelu", MICROSOFT)
def _product_and_gelu(site: Site) -> Value:
    result = site[0].op("MatMul", site[1])
    result = result + bias if (bias := site.optional(2)) else result
    return result.op("Gelu", approximate="tanh")


@rule("BiasAdd", MICROSOFT)
def _bias_and_skip(site: Site) -> Value:
    return site[0] + site[1] + site[2]


@rule("BiasSoftmax", MICROSOFT)
def _biased_softmax(site: Site) -> Value:
    site.ignore("is_inner_broadcast")  # it describes the bias's shape, which broadcasts as it is
    total = site[0] + site[1]
    rows = total.op("Flatten", axis=site.attribute("axis", 1)).op("Softmax")
    return rows.op("Reshape", total.op("Shape"))

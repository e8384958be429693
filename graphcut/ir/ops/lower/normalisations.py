"""Normalisations and reductions.

ONNX's bodies take the variance as E[x^2] - E[x]^2, which cancels where the mean is large.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphcut.ir.ops.lower.rule import MICROSOFT, rule
from graphcut.ir.ops.lower.site import FLOATS, Site, T, Value, product, require

_EPSILON = 1e-5
#: onnxruntime's default in its fused ops, which is BERT's.
_FUSED_EPSILON = 1e-12


def _standardised(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """Return `x` with mean 0 and variance 1, its mean and its standard deviation."""
    mean = x.reduce("ReduceMean", axes)
    centred = x - mean
    deviation = _root_mean_square(centred, axes, epsilon)
    return centred / deviation, mean, deviation


def _root_mean_square(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return (x.op("Pow", 2).reduce("ReduceMean", axes) + epsilon).op("Sqrt")


def _trailing_axes(site: Site) -> list[int]:
    axis = site.attribute("axis", -1)
    return list(range(axis if axis < 0 else axis - site[0].rank, 0))


def _stashed(site: Site) -> Value:
    """Return the input in the type of the statistics. Kernels compute float64 in float64."""
    return site[0].cast(T.DOUBLE) if site.attribute("stash_type") == T.DOUBLE else site[0].wide()


def _by_channel(values: Value, like: Value) -> Value:
    return values.cast(like.element).unsqueeze(*range(1, like.rank - 1))


@rule("LayerNormalization")
def _layer(site: Site) -> list[Value]:
    epsilon = site.attribute("epsilon", _EPSILON)
    normal, mean, deviation = _standardised(_stashed(site), _trailing_axes(site), epsilon)
    result = normal.cast(site[1].element) * site[1]
    result = result + bias if (bias := site.optional(2)) else result
    if not any(site.node.output[1:]):
        return [result]
    stash = site.attribute("stash_type", T.FLOAT)
    return [result, mean.cast(stash), (1 / deviation).cast(stash)]


@rule("SimplifiedLayerNormalization")
def _standard_rms(site: Site) -> Value:
    options = {name: site.attribute(name) for name in ("axis", "epsilon", "stash_type")}
    return site[0].op("RMSNormalization", site[1], **options)


@rule("RMSNormalization SimplifiedLayerNormalization")
def _rms(site: Site) -> list[Value | None]:
    x = _stashed(site)
    root = _root_mean_square(x, _trailing_axes(site), site.attribute("epsilon", _EPSILON))
    result = (x / root).cast(site[1].element) * site[1]
    return [result, (1 / root).cast(T.FLOAT) if site.wants(1) else None]


@rule("InstanceNormalization")
def _instance(site: Site) -> Value:
    x, epsilon = site[0], site.attribute("epsilon", _EPSILON)
    normal = _standardised(x.wide(), range(2, x.rank), epsilon)[0].cast(x.element)
    return normal * _by_channel(site[1], x) + _by_channel(site[2], x)


@rule("GroupNormalization")
def _group(site: Site) -> Value:
    x, groups = _stashed(site), site.attribute("num_groups")
    rows = x.op("Reshape", [0, groups, -1])
    ones, zeros = x.like([1] * groups), x.like([0] * groups)
    normal = rows.op("InstanceNormalization", ones, zeros, epsilon=site.attribute("epsilon"))
    normal = normal.op("Reshape", x.op("Shape")).cast(site[0].element)
    return normal * _by_channel(site[1], normal) + _by_channel(site[2], normal)


@rule("BatchNormalization")
def _batch(site: Site) -> Value:
    site.ignore("momentum")
    require(not site.attribute("training_mode", 0), "it is in training mode")
    x = site[0]
    scale, bias, mean, variance = (value.cast(x.wide().element) for value in site.operands[1:])
    factor = scale / (variance + site.attribute("epsilon", _EPSILON)).op("Sqrt")
    return x * _by_channel(factor, x) + _by_channel(bias - mean * factor, x)


@rule("MeanVarianceNormalization")
def _mean_variance(site: Site) -> Value:
    x = site[0].wide()
    axes = site.attribute("axes", [0, 2, 3]) or range(x.rank)
    centred = x - x.reduce("ReduceMean", axes)
    deviation = _root_mean_square(centred, axes, 0) + float(site.attribute("epsilon", 1e-9))
    return (centred / deviation).cast(site[0].element)


@rule("LpNormalization")
def _lp(site: Site) -> Value:
    x = site[0]
    norm = x.reduce(f"ReduceL{site.attribute('p', 2)}", [site.attribute("axis", -1)])
    return x / site.where(norm > 0, norm, 1)


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def _skip(site: Site) -> list[Value | None]:
    simplified = "Simplified" in site.node.op_type
    total = site[0] + site[1]
    total = total + bias if (bias := site.optional(3 if simplified else 4)) else total
    epsilon = site.attribute("epsilon", _FUSED_EPSILON)
    if simplified:
        return [total.op("RMSNormalization", site[2], epsilon=epsilon), None, None, total]
    result = total.op("LayerNormalization", site[2], site.optional(3), epsilon=epsilon)
    return [result, None, None, total]


@rule("EmbedLayerNormalization", MICROSOFT)
def _embed(site: Site) -> list[Value]:
    site.ignore("mask_index_type")
    ids, mask = site[0], site.optional(7)
    positions = site.optional(8) or site.positions(ids.size(1))
    total = site[2].op("Gather", ids) + site[3].op("Gather", positions)
    if segments := site.optional(1):
        total += site[4].op("Gather", segments)
    epsilon = site.attribute("epsilon", _FUSED_EPSILON)
    result = total.op("LayerNormalization", site[5], site[6], epsilon=epsilon)
    if not site.wants(1):
        return [result, result, total]
    counted = mask.op("Equal", 1).cast(T.INT32) if mask else ids * 0
    return [result, counted.reduce("ReduceSum", [1], keep=False), total]


@rule("GroupNorm", MICROSOFT)
def _fused_group(site: Site) -> Value:
    channels_last = site.attribute("channels_last", 1)
    x = site[0].transpose(0, 3, 1, 2) if channels_last else site[0]
    options = {"num_groups": site.attribute("groups"), "epsilon": site.attribute("epsilon")}
    y = x.op("GroupNormalization", site[1].cast(x.element), site[2].cast(x.element), **options)
    y = y * y.op("Sigmoid") if site.attribute("activation", 0) else y
    return y.transpose(0, 2, 3, 1) if channels_last else y


def _reduced_axes(site: Site) -> list[int]:
    axes = given.numbers("axes") if (given := site.optional(1)) else []
    noop = site.attribute("noop_with_empty_axes", 0)
    return axes or ([] if noop else list(range(site[0].rank)))


def _count(x: Value, axes: Sequence[int]) -> Value:
    return x.site.scalar(product([x.size(axis) for axis in axes])).cast(x.element)


@rule("ReduceMean")
def _mean_by_sum(site: Site) -> Value:
    x, axes = site[0].wide(), _reduced_axes(site)
    total = x.reduce("ReduceSum", axes, site.attribute("keepdims", 1))
    return (total / _count(x, axes)).cast(site[0].element)


@rule("ReduceSum")
def _sum_by_mean(site: Site) -> Value:
    x, axes = site[0], _reduced_axes(site)
    require(x.element in FLOATS, "it is of integers")
    require(all(x.fixed(axis) for axis in axes), "its input is empty")
    return x.reduce("ReduceMean", axes, site.attribute("keepdims", 1)) * _count(x, axes)


@rule("ReduceMean ReduceSum")
def _reduction_by_product(site: Site) -> Value:
    x, axes = site[0], _reduced_axes(site)
    require(x.element in FLOATS and x.rank > 1, "")
    require([axis % x.rank for axis in axes] == [x.rank - 1], "it is not over the last axis")
    length = x.fixed(-1)
    weight = 1 / max(length, 1) if site.node.op_type == "ReduceMean" else 1
    result = x.op("MatMul", x.like([weight] * length).unsqueeze(1))
    return result if site.attribute("keepdims", 1) else result.op("Squeeze", [-1])


@rule("ReduceMin")
def _min_by_max(site: Site) -> Value:
    require(site[0].element in FLOATS, "")
    return -(-site[0]).reduce("ReduceMax", _reduced_axes(site), site.attribute("keepdims", 1))


@rule("ReduceLogSumExp")
def _log_sum_exp(site: Site) -> Value:
    """ONNX's body overflows. The shift is clipped, as an infinite one would give NaN."""
    x, axes, keep = site[0].wide(), _reduced_axes(site), site.attribute("keepdims", 1)
    require(x.element in FLOATS and axes, "")
    shift = x.reduce("ReduceMax", axes).op("Clip", -3e38, 3e38)
    result = (x - shift).op("Exp").reduce("ReduceSum", axes).op("Log") + shift
    return (result if keep else result.op("Squeeze", axes)).cast(site[0].element)


@rule("GlobalAveragePool GlobalMaxPool")
def _global_pool(site: Site) -> Value:
    reduction = "ReduceMax" if site.node.op_type == "GlobalMaxPool" else "ReduceMean"
    return site[0].reduce(reduction, range(2, site[0].rank))


@rule("GlobalAveragePool GlobalMaxPool")
def _global_pool_by_window(site: Site) -> Value:
    kernel = [site[0].fixed(axis) for axis in range(2, site[0].rank)]
    return site[0].op(site.node.op_type.removeprefix("Global"), kernel_shape=kernel)

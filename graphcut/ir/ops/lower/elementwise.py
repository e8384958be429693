"""Arithmetic, comparisons and selection. The rules hold for infinities and NaN too."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from graphcut.ir.ops.lower.rule import rule
from graphcut.ir.ops.lower.site import FLOATS, Site, T, Value, require

#: The largest whole exponent that is spelt as repeated products.
_MOST_FACTORS = 8


@rule("Identity")
def _identity(site: Site) -> Value:
    return site[0]


@rule("Dropout")
def _dropout(site: Site) -> list[Value]:
    site.ignore("seed")
    x, _, training = site[0], site.optional(1), site.optional(2)
    require(not (training and any(training.numbers("training_mode"))), "it is in training mode")
    if not site.wants(1):
        return [x]
    return [x, site.constant(True, T.BOOL).op("Expand", x.op("Shape"))]


@rule("CastLike")
def _cast_like(site: Site) -> Value:
    kept = {name: site.attribute(name) for name in ("saturate", "round_mode")}
    require(kept.pop("round_mode") in (None, "up"), "it has round_mode")
    return site[0].op("Cast", to=site[1].element, **kept)


@rule("Neg")
def _negation_by_product(site: Site) -> Value:
    return site[0] * -1


@rule("Neg")
def _negation_by_difference(site: Site) -> Value:
    return 0 - site[0]


@rule("Sub")
def _difference(site: Site) -> Value:
    return site[0] + -site[1]


@rule("Add")
def _sum_by_difference(site: Site) -> Value:
    return site[0] - -site[1]


@rule("Div")
def _quotient(site: Site) -> Value:
    require(site[0].element in FLOATS, "it is of integers")
    return site[0] * site[1].op("Reciprocal")


@rule("Reciprocal")
def _reciprocal(site: Site) -> Value:
    return 1 / site[0]


@rule("Reciprocal Sqrt")
def _as_power(site: Site) -> Value:
    return site[0].op("Pow", 0.5 if site.node.op_type == "Sqrt" else -1)


@rule("Pow")
def _power_in_one_type(site: Site) -> Value:
    """Before opset 12, base and exponent are floats of the same type."""
    base, exponent = site[0], site[1]
    require(exponent.element != base.element or base.element not in FLOATS, "")
    wide = base.wide() if base.element in FLOATS else base.cast(T.DOUBLE)  # as kernels compute
    return wide.op("Pow", exponent.cast(wide.element)).cast(base.element)


@rule("Pow")
def _power_by_products(site: Site) -> Value:
    x, exponents = site[0], site[1].numbers("Y")
    require(len(exponents) == 1 and site[1].rank <= x.rank, "it has several exponents")
    times = abs(exponents[0])
    if times == 0.5 and x.element in FLOATS:
        power = x.op("Sqrt")
    else:
        require(times in range(1, _MOST_FACTORS + 1), f"its exponent is {exponents[0]:g}")
        power = functools.reduce(operator.mul, [x] * int(times))
    return power if exponents[0] > 0 else 1 / power


@rule("Abs")
def _absolute_by_max(site: Site) -> Value:
    require(site[0].like(-1).numbers("")[0] < 0, "it is unsigned")
    return site[0].op("Max", -site[0])


@rule("Abs")
def _absolute_by_relu(site: Site) -> Value:
    return site[0].op("Relu") + (-site[0]).op("Relu")


@rule("Sign")
def _sign(site: Site) -> Value:
    x = site[0]
    return site.where(x > 0, x.like(1), site.where(x < 0, -1, x))


@rule("Ceil Floor")
def _mirrored_rounding(site: Site) -> Value:
    return -(-site[0]).op("Floor" if site.node.op_type == "Ceil" else "Ceil")


@rule("Sum Mean")
def _sum(site: Site) -> Value:
    total: Value = functools.reduce(operator.add, site.operands)
    return total if site.node.op_type == "Sum" else total / len(site.operands)


@rule("Max Min")
def _extreme(site: Site) -> Value:
    best, *others = site.operands
    require(best.element != T.UINT64, "onnxruntime has no Where of uint64")
    for other in others:
        better = other > best if site.node.op_type == "Max" else other < best
        if other.element in FLOATS and (other.known is None or np.isnan(other.known).any()):
            better |= other.op("IsNaN")
        best = site.where(better, other, best)
    return best


@rule("Max Min")
def _extreme_by_clip(site: Site) -> Value:
    require(len(site.operands) == 2, "")
    x, bound = sorted(site.operands, key=lambda value: value.known is not None)
    require(bound.known is not None and bound.facts.shape == (), "no input is a constant scalar")
    # A bound that is left out is the largest finite number.
    low, high = (-math.inf, math.inf) if x.element in FLOATS else (None, None)
    return x.op("Clip", bound, high) if site.node.op_type == "Max" else x.op("Clip", low, bound)


@rule("Clip")
def _clip(site: Site) -> Value:
    x, low, high = site[0], site.optional(1), site.optional(2)
    x = x.op("Max", low) if low else x
    return x.op("Min", high) if high else x


@rule("Mod")
def _remainder(site: Site) -> Value:
    x, y, truncated = site[0], site[1], site.attribute("fmod", 0)
    if x.element in FLOATS:
        require(not truncated, "it is of floats")
        rest = x.op("Mod", y, fmod=1)
    else:
        rest = x - x / y * y
    if truncated:
        return rest
    return site.where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)


@rule("Greater Less")
def _mirrored_comparison(site: Site) -> Value:
    return site[1].op("Less" if site.node.op_type == "Greater" else "Greater", site[0])


@rule("GreaterOrEqual LessOrEqual")
def _negated_comparison(site: Site) -> Value:
    """For floats, ONNX's body is right with NaN too."""
    require(site[0].element not in FLOATS, "")
    return ~site[0].op("Less" if site.node.op_type == "GreaterOrEqual" else "Greater", site[1])


@rule("Equal")
def _equal(site: Site) -> Value:
    x, y = site[0], site[1]
    if x.element == T.BOOL:
        return ~x.op("Xor", y)
    same = ~((x < y) | (x > y))
    return same & ~(x.op("IsNaN") | y.op("IsNaN")) if x.element in FLOATS else same


@rule("IsNaN")
def _nan_by_equal(site: Site) -> Value:
    return ~site[0].op("Equal", site[0])


@rule("IsNaN")
def _nan_by_order(site: Site) -> Value:
    return ~((site[0] < 1) | (site[0] > 0))


@rule("IsInf")
def _infinite(site: Site) -> Value:
    x = site[0].wide()
    positive, negative = (site.attribute(f"detect_{s}", 1) for s in ("positive", "negative"))
    if not positive and not negative:
        return x < x
    compared = x.op("Abs") if positive and negative else x
    return compared.op("Equal", math.inf if positive else -math.inf)


@rule("Not")
def _not_by_xor(site: Site) -> Value:
    return site[0].op("Xor", True)


@rule("Not And Or Xor")
def _logic_by_arithmetic(site: Site) -> Value:
    x, *others = (value.cast(T.FLOAT) for value in site.operands)
    if not others:
        return (1 - x).cast(T.BOOL)
    return x.op({"And": "Mul", "Or": "Add", "Xor": "Sub"}[site.node.op_type], *others).cast(T.BOOL)


@rule("Where")
def _select_booleans(site: Site) -> Value:
    require(site[1].element == T.BOOL, "")
    return (site[0] & site[1]) | (~site[0] & site[2])


@rule("Where")
def _select_finite(site: Site) -> Value:
    require(site[1].element not in (T.BOOL, T.STRING), "")
    if site[1].element in FLOATS:
        sides = [value.known for value in site.operands[1:]]
        require(all(side is not None and np.isfinite(side).all() for side in sides), "")
    return _select_by_products(site)


@rule("Where")
def _select_by_lookup(site: Site) -> Value:
    one, other = site[1], site[2]
    require(one.facts.shape == other.facts.shape == (), "")
    both = other.unsqueeze(0).op("Concat", one.unsqueeze(0), axis=0)
    return both.op("Gather", site[0].cast(T.INT32))


@rule("Where")
def _select_by_gather(site: Site) -> Value:
    condition, one, other = _broadcast(site)
    both = other.unsqueeze(0).op("Concat", one.unsqueeze(0), axis=0)
    return both.op("GatherElements", condition.cast(T.INT32).unsqueeze(0)).op("Squeeze", [0])


@rule("Where")
def _select_by_flat_gather(site: Site) -> Value:
    condition, one, other = _broadcast(site)
    flat = one.reshape(-1)
    count = flat.size(0)
    places = condition.reshape(-1).cast(T.INT64) * count + site.positions(count)
    picked = other.reshape(-1).op("Concat", flat, axis=0).op("Gather", places)
    return picked.op("Reshape", one.op("Shape"), allowzero=1)


def _broadcast(site: Site) -> list[Value]:
    """Return the inputs, each in the shape of the result."""
    operands, dims = site.operands, site.result.dims
    full = next((x for x in operands if dims is not None and x.facts.dims == dims), None)
    if full is None and site.result.shape is not None:
        return [x.op("Expand", site.result.shape) for x in operands]
    if full is None:
        full = functools.reduce(lambda x, y: x.op("Expand", y.op("Shape")), operands)
    return [x if x is full else x.op("Expand", full.op("Shape")) for x in operands]


@rule("Where", caveat="Min and Max, which pass on a NaN that Where would leave out")
def _select_by_extremes(site: Site) -> Value:
    require(site[1].element in FLOATS, "")
    bound = (site[0].cast(site[1].element) - 0.5) * math.inf
    return site[1].op("Min", bound).op("Max", site[2].op("Min", -bound))


@rule("Where", caveat="products with a mask, which give NaN where an input is not finite")
def _select_by_products(site: Site) -> Value:
    chosen = site[0].cast(site[1].element)
    return chosen * site[1] + (1 - chosen) * site[2]


@rule("Sinh Cosh")
def _hyperbolic(site: Site) -> Value:
    rising, falling = site[0].op("Exp") * 0.5, (-site[0]).op("Exp") * 0.5
    return rising + falling if site.node.op_type == "Cosh" else rising - falling


@rule("Tan")
def _tangent(site: Site) -> Value:
    return site[0].op("Sin") / site[0].op("Cos")


@rule("Sin Cos", caveat="the other one shifted by pi/2, which loses digits of a large input")
def _shifted_wave(site: Site) -> Value:
    if site.node.op_type == "Sin":
        return (site[0] - math.pi / 2).op("Cos")
    return (site[0] + math.pi / 2).op("Sin")


@rule("Log1p")
def _log_of_one_plus(site: Site) -> Value:
    """The quotient makes up for the digits that the sum loses (Kahan)."""
    x = site[0].wide()
    total = x + 1
    logarithm, kept = total.op("Log"), total - 1
    mended = site.where(kept.op("Equal", 0), x, logarithm * (x / kept))
    return site.where(x > 1, logarithm, mended).cast(site[0].element)


@rule("Expm1")
def _exp_less_one(site: Site) -> Value:
    x = site[0].wide()
    power, half = x.op("Exp"), (x * 0.5).op("Tanh")
    near_zero = half * 2 / (1 - half)
    return site.where(x.op("Abs") < 1, near_zero, power - 1).cast(site[0].element)
